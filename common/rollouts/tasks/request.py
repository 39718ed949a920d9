"""One request for a chat completion: what its fields mean, as vLLM reads them, and the choices that answer it."""

import functools
import json
from typing import Any

from common.data import Chat
from common.data.formats.calls import as_tools
from common.data.formats.conversations import as_text
from common.data.formats.images import read_into_slots, refuse_paths, to_slots
from common.data.formats.turns import Message, as_messages
from common.data.images.store import Image
from common.files import digest
from common.rollouts.sampling import Reply
from common.rollouts.tasks.endpoint import Body

_HONOURED = {
    *("messages", "tools", "stop", "stop_token_ids", "n", "max_tokens", "max_completion_tokens", "stream"),
    *("stream_options", "parallel_tool_calls", "continue_final_message", "logprobs", "return_token_ids"),
    *("reasoning_effort", "chat_template_kwargs"),
    *("model", "user", "metadata", "store", "request_id", "priority", "cache_salt"),  # these only label a request
}
# These fields are honoured at these values alone.
# Any other value would change what is sampled, and the loss needs the policy's own distribution.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "top_k": (-1, 0),
    "repetition_penalty": (1,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "top_logprobs"), (0,)),
    **dict.fromkeys(("logit_bias", "extra_body"), ({},)),
}


class _StopPrefilter:
    """Rules out stop strings without decoding a text. `characters` has the last character of each stop string.

    Each token is decoded once. It is harmless if it holds none of the `characters`, and suspect otherwise.
    """

    def __init__(self, chat: Chat, characters: frozenset[str]) -> None:
        self._chat = chat
        self._characters = characters
        if not all(map(str.isascii, characters)):
            self._characters |= {"\ufffd"}  # which a token with a part of a character decodes to
        self._harmless: set[int] = set()
        self._suspect: set[int] = set()

    def may_end_a_stop(self, tokens: list[int]) -> bool:
        if self._harmless.issuperset(tokens):
            return False
        for token in set(tokens) - self._harmless - self._suspect:
            text = self._chat.decode([token, token], special=True)  # alone, it might lose a leading space
            if self._characters.isdisjoint(text):
                self._harmless.add(token)
            else:
                self._suspect.add(token)
        return not self._suspect.isdisjoint(tokens)


_cached_prefilter = functools.lru_cache(maxsize=64)(_StopPrefilter)


class ChatRequest:
    """A parsed request. An unusable body raises a LookupError, TypeError, ValueError, `Malformed` or `Unusable`."""

    def __init__(self, body: Body, chat: Chat) -> None:
        self._body = body
        self._chat = chat
        self.turns, self.images = _read_turns(body)
        self.tools = as_tools(body.get("tools"))
        self.callable_tools = None if body.get("tool_choice") == "none" else self.tools

        self.stops = _read_stops(body)
        # The most tokens that a stop string spans: one for each of its bytes, and two to spare.
        self._stop_span = 2 + max((len(stop.encode()) for stop in self.stops), default=0)
        self._prefilter = _cached_prefilter(chat, frozenset(stop[-1] for stop in self.stops))
        self.stop_ids = set(map(int, body.get("stop_token_ids") or ()))

        self.count = int(_first_given(body, "n", default=1))
        self.max_tokens = int(_first_given(body, "max_completion_tokens", "max_tokens", default=2**31))
        if min(self.count, self.max_tokens, len(self.turns)) < 1:
            raise ValueError("it needs messages, and n and max_tokens above 0")

        template_args, unread_args = _template_arguments(body, chat.template or "")
        self.ignored = _ignored_fields(body) + unread_args
        self.context = self._encode(chat.with_arguments(template_args))

    def stop_reason(self, tokens: list[int]) -> int | str | None:
        """The stop token or stop string that `tokens` end with, if any."""
        if tokens[-1] in self.stop_ids:
            return tokens[-1]
        return self._stop_string_in(tokens[-self._stop_span :])

    def first_stop(self, tokens: list[int], seen: int) -> int | None:
        """The length at which `tokens` stop, or None. The first `seen` tokens are known to hold no stop."""
        new_tokens = tokens[seen:]
        stop_string = None
        if self._prefilter.may_end_a_stop(new_tokens):
            stop_string = self._stop_string_in(tokens[max(0, seen + 1 - self._stop_span) :])
        if not stop_string and self.stop_ids.isdisjoint(new_tokens):
            return None
        for end in range(seen + 1, len(tokens) + 1):
            if self.stop_reason(tokens[max(0, end - self._stop_span) : end]) is not None:
                return end
        return None

    def limit_tool_calls(self, message: Message) -> Message:
        """Keep only the message's first call, if the request forbids parallel calls."""
        if self._body.get("parallel_tool_calls") is False and "tool_calls" in message:
            return message | {"tool_calls": message["tool_calls"][:1]}
        return message

    def choice(self, index: int, message: Message, reply: Reply, context: list[int]) -> Body:
        logprobs = None
        if self._body.get("logprobs"):
            logprobs = {"content": list(map(self._logprob, reply.tokens, reply.logps))}
        return {
            "index": index,
            "message": _as_openai(message, digest(context, reply.tokens)),
            "finish_reason": _finish_reason(message, reply),
            "stop_reason": self.stop_reason(reply.tokens),
            "logprobs": logprobs,
            "token_ids": reply.tokens if self._body.get("return_token_ids") else None,
        }

    def response(self, choices: list[Body], context: list[int], sampled: int) -> Body:
        usage = {"prompt_tokens": len(context), "completion_tokens": sampled, "total_tokens": len(context) + sampled}
        ids = context if self._body.get("return_token_ids") else None
        return {"choices": choices, "usage": usage, "prompt_token_ids": ids}

    def _encode(self, chat: Chat) -> list[int]:
        """The ids to sample from. A final assistant turn is closed, unless the request asks to continue it."""
        ends_with_assistant = self.turns[-1]["role"] == "assistant"
        if ends_with_assistant and not self._body.get("continue_final_message") and chat.template is not None:
            return chat.ids(chat.render(self.turns, self.tools, add_generation_prompt=True))
        return chat.encode(self.turns, [], self.tools).prompt

    def _stop_string_in(self, tokens: list[int]) -> str | None:
        if not self.stops:
            return None
        text = self._chat.decode(tokens, special=True)
        return next((stop for stop in self.stops if stop in text), None)

    def _logprob(self, token: int, logp: float) -> Body:
        text = self._chat.decode([token], special=True)
        return {"token": text, "logprob": logp, "bytes": list(text.encode()), "top_logprobs": []}


def _read_turns(body: Body) -> tuple[list[Message], list[Image]]:
    turns = [{"content": ""} | _without_nulls(turn) for turn in body["messages"]]
    texts, written_images = to_slots([as_text(turns, "messages")], listed=[])
    (text,), read = read_into_slots(texts, written_images, refuse_paths)
    return as_messages(text, "user"), [entry.image for entry in read]


def _without_nulls(turn: Message) -> Message:
    return {name: value for name, value in dict(turn).items() if value is not None}


def _read_stops(body: Body) -> tuple[str, ...]:
    stops = body.get("stop") or []
    if isinstance(stops, str):
        stops = [stops]
    return tuple(stop for stop in map(str, stops) if stop)


def _first_given(body: Body, *names: str, default: int) -> Any:
    return next((body[name] for name in names if body.get(name) is not None), default)


def _ignored_fields(body: Body) -> list[str]:
    """The fields that ask for something which is not done."""
    neutral = _NEUTRAL | {"add_generation_prompt": (not body.get("continue_final_message"),)}
    not_honoured = [name for name in body if name not in _HONOURED]
    return [name for name in not_honoured if body[name] not in (None, *neutral.get(name, ()))]


def _template_arguments(body: Body, template: str) -> tuple[dict[str, Any], list[str]]:
    """Return the request's arguments that the chat template reads, and the names of the fields that it does not."""
    explicit = dict(body.get("chat_template_kwargs") or {})
    unread = [f"chat_template_kwargs.{name}" for name in explicit if name not in template]
    from_effort = {}
    if effort := body.get("reasoning_effort"):
        from_effort = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if not any(name in template for name in from_effort):
            unread.append("reasoning_effort")
    arguments = {name: value for name, value in (from_effort | explicit).items() if name in template}
    return arguments, unread


def _finish_reason(message: Message, reply: Reply) -> str:
    if reply.stop == "length":
        return "length"
    return "tool_calls" if "tool_calls" in message else "stop"


def _as_openai(message: Message, reply_hash: str) -> Message:
    """The message as OpenAI's API gives it: each call has an id, and its arguments as JSON text."""
    calls = [
        {
            "id": digest(reply_hash, index)[:9],  # some templates print it, and Mistral's wants nine characters
            "type": "function",
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)},
        }
        for index, call in enumerate(message.get("tool_calls", ()))
    ]
    converted = dict(message)
    if "reasoning_content" in message:
        converted["reasoning"] = message["reasoning_content"]
    if calls:
        converted["tool_calls"] = calls
        converted["content"] = message["content"] or None
    return converted
