"""Reads what a run directory holds. Nothing here needs torch, so the tools that compare runs start quickly."""

import json
import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from common.files import read_json
from common.messages import Stop, require
from common.messages.credentials import without_credentials

FORMAT = 1
NOT_FLAGS = (
    *("format", "script", "steps", "versions", "kernels", "world_size", "inputs", "code", "wandb_id"),
    # With a dash, so that no fork can have a flag of that name:
    *("free-flags", "flag-defaults", "step-samples", "common-code", "earlier-code", "chat-scoring"),
    *("choice-flags", "code-logic", "stock-script", "chat-arguments", "init-checkpoint", "kept-checkpoints"),
    *("extended", "stopped-at"),
)
"""The keys of config.json that describe the run. All others are flags."""

FIRST_FREE_FLAGS = (
    *("run_dir", "dry_run", "wandb_project", "eval_every", "save_every", "keep_checkpoints", "logged_groups"),
    *("pack_tokens", "sampler_tokens", "activation_checkpointing", "cpu_offload", "shard_size"),
    *("max_stalled_steps", "max_sampler_gap"),
)
"""The free flags of the first release's runs, which do not name their own."""

LENGTH_FLAGS = ("max_steps", "epochs")
"""A run may go on with larger values of these."""


class Workload(NamedTuple):
    """What a script's step holds. The script's `workload(args)` tells this to the tools of sweeps/."""

    rows: int
    responses: int  # that each row of the data has
    samples: int = 0  # completions sampled for each row
    new_tokens: int = 0  # in each of those, at most
    cache_tokens: int | None = None  # in the sampler's cache
    frozen: Sequence[str] = ()  # models beside the policy, which the script builds with trainable=False and shards
    rewards: Sequence[str] = ()
    every_turn: bool = False  # as in `load_data`. The script then lets a group split
    any_context: bool = False  # the user's code writes the contexts, so only --max-length bounds them
    staleness: int = 0  # above 0, the sampler lends training no memory
    engine: bool = False  # servers sample, so the trainer holds no sampler
    eval_new_tokens: int | None = None  # in place of `new_tokens`, in an evaluation
    teacher: str | None = None  # the model with whose whole distribution the policy's is compared

    @property
    def step_samples(self) -> int:
        return self.rows * (self.samples or 1)

    def sampled_lengths(self, prompt: int) -> list[list[int]]:
        """For `costliest_pack`, given the longest prompt. Contexts of the user's may share nothing, and be many."""
        if self.any_context:
            return [[1] + [prompt + self.new_tokens - 1] * 8 * self.samples] * self.rows
        return [[prompt] + [self.new_tokens] * self.samples] * self.rows


def read_config(run_dir: Path) -> dict[str, Any]:
    config = read_json(run_dir / "config.json") if (run_dir / "config.json").is_file() else None
    if not isinstance(config, dict) or not {"format", "script", "inputs"} <= config.keys():
        raise Stop(f"{run_dir} is not a plaintune run directory: it has no config.json of ours. Choose another.")
    require(
        config["format"] == FORMAT,
        f"{run_dir} has format {config['format']}, but this release reads {FORMAT}. Upgrade plaintune.",
    )
    flags = without_credentials("", flags_of(config) | {"flag-defaults": config.get("flag-defaults", {})})
    return config | flags  # 0.1.0 stored credentials


def run_with(flags: dict[str, Any]) -> Path | None:
    """A run with checkpoints that these flags name, or that read their data for their model in a default directory."""
    folders = [Path(flags["run_dir"]).expanduser()] if flags.get("run_dir") else sorted(Path("runs").glob("*"))
    for folder in (folder for folder in folders if any(folder.glob("checkpoints/step-*"))):
        with suppress(Stop):
            config = read_config(folder)
            data = config.get("data")
            is_same = config.get("model") == flags.get("model") and flags.get("data") in (data, [data])
            if is_same or flags.get("run_dir"):
                return folder
    return None


def flags_of(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in NOT_FLAGS}


def fixed_flags(config: dict[str, Any]) -> dict[str, Any]:
    """Those that can change the result."""
    free = config.get("free-flags", FIRST_FREE_FLAGS)
    return {name: value for name, value in flags_of(config).items() if name not in free}


def changed_flags(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The fixed flags that had other values, with those. A flag that did not exist yet counts as its default."""
    then = dict.fromkeys(now, "not a flag") | now["flag-defaults"] | before
    return {
        name: then[name] for name, value in fixed_flags(now).items() if _meant(name, then[name]) != _meant(name, value)
    }


def _meant(name: str, value: Any) -> Any:
    """--columns ignore=NAME only says that the rows are as they were read. Their fingerprint shows if they are."""
    is_columns = name == "columns" and isinstance(value, list)
    return [item for item in value if not str(item).startswith("ignore=")] if is_columns else value


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of metrics.jsonl or rollouts.jsonl. A last line that a kill tore is left out."""
    lines = path.read_bytes().splitlines() if path.is_file() else []
    records = []
    for number, line in enumerate(lines, 1):
        if record := _record(line):
            records.append(record)
        elif line.strip(b"\xef\xbb\xbf \t"):
            require(number == len(lines), f"{path} line {number}: not a JSON object with a step. Remove the line.")
    return records


def read_forwards(path: Path) -> Iterator[dict[str, Any]]:
    """The same, read only as far as is asked."""
    if path.is_file():
        with path.open("rb") as file:
            yield from filter(None, map(_record, file))


def last_step(config: dict[str, Any]) -> int:
    """That of its length, or the one in which it reached --stop-at."""
    return config.get("stopped-at", config["steps"])


def has_last_model(run_dir: Path, config: dict[str, Any]) -> bool:
    """Whether model/ is that of the run's last step. A run that was extended keeps the earlier one until then."""
    note = run_dir / "model/plaintune.json"
    if config.get("extended") and note.is_file():
        return read_json(note).get("step") == last_step(config)
    return (run_dir / "model").is_dir()


def should_fall(metric: str, goal: str) -> bool:
    """`goal` is "min", "max", or "auto", which minimises losses, errors and the like."""
    bad = ("loss", "error", "seconds", "truncated", "unscored", "failed", "flat_groups", "out_of_turns")
    return goal == "min" or (goal == "auto" and any(word in metric.rpartition("/")[2] for word in bad))


def read_backwards(path: Path) -> Iterator[tuple[dict[str, Any], int, int]]:
    """The same from the last one, each with the offsets of its line. The file is read only as far as is asked."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = len(content)
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1
            if record := _record(content[start:end]):
                yield record, start, end
            end = start


def _record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
        return {**record, "step": int(record["step"])}
    except (ValueError, KeyError, TypeError):
        return None
