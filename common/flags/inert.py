"""Finds flags that are set but cannot affect a run. A script adds rules with the method `inert_flags` of its Args."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from common.flags.checks import as_option
from common.messages import warn_once

_ITS_DEFAULT = object()
_EVALUATION_FLAGS = (
    "eval_every eval_from eval_samples eval_greedy eval_temperature eval_top_p eval_max_new_tokens pass_reward"
)
_TRAINING_FLAGS = (
    "epochs max_steps shuffle data_weights lr lr_schedule warmup_steps weight_decay max_grad_norm optimizer_offload "
    "eval_every eval_from stop_at save_every keep_checkpoints keep_best profile"
)


class Inert(NamedTuple):
    """A rule that says that some flags cannot affect this run."""

    flags: str  # their names, with spaces between
    needs: str  # what would make them count
    acts_as: Any = _ITS_DEFAULT  # the value that the flags have in effect, whatever was given


def defaults(args: Any) -> dict[str, Any]:
    """The default of each flag that has one."""
    values = {}
    for field in dataclasses.fields(args):
        if callable(field.default_factory):
            values[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            values[field.name] = field.default
    return values


def report(args: Any, evaluates: bool = True, steps: int | None = None) -> None:
    """Warn of each inert flag that is set. Once the data is read, pass whether the run `evaluates`, and its `steps`."""
    for rule, effective_values in _rules_that_apply(args, evaluates, steps):
        typed = " and ".join(_as_typed(name, getattr(args, name)) for name in effective_values)
        effect = "" if rule.acts_as is _ITS_DEFAULT else f", which trains as with {rule.acts_as}"
        warn_once(f"{typed} cannot affect this run{effect}. To count, it needs {rule.needs}.")


def in_effect(args: Any) -> dict[str, Any]:
    """For each inert flag that is set, a value that gives the same run."""
    values: dict[str, Any] = {}
    for _, effective_values in _rules_that_apply(args, evaluates=True, steps=None):
        values |= effective_values
    return values


def _rules_that_apply(args: Any, evaluates: bool, steps: int | None) -> Iterator[tuple[Inert, dict[str, Any]]]:
    """Each rule with a flag that the user set to no effect, and the value that each of those flags has in effect."""
    rules = list(_rules_of_every_script(vars(args), evaluates, steps))
    if hasattr(args, "inert_flags"):
        rules += args.inert_flags()
    # A rule that resets a flag to its default takes the flag out of this dict, so that no later rule reports it again.
    unclaimed_defaults = defaults(args)
    for rule in rules:
        effective_values = {}
        for name in rule.flags.split():
            if name not in unclaimed_defaults:
                continue
            effective = unclaimed_defaults.pop(name) if rule.acts_as is _ITS_DEFAULT else rule.acts_as
            if getattr(args, name) != effective:
                effective_values[name] = effective
        if effective_values:
            yield rule, effective_values


def _rules_of_every_script(flags: dict[str, Any], evaluates: bool, steps: int | None) -> Iterator[Inert]:
    is_training_script = "run_dir" in flags and "lr" in flags
    if not is_training_script:
        return
    if flags.get("eval_only"):
        yield Inert(_TRAINING_FLAGS, "a run that trains, without --eval-only")
        return
    if flags.get("max_steps") is not None:
        yield Inert("epochs", "a run without --max-steps")
    has_no_eval_rows = flags.get("eval_size") == 0 and not flags.get("eval_data")
    if has_no_eval_rows or not evaluates:
        yield Inert(_EVALUATION_FLAGS, "rows to evaluate on: --eval-data, or an --eval-size above 0")
    if flags.get("cpu_offload"):
        yield Inert("optimizer_offload", "a run without --cpu-offload, which moves the optimizer too")
    steps = steps or flags.get("max_steps")
    if not steps:
        return
    if flags.get("warmup_steps", 0) + 1 >= steps:
        yield Inert("lr_schedule", "two steps or more after the warm-up")
    if flags.get("eval_from", 0) > steps:
        # --eval-from does count here, since it prevents every evaluation. --stop-at and --keep-best do not.
        need_an_evaluation = _EVALUATION_FLAGS.replace("eval_from", "stop_at keep_best")
        yield Inert(need_an_evaluation, f"an --eval-from within the run's {steps:,} steps")


def _as_typed(name: str, value: Any) -> str:
    """A flag and its value as they are typed on the command line."""
    if isinstance(value, bool):
        return as_option(name if value else f"no_{name}")
    return f"{as_option(name)} {value}"
