"""A model's tool-call format: reading what it wrote as a message, and writing the ids of a tool's result."""

import json
import re
from pathlib import Path
from typing import Any

from common.data import Chat
from common.data.callformat import PROBE, PROBE_TOOLS, CallFormat
from common.data.conversations import as_text
from common.data.turns import Malformed, Message, Unusable
from common.files import read_json
from common.messages import Stop, first_line, require, shorten

_OPEN_REASONING = re.compile(r"(<think>|<\|channel>thought)\s*$")
_PROBES = ({"text": '  an "indented"\n  12', "digits": "007", "count": 3, "flag": False}, {"text": "a b", "count": 3})


def _pattern(call: dict[str, Any], arguments: str = "{content}", **others: dict[str, Any]) -> dict[str, Any]:
    """A response template of transformers'. `call` opens with the tool's name, unless its content is all of it."""
    named = {"name": "{name}", "arguments": arguments} if "<name>" in call["open_pattern"] else "{content}"
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"content": "json", "repeats": True, "transform": {"function": named}} | call,
        "content": {"repeats": True, "content_args": {"strip": False}},
    }
    return {"start_anchor": PROBE, "fields": fields | others}


def _tagged(opening: str, argument: str) -> dict[str, Any]:
    inside = {"content": "xml-inline", "content_args": {"tag_pattern": argument}}
    return _pattern({"open_pattern": opening, "close": "</tool_call>"} | inside)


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
_CHANNELS = re.compile(r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)<\|message\|>|<\|end\|>")


class ToolCallParser:
    """The first pattern under which a call that the chat template renders reads back. `file` has the user's own.

    Without one, `problem` says why, and replies are plain text.
    """

    def __init__(self, chat: Chat, file: str | None = None) -> None:
        self._chat, self.problem, self.stop_ids = chat, "", chat.stop_ids
        self._pattern: dict[str, Any] = {}
        own = getattr(chat.tokenizer, "response_template", None)
        require(not file or Path(file).is_file(), f"--response-template: there is no file {file}. Check the path.")
        try:
            self._choose([read_json(Path(file))] if file else [*PATTERNS.values(), *filter(None, [own])])
        except Unusable as problem:
            self._pattern, self.stop_ids, self.problem = {}, chat.stop_ids, f"Tool calls cannot be used: {problem}"
            if file:
                raise Stop(f"--response-template {file}: {self.problem}") from None

    def read(
        self,
        context: list[int],
        ids: list[int],
        tools: list[Any] | None,
        stops: tuple[str, ...] = (),
        whole: bool = True,
    ) -> tuple[Message, str]:
        """What the model wrote after `context`, up to any of `stops`, and what is wrong with its call, if anything.

        A turn that is not `whole` has no calls, and neither has one without `tools`.
        """
        body, end = (ids[:-1], ids[-1:]) if ids[-1] in self.stop_ids else (ids, [])
        text = self._chat.decode(body, special=bool(self._pattern))
        text = text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]
        if not self._pattern:
            return {"role": "assistant", "content": text}, ""
        opened = _OPEN_REASONING.search(self._chat.decode(context[-16:], special=True))
        text, ending = (opened[0] if opened else "") + text, self._chat.decode(end, special=True)
        problem = ""
        for with_calls in (True, False)[not (tools and whole) :]:
            try:
                return self._parse(text, ending, tools if with_calls else None), problem
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError, Malformed) as error:
                problem = problem or f"The tool call cannot be read ({shorten(first_line(error), 100)})"
        return {"role": "assistant", "content": text}, problem

    def result_ids(self, results: list[Message], tools: list[Any] | None) -> list[int]:
        """What follows the token that ends a call, up to where the model writes again."""
        return self._chat.ids(self._format.result_text(results, tools))

    def _choose(self, patterns: list[dict[str, Any]]) -> None:
        self._format = CallFormat(self._chat)
        self.stop_ids = self._chat.stop_ids | {self._format.end_id}
        for arguments in _PROBES:
            written, ids = self._format.probe(arguments)
            for self._pattern in patterns:
                message, problem = self.read([], ids, PROBE_TOOLS)
                if [call["function"] for call in message.get("tool_calls", ())] == [
                    {"name": PROBE, "arguments": arguments}
                ]:
                    return
        raise Unusable(
            f"the chat template writes one as {written.replace(PROBE, 'probe')!r}, which does not read back "
            f"({problem if len(patterns) == 1 and problem else 'no pattern finds it'}). Describe it in a JSON file, as "
            "a response template of transformers', and pass --response-template FILE. docs/episodes.md has an example."
        )

    def _parse(self, text: str, ending: str, tools: list[Any] | None) -> Message:
        from transformers.utils.chat_parsing import parse_response

        fields = {name: field for name, field in self._pattern["fields"].items() if tools or name != "tool_calls"}
        call = fields.get("tool_calls", {})
        closing = call.get("close_pattern") or "|".join(map(re.escape, _listed(call.get("close"))))
        text += ending if closing and re.match(closing, ending) else ""
        found = parse_response(text, self._pattern | {"fields": fields}, prefix="", tools=tools)
        calls = [each.get("function", each) for each in _listed(found.get("tool_calls"))]
        if closing and len(re.findall(closing, text)) < (len(calls) if call.get("repeats") else bool(calls)):
            raise ValueError("it is not closed")
        calls = [{"name": c["name"], "arguments": c.get("arguments", c.get("parameters", {}))} for c in calls]
        content, thought = _CHANNELS.sub("", "".join(_listed(found.get("content")))), found.get("reasoning_content")
        message = {"role": "assistant", "content": content.strip() if calls or "</think>" in text else content}
        message |= {"reasoning_content": thought} if (thought := thought or found.get("thinking")) else {}
        message = as_text(message | {"tool_calls": [{"function": call} for call in calls]}, "the reply")[0]  # type: ignore[assignment]
        for function in (each["function"] for each in _listed(message.get("tool_calls"))):
            if not isinstance(function["name"], str) or not isinstance(function["arguments"], dict):
                raise ValueError("it needs a name, and an object of arguments")
        json.dumps(message, ensure_ascii=False).encode()  # JSON can spell half of a surrogate pair
        return message


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] * bool(value)
