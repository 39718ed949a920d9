"""Reads what a run directory holds. Nothing here needs torch, so the tools that compare runs start quickly."""

import json
from pathlib import Path
from typing import Any

from common.files import read_json
from common.messages import Stop, require

FORMAT = 1
NOT_FLAGS = ("format", "script", "steps", "versions", "kernels", "world_size", "inputs", "code", "wandb_id")
"""The keys of config.json that describe the run. All others are flags."""

FREE_FLAGS = (
    *("run_dir", "dry_run", "wandb_project", "eval_every", "save_every", "keep_checkpoints", "logged_groups"),
    *("pack_tokens", "sampler_tokens", "activation_checkpointing", "cpu_offload", "shard_size"),
    *("max_stalled_steps", "max_sampler_gap"),
)
"""Flags that leave the objective alone, and so may change when a run resumes."""


def read_config(run_dir: Path) -> dict[str, Any]:
    config = read_json(run_dir / "config.json") if (run_dir / "config.json").is_file() else None
    if not isinstance(config, dict) or not {"format", "script", "inputs"} <= config.keys():
        raise Stop(f"{run_dir} is not a plaintune run directory: it has no config.json of ours. Choose another.")
    require(
        config["format"] == FORMAT,
        f"{run_dir} has format {config['format']}, but this release reads {FORMAT}. Upgrade plaintune.",
    )
    return config


def flags_of(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in NOT_FLAGS}


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of metrics.jsonl or rollouts.jsonl. A last line that a kill tore is left out."""
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines() if path.is_file() else []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else None
            if record is not None:
                records.append({**record, "step": int(record["step"])})
        except (ValueError, KeyError, TypeError):
            require(number == len(lines), f"{path} line {number}: not a JSON object with a step. Remove the line.")
    return records
