"""The tool-call formats of known model families, each as a response template of transformers'."""

from typing import Any

from common.data.chat.callformat import PROBE


def _pattern(call: dict[str, Any], **overrides: dict[str, Any]) -> dict[str, Any]:
    """A response template with `call` as its field of tool calls. `overrides` replace other fields."""
    opens_with_the_name = "<name>" in call["open_pattern"]  # otherwise the content has both name and arguments
    function = {"name": "{name}", "arguments": "{content}"} if opens_with_the_name else "{content}"
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"content": "json", "repeats": True, "transform": {"function": function}} | call,
        "content": {"repeats": True, "content_args": {"strip": False}},
    }
    # A reply is parsed without its prompt, so the anchor is PROBE, a word that no real text has.
    return {"start_anchor": PROBE, "fields": fields | overrides}


def _tagged(opening_regex: str, argument_regex: str) -> dict[str, Any]:
    """A response template for calls in which each argument is a tag, and not JSON."""
    content = {"content": "xml-inline", "content_args": {"tag_pattern": argument_regex}}
    return _pattern({"open_pattern": opening_regex, "close": "</tool_call>"} | content)


PATTERNS = {
    "Qwen 2.5 and 3": _pattern({"open_pattern": "<tool_call>", "close": "</tool_call>"}),
    "Qwen 3.5": _tagged(
        r"<tool_call>(?:\s*<function=(?P<name>[^>\n]+)>)?",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "GLM": _tagged(
        r"<tool_call>\s*(?P<name>[^<\s]*)", r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    ),
    "Llama 3.1": _pattern({"open_pattern": r'^\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name"|type":\s*"function"))'}),
    "gpt-oss": _pattern(
        {"open_pattern": r"(?:<\|channel\|>\w+)?\s*to=(?:functions\.)?(?P<name>[^<\s]+)[^{\n]*?<\|message\|>"},
        reasoning_content={"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    ),
    "Gemma 4": _pattern(
        {
            "open_pattern": r"<\|tool_call>(?:call:(?P<name>[^{\s]+))?",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
        reasoning_content={"open": "<|channel>thought", "close": "<channel|>"},
    ),
}
