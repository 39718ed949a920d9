"""Reads a run's config.json, which holds its flags and the keys that describe the run."""

from pathlib import Path
from typing import Any

from common.files import read_json
from common.messages import Stop, require
from common.messages.credentials import is_stored_form
from common.records import earlier_releases

Config = dict[str, Any]

FORMAT = 1
NOT_FLAGS = (
    *("format", "script", "steps", "versions", "kernels", "world_size", "inputs", "code", "wandb_id"),
    # The other keys have a dash, so that no script can add a flag of the same name.
    *("free-flags", "flag-defaults", "step-samples", "common-code", "earlier-code", "chat-scoring"),
    *("choice-flags", "code-logic", "stock-script", "chat-arguments", "init-checkpoint", "kept-checkpoints"),
    *("extended", "stopped-at", "passed-checks", "length-limit", "trained-token-rows"),
)
"""The keys of config.json that describe the run. All other keys are flags."""

LENGTH_FLAGS = ("max_steps", "epochs")
"""The flags that may be raised to extend a run."""


def read_config(run_dir: Path) -> Config:
    path = run_dir / "config.json"
    config = read_json(path) if path.is_file() else None
    if not isinstance(config, dict) or not {"format", "script", "inputs"} <= config.keys():
        raise Stop(f"{run_dir} is not a plaintune run directory: it has no config.json of ours. Choose another.")
    require(
        config["format"] == FORMAT,
        f"{run_dir} has format {config['format']}, but this release reads {FORMAT}. Upgrade plaintune.",
    )
    return earlier_releases.with_credentials_hidden(config, flags_of(config))


def flags_of(config: Config) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in NOT_FLAGS}


def fixed_flags(config: Config) -> dict[str, Any]:
    """The flags that can change the result, which are all but those of type `Free`."""
    free = earlier_releases.free_flags(config)
    return {name: value for name, value in flags_of(config).items() if name not in free}


def changed_flags(before: Config, now: Config) -> dict[str, Any]:
    """The earlier value of each fixed flag that has changed. A flag that did not exist yet counts as its default."""
    # The rightmost wins: the stored value, else the flag's default, else a placeholder for the message.
    earlier_values = dict.fromkeys(now, "not a flag") | now["flag-defaults"] | before
    changed = {}
    for name, value in fixed_flags(now).items():
        earlier_value = earlier_values[name]
        if not is_stored_form(_comparable(name, earlier_value), _comparable(name, value)):
            changed[name] = earlier_value
    return earlier_releases.without_spelled_out_defaults(changed, before, now)


def _comparable(name: str, value: Any) -> Any:
    """A flag's value without the parts that cannot change a run.

    --columns ignore=NAME and NAME=NAME only confirm how the rows are read. The rows' fingerprint shows any change.
    """
    if name != "columns" or not isinstance(value, list):
        return value
    renamings = []
    for item in value:
        our_name, _, users_name = str(item).partition("=")
        only_confirms = our_name in ("ignore", users_name)
        if not only_confirms:
            renamings.append(f"{our_name}={users_name}")
    return renamings


def last_step(config: Config) -> int:
    """The step in which the run reached --stop-at, or else the last step of its schedule."""
    return config["stopped-at" if "stopped-at" in config else "steps"]


def has_last_model(run_dir: Path, config: Config) -> bool:
    """Whether model/ is from the run's last step. An extended run keeps its earlier model until it finishes."""
    note = run_dir / "model/plaintune.json"
    if config.get("extended") and note.is_file():
        return read_json(note).get("step") == last_step(config)
    return (run_dir / "model").is_dir()
