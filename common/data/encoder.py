"""Turns rows into what the token cache holds: ids, and a record of each row."""

import itertools
import json
import pickle
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash
from torch.utils.data import Dataset

from common.data.chat import Chat, Encoded
from common.data.groups import Group, Size, trained_flags
from common.data.masks import Census, is_masked
from common.data.pieces import split_reasoning
from common.data.readers import Row
from common.data.shapes import Example, to_example
from common.data.turns import Malformed, Message, Unusable, as_messages
from common.messages import Stop

NEXT = -(2**31)  # in tokens.bin, it stands before each response. A token that is not trained is stored as ~id
TOO_LONG = "too long"
RECORD = np.dtype(
    [
        ("file", "i4"),
        ("number", "i8"),  # line or row in that file
        ("lengths", "i4", 3),  # as in `Rows.lengths`
        ("stored", "i4"),  # its entries in tokens.bin
        ("turns", "i4"),  # its entries in turns.bin
        ("longest", "i4"),  # tokens in the prompt and its longest response
        ("sequences", "i4"),  # its entries in sizes.bin
        ("top_id", "i4"),
        ("prompt_hash", "u8"),
        ("margin", "f4"),
        ("extra_bytes", "i8"),
        ("dropped", "i4"),  # 1 + an index into `labels`, or 0
        ("notes", "i4"),  # likewise; a label holds all of a row's notes, one a line
    ]
)
TURN = np.dtype([("hash", "u8"), ("trained", "?"), ("last", "?")])
"""An assistant turn, hashed as text with the turns that lead to it. Rows are held out by these."""

_LONGEST_LABEL = 12  # characters
_SLICE = 1 << 16  # characters


class Reading(NamedTuple):
    """What a script needs of each row. `load_data` describes these."""

    responses: int
    columns: dict[str, str]
    every_turn: bool
    tools: list[Any]
    may_be_blank: bool
    most_tokens: int | None  # a row that is far past this is dropped without being tokenised whole


@dataclass
class Chunk:
    records: np.ndarray
    labels: list[tuple[str, str]] = field(default_factory=list)  # for each row: why it was dropped, and its notes
    stored: list[int] = field(default_factory=list)
    sizes: list[Size] = field(default_factory=list)
    turns: list[tuple[int, bool, bool]] = field(default_factory=list)
    extras: bytearray = field(default_factory=bytearray)
    unused: Counter[str] = field(default_factory=Counter)  # the rows in which each unused column has a value
    census: Census = field(default_factory=Census)
    hashed: tuple[bytes, ...] = ()  # the last has the masks, and the columns that are not text to train on


@dataclass
class Encoder(Dataset):
    chat: Chat
    reading: Reading
    file_numbers: dict[str, int]

    def __getitem__(self, rows: list[Row]) -> Chunk | Stop:
        chunk, reading = Chunk(np.zeros(len(rows), RECORD)), self.reading
        tokens: list[int] = []
        sizes, others = np.zeros((len(rows), 3), np.int32), bytearray()
        for index, (record, row) in enumerate(zip(chunk.records, rows, strict=True)):
            record["file"], record["number"] = self.file_numbers[row.file], row.number
            try:
                example = self._example(row, index, chunk.census)
                prompt, responses, notes = self._encode(example)
                if reading.responses == 2 and responses[0] == responses[1]:  # by ids, because some templates trim
                    raise Unusable("identical")
                turns = self._hashed_turns(example)
            except Malformed as error:
                return Stop(f"{row.where}: {error}")  # raised in a worker, it would get a traceback
            except Unusable as reason:
                chunk.labels.append((str(reason), ""))
                continue
            chunk.labels.append(("", "\n".join(example.notes + notes)))
            ids = list(itertools.chain(prompt, *responses))
            flags, start = list(map(trained_flags, responses)), len(chunk.stored)
            chunk.stored += prompt
            for response, trained in zip(responses, flags, strict=True):
                signed = (t if on else ~t for t, on in zip(response, trained, strict=True))
                chunk.stored += [NEXT, *(response if all(trained) else signed)]
            counts = [sum(map(sum, flags))] if reading.every_turn else list(map(sum, flags))
            record["lengths"][: 1 + reading.responses] = [len(ids) - sum(counts), *counts]
            record["longest"] = len(prompt) + max(map(len, responses), default=0)
            record["stored"], record["sequences"] = len(chunk.stored) - start, len(responses)
            record["top_id"], record["margin"] = max(ids), example.margin
            record["prompt_hash"], record["turns"] = self._prompt_hash(example), len(turns)
            extra = pickle.dumps({"prompt": example.prompt, "columns": example.columns}, protocol=4)
            record["extra_bytes"] = len(extra)
            chunk.sizes += Group(prompt, responses).sizes
            chunk.turns += turns
            chunk.extras += extra
            chunk.unused.update(example.unused)

            tokens += ids
            sizes[index] = [len(prompt), *map(len, responses), 0, 0][:3]
            others += b"" if all(map(all, flags)) or self.chat.scoring else bytes(itertools.chain(*flags))
            if reading.responses and example.unused:
                others += json.dumps(example.unused_values, sort_keys=True, default=str).encode()
        # Stored runs hold the fingerprints of these, so what goes into them must never change.
        ids_bytes, margins = np.array(tokens, np.int32).tobytes(), chunk.records["margin"].tobytes()
        prompts = b"" if reading.responses else bytes(chunk.extras)
        chunk.hashed = ids_bytes, prompts, sizes.tobytes(), margins, bytes(others)
        return chunk

    def _example(self, row: Row, index: int, census: Census) -> Example:
        responses, columns, every_turn, _, may_be_blank, _ = self.reading
        example = to_example(row.values, responses, columns, every_turn, may_be_blank, self.chat.writes_calls)
        census.count_split(row.values, index)
        if responses and not self.chat.scoring:
            for turns in example.conversations:
                census.count_turns(turns[self._first_trained(example) :], index)
        if every_turn:
            labels = example.unused_values
            if not example.prompt:  # beside plain text, it is the text's class
                labels.pop("label", None)
            census.count_labels(labels, example.conversations[0], index)
        return example

    def _encode(self, example: Example) -> Encoded:
        if self._is_far_too_long(example):
            raise Unusable(TOO_LONG)
        tools = self.reading.tools
        if not self.reading.every_turn:
            if tools and example.tools not in (None, tools):
                example.notes.append("a row's own tool definitions, in whose place the run's are shown")
            return self.chat.encode(example.prompt, example.responses, tools or example.tools)
        if not example.prompt:
            return self.chat.encode_text(str(example.responses[0]))
        return self.chat.encode_turns(example.prompt, example.responses[0], example.tools, example.prompt_is_context)

    def _is_far_too_long(self, example: Example) -> bool:
        """Counts a slice at a time. Templates may leave out the reasoning of all turns but one."""
        limit = self.reading.most_tokens
        for turns in example.conversations if limit else ():
            assert limit
            if len(repr(turns)) + len(repr(example.tools)) <= limit:
                continue
            thoughts, rest = zip(*map(split_reasoning, turns), strict=True)
            calls = [call["function"] for turn in turns for call in turn.get("tool_calls", ())]
            text = " ".join([max(thoughts, key=len), *(turn["content"] for turn in rest), *map(str, calls)])
            text += str(example.tools or "")
            counts = (len(self.chat.ids(text[at : at + _SLICE])) for at in range(0, len(text), _SLICE))
            if any(total > 2 * limit for total in itertools.accumulate(counts, initial=len(turns))):
                return True
        return False

    def _first_trained(self, example: Example) -> int:
        is_context = example.prompt_is_context or not self.reading.every_turn
        return len(as_messages(example.prompt or [], "user")) if is_context else 0

    def _prompt_hash(self, example: Example) -> int:
        """Of its text, so that every model holds out the same rows."""
        spoken = [turn["content"] for turn in as_messages(example.prompt or [*example.responses, ""][0], "")]
        if self.reading.may_be_blank and not any(spoken[-1:]):  # the task is then in the other columns
            spoken.append(json.dumps(example.columns, sort_keys=True, default=str))
        return _hash("\0".join(spoken))

    def _hashed_turns(self, example: Example) -> list[tuple[int, bool, bool]]:
        """Each turn is hashed again as if its chat began with its own exchange, to find a row that does begin there.

        Once the answers are longer than a label, the system turn plays no part, since it may hold the time of day.
        """
        if not example.responses:  # the prompt is the task, and for an environment or an agent the columns are too
            task = json.dumps(example.columns, sort_keys=True, default=str) if self.reading.may_be_blank else ""
            return [(_hash(f"{self._prompt_hash(example)}{task}"), True, True)]
        found: dict[int, tuple[int, bool, bool]] = {}
        for turns in example.conversations:
            whole = recent = start = bare = answered = 0
            last = max((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)
            for index, turn in enumerate(turns):
                text = _as_said(turn)
                whole, recent = _hash(f"{whole} {text}"), _hash(f"{start if turn['role'] == 'user' else recent} {text}")
                if turn["role"] in ("system", "developer"):
                    start = whole
                    continue
                bare = _hash(f"{bare} {text}")
                if turn["role"] == "assistant":
                    answered += len(turn["content"])
                    is_trained = index >= self._first_trained(example) and not is_masked(turn)
                    found.setdefault(recent, (recent, False, False))
                    found[whole] = whole, is_trained, index == last
                    if answered > _LONGEST_LABEL:
                        found[bare] = bare, is_trained, index == last
        return list(found.values())


def _as_said(turn: Message) -> str:
    """Without its reasoning, which a later row of the same chat often leaves out."""
    said = split_reasoning(turn)[1]["content"].strip() or turn["content"]
    return f"{said}{[call['function'] for call in turn.get('tool_calls', ())]}"


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))
