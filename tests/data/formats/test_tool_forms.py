"""However a conversation with tools is written, it trains the same tokens: those that grpo.py would sample."""

import functools
import json

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from test_data import assistant, user
from test_parser import source
from test_sft import trained_text
from test_templates import FOLDER

from common.data import Chat, load_data
from common.data.formats.conversations import as_text
from common.data.formats.shapes import to_example
from common.data.formats.turns import Malformed, Unusable
from common.data.groups import trained_flags
from common.rollouts.tasks.parser import ToolCallParser

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
SCHEMAS = [{"name": name, "description": "Looks outside.", "parameters": PARAMETERS} for name in ("rain", "wind")]
TOOLS = [{"type": "function", "function": schema} for schema in SCHEMAS]

words = st.text('ab é"{:\\', min_size=1, max_size=6).map(lambda text: f"x{text}y")
values = st.one_of(words, st.integers(-9, 9), st.booleans(), st.lists(words, max_size=2))
arguments = st.dictionaries(st.sampled_from(["city", "name", "input"]), values, max_size=2)
calls = st.tuples(st.sampled_from(["rain", "wind"]), arguments, st.one_of(words, st.dictionaries(words, values)))
rounds = st.tuples(st.one_of(st.just(""), words), st.lists(calls, min_size=1, max_size=2))
conversations = st.tuples(words, words, st.lists(rounds, min_size=1, max_size=2), words)


def dumps(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def numbered(made):
    return [(f"call{number:05}", *call) for number, call in enumerate(made)]


def openai(system, question, steps, answer, encode=json.dumps, role="system"):
    turns = [{"role": role, "content": system}, user(question)]
    for text, made in steps:
        listed = [
            {"id": id, "type": "function", "function": {"arguments": encode(given), "name": name}}
            for id, name, given, _ in numbered(made)
        ]
        turns.append({"role": "assistant", "content": text or None, "tool_calls": listed})
        turns += [{"role": "tool", "tool_call_id": id, "content": dumps(out)} for id, *_, out in numbered(made)[::-1]]
    return {"messages": [*turns, assistant(answer)], "tools": TOOLS}


def openai_encoded_twice(*conversation):
    row = openai(*conversation, encode=lambda given: json.dumps(json.dumps(given)))
    return row | {"tools": json.dumps(json.dumps(TOOLS))}


def openai_old(system, question, steps, answer):
    turns = [{"role": "system", "content": system}, user(question)]
    for text, made in steps:
        turns += [assistant(text)] * bool(text)
        turns += [{"role": "assistant", "function_call": {"name": n, "arguments": json.dumps(a)}} for n, a, _ in made]
        turns += [{"role": "function", "name": name, "content": out} for name, _, out in made]
    return {"messages": [*turns, assistant(answer)], "functions": SCHEMAS}


def responses_api(system, question, steps, answer):
    def said(text):
        return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}

    items = [{"role": "user", "content": [{"type": "input_text", "text": question}]}]
    for text, made in steps:
        items += [said(text)] * bool(text)
        for id, name, passed, _ in numbered(made):
            items.append({"type": "function_call", "id": "fc", "call_id": id, "name": name, "arguments": dumps(passed)})
        items += [{"type": "function_call_output", "call_id": id, "output": out} for id, *_, out in numbered(made)]
    tools = [{"type": "function", **schema} for schema in SCHEMAS]
    return {"instructions": system, "input": items, "output": [said(answer)], "tools": tools}


def anthropic(system, question, steps, answer):
    def blocks(text):
        return [{"type": "text", "text": text}] * bool(text)

    turns = [user(blocks(question))]
    for text, made in steps:
        uses = [{"type": "tool_use", "id": id, "name": name, "input": given} for id, name, given, _ in numbered(made)]
        results = [
            {"type": "tool_result", "tool_use_id": id, "content": blocks(dumps(out))} for id, *_, out in numbered(made)
        ]
        turns += [assistant(blocks(text) + uses), user(results)]
    tools = [{"name": s["name"], "description": s["description"], "input_schema": PARAMETERS} for s in SCHEMAS]
    return {"system": blocks(system), "messages": [*turns, assistant(blocks(answer))], "tools": tools}


def sharegpt(said, **columns):
    return {"conversations": [{"from": who, "value": text} for who, text in said], **columns}


def llama_factory(system, question, steps, answer):
    said = [("human", question)]
    for text, made in steps:
        said += [("gpt", text)] * bool(text)
        said.append(("function_call", json.dumps([{"name": name, "arguments": given} for name, given, _ in made])))
        said.append(("observation", "\n</tool_response>\n<tool_response>\n".join(dumps(out) for *_, out in made)))
    return sharegpt([*said, ("gpt", answer)], system=system, tools=json.dumps(SCHEMAS))


def hermes(system, question, steps, answer):
    stock = "You are a function calling AI model. Use what is in <tools></tools>:\n<tools>\n{}\n</tools>\nCall as in "
    listing = stock.format(TOOLS) + "<tool_call>\n{'name': ...}\n</tool_call>"
    said = [("system", f"{system}\n{listing}"), ("human", question)]
    for text, made in steps:
        tagged = [f"<tool_call>\n{dumps({'arguments': given, 'name': name})}\n</tool_call>" for name, given, _ in made]
        results = [f"<tool_response>\n{dumps({'name': n, 'content': out})}\n</tool_response>\n" for n, _, out in made]
        said += [("gpt", "\n".join([text, *tagged])), ("tool", "".join(results))]
    return sharegpt([*said, ("gpt", answer)])


def ms_swift(system, question, steps, answer):
    turns = [{"role": "system", "content": system}, user(question)]
    for text, made in steps:
        turns += [assistant(text)] * bool(text)
        turns += [{"role": "tool_call", "content": dumps({"name": n, "parameters": given})} for n, given, _ in made]
        turns += [{"role": "tool_response", "content": dumps(out)} for *_, out in made]
    return {"messages": [*turns, assistant(answer)], "tools": [json.dumps(tool) for tool in TOOLS]}


FORMS = [openai, openai_encoded_twice, openai_old, responses_api, anthropic, llama_factory, hermes, ms_swift]


@functools.cache
def chat_of(name):
    return Chat(source(True), str(FOLDER / f"{name}.jinja"))


def encoded(chat, row):
    example = to_example(json.loads(json.dumps(row)), 1, {}, every_turn=True, writes_calls=chat.writes_calls)
    prompt, responses, _ = chat.encode_turns(example.prompt, example.responses[0], example.tools, False)
    return [(prompt + ids, [False] * len(prompt) + trained_flags(ids)) for ids in responses]


def outcome(chat, row):
    try:
        return encoded(chat, row)
    except Unusable as reason:
        return str(reason)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "gptoss", "glm4moe", "gemma4", "mistral_large_4"])
@settings(max_examples=12)
@given(conversations)
def test_every_form_gives_the_same_ids_and_the_same_mask(name, conversation):
    chat = chat_of(name)
    expected = outcome(chat, openai(*conversation))
    assert isinstance(expected, list) or (name == "gptoss" and any(made[1:] for _, made in conversation[2]))
    for form in FORMS[1:]:
        assert outcome(chat, form(*conversation)) == expected, form.__name__
    if "developer" not in chat.template:
        assert outcome(chat, openai(*conversation, role="developer")) == expected


def test_the_common_form_is_what_the_template_renders():
    chat, function = chat_of("qwen2_5"), {"name": "rain", "arguments": {"city": "Oslo"}}
    turns = [
        {"role": "system", "content": "Hi"},
        user("Wet?"),
        assistant("") | {"tool_calls": [{"function": function}]},
    ]
    turns += [{"role": "tool", "content": '{"mm": 3}'}, assistant("Yes.")]
    ((ids, flags),) = encoded(chat, hermes("Hi", "Wet?", [("", [("rain", {"city": "Oslo"}, {"mm": 3})])], "Yes."))
    assert ids == chat.tokenizer.apply_chat_template(turns, TOOLS, chat_template=chat.template)["input_ids"]
    trained = chat.decode([token for token, flag in zip(ids, flags, strict=True) if flag], special=True)
    assert trained == f"<tool_call>\n{json.dumps(function)}\n</tool_call><|im_end|>\nYes.<|im_end|>\n"


@pytest.mark.parametrize("part", range(2))
@pytest.mark.parametrize("reasons", [False, True])
@pytest.mark.slow
def test_after_a_result_sft_trains_in_the_context_where_grpo_samples(reasons, part):
    def answer(text, city=None):
        call = {"tool_calls": [{"function": {"name": "rain", "arguments": {"city": city}}}]} if city else {}
        return assistant(text) | call | ({"reasoning_content": f"Think {text or city}."} if reasons else {})

    said = [answer("", "Oslo"), answer("", "Bergen"), answer("Both wet.")]
    results = [{"role": "tool", "name": "rain", "content": text} for text in ("3 mm", "9 mm")]
    turns, checked = [user("Wet?"), said[0], results[0], said[1], results[1], said[2]], set()
    for path in sorted(FOLDER.glob("*.jinja"))[part::2]:
        chat = chat_of(path.stem)
        dialect, found = ToolCallParser(chat), outcome(chat, {"messages": turns, "tools": TOOLS})
        if dialect.problem or (reasons and found == "left out by the chat template (the reasoning)"):
            continue
        context = chat.encode(turns[:1], [], TOOLS).prompt  # the loop of grpo.py --tools
        for turn, result in zip(said, [*results, None], strict=True):
            ids, flags = next(each for each in found if each[0][: len(context)] == context and each[0] != context)
            end = next(at for at in range(len(context), len(ids)) if ids[at] in dialect.stop_ids) + 1
            assert all(flags[len(context) : end]) and not flags[len(context) - 1], path.stem
            message, problem = dialect.read(context, ids[len(context) : end], TOOLS)
            wrote = [call["function"] for call in message.get("tool_calls", ())]
            assert not problem and wrote == [call["function"] for call in turn.get("tool_calls", ())], path.stem
            assert message["content"].strip().endswith(turn["content"]), path.stem
            assert not reasons or turn["reasoning_content"] in chat.decode(ids[len(context) : end]), path.stem
            context = ids[:end] + (dialect.result_ids([result], TOOLS) if result else [])
        checked.add(path.stem)
    assert len(checked) > 30


def test_gpt_oss_trains_the_final_channel_after_its_own_reasoning():
    chat, call = chat_of("gptoss"), {"function": {"name": "rain", "arguments": {}}}
    turns = [user("Wet?"), assistant("") | {"reasoning_content": "Look.", "tool_calls": [call]}]
    turns += [{"role": "tool", "content": "3 mm"}]
    _, (response,), _ = chat.encode_turns(turns, "Yes.", TOOLS, False)
    first, last = trained_text(chat, response)
    assert "Look." in first and last == "<|channel|>final<|message|>Yes.<|return|>"


@pytest.mark.parametrize("name", ["qwen3", "smollm2", "phi3", "gptoss"])
def test_a_developer_is_the_system_where_the_template_has_no_such_role(name):
    system, developer = ({"role": role, "content": "Be brief."} for role in ("system", "developer"))
    both = system | {"content": "Be brief.\n\nBe brief."}
    for given_turns, expected in (([developer], [system]), ([system, developer], [both])):
        assert chat_of(name).encode([*given_turns, user("a")], ["b"]) == chat_of(name).encode(
            [*expected, user("a")], ["b"]
        )


def test_reasoning_blocks_and_items_are_reasoning():
    expected = encoded(chat_of("qwen3"), {"messages": [user("a"), assistant("b") | {"reasoning_content": "Hm."}]})
    block, item = {"type": "thinking", "thinking": "Hm."}, {"type": "reasoning", "summary": [{"text": "Hm."}]}
    for turns in ([assistant([block, {"type": "text", "text": "b"}])], [item, assistant("b")]):
        assert encoded(chat_of("qwen3"), {"messages": [user("a"), *turns]}) == expected


def test_tags_stay_text_where_the_template_writes_no_calls_or_the_call_is_broken():
    row = hermes("Hi", "Wet?", [("", [("rain", {}, "3 mm")])], "Yes.")
    ((ids, _),) = encoded(chat_of("smollm2"), row)
    assert all(turn["value"] in chat_of("smollm2").decode(ids) for turn in row["conversations"])
    ((ids, _),) = encoded(chat_of("qwen2_5"), {"prompt": "a", "completion": "<tool_call>{</tool_call>", "tools": TOOLS})
    assert "assistant\n<tool_call>{</tool_call>" in chat_of("qwen2_5").decode(ids)


def test_a_template_that_wants_its_arguments_as_text_gets_them_so():
    found = encoded(chat_of("deepseekv3"), openai("Hi", "Wet?", [("", [("rain", {"city": "Oslo"}, "3 mm")])], "Yes."))
    assert '{"city": "Oslo"}' in chat_of("deepseekv3").decode(found[0][0])


@pytest.mark.parametrize(
    "call",
    [
        {"name": "rain", "city": "Oslo"},
        {"name": "set_light", "on": True},
        {"name": "a", "args": {"b": 1}, "input": {"c": 2}},
    ],
)
def test_arguments_that_would_be_lost_stop_the_run(call):
    with pytest.raises(Malformed, match="arguments of a tool call are unclear"):
        to_example({"messages": [user("a"), assistant("") | {"tool_calls": [call]}]}, 1, {}, every_turn=True)


@pytest.mark.parametrize("write", [lambda chats: "\n".join(map(json.dumps, chats)), lambda c: json.dumps(c, indent=1)])
def test_bare_lists_of_messages_are_chats(tmp_path, write):
    chats = [[user(f"q{n} ]["), assistant(f"a{n}")] for n in range(3)]
    (tmp_path / "bare").write_text(write(chats))
    files = str(tmp_path / "bare"), tiny.write_rows(tmp_path / "named", [{"messages": turns} for turns in chats])
    bare, named = (
        load_data(chat_of("qwen2_5"), file, None, 0, 999, [], responses=1, every_turn=True) for file in files
    )
    assert len(bare.train) == 3 and bare.train.fingerprint == named.train.fingerprint


CALL = {"id": "a", "type": "function", "function": {"name": "rain", "arguments": {"input": "x"}}}
PART = {"type": "tool_use", "id": "a", "name": "rain", "input": {"input": "x"}}


@pytest.mark.parametrize(
    "written",
    [
        [{"role": "assistant", "content": [{"type": "text", "text": "so"}, PART], "tool_calls": [CALL]}],
        [assistant("so") | {"tool_calls": [{"id": "a", "function": {"name": "rain"}, "arguments": {"input": "x"}}]}],
        [assistant("so") | {"tool_calls": [{"id": "a", "name": "rain", "args": [], "kwargs": {"input": "x"}}]}],
        [assistant("so") | {"tool_calls": [{"id": "a", "type": "custom", "custom": {"name": "rain", "input": "x"}}]}],
        [assistant("so") | {"toolCalls": [CALL]}],
        [assistant("so") | {"additional_kwargs": {"tool_calls": [CALL]}}],
        [{"type": "custom_tool_call", "call_id": "a", "name": "rain", "input": "x"}, assistant("so")],
    ],
)
def test_a_call_is_read_once_and_whole(written):
    _, turn, result = as_text([user("q"), *written, {"role": "tool", "tool_call_id": "a", "content": None}], "messages")
    assert (turn["content"], turn["tool_calls"], result["content"]) == ("so", [CALL], "")


@pytest.mark.parametrize("result", [[{"text": "a"}, {"text": "b"}], {"type": "text", "text": "a", "author": "b"}])
def test_a_result_that_only_resembles_text_stays_json(result):
    assert json.loads(as_text([{"role": "tool", "content": result}], "messages")[0]["content"]) == result
