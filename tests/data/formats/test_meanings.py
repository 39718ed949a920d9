"""A column has one meaning. Where it could have two, the run asks, and every answer that it offers works."""

import json
import re
import shlex

import pytest
import tiny
from launching import ROOT, launch
from test_data import assistant, user
from test_sft import trained_text
from test_spreadsheets import save
from test_templates import FOLDER, chat_of, source

from common.data import Chat, load_data
from common.data.formats.shapes import to_example
from common.hub import ModelSource
from common.messages import Stop

ASKED = [{"prompt": f"q{number}"} for number in range(4)]
SAMPLE = {"prompt": "Where?", "completion": "NEW", "truncated": False, "completion_ids": [5]}


def rows_with(**columns):
    """Four rows. A tuple's values take turns."""
    return [
        row
        | {name: values[at % len(values)] if isinstance(values, tuple) else values for name, values in columns.items()}
        for at, row in enumerate(ASKED)
    ]


def chats_with(mark, **columns):
    return [
        {"messages": [user(f"q{n}"), assistant("a") | mark, user("more"), assistant("b")]} | columns for n in range(4)
    ]


@pytest.fixture
def read(tmp_path):
    def load(rows, *columns, chat=None, responses=1, **options):
        chat = chat or chat_of("qwen2_5")
        path = tiny.write_rows(tmp_path / "rows", rows)
        options = dict(every_turn=responses == 1, uses=[]) | options
        load.data = load_data(chat, path, None, 0, None, list(columns), responses=responses, **options)
        groups = load.data.train.groups(range(len(load.data.train)))
        load.prompts = [chat.decode(group.prompt, special=True) for group in groups]
        return [
            "".join(trained_text(chat, group.responses[0])).partition("<|im_end|>")[0] for group in groups if responses
        ]

    return load


# The script, its rows, the remedies that the message must offer, and what YOUR_COLUMN stands for.
REMEDIES = {
    "a missing prompt": ("sft.py", [{"ask": f"q{n}", "response": "a"} for n in range(4)], 1, "ask"),
    "a missing response": ("sft.py", rows_with(reply="a"), 1, "reply"),
    "a misspelt side": ("dpo.py", rows_with(chosen="a", reject="b"), 1, ""),
    "two responses": ("sft.py", rows_with(response="a", output="b"), 2, ""),
    "two prompts": ("grpo.py", rows_with(instruction="Be brief.", answer="1"), 2, ""),
    "a label": ("sft.py", rows_with(response="a", is_correct=(True, False, False, False)), 3, ""),
    "a label inside an object": ("sft.py", rows_with(response="a", meta=({"ok": True}, {"ok": False})), 3, ""),
    "a word as a label": ("sft.py", rows_with(response="a", status=("passed", "failed")), 3, ""),
    "a word that is only ever bad": ("sft.py", rows_with(response="a", status=("failed", None)), 3, ""),
    "words of which some are no verdict": ("sft.py", rows_with(response="a", status=("failed", "pending")), 1, ""),
    "a name with spaces": ("sft.py", rows_with(response="a", **{"Is Correct?": ("yes", "no")}), 3, ""),
    "a reward as a label": ("sft.py", rows_with(response="a", reward=(0.5, 0.0, 2.5, -1.5)), 3, ""),
    "a field of turns": ("sft.py", chats_with({"golden": False}), 3, ""),
    "a weight between 0 and 1": ("sft.py", chats_with({"weight": 0.5}), 1, ""),
    "a list of flags": ("sft.py", chats_with({}, mask=[0, 1]), 1, ""),
    "a column of splits": ("dpo.py", rows_with(chosen="a", rejected="b", split=("train", "test")), 1, ""),
    "a verdict of 1 or 2": ("reward.py", rows_with(response1="a", response2="b", overall_preference=(1, 2)), 2, ""),
    "a sample where pairs are needed": (
        "dpo.py",
        [SAMPLE | row for row in rows_with(chosen="a", rejected="b")],
        2,
        "chosen",
    ),
    "no gold": ("grpo.py", rows_with(target="4"), 1, "target"),
    "unreadable golds": ("grpo.py", rows_with(answer="2,5", target="4"), 1, "target"),
}


def remedies_in(message, your_column):
    found = re.findall(r"--columns((?: \w+=[\w.]*\w| '\w+=[^']*')+)", message.partition("error: ")[2])
    return [shlex.split(words.replace("YOUR_COLUMN", your_column)) for words in dict.fromkeys(found)]


def started(script, flags, data, columns, run_dir):
    """As far as its first step, which a dry run would not show."""
    options = flags(script, data=data, columns=columns, run_dir=run_dir, max_steps=1)
    options |= dict(reward=["math"]) if script == "grpo.py" else {}
    return launch(script, hooks=[("exit_at", "common.run:Run.begin")], **options)


@pytest.mark.parametrize("case", REMEDIES)
def test_every_remedy_with_columns_starts_the_run(flags, tmp_path, case):
    script, rows, count, your_column = REMEDIES[case]
    data = tiny.write_rows(tmp_path / "unclear.jsonl", rows)
    remedies = remedies_in(started(script, flags, data, [], tmp_path / "asks").failed_with().output, your_column)
    assert len(remedies) == count
    for number, columns in enumerate(remedies):
        assert "[reached" in started(script, flags, data, columns, tmp_path / str(number)).succeeded().output


def test_the_remedy_for_an_unclear_cell_starts_the_run(flags, tmp_path):
    save(data := tmp_path / "rows.xlsx", [["q", "a", "b", 1, (45000, "d-mmm")]])
    options = flags("grpo.py", data=data, reward=["tests/reward_functions.py:low_ids"], dry_run=True)
    (columns,) = remedies_in(launch("grpo.py", **options).failed_with("cell E2").output, "")
    launch("grpo.py", columns=columns, **options).succeeded()


def test_the_remedies_for_a_fixed_side_work(read):
    rows = rows_with(response1="a", response2="b", overall_preference=(-1, 1))
    with pytest.raises(Stop, match="Leave that mapping out. If it says something else, add ignore=overall_preference"):
        read(rows, "chosen=response1", "rejected=response2", responses=2)
    assert read(rows, responses=2) == list("abab")
    assert read(rows, "chosen=response1", "rejected=response2", "ignore=overall_preference", responses=2) == list(
        "aaaa"
    )


@pytest.mark.parametrize(
    "older",
    [{"response": "OLD"}, {"output": "OLD", "answer": "OLD"}, {"chosen": "OLD", "rejected": "OLDER"}, {"text": "OLD"}]
    + [{"conversations": [{"from": "human", "value": "Where?"}, {"from": "gpt", "value": "OLD"}]}],
    ids=lambda older: next(iter(older)),
)
def test_a_line_of_sweeps_generate_stands_for_its_sample(read, older):
    rows = [SAMPLE, SAMPLE | {"prompt": "When?"}, SAMPLE | {"truncated": True}, {"prompt": "a", "dropped": "too long"}]
    for columns in ([], [f"response={next(iter(older))}"]):
        assert read([older | row for row in rows], *columns) == ["NEW", "NEW"]
        assert read.data.report["train"]["dropped"] == {"a sample that was cut off": 1, "too long": 1}


@pytest.mark.parametrize(
    "rows",
    [
        rows_with(response=("a", "a", "a", None), answer="42"),
        [{"question": "q", "context": "c", "response": "a"}, {"context": "c", "response": "a"}],
    ],
)
def test_a_column_never_fills_in_for_another_in_some_rows(read, tmp_path, rows):
    with pytest.raises(Stop, match=rf"line {len(rows)}: .* would be the \w+ of this row, but in other rows it stands"):
        read(rows)
    scored = launch(
        "sweeps.score", data=tmp_path / "rows", reward=["tests/reward_functions.py:constant"], out=tmp_path / "o"
    )
    scored.failed_with(f"line {len(rows)}: ", "would be the")


def test_a_mapped_gold_is_not_taken_for_the_response(read):
    assert read(rows_with(response="a", gold="42"), "answer=gold") == list("aaaa")


def test_a_verdict_that_names_the_winner(read):
    rows = rows_with(response_1="a", response_2="b", preference_strength=(1, 2))
    columns = "response_a=response_1", "response_b=response_2", "winner=preference_strength"
    assert read(rows, *columns, responses=2) == list("abab")
    assert read(rows, "preference_strength=preference_strength", responses=2) == list("bbbb")


@pytest.mark.parametrize("column", ["context", "input", "system", "history", "tools", "hint"])
def test_a_column_that_is_ignored_or_that_the_script_takes_is_in_no_text(read, column):
    value = {"history": [["PRIVATE", "PRIVATE"]], "tools": [{"name": "PRIVATE", "parameters": {}}]}.get(
        column, "PRIVATE"
    )
    rows = [{"question": "q", "response": "a", column: value}]
    for columns, options in (([f"ignore={column}"], {}), ([], dict(uses=[column])), ([], dict(context=column))):
        read(rows, *columns, **options)
        assert "PRIVATE" not in read.prompts[0] and read.data.train.columns(0)[column] == value
    with pytest.raises(Stop, match="takes that column for itself"):
        read(rows, f"prompt={column}", context=column)


def test_a_teachers_context_is_tokenised_once_and_a_huge_one_never(read, monkeypatch):
    rows, sizes, tokenised = rows_with(notes=("the cat", "a dog", "the mat", "cat " * 3_000_000)), [], Chat._tokenised
    monkeypatch.setattr(
        Chat, "_tokenised", lambda self, texts: sizes.append(sum(map(len, texts))) or tokenised(self, texts)
    )
    read(rows, responses=0, context="notes")
    assert read.data.report["train"]["dropped"] == {"too long": 1} and sum(sizes) < 1_000_000
    monkeypatch.setattr("common.data.cache.contexts._ids", None)
    read(rows, responses=0, context="notes")
    assert read.data.chat.decode(read.data.train.context("notes", 1)) == "a dog\n\n"


@pytest.mark.parametrize("name", [path.stem for path in sorted(FOLDER.glob("*.jinja"))])
@pytest.mark.slow
def test_the_header_of_a_users_turn_leads_to_the_first_question(name):
    chat = chat_of(name)
    if chat.jinja.before_next("user"):  # or it takes only lists of parts
        text = chat.render([user("FIRST"), assistant("a"), user("SECOND")], None, add_generation_prompt=True)
        assert chat.user_header and text.partition(chat.user_header)[2].lstrip(" ").startswith("FIRST")


@pytest.mark.parametrize("spelt", [dict, json.dumps])
def test_a_row_has_its_own_arguments_for_the_template(read, spelt):
    arguments = spelt({"enable_thinking": False, "unknown": 1}), None, spelt({"enable_thinking": None})
    read(rows_with(chat_template_kwargs=arguments), chat=chat_of("qwen3"), responses=0)
    assert [prompt.endswith("</think>\n\n") for prompt in read.prompts] == [True, False, False, True]
    assert read.data.report["train"]["notes"] == {
        '"unknown" in chat_template_kwargs, which the chat template never reads': 2
    }


def test_an_episode_is_rendered_with_its_rows_arguments(episodes, tmp_path):
    from players import TEMPLATE

    (template := tmp_path / "moody.jinja").write_text("{{ mood }}" + TEMPLATE)
    rows = [{"prompt": "a", "chat_template_kwargs": {"mood": mood}} for mood in ("good", "bad")]
    given = dict(tools=[f"{ROOT}/tests/players.py:add"], reward=["MINE:f"], chat_template=str(template))
    run = episodes("f = lambda completions: [0, 1, 2]", rows=rows, **given)
    assert [run.chat.decode(list(rollout.prompt))[:3] for rollout in run.step()] == ["goo", "bad"]


def test_named_templates_are_picked_as_transformers_picks_them(read, tmp_path):
    folder = tiny.save_model(
        max_position_embeddings=2000,
        folder=tmp_path / "model",
        template={"default": tiny.TEMPLATE, "tool_use": (FOLDER / "qwen2_5.jinja").read_text()},
    )
    chat, tool = Chat(ModelSource(folder)), {"type": "function", "function": {"name": "lookup", "parameters": {}}}
    calling = assistant("") | {
        "tool_calls": [{"type": "function", "function": {"name": "lookup", "arguments": {"a": 1}}}]
    }
    rows = [{"messages": [user("q"), calling], "tools": [tool]}, {"messages": [user("r"), assistant("a")]}]
    read(rows, chat=chat)
    for row, group in zip(rows, read.data.train.groups([0, 1]), strict=True):
        expected = chat.tokenizer.apply_chat_template(row["messages"], row.get("tools"), tokenize=False)
        assert chat.decode(group.prompt + group.responses[0], special=True) == expected


def test_parts_that_have_a_type_and_a_value(read):
    call = {"name": "lookup", "arguments": {"word": "elm"}}
    typed = [{"type": "text", "value": "Wait."}, {"type": "tool_call", "value": json.dumps(call)}]
    usual = assistant("Wait.") | {"tool_calls": [{"type": "function", "function": call}]}
    first, second = read(
        [{"messages": [user([{"type": "text", "value": "q"}]), turn]} for turn in (assistant(typed), usual)]
    )
    assert first == second and "elm" in first and read.prompts[0] == read.prompts[1]


def detailed(*pieces):
    ends = [len("".join(text for text, _ in pieces[: at + 1])) for at in range(len(pieces))]
    spans = [
        dict(begin_offset=end - len(text), end_offset=end - 1, train=on)
        for (text, on), end in zip(pieces, ends, strict=True)
    ]
    return assistant("".join(text for text, _ in pieces)) | {"train_detail": spans}


def in_parts(*pieces):
    return assistant([{"type": "text", "text": text, "loss_weight": float(on)} for text, on in pieces])


@pytest.mark.parametrize("form", [detailed, in_parts])
@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([("bad cat ", False), ("good dog", True)], [" good dog<|im_end|>\n"]),
        ([("good dog", True), (" bad cat", False)], ["good dog"]),
        ([("the", True), (" bad", False), (" mat", True)], ["the", " mat<|im_end|>\n"]),
    ],
)
def test_the_marked_text_of_a_turn_is_trained(read, form, pieces, expected):
    turn = form(*pieces)
    for row, responses in (
        ({"messages": [user("q"), turn]}, 1),
        ({"prompt": "q", "chosen": [turn], "rejected": "a"}, 2),
    ):
        read([row], responses=responses)
        (group,) = read.data.train.groups([0])
        assert "".join(trained_text(read.data.chat, group.responses[0])) == "".join(expected)
        assert turn_text(pieces) in read.data.chat.decode(group.prompt + group.responses[0])


def turn_text(pieces):
    return "".join(text for text, _ in pieces)


def test_nan_is_a_cell_without_a_value(read):
    nan, clean = float("nan"), read([{"instruction": "q", "output": "a"}])
    prompts = read.prompts
    assert read([{"instruction": "q", "output": "a", "input": nan, "system": nan, "tools": nan, "label": nan}]) == clean
    assert read.prompts == prompts
    assert read([{"messages": [user("q"), assistant("a") | {"tool_calls": nan, "weight": nan}]}]) == clean


def test_a_template_that_ends_turns_with_mere_text_gets_a_trained_eos(read, llama, tmp_path):
    (path := tmp_path / "plain.jinja").write_text(tiny.TEMPLATE.replace("{{ eos_token }}", " [end]\n"))
    chat = Chat(ModelSource(llama), str(path))
    read([{"messages": [user("q"), assistant("a"), user("r"), assistant("b")]}], chat=chat)
    (group,) = read.data.train.groups([0])
    assert ["".join(trained_text(chat, ids)) for ids in group.responses] == ["a [end]\n</s>", "b [end]\n</s>"]


def test_rows_that_the_template_would_garble_are_not_trained(read):
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
    blind, rows = chat_of("phi3"), rows_with(response="a", tools=[*tools])
    with pytest.raises(Stop, match="(?s)tools ignored by the chat template.*--columns ignore=tools"):
        read(rows, chat=blind)
    assert len(read(rows, "ignore=tools", chat=blind)) == 4
    assert len(read([row | {"system": "You may call look_up."} for row in rows], chat=blind)) == 4

    foreign = [{"prompt": f"<|user|>q{number}<|assistant|>", "response": "a"} for number in range(4)]
    with pytest.raises(Stop, match="(?s)templated for another model.*--chat-template none"):
        read(foreign)
    assert len(read(foreign, chat=Chat(source(), "none"))) == 4


def test_a_rows_own_template_arguments_hold_whatever_rows_came_before():
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"word": "cat"}}}
    turns = [user("q"), assistant("") | {"tool_calls": [call]}, {"role": "tool", "content": "r"}, assistant("a")]
    fresh, used = chat_of("qwen3"), chat_of("qwen3")
    used.encode_turns("q", "a", None, False)
    first, second = (
        chat.with_arguments({"enable_thinking": False}).encode_turns(turns[:-1], turns[-1:], None, False)
        for chat in (fresh, used)
    )
    assert first == second


@pytest.mark.parametrize("column", [{"system": "Be brief."}, {"history": [user("q"), assistant("a")]}])
def test_a_blank_prompt_takes_a_system_turn_or_a_history(column):
    example = to_example({"messages": [assistant("Hi")]} | column, 0, {}, may_be_blank=True)
    assert example.prompt == column.get("history", [{"role": "system", "content": "Be brief."}])


def test_a_gold_answer_beside_a_pair_is_not_the_demonstration(read):
    assert read(rows_with(chosen="worked", rejected="a worse text", answer="42")) == ["worked"] * 4
