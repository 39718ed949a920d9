"""Tool calls, results and schemas in the one form that chat templates expect, which is OpenAI's with decoded arguments.

A call is {"type": "function", "function": {"name", "arguments"}}, and a schema has the same envelope.
"""

import json
from typing import Any

from common.data.formats.flags import MARKS, flags_in
from common.data.formats.turns import Malformed, Message, as_structure
from common.data.readers.values import structure
from common.messages import shorten

TOOL_ROLES = ("tool", "ipython")
_ARGUMENTS = ("arguments", "parameters", "args", "kwargs", "input")
_CALL_KEYS = {"name", "type", "id", "call_id", *_ARGUMENTS}
_PARAMETERS = ("parameters", "input_schema", "inputSchema")


def as_call(value: Any) -> dict[str, Any]:
    """Reads a call in any provider's form. Flags on the call or its function, such as masks, go beside `function`."""
    call = _with_free_text_as_argument(as_structure(value, "tool call"))
    function = _innermost_function(call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed(f'a tool call has no function "name": {shorten(repr(call), 100)}. Correct the row.')
    arguments = _arguments_of(function, call)

    if function is call:  # a flat call, with no `function` envelope
        call_id = call.get("call_id") or call.get("id")  # where there are both, `id` names the item and not the call
        envelope = {"id": call_id} if call_id else {}
    else:
        envelope = {key: field for key, field in call.items() if key not in _ARGUMENTS}
    # The function keeps only its name and its arguments. A function that is bare already keeps its own key objects,
    # because a pickle shows which strings are one object, and stored runs have fingerprints of pickled prompts.
    bare = function if list(function) == ["name", "arguments"] else {"name": function["name"]}
    return {"type": "function", **envelope, **flags_in(function), "function": bare | {"arguments": arguments}}


def _with_free_text_as_argument(call: Any) -> Any:
    """OpenAI's custom tools take free text, which becomes the one argument `input`."""
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("custom"), dict):
        call = {"id": call.get("id"), "type": "custom_tool_call"} | call["custom"]
    if call.get("type") == "custom_tool_call":
        call = call | {"input": {"input": call.get("input", "")}}
    return call


def _innermost_function(call: Any) -> Any:
    """Unwraps any number of `function` envelopes. Arguments that stand beside a function move into it."""
    function = call
    while isinstance(function, dict):
        inner = structure(function.get("function"))
        if not isinstance(inner, dict):
            break
        beside = {key: function[key] for key in _ARGUMENTS if function.get(key) and not inner.get(key)}
        function = inner | beside
    return function


def _arguments_of(function: dict[str, Any], call: dict[str, Any]) -> Any:
    """The decoded arguments, under whichever key they are. `call` is only quoted in the error."""
    filled_keys = [key for key in _ARGUMENTS if function.get(key) not in (None, "", {}, [])]
    present_keys = {key for key, value in function.items() if value is not None}
    unknown_keys = present_keys - _CALL_KEYS - set(MARKS)
    # Loose arguments stand directly beside the name, as in {"name": "f", "city": "Oslo"}.
    has_loose_arguments = bool(unknown_keys) and function.keys().isdisjoint(_ARGUMENTS)
    if len(filled_keys) > 1 or has_loose_arguments:
        raise Malformed(
            f'the arguments of a tool call are unclear: {shorten(repr(call), 100)}. Put them all under "arguments".'
        )
    if not filled_keys:
        return {}
    arguments = as_structure(function[filled_keys[0]], "arguments")
    looks_like_a_call = isinstance(arguments, dict) and arguments.keys() == {"name", "arguments"}
    if looks_like_a_call and arguments["name"] == function["name"]:  # the whole call is repeated inside itself
        return as_structure(arguments["arguments"] or {}, "arguments")
    return arguments


def with_encoded_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """The call with its arguments as JSON text."""
    function = call["function"]
    return call | {"function": function | {"arguments": as_result(function["arguments"])}}


def as_result(value: Any) -> str:
    """A string as it is, and any other value as JSON text."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def as_tools(value: Any) -> list[Any] | None:
    """Reads one schema or a list of them. Returns None if there are none."""
    if not value:
        return None
    decoded = as_structure(value, "tools")
    entries = decoded if isinstance(decoded, list) else [decoded]
    tools = [as_structure(entry, "tools") for entry in entries if entry]
    if not all(isinstance(tool, dict) for tool in tools):
        raise Malformed('"tools" must be a list of JSON schemas. Correct the row.')
    return [_as_schema(tool) for tool in tools] or None


def _as_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Any provider's definition of a tool in OpenAI's form, {"type": "function", "function": SCHEMA}."""
    function = tool
    while isinstance(structure(function.get("function")), dict):
        function = structure(function["function"])
    if "name" not in function:  # a provider's built-in tool, such as {"type": "web_search"}
        return tool
    schema = {}
    for key, value in function.items():
        if key in _PARAMETERS:
            schema["parameters"] = structure(value)
        elif key not in ("type", "cache_control"):
            schema[key] = value
    is_in_openais_form = "type" in tool and function is not tool
    if is_in_openais_form:
        return tool | {"function": schema}  # which keeps any other keys, and their order
    return {"type": "function", "function": schema}


def results_after(turns: list[Message], index: int) -> list[Message]:
    """The tools' turns that directly follow turn `index`."""
    end = index + 1
    while end < len(turns) and turns[end]["role"] in TOOL_ROLES:
        end += 1
    return turns[index + 1 : end]


def with_ids(turns: list[Message]) -> list[Message]:
    """Gives every call an id, and every result its call's id and name, as some templates need.

    Results are put in the order of their calls.
    """
    linked: list[Message] = []
    for index, turn in enumerate(turns):
        if index < len(linked):  # a result that was added together with its call
            continue
        if "tool_calls" in turn:
            results = results_after(turns, index)
            calls = _calls_with_ids(turn["tool_calls"], results)
            linked += [turn | {"tool_calls": calls}, *_results_with_ids(results, calls)]
        else:
            linked.append(turn)
    return linked


def _calls_with_ids(calls: list[dict[str, Any]], results: list[Message]) -> list[dict[str, Any]]:
    """A call without an id takes that of the result in the same position, or else a made-up one."""
    identified = []
    for position, call in enumerate(calls):
        result_id = results[position].get("tool_call_id") if position < len(results) else None
        identified.append(call | {"id": call.get("id") or result_id or f"call{position:05}"})
    return identified


def _results_with_ids(results: list[Message], calls: list[dict[str, Any]]) -> list[Message]:
    """Results are matched to calls by id if all of them can be, and otherwise by position."""
    ids = [call["id"] for call in calls]
    if all(result.get("tool_call_id") in ids for result in results) and len(set(ids)) == len(ids):
        results = sorted(results, key=lambda result: ids.index(result["tool_call_id"]))
        call_of_each_result = [calls[ids.index(result["tool_call_id"])] for result in results]
    else:
        # Results beyond the number of calls go to the last call.
        call_of_each_result = [calls[min(position, len(calls) - 1)] for position in range(len(results))]
    identified = []
    for result, call in zip(results, call_of_each_result, strict=True):
        name = result.get("name") or call["function"]["name"]
        call_id = result.get("tool_call_id") or call["id"]
        identified.append(result | {"name": name, "tool_call_id": call_id})
    return identified
