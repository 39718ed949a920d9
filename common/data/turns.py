"""A column's value as text or messages, in the one spelling that chat templates expect."""

import json
import math
import re
from typing import Any

from common.data.values import WrittenFloat, structure
from common.messages import shorten

Message = dict[str, Any]
Text = str | list[Message]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_TRANSCRIPT_TURN = re.compile(r"(?:^\n?\n?|\n\n)(Human|Assistant): ?")


class Malformed(Exception):
    """The row is wrong and the run must stop. The caller adds the file and line."""


class Unusable(Exception):
    """The row is well formed but cannot be trained on. It is dropped and counted under this reason."""


def as_messages(text: Text, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def from_transcript(text: str) -> list[Message]:
    parts = _TRANSCRIPT_TURN.split(text)[1:]
    speakers = zip(parts[0::2], parts[1::2], strict=True)
    return [{"role": "user" if who == "Human" else "assistant", "content": said} for who, said in speakers]


def unpacked(value: Any) -> Any:
    """Messages that were stored as JSON or Python text. Any other text stays text, also if it is JSON."""
    if not isinstance(value, str) or not re.search("""["'](role|from)["']""", value):
        return value
    parsed = structure(value)
    turns = parsed.get("messages", parsed.get("input", [parsed])) if isinstance(parsed, dict) else parsed

    def is_message(turn: Any) -> bool:
        role = str(turn.get("role") or turn.get("from")).strip().lower() if isinstance(turn, dict) else ""
        return role in (*_KNOWN_ROLES, *_ROLES) and bool(turn.keys() & {"content", "value", "tool_calls"})

    return parsed if isinstance(turns, list) and turns and is_message(turns[0]) else value


def as_text(value: Any, name: str) -> Text:
    value = unpacked(value)
    if isinstance(value, dict):
        return [_message(value, name)]
    if isinstance(value, list):
        return [_message(turn, name) for turn in value]
    return as_string(value, name)


def as_string(value: Any, name: str) -> str:
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return str(value)
    raise Malformed(f'"{name}" must be text or messages, but it is {shorten(repr(value), 60)}. Correct the row.')


def as_number(value: Any, name: str) -> float:
    try:
        if not isinstance(value, bool) and abs(float(value)) < 1e30:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise Malformed(f'"{name}" must be a finite number such as 0.5, but it is {shorten(repr(value), 60)}. Correct it.')


def _message(turn: Any, name: str) -> Message:
    given = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    if given.get("type") == "function_call":  # this and the next are items of OpenAI's Responses API
        function = {key: given.get(key) for key in ("name", "arguments")}
        given = {"role": "assistant", "tool_calls": [{"id": given.get("call_id", ""), "function": function}]}
    elif given.get("type") == "function_call_output":
        given = {"role": "tool", "content": given.get("output"), "tool_call_id": given.get("call_id", "")}
    if any(given.get(key) for key in ("image", "images", "audio", "video")):
        raise Malformed(f'a message in "{name}" has a part that is not text. Only text is trained: remove the row.')
    role = str(given.pop("role", None) or given.pop("from", "")).strip().lower()
    content = given.pop("content", given.pop("value", "" if given.get("tool_calls") else None))
    if not role or content is None:
        raise Malformed(
            f'each message in "{name}" needs "role" and "content" (or "from" and "value"), but one is '
            f"{shorten(repr(turn), 100)}. Correct the row."
        )
    if role == "function_call":  # ShareGPT's spelling of a tool call
        functions = _json(content, "function_call")
        calls = [{"function": function} for function in (functions if isinstance(functions, list) else [functions])]
        role, content, given = "assistant", "", {"tool_calls": calls}
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise Malformed(f'a message in "{name}" has the role {role!r}. Use one of: {", ".join(_KNOWN_ROLES)}.')
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise Malformed(f'a message in "{name}" has a part that is not text. Only text is trained: remove it.')
        thoughts = [part for part in content if part.get("type") in ("reasoning", "thinking")]
        given |= {"reasoning_content": "".join(part["text"] for part in thoughts)} if thoughts else {}
        content = "".join(part["text"] for part in content if part not in thoughts)
    if calls := structure(given.pop("tool_calls", None) or given.pop("function_call", None)):
        given["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": role, "content": as_string(content, name), **given}


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates expect arguments as an object. OpenAI's format has them as a JSON string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise Malformed(f'a tool call has no function "name": {shorten(repr(call), 100)}. Correct the row.')
    arguments = _json(function.get("arguments") or {}, "arguments")
    return {"type": "function", **(call if "function" in call else {}), "function": function | {"arguments": arguments}}


def as_tools(value: Any) -> list[Any] | None:
    tools = _json(value, "tools") if value else []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise Malformed('"tools" must be a list of JSON schemas. Correct the row.')
    return tools or None


def _json(value: Any, name: str) -> Any:
    parsed = structure(value)
    try:
        return json.loads(parsed) if isinstance(parsed, str) else parsed
    except (ValueError, RecursionError):
        raise Malformed(f'"{name}" is not valid JSON: {shorten(value, 60)!r}. Correct the row.') from None
