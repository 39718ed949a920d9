"""Tool calls, results and schemas in the one form that chat templates expect, which is OpenAI's with decoded arguments.

A call is {"type": "function", "function": {"name", "arguments"}}, and a schema has the same envelope.
"""

import json
import re
from typing import Any

from common.data.masks import flags_in
from common.data.turns import Malformed, Message, as_structure
from common.data.values import structure
from common.messages import shorten

TOOL_ROLES = ("tool", "ipython")
_ARGUMENTS = ("arguments", "parameters", "args", "kwargs", "input")
_PARAMETERS = ("parameters", "input_schema", "inputSchema")
_LISTING = re.compile(r"<tools>\s*([\[{].*?)\s*</tools>", re.DOTALL)
_STOCK_INSTRUCTIONS = re.compile(  # Hermes' and Qwen's, around their listing
    r"(You are a function calling AI model\.|# Tools\n\nYou may call).*</tools>.*</tool_call>", re.DOTALL
)


def as_call(call: Any) -> dict[str, Any]:
    """Any flag on the call or its function, such as a mask, is kept beside `function`."""
    call = function = as_structure(call, "tool call")
    if isinstance(call, dict) and isinstance(call.get("custom"), dict):  # OpenAI's tools that take free text
        call = function = {"id": call.get("id"), "type": "custom_tool_call"} | call["custom"]
    if isinstance(call, dict) and call.get("type") == "custom_tool_call":
        call = function = call | {"input": {"input": call.get("input", "")}}
    while isinstance(function, dict) and isinstance(inner := structure(function.get("function")), dict):
        beside = {key: function[key] for key in _ARGUMENTS if function.get(key) and not inner.get(key)}
        function = inner | beside
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed(f'a tool call has no function "name": {shorten(repr(call), 100)}. Correct the row.')
    given = [key for key in _ARGUMENTS if function.get(key) not in (None, "", {}, [])]
    others = {key for key, value in function.items() if value is not None} - {
        "name",
        "type",
        "id",
        "call_id",
        *_ARGUMENTS,
    }
    if len(given) > 1 or (others - flags_in(function).keys() and not function.keys() & set(_ARGUMENTS)):
        raise Malformed(
            f'the arguments of a tool call are unclear: {shorten(repr(call), 100)}. Put them all under "arguments".'
        )
    name, arguments = function["name"], as_structure(function[given[0]], "arguments") if given else {}
    if isinstance(arguments, dict) and arguments.keys() == {"name", "arguments"} and arguments["name"] == name:
        arguments = as_structure(arguments["arguments"] or {}, "arguments")  # the whole call, inside itself
    envelope = {key: value for key, value in call.items() if key not in _ARGUMENTS}
    if function is call:
        envelope = {"id": own_id} if (own_id := call.get("call_id") or call.get("id")) else {}  # `id` may be the item's
    plain = function if list(function) == ["name", "arguments"] else {"name": name}
    return {"type": "function", **envelope, **flags_in(function), "function": plain | {"arguments": arguments}}


def calls_in(value: Any) -> tuple[str, list[dict[str, Any]]]:
    """Of a turn whose role says that it calls: any text before the calls, such as reasoning, and the calls."""
    if isinstance(value, str) and (tagged := _tagged_calls(value)):
        return tagged
    thought, end, rest = value.rpartition("</think>") if str(value).lstrip().startswith("<think>") else ("", "", value)
    calls = as_structure(rest, "function_call")
    return thought + end, [as_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def as_result(value: Any) -> str:
    """A tool's output as text."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def as_tools(value: Any) -> list[Any] | None:
    listed = as_structure(value, "tools") if value else []
    tools = [as_structure(tool, "tools") for tool in (listed if isinstance(listed, list) else [listed or {}]) if tool]
    if not all(isinstance(tool, dict) for tool in tools):
        raise Malformed('"tools" must be a list of JSON schemas. Correct the row.')
    return [_as_schema(tool) for tool in tools] or None


def _as_schema(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool
    while isinstance(structure(function.get("function")), dict):
        function = structure(function["function"])
    if "name" not in function:  # a provider's own tool, such as {"type": "web_search"}
        return tool
    fields = {key: value for key, value in function.items() if key not in ("type", "cache_control")}
    schema = dict(
        ("parameters", structure(value)) if key in _PARAMETERS else (key, value) for key, value in fields.items()
    )
    envelope = tool if function is not tool and "type" in tool else {"type": "function"}
    return envelope | {"function": schema}


def untagged(turns: list[Message]) -> list[Message]:
    """With the calls and results that are written in Hermes' tags as calls and results. Broken ones stay text."""
    found: list[Message] = []
    for turn in turns:
        answers_a_call = bool(found) and ("tool_calls" in found[-1] or found[-1]["role"] == "tool")
        if turn["role"] == "assistant" and (tagged := _tagged_calls(turn["content"])):
            text, calls = tagged
            given = turn.get("tool_calls", [])
            is_repeated = [call["function"] for call in calls] == [call["function"] for call in given]
            found.append(turn | {"content": text, "tool_calls": given if is_repeated else calls + given})
        elif (turn["role"] in TOOL_ROLES or (turn["role"] == "user" and answers_a_call)) and (
            results := _tagged_results(turn["content"])
        ):
            role = "tool" if turn["role"] == "user" else turn["role"]
            own = turn if len(results) == 1 else {}  # its name and id fit only one result
            found += [own | {"role": role} | result for result in results]
        else:
            found.append(turn)
    return found


def without_listing(system: str) -> tuple[str, list[Any] | None]:
    """A system turn without the tools that it lists in Hermes' tags, and those tools."""
    if not (listing := _LISTING.search(system)):
        return system, None
    whole = structure(listing[1])
    entries = [whole] if isinstance(whole, dict) else whole
    entries = list(map(structure, whole.splitlines())) if isinstance(whole, str) else entries  # one on each line
    if not all(isinstance(entry, dict) for entry in entries):
        return system, None
    removed = _STOCK_INSTRUCTIONS.search(system) or listing
    parts = system[: removed.start()].strip(), system[removed.end() :].strip()
    return "\n\n".join(filter(None, parts)), as_tools(entries)


def with_ids(turns: list[Message]) -> list[Message]:
    """Each call has an id, and each result its call's id and name, as some templates need. Results follow in order."""
    found: list[Message] = []
    for index, turn in enumerate(turns):
        if index < len(found):
            continue
        if "tool_calls" not in turn:
            found.append(turn)
            continue
        results = results_after(turns, index)
        given = [result.get("tool_call_id") for result in results] + [None] * len(turn["tool_calls"])
        calls = [
            call | {"id": call.get("id") or given[number] or f"call{number:05}"}
            for number, call in enumerate(turn["tool_calls"])
        ]
        ids = [call["id"] for call in calls]
        if all(result.get("tool_call_id") in ids for result in results) and len(set(ids)) == len(ids):
            results = sorted(results, key=lambda result: ids.index(result["tool_call_id"]))
            answered = [calls[ids.index(result["tool_call_id"])] for result in results]
        else:
            answered = [calls[min(number, len(calls) - 1)] for number in range(len(results))]
        found.append(turn | {"tool_calls": calls})
        for result, call in zip(results, answered, strict=True):
            name, call_id = result.get("name") or call["function"]["name"], result.get("tool_call_id") or call["id"]
            found.append(result | {"name": name, "tool_call_id": call_id})
    return found


def with_encoded_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": as_result(call["function"]["arguments"])}}


def results_after(turns: list[Message], index: int) -> list[Message]:
    end = index + 1
    while end < len(turns) and turns[end]["role"] in TOOL_ROLES:
        end += 1
    return turns[index + 1 : end]


def _between_tags(text: str, tag: str) -> list[str] | None:
    """The contents of a text that has nothing but such elements."""
    opening, closing = f"<{tag}>", f"</{tag}>"
    if not (text.startswith(opening) and text.endswith(closing)):
        return None
    return re.split(rf"{closing}\s*{opening}", text[len(opening) : -len(closing)])


def _tagged_calls(text: str) -> tuple[str, list[dict[str, Any]]] | None:
    start = text.find("<tool_call>", max(0, text.find("</think>")))
    contents = _between_tags(text[start:].rstrip(), "tool_call") if start >= 0 else None
    try:
        return (text[:start].rstrip(), [as_call(content) for content in contents]) if contents else None
    except Malformed:
        return None


def _tagged_results(text: str) -> list[dict[str, str]] | None:
    if re.search(r"</tool_response>\s*<tool_response>", text) and not text.lstrip().startswith("<tool_response>"):
        text = f"<tool_response>{text}</tool_response>"  # LLaMA-Factory leaves the outer tags to its template
    results = []
    for content in _between_tags(text.strip(), "tool_response") or ():
        named = structure(content := content.removeprefix("\n").removesuffix("\n"))
        if isinstance(named, dict) and {"name", "content"} <= named.keys() <= {"name", "content", "tool_call_id"}:
            results.append(named | {"content": as_result(named["content"])})
        else:
            results.append({"content": content})
    return results
