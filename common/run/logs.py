"""What a run reports: metrics.jsonl, rollouts.jsonl, the trackers and the progress bar."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common import distributed, records
from common.files import sync
from common.messages import say
from common.messages.credentials import hide_known
from common.run import directory
from common.run.tracker import Tracker

Record = dict[str, Any]


class Logs:
    """Making one cuts the logs back to `start_step`. Every rank has the `last` record, and rank 0 writes."""

    def __init__(self, folder: Path, config: Record, start_step: int) -> None:
        self._folder, self._writes = folder, distributed.rank() == 0
        last, self._last_offset = distributed.from_rank_0(lambda: directory.rewind(folder, start_step))
        self.last: Record = last
        self._config, self._start_step = config, start_step
        self._trackers: list[Tracker] = []
        self._episodes: list[Record] = []  # for the trackers
        self._is_tracked, self._is_written = True, True
        self._bar: tqdm | None = None

    def start_trackers(self) -> None:
        names = [*(["wandb"] if self._config.get("wandb_project") else []), *self._config.get("log_to", ())]
        self._trackers = [Tracker(name, self._config, self._folder, self._start_step) for name in names if self._writes]

    def progress_bar(self) -> tqdm:
        total = self._config["steps"]
        self._bar = tqdm(
            initial=self._start_step, total=total, unit="step", dynamic_ncols=True, disable=not self._writes
        )
        return self._bar

    @cached_property
    def history(self) -> list[Record]:
        logged = records.read_lines(self._folder / "metrics.jsonl")
        return [record for record in logged if record["step"] < self.last["step"]] + [self.last] if self.last else []

    def add(self, record: Record) -> bool:
        """To the line of its step, in memory. Returns whether that line is new."""
        if is_new := self.last.get("step") != record["step"]:
            self.track()
            self.last, self._is_written = dict(record), False
            vars(self).get("history", []).append(self.last)
        self.last |= record
        self._is_tracked = False
        return is_new

    def write(self, record: Record) -> None:
        """The last line, and on the screen any evaluation that `record` added to it."""
        if not self._writes:
            return
        (self._folder / "metrics.jsonl").touch()
        with (self._folder / "metrics.jsonl").open("r+b") as file:
            self._last_offset = file.seek(self._last_offset) if self._is_written else file.seek(0, os.SEEK_END)
            file.write(_as_line(self.last))
            file.truncate()
        self._is_written = True
        if self._bar is not None:
            shown = [
                f"{name} {self.last[f'train/{name}']:.4f}"
                for name in ("loss", "reward")
                if f"train/{name}" in self.last
            ]
            speed = f"{self.last.get('perf/tokens_per_second', 0):,.0f} tokens/s"
            self._bar.set_postfix_str(", ".join([*shown, speed]), False)
        if "eval/count" in record:
            say(f"step {record['step']}: {_describe_evaluation(record)}")

    def write_episodes(self, lines: list[Record]) -> None:
        if self._writes and lines:
            encoded = list(map(_as_line, lines))
            self._episodes += map(json.loads, encoded if self._trackers else ())
            with (self._folder / "rollouts.jsonl").open("ab") as file:
                file.write(b"".join(encoded))

    def flush(self) -> None:
        """To the disk, before a checkpoint that counts on them."""
        for name in directory.LOGS if self._writes else ():
            if (self._folder / name).is_file():
                sync(self._folder / name)

    def track(self) -> None:
        """Send the last line to the trackers, once nothing more will be added to it."""
        if not self._is_tracked:
            episodes = [line for line in self._episodes if line["step"] <= self.last["step"]]
            del self._episodes[: len(episodes)]
            for tracker in self._trackers:
                tracker.log(self.last, episodes)
        self._is_tracked = True

    def close(self, failed: bool = False) -> None:
        self.track()
        for tracker in self._trackers:
            tracker.finish(failed)


def _as_line(record: Record) -> bytes:
    return hide_known(json.dumps(record, default=str)).encode() + b"\n"


def _describe_evaluation(record: Record) -> str:
    parts = []
    for name, value in record.items():
        if name.startswith("eval/") and not name.endswith(("_low", "_high", "/count")):
            low, high = record.get(f"{name}_low"), record.get(f"{name}_high")
            interval = "" if low is None else f" (95%: {low:.3f} to {high:.3f})"
            parts.append(f"{name.removeprefix('eval/')} {value:.4f}{interval}")
    return f"eval on {record['eval/count']} rows: {', '.join(parts)}"
