"""Finds the chosen and the rejected response of a preference row."""

import re
from typing import Any

from common.data.formats.columns import CHOSEN, PROMPTS, REJECTED, RESPONSE, SWIFT_REJECTED, Columns
from common.data.formats.conversations import as_text, from_transcript
from common.data.formats.prompts import PromptColumn
from common.data.formats.turns import Malformed, Message, Text, Unusable, as_messages, as_number
from common.data.formats.verdicts import TIED
from common.data.readers.values import structure


def find_pair(row: Columns, column: PromptColumn, notes: list[str]) -> tuple[Text, list[Text]]:
    """The prompt, and the two responses with the chosen one first. They may still start with turns of the prompt."""
    prompt = column.text or ""
    chosen, rejected = row.first(CHOSEN), row.first(REJECTED)
    if row.get("completions") is not None and not chosen:
        return prompt, _best_and_worst(structure(row.take("completions")), notes)
    if not chosen and rejected and rejected in SWIFT_REJECTED:  # a demonstration, with a worse response beside it
        if column.is_answered:
            return _pair_with_demonstration(as_messages(prompt, "user"), as_text(row.take(rejected), rejected))
        chosen = row.first(RESPONSE)
    if not chosen:
        raise row.missing("chosen")
    if not rejected:
        raise row.missing("rejected")

    responses = [as_text(row.take(name), name) for name in (chosen, rejected)]
    # Beside a prompt column, a response may start with "Human:" by chance, so a transcript must start with "\n\n" too.
    transcript_start = r"\n\nHuman:" if row.first(PROMPTS) else r"\n?\n?Human:"
    if all(isinstance(text, str) and re.match(transcript_start, text) for text in responses):
        return prompt, [from_transcript(str(text)) for text in responses]
    return prompt, responses


def _pair_with_demonstration(chat: list[Message], rejected: Text) -> tuple[Text, list[Text]]:
    """`chat` is the chosen conversation. `rejected` is a whole conversation too, or an alternative to its last turn."""
    if any(turn["role"] == "user" for turn in as_messages(rejected, "assistant")):
        return [], [chat, rejected]
    return chat[:-1], [chat[-1:], rejected]


def _best_and_worst(completions: Any, notes: list[str]) -> list[Text]:
    """Reads NeMo-RL's ranked completions, in which the lower rank wins."""
    if not isinstance(completions, list) or len(completions) < 2 or not all(map(_is_ranked, completions)):
        raise Malformed('"completions" must list two or more objects with "rank" and "completion". Correct the row.')
    best, *_, worst = sorted(completions, key=_rank)
    pair = [as_text(entry["completion"], "completion") for entry in (best, worst)]
    if _rank(best) == _rank(worst):
        raise Unusable(TIED)
    if len(completions) > 2:
        notes.append("more than two completions: the best and the worst are used")
    return pair


def _is_ranked(entry: Any) -> bool:
    return isinstance(entry, dict) and "rank" in entry and "completion" in entry


def _rank(entry: dict[str, Any]) -> float:
    return as_number(entry["rank"], "rank")
