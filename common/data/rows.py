"""The rows that a run trains and evaluates on, and the account of every row that it does not."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common import distributed
from common.data.chat import Chat
from common.data.columns import parse_columns
from common.data.groups import Group, trained_flags
from common.data.mixture import Mixture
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

    def __init__(self, table: Mixture, indices: np.ndarray, specs: Sequence[str]) -> None:
        self._table, self._indices = table, indices
        stems = [re.sub(r"[^\w-]+", "_", Path(spec).name.partition(".")[0]) or "data" for spec in specs]
        self.names = [
            stem + f"_{stems[: at + 1].count(stem)}" * (stems.count(stem) > 1) for at, stem in enumerate(stems)
        ]
        self.sizes: list[int] = np.bincount(table.sources(indices), minlength=len(specs)).tolist()
        """The rows of each source. They are numbered in that order."""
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

    def together_and_apart(self, measure: Callable[[slice], dict[str, float]]) -> dict[str, float]:
        """`measure` of all rows, and with several sources, of each one's too: eval/loss is then eval/SOURCE/loss."""
        metrics, starts = measure(slice(None)), [0, *itertools.accumulate(self.sizes)]
        for name, rows in zip(self.names, itertools.starmap(slice, itertools.pairwise(starts)), strict=True):
            if self.names[1:] and rows.stop > rows.start:
                metrics |= {key.replace("/", f"/{name}/", 1): value for key, value in measure(rows).items()}
        return metrics

    @property
    def files(self) -> list[Path]:
        return [path for table in self._table.tables for path in table.files]

    def why_dropped(self) -> list[str]:
        """For every row of the files, or "" for one of these. Of rows that were loaded with none held out."""
        labels = [
            ["too long", *table.labels][number] for table in self._table.tables for number in table.records["dropped"]
        ]
        for index in self._indices:
            labels[index] = ""
        return labels

    @property
    def prompts_fingerprint(self) -> str:
        """The same under any tokenizer."""
        return digest(self._table.records["prompt_hash"][self._indices].tobytes())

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
) -> Data:
    """Read, tokenise, filter and split the data, and print the report.

    `responses` is 2 for pairs, 1 for demonstrations and 0 for prompts alone. A row is dropped, never cut, when its
    prompt, its longest response and `reserve` come to more than `max_length`. `uses` names the columns that the script
    reads beside the text; the report lists all others. With `every_turn`, a demonstration trains all its assistant
    turns and not just the last, which under some templates takes several responses. `tools` are schemas that every
    prompt shows. A prompt `may_be_blank` where an environment or an agent writes its own.
    """
    require(not (eval_data and eval_size), "--eval-size holds rows out of --data, so it cannot go with --eval-data.")

    def read(specs: list[str], role: str) -> tuple[Mixture, np.ndarray, list[dict[str, Any]]]:
        require(len(set(specs)) == len(specs), f"A source is given twice in {' '.join(specs)}. Use --data-weights.")
        tables, kept, reports = [], [], []
        for spec in specs:
            reading = responses, parse_columns(columns), every_turn, list(tools), may_be_blank
            tables.append(table := Tokenised(data_files(spec, role, responses), chat, *reading))
            own, report = _filter(table, spec, max_length - reserve)
            _check_vocabulary(table, own, chat)
            report["unused_columns"] = {name: n for name, n in table.unused.items() if column_key(name) not in uses}
            require(
                len(set(distributed.gather(table.fingerprint))) == 1,
                f"The ranks read different rows from {spec}. Give every node the same files, and leave them unchanged.",
            )
            kept.append(own + sum(len(earlier.records) for earlier in tables[:-1]))
            reports.append(report)
        return Mixture(tables), np.concatenate(kept), reports

    specs, eval_specs = ([given] if isinstance(given, str) else list(given) for given in (data, eval_data or ()))
    require(specs, "--data needs a source: a file, a folder, a Hub data set or `demo`.")
    table, kept, reports = read(specs, "train")
    if data is eval_data and isinstance(data, list):  # --eval-only, where nothing is trained on
        evaluated, eval_reports = Rows(table, kept, specs), reports
    elif eval_specs:
        eval_table, eval_kept, eval_reports = read(eval_specs, "eval")
        leaked = eval_kept[np.isin(eval_table.records["prompt_hash"][eval_kept], table.records["prompt_hash"][kept])]
        for source, report in enumerate(eval_reports):
            own = leaked[eval_table.sources(leaked) == source]
            _count(report, "notes", "prompt also occurs in the training data", eval_table, own)
        evaluated = Rows(eval_table, eval_kept, eval_specs)
    else:
        held = _hold_out(table.records["prompt_hash"][kept], eval_size, ", ".join(specs))
        evaluated, kept = Rows(table, kept[held], specs), kept[~held]
        eval_reports = [
            _blank_report(f"held out of {s} by prompt", n) for s, n in zip(specs, evaluated.sizes, strict=True)
        ]
        for report, count in zip(reports, evaluated.sizes, strict=True):
            report["rows"] -= count
            report["kept"] -= count

    for role, parts in (("train", reports), ("eval", eval_reports)):
        say("\n".join(dict.fromkeys(_describe(role, part, sampled=not responses) for part in parts)))
    loaded = Data(Rows(table, kept, specs), evaluated, {"train": _total(reports), "eval": _total(eval_reports)}, chat)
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


def _total(reports: list[dict[str, Any]]) -> dict[str, Any]:
    if not reports[1:]:
        return reports[0]
    total = _blank_report(", ".join(report["source"] for report in reports), sum(report["rows"] for report in reports))
    for kind in ("dropped", "notes"):
        total[kind] = dict(sum((Counter(report[kind]) for report in reports), Counter()))
    return total | {"kept": sum(report["kept"] for report in reports), "sources": reports}


def _blank_report(source: str, rows: int) -> dict[str, Any]:
    return {"source": source, "rows": rows, "kept": rows, "dropped": {}, "notes": {}, "examples": {}}


def _count(report: dict[str, Any], kind: str, label: str, table: Tokenised | Mixture, rows: np.ndarray) -> None:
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
