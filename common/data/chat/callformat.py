"""How a chat template ends a tool call, and what follows it until the model writes again.

sft.py and grpo.py both build the context after a result from here, so one trains where the other samples.
"""

import re
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from common.data.formats.turns import Message, Unusable

if TYPE_CHECKING:
    from common.data.chat.chat import Chat

PROBE = "qxmarkzj"  # a sentinel string to find in a rendering: no real text has it, and no template escapes it
_TYPES = {"text": "string", "digits": "string", "count": "integer", "flag": "boolean"}
_PROPERTIES = {name: {"type": kind, "description": name} for name, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES}
PROBE_TOOLS = [{"type": "function", "function": {"name": PROBE, "description": "A probe.", "parameters": _PARAMETERS}}]
_REMEDY = "Pass a --chat-template that writes calls and their results, or train a model that has one."
_QUESTION = {"role": "user", "content": PROBE + "?"}


class CallFormat:
    """Learns the format from a made-up call. Raises `Unusable` if the template cannot write a call and its result."""

    def __init__(self, chat: "Chat") -> None:
        if chat.template is None:
            raise Unusable(f"no chat template is in use. {_REMEDY}")
        self._chat = chat
        self._generation_prompt = self._after_question([_QUESTION], PROBE_TOOLS, add_generation_prompt=True)
        """All that follows the question's text: the end of its turn, and the assistant's header."""
        written, ids = self.probe({"text": "a b", "count": 3})
        self.end_id = ids[-1]
        if self.end_id not in chat.tokenizer.added_tokens_decoder:
            raise Unusable(f"a call ends with {written[-20:]!r}, which is no token to stop at. {_REMEDY}")
        self._end_token = chat.decode([self.end_id], special=True)
        if PROBE not in self.result_text([{"role": "tool", "name": "probe", "content": PROBE}], PROBE_TOOLS):
            raise Unusable(f"the chat template leaves tool results out. {_REMEDY}")

    def probe(self, arguments: dict[str, Any]) -> tuple[str, list[int]]:
        """What a model writes to call the tool in `PROBE_TOOLS`: as text, and as ids through the first stop token."""
        chat = self._chat
        turns = _made_up_exchange([{"name": PROBE, "arguments": arguments}], results=[])
        rendered = self._after_question(turns, PROBE_TOOLS)
        shared = commonprefix([self._generation_prompt, rendered])
        header = re.sub("<[^<>]*$", "", shared)  # the two may diverge inside a tag, whose start is then cut off
        written = rendered[len(header) :].rstrip()
        if PROBE not in written:
            raise Unusable(f"the chat template leaves tool calls out. {_REMEDY}")
        ids = chat.ids(written.removesuffix(chat.call_end) + chat.call_end)
        for index, token in enumerate(ids):
            if token in chat.stop_ids:
                return written, ids[: index + 1]
        return written, ids

    def result_text(self, results: list[Message], tools: list[Any] | None) -> str:
        """What follows the token that ends a call, up to where the model writes again.

        The text is cut from a made-up exchange, because rendering the real one might not give the sampled ids.
        """
        rendered = self._after_question(conversation_ending_with(results), tools, add_generation_prompt=True)
        # Cut after the end token of the call. The question's turn may end with the same token, so count that too.
        end_tokens_through_call = self._generation_prompt.count(self._end_token) + 1
        pieces = rendered.split(self._end_token, maxsplit=end_tokens_through_call)
        return pieces[end_tokens_through_call] if len(pieces) > end_tokens_through_call else ""

    def _after_question(
        self, turns: list[Message], tools: list[Any] | None, add_generation_prompt: bool = False
    ) -> str:
        """Renders `turns`, which start with `_QUESTION`, and returns what follows the question's text."""
        return self._chat.render(turns, tools, add_generation_prompt).partition(_QUESTION["content"])[2]


def conversation_ending_with(results: list[Message]) -> list[Message]:
    """The shortest conversation that ends with these results."""
    return _made_up_exchange([{"name": result["name"], "arguments": {}} for result in results], results)


def _made_up_exchange(functions: list[dict[str, Any]], results: list[Message]) -> list[Message]:
    calls = [{"type": "function", "function": function} for function in functions]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
