"""No text of a row is lost without a count, under any template that TRL ships."""

import functools
import importlib.util
import itertools
import random
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from test_data import assistant, user

from common.data import Chat, load_data
from common.data.chat.turn_by_turn import encode_turn_by_turn
from common.data.formats.turns import Unusable
from common.hub import ModelSource
from common.messages import Stop

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
MARKERS = r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>|<\|turn>|<turn\|>|</?think>"
CALL = {"type": "function", "function": {"name": "forecast", "arguments": {"town": "Bergen"}}}
CALLING = assistant("") | {"tool_calls": [CALL]}
REASONED = "<think>\nHalf of eight.\n</think>\n\n4"


@functools.cache
def source():
    markers = {found for path in FOLDER.glob("*.jinja") for found in re.findall(MARKERS, path.read_text())}
    config = SimpleNamespace(eos_token_id=1, vocab_size=10**6)
    tokenizer = tiny.tokenizer(special=sorted(markers))
    return tiny.source_of(tokenizer, config, FOLDER)


def chat_of(name, arguments="{}", **options):
    return Chat(source(), str(FOLDER / f"{name}.jinja"), arguments, **options)


def texts(chat, prompt, responses):
    prompt, responses, notes = chat.encode(prompt, responses)
    return chat.decode(prompt, special=True), [chat.decode(ids, special=True) for ids in responses], notes


def random_row(generator):
    """Each word occurs once, and its first letter says whether it is in the prompt, its reasoning or the response."""
    numbers = itertools.count(100)

    def words(kind):
        return generator.choice([" ", "\n", ', "é" ']).join(f"{kind}{next(numbers)}w" for _ in range(2))

    def answer(kind, thought, calls):
        turn, place = assistant(words(kind)), generator.choice(["", "", "inline", "reasoning_content", "thinking"])
        if calls:
            call = {"name": words(kind)[:5], "arguments": {words(kind)[:5]: words(kind)}}
            turn = assistant("") | {"tool_calls": [{"type": "function", "id": "call00001", "function": call}]}
        if place == "inline":
            turn["content"] = f"<think>\n{words(thought)}\n</think>\n\n{turn['content']}"
        return [turn | ({place: words(thought)} if place not in ("", "inline") else {})]

    def exchange(kind, thought):
        result = {"role": generator.choice(["tool", "ipython"]), "content": words(kind), "tool_call_id": "call00001"}
        calls = [*answer(kind, thought, True), result] if generator.random() < 0.25 else []
        return calls + answer(kind, thought, not calls and kind == "R" and generator.random() < 0.3)

    prompt = [{"role": role, "content": words("P")} for role in generator.choice([[], [], ["system"], ["developer"]])]
    if generator.random() < 0.5:
        prompt += [user(words("P")), *exchange("P", "T")]
    return [*prompt, user(words("P"))], [exchange("R", "R") for _ in range(generator.choice([0, 1, 2]))]


@pytest.mark.parametrize("part", range(4))
@pytest.mark.slow
def test_every_word_is_rendered_or_the_row_is_counted(part):
    kept = dropped = 0
    for path in sorted(FOLDER.glob("*.jinja"))[part::4]:
        chat, generator = chat_of(path.stem), random.Random(path.stem)
        for prompt, responses in (random_row(generator) for _ in range(10)):
            try:
                opening, answers, notes = texts(chat, prompt, responses)
            except Unusable:
                dropped += 1
                continue
            kept += 1
            excused = "T" * any("earlier turns" in note for note in notes)
            for response, answer in zip(responses or [[]], answers or [""], strict=True):
                for word in re.findall(r"[PTR]\d{3}w", repr(prompt + response)):
                    assert word in (answer if word[0] == "R" else opening + answer) or word[0] in excused, (path, word)
    assert kept > dropped > 0


@pytest.mark.slow
def test_every_template_for_text_keeps_a_plain_pair_and_teaches_it_to_stop():
    for path in FOLDER.glob("*.jinja"):
        if not path.stem.startswith(("idefics", "llava", "smolvlm")):  # these read only lists of parts
            chat = chat_of(path.stem)
            _, (short, long), _ = chat.encode("Say it.", ["So.", "So. So."])
            assert short != long[: len(short)], path


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3", "qwen3", "gptoss", "llama3_1", "glm4moe"])
@pytest.mark.parametrize("field", [None, "reasoning_content", "thinking"])
def test_a_responses_reasoning_is_trained_wherever_it_is_written(name, field):
    response = [assistant("4") | {field: "Half of eight."} if field else assistant(REASONED)]
    prompt, (answer,), _ = texts(chat_of(name), "8 / 2?", [response])
    assert re.search(r"Half of eight\..*4", answer, re.DOTALL) and (prompt + answer).count("<think>") <= 1


def test_reasoning_needs_a_template_that_is_set_to_think():
    with pytest.raises(Unusable, match=r"left out by the chat template \(the reasoning\)"):
        chat_of("deepseekv3_v6").encode("8 / 2?", [REASONED])
    prompt, (answer,), _ = texts(chat_of("deepseekv3_v6", '{"thinking": true}'), "8 / 2?", [REASONED])
    assert (prompt + answer).endswith(f"<｜Assistant｜>{REASONED}<｜end▁of▁sentence｜>")
    with pytest.raises(Unusable, match="the reasoning"):  # its users' `apply_chat_template` would remove it
        chat_of("deepseek_r1_distill", scoring=True).encode("8 / 2?", [REASONED])


def test_earlier_reasoning_goes_as_it_does_in_use_and_is_noted():
    prompt, _, notes = texts(chat_of("qwen3"), [user("a"), assistant(REASONED), user("b")], ["c"])
    assert "Half" not in prompt and "reasoning in earlier turns, which the chat template leaves out" in notes


@pytest.mark.parametrize(
    ("name", "prompt", "response", "what"),
    [
        ("gemma3", "Rain?", [CALLING], "a tool call"),
        ("deepseek_r1_distill", [{"role": "system", "content": "a"}] * 2 + [user("b")], "c", "the system's text"),
    ],
)
def test_what_a_template_leaves_out_drops_the_row(name, prompt, response, what):
    with pytest.raises(Unusable, match=what):
        chat_of(name).encode(prompt, [response])


def test_a_template_that_cuts_text_is_seen_and_reported(tmp_path, llama):

    (tmp_path / "cuts.jinja").write_text(tiny.TEMPLATE.replace("m.content", "m.content[:150]"))
    rows = tiny.write_rows(tmp_path / "rows", [*tiny.pairs(2), {"prompt": "the " * 50, "chosen": "a", "rejected": "b"}])
    data = load_data(Chat(ModelSource(llama), str(tmp_path / "cuts.jinja")), rows, None, 0, 400, [], responses=2)
    assert data.report["train"]["dropped"] == {"left out by the chat template (the user's text)": 1}


def test_a_template_that_closes_no_turn_trains_the_token_that_opens_the_next():
    chat = chat_of("glm4moe")
    _, (said, called), _ = texts(chat, "Rain?", ["No.", [CALLING]])
    assert said.endswith("No.<|user|>") and called.endswith("</tool_call><|observation|>")
    assert set(chat.tokenizer.convert_tokens_to_ids(["<|user|>", "<|observation|>"])) <= chat.stop_ids
    assert texts(chat_of("glm4moe", scoring=True), "Rain?", ["No."])[1][0].endswith("No.")


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3", "phi3", "deepseekv3", "mistral_v3"])
def test_text_that_is_templated_already_gives_the_same_ids(name):
    chat = chat_of(name)
    expected = chat.encode("the cat", ["sat", "ran"])
    prompt, answers, _ = texts(chat, "the cat", ["sat", "ran"])
    bare = [answer[: answer.index(word) + 3] for answer, word in zip(answers, ("sat", "ran"), strict=True)]
    for given in ((prompt, answers), (prompt.removeprefix("<s>"), bare), ([user(prompt)], bare), ("the cat", answers)):
        found = chat.encode(*given)
        assert found.prompt + found.responses[0] == expected.prompt + expected.responses[0] and found.notes
    assert chat.encode(texts(chat, "the cat", [])[0], []).prompt == chat.encode("the cat", []).prompt


def test_a_header_in_the_responses_is_not_trained_and_talk_of_markers_is_not_templated():
    chat = chat_of("qwen3_instruct_2507")
    given = "<|im_start|>user\na<|im_end|>\n", ["<|im_start|>assistant\nb<|im_end|>\n"]
    assert chat.encode(*given)[:2] == chat.encode("a", ["b"])[:2]
    assert (
        chat.encode("a", given[1])[:2] == chat.encode(given[0], [given[0] + given[1][0]])[:2] == chat.encode(*given)[:2]
    )
    assert texts(chat, "Why <|im_end|>?", [])[0].startswith("<|im_start|>user\nWhy")


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "phi3", "glm4moe", "deepseek_r1_distill", "qwen3_5_think"])
def test_a_templated_prompt_gets_the_generation_prompt_that_it_lacks(name):
    chat, turns = chat_of(name), [user("a"), assistant("b"), user("c")]
    text = chat.tokenizer.apply_chat_template(turns, chat_template=chat.template, tokenize=False)
    assert texts(chat, text, [])[0] == texts(chat, turns, [])[0]


def test_markdown_is_not_a_template_in_plain_words(tmp_path):
    (path := tmp_path / "words.jinja").write_text(tiny.TEMPLATE.replace("<|turn|>", "### "))
    assert (
        texts(Chat(source(), str(path)), "### Task", ["### Summary"])[0] == "<s>### user\n### Task</s>### assistant\n"
    )


@pytest.mark.parametrize(
    ("name", "prefill", "ending"),
    [
        ("qwen2_5", "Step 1: ", "<|im_start|>assistant\nStep 1: "),
        ("gptoss", "Step 1:", "<|message|>Step 1:"),
        ("qwen3", "<think>\nFirst", "<|im_start|>assistant\n<think>\nFirst"),
        ("deepseek_r1_distill", "<think>\nFirst", "<｜Assistant｜><think>\nFirst"),
    ],
)
def test_a_prefill_stays_open(name, prefill, ending):
    assert texts(chat_of(name), [user("a"), assistant(prefill)], [])[0].endswith(ending)


def test_the_report_says_why_most_rows_went(tmp_path):

    rows = tiny.write_rows(tmp_path / "rows", [{"prompt": "Rain?", "chosen": [CALLING], "rejected": "No."}])
    with pytest.raises(Stop, match=r"dropped 1: left out by the chat template \(a tool call\).*\n.*--chat-template"):
        load_data(chat_of("gemma3"), rows, None, 0, 400, [], responses=2)


@pytest.mark.slow
def test_a_long_chat_gets_the_same_ids_at_once_and_from_remembered_segments_as_turn_by_turn():
    generator, at_once = random.Random(0), set()
    for name in sorted(path.stem for path in FOLDER.glob("*.jinja")):
        chat = chat_of(name)
        for system in ([], [{"role": "system", "content": " Be brief. "}]) * 2:
            texts = (
                "".join(generator.choices(["the", " cat", "\n", " ", "é", "s"], k=3)).join("a " if n % 3 else "\nb")
                for n in range(10)
            )
            turns = [*system, *(role(text) for role, text in zip([user, assistant] * 5, texts, strict=True))]
            results = []
            for encode in (functools.partial(encode_turn_by_turn, chat), chat.encode_turns):
                try:
                    prompt, responses, notes = encode(turns[:-1], turns[-1:], None, False)
                    results.append((prompt, responses, [ids.trained for ids in responses], notes))
                except Unusable as reason:
                    results.append(str(reason))
            assert results[0] == results[1], name
            at_once |= {name} if chat._encode_at_once(turns) else set()
    assert {"qwen2_5", "llama3_2", "gemma3"} <= at_once and not {"qwen3", "gptoss"} & at_once
