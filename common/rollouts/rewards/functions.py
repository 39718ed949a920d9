"""A reward function, called as TRL calls one: for one group, again if it raises, and within a time limit."""

import asyncio
import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.failure import give_up_on_a_signal
from common.messages import Stop, require, shorten
from common.rollouts import loop, usercode
from common.rollouts.generators import Generators
from common.rollouts.trajectory import warn_once

INPUTS = ("prompts", "completions", "completion_ids")
PAUSES = (1, 4)  # seconds before the second try, and the third
_HOOKS = ("trainer_state", "log_extra", "log_metric")


@dataclass
class Inputs:
    """One group. Each list in `values` has an entry for every completion."""

    values: dict[str, list[Any]]
    row: int
    where: str
    step: int  # 0 in an evaluation
    seed: int
    state: dict[str, Any]  # for `trainer_state`


@dataclass
class Scores:
    values: list[float] = field(default_factory=list)  # NaN where the function does not apply
    metrics: list[tuple[str, float]] = field(default_factory=list)  # from `log_metric`
    extras: list[dict[str, Any]] = field(default_factory=list)  # from `log_extra`, for each completion


class Function:
    """`columns` are the data's. `files` are the user's own that it may run."""

    def __init__(
        self, spec: str, function: Callable[..., Any], columns: Sequence[str], files: Sequence[Path] = ()
    ) -> None:
        self.spec, self.name, self.files, self._function = spec, spec.rpartition(":")[2], files, function
        parameters = inspect.signature(function).parameters.values()
        self._named = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        available = list(dict.fromkeys([*INPUTS, *columns, *_HOOKS]))
        for parameter in parameters:
            require(
                parameter.name not in self._named
                or parameter.name in available
                or parameter.default is not parameter.empty,
                f'--reward {spec} takes "{parameter.name}", which the data does not have (available: '
                f"{', '.join(available)}). Rename the argument or the column.",
            )
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.accepted = [name for name in available if takes_all or name in self._named]

    async def score(self, inputs: Inputs, seconds: float) -> Scores:
        who = f"{f'Step {inputs.step}' if inputs.step else 'Evaluation'}: the reward {self.spec}"
        pauses = list(PAUSES)
        while True:
            names = self.accepted
            try:
                result, scores = await self._call(inputs, names, seconds)
            except loop.Overdue:
                give_up_on_a_signal()
                raise Stop(
                    f"{who} had not returned after {seconds:g} s, for {inputs.where}. Correct what hangs, or raise "
                    "--reward-timeout."
                ) from None
            except Exception as error:
                without_hooks = [name for name in names if name in self._named or name not in _HOOKS]
                if isinstance(error, TypeError) and "TrainerState" in str(error) and without_hooks != names:
                    self.accepted = without_hooks  # it takes every unnamed argument for a column
                    continue
                if not pauses or isinstance(error, loop.Exited):
                    raise Stop(f"{who} {self._explain(error, inputs)}") from None
                warn_once(
                    f"{who} {pauses}",
                    f"{who} raised {usercode.shown(error, limit=200)}. Trying again in {pauses[0]} s.",
                )
                await asyncio.sleep(pauses.pop(0))
            else:
                scores.values = _checked(who, inputs, result)
                return scores

    async def _call(self, inputs: Inputs, names: list[str], seconds: float) -> tuple[Any, Scores]:
        logged = Scores(extras=[{} for _ in inputs.values["completions"]])

        def log_extra(column: str, values: list[Any]) -> None:
            for extras, value in zip(logged.extras, values, strict=True):
                extras[column] = value

        given: dict[str, Any] = {"log_extra": log_extra}
        given["log_metric"] = lambda name, value: logged.metrics.append((name, float(value)))
        if "trainer_state" in names:
            from transformers import TrainerState

            given["trainer_state"] = TrainerState(**inputs.state)
        for name in inputs.values.keys() & set(names):
            given[name] = list(inputs.values[name]) if name == "environments" else copy.deepcopy(inputs.values[name])
        function = functools.partial(self._function, **{name: given[name] for name in names})
        Generators(inputs.seed, inputs.step, inputs.row, self.name).use()
        return await loop.main_thread.call(function, seconds), logged

    def _explain(self, error: Exception, inputs: Inputs) -> str:
        remedy = "Correct the function or the row."
        if isinstance(error, TypeError | AttributeError):
            is_text = isinstance(inputs.values["completions"][0], str)
            if is_text and any(sign in str(error) for sign in ("string indices", "'str' object")):
                remedy = (
                    "Prompts and completions are strings here, because the data's prompts are. If the function "
                    'expects messages, write each prompt as [{"role": "user", "content": ...}].'
                )
            elif not is_text and "list" in str(error):
                remedy = (
                    "Prompts and completions are lists of messages here, because the data's prompts are. If the "
                    'function expects strings, read completion[0]["content"].'
                )
        place = usercode.kind_and_line(error, self.files)
        return f"raised {place} for {inputs.where}: {usercode.message_of(error)}\n{remedy}"


def _checked(who: str, inputs: Inputs, result: Any) -> list[float]:
    values, completions = result.tolist() if hasattr(result, "tolist") else result, inputs.values["completions"]
    if not isinstance(values, list | tuple) or len(values) != len(completions):
        got = f"{len(values)} values" if isinstance(values, list | tuple) else usercode.shown(result)
        raise Stop(
            f"{who} returned {got} for {len(completions)} completions of {inputs.where}. Return a list with one each."
        )
    rewards = (
        usercode.as_reward(value, who, inputs.where, f" The completion was {shorten(repr(completion))}")
        for value, completion in zip(values, completions, strict=True)
    )
    return [math.nan if reward is None else reward for reward in rewards]
