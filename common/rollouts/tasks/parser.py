"""A model's tool-call format: reading what it wrote as a message, and writing the ids of a tool's result."""

import json
import re
from pathlib import Path
from typing import Any

from common.data import Chat
from common.data.chat.callformat import PROBE, PROBE_TOOLS, CallFormat
from common.data.formats.conversations import as_text
from common.data.formats.turns import Malformed, Message, Unusable
from common.files import read_json
from common.messages import Stop, first_line, require, shorten
from common.rollouts.tasks.patterns import PATTERNS

_PARSING_ERRORS = ValueError, KeyError, TypeError, AttributeError, RecursionError, Malformed
_OPEN_REASONING = re.compile(r"(<think>|<\|channel>thought)\s*$")
_PROMPT_TAIL = 16  # tokens at the end of a prompt in which `_OPEN_REASONING` is looked for
# A probe is a made-up tool call, which the chat template writes and a pattern must read back. These are its arguments:
# hard ones first, and then easy ones, for a format that does not keep the hard ones exactly.
_PROBES = ({"text": '  an "indented"\n  12', "digits": "007", "count": 3, "flag": False}, {"text": "a b", "count": 3})
# The markers around gpt-oss's messages, which are removed from a reply's content.
_CHANNELS = re.compile(r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)<\|message\|>|<\|end\|>")


def _describe_fault(error: Exception) -> str:
    return f"The tool call cannot be read ({shorten(first_line(error), 100)})"


class ToolCallParser:
    """Reads replies by the first pattern that can read back a call which the chat template has rendered.

    A pattern is a response template of transformers', and `file` has the user's own. If no pattern fits, `problem` says
    why, and replies are plain text.
    """

    def __init__(self, chat: Chat, file: str | None = None) -> None:
        self._chat = chat
        self._pattern: dict[str, Any] = {}
        self.stop_ids = chat.stop_ids
        self.problem = ""
        require(not file or Path(file).is_file(), f"--response-template: there is no file {file}. Check the path.")
        try:
            self._choose_pattern(_candidate_patterns(chat, file))
        except Unusable as problem:
            self._pattern = {}
            self.stop_ids = chat.stop_ids
            self.problem = f"Tool calls cannot be used: {problem}"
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
        """Return the message that the model wrote after `context`, up to any of `stops`, and any fault in its call.

        Calls are read only if there are `tools` and the turn is `whole`, that is, not cut off.
        """
        body_length = len(ids) - 1 if ids[-1] in self.stop_ids else len(ids)
        text = _before_stops(self._chat.decode(ids[:body_length], special=bool(self._pattern)), stops)
        if not self._pattern:
            return {"role": "assistant", "content": text}, ""
        if opening_tag := _OPEN_REASONING.search(self._chat.decode(context[-_PROMPT_TAIL:], special=True)):
            text = opening_tag[0] + text  # the prompt opened the reasoning, and the pattern needs to see that
        ending = self._chat.decode(ids[body_length:], special=True)

        fault = ""
        if tools and whole:
            try:
                return self._parse(text, ending, tools), ""
            except _PARSING_ERRORS as error:
                fault = _describe_fault(error)
        try:
            return self._parse(text, ending, None), fault  # without tools, any call is left as text
        except _PARSING_ERRORS as error:
            return {"role": "assistant", "content": text}, fault or _describe_fault(error)

    def result_ids(self, results: list[Message], tools: list[Any] | None) -> list[int]:
        """The ids that follow the token which ends a call, up to where the model writes again."""
        return self._chat.ids(self._format.result_text(results, tools))

    def _choose_pattern(self, patterns: list[dict[str, Any]]) -> None:
        """Adopt the first pattern that reads back a probe call, or raise `Unusable`."""
        self._format = CallFormat(self._chat)
        self.stop_ids = self._chat.stop_ids | {self._format.end_id}
        for arguments in _PROBES:
            written, ids = self._format.probe(arguments)
            for pattern in patterns:
                self._pattern = pattern
                message, problem = self.read([], ids, PROBE_TOOLS)
                calls = [call["function"] for call in message.get("tool_calls", ())]
                if calls == [{"name": PROBE, "arguments": arguments}]:
                    return
        reason = problem if len(patterns) == 1 and problem else "no pattern finds it"
        raise Unusable(
            f"the chat template writes one as {written.replace(PROBE, 'probe')!r}, which does not read back "
            f"({reason}). Describe it in a JSON file, as "
            "a response template of transformers', and pass --response-template FILE. docs/episodes.md has an example."
        )

    def _parse(self, text: str, ending: str, tools: list[Any] | None) -> Message:
        """Parse a reply. `ending` is the text of its stop token, which may be what closes a call."""
        from transformers.utils.chat_parsing import parse_response

        # Without tools, the field of tool calls is dropped, so that a call stays in the text.
        fields = {name: field for name, field in self._pattern["fields"].items() if tools or name != "tool_calls"}
        call_field = fields.get("tool_calls", {})
        close_regex = call_field.get("close_pattern") or "|".join(map(re.escape, _as_list(call_field.get("close"))))
        if close_regex and re.match(close_regex, ending):
            text += ending
        parsed = parse_response(text, self._pattern | {"fields": fields}, prefix="", tools=tools)
        calls = [call.get("function", call) for call in _as_list(parsed.get("tool_calls"))]
        closings_needed = len(calls) if call_field.get("repeats") else min(len(calls), 1)
        if close_regex and len(re.findall(close_regex, text)) < closings_needed:
            raise ValueError("it is not closed")
        message = _as_message(parsed, calls, text)
        _check_message(message)
        return message


def _candidate_patterns(chat: Chat, file: str | None) -> list[dict[str, Any]]:
    """The user's pattern alone, or else the known ones and then the tokenizer's."""
    if file:
        return [read_json(Path(file))]
    patterns = list(PATTERNS.values())
    if from_tokenizer := getattr(chat.tokenizer, "response_template", None):
        patterns.append(from_tokenizer)
    return patterns


def _before_stops(text: str, stops: tuple[str, ...]) -> str:
    end = min((text.index(stop) for stop in stops if stop in text), default=len(text))
    return text[:end]


def _as_message(parsed: dict[str, Any], calls: list[dict[str, Any]], text: str) -> Message:
    """The assistant's message, from the fields and the calls that were parsed out of `text`."""
    tool_calls = []
    for call in calls:
        function = {"name": call["name"], "arguments": call.get("arguments", call.get("parameters", {}))}
        tool_calls.append({"function": function})
    content = _CHANNELS.sub("", "".join(_as_list(parsed.get("content"))))
    if calls or "</think>" in text:
        content = content.strip()
    message: Message = {"role": "assistant", "content": content}
    if reasoning := parsed.get("reasoning_content") or parsed.get("thinking"):
        message["reasoning_content"] = reasoning
    message["tool_calls"] = tool_calls
    return as_text(message, "the reply")[0]  # type: ignore[return-value]


def _check_message(message: Message) -> None:
    """Raise a ValueError if a call is ill-formed, or if the message cannot be written as UTF-8."""
    for call in _as_list(message.get("tool_calls")):
        function = call["function"]
        if not isinstance(function["name"], str) or not isinstance(function["arguments"], dict):
            raise ValueError("it needs a name, and an object of arguments")
    json.dumps(message, ensure_ascii=False).encode()  # raises on a lone surrogate, which JSON can spell


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []
