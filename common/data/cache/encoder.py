"""Turns rows into what the token cache holds: ids, and a record of each row."""

import itertools
import json
import pickle
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from common.data.cache.hashing import TurnEntry, answer_entries, prompt_hash, question_entries
from common.data.cache.images import StoredImage
from common.data.chat.chat import Chat, Encoded
from common.data.chat.lost_text import split_reasoning
from common.data.formats import samples
from common.data.formats.columns import TEMPLATE_ARGS
from common.data.formats.images import IMAGE_COLUMNS, PLACEHOLDER, listed_images
from common.data.formats.masks import MaskDetector, ignored
from common.data.formats.meanings import Meanings
from common.data.formats.shapes import Example, to_example
from common.data.formats.turns import Malformed, Message, Unusable, all_turns, as_messages
from common.data.groups import Group, Size, trained_flags
from common.data.images.stand_ins import STAND_IN
from common.data.images.store import MARKER
from common.data.readers.files import Row
from common.data.readers.values import column_key, structure
from common.messages import Stop

RESPONSE_MARK = -(2**31)  # precedes each response in tokens.bin, where a token that is not trained is stored as ~id
TOO_LONG = "too long"
RECORD = np.dtype(
    [
        ("file", "i4"),
        ("number", "i8"),  # line or row in that file
        ("lengths", "i4", 3),  # as in `Rows.lengths`
        ("stored", "i4"),  # the number of its entries in tokens.bin
        ("turns", "i4"),  # the number of its entries in turns.bin
        ("longest", "i4"),  # tokens in the prompt and its longest response
        ("sequences", "i4"),  # the number of its responses, each of which has an entry in sizes.bin
        ("opening_bytes", "i4"),  # the size of its `Group.opening_hashes` in openings.bin
        ("is_document", "?"),  # whether it is plain text, which may be split into pieces
        ("top_id", "i4"),  # its highest token id
        ("images", "i4"),  # the number of its images
        ("image_tokens", "i4"),  # of the largest of them
        ("lacks_image", "?"),  # whether it has no image, but a place for one or a value in the column for them
        ("prompt_hash", "u8"),
        ("margin", "f4"),
        ("sample_score", "f8"),  # that sweeps.score gave a sample, and otherwise NaN
        ("extra_bytes", "i8"),  # the size of its pickled prompt and columns in extras.bin
        ("dropped", "i4"),  # 1 + the index of the reason in `Tokenised.labels`, or 0 for a usable row
        ("notes", "i4"),  # as for "dropped"; one label holds all of a row's notes, one a line
    ]
)
"""A row's entry in records.bin."""


class RowSpec(NamedTuple):
    """What a script needs of each row. `load_data` describes the fields."""

    responses: int
    columns: dict[str, str]
    every_turn: bool
    tools: list[Any]
    may_be_blank: bool
    most_tokens: int | None  # a row of over twice this many tokens is dropped without being tokenised whole


@dataclass
class Chunk:
    """Some consecutive rows, encoded."""

    records: np.ndarray
    labels: list[tuple[str, str]] = field(default_factory=list)  # for each row: why it was dropped, and its notes
    stored: list[int] = field(default_factory=list)  # for tokens.bin
    sizes: list[Size] = field(default_factory=list)
    openings: bytearray = field(default_factory=bytearray)
    turns: list[TurnEntry] = field(default_factory=list)
    extras: bytearray = field(default_factory=bytearray)  # each row's prompt and columns, pickled
    images: list[StoredImage] = field(default_factory=list)
    unused: Counter[str] = field(default_factory=Counter)  # the rows in which each unused column has a value
    mask_candidates: MaskDetector = field(default_factory=MaskDetector)
    meanings: Meanings = field(default_factory=Meanings)
    fingerprint_parts: tuple[bytes, ...] = ()  # the ids, `extras` if rows are only prompts, the lengths, the margins
    columns_fingerprint_part: bytes = b""  # the masks, and the columns that are not text to train on


class _FingerprintInputs:
    """Collects what a chunk adds to the fingerprints. Saved runs hold fingerprints, so never change these bytes."""

    def __init__(self, row_count: int, row_spec: RowSpec, scoring: bool) -> None:
        self._has_responses = row_spec.responses > 0
        self._scoring = scoring  # whether the rows are for a reward model
        self._ids: list[int] = []
        self._lengths = np.zeros((row_count, 3), np.int32)  # of the prompt and the first two responses
        self._masks_and_columns = bytearray()

    def add(self, index: int, example: Example, group: Group, flags: list[list[bool]]) -> None:
        """`flags` say which tokens of each response are trained."""
        self._ids += itertools.chain(group.prompt, *group.responses)
        lengths = [len(group.prompt), *map(len, group.responses[:2])]
        self._lengths[index, : len(lengths)] = lengths
        has_untrained_tokens = not all(map(all, flags))
        if has_untrained_tokens and not self._scoring:
            self._masks_and_columns += bytes(itertools.chain(*flags))
        if self._has_responses and example.unused:
            self._masks_and_columns += json.dumps(example.unused_values, sort_keys=True, default=str).encode()

    def write_to(self, chunk: Chunk) -> None:
        ids = np.array(self._ids, np.int32).tobytes()
        prompts = b"" if self._has_responses else bytes(chunk.extras)
        chunk.fingerprint_parts = ids, prompts, self._lengths.tobytes(), chunk.records["margin"].tobytes()
        chunk.columns_fingerprint_part = bytes(self._masks_and_columns)


@dataclass
class Encoder(Dataset):
    """Encodes a list of rows as a chunk. It is a `Dataset` so that a `DataLoader` can run it in worker processes."""

    chat: Chat
    row_spec: RowSpec
    file_numbers: dict[str, int]

    def __getitem__(self, rows: list[Row]) -> Chunk | Stop:
        """A `Stop` is returned and not raised, because an error raised in a worker would get a traceback."""
        chunk = Chunk(np.zeros(len(rows), RECORD))
        fingerprint_inputs = _FingerprintInputs(len(rows), self.row_spec, self.chat.scoring)
        for index, (record, row) in enumerate(zip(chunk.records, rows, strict=True)):
            record["file"] = self.file_numbers[row.file]
            record["number"] = row.number
            try:
                example = self._parse(row, index, chunk)
                prompt, responses, notes = self._encode(example)
                if self.row_spec.responses == 2 and responses[0] == responses[1]:  # by ids, because templates may trim
                    raise Unusable("identical")
                turns = self._turn_entries(example)
            except (Malformed, Stop) as error:
                return Stop(f"{row.where}: {error}")
            except Unusable as reason:
                chunk.labels.append((str(reason), ""))
                continue
            chunk.labels.append(("", "\n".join(example.notes + notes)))
            group = Group(prompt, responses)
            flags = [trained_flags(response) for response in responses]
            _store_ids(chunk, record, group, flags)
            self._store_lengths(chunk, record, group, flags)
            self._store_example(chunk, record, example, turns)
            self._store_images(chunk, record, example)
            record["sample_score"] = samples.score_of(row.values, self.row_spec.columns)
            fingerprint_inputs.add(index, example, group, flags)
        fingerprint_inputs.write_to(chunk)
        return chunk

    def _parse(self, row: Row, index_in_chunk: int, chunk: Chunk) -> Example:
        """Read a row as an example, and count in `chunk` what the row shows about the meaning of its columns."""
        spec = self.row_spec
        if spec.responses:
            chunk.meanings.note_verdict(row.values, index_in_chunk)
        example = to_example(
            row.values, spec.responses, spec.columns, spec.every_turn, spec.may_be_blank, self.chat.writes_calls
        )
        example.read_images(row.locate)
        if example.images:
            self._refuse_the_models_placeholder(example)
        chunk.meanings.note(example.meanings, index_in_chunk)
        chunk.mask_candidates.count_split(row.values, index_in_chunk)
        if spec.responses and not self.chat.scoring:
            for turns in example.conversations:
                chunk.mask_candidates.count_turns(turns[self._first_trained(example) :], index_in_chunk)
        if spec.every_turn:
            unused_values = example.unused_values
            if samples.is_sample(row.values, spec.columns):  # its scores are no mask. sweeps.select acts on them
                unused_values = {name: value for name, value in unused_values.items() if "score" not in name}
            if self._is_document(example):  # beside plain text, "label" is the text's class and not a mask
                unused_values.pop("label", None)
            chunk.mask_candidates.count_labels(unused_values, example.conversations[0], index_in_chunk)
        return example

    def _refuse_the_models_placeholder(self, example: Example) -> None:
        """Text that was written for one model marks the place of an image in a way that would go unnoticed."""
        self.chat.source.require_images()
        placeholder = self.chat.images.placeholder
        if placeholder in _text_before_answers(example):
            raise Malformed(f"the text has {placeholder} beside its images. Write {PLACEHOLDER} once for each image.")

    def _encode(self, example: Example) -> Encoded:
        if not self._is_document(example) and self._is_far_too_long(example):
            raise Unusable(TOO_LONG)
        chat = self.chat.with_arguments(example.template_args)
        for name in example.template_args.keys() - chat.arguments_in_use.keys():
            example.notes.append(f'"{name}" in {TEMPLATE_ARGS}, which the chat template never reads')
        if not self.row_spec.every_turn:
            run_tools = self.row_spec.tools
            if run_tools and example.tools not in (None, run_tools):
                example.notes.append("a row's own tool definitions, in whose place the run's are shown")
            return chat.encode(example.prompt, example.responses, run_tools or example.tools)
        if self._is_document(example):
            return self.chat.encode_text(str(example.responses[0]))
        return chat.encode_turns(example.prompt, example.responses[0], example.tools, example.prompt_is_context)

    def _is_document(self, example: Example) -> bool:
        return self.row_spec.every_turn and not example.prompt

    def _is_far_too_long(self, example: Example) -> bool:
        """Whether a conversation has over twice `most_tokens`, which is found without tokenising all of it."""
        most_tokens = self.row_spec.most_tokens
        if not most_tokens:
            return False
        drop_above = 2 * most_tokens
        for turns in example.conversations:
            characters = len(repr(turns)) + len(repr(example.tools))
            if characters <= most_tokens:  # within `drop_above` even at two tokens a character
                continue
            # Each turn is taken to add one token to those of its text.
            if self.chat.has_more_tokens(_text_surely_shown(turns, example.tools), drop_above - len(turns)):
                return True
        return False

    def _first_trained(self, example: Example) -> int:
        """The index of the first turn that may be trained."""
        if self.row_spec.every_turn and not example.prompt_is_context:
            return 0
        return len(as_messages(example.prompt or [], "user"))

    def _turn_entries(self, example: Example) -> list[TurnEntry]:
        first_trained = self._first_trained(example)
        answers = answer_entries(example, first_trained)
        return answers + question_entries(example, first_trained, self.row_spec.may_be_blank)

    def _store_lengths(self, chunk: Chunk, record: np.void, group: Group, flags: list[list[bool]]) -> None:
        """`flags` say which tokens of each response are trained."""
        response_lengths = [len(response) for response in group.responses]
        trained_counts = [sum(response_flags) for response_flags in flags]
        if self.row_spec.every_turn:  # a chat counts as one response, however many sequences it takes
            trained_counts = [sum(trained_counts)]
        untrained_count = len(group.prompt) + sum(response_lengths) - sum(trained_counts)
        record["lengths"][: 1 + self.row_spec.responses] = [untrained_count, *trained_counts]
        record["longest"] = len(group.prompt) + max(response_lengths, default=0)
        record["sequences"] = len(group.responses)
        chunk.sizes += group.sizes
        opening = group.opening_hashes
        record["opening_bytes"] = len(opening)
        chunk.openings += opening

    def _store_example(self, chunk: Chunk, record: np.void, example: Example, turns: list[TurnEntry]) -> None:
        """Store all that does not depend on the tokenizer."""
        record["margin"] = example.margin
        record["is_document"] = self._is_document(example)
        record["prompt_hash"] = prompt_hash(example, self.row_spec.may_be_blank)
        record["turns"] = len(turns)
        chunk.turns += turns
        extra = pickle.dumps({"prompt": example.prompt, "columns": example.columns}, protocol=4)
        record["extra_bytes"] = len(extra)
        chunk.extras += extra
        chunk.unused.update(example.unused)

    def _store_images(self, chunk: Chunk, record: np.void, example: Example) -> None:
        if not example.images:
            passed_over = [name for name in example.unused if column_key(name) in self._image_columns]
            has_value = any(listed_images(structure(example.columns.get(name))) for name in passed_over)
            record["lacks_image"] = has_value or PLACEHOLDER in _text_before_answers(example)
            return
        record["images"] = len(example.images)
        record["image_tokens"] = max(self.chat.images.expansion(read.image.digest).tokens for read in example.images)
        chunk.images += map(StoredImage.of, example.images)

    @cached_property
    def _image_columns(self) -> set[str]:
        return set(IMAGE_COLUMNS).difference(ignored(self.row_spec.columns))


def _text_before_answers(example: Example) -> str:
    return "".join(turn["content"] for turn in all_turns([example.prompt]) if turn["role"] != "assistant")


def _store_ids(chunk: Chunk, record: np.void, group: Group, flags: list[list[bool]]) -> None:
    """Append a row's entries for tokens.bin, which `StoredGroup` reads. `flags` say which tokens are trained."""
    start = len(chunk.stored)
    chunk.stored += group.prompt
    for response, response_flags in zip(group.responses, flags, strict=True):
        chunk.stored.append(RESPONSE_MARK)
        if all(response_flags):
            chunk.stored += response
        else:
            flagged = zip(response, response_flags, strict=True)
            chunk.stored += [token if is_trained else ~token for token, is_trained in flagged]
    record["stored"] = len(chunk.stored) - start
    top_id = max(itertools.chain(group.prompt, *group.responses))
    if top_id >= STAND_IN:
        top_id = max(token for token in itertools.chain(group.prompt, *group.responses) if token < STAND_IN)
    record["top_id"] = top_id


def _text_surely_shown(turns: list[Message], tools: list[Any] | None) -> str:
    """A conversation's text with only its longest reasoning, because templates may show that of just one turn."""
    reasonings, turns_without_reasoning = zip(*map(split_reasoning, turns), strict=True)
    contents = [turn["content"] for turn in turns_without_reasoning]
    calls = [str(call["function"]) for turn in turns for call in turn.get("tool_calls", ())]
    return MARKER.sub("", " ".join([max(reasonings, key=len), *contents, *calls])) + str(tools or "")
