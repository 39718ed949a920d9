"""Hashes of a row's prompt, questions and assistant turns, by which rows are held out.

All are hashes of text and not of ids, so that every model holds out the same rows.
"""

import json

import numpy as np
import xxhash

from common.data.chat.lost_text import split_reasoning
from common.data.formats.masks import is_masked
from common.data.formats.shapes import Example
from common.data.formats.turns import Message, as_messages

TURN = np.dtype([("hash", "u8"), ("trained", "?"), ("last", "?"), ("is_question", "?"), ("setting", "u8")])
"""An entry of turns.bin: an assistant turn, hashed together with the turns that lead to it.

An entry that `is_question` hashes only the user's turns so far. Its `setting` hashes the system turn, and for an
environment or an agent the other columns too.
"""
TurnEntry = tuple[int, bool, bool, bool, int]  # the fields of TURN

_SYSTEM_ROLES = ("system", "developer")


def prompt_hash(example: Example, may_be_blank: bool) -> int:
    """The hash of the prompt's text. A row of plain text has no prompt, so its response is hashed.

    A prompt `may_be_blank` where an environment or an agent writes its own.
    """
    text = example.prompt
    if not text:
        text = example.responses[0] if example.responses else ""
    contents = [turn["content"] for turn in as_messages(text, "")]
    last_turn_is_blank = not contents or not contents[-1]
    if may_be_blank and last_turn_is_blank:  # the task is then in the other columns
        contents.append(_columns_as_text(example))
    return _hash("\0".join(contents))


def answer_entries(example: Example, first_trained: int) -> list[TurnEntry]:
    """The entries for a row's assistant turns. The turns before index `first_trained` are not trained.

    Each turn is hashed with its whole history. It is also hashed as if the chat began at the latest user turn, so that
    it matches another row that does begin there. That second entry counts as neither trained nor last.
    """
    if not example.responses:
        return []
    entries: dict[int, TurnEntry] = {}  # by hash
    for turns in example.conversations:
        last_answer = max((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)
        history_hash = exchange_hash = system_hash = 0
        for index, turn in enumerate(turns):
            text = _without_reasoning(turn)
            if turn["role"] == "user":  # a new exchange begins, with only the system turn before it
                exchange_hash = system_hash
            history_hash = _hash(f"{history_hash} {text}")
            exchange_hash = _hash(f"{exchange_hash} {text}")
            if turn["role"] in _SYSTEM_ROLES:
                system_hash = history_hash
            elif turn["role"] == "assistant":
                is_trained = index >= first_trained and not is_masked(turn)
                # In a chat's first exchange the two hashes are equal, and the history's entry takes precedence.
                entries.setdefault(exchange_hash, _answer_entry(exchange_hash, trained=False, last=False))
                entries[history_hash] = _answer_entry(history_hash, trained=is_trained, last=index == last_answer)
    return list(entries.values())


def question_entries(example: Example, first_trained: int, may_be_blank: bool) -> list[TurnEntry]:
    """An entry for each question whose answer is trained or sampled. Plain text is its own question.

    A question is all the user's turns up to an answer. Its *setting* is the system turn, and with `may_be_blank` the
    other columns too.
    """
    turns = example.conversations[0]
    setting = "".join(_without_spaces(turn) for turn in turns if turn["role"] in _SYSTEM_ROLES)
    if may_be_blank:
        setting += _columns_as_text(example)

    asked_so_far = ""  # a hash of the user's turns, in digits
    questions = []
    for index, turn in enumerate(turns):
        if turn["role"] == "user" or not example.prompt:
            if text := _without_spaces(turn):
                asked_so_far = str(_hash(asked_so_far + text))
        elif turn["role"] == "assistant" and index >= first_trained and not is_masked(turn):
            questions.append(asked_so_far)

    last_question = questions[-1] if questions else asked_so_far
    # An answer that no user text precedes has the question "", which is kept only as the last question.
    distinct_questions = dict.fromkeys([*filter(None, questions), last_question])
    return [_question_entry(question, setting, last=question == last_question) for question in distinct_questions]


def _answer_entry(turn_hash: int, trained: bool, last: bool) -> TurnEntry:
    return turn_hash, trained, last, False, 0


def _question_entry(question: str, setting: str, last: bool) -> TurnEntry:
    """If the user says nothing, the setting stands for the question."""
    return _hash(question or setting), True, last, True, _hash(f"setting {setting}")


def _columns_as_text(example: Example) -> str:
    return json.dumps(example.columns, sort_keys=True, default=str)


def _without_spaces(turn: Message) -> str:
    return "".join(turn["content"].split())


def _without_reasoning(turn: Message) -> str:
    """A turn's text and tool calls. A later row of the same chat often omits reasoning, so hashes omit it too."""
    _, answer = split_reasoning(turn)
    text = answer["content"].strip() or turn["content"]  # a turn that is all reasoning is known by its reasoning
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return f"{text}{calls}"


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))
