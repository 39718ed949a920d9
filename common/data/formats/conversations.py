"""Reads a column's value as text or messages, however its source writes roles, parts, tool calls and results."""

import re
from typing import Any

from common.data.formats.calls import TOOL_ROLES, as_call
from common.data.formats.flags import flags_in, joined_flags
from common.data.formats.hermes import tagged_calls
from common.data.formats.masks import MARKED_PARTS
from common.data.formats.parts import (
    CALL_TYPES,
    IMAGE_SLOT,
    RESULT_TYPES,
    SLOT_IMAGES,
    TEXT_TYPES,
    Part,
    as_list,
    as_part,
    is_bare_part,
    is_image_part,
    part_type,
    reasoning_fields,
    result_message,
    slot_images,
    text_of,
    tool_output,
    with_usual_keys,
)
from common.data.formats.turns import REASONING_FIELDS, Malformed, Message, Text, as_string, as_structure
from common.data.readers.values import is_message, is_null, structure
from common.messages import shorten

_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLE_ALIASES |= dict.fromkeys(("observation", "function", "function_response", "tool_response", "tool_result"), "tool")
_CALLING_ROLES = ("function_call", "tool_call")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_TRANSCRIPT_TURN = re.compile(r"(?:^\n?\n?|\n\n)(Human|Assistant): ?")
_CALL_FIELDS = ("tool_calls", "function_call", "tool_call", "toolCalls")


def from_transcript(text: str) -> list[Message]:
    """Splits a transcript with "Human:" and "Assistant:", as in Anthropic's HH data, into turns."""
    pieces = _TRANSCRIPT_TURN.split(text)[1:]  # speakers and their texts alternate
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": content}
        for speaker, content in zip(pieces[0::2], pieces[1::2], strict=True)
    ]


def parse_if_messages(value: Any) -> Any:
    """Parses messages that were stored as JSON or Python text. Any other text stays text, also if it is JSON."""
    if not isinstance(value, str) or not re.search("""["'](role|from)["']""", value):
        return value
    parsed = structure(value)
    turns = parsed
    if isinstance(parsed, dict):  # a request, or a single message
        turns = parsed.get("messages", parsed.get("input", [parsed]))
    is_conversation = isinstance(turns, list) and turns and is_message(turns[0])
    if not is_conversation:
        return value
    role = str(turns[0].get("role") or turns[0].get("from")).strip().lower()
    return parsed if role in (*_KNOWN_ROLES, *_ROLE_ALIASES, *_CALLING_ROLES) else value


def as_text(value: Any, name: str, role: str = "assistant") -> Text:
    """Reads the value of the column `name`. If it is nothing but parts, they become one message of `role`."""
    value = parse_if_messages(value)
    if not isinstance(value, dict | list):
        return as_string(value, name)
    items = value if isinstance(value, list) else [value]
    if items and all(map(is_bare_part, items)):
        items = [{"role": role, "content": items}]
    turns: list[Message] = []
    for item in items:
        for turn in _read_item(item, name):
            if turn["role"] in TOOL_ROLES and _ends_with_text_after_a_call(turns):
                turns[-2:] = [_joined(turns[-2], turns[-1])]  # so that the result directly follows its call
            if turns and _continues(turns[-1], turn):
                turns[-1] = _joined(turns[-1], turn)
            else:
                turns.append(turn)
    return turns


def _ends_with_text_after_a_call(turns: list[Message]) -> bool:
    if len(turns) < 2 or "tool_calls" not in turns[-2]:
        return False
    return turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]


def _continues(before: Message, turn: Message) -> bool:
    """Whether `turn` belongs to the same assistant turn as `before`.

    Several formats write one assistant turn as many: its reasoning, its text, and each of its calls.
    """
    if before["role"] != "assistant" or turn["role"] != "assistant":
        return False
    has_reasoning = not before.keys().isdisjoint(REASONING_FIELDS)
    before_only_reasons = has_reasoning and not before["content"] and "tool_calls" not in before
    turn_only_calls = "tool_calls" in turn and not turn["content"]
    return before_only_reasons or turn_only_calls


def _joined(before: Message, turn: Message) -> Message:
    """One turn with the text, calls, reasoning and flags of both."""
    joined = before | turn | joined_flags([before, turn]) | {"content": before["content"] + turn["content"]}
    joined.pop(MARKED_PARTS, None)  # without the parts' spans, a mask on any part masks the whole joined turn
    for key in ("tool_calls", SLOT_IMAGES, *REASONING_FIELDS):
        if before.get(key) and turn.get(key):
            joined[key] = before[key] + turn[key]
    return joined


def _read_item(item: Any, column: str) -> list[Message]:
    """Reads one entry of a conversation as one message. Tool results among its parts become messages before it."""
    if is_bare_part(item):
        item = {"role": "assistant", "content": [item]}
    role, content, calls, fields = _take_apart(item, column)
    content, parts, images = _text_and_parts(content, role, column)
    if in_a_field := as_list(fields.pop("images", None) or fields.pop("image", None)):  # as Ollama writes them
        content = IMAGE_SLOT * len(in_a_field) + as_string(content, column)
        images = in_a_field + images

    results = [result_message(part, column) for part in parts if part["type"] in RESULT_TYPES]
    parts = [part for part in parts if part["type"] not in RESULT_TYPES]
    if results and not parts:
        return results

    fields |= reasoning_fields(parts)
    calls = _distinct_calls(calls + [part for part in parts if part["type"] in CALL_TYPES])
    if calls:
        fields["tool_calls"] = calls
    _add_inner_flags(fields, calls, parts)
    if images:
        fields[SLOT_IMAGES] = images
    return [*results, {"role": role, "content": as_string(content, column), **fields}]


def _take_apart(item: Any, column: str) -> tuple[str, Any, list[Any], dict[str, Any]]:
    """A message's role under our name for it, its content, its calls, and its other fields that are not null."""
    fields = {key: value for key, value in item.items() if not is_null(value)} if isinstance(item, dict) else {}
    if any(fields.get(key) for key in ("audio", "video")):
        raise Malformed(f'a message in "{column}" has a video or a sound, which cannot be trained. Remove the row.')
    role = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    calls = _pop_calls(fields)
    content = _pop_content(fields, has_calls=bool(calls))
    if not role or content is None:
        raise Malformed(
            f'each message in "{column}" needs "role" and "content" (or "from" and "value"), but one is '
            f"{shorten(repr(item), 100)}. Correct the row."
        )
    if role in _CALLING_ROLES:
        role = "assistant"
        if not calls:
            content, calls = _calls_in_content(content)
    role = _ROLE_ALIASES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise Malformed(f'a message in "{column}" has the role {role!r}. Use one of: {", ".join(_KNOWN_ROLES)}.')
    return role, content, calls, fields


def _pop_calls(fields: dict[str, Any]) -> list[Any]:
    """Removes every field that may hold calls, and returns the calls of the first that has any."""
    candidates = [fields.pop(key, None) for key in _CALL_FIELDS]
    langchain_fields = fields.get("additional_kwargs")
    if isinstance(langchain_fields, dict):
        candidates += [langchain_fields.get(key) for key in _CALL_FIELDS]
    written = next(filter(None, candidates), None)
    return as_list(structure(written))


def _pop_content(fields: dict[str, Any], has_calls: bool) -> Any:
    """Removes and returns a message's content. Returns None if the message needs content and has none."""
    sharegpt_content = fields.pop("value", None)
    content = fields.pop("content", sharegpt_content)
    if isinstance(content, list):
        return [with_usual_keys(part) for part in content]
    if content is not None:
        return content
    # Without content, a refusal's text stands in. A message with calls, reasoning or a call's id needs neither.
    may_be_empty = has_calls or fields.keys() & {*REASONING_FIELDS, "tool_call_id"}
    return fields.pop("refusal", "" if may_be_empty else None)


def _calls_in_content(content: Any) -> tuple[str, list[dict[str, Any]]]:
    """Splits the content of a turn in `_CALLING_ROLES` into the text before its calls, such as reasoning, and those."""
    if isinstance(content, str) and (tagged := tagged_calls(content)):
        return tagged
    reasoning = ""
    if str(content).lstrip().startswith("<think>"):
        thought, closing_tag, content = content.rpartition("</think>")
        reasoning = thought + closing_tag
    decoded = as_structure(content, "function_call")
    calls = decoded if isinstance(decoded, list) else [decoded]
    return reasoning, [as_call(call) for call in calls]


def _text_and_parts(content: Any, role: str, column: str) -> tuple[Any, list[Part], list[Any]]:
    """A message's text, all of its parts if it is made of parts, and its `SLOT_IMAGES`."""
    if role in TOOL_ROLES and not any(part_type(part) in RESULT_TYPES for part in as_list(content)):
        text, images = tool_output(content, column)
        return text, [], images
    if isinstance(content, list) or part_type(content) or is_image_part(content):
        parts = [as_part(part, column) for part in as_list(content)]
        return "".join(text_of(part) for part in parts if part["type"] in TEXT_TYPES), parts, slot_images(parts)
    return content, [], []


def _distinct_calls(written: list[Any]) -> list[dict[str, Any]]:
    """Reads calls. One that is written twice with the same id, as a part and in a field, is kept once."""
    calls = []
    seen = []
    for position, call in enumerate(map(as_call, written)):
        identity = call.get("id") or position  # a call without an id is never a repeat
        key = identity, call["function"]
        if key not in seen:
            seen.append(key)
            calls.append(call)
    return calls


def _add_inner_flags(fields: dict[str, Any], calls: list[dict[str, Any]], parts: list[Part]) -> None:
    """Adds the flags (true-or-false fields, such as `weight`) of a message's calls and parts to its `fields`.

    If only text parts have flags, their spans go under `MARKED_PARTS`, so that each part can be masked by itself.
    """
    inner = calls + [part for part in parts if part["type"] not in CALL_TYPES]  # `calls` has the call parts already
    if not any(map(flags_in, inner)):
        return
    text_parts = [part for part in parts if part["type"] in TEXT_TYPES]
    has_flags_outside_text = any(flags_in(piece) for piece in (fields, *inner) if piece not in text_parts)
    if not has_flags_outside_text:
        fields[MARKED_PARTS] = _marked_spans(text_parts)
    fields.update(joined_flags([fields, *inner]))


def _marked_spans(text_parts: list[Part]) -> list[dict[str, Any]]:
    """Where each part lies in the joined text, with its flags. The end offset is inclusive."""
    spans = []
    start = 0
    for part in text_parts:
        if length := len(text_of(part)):
            spans.append({"begin_offset": start, "end_offset": start + length - 1, **flags_in(part)})
            start += length
    return spans
