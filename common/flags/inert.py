"""Flags that cannot affect a run. A script adds its own to those here with a method `inert_flags` of its Args."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from common.messages import warn_once

_ITS_DEFAULT = object()
_EVALUATION = (
    "eval_every eval_from eval_samples eval_greedy eval_temperature eval_top_p eval_max_new_tokens pass_reward"
)
_TRAINING = (
    "epochs max_steps shuffle data_weights lr lr_schedule warmup_steps weight_decay max_grad_norm optimizer_offload "
    "eval_every eval_from stop_at save_every keep_checkpoints keep_best profile"
)


class Inert(NamedTuple):
    flags: str  # their names, with spaces between
    needs: str  # what would make them count
    acts_as: Any = _ITS_DEFAULT


def defaults(args: Any) -> dict[str, Any]:
    found = {
        item.name: item.default_factory() if callable(item.default_factory) else item.default
        for item in dataclasses.fields(args)
    }
    return {name: value for name, value in found.items() if value is not dataclasses.MISSING}


def report(args: Any, evaluates: bool = True, steps: int | None = None) -> None:
    """Once the data is read, it also knows whether the run `evaluates`, and its `steps`."""
    for rule, values in _set_in_vain(args, evaluates, steps):
        named = " and ".join(_as_typed(name, getattr(args, name)) for name in values)
        like = "" if rule.acts_as is _ITS_DEFAULT else f", which trains as with {rule.acts_as}"
        warn_once(f"{named} cannot affect this run{like}. To count, it needs {rule.needs}.")


def in_effect(args: Any) -> dict[str, Any]:
    """For each inert flag that is set, a value that gives the same run."""
    return {name: value for _, values in _set_in_vain(args, True, None) for name, value in values.items()}


def _set_in_vain(args: Any, evaluates: bool, steps: int | None) -> Iterator[tuple[Inert, dict[str, Any]]]:
    usual = defaults(args)
    for rule in [*_of_every_script(vars(args), evaluates, steps), *getattr(args, "inert_flags", list)()]:
        names = [name for name in rule.flags.split() if name in usual]
        acting = {name: usual.pop(name) if rule.acts_as is _ITS_DEFAULT else rule.acts_as for name in names}
        if values := {name: value for name, value in acting.items() if getattr(args, name) != value}:
            yield rule, values


def _of_every_script(flags: dict[str, Any], evaluates: bool, steps: int | None) -> Iterator[Inert]:
    if not flags.keys() >= {"run_dir", "lr"}:  # a tool
        return
    if flags.get("eval_only"):
        yield Inert(_TRAINING, "a run that trains, without --eval-only")
        return
    if flags.get("max_steps") is not None:
        yield Inert("epochs", "a run without --max-steps")
    if not evaluates or (flags.get("eval_size") == 0 and not flags.get("eval_data")):
        yield Inert(_EVALUATION, "rows to evaluate on: --eval-data, or an --eval-size above 0")
    if flags.get("cpu_offload"):
        yield Inert("optimizer_offload", "a run without --cpu-offload, which moves the optimizer too")
    if steps := steps or flags.get("max_steps"):
        if flags.get("warmup_steps", 0) + 1 >= steps:
            yield Inert("lr_schedule", "two steps or more after the warm-up")
        if flags.get("eval_from", 0) > steps:
            later = _EVALUATION.replace("eval_from", "stop_at keep_best")
            yield Inert(later, f"an --eval-from within the run's {steps:,} steps")


def _as_typed(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    return f"--{'' if value else 'no-'}{flag}" if isinstance(value, bool) else f"--{flag} {value}"
