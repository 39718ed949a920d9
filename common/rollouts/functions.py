"""Reward functions, called as TRL calls them: side by side if async, again if they raise, and within a time limit."""

import asyncio
import copy
import inspect
import math
import numbers
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common import failure
from common.messages import Stop, printable, require, shorten
from common.rollouts import usercode

INPUTS = ("prompts", "completions", "completion_ids")
PAUSES = (1, 4)  # seconds before the second try, and the third
_HOOKS = ("trainer_state", "log_extra", "log_metric")
_EVENT_LOOP = asyncio.Runner()  # one for the whole run, as async clients expect


@dataclass
class Batch:
    """Some groups. Each list in `values` has an entry for every completion."""

    values: dict[str, list[Any]]
    rows: list[int]
    places: list[str]
    size: int  # completions in a group
    step: int  # 0 in an evaluation
    seed: int
    state: dict[str, Any]  # for `trainer_state`

    def groups(self) -> list["Batch"]:
        parts = (
            {name: v[i * self.size :][: self.size] for name, v in self.values.items()} for i in range(len(self.rows))
        )
        rest = self.size, self.step, self.seed, self.state
        return [Batch(part, [row], [at], *rest) for part, row, at in zip(parts, self.rows, self.places, strict=True)]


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
        self._draws = False  # once it has drawn a random number, each group gets a call and a seed of its own

    def score(self, batch: Batch) -> Scores | Coroutine[Any, Any, Scores]:
        """Call it. An async function leaves the rest of the work to be awaited."""
        parts, draws = batch.groups() if self._draws else [batch], usercode.generators.draws()
        calls = [self._call(part) for part in parts]
        if any(inspect.isawaitable(result) for result, _ in calls):
            return self._finish(batch, parts, calls)
        return self.score(batch) if self._starts_to_draw(batch, draws) else self._joined(parts, calls)

    def refuses_hooks(self, error: BaseException) -> bool:
        """A function may take every unnamed argument for a column. It then gets no hooks from here on."""
        kept = [name for name in self.accepted if name in self._named or name not in _HOOKS]
        if refuses := isinstance(error, TypeError) and "TrainerState" in str(error) and kept != self.accepted:
            self.accepted = kept
        return refuses

    def explain(self, error: BaseException, batch: Batch) -> str:
        culprit = next((group for group in batch.groups() if self._raises(group)), None)
        where = culprit.places[0] if culprit else f"the batch that starts at {batch.places[0]}"
        remedy = "Correct the function or the row."
        if isinstance(error, TypeError | AttributeError):
            is_text = isinstance((culprit or batch).values["completions"][0], str)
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
        line = usercode.line_of(error, self.files)
        return f"{self.who(batch)} raised {type(error).__name__}{line} for {where}: {error}\n{remedy}"

    def who(self, batch: Batch) -> str:
        return f"{f'Step {batch.step}' if batch.step else 'Evaluation'}: the reward {self.spec}"

    def _seed(self, batch: Batch) -> None:
        usercode.generators.seed(batch.seed, batch.step, batch.rows[0], self.name)

    def _starts_to_draw(self, batch: Batch, before: int) -> bool:
        if self._draws or len(batch.rows) == 1:
            return False
        self._draws = usercode.generators.draws() > before
        return self._draws

    def _call(self, batch: Batch) -> tuple[Any, Scores]:
        logged = Scores(extras=[{} for _ in batch.values["completions"]])

        def log_extra(column: str, values: list[Any]) -> None:
            for extras, value in zip(logged.extras, values, strict=True):
                extras[column] = value

        given = {name: values for name, values in batch.values.items() if name in self.accepted}
        given = {name: list(v) if name == "environments" else copy.deepcopy(v) for name, v in given.items()}
        hooks: dict[str, Any] = {"log_extra": log_extra}
        hooks["log_metric"] = lambda name, value: logged.metrics.append((name, float(value)))
        if "trainer_state" in self.accepted:
            from transformers import TrainerState

            hooks["trainer_state"] = TrainerState(**batch.state)
        self._seed(batch)
        return self._function(**{name: (hooks | given)[name] for name in self.accepted}), logged

    async def _finish(self, batch: Batch, parts: list[Batch], calls: list[tuple[Any, Scores]]) -> Scores:
        async def seeded(part: Batch, result: Any) -> Any:
            self._seed(part)
            try:
                return await result
            except SystemExit as error:  # it would end the loop, and the others with it
                raise RuntimeError(f"it called sys.exit({error})") from error

        draws = usercode.generators.draws()
        results = await asyncio.gather(
            *(seeded(p, r) for p, (r, _) in zip(parts, calls, strict=True)), return_exceptions=True
        )
        for error in (result for result in results if isinstance(result, BaseException)):
            raise error
        if self._starts_to_draw(batch, draws):
            return await self.score(batch)  # type: ignore[misc]
        return self._joined(parts, [(result, logged) for result, (_, logged) in zip(results, calls, strict=True)])

    def _raises(self, batch: Batch) -> bool:
        try:
            if inspect.iscoroutine(result := self._call(batch)[0]):
                _EVENT_LOOP.run(result)
        except (Exception, SystemExit):
            return True
        return False

    def _joined(self, parts: list[Batch], calls: list[tuple[Any, Scores]]) -> Scores:
        joined = Scores()
        for part, (result, logged) in zip(parts, calls, strict=True):
            joined.values += self._checked(part, result)
            joined.metrics += logged.metrics
            joined.extras += logged.extras
        return joined

    def _checked(self, batch: Batch, result: Any) -> list[float]:
        values, completions = result.tolist() if hasattr(result, "tolist") else result, batch.values["completions"]
        if not isinstance(values, list | tuple) or len(values) != len(completions):
            got = f"{len(values)} values" if isinstance(values, list | tuple) else shorten(repr(result), 60)
            raise Stop(
                f"{self.who(batch)} returned {got} for {len(completions)} completions, starting at {batch.places[0]}. "
                "Return a list with one each."
            )
        values = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
        for index, value in enumerate(values):
            if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
                raise Stop(
                    f"{self.who(batch)} returned {shorten(repr(value), 60)} for {batch.places[index // batch.size]}. "
                    "Return a finite number, or None where it does not apply. The completion was "
                    f"{shorten(repr(completions[index]))}"
                )
        return [math.nan if value is None else float(value) for value in values]


def call_all(batches: dict[Function, Batch], timeout: float) -> dict[Function, Scores]:
    """Every function's scores for its batch, or a `Stop`. `timeout` is for all of them, with their tries."""
    scores: dict[Function, Scores] = {}
    pauses = {function: list(PAUSES) for function in batches}
    try:
        with usercode.time_limit(timeout):
            while waiting := [function for function in batches if function not in scores]:
                pause = 0
                for function, error in _try(waiting, batches, scores).items():
                    if isinstance(error, Stop | usercode.Overdue):
                        raise error
                    if function.refuses_hooks(error):
                        continue
                    if not pauses[function] or isinstance(error, SystemExit):
                        raise Stop(function.explain(error, batches[function]))
                    pause = max(pause, pauses[function].pop(0))
                    again = f"raised {shorten(repr(error))}. Trying again in {pause} s."
                    print(printable(f"warning: {function.who(batches[function])} {again}"), file=sys.stderr)
                time.sleep(pause)
    except usercode.Overdue:
        late = next((function for function in batches if function not in scores), next(iter(batches)))
        limit = f"after {timeout:g} s. Correct what hangs, or raise --reward-timeout"
        why = limit if failure.job.signalled_at is None else "when a signal stopped the run"
        raise Stop(f"{late.who(batches[late])} had not returned {why}.") from None
    return scores


def _try(
    functions: list[Function], batches: dict[Function, Batch], scores: dict[Function, Scores]
) -> dict[Function, BaseException]:
    """Add to `scores`, and return the errors."""
    errors: dict[Function, BaseException] = {}
    unfinished = {}
    for function in functions:
        try:
            result = function.score(batches[function])
        except (Exception, SystemExit) as error:
            errors[function] = error
        else:
            if isinstance(result, Scores):
                scores[function] = result
            else:
                unfinished[function] = result

    async def finish(function: Function) -> None:
        try:
            scores[function] = await unfinished[function]
        except Exception as error:
            errors[function] = error

    async def side_by_side() -> None:
        await asyncio.gather(*map(finish, unfinished))

    if unfinished:
        _EVENT_LOOP.run(side_by_side())
    return errors
