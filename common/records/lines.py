"""Reads a run's logs, which hold one JSON record a line."""

import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.messages import require

Record = dict[str, Any]

METRICS_FILE = "metrics.jsonl"
ROLLOUTS_FILE = "rollouts.jsonl"
_BLANK = b"\xef\xbb\xbf \t"  # white space, and the byte-order mark of UTF-8


def read_lines(path: Path) -> list[Record]:
    """All records of a log. A last line that a kill cut short is left out, and any other broken line is an error."""
    lines = path.read_bytes().splitlines() if path.is_file() else []
    records = []
    for number, line in enumerate(lines, 1):
        if record := _parse(line):
            records.append(record)
        elif line.strip(_BLANK):
            require(number == len(lines), f"{path} line {number}: not a JSON object with a step. Remove the line.")
    return records


def read_forwards(path: Path) -> Iterator[Record]:
    """Stream a log's records from the first, skipping broken lines."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            if record := _parse(line):
                yield record


def read_backwards(path: Path) -> Iterator[tuple[Record, int, int]]:
    """Stream a log's records from the last, each with the byte offsets at which its line starts and ends."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = len(content)
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1  # after the previous line's newline, or 0 if there is none
            if record := _parse(content[start:end]):
                yield record, start, end
            end = start


def _parse(line: bytes) -> Record | None:
    """The line's record, or None unless the line is a JSON object with a step."""
    try:
        record = json.loads(line)
        return {**record, "step": int(record["step"])}
    except (ValueError, KeyError, TypeError):
        return None
