"""sft.py, and tokens that are seen and not trained."""

import json
import random
import re

import oracle
import pytest
import tiny
import torch
import torch.nn.functional as F
from launching import launch
from test_data import SYSTEM, assistant, ids, user
from test_templates import CALLING, FOLDER, REASONED, chat_of

from common.data import Chat, load_data
from common.data.formats.turns import Unusable
from common.data.groups import count_tokens, trained_flags
from common.hub import ModelSource
from common.model import Model
from common.model.packs.sizing import Demand
from common.records import Workload

GRADIENTS = ("record_gradients",)
# As Qwen3's does with reasoning, it shows what comes before "|" only in the last turn.
REWRITING = tiny.TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
LOOK = {"name": "forecast", "arguments": {}}
RESULT = {"role": "tool", "content": "SNOW 2C"}


def chats(count):
    generator = random.Random(0)

    def exchange():
        said = [tiny.sentence(generator, 1, 9) for _ in range(3)]
        return [user(said[0]), assistant("|".join(said[generator.randint(1, 2) :]))]

    return [sum((exchange() for _ in range(1 + index % 4)), [SYSTEM] * (index % 2)) for index in range(count)]


def turn_logps(model, tokenizer, turns, start=0):
    """One forward pass for each assistant turn."""
    for index in (index for index in range(start, len(turns)) if turns[index]["role"] == "assistant"):
        context = tokenizer.apply_chat_template(turns[:index], add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(turns[: index + 1])["input_ids"]
        assert whole[: len(context)] == context
        yield oracle.token_logps(model, context, whole[len(context) :])


def trained_text(chat, response):
    marked = [token if on else 0 for token, on in zip(response, trained_flags(response), strict=True)]
    return [part for part in chat.decode(marked, special=True).split("<s>") if part]


@pytest.mark.parametrize(
    ("name", "template", "ranks", "changes"),
    [
        ("Llama", tiny.TEMPLATE, 1, {}),
        ("Llama", REWRITING, 3, dict(pack_tokens=96)),
        ("gpt-oss", REWRITING, 1, {}),
        ("Qwen3.5", REWRITING, 1, dict(max_steps=1)),
    ],
    ids=["appending", "rewriting", "windows", "per-sequence"],
)
def test_losses_and_gradients_match_the_oracle(flags, family, tmp_path, name, template, ranks, changes):
    rows, folder = chats(7), family(name, template=template)
    data = tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": turns} for turns in rows])
    options = flags("sft.py", model=folder, data=data, lr=1e-4, **changes)
    result = launch("sft.py", ranks=ranks, hooks=[GRADIENTS], **options).succeeded()
    model, tokenizer = oracle.load(folder), tiny.tokenizer(template)

    def token_mean(batch, *_):
        return -torch.cat([logps for row in batch for logps in turn_logps(model, tokenizer, rows[row])]).mean()

    oracle.assert_matches(result, oracle.train(model, rows, token_mean, **options))


def test_dpo_neither_trains_nor_counts_a_tools_output(flags, llama, tmp_path):
    rows = [row | {"chosen": [assistant("a"), RESULT, assistant(row["chosen"])]} for row in flags.rows]
    options = flags("dpo.py", data=tiny.write_rows(tmp_path / "tools.jsonl", rows), average_logps=True, lr=1e-4)
    result = launch("dpo.py", hooks=[GRADIENTS], **options).succeeded()
    model, ref, tokenizer = oracle.load(llama), oracle.load(llama), tiny.tokenizer()

    def pair_loss(row):
        sides = [[user(row["prompt"]), *turns] for turns in (row["chosen"], [assistant(row["rejected"])])]
        a, b, c, d = (torch.cat([*turn_logps(m, tokenizer, turns)]).mean() for m in (model, ref) for turns in sides)
        return -F.logsigmoid(0.1 * (a - b - (c - d).detach()))

    expected = oracle.train(
        model, rows, lambda batch, *_: sum(pair_loss(rows[i]) for i in batch) / len(batch), **options
    )
    oracle.assert_matches(result, expected)
    assert re.search(r"chosen +>>>'a</s>'<<< '[^']*SNOW 2C[^']*' >>>", result.output)


@pytest.mark.slow
def test_under_every_template_a_tools_output_is_only_seen_and_what_the_model_wrote_is_trained():
    kept, response = set(), [CALLING, RESULT, assistant("It snows.")]
    for path in FOLDER.glob("*.jinja"):
        chat = chat_of(path.stem)
        for encoded in (chat.encode, lambda prompt, _, chat=chat: chat.encode_turns(prompt, response, None, False)):
            try:
                responses = encoded("Cold?", [response]).responses
            except Unusable as reason:
                assert "chat template" in str(reason), path
                continue
            kept.add(path.stem)
            trained = "".join(part for ids in responses for part in trained_text(chat, ids))
            assert [trained.count(text) for text in ("Bergen", "It snows.", "SNOW", "Cold")] == [1, 1, 0, 0], path
    assert {"qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe"} < kept


def test_each_turn_follows_the_context_that_the_model_would_see():
    chat, turns = chat_of("qwen3"), [user("a"), assistant(REASONED), user("b")]
    prompt, (first, second), _ = chat.encode_turns(turns, REASONED, None, False)
    assert trained_text(chat, first) == trained_text(chat, second) == [f"{REASONED}<|im_end|>\n"]
    assert (
        prompt + second
        == chat.tokenizer.apply_chat_template([*turns, assistant(REASONED)], chat_template=chat.template)["input_ids"]
    )
    assert len(chat_of("qwen2_5").encode_turns(turns, REASONED, None, False).responses) == 1


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"messages": [user("a"), assistant("b"), user("c"), assistant("d"), user("e")], "answer": None}, "b d"),
        ({"messages": [user("a"), assistant("b")], "answer": "7"}, "b"),
        ({"messages": [assistant("hi"), user("a"), assistant("b") | {"weight": 0}, user("c"), assistant("d")]}, "d"),
        ({"conversations": [{"from": who, "value": text} for who, text in (("human", "a"), ("gpt", "b"))]}, "b"),
        ({"instruction": "a", "input": "x", "output": "d", "history": [["a", "b"]]}, "b d"),
        ({"instruction": "a", "context": "x", "response": "d", "category": "qa"}, "d"),
        ({"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]}, "d"),
        ({"prompt": "a", "completion": "d"}, "d"),
        ({"prompt": [user("a"), assistant("It is:")], "completion": [assistant("4")]}, "4"),
        ({"prompt": "a", "answer": "4", "messages": [user("a"), assistant("b")]}, "b"),
        ({"messages": [user("a"), assistant(""), user("b"), assistant("c"), user("d"), assistant("")]}, "c"),
        ({"messages": [user("a"), assistant("b") | {"loss": False}, user("c"), assistant("d")]}, "d"),
        ({"chosen": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: d"}, "b d"),
        ({"text": "the_cat_sat"}, "the_cat_sat"),
        ({"text": json.dumps([user("a"), assistant("b")])}, "b"),
    ],
)
def test_shapes(load, row, trained):
    data = load([row], responses=1, every_turn=True)
    (group,) = ids(data)
    (response,) = group.responses
    assert trained_text(load.chat, response) == [f"{text}</s>" for text in trained.split()]
    assert data.train.lengths[0, 1] == sum(trained_flags(response))


@pytest.mark.parametrize("calls", [[[LOOK, LOOK]], [LOOK, LOOK]], ids=["a list", "in a row"])
def test_sharegpts_function_calls(tmp_path, calls):
    said = [("human", "Cold?"), *(("function_call", json.dumps(call)) for call in calls)]
    said += [("observation", "SNOW"), ("gpt", "Yes."), ("human", "Thanks")]
    row = {"conversations": [{"from": who, "value": text} for who, text in said], "tools": '[{"name": "forecast"}]'}
    chat = chat_of("qwen2_5")
    data = load_data(chat, tiny.write_rows(tmp_path / "rows", [row]), None, 0, 999, [], responses=1, every_turn=True)
    call, answer = trained_text(chat, ids(data)[0].responses[0])
    assert call.count('<tool_call>\n{"name": "forecast"') == 2 and answer == "Yes.<|im_end|>\n"
    assert data.report["train"]["notes"] == {"turns after the last trained one, left out": 1}


@pytest.mark.parametrize("budget", [50, 400, 3000])
def test_the_memory_check_has_as_many_tokens_and_keys_as_any_pack(family, tmp_path, budget):
    source = ModelSource(family("Llama", template=REWRITING))
    rows = tiny.write_rows(tmp_path / "rows", [{"messages": [user("the cat " * 9), assistant("a|b")] * 7}] * 12)
    train = load_data(Chat(source), rows, None, 0, 500, [], responses=1, every_turn=True).train
    model = Model(source, torch.float32, max_length=500, pack_tokens=budget)
    model.size_packs(Demand.of_stored(train, Workload(12, 1, every_turn=True)))
    rehearsed = model.costliest_pack(train.bounds(12), 12, split=True)

    def most_keys(pack):
        return max(call.spans.cu_keys[-1] for call in pack.paths.calls)

    for pack in model.packs(train.groups(range(12)), split=True):
        assert pack.tokens <= rehearsed.tokens and most_keys(pack) <= most_keys(rehearsed)
    assert count_tokens(group := train.groups([0])[0]) < sum(map(len, group.responses)) / 2


def test_fit_knows_its_rows(flags, family, tmp_path):
    data = tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": turns} for turns in chats(7)])
    output = launch("sweeps.fit", "sft.py", model=family("Llama", template=REWRITING), data=data).succeeded().output
    assert "It fits" in output and "7 of 7 rows kept" in output
