"""Reads a column's value as text or messages, however its source writes roles, parts, tool calls and results."""

import re
from typing import Any

from common.data.calls import TOOL_ROLES, as_call, as_result, calls_in
from common.data.masks import flags_in, joined_flags
from common.data.turns import REASONING_FIELDS, Malformed, Message, Text, as_string
from common.data.values import structure
from common.messages import shorten

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response", "tool_result"), "tool")
_CALLING_ROLES = ("function_call", "tool_call")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_TRANSCRIPT_TURN = re.compile(r"(?:^\n?\n?|\n\n)(Human|Assistant): ?")

# The `type` of a part of a message. The Responses API also has some of these as items between messages.
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("reasoning", "thinking", "redacted_thinking")
_CALL_TYPES = ("tool_use", "function_call", "tool_call", "custom_tool_call")
_RESULT_TYPES = ("tool_result", "function_call_output", "custom_tool_call_output")
_CALL_FIELDS = ("tool_calls", "function_call", "tool_call", "toolCalls")
_PART_TYPES = (*_TEXT_TYPES, *_REASONING_TYPES, *_CALL_TYPES, *_RESULT_TYPES)
_TEXT_KEYS = {"type", "text", "annotations", "citations", "cache_control", "_meta"}  # with any other, it is data
_MEDIA_TYPE = re.compile(r"(input_)?(image|audio|video|file|document)(_url)?")


def from_transcript(text: str) -> list[Message]:
    parts = _TRANSCRIPT_TURN.split(text)[1:]
    speakers = zip(parts[0::2], parts[1::2], strict=True)
    return [{"role": "user" if who == "Human" else "assistant", "content": said} for who, said in speakers]


def is_message(value: Any) -> bool:
    """Whether it has the keys of one. Its role may still be wrong."""
    if not isinstance(value, dict):
        return False
    return bool(value.keys() & {"role", "from"} and value.keys() & {"content", "value", "tool_calls", "function_call"})


def unpacked(value: Any) -> Any:
    """Messages that were stored as JSON or Python text. Any other text stays text, also if it is JSON."""
    if not isinstance(value, str) or not re.search("""["'](role|from)["']""", value):
        return value
    parsed = structure(value)
    turns = parsed.get("messages", parsed.get("input", [parsed])) if isinstance(parsed, dict) else parsed
    if not (isinstance(turns, list) and turns and is_message(turns[0])):
        return value
    role = str(turns[0].get("role") or turns[0].get("from")).strip().lower()
    return parsed if role in (*_KNOWN_ROLES, *_ROLES, *_CALLING_ROLES) else value


def as_text(value: Any, name: str, role: str = "assistant") -> Text:
    """`name` is the column's. `role` is for parts that stand outside any message."""
    value = unpacked(value)
    if not isinstance(value, dict | list):
        return as_string(value, name)
    items = value if isinstance(value, list) else [value]
    if items and all(_is_bare_part(item) for item in items):
        items = [{"role": role, "content": items}]
    turns: list[Message] = []
    for turn in (turn for item in items for turn in _messages(item, name)):
        awaits_result = turn["role"] in TOOL_ROLES and len(turns) > 1 and "tool_calls" in turns[-2]
        if awaits_result and turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]:
            turns[-2:] = [_joined(*turns[-2:])]  # text between a call and its result
        if turns and _goes_on(turns[-1], turn):
            turn = _joined(turns.pop(), turn)
        turns.append(turn)
    return turns


def _is_bare_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in _PART_TYPES and not item.keys() & {"role", "from"}


def _goes_on(before: Message, turn: Message) -> bool:
    """Several formats write one assistant turn as many: its reasoning, its text, and each of its calls."""
    if not before["role"] == turn["role"] == "assistant":
        return False
    only_reasons = not before["content"] and "tool_calls" not in before and before.keys() & set(REASONING_FIELDS)
    return bool(only_reasons) or ("tool_calls" in turn and not turn["content"])


def _joined(before: Message, turn: Message) -> Message:
    joined = before | turn | joined_flags([before, turn]) | {"content": before["content"] + turn["content"]}
    for key in ("tool_calls", *REASONING_FIELDS):
        if before.get(key) and turn.get(key):
            joined[key] = before[key] + turn[key]
    return joined


def _messages(item: Any, name: str) -> list[Message]:
    """One message, unless it holds the results of tools, which each become one."""
    if _is_bare_part(item):
        item = {"role": "assistant", "content": [item]}
    given = {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    if any(given.get(key) for key in ("image", "images", "audio", "video")):
        raise Malformed(f'a message in "{name}" has a part that is not text. Only text is trained: remove the row.')
    role = str(given.pop("role", None) or given.pop("from", "")).strip().lower()
    raw = given.get("additional_kwargs") if isinstance(given.get("additional_kwargs"), dict) else {}  # LangChain's
    written = [given.pop(key, None) for key in _CALL_FIELDS] + [(raw or {}).get(key) for key in _CALL_FIELDS]
    calls = _listed(structure(next(filter(None, written), None)))
    content = given.pop("content", given.pop("value", None))
    if content is None:
        content = given.pop("refusal", "" if calls or given.keys() & {*REASONING_FIELDS, "tool_call_id"} else None)
    if not role or content is None:
        raise Malformed(
            f'each message in "{name}" needs "role" and "content" (or "from" and "value"), but one is '
            f"{shorten(repr(item), 100)}. Correct the row."
        )
    if role in _CALLING_ROLES:
        role, (content, calls) = "assistant", calls_in(content) if not calls else (content, calls)
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise Malformed(f'a message in "{name}" has the role {role!r}. Use one of: {", ".join(_KNOWN_ROLES)}.')

    parts: list[dict[str, Any]] = []
    if role in TOOL_ROLES and not any(_type(part) in _RESULT_TYPES for part in _listed(content)):
        content = _output(content, name)
    elif isinstance(content, list) or _type(content):
        parts = [_part(part, name) for part in _listed(content)]
        content = "".join(part.get("text", part.get("refusal", "")) for part in parts if part["type"] in _TEXT_TYPES)
    results = [_result(part, name) for part in parts if part["type"] in _RESULT_TYPES]
    parts = [part for part in parts if part["type"] not in _RESULT_TYPES]
    if results and not parts:
        return results

    thoughts = [part for part in parts if part["type"] in _REASONING_TYPES]
    if thoughts:
        given["reasoning_content"] = "".join(map(_reasoning, thoughts))
    if any(part.keys() & {"data", "encrypted_content"} and not _reasoning(part) for part in thoughts):
        given["encrypted_reasoning"] = "unreadable"  # so that the report counts it
    calls = [as_call(call) for call in (*calls, *(part for part in parts if part["type"] in _CALL_TYPES))]
    keys = [(call.get("id") or number, call["function"]) for number, call in enumerate(calls)]
    calls = [call for number, call in enumerate(calls) if keys.index(keys[number]) == number]  # as a part and a call
    if calls:
        given["tool_calls"] = calls
    inner = [*calls, *(part for part in parts if part["type"] not in _CALL_TYPES)]
    if any(map(flags_in, inner)):
        given |= joined_flags([given, *inner])
    return [*results, {"role": role, "content": as_string(content, name), **given}]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _type(part: Any) -> str:
    """The type of a part of a message, or "" if it is none."""
    if not isinstance(part, dict):
        return ""
    kind = "text" if part.keys() == {"text"} else part.get("type")
    if kind in _TEXT_TYPES and not isinstance(part.get("text", part.get("refusal")), str):
        return ""
    return kind if kind in _PART_TYPES else ""


def _part(part: Any, name: str) -> dict[str, Any]:
    if isinstance(part, dict) and (_type(part) or isinstance(part.get("text"), str)):
        return part | {"type": _type(part) or "text"}
    raise Malformed(
        f'a message in "{name}" has a part that is not text, a tool call or a result: {shorten(repr(part), 80)}. '
        "Only those are trained: remove it."
    )


def _reasoning(part: dict[str, Any]) -> str:
    """The Responses API has a list of texts, or else of their summaries."""
    found = next(filter(None, map(part.get, ("thinking", "text", "content", "summary"))), "")
    return "\n\n".join(str(each.get("text", "") if isinstance(each, dict) else each) for each in _listed(found))


def _result(part: dict[str, Any], name: str) -> Message:
    result = {"role": "tool", "content": _output(part.get("output", part.get("content", "")), name)}
    result["tool_call_id"] = part.get("call_id") or part.get("tool_use_id") or ""
    return result | ({"is_error": "true"} if part.get("is_error") else {})  # as text, so that the report counts it


def _output(value: Any, name: str) -> str:
    """A tool's output: text, parts of text, or any other JSON."""
    parts = _listed(value)
    if any(
        isinstance(part, dict) and _MEDIA_TYPE.fullmatch(str(part.get("type"))) and _is_media(part) for part in parts
    ):
        raise Malformed(f'a result in "{name}" has a part that is not text. Only text is trained: remove the row.')
    if parts and all(_type(part) in _TEXT_TYPES and "type" in part and part.keys() <= _TEXT_KEYS for part in parts):
        return "".join(part.get("text", "") for part in parts)
    return as_string(value, name) if isinstance(value, float) else as_result(value)


def _is_media(part: dict[str, Any]) -> bool:
    """A listing of files may have entries of type "image" too."""
    return part.keys() == {"type"} or bool(part.keys() & {"source", "data", "image_url", "file_data", part["type"]})
