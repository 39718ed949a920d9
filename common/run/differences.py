"""Says how a command differs from a stored run. `before` is the stored run's config, and `now` the command's."""

from collections.abc import Sequence
from pathlib import Path

from common import records
from common.flags.checks import as_option
from common.records import Config, earlier_releases


def is_longer(before: Config, now: Config) -> bool:
    """Whether the command has more steps than the stored run, by a change to --max-steps or --epochs."""
    changed = records.changed_flags(before, now)
    return now["steps"] > before["steps"] and any(name in changed for name in records.LENGTH_FLAGS)


def in_learning_rates(folder: Path, rates: Sequence[float]) -> str:
    """How the steps that the run in `folder` has taken would differ under `rates`, or "" if they would not."""
    for record in records.read_forwards(folder / records.METRICS_FILE):
        step = record["step"]
        if step == 0:
            continue
        logged_rate = record.get("train/lr")
        if logged_rate is None or step > len(rates):
            return "its script does not tell `Run` its rates, or does not log them as train/lr"
        if logged_rate != rates[step - 1]:
            return f"step {step} had a rate of {logged_rate:.4g}, and would now have had {rates[step - 1]:.4g}"
    return ""


def in_settings(before: Config, now: Config, ignore_length: bool) -> list[str]:
    """A line for each difference in the script's name, the fixed flags or the inputs' contents."""
    if before["script"] != now["script"]:
        return [f"the script: {before['script']} then, {now['script']} now"]
    if changed_defaults := earlier_releases.changed_defaults(before, now):
        return changed_defaults  # these alone, because differences in the rows would only follow from them

    comparisons = _compare_inputs(before, now)
    same_inputs = {name for name, is_same in comparisons.items() if is_same}
    changed_inputs = comparisons.keys() - same_inputs
    earlier_values = records.changed_flags(before, now)
    lines = []
    for name in now | comparisons:  # the config's keys, then the inputs that are not among them
        if ignore_length and name in records.LENGTH_FLAGS:
            continue
        if name in same_inputs:  # a file with the same content may move
            continue
        if name in earlier_values:
            lines.append(f"{as_option(name)}: {earlier_values[name]} then, {now[name]} now")
        elif name in changed_inputs:
            lines.append(_describe_changed_content(name, before, now))
    return lines


def _compare_inputs(before: Config, now: Config) -> dict[str, bool]:
    """For each input that both configs have a fingerprint of, whether its content is the same."""
    is_same_by_name = {
        name: before["inputs"][name] == fingerprint
        for name, fingerprint in now["inputs"].items()
        if name in before["inputs"]
    }
    init_checkpoint = before.get("init-checkpoint")
    if init_checkpoint and init_checkpoint == now.get("init-checkpoint"):
        # A checkpoint that has since been deleted has no fingerprint. It is enough that the command still names it.
        is_same_by_name.setdefault("init_from", True)
    return is_same_by_name


def _describe_changed_content(name: str, before: Config, now: Config) -> str:
    if name == "init_from":
        init_checkpoint = before.get("init-checkpoint")
        return f"--init-from: the checkpoint differs from the one that this run began at, which was {init_checkpoint}"
    if name in now:
        return f"{as_option(name)}: {now[name] or 'what it stands for'} gives other content than it did"
    return f"{name}: the content has changed"
