"""The account of a source's rows, for the terminal and data_report.json: how many are kept, and why others are not."""

from collections import Counter
from typing import Any

import numpy as np

from common.data.cache.mixture import Mixture
from common.data.cache.tokenised import Tokenised

FORMAT = 1  # written to data_report.json as "format"

Report = dict[str, Any]


def new_report(source: str, rows: int) -> Report:
    """A report in which all rows are kept so far."""
    return {"source": source, "rows": rows, "kept": rows, "dropped": {}, "notes": {}, "examples": {}}


def add_rows(report: Report, kind: str, label: str, table: Tokenised | Mixture, rows: np.ndarray) -> None:
    """Count `rows` under a label, with the first few as examples. `kind` is "dropped" or "notes"."""
    if len(rows):
        report[kind][label] = report[kind].get(label, 0) + len(rows)
        report["examples"].setdefault(label, [table.where(row) for row in rows[:3]])


def combine(reports: list[Report]) -> Report:
    """The totals of several sources, with their reports under "sources". A single report is its own total."""
    if len(reports) == 1:
        return reports[0]
    total = new_report(", ".join(report["source"] for report in reports), sum(report["rows"] for report in reports))
    total["kept"] = sum(report["kept"] for report in reports)
    for kind in ("dropped", "notes"):
        total[kind] = dict(sum((Counter(report[kind]) for report in reports), Counter()))
    total["sources"] = reports
    return total


def describe(role: str, report: Report, sampled: bool = False) -> str:
    """A report as text for the terminal. Where responses are `sampled`, a reward may read the unused columns."""
    if not report["rows"]:
        return f"{role}: none"
    lines = [f"{role}: {report['source']}: {report['kept']:,} of {report['rows']:,} rows kept"]
    for kind, verb in (("dropped", "dropped"), ("notes", "noted")):
        for label, count in report[kind].items():
            lines.append(f"  {verb} {count:,}: {label}{_examples(report, label, count)}")
    if images := report.get("images"):
        lines.append(
            f"  {images['count']:,} images in {images['rows']:,} rows. A row's largest has {images['median_tokens']:,} "
            f"tokens as a rule, and {images['most_tokens']:,} at most"
        )
    if unused := report.get("unused_columns"):
        caveat = ", unless a reward reads them" if sampled else ""
        lines.append(f"  unused columns{caveat}: {', '.join(unused)}")
    return "\n".join(lines)


def _examples(report: Report, label: str, count: int) -> str:
    """Where the first of a label's `count` rows are, as in " (line 3, line 8, ...)"."""
    places = [place.removeprefix(f"{report['source']} ") for place in report["examples"].get(label, [])]
    if not places:
        return ""
    if count > len(places):
        places.append("...")
    return f" ({', '.join(places)})"
