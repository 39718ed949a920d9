"""The account of a source's rows, for the terminal and data_report.json: how many are kept, and why others are not."""

import re
from collections import Counter
from typing import Any

import numpy as np

from common.data.mixture import Mixture
from common.data.tokenised import Tokenised

FORMAT = 1


def total(reports: list[dict[str, Any]]) -> dict[str, Any]:
    if not reports[1:]:
        return reports[0]
    summed = blank(", ".join(report["source"] for report in reports), sum(report["rows"] for report in reports))
    for kind in ("dropped", "notes"):
        summed[kind] = dict(sum((Counter(report[kind]) for report in reports), Counter()))
    return summed | {"kept": sum(report["kept"] for report in reports), "sources": reports}


def blank(source: str, rows: int) -> dict[str, Any]:
    return {"source": source, "rows": rows, "kept": rows, "dropped": {}, "notes": {}, "examples": {}}


def count(report: dict[str, Any], kind: str, label: str, table: Tokenised | Mixture, rows: np.ndarray) -> None:
    if len(rows):
        report[kind][label] = report[kind].get(label, 0) + len(rows)
        report["examples"].setdefault(label, [table.where(row) for row in rows[:3]])


def describe(role: str, report: dict[str, Any], sampled: bool = False) -> str:
    if not report["rows"]:
        return f"{role}: none"
    lines = [f"{role}: {report['source']}: {report['kept']:,} of {report['rows']:,} rows kept"]
    for kind, verb in (("dropped", "dropped"), ("notes", "noted")):
        for label, number in report[kind].items():
            places = [re.sub(f"^{re.escape(report['source'])} ", "", at) for at in report["examples"].get(label, [])]
            shown = f" ({', '.join(places)}{', ...' if number > len(places) else ''})" if places else ""
            lines.append(f"  {verb} {number:,}: {label}{shown}")
    if unused := report.get("unused_columns"):
        lines.append(f"  unused columns{', unless a reward reads them' * sampled}: {', '.join(unused)}")
    return "\n".join(lines)
