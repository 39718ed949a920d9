"""How a chat template ends a tool call, and what follows it until the model writes again.

sft.py and grpo.py both build the context after a result from here, so one trains where the other samples.
"""

import re
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from common.data.turns import Message, Unusable

if TYPE_CHECKING:
    from common.data.chat import Chat

PROBE = "qxmarkzj"
_TYPES = {"text": "string", "digits": "string", "count": "integer", "flag": "boolean"}
_PARAMETERS = {"type": "object", "properties": {n: {"type": t, "description": n} for n, t in _TYPES.items()}}
PROBE_TOOLS = [{"type": "function", "function": {"name": PROBE, "description": "A probe.", "parameters": _PARAMETERS}}]
_REMEDY = "Pass a --chat-template that writes calls and their results, or train a model that has one."
_QUESTION = {"role": "user", "content": PROBE + "?"}


class CallFormat:
    """Making one raises `Unusable` if the template cannot write a call and its result."""

    def __init__(self, chat: "Chat") -> None:
        if chat.template is None:
            raise Unusable(f"no chat template is in use. {_REMEDY}")
        self._chat = chat
        self._asked = self._after_question([_QUESTION], PROBE_TOOLS, opening=True)
        written, ids = self.probe({"text": "a b", "count": 3})
        self.end_id = ids[-1]
        if self.end_id not in chat.tokenizer.added_tokens_decoder:
            raise Unusable(f"a call ends with {written[-20:]!r}, which is no token to stop at. {_REMEDY}")
        self._end = chat.decode([self.end_id], special=True)
        if PROBE not in self.result_text([{"role": "tool", "name": "probe", "content": PROBE}], PROBE_TOOLS):
            raise Unusable(f"the chat template leaves their results out. {_REMEDY}")

    def probe(self, arguments: dict[str, Any]) -> tuple[str, list[int]]:
        """What a model writes to call the probe: as text, and as ids up to the one that it stops at."""
        chat = self._chat
        whole = self._after_question(exchange([{"name": PROBE, "arguments": arguments}], []), PROBE_TOOLS)
        written = whole[len(re.sub("<[^<>]*$", "", commonprefix([self._asked, whole]))) :].rstrip()
        if PROBE not in written:
            raise Unusable(f"the chat template leaves them out. {_REMEDY}")
        ids = chat.ids(written.removesuffix(chat.call_end) + chat.call_end)
        return written, ids[: 1 + next((at for at, token in enumerate(ids) if token in chat.stop_ids), len(ids))]

    def result_text(self, results: list[Message], tools: list[Any] | None) -> str:
        """What follows the token that ends a call, up to where the model writes again.

        It is cut from a made-up exchange, because rendering the real one might not give the ids that were sampled.
        """
        rendered = self._after_question(answered(results), tools, opening=True)
        ends_before = self._asked.count(self._end)  # the user's turn may end with it too
        return "".join(rendered.split(self._end, ends_before + 1)[ends_before + 1 :])

    def _after_question(self, turns: list[Message], tools: list[Any] | None, opening: bool = False) -> str:
        return self._chat.render(turns, tools, opening).partition(_QUESTION["content"])[2]


def answered(results: list[Message]) -> list[Message]:
    """The shortest conversation that ends with these results."""
    return exchange([{"name": result["name"], "arguments": {}} for result in results], results)


def exchange(functions: list[dict[str, Any]], results: list[Message]) -> list[Message]:
    calls = [{"type": "function", "function": function} for function in functions]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
