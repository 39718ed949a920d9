"""From --data and --eval-data to the rows of a run. Every row that is not used is accounted for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from common import distributed
from common.data import report as reporting
from common.data.chat import Chat
from common.data.columns import parse_columns
from common.data.encoder import TOO_LONG, Reading
from common.data.groups import Group
from common.data.holdout import SharedTurns, hold_out, only_seeing
from common.data.masks import ignored
from common.data.mixture import Mixture
from common.data.rows import Data, Rows, show_examples
from common.data.sources import find_source, refuse_test_files
from common.data.tokenised import Tokenised
from common.data.values import column_key
from common.data.verdicts import TIED
from common.messages import BadRows, Stop, require, say

_REMEDIES = {
    "too long": "Raise --max-length (where the model samples, it includes --max-new-tokens).",
    "identical": "Check that chosen and rejected are different columns (--columns).",
    "refused": "Change the messages, or pass another --chat-template.",
    "left out": "Pass a --chat-template that shows it, or --template-args that turn thinking on.",
}
_ALWAYS_TOKENISED = 1 << 16  # tokens. Runs with any --max-length up to this share one cache


@dataclass
class _Split:
    """Some sources, and the rows of theirs that are still in."""

    specs: list[str]
    table: Mixture
    kept: np.ndarray
    reports: list[dict[str, Any]]

    def count(self, kind: str, label: str, which: np.ndarray) -> None:
        """Under "dropped", these of the kept rows go too."""
        rows = self.kept[which]
        for source, report in enumerate(self.reports):
            reporting.count(report, kind, label, self.table, own := rows[self.table.sources(rows) == source])
            report["kept"] -= len(own) if kind == "dropped" else 0
        if kind == "dropped":
            self.kept = self.kept[~which]

    @property
    def prompt_hashes(self) -> np.ndarray:
        return self.table.records["prompt_hash"][self.kept]


def load_data(
    chat: Chat,
    data: str | Sequence[str],
    eval_data: str | Sequence[str] | None,
    eval_size: int | None,
    max_length: int,
    columns: list[str],
    *,
    responses: int,
    reserve: int = 0,
    uses: Collection[str] = ("margin",),
    every_turn: bool = False,
    tools: Sequence[Any] = (),
    may_be_blank: bool = False,
    trains: bool = True,
) -> Data:
    """Read, tokenise, filter and split the data, and print the report.

    `responses` is 2 for pairs, 1 for demonstrations and 0 for prompts alone. A row is dropped, never cut, when its
    prompt, its longest response and `reserve` come to more than `max_length`. `uses` names the columns that the script
    reads beside the text; the report lists all others. With `every_turn`, a demonstration trains all its assistant
    turns and not just the last, which under some templates takes several responses. `tools` are schemas that every
    prompt shows. A prompt `may_be_blank` where an environment or an agent writes its own. Where nothing `trains`,
    `data` may be a test split.
    """
    require(not (eval_data and eval_size), "--eval-size holds rows out of --data, so it cannot go with --eval-data.")
    specs, eval_specs = ([given] if isinstance(given, str) else list(given) for given in (data, eval_data or ()))
    require(specs, "--data needs a source: a file, a folder, a Hub data set or `demo`.")
    uses = set(map(column_key, uses))
    most_tokens = max(_ALWAYS_TOKENISED, max_length)
    reading = Reading(responses, parse_columns(columns), every_turn, list(tools), may_be_blank, most_tokens)
    only_evaluates = data is eval_data and isinstance(data, list)  # --eval-only
    changed: dict[int, Group] = {}
    try:
        role = "eval" if only_evaluates else "train" if trains else "any"
        train = held = _read(specs, role, chat, reading, max_length - reserve, uses)
        if not only_evaluates:
            given = _read(eval_specs, "eval", chat, reading, max_length - reserve, uses) if eval_specs else None
            held = _separate(train, given, eval_size)
            changed = _without_trained_turns(train, held) if every_turn else {}
    except Stop as error:
        raise BadRows(str(error)) from None

    for name, split in (("train", train), ("eval", held)):
        say("\n".join(dict.fromkeys(reporting.describe(name, part, sampled=not responses) for part in split.reports)))
    report = {
        "train": reporting.total(train.reports),
        "eval": reporting.total(held.reports),
        "format": reporting.FORMAT,
    }
    loaded = Data(Rows(train.table, train.kept, specs), Rows(held.table, held.kept, held.specs, changed), report, chat)
    show_examples(chat, loaded.train, 1, limit=400)
    return loaded


def _read(specs: list[str], role: str, chat: Chat, reading: Reading, limit: int, uses: Collection[str]) -> _Split:
    require(len(set(specs)) == len(specs), f"A source is given twice in {' '.join(specs)}. Use --data-weights.")
    if role == "train":
        refuse_test_files(specs)
    tables, kept, reports, start = [], [], [], 0
    for spec in specs:
        tables.append(table := Tokenised(find_source(spec, role, reading.responses), chat, reading))
        if role != "any":
            _refuse_doubts(table, chat, reading, uses)
        own, report = _filter(table, spec, limit)
        _check_vocabulary(table, own, chat)
        report["unused_columns"] = {name: n for name, n in table.unused.items() if column_key(name) not in uses}
        require(
            len(set(distributed.gather(table.fingerprint))) == 1,
            f"The ranks read different rows from {spec}. Give every node the same files, and leave them unchanged.",
        )
        kept.append(start + own)
        reports.append(report)
        start += len(table.records)
    return _Split(specs, Mixture(tables), np.concatenate(kept), reports)


def _separate(train: _Split, given: _Split | None, eval_size: int | None) -> _Split:
    """The rows to evaluate on, which are `given` or else held out. They leave `train`, with the rest of their chats."""
    if given:
        is_held = np.arange(len(train.kept) + len(given.kept)) >= len(train.kept)
        tied = SharedTurns((train.table, train.kept), (given.table, given.kept)).tied_to(is_held)
        train.count("dropped", "also in the evaluation data", tied[~is_held])
        require(
            len(train.kept),
            "Every row of --data is in --eval-data too, and what is evaluated is never trained. Pass other rows, or "
            "--eval-size in place of --eval-data.",
        )
    in_test_files = [np.isin(table.records["file"], table.source.test_files) for table in train.table.tables]
    train.count("dropped", "in a file of the test split", np.concatenate(in_test_files)[train.kept])
    if given:
        is_known = np.isin(given.prompt_hashes, train.prompt_hashes)
        given.count("notes", "prompt also occurs in the training data", is_known)
        return given

    chats = train.prompt_hashes
    chats = chats if eval_size == 0 else SharedTurns((train.table, train.kept)).chats(chats)
    is_held = hold_out(chats, eval_size, ", ".join(train.specs))
    held, train.kept = train.kept[is_held], train.kept[~is_held]
    sizes = np.bincount(train.table.sources(held), minlength=len(train.specs)).tolist()
    for report, size in zip(train.reports, sizes, strict=True):
        report["rows"] -= size
        report["kept"] -= size
    reports = [reporting.blank(f"held out of {spec} by prompt", n) for spec, n in zip(train.specs, sizes, strict=True)]
    return _Split(train.specs, train.table, held, reports)


def _without_trained_turns(train: _Split, held: _Split) -> dict[int, Group]:
    """The held-out chats that open with turns which many chats share, changed so that those are only seen."""
    if not len(held.kept):
        return {}
    rows = np.concatenate([train.kept, held.kept])
    is_held = np.arange(len(rows)) >= len(train.kept)
    shared = SharedTurns((train.table, train.kept), (held.table, held.kept)).trained_elsewhere(is_held, ~is_held)
    changed = {
        int(rows[ours]): only_seeing(train.table.group(rows[theirs]), held.table.group(rows[ours]))
        for ours, theirs in shared.items()
    }
    emptied = [row for row, group in changed.items() if not group.responses]
    held.count("dropped", "every turn is also in the training data", np.isin(held.kept, emptied))
    held.count("notes", "opening turns that are trained too, and so are not scored", np.isin(held.kept, list(changed)))
    return {row: group for row, group in changed.items() if group.responses}


def _refuse_doubts(table: Tokenised, chat: Chat, reading: Reading, uses: Collection[str]) -> None:
    """A name is settled if --columns says what it means, or if the script or the chat template reads it."""
    settled = {*uses, *reading.columns.values(), *ignored(reading.columns)}
    for name, (row, message) in table.doubts.items():
        is_read = message.startswith("the field") and chat.reads_field(name)
        require(is_read or column_key(name) in settled, f"{table.where(row)}: {message}")


def _filter(table: Tokenised, spec: str, limit: int) -> tuple[np.ndarray, dict[str, Any]]:
    records = table.records
    require(len(records), f"{spec} holds no rows. Check the file.")
    longest = records["longest"]
    too_long = (records["dropped"] == 0) & (longest > limit)
    usable = (records["dropped"] == 0) & ~too_long
    report = reporting.blank(spec, len(records))
    report.update(kept=int(usable.sum()), notes=dict(table.file_notes))
    reporting.count(report, "dropped", TOO_LONG, table, np.flatnonzero(too_long))
    for number, label in enumerate(table.labels, 1):
        reporting.count(report, "dropped", label, table, np.flatnonzero(records["dropped"] == number))
        for note in label.split("\n"):
            reporting.count(report, "notes", note, table, np.flatnonzero(usable & (records["notes"] == number)))
    if not report["kept"] or 2 * report["kept"] < len(records) - report["dropped"].get(TIED, 0):
        reason = max(report["dropped"], key=report["dropped"].get)
        remedy = _REMEDIES.get(reason.partition(" by ")[0], "Check those lines, and the columns in use (--columns).")
        if reason == TOO_LONG and longest.any():
            remedy = f"Half the rows need {int(np.median(longest[longest > 0]))} tokens or more. {remedy}"
        verdict = "Most rows are unusable" if report["kept"] else "No usable rows"
        raise Stop(f"{verdict} in {reporting.describe('data', report).removeprefix('data: ')}\n{remedy}")
    return np.flatnonzero(usable), report


def _check_vocabulary(table: Tokenised, kept: np.ndarray, chat: Chat) -> None:
    size = chat.source.text_config.vocab_size
    for row in kept[table.records["top_id"][kept] >= size][:1]:
        token = int(table.records["top_id"][row])
        raise Stop(
            f"{table.where(row)}: the token {chat.decode([token], special=True)!r} has id {token}, but "
            f"{chat.source.name} has only {size} embeddings. Resize its embeddings, or use its own tokenizer."
        )
