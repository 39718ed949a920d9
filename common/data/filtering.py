"""Decides which tokenised rows are trained, which are evaluated and which are dropped, and reports each decision.

A row that is dropped for its content has raised `Unusable` earlier, in formats/, chat/ or cache/encoder.py.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from common.data.cache.encoder import TOO_LONG
from common.data.cache.mixture import Mixture
from common.data.cache.tokenised import Tokenised
from common.data.formats.masks import LABELLED_BAD
from common.data.formats.verdicts import TIED
from common.data.groups import Group
from common.data.holdout import SharedTurns, hold_out, mask_shared_prefix
from common.data.readers.values import column_key
from common.data.report import Report, add_rows, describe, new_report
from common.messages import Stop, require

_TOO_LONG_WITH_IMAGES = "too long with its images, whose size --image-args sets"
# The advice for when most rows are unusable, by the main reason for dropping them.
_REMEDIES = {
    "too long": "Raise --max-length (where the model samples, it includes --max-new-tokens).",
    _TOO_LONG_WITH_IMAGES: "Raise --max-length, or give each image fewer tokens with --image-args.",
    "identical": "Check that chosen and rejected are different columns (--columns).",
    "a sample that was cut off": "Sample again with a larger --max-new-tokens.",
    "refused": "Change the messages, or pass another --chat-template.",
    "templated for another model": "Give the rows as messages, or pass --chat-template none to use their text as is.",
    "tools ignored": "Pass a --chat-template that shows tools, or --columns ignore=tools to train without them.",
    "left out": "Pass a --chat-template that shows it, or --template-args that turn thinking on.",
}
_DROPPED_ON_PURPOSE = (TIED, LABELLED_BAD)  # the data itself says to leave these rows out


@dataclass
class Split:
    """Some sources, and those of their rows that are still in use."""

    specs: list[str]
    table: Mixture
    kept: np.ndarray  # rows of `table`, in rising order
    reports: list[Report]  # one for each source

    def drop(self, reason: str, selected: np.ndarray) -> None:
        """Drop rows and report why. `selected` is a boolean mask over `kept`."""
        for report, rows in zip(self.reports, self._by_source(selected), strict=True):
            add_rows(report, "dropped", reason, self.table, rows)
            report["kept"] -= len(rows)
        self.kept = self.kept[~selected]

    def note(self, label: str, selected: np.ndarray) -> None:
        """Report something about rows that stay. `selected` is a boolean mask over `kept`."""
        for report, rows in zip(self.reports, self._by_source(selected), strict=True):
            add_rows(report, "notes", label, self.table, rows)

    def split_off(self, is_held: np.ndarray) -> "Split":
        """Move the held-out rows to a new split. They no longer count as rows of this one."""
        held_reports = []
        for spec, report, rows in zip(self.specs, self.reports, self._by_source(is_held), strict=True):
            report["rows"] -= len(rows)
            report["kept"] -= len(rows)
            held_reports.append(new_report(f"held out of {spec} by prompt", len(rows)))
        held = Split(self.specs, self.table, self.kept[is_held], held_reports)
        self.kept = self.kept[~is_held]
        return held

    def _by_source(self, selected: np.ndarray) -> list[np.ndarray]:
        """For each source, its rows of `table` among `kept[selected]`."""
        rows = self.kept[selected]
        sources = self.table.sources(rows)
        return [rows[sources == source] for source in range(len(self.specs))]


def usable_split(
    specs: list[str], mixture: Mixture, needed: np.ndarray, max_length: int, used_columns: Collection[str]
) -> Split:
    """The rows that could be tokenised and that fit. `needed` has the least --max-length that keeps each row."""
    kept = []
    reports = []
    for spec, table, start in zip(specs, mixture.tables, mixture.starts, strict=False):
        rows, report = _usable_rows(table, spec, needed[start : start + len(table.records)], max_length)
        _check_vocabulary(table, rows)
        report["unused_columns"] = {
            name: count for name, count in table.unused.items() if column_key(name) not in used_columns
        }
        kept.append(start + rows)
        reports.append(report)
    return Split(specs, mixture, np.concatenate(kept), reports)


def _usable_rows(table: Tokenised, spec: str, needed: np.ndarray, max_length: int) -> tuple[np.ndarray, Report]:
    """One source's usable rows, and its report. The run stops if most rows are unusable."""
    is_encoded = table.records["dropped"] == 0  # not dropped while it was tokenised
    is_too_long = is_encoded & (needed > max_length)
    is_usable = is_encoded & ~is_too_long
    report = _source_report(table, spec, is_usable, is_too_long)

    dropped_on_purpose = sum(report["dropped"].get(reason, 0) for reason in _DROPPED_ON_PURPOSE)
    rows_meant_for_use = len(table.records) - dropped_on_purpose
    if report["kept"] and 2 * report["kept"] >= rows_meant_for_use:  # at least half are usable
        return np.flatnonzero(is_usable), report

    # The most frequent reason is the main one, but a drop on purpose is blamed only if there is no other kind.
    main_reason = max(
        report["dropped"], key=lambda reason: (reason not in _DROPPED_ON_PURPOSE, report["dropped"][reason])
    )
    reason_without_cause = main_reason.partition(" by ")[0]  # "refused by ..." is listed as "refused"
    remedy = _REMEDIES.get(reason_without_cause, "Check those lines, and the columns in use (--columns).")
    if main_reason in (TOO_LONG, _TOO_LONG_WITH_IMAGES) and is_too_long.any():
        remedy = f"Half the rows need {int(np.median(needed[is_encoded]))} tokens or more. {remedy}"
    verdict = "Most rows are unusable" if report["kept"] else "No usable rows"
    raise Stop(f"{verdict} in {describe('data', report).removeprefix('data: ')}\n{remedy}")


def _source_report(table: Tokenised, spec: str, is_usable: np.ndarray, is_too_long: np.ndarray) -> Report:
    report = new_report(spec, len(table.records))
    report["kept"] = int(is_usable.sum())
    report["notes"] = dict(table.file_notes)
    has_images = table.records["images"] > 0
    add_rows(report, "dropped", TOO_LONG, table, np.flatnonzero(is_too_long & ~has_images))
    add_rows(report, "dropped", _TOO_LONG_WITH_IMAGES, table, np.flatnonzero(is_too_long & has_images))
    if (is_usable & has_images).any():
        with_images = table.records[is_usable & has_images]
        report["images"] = {
            "rows": len(with_images),
            "count": int(with_images["images"].sum()),
            "median_tokens": int(np.median(with_images["image_tokens"])),
            "most_tokens": int(with_images["image_tokens"].max()),
        }
    for number, label in enumerate(table.labels, 1):  # in a record, 0 stands for no label
        add_rows(report, "dropped", label, table, np.flatnonzero(table.records["dropped"] == number))
        noted_rows = np.flatnonzero(is_usable & (table.records["notes"] == number))
        for note in label.split("\n"):
            add_rows(report, "notes", note, table, noted_rows)
    return report


def _check_vocabulary(table: Tokenised, rows: np.ndarray) -> None:
    """Stop if a row has a token for which the model has no embedding."""
    chat = table.chat
    vocab_size = chat.source.text_config.vocab_size
    bad_rows = rows[table.records["top_id"][rows] >= vocab_size]
    if len(bad_rows):
        token = int(table.records["top_id"][bad_rows[0]])
        raise Stop(
            f"{table.where(bad_rows[0])}: the token {chat.decode([token], special=True)!r} has id {token}, but "
            f"{chat.source.name} has only {vocab_size} embeddings. Resize its embeddings, or use its own tokenizer."
        )


def separate(train: Split, given: Split | None, eval_size: int | None) -> Split:
    """Return the rows to evaluate on, and take their chats and any test files out of `train`.

    `given` has the rows of --eval-data. Without it, the rows are held out of `train`.
    """
    if given is not None:
        _drop_evaluated_rows(train, given)
    in_test_files = [np.isin(table.records["file"], table.source.test_files) for table in train.table.tables]
    train.drop("in a file of the test split", np.concatenate(in_test_files)[train.kept])
    if given is not None:
        return given

    # Rows with the same key stay on one side of the split.
    chat_keys = train.table.records["prompt_hash"][train.kept]
    if eval_size != 0:  # some rows will be held out, so tied rows (see holdout.py) get one key
        chat_keys = SharedTurns((train.table, train.kept)).chats(chat_keys)
    return train.split_off(hold_out(chat_keys, eval_size, ", ".join(train.specs)))


def _drop_evaluated_rows(train: Split, held: Split) -> None:
    """Drop the training rows that share a question or a chat with --eval-data, or stop if those are too many."""
    shared_turns, is_held = _shared_turns(train, held)
    is_tied = shared_turns.tied_to(is_held)[~is_held]  # for each training row
    tied_count = is_tied.sum()
    keeps_half = 2 * tied_count <= len(train.kept)
    eval_may_be_a_subset = tied_count <= len(held.kept) < len(train.kept)
    require(
        keeps_half or eval_may_be_a_subset,
        f"{tied_count:,} of the {len(train.kept):,} rows of --data ask a question that --eval-data asks too, and what "
        "is evaluated is never trained. Pass other rows, or --eval-size in place of --eval-data.",
    )
    train.drop("also in the evaluation data", is_tied)


def mask_trained_turns(train: Split, held: Split) -> dict[int, Group]:
    """Keep opening turns that many chats share, and that are therefore trained, from being scored in `held`.

    Returns the held-out groups that had those turns masked, by their row in the table. A row that has no turn left to
    score is dropped.
    """
    if not len(held.kept):
        return {}
    shared_turns, is_held = _shared_turns(train, held)
    table_rows = np.concatenate([train.kept, held.kept])  # maps a row of `shared_turns` to its row in the table
    changed = {}
    for held_index, train_index in shared_turns.trained_elsewhere(is_held).items():
        held_row = int(table_rows[held_index])
        changed[held_row] = mask_shared_prefix(train.table.group(table_rows[train_index]), held.table.group(held_row))

    emptied = [row for row, group in changed.items() if not group.responses]
    held.drop("every turn is also in the training data", np.isin(held.kept, emptied))
    held.note("opening turns that are trained too, and so are not scored", np.isin(held.kept, list(changed)))
    return {row: group for row, group in changed.items() if group.responses}


def _shared_turns(train: Split, held: Split) -> tuple[SharedTurns, np.ndarray]:
    """The turns of the training rows followed by the held-out rows, and for each of those rows whether it is held."""
    is_held = np.arange(len(train.kept) + len(held.kept)) >= len(train.kept)
    return SharedTurns((train.table, train.kept), (held.table, held.kept)), is_held
