"""The rows that a run trains and evaluates on, and the account of every row that it does not."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from common import distributed
from common.data.chat import Chat
from common.data.columns import parse_columns
from common.data.groups import Group, trained_flags
from common.data.sources import data_files
from common.data.tokenised import Tokenised
from common.data.turns import Malformed, as_number
from common.data.values import column_key
from common.files import digest
from common.messages import Stop, require, say, shorten, warn

REPORT_FORMAT = 1
_REMEDIES = {
    "too long": "Raise --max-length (in grpo.py it includes --max-new-tokens).",
    "identical": "Check that chosen and rejected are different columns (--columns).",
    "refused": "Change the messages, or pass another --chat-template.",
    "left out": "Pass a --chat-template that shows it, or --template-args that turn thinking on.",
}


class Rows:
    """Usable rows, numbered from 0."""

    def __init__(self, table: Tokenised, indices: np.ndarray) -> None:
        self._table, self._indices = table, indices
        self.columns_fingerprint, self.unused_columns = table.columns_fingerprint, list(table.unused)

    def __len__(self) -> int:
        return len(self._indices)

    def groups(self, rows: Iterable[int]) -> list[Group]:
        """Each row's prompt and responses. For a pair: chosen, then rejected."""
        return [self._table.group(self._indices[row]) for row in rows]

    @property
    def lengths(self) -> np.ndarray:
        """(rows, 1 + responses): the tokens that are only seen, as the prompt's are, then each response's trained."""
        return self._table.lengths[self._indices]

    def bounds(self, count: int) -> np.ndarray:
        """For `costliest_pack` with `split`: the lengths of `count` made-up rows that no real ones exceed."""
        records = self._table.records[self._indices]
        return np.array([[1] + [records["longest"].max() - 1] * records["sequences"].max()] * count)

    def prompt(self, row: int) -> Any:
        """The prompt as a string or as messages."""
        return self._table.extra(self._indices[row])["prompt"]

    def columns(self, row: int) -> dict[str, Any]:
        """All columns but the prompt's, exactly as written, and also under any name that --columns gives them."""
        return self._table.extra(self._indices[row])["columns"]

    def numbers(self, name: str, rows: Iterable[int], default: float | None = None) -> list[float]:
        """A column as numbers, in whatever way the file spells them. True is 1 and false is 0."""
        numbers = []
        for row in rows:
            value = {column_key(key): value for key, value in self.columns(row).items()}.get(column_key(name))
            value = default if value in (None, "") else {"true": 1, "false": 0}.get(str(value).strip().lower(), value)
            require(value is not None, f'{self.where(row)}: "{name}" is missing. Fill it in, or rename its column.')
            try:
                numbers.append(as_number(value, name))
            except Malformed as error:
                raise Stop(f"{self.where(row)}: {error}") from None
        return numbers

    def margins(self, rows: Sequence[int]) -> list[float]:
        """The `margin` column; 0 where a row has none."""
        return self.numbers("margin", rows, default=0.0)

    def where(self, row: int) -> str:
        """The row's file and line."""
        return self._table.where(self._indices[row])

    @property
    def fingerprint(self) -> str:
        return digest(self._table.fingerprint, self._indices.tobytes()) if len(self) else ""


@dataclass
class Data:
    train: Rows
    eval: Rows
    report: dict[str, Any]  # data_report.json
    chat: Chat


def load_data(
    chat: Chat,
    data: str,
    eval_data: str | None,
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
) -> Data:
    """Read, tokenise, filter and split the data, and print the report.

    `responses` is 2 for pairs, 1 for demonstrations and 0 for prompts alone. A row is dropped, never cut, when its
    prompt, its longest response and `reserve` come to more than `max_length`. `uses` names the columns that the script
    reads beside the text; the report lists all others. With `every_turn`, a demonstration trains all its assistant
    turns and not just the last, which under some templates takes several responses. `tools` are schemas that every
    prompt shows. A prompt `may_be_blank` where an environment or an agent writes its own.
    """
    require(not (eval_data and eval_size), "--eval-size holds rows out of --data, so it cannot go with --eval-data.")

    def read(spec: str, role: str) -> tuple[Tokenised, np.ndarray, dict[str, Any]]:
        reading = responses, parse_columns(columns), every_turn, list(tools), may_be_blank
        table = Tokenised(data_files(spec, role, responses), chat, *reading)
        kept, report = _filter(table, spec, max_length - reserve)
        _check_vocabulary(table, kept, chat)
        report["unused_columns"] = {name: n for name, n in table.unused.items() if column_key(name) not in uses}
        require(
            len(set(distributed.gather(table.fingerprint))) == 1,
            f"The ranks read different rows from {spec}. Give every node the same files, and leave them unchanged.",
        )
        return table, kept, report

    table, kept, report = read(data, "train")
    if eval_data:
        eval_table, eval_kept, eval_report = read(eval_data, "eval")
        leaked = np.isin(eval_table.records["prompt_hash"][eval_kept], table.records["prompt_hash"][kept])
        _count(eval_report, "notes", "prompt also occurs in the training data", eval_table, eval_kept[leaked])
    else:
        held = _hold_out(table.records["prompt_hash"][kept], eval_size, data)
        eval_table, eval_kept, kept = table, kept[held], kept[~held]
        eval_report = _blank_report(f"held out of {data} by prompt", len(eval_kept))
        report["rows"] -= len(eval_kept)
        report["kept"] -= len(eval_kept)

    loaded = Data(Rows(table, kept), Rows(eval_table, eval_kept), {"train": report, "eval": eval_report}, chat)
    for role, part in loaded.report.items():
        say(_describe(role, part, sampled=not responses))
    loaded.report["format"] = REPORT_FORMAT
    show_examples(chat, loaded.train, 1, limit=400)
    return loaded


def show_examples(chat: Chat, rows: Rows, count: int, limit: int = 4000) -> None:
    """Print rows as the model sees them, with the trained part marked."""
    for row, group in enumerate(rows.groups(range(min(count, len(rows))))):
        names = ["chosen", "rejected"] if rows.lengths.shape[1] == 3 else ["response"] * len(group.responses)
        lines = [f"example ({rows.where(row)}){'; the trained part is between >>> and <<<' if names else ''}"]
        lines.append(f"  {'prompt':8} {shorten(chat.decode(group.prompt, special=True), limit)!r}")
        for name, ids in zip(names, group.responses, strict=True):
            parts = []
            for trained, run in itertools.groupby(zip(ids, trained_flags(ids), strict=True), lambda pair: pair[1]):
                text = repr(shorten(chat.decode([token for token, _ in run], special=True), limit))
                parts.append(f">>>{text}<<<" if trained else text)
            lines.append(f"  {name:8} {' '.join(parts)}")
        say("\n".join(lines))


def _blank_report(source: str, rows: int) -> dict[str, Any]:
    return {"source": source, "rows": rows, "kept": rows, "dropped": {}, "notes": {}, "examples": {}}


def _count(report: dict[str, Any], kind: str, label: str, table: Tokenised, rows: np.ndarray) -> None:
    if len(rows):
        report[kind][label] = report[kind].get(label, 0) + len(rows)
        report["examples"].setdefault(label, [table.where(row) for row in rows[:3]])


def _filter(table: Tokenised, spec: str, limit: int) -> tuple[np.ndarray, dict[str, Any]]:
    records = table.records
    require(len(records), f"{spec} holds no rows. Check the file.")
    longest = records["longest"]
    too_long = (records["dropped"] == 0) & (longest > limit)
    usable = (records["dropped"] == 0) & ~too_long
    report = _blank_report(spec, len(records))
    report.update(kept=int(usable.sum()), notes=dict(table.file_notes))
    _count(report, "dropped", "too long", table, np.flatnonzero(too_long))
    for number, label in enumerate(table.labels, 1):
        _count(report, "dropped", label, table, np.flatnonzero(records["dropped"] == number))
        for note in label.split("\n"):
            _count(report, "notes", note, table, np.flatnonzero(usable & (records["notes"] == number)))
    if 2 * report["kept"] < len(records):
        reason = max(report["dropped"], key=report["dropped"].get)
        remedy = _REMEDIES.get(reason.partition(" by ")[0], "Check those lines, and the columns in use (--columns).")
        if reason == "too long":
            remedy = f"Half the rows need {int(np.median(longest[longest > 0]))} tokens or more. {remedy}"
        verdict = "Most rows are unusable" if report["kept"] else "No usable rows"
        raise Stop(f"{verdict} in {_describe('data', report).removeprefix('data: ')}\n{remedy}")
    return np.flatnonzero(usable), report


def _check_vocabulary(table: Tokenised, kept: np.ndarray, chat: Chat) -> None:
    size = chat.source.text_config.vocab_size
    for row in kept[table.records["top_id"][kept] >= size][:1]:
        token = int(table.records["top_id"][row])
        raise Stop(
            f"{table.where(row)}: the token {chat.decode([token], special=True)!r} has id {token}, but "
            f"{chat.source.name} has only {size} embeddings. Resize its embeddings, or use its own tokenizer."
        )


def _hold_out(prompt_hashes: np.ndarray, size: int | None, spec: str) -> np.ndarray:
    """Whole prompts, in the order of their hashes, up to `size` rows. The seed plays no part, so runs compare."""
    wanted = min(len(prompt_hashes) // 20, 512) if size is None else size
    require(
        wanted < len(prompt_hashes),
        f"--eval-size {wanted} leaves none of the {len(prompt_hashes)} usable rows of {spec} to train on. Lower it.",
    )
    _, prompt_of_row, counts = np.unique(prompt_hashes, return_inverse=True, return_counts=True)
    chosen, room = np.zeros(len(counts), bool), wanted
    for prompt, count in enumerate(counts):
        if not room:
            break
        if count <= room:
            chosen[prompt], room = True, room - count
    if room:
        warn(f"Holding out {wanted - room} rows, not {wanted}: rows that share a prompt stay on one side.")
    return chosen[prompt_of_row]


def _describe(role: str, report: dict[str, Any], sampled: bool = False) -> str:
    if not report["rows"]:
        return f"{role}: none"
    lines = [f"{role}: {report['source']}: {report['kept']:,} of {report['rows']:,} rows kept"]
    for kind, verb in (("dropped", "dropped"), ("notes", "noted")):
        for label, count in report[kind].items():
            places = [re.sub(f"^{re.escape(report['source'])} ", "", at) for at in report["examples"].get(label, [])]
            shown = f" ({', '.join(places)}{', ...' if count > len(places) else ''})" if places else ""
            lines.append(f"  {verb} {count:,}: {label}{shown}")
    if unused := report.get("unused_columns"):
        lines.append(f"  unused columns{', unless a reward reads them' * sampled}: {', '.join(unused)}")
    return "\n".join(lines)
