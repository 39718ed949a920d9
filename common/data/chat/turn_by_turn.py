"""Encodes each assistant turn of a conversation after the context that the model would have when it writes that turn.

That context is the earlier turns, as the template renders them when this turn is the last. But from a tool call to the
answer that ends the exchange, the context only grows, as in grpo.py: by what the model wrote, and then by the results.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from common.data.chat.callformat import conversation_ending_with
from common.data.chat.encoding import Encoded, encode_as_sampled
from common.data.chat.template import Tools
from common.data.formats.calls import TOOL_ROLES, results_after, with_ids
from common.data.formats.masks import is_marked_for_training, is_masked
from common.data.formats.turns import Message, Text, Unusable, as_messages, is_empty
from common.data.groups import from_calls, shared_length

if TYPE_CHECKING:
    from common.data.chat.chat import Chat


class _Generation(NamedTuple):
    """One assistant turn as ids: what the model sees, and what it then writes."""

    context: list[int]
    written: list[int]


class _ToolExchange(NamedTuple):
    """An exchange in which the model has called tools, and is about to see their results."""

    ids: list[int]  # all that the model has seen and written, up to the token that ends its last call
    results: list[Message]


def encode_turn_by_turn(chat: "Chat", prompt: Text, response: Text, tools: Tools, only_response: bool) -> Encoded:
    """With `only_response`, the prompt's turns are never trained.

    An assistant turn that ends the prompt is then a prefill: the given start of the response's first turn.
    """
    prompt_turns, response_turns = as_messages(prompt, "user"), as_messages(response, "assistant")
    prefill: list[int] = []  # the ids of the whole prompt, if it ends with the start of the response's first turn
    if only_response and prompt_turns[-1]["role"] == response_turns[0]["role"] == "assistant":
        prefill = chat.encode(prompt_turns, [], tools).prompt
        completed = response_turns[0] | {"content": prompt_turns[-1]["content"] + response_turns[0]["content"]}
        prompt_turns, response_turns = prompt_turns[:-1], [completed, *response_turns[1:]]
    turns = with_ids(prompt_turns + response_turns)

    as_given = (prompt, response) if len(turns) == 2 and not prefill else None
    encoder = _TurnEncoder(chat, turns, tools, as_given)
    first_trained_turn = len(prompt_turns) if only_response else 0
    generations = [_without_prefill(generation, prefill) for generation in encoder.trained_turns(first_trained_turn)]
    if not generations:
        raise Unusable("no assistant turn")

    notes = encoder.notes
    if encoder.encoded_turns < len(turns):  # `encoded_turns` counts the turns through the last one encoded
        notes.append("turns after the last trained one, left out")
    if any(turn["role"] != "assistant" and is_marked_for_training(turn) for turn in turns):
        notes.append("a mark to train a turn that is not the assistant's, which is only seen")
    group = from_calls(generations)
    return Encoded(group.prompt, group.responses, list(dict.fromkeys(notes)))


class _TurnEncoder:
    """Walks through one conversation.

    `as_given` is the prompt and the response of a single exchange, in their original form. The form matters for raw
    text, which joins strings but writes messages as a transcript.
    """

    def __init__(self, chat: "Chat", turns: list[Message], tools: Tools, as_given: tuple[Text, Text] | None) -> None:
        self._chat = chat
        self._turns = turns
        self._tools = tools
        self._as_given = as_given
        self.notes: list[str] = []
        self.encoded_turns = 0
        """The number of leading turns encoded so far. Later renderings may drop text from these, such as reasoning."""

    def trained_turns(self, start: int) -> Iterator[_Generation]:
        """Yields the assistant turns that are trained, from turn `start` on."""
        exchange = None  # the tool exchange that the next assistant turn continues, if any
        for index in range(start, len(self._turns)):
            turn = self._turns[index]
            if turn["role"] != "assistant":
                continue
            why_untrained = _why_untrained(turn, self._turns[:index])
            results = _results_if_answered(self._turns, index)
            is_trained = why_untrained is None
            if why_untrained:
                self.notes.append(f"an assistant turn {why_untrained}, which is not trained")
            # A masked tool call is still encoded, because the next turn's context grows from its ids.
            must_encode = is_trained or (results and self._chat.call_format and is_masked(turn))
            if not must_encode:
                exchange = None
                continue

            generation = self._continue(exchange, turn) if exchange else self._render_anew(index, bool(results))
            self.encoded_turns = index + 1
            exchange = self._exchange_after(generation, results)
            if is_trained:
                yield generation

    def _render_anew(self, index: int, has_results: bool) -> _Generation:
        """Encodes turn `index` after a fresh rendering of the turns before it."""
        chat, tools = self._chat, self._tools
        before, turn = self._turns[:index], self._turns[index]
        if chat.call_format and (has_results or self._turns[index - 1]["role"] in TOOL_ROLES):
            return _Generation(*encode_as_sampled(chat, before, turn, tools, self.notes, self.encoded_turns))
        prompt, response = self._as_given or (before, [turn])
        encoded = chat.encode(prompt, [response], tools, self.encoded_turns)
        self.notes += encoded.notes
        return _Generation(encoded.prompt, encoded.responses[0])

    def _continue(self, exchange: _ToolExchange, turn: Message) -> _Generation:
        """Encodes `turn` after the ids of the exchange so far, and its results."""
        chat, tools = self._chat, self._tools
        assert chat.call_format
        # Only the written ids are needed, so a short made-up conversation stands in for the real one. None of its turns
        # has been encoded before, so `encoded_turns` is 0.
        _, written = encode_as_sampled(
            chat, conversation_ending_with(exchange.results), turn, tools, self.notes, encoded_turns=0
        )
        result_ids = chat.ids(chat.call_format.result_text(exchange.results, tools))
        return _Generation(exchange.ids + result_ids, written)

    def _exchange_after(self, generation: _Generation, results: list[Message]) -> _ToolExchange | None:
        """The exchange that the next turn continues, or None if the next turn's context is rendered anew."""
        context, written = generation
        call_format = self._chat.call_format
        if not results or not call_format or call_format.end_id not in written:
            return None
        tokens_after_last_call = written[::-1].index(call_format.end_id)
        calls_end = len(written) - tokens_after_last_call
        return _ToolExchange(context + written[:calls_end], results)


def _without_prefill(generation: _Generation, prefill: list[int]) -> _Generation:
    """Moves the prefill's tokens from `written` to `context`. At least one token stays in `written`, to be trained."""
    context, written = generation
    prefilled_tokens = max(0, shared_length(prefill, context + written) - len(context))
    moved_tokens = min(prefilled_tokens, len(written) - 1)
    return _Generation(context + written[:moved_tokens], written[moved_tokens:])


def _results_if_answered(turns: list[Message], index: int) -> list[Message]:
    """The results of the calls in turn `index` if an assistant turn directly follows them, and otherwise none."""
    if "tool_calls" not in turns[index]:
        return []
    results = results_after(turns, index)
    index_after_results = index + 1 + len(results)
    is_answered = index_after_results < len(turns) and turns[index_after_results]["role"] == "assistant"
    return results if is_answered else []


def _why_untrained(turn: Message, before: list[Message]) -> str | None:
    """Fills the gap in the note "an assistant turn ..., which is not trained". None for a turn that is trained."""
    if is_masked(turn):
        return "that is marked so"  # marked as not to be trained, as by "weight": 0
    if all(earlier["role"] in ("system", "developer") for earlier in before):
        return "that opens the chat"
    if is_empty([turn]):
        return "that is blank"
    return None
