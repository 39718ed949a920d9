"""A reward function, called as TRL calls one: for one group, with retries, and within a time limit."""

import asyncio
import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.failure import give_up_on_a_signal
from common.messages import Stop, require, shorten
from common.rollouts import loop, usercode
from common.rollouts.generators import Generators
from common.rollouts.trajectory import warn_once_per_kind

INPUTS = ("prompts", "completions", "completion_ids")
RETRY_DELAYS = (1, 4)  # seconds before the second try, and the third
_HOOKS = ("trainer_state", "log_extra", "log_metric")


@dataclass
class Inputs:
    """What reward functions are told of one group. Each list in `values` has an entry for every completion."""

    values: dict[str, list[Any]]
    row: int
    where: str
    step: int  # 0 in an evaluation
    seed: int
    state: dict[str, Any]  # for `trainer_state`


@dataclass
class Scores:
    """What one source made of one group."""

    values: list[float] = field(default_factory=list)  # NaN where the function does not apply
    metrics: list[tuple[str, float]] = field(default_factory=list)  # from `log_metric`
    extras: list[dict[str, Any]] = field(default_factory=list)  # from `log_extra`, for each completion


class RewardFunction:
    """One reward function. `columns` are the data's column names, and `files` are the user's files that it may run."""

    def __init__(
        self, spec: str, function: Callable[..., Any], columns: Sequence[str], files: Sequence[Path] = ()
    ) -> None:
        self.spec = spec
        self.name = spec.rpartition(":")[2]
        self.files = files
        self._function = function
        available = list(dict.fromkeys([*INPUTS, *columns, *_HOOKS]))
        parameters = usercode.named_parameters(function)
        for parameter in parameters:
            require(
                parameter.name in available or parameter.default is not parameter.empty,
                f'--reward {spec} takes "{parameter.name}", which the data does not have (available: '
                f"{', '.join(available)}). Rename the argument or the column.",
            )
        self._parameter_names = [parameter.name for parameter in parameters]
        takes_any_keyword = usercode.takes_any_keyword(function)
        self.accepted = [name for name in available if takes_any_keyword or name in self._parameter_names]
        """The keyword arguments that the function is called with."""

    async def score(self, inputs: Inputs, seconds: float) -> Scores:
        """Call the function, and retry after each of `RETRY_DELAYS` if it raises. Every try gets `seconds`."""
        when = f"Step {inputs.step}" if inputs.step else "Evaluation"
        who = f"{when}: the reward {self.spec}"
        delays_left = list(RETRY_DELAYS)
        while True:
            names = self.accepted  # read once, because another group's call may replace `accepted` meanwhile
            try:
                result, scores = await self._call(inputs, names, seconds)
            except loop.Overdue:
                give_up_on_a_signal()
                raise Stop(
                    f"{who} had not returned after {seconds:g} s, for {inputs.where}. Correct what hangs, or raise "
                    "--reward-timeout."
                ) from None
            except Exception as error:
                without_hooks = [name for name in names if name in self._parameter_names or name not in _HOOKS]
                if isinstance(error, TypeError) and "TrainerState" in str(error) and without_hooks != names:
                    # The function treats all of its **kwargs as columns, so it gets only the hooks that it names.
                    self.accepted = without_hooks
                    continue
                if not delays_left or isinstance(error, loop.Exited):
                    raise Stop(f"{who} {self._explain(error, inputs)}") from None
                warn_once_per_kind(
                    f"{who} {delays_left}",
                    f"{who} raised {usercode.shown(error, limit=200)}. Trying again in {delays_left[0]} s.",
                )
                delay = delays_left.pop(0)
                await asyncio.sleep(delay)
            else:
                scores.values = _as_rewards(result, who, inputs)
                return scores

    async def _call(self, inputs: Inputs, names: list[str], seconds: float) -> tuple[Any, Scores]:
        """Call the function once, with the arguments `names`. Return its result, and what it logged."""
        logged = Scores(extras=[{} for _ in inputs.values["completions"]])

        def log_extra(column: str, values: list[Any]) -> None:
            for extras, value in zip(logged.extras, values, strict=True):
                extras[column] = value

        def log_metric(name: str, value: Any) -> None:
            logged.metrics.append((name, float(value)))

        given: dict[str, Any] = {"log_extra": log_extra, "log_metric": log_metric}
        if "trainer_state" in names:
            from transformers import TrainerState

            given["trainer_state"] = TrainerState(**inputs.state)
        for name in inputs.values.keys() & set(names):  # copies, which the function may edit. Environments stay shared
            given[name] = list(inputs.values[name]) if name == "environments" else copy.deepcopy(inputs.values[name])
        function = functools.partial(self._function, **{name: given[name] for name in names})
        Generators(inputs.seed, inputs.step, inputs.row, self.name).use()
        result = await loop.main_thread.call(function, seconds)
        return result, logged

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


def _as_rewards(result: Any, who: str, inputs: Inputs) -> list[float]:
    """Check that a function's result has a reward for each completion. None becomes NaN."""
    completions = inputs.values["completions"]
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(completions):
        got = f"{len(values)} values" if isinstance(values, list | tuple) else usercode.shown(result)
        raise Stop(
            f"{who} returned {got} for {len(completions)} completions of {inputs.where}. Return a list with one each."
        )
    rewards = []
    for value, completion in zip(values, completions, strict=True):
        reward = usercode.as_reward(value, who, inputs.where, f" The completion was {shorten(repr(completion))}")
        rewards.append(math.nan if reward is None else reward)
    return rewards
