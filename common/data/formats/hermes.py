"""Reads the tool calls, results and schemas that Hermes' format writes as text between tags."""

import re
from typing import Any

from common.data.formats.calls import TOOL_ROLES, as_call, as_result, as_tools
from common.data.formats.turns import Malformed, Message
from common.data.readers.values import structure

_LISTING = re.compile(r"<tools>\s*([\[{].*?)\s*</tools>", re.DOTALL)
_STOCK_INSTRUCTIONS = re.compile(  # Hermes' and Qwen's, around their listing
    r"(You are a function calling AI model\.|# Tools\n\nYou may call).*</tools>.*</tool_call>", re.DOTALL
)


def untagged(turns: list[Message]) -> list[Message]:
    """Converts tagged text to structured calls and results. Tags whose content is broken stay text."""
    converted: list[Message] = []
    for turn in turns:
        follows_a_call = bool(converted) and ("tool_calls" in converted[-1] or converted[-1]["role"] == "tool")
        if turn["role"] == "assistant":
            converted.append(_with_structured_calls(turn))
        elif turn["role"] in TOOL_ROLES or (turn["role"] == "user" and follows_a_call):
            converted += _as_result_turns(turn)
        else:
            converted.append(turn)
    return converted


def _with_structured_calls(turn: Message) -> Message:
    tagged = tagged_calls(turn["content"])
    if not tagged:
        return turn
    text, calls = tagged
    structured = turn.get("tool_calls", [])
    tags_repeat_the_field = [call["function"] for call in calls] == [call["function"] for call in structured]
    return turn | {"content": text, "tool_calls": structured if tags_repeat_the_field else calls + structured}


def _as_result_turns(turn: Message) -> list[Message]:
    """One turn for each tagged result in `turn`, or `turn` itself if it has none."""
    results = _tagged_results(turn["content"])
    if not results:
        return [turn]
    role = "tool" if turn["role"] == "user" else turn["role"]
    inherited = turn if len(results) == 1 else {}  # a single result keeps the turn's fields, such as its name and id
    return [inherited | {"role": role} | result for result in results]


def tagged_calls(text: str) -> tuple[str, list[dict[str, Any]]] | None:
    """The text before the calls, and the calls. Returns None unless `text` ends with well-formed tagged calls."""
    end_of_reasoning = max(0, text.find("</think>"))  # calls count only from here on. It is 0 without reasoning
    start = text.find("<tool_call>", end_of_reasoning)
    if start < 0:
        return None
    contents = _between_tags(text[start:].rstrip(), "tool_call")
    if not contents:
        return None
    try:
        return text[:start].rstrip(), [as_call(content) for content in contents]
    except Malformed:
        return None


def _tagged_results(text: str) -> list[dict[str, str]]:
    """A message's fields for each <tool_response> element. There are none unless `text` is only such elements."""
    if re.search(r"</tool_response>\s*<tool_response>", text) and not text.lstrip().startswith("<tool_response>"):
        text = f"<tool_response>{text}</tool_response>"  # LLaMA-Factory leaves the outer tags to its template
    results = []
    for element in _between_tags(text.strip(), "tool_response"):
        content = element.removeprefix("\n").removesuffix("\n")
        named = structure(content)
        # A JSON result has `name` and `content`. It may also have `tool_call_id`, which is kept with them.
        if isinstance(named, dict) and named.keys() - {"tool_call_id"} == {"name", "content"}:
            results.append(named | {"content": as_result(named["content"])})
        else:
            results.append({"content": content})
    return results


def _between_tags(text: str, tag: str) -> list[str]:
    """The contents of a text that consists only of `tag` elements. Any other text gives an empty list."""
    opening, closing = f"<{tag}>", f"</{tag}>"
    is_enclosed = text.startswith(opening) and text.endswith(closing)
    if not is_enclosed:
        return []
    return re.split(rf"{closing}\s*{opening}", text[len(opening) : -len(closing)])


def without_listing(system: str) -> tuple[str, list[Any] | None]:
    """A system turn's text without its <tools> listing and any stock instructions around it, and the listed tools."""
    listing = _LISTING.search(system)
    if not listing:
        return system, None
    entries = structure(listing[1])
    if isinstance(entries, dict):
        entries = [entries]
    elif isinstance(entries, str):  # one schema on each line
        entries = [structure(line) for line in entries.splitlines()]
    if not all(isinstance(entry, dict) for entry in entries):
        return system, None
    removed = _STOCK_INSTRUCTIONS.search(system) or listing
    remaining = system[: removed.start()].strip(), system[removed.end() :].strip()
    return "\n\n".join(filter(None, remaining)), as_tools(entries)
