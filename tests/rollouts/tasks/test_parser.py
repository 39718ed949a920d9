"""Tool calls in each family's spelling, under the templates that TRL ships."""

import functools
import json
import re
from types import SimpleNamespace

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT
from test_templates import FOLDER, MARKERS

from common.data import Chat
from common.messages import Stop
from common.rollouts.tasks.parser import ToolCallParser

NAMES = "qwen2_5 qwen3 qwen3_5_think qwen3_5_nothink qwen3_coder llama3_1 gptoss glm4moe glm5 gemma4 gemma4_v10".split()  # noqa: SIM905
TYPES = {"code": "string", "count": "integer", "flag": "boolean", "items": "array"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind, "description": ""} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs.", "parameters": PARAMETERS}}]
ASKED = [{"role": "user", "content": "Go"}]


@functools.cache
def source(tags):
    markers = {found for path in FOLDER.glob("*.jinja") for found in re.findall(MARKERS, path.read_text())}
    markers |= {"<|tool_response>", "<|constrain|>", *["<tool_call>", "</tool_call>", "<|tool_call>", '<|"|>'] * tags}
    config = SimpleNamespace(eos_token_id=1, vocab_size=10**6)
    tokenizer = tiny.tokenizer(special=sorted(markers))
    return tiny.source_of(tokenizer, config, FOLDER)


@functools.cache
def speaker(name, tags=True):
    chat = Chat(source(tags), str(FOLDER / f"{name}.jinja"))
    return chat, ToolCallParser(chat)


def written(name, arguments, tags=True):
    """The turn with a call, and the ids of its context and of what the model writes."""
    chat, dialect = speaker(name, tags)
    call = {"type": "function", "id": "call00000", "function": {"name": "run", "arguments": arguments}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    context, (ids,), _ = chat.encode(ASKED, [[turn]], TOOLS)
    return turn, context, ids[: 1 + next(at for at, token in enumerate(ids) if token in dialect.stop_ids)]


def read(name, text):
    chat, dialect = speaker(name)
    return dialect.read(chat.encode(ASKED, [], TOOLS).prompt, chat.ids(text), TOOLS)


@pytest.mark.parametrize("name", NAMES)
@given(
    code=st.text(' \n\t"\\{}:,é019ab', max_size=12),
    count=st.integers(-99, 99),
    flag=st.booleans(),
    items=st.lists(st.integers(0, 9), max_size=2),
)
def test_any_arguments_read_back(name, code, count, flag, items):
    arguments = dict(code=code, count=count, flag=flag, items=items)
    _, context, ids = written(name, arguments)
    message, problem = speaker(name)[1].read(context, ids, TOOLS)
    assert not problem and [call["function"] for call in message["tool_calls"]] == [
        dict(name="run", arguments=arguments)
    ]


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_a_result_is_appended_as_the_template_would_write_it(name, tags):
    (chat, dialect), (turn, context, ids) = speaker(name, tags), written(name, {"count": 1}, tags)
    result = {"role": "tool", "name": "run", "content": "forty two", "tool_call_id": "call00000"}
    rendered = chat.render([*ASKED, turn, result], TOOLS, add_generation_prompt=True)
    appended = chat.decode(context + ids + dialect.result_ids([result], TOOLS), special=True)
    assert appended.replace("<think>\n\n</think>\n\n" * (name == "qwen3"), "") == rendered  # which it would rewrite


@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_was_cut_off_is_none(name):
    (_, dialect), (_, context, ids) = speaker(name), written(name, {"code": "rm -r build/old", "count": 12})
    for end in range(1, len(ids) - 1):
        assert "tool_calls" not in dialect.read(context, ids[:end], TOOLS, whole=False)[0]
        assert "tool_calls" not in dialect.read(context, ids[:end] + ids[-1:], TOOLS)[0], end
    assert "tool_calls" not in dialect.read(context, ids[:-1], TOOLS, whole=False)[0]


@pytest.mark.parametrize(
    ("name", "text", "thought", "content", "counts"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.run "
            '<|constrain|>json<|message|>{"count": 1}<|call|>',
            "Hm.",
            "",
            [1],
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four.<|return|>",
            "Hm.",
            "Four.",
            [],
        ),
        (
            "qwen3",
            '<think>\nA <tool_call>?\n</think>\n\nSo:\n<tool_call>\n{"name": "run", "arguments": {"count": 1}}\n'
            '</tool_call>\n<tool_call>\n{"name": "run", "arguments": "{\\"count\\": 2}"}\n</tool_call><|im_end|>',
            "A <tool_call>?",
            "So:",
            [1, 2],
        ),
        ("qwen3_5_think", "Hm.\n</think>\n\nFour.<|im_end|>", "Hm.", "Four.", []),
        ("qwen3_5_think", "Maybe four<|im_end|>", "Maybe four", "", []),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Four.<turn|>", "Hm.", "Four.", []),
        ("llama3_1", '<|python_tag|>{"name": "run", "parameters": {"count": 1}}<|eot_id|>', None, "", [1]),
        ("llama3_1", '{"answer": 4}<|eot_id|>', None, '{"answer": 4}', []),
        ("llama3_1", 'It has {"name": "Ann"}<|eot_id|>', None, 'It has {"name": "Ann"}', []),
    ],
)
def test_what_models_really_write(name, text, thought, content, counts):
    message, problem = read(name, text)
    found = [call["function"]["arguments"]["count"] for call in message.get("tool_calls", ())]
    assert (message.get("reasoning_content"), message["content"], found, problem) == (thought, content, counts, "")


@pytest.mark.parametrize(
    "inside",
    ["{", "[1]", '{"arguments": {}}', '{"name": 1}', '{"name": "run", "arguments": [1]}', '{"name": "\\ud800"}'],
)
def test_a_call_that_cannot_be_read_stays_text_and_is_reported(inside):
    message, problem = read("qwen2_5", f"<tool_call>{inside}</tool_call><|im_end|>")
    assert (
        message == {"role": "assistant", "content": f"<tool_call>{inside}</tool_call>"} and "cannot be read" in problem
    )


@pytest.mark.parametrize("name", NAMES)
@given(data=st.data())
def test_no_reply_raises(name, data):
    (_, dialect), (_, context, ids) = speaker(name), written(name, {"code": "a", "count": 1})
    reply = data.draw(
        st.lists(st.sampled_from([ids, ids[:-1], *(ids[at : at + 5] for at in range(len(ids)))]), min_size=1)
    )
    assert isinstance(dialect.read(context, sum(reply, []), TOOLS)[0]["content"], str)


def test_an_unknown_spelling_asks_for_a_pattern_and_takes_one(tmp_path):
    assert "leaves tool calls out" in speaker("smollm2")[1].problem
    calls = (
        "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }};{% endfor %}"
    )
    (tmp_path / "own.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls))
    chat = Chat(source(True), str(tmp_path / "own.jinja"))
    assert "CALL probe" in ToolCallParser(chat).problem and "--response-template FILE" in ToolCallParser(chat).problem

    pattern = re.search(r"```json\n(.*?)```", (ROOT / "docs/episodes.md").read_text(), re.DOTALL)[1]
    (tmp_path / "own.json").write_text(pattern)
    message, _ = ToolCallParser(chat, str(tmp_path / "own.json")).read(
        [], chat.ids('Ok CALL run {"count": 2};</s>'), TOOLS
    )
    assert message["content"] == "Ok" and message["tool_calls"][0]["function"]["arguments"] == {"count": 2}
    for wrong in (json.loads(pattern.replace("CALL", "CELL")), {"fields": {"content": {"typo": 1}}}, []):
        (tmp_path / "own.json").write_text(json.dumps(wrong))
        with pytest.raises(Stop, match="--response-template .*own.json.*does not read back"):
            ToolCallParser(chat, str(tmp_path / "own.json"))
