"""What a run reports: metrics.jsonl, rollouts.jsonl, the trackers and the progress bar."""

import json
import os
from pathlib import Path

from tqdm import tqdm

from common import distributed, records
from common.data.images import store
from common.files import images, sync, writing
from common.messages import progress_bar, say
from common.messages.credentials import hide_known
from common.records import METRICS_FILE, ROLLOUTS_FILE, Config, Record
from common.run import console
from common.run.tracker import Tracker

LOG_FILES = (METRICS_FILE, ROLLOUTS_FILE)


class Logs:
    """A run's logs. Making one cuts the files back to `start_step`. Every rank makes one, and rank 0 writes."""

    def __init__(self, folder: Path, config: Config, start_step: int) -> None:
        self._folder = folder
        self._config = config
        self._start_step = start_step
        self._writes = distributed.rank() == 0

        last, last_offset = distributed.from_rank_0(lambda: rewind(folder, start_step))
        self.last: Record = last
        """The metrics of the latest step, on every rank."""
        self._last_offset = last_offset  # where its line starts in metrics.jsonl
        self._last_has_a_line = True  # in metrics.jsonl
        self._last_is_sent = True  # to the trackers

        self._history: list[Record] | None = None
        self._trackers: list[Tracker] = []
        self._unsent_episodes: list[Record] = []
        self._bar: tqdm | None = None

    def start_trackers(self) -> None:
        if not self._writes:
            return
        names = list(self._config["log_to"])
        if self._config["wandb_project"]:
            names.insert(0, "wandb")
        self._trackers = [Tracker(name, self._config, self._folder, self._start_step) for name in names]

    def progress_bar(self) -> tqdm:
        self._bar = progress_bar(initial=self._start_step, total=self._config["steps"], unit="step", dynamic_ncols=True)
        return self._bar

    @property
    def history(self) -> list[Record]:
        """The metrics of every step so far. The file is read on first use, and `add` then keeps the list current."""
        if self._history is None:
            logged = records.read_lines(self._folder / METRICS_FILE)
            self._history = []
            if self.last:
                # The latest step comes from memory: its line may be unwritten, and `add` updates it in place.
                self._history += [record for record in logged if record["step"] < self.last["step"]]
                self._history.append(self.last)
        return self._history

    def add(self, record: Record) -> bool:
        """Add metrics to the record of their step, in memory. Returns whether they are that step's first."""
        is_new_step = self.last.get("step") != record["step"]
        if is_new_step:
            self.send_to_trackers()
            self.last = dict(record)
            self._last_has_a_line = False
            if self._history is not None:
                self._history.append(self.last)
        else:
            self.last.update(record)
        self._last_is_sent = False
        return is_new_step

    def write(self, added: Record) -> None:
        """Write the latest step's line. Print the step, and any evaluation among the metrics that were just `added`."""
        if not self._writes:
            return
        is_first_line = not self._last_has_a_line
        self._write_last_line()
        if self._bar is not None and not self._bar.disable:
            self._bar.set_postfix_str(console.describe_step(self.last), refresh=False)
        elif self._bar is not None and is_first_line:  # the steps have begun, and there is no terminal
            say(f"step {added['step']} of {self._config['steps']}: {console.describe_step(self.last)}")
        if "eval/count" in added:
            say(f"step {added['step']}: {console.describe_evaluation(added)}")

    def _write_last_line(self) -> None:
        """Append the latest step's line to metrics.jsonl, or replace the line that the step already has."""
        path = self._folder / METRICS_FILE
        path.touch()
        with path.open("r+b") as file:
            if self._last_has_a_line:
                file.seek(self._last_offset)
            else:
                self._last_offset = file.seek(0, os.SEEK_END)
            file.write(_as_line(self.last))
            file.truncate()
        self._last_has_a_line = True

    def write_episodes(self, episodes: list[Record]) -> None:
        if not self._writes or not episodes:
            return
        lines = [_as_line(episode) for episode in episodes]
        if self._trackers:  # parsed back from the lines, in which credentials are hidden
            self._unsent_episodes += [json.loads(line) for line in lines]
        with (self._folder / ROLLOUTS_FILE).open("ab") as file:
            file.write(b"".join(lines))
        self.keep_thumbnails(b"".join(lines).decode())

    def keep_thumbnails(self, text: str) -> None:
        """Keep a small copy of each image that a logged text mentions, for the report."""
        for digest in set(images.MENTION.findall(text)):
            path = self._folder / images.THUMBNAILS / f"{digest}.jpg"
            if not path.exists() and (image := store.find_if_known(digest)):
                path.parent.mkdir(exist_ok=True)
                with writing(path) as partial:
                    partial.write_bytes(images.thumbnail(image.content))

    def flush(self) -> None:
        """Flush the logs to the disk, before a checkpoint that counts on them."""
        if not self._writes:
            return
        for name in LOG_FILES:
            if (self._folder / name).is_file():
                sync(self._folder / name)

    def send_to_trackers(self) -> None:
        """Send the latest step's metrics and episodes. Call this once nothing more will be added to that step."""
        if self._last_is_sent:
            return
        episodes = [episode for episode in self._unsent_episodes if episode["step"] <= self.last["step"]]
        del self._unsent_episodes[: len(episodes)]  # the list is in the order of the steps
        for tracker in self._trackers:
            tracker.log(self.last, episodes)
        self._last_is_sent = True

    def close(self, failed: bool = False) -> None:
        self.send_to_trackers()
        for tracker in self._trackers:
            tracker.finish(failed)
        self._trackers = []


def rewind(folder: Path, step: int) -> tuple[Record, int]:
    """Cut the logs back to the checkpoint of `step`. Returns the last metrics that remain, and their line's offset.

    The lines that are cut are appended to the files in replaced/.
    """
    _rewind_file(folder / ROLLOUTS_FILE, step)
    return _rewind_file(folder / METRICS_FILE, step)


def _rewind_file(path: Path, step: int) -> tuple[Record, int]:
    if not path.is_file():
        return {}, 0
    record, line_start, line_end = _last_line_up_to(path, step)
    if line_end < path.stat().st_size:
        _copy_to_replaced(path, line_end)
    os.truncate(path, line_end)
    # A kill may have left the last line without its newline.
    with path.open("r+b") as file:
        file.seek(max(0, line_end - 1))
        last_byte = file.read()
        if last_byte not in (b"", b"\n"):
            file.write(b"\n")
    return record, line_start


def _last_line_up_to(path: Path, step: int) -> tuple[Record, int, int]:
    """The last record to keep, with the byte offsets of its line. A run that starts at step 0 keeps none."""
    if step:
        for record, start, end in records.read_backwards(path):
            if record["step"] <= step:
                return record, start, end
    return {}, 0, 0


def _copy_to_replaced(path: Path, offset: int) -> None:
    """Append a log's lines from `offset` on to the file of the same name in replaced/."""
    replaced = path.parent / "replaced" / path.name
    replaced.parent.mkdir(exist_ok=True)
    with path.open("rb") as source, replaced.open("ab") as target:
        source.seek(offset)
        target.writelines(line.rstrip(b"\n") + b"\n" for line in source)
    sync(replaced)


def _as_line(record: Record) -> bytes:
    return hide_known(json.dumps(record, default=str)).encode() + b"\n"
