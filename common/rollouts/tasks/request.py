"""One request for a chat completion: what its fields mean, as vLLM reads them, and the choices that answer it."""

import functools
import json
from typing import Any

from common.data import Chat
from common.data.calls import as_tools
from common.data.conversations import as_text
from common.data.turns import Message, as_messages
from common.files import digest
from common.rollouts.sampling import Reply
from common.rollouts.tasks.endpoint import Body

_HONOURED = {
    *("messages", "tools", "stop", "stop_token_ids", "n", "max_tokens", "max_completion_tokens", "stream"),
    *("stream_options", "parallel_tool_calls", "continue_final_message", "logprobs", "return_token_ids"),
    *("reasoning_effort", "chat_template_kwargs"),
    *("model", "user", "metadata", "store", "request_id", "priority", "cache_salt"),  # these only label it
}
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


class _Endings:
    """The last characters of some stop strings. It learns which tokens cannot write one."""

    def __init__(self, chat: Chat, characters: frozenset[str]) -> None:
        parts = set() if all(map(str.isascii, characters)) else {"\ufffd"}  # which stands for a part of a character
        self._chat, self._characters = chat, characters | parts
        self._without, self._with = set[int](), set[int]()

    def are_absent_from(self, tokens: list[int]) -> bool:
        if self._without.issuperset(tokens):
            return True
        for token in set(tokens) - self._without - self._with:
            text = self._chat.decode([token, token], special=True)  # alone, it might lose a leading space
            (self._without if self._characters.isdisjoint(text) else self._with).add(token)
        return self._with.isdisjoint(tokens)


_endings = functools.lru_cache(maxsize=64)(_Endings)


class ChatRequest:
    """Making one raises a LookupError, TypeError, ValueError, `Malformed` or `Unusable` if the body cannot be used."""

    def __init__(self, body: Body, chat: Chat) -> None:
        self._body, self._chat = body, chat
        given = [{"content": ""} | _without_nulls(turn) for turn in body["messages"]]
        self.turns = as_messages(as_text(given, "messages"), "user")
        self.tools = as_tools(body.get("tools"))
        self.callable_tools = None if body.get("tool_choice") == "none" else self.tools
        stop = body.get("stop") or []
        self.stops = tuple(filter(None, map(str, [stop] if isinstance(stop, str) else stop)))
        self._reach = 2 + max((len(stop.encode()) for stop in self.stops), default=0)  # tokens that one can span
        self._endings = _endings(chat, frozenset(stop[-1] for stop in self.stops))
        self.stop_ids = set(map(int, body.get("stop_token_ids") or ()))
        self.count = int(_first_given(body, "n", otherwise=1))
        self.max_tokens = int(_first_given(body, "max_completion_tokens", "max_tokens", otherwise=2**31))
        if min(self.count, self.max_tokens, len(self.turns)) < 1:
            raise ValueError("it needs messages, and n and max_tokens above 0")

        continues = bool(body.get("continue_final_message"))
        neutral = _NEUTRAL | {"add_generation_prompt": (not continues,)}
        self.ignored = [
            name
            for name, value in body.items()
            if name not in _HONOURED and value not in (None, *neutral.get(name, ()))
        ]
        chat = chat.with_arguments(self._template_arguments())
        if self.turns[-1]["role"] == "assistant" and not continues and chat.template is not None:
            self.context = chat.ids(chat.render(self.turns, self.tools, opening=True))
        else:
            self.context = chat.encode(self.turns, [], self.tools).prompt

    def stop_reason(self, tokens: list[int]) -> int | str | None:
        """The stop token or string that these end with."""
        if tokens[-1] in self.stop_ids:
            return tokens[-1]
        return self._stop_in(tokens[-self._reach :])

    def first_stop(self, tokens: list[int], seen: int) -> int | None:
        """The length at which they stop, if the first `seen` do not. Mostly nothing need be decoded."""
        new = tokens[seen:]
        may_have_one = not self._endings.are_absent_from(new) and self._stop_in(
            tokens[max(0, seen + 1 - self._reach) :]
        )
        if self.stop_ids.isdisjoint(new) and not may_have_one:
            return None
        ends = range(seen + 1, len(tokens) + 1)
        return next(
            (end for end in ends if self.stop_reason(tokens[max(0, end - self._reach) : end]) is not None), None
        )

    def _stop_in(self, tokens: list[int]) -> str | None:
        text = self._chat.decode(tokens, special=True) if self.stops else ""
        return next((stop for stop in self.stops if stop in text), None)

    def as_sent(self, message: Message) -> Message:
        """Without parallel calls, the first one."""
        if self._body.get("parallel_tool_calls") is False and "tool_calls" in message:
            return message | {"tool_calls": message["tool_calls"][:1]}
        return message

    def choice(self, index: int, message: Message, reply: Reply, context: list[int]) -> Body:
        logprobs = (
            {"content": list(map(self._logprob, reply.tokens, reply.logps))} if self._body.get("logprobs") else None
        )
        return {
            "index": index,
            "message": _as_openai(message, digest(context, reply.tokens)),
            "finish_reason": "length"
            if reply.stop == "length"
            else "tool_calls"
            if "tool_calls" in message
            else "stop",
            "stop_reason": self.stop_reason(reply.tokens),
            "logprobs": logprobs,
            "token_ids": reply.tokens if self._body.get("return_token_ids") else None,
        }

    def response(self, choices: list[Body], context: list[int], sampled: int) -> Body:
        usage = {"prompt_tokens": len(context), "completion_tokens": sampled, "total_tokens": len(context) + sampled}
        ids = context if self._body.get("return_token_ids") else None
        return {"choices": choices, "usage": usage, "prompt_token_ids": ids}

    def _template_arguments(self) -> dict[str, Any]:
        """Those that the template reads."""
        template, effort = self._chat.template or "", self._body.get("reasoning_effort")
        by_effort = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        own = dict(self._body.get("chat_template_kwargs") or {})
        self.ignored += [f"chat_template_kwargs.{name}" for name in own if name not in template]
        if by_effort and not any(name in template for name in by_effort):
            self.ignored.append("reasoning_effort")
        return {name: value for name, value in (by_effort | own).items() if name in template}

    def _logprob(self, token: int, logp: float) -> Body:
        text = self._chat.decode([token], special=True)
        return {"token": text, "logprob": logp, "bytes": list(text.encode()), "top_logprobs": []}


def _without_nulls(turn: Message) -> Message:
    return {name: value for name, value in dict(turn).items() if value is not None}


def _first_given(body: Body, *names: str, otherwise: int) -> Any:
    return next((body[name] for name in names if body.get(name) is not None), otherwise)


def _as_openai(message: Message, unique: str) -> Message:
    calls = [
        {
            "id": digest(unique, index)[:9],  # some templates print it, and Mistral's wants nine characters
            "type": "function",
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)},
        }
        for index, call in enumerate(message.get("tool_calls", ()))
    ]
    message = message | ({"reasoning": message["reasoning_content"]} if "reasoning_content" in message else {})
    return message | ({"tool_calls": calls, "content": message["content"] or None} if calls else {})
