"""Finds the tokens of a response that are seen but not trained: tools' output, masked turns and masked text."""

import bisect
from itertools import groupby
from os.path import commonprefix
from typing import TYPE_CHECKING

from common.data.chat.callformat import PROBE
from common.data.chat.template import Template, Tools
from common.data.formats.masks import is_masked, untrained_text
from common.data.formats.turns import Message, Unusable
from common.data.groups import Response, shared_length, trained_flags

if TYPE_CHECKING:
    from common.data.chat.chat import Chat

ALL_MASKED = "a response that is marked as not to be trained"
_MASKED_TURN_NOTE = "an assistant turn that is marked so, which is not trained"  # "marked so" means `is_masked`


def mask_turns(
    chat: "Chat",
    ids: list[int],
    text: str,
    prompt: list[Message],
    response: list[Message],
    tools: Tools,
    notes: list[str],
) -> list[int]:
    """Leaves other roles' turns untrained, and each run of assistant turns in which any turn `is_masked`.

    A run is a stretch of consecutive turns. `ids` and `text` include the prompt.
    """
    character_spans = []
    if not all(map(_is_assistant, response)):
        if chat.template is None:
            return ids
        character_spans = _spans_of_other_turns(chat.jinja, prompt, response, tools, text)
        notes.append("a tool's output inside a response, which is seen and not trained")

    # The assistant's runs of turns lie before, between and after the spans of the other roles.
    token_spans = [_tokens_of_span(chat, ids, text, span) for span in character_spans]
    token_starts = [0, *(span.stop for span in token_spans)]
    token_stops = [*(span.start for span in token_spans), len(ids)]
    assistant_runs = [list(run) for is_assistant, run in groupby(response, _is_assistant) if is_assistant]
    if not _is_assistant(response[0]):
        assistant_runs.insert(0, [])  # no turn of the response lies before the first span

    trained = [False] * len(ids)
    # If the response ends with another role's turn, the tokens after the last span have no run, and stay untrained.
    for start, stop, run in zip(token_starts, token_stops, assistant_runs, strict=False):
        # Masks apply unless this is for a reward model, which scores the whole response.
        if any(map(is_masked, run)) and not chat.scoring:
            notes.append(_MASKED_TURN_NOTE)
        else:
            trained[start:stop] = [True] * (stop - start)
    if not any(trained):
        raise Unusable(ALL_MASKED)
    return Response(ids, trained)


def _is_assistant(turn: Message) -> bool:
    return turn["role"] == "assistant"


def _tokens_of_span(chat: "Chat", ids: list[int], text: str, span: range) -> range:
    """Converts a `span` of characters in `text` to indices into `ids`."""
    start = span.start
    if chat.added_end and text.startswith(chat.call_end, start):  # the model writes this token to end its call
        start += len(chat.call_end)
    ids_before_span, ids_through_span = chat.batch_ids([text[:start], text[: span.stop]])
    return range(shared_length(ids_before_span, ids), shared_length(ids_through_span, ids))


def _spans_of_other_turns(
    template: Template, prompt: list[Message], response: list[Message], tools: Tools, text: str
) -> list[range]:
    """The characters of `text` that the model would not write itself: one span for each run of other roles' turns.

    A span is what a rendering gains with those turns and the next generation prompt. Templates rewrite earlier turns
    once later ones follow. So a sentinel string (`PROBE`) is put into the turn just before the run, and renderings are
    compared only after the sentinel.
    """
    turns = prompt + response
    spans = []
    search_from = len(commonprefix([template.render(prompt, tools), text]))
    for turn_indices in _runs_of_other_turns(turns, len(prompt)):
        *earlier, last = turns[: turn_indices.start]
        before_run = [*earlier, _ending_with_sentinel(last)]
        through_run = before_run + turns[turn_indices.start : turn_indices.stop]
        without_run = _after_sentinel(template.render(before_run, tools))
        with_run = _after_sentinel(template.render(through_run, tools))
        with_next_prompt = _after_sentinel(template.render(through_run, tools, add_generation_prompt=True))

        # `with_next_prompt` has three parts: the rest of the turn before the run, the run, and the generation prompt.
        characters_before_run = len(commonprefix([without_run, with_next_prompt]))
        characters_through_run = len(commonprefix([with_run, with_next_prompt]))
        run_text = with_next_prompt[characters_before_run:characters_through_run]
        run_and_next_prompt = with_next_prompt[characters_before_run:]

        # Search for the run alone, because `text` may have only the start of the generation prompt after it.
        span_start = text.find(run_text, search_from)
        if not run_text or span_start < 0:
            raise Unusable("a tool's output that cannot be told from the response around it")
        span_stop = span_start + len(commonprefix([run_and_next_prompt, text[span_start:]]))
        spans.append(range(span_start, span_stop))
        search_from = span_stop
    return spans


def _runs_of_other_turns(turns: list[Message], start: int) -> list[range]:
    """The indices of each run of consecutive turns that are not the assistant's, from turn `start` on."""
    runs = []
    for is_assistant, run in groupby(turns[start:], _is_assistant):
        stop = start + len(list(run))
        if not is_assistant:
            runs.append(range(start, stop))
        start = stop
    return runs


def _ending_with_sentinel(turn: Message) -> Message:
    """The turn with `PROBE` appended to the name of its last call, or to its text if it has no call."""
    if not turn.get("tool_calls"):
        return turn | {"content": turn["content"] + PROBE}
    *earlier_calls, call = turn["tool_calls"]
    function = call["function"] | {"name": call["function"]["name"] + PROBE}
    return turn | {"tool_calls": [*earlier_calls, call | {"function": function}]}


def _after_sentinel(text: str) -> str:
    """The text after the first `PROBE`. A template may repeat a call's name, so any later `PROBE` is removed."""
    return text.partition(PROBE)[2].replace(PROBE, "")


def mask_marked_text(chat: "Chat", ids: list[int], turn: Message) -> list[int]:
    """Masks every token that overlaps text which `turn` marks as untrained. `ids` must contain the turn.

    If the turn ends with such text, its end of turn is masked too.
    """
    if chat.scoring or not _is_assistant(turn):
        return ids
    character_spans = untrained_text(turn)
    if not character_spans:
        return ids
    content = turn["content"]
    tokens = list(ids)
    stripped_start = chat.decode_all(tokens).rfind(content.strip())
    if stripped_start < 0:
        raise Unusable("marks on parts of a turn that the chat template rewrites")
    leading_space = len(content) - len(content.lstrip())
    # The offset of `content` in the decoded text, counted as if the template had kept its leading white space.
    content_start = stripped_start - leading_space

    trained = list(trained_flags(ids))
    for span in character_spans:
        span_text = content[span.start : span.stop]
        # The tokens that hold the span's first and last character, not counting white space.
        first_token = _token_at(chat, tokens, content_start + span.stop - len(span_text.lstrip()))
        last_token = _token_at(chat, tokens, content_start + span.start + len(span_text.rstrip()) - 1)
        span_ends_the_turn = not content[span.stop :].strip() and "tool_calls" not in turn
        if span_ends_the_turn:
            last_token = _end_of_turn(chat, tokens, last_token)
        trained[first_token : last_token + 1] = [False] * (last_token + 1 - first_token)
    if not any(trained):
        raise Unusable(ALL_MASKED)
    return Response(ids, trained)


def _token_at(chat: "Chat", tokens: list[int], character: int) -> int:
    """The index of the token that holds this character of the decoded text."""
    # That index is the number of prefixes of `tokens` whose text ends before the character.
    return bisect.bisect(range(1, len(tokens)), character, key=lambda count: len(chat.decode_all(tokens[:count])))


def _end_of_turn(chat: "Chat", tokens: list[int], start: int) -> int:
    """The index of the first stop token from `start` on, or `start` if there is no stop token.

    If only white space follows the token at that index, returns the index of the very last token instead.
    """
    end = next((index for index in range(start, len(tokens)) if tokens[index] in chat.stop_ids), start)
    only_space_follows = not chat.decode_all(tokens[end + 1 :]).strip()
    return len(tokens) - 1 if only_space_follows else end
