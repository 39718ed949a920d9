"""What it takes to open the runs that earlier releases stored. A run of this release needs none of these cases.

`before` is the config of a stored run, and `now` that of the command. A stored config may also lack any flag that was
added later, so its flags are read with `get`. Four cases need another module's internals, and stand there: short hashes
of credentials in messages/credentials.py, exports without digests in model/weights/note.py, runs without a copy of
their template in common/run/saved.py, and servers without a guard in sweeps/run/node.py.
"""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from common.files import file_digest
from common.messages.credentials import without_credentials

# Flags

_FREE_FLAGS_OF_0_1_0 = (
    *("run_dir", "dry_run", "wandb_project", "eval_every", "save_every", "keep_checkpoints", "logged_groups"),
    *("pack_tokens", "sampler_tokens", "activation_checkpointing", "cpu_offload", "shard_size"),
    *("max_stalled_steps", "max_sampler_gap"),
)


def free_flags(config: dict[str, Any]) -> Collection[str]:
    """The flags that may change when the run resumes. The first release did not list them in the config."""
    return config.get("free-flags", _FREE_FLAGS_OF_0_1_0)


def flag_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """The defaults of the run's flags, which the earliest configs do not hold."""
    return config.get("flag-defaults", {})


def with_credentials_hidden(config: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The config without the credentials that 0.1.0 stored in its `flags` and their defaults."""
    return config | without_credentials("", flags | {"flag-defaults": flag_defaults(config)})


# Defaults that have changed


def defaults_in_use(config: dict[str, Any]) -> dict[str, Any]:
    """The values that a run took for --max-length and --eval-temperature, if it left them unset.

    A later start may find other defaults for these two flags.
    """
    defaults = {"max_length": config.get("length-limit", 4096)}
    is_distillation = "off_policy" in config  # only distill.py has that flag
    # Up to 0.2.0, GRPO evaluated at its training temperature.
    if config.get("temperature") and not is_distillation:
        defaults["eval_temperature"] = config["temperature"]
    return {name: value for name, value in defaults.items() if config.get(name) is None}


def without_spelled_out_defaults(
    changed: dict[str, Any], before: dict[str, Any], now: dict[str, Any]
) -> dict[str, Any]:
    """`changed` without the flags that the stored run left unset, and that now have their old or present default."""
    remaining = dict(changed)
    for name, earlier_default in defaults_in_use(before).items():
        if name in changed and now[name] in (earlier_default, now["flag-defaults"].get(name)):
            del remaining[name]
    return remaining


def changed_defaults(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A line for each default that would change the stored run, with the flag that restores the earlier value."""
    earlier_defaults = defaults_in_use(before)
    lines = []

    limit = earlier_defaults.get("max_length", math.inf)
    if now.get("max_length") is None and now["length-limit"] > limit:
        lines.append(f"the default --max-length: {limit} then, {now['length-limit']} now. Pass --max-length {limit}")

    temperature = earlier_defaults.get("eval_temperature")
    samples_its_evaluation = now["inputs"]["eval_data"] and not now.get("eval_greedy")
    if temperature and samples_its_evaluation and now.get("eval_temperature") not in (None, temperature):
        lines.append(f"it evaluated at its --temperature. Pass --eval-temperature {temperature}")
    return lines


# Code

SCRIPTS_OF_0_1_0 = (
    "f893ac0c714b46679e64b4ff66dcc188",
    "0d7a0ae7f1c1660f5b2aaa4dd852a4ba",
    "99f8e6317ce543abb90af51a0c26df10",
    "adcea8892e8bd942ff3c04ce4dc6e6b1",
    "83eb707257bae5028f44566debc66a47",
    "86843215f006774ea3ca657a4e08bad5",
    "12d468d892dbe933c6d985bf1de6d649",
    "882fc5f0a447f6394c014a7a793b8d83",
    "c52a3316e7535706f3263ddda3340db5",
    "2a1390e573ca17f50803e9e8289f6b40",
    "b2f47fd7a697fe789ecdd43b0b0113d7",
    "5b84e0cbdbe1b4eaaa372c50b0f6099b",
    "c207fa98eb97038840c47d574f81967d",
    "db9b82702d8e59793558218bcea1721b",
)
"""The digests of the scripts that 0.1.0 shipped. A copy of one counts as a stock script."""


def logic_digest_of(
    run_dir: Path, before: dict[str, Any], name: str, logic_digest: Callable[[Path], str]
) -> str | None:
    """The logic digest that the run's file `name` had. 0.1.0 stored none, but kept copies of the run's script."""
    if "code-logic" in before:
        return before["code-logic"].get(name)
    for copy in run_dir.glob("*.py"):
        if file_digest(copy) == before["code"].get(name):
            return logic_digest(copy)
    return None


def ran_stock_script(before: dict[str, Any], script_logic: str | None) -> bool:
    """Whether the run's script was one of ours, unedited. 0.1.0 did not note that, so the script's digests tell."""
    if "stock-script" in before:
        return before["stock-script"]
    script_content = before["code"].get(before["script"])
    return script_content in SCRIPTS_OF_0_1_0 or script_logic in SCRIPTS_OF_0_1_0


# Data


def update_data_fingerprints(
    before: dict[str, Any], current: dict[str, str], as_in_0_1_0: Callable[[], dict[str, str]]
) -> None:
    """Give a run of 0.1.0 the `current` fingerprints of the data, if its rows are the same.

    0.1.0 also hashed the rows that are far too long. `as_in_0_1_0` hashes the data in that way, which can be slow.
    """
    stored = before["inputs"]
    is_newer_than_0_1_0 = "code-logic" in before
    if is_newer_than_0_1_0 or stored["data"] == current["data"]:
        return
    # A fingerprint that the run did not store counts as equal.
    if all(stored.get(name, fingerprint) == fingerprint for name, fingerprint in as_in_0_1_0().items()):
        stored.update(current)


def trained_token_rows(config: dict[str, Any], added_ids: list[int]) -> list[int]:
    """The tokens whose rows the run's LoRA trains. A run that did not list them trained only its added tokens."""
    return config.get("trained-token-rows", added_ids)


# Checkpoints, logs and exports


def watch_states(manifest: dict[str, Any]) -> dict[str, Any]:
    """The watches' states in a checkpoint's manifest. The first release stored none."""
    return manifest.get("watches") or {}


def metrics_are_complete(config: dict[str, Any], metrics: list[dict[str, Any]], last_step: int) -> bool:
    """Whether a run of 0.2.0 or earlier, which stored no verdict, trained and evaluated to its last step."""
    if not metrics:
        return False
    first, last = metrics[0], metrics[-1]
    evaluated = "eval/count" in last or "eval/count" not in first
    had_gradients = any(record.get("train/grad_norm", 1) for record in metrics if record["step"])
    trained = had_gradients or config["steps"] == 0
    return last["step"] >= last_step and evaluated and trained


def bound_on_min_reward(record: dict[str, Any], split: str) -> float:
    """Earlier releases logged no lowest reward, so the mean reward stands in for it."""
    return record.get(f"{split}/reward", 0)


def figure_in_note(figures: dict[str, float], exported_name: str, metric: str) -> float | None:
    """A metric's value in an export's note. Earlier releases noted every metric under its plain name."""
    return figures.get(exported_name, figures.get(metric))
