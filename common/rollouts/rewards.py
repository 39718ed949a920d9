"""Scores completions with the sources that --reward names: `math`, Python functions, and reward models."""

import dataclasses
import math
import statistics
import sys
from collections import defaultdict
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from common import distributed, memory
from common.data import Chat, Order, Rows
from common.data.turns import as_messages
from common.data.values import column_key
from common.failure import StopTogether, job, stopping_together
from common.messages import Stop, require, say, shorten, warn
from common.rollouts import answers, usercode
from common.rollouts.attempts import Attempt
from common.rollouts.functions import INPUTS, Batch, Function, Scores, call_all
from common.rollouts.math_reward import MathReward
from common.rollouts.player import Player
from common.rollouts.reward_model import RewardModel

_KINDS = "math, FILE.py:FUNCTION, MODULE:FUNCTION or model:NAME_OR_DIR"


class Rewards:
    """Making one checks every source against the data. Reward models get their weights in `load_models`.

    Unless they are `needed` there may be none, and then no completion has a reward. `timeout` is the seconds that the
    functions have for one batch.
    The `player`'s environment or agent may bring a reward of its own, which has weight 1.
    """

    def __init__(
        self,
        specs: list[str],
        weights: list[float],
        chat: Chat | None,
        data: list[Rows],
        order: Order,
        needed: bool = True,
        timeout: float = 1800,
        player: Player | None = None,
    ) -> None:
        self._played = played = player.source if player else None
        own = [played.reward_name] if played and played.reward_name else []
        require(specs or own or not needed, f"--reward needs a value: {_KINDS}.")
        require(
            len(weights) in (0, len(specs)) and all(map(math.isfinite, weights)) and (any(weights) or not weights),
            f"--reward-weights needs one finite number for each of the {len(specs)} rewards, not all 0, "
            f"but got {weights}.",
        )
        require(
            distributed.world() == 1 or timeout < distributed.PATIENCE - 120,
            f"--reward-timeout must stay two minutes under {distributed.PATIENCE} s, which is how long ranks wait.",
        )
        self._chat, self._weights = (
            chat,
            torch.tensor((weights or [1.0] * len(specs)) + [1.0] * len(own), dtype=torch.float64),
        )
        self._order, self._timeout = order, timeout
        self._columns = list(
            dict.fromkeys(name for rows in data for row in range(len(rows)) for name in rows.columns(row))
        )
        self._columns += ["environments"] * bool(player and player.has_environment)
        for name in set(self._columns).intersection(INPUTS):
            raise Stop(
                f'The data has a column "{name}", but reward functions get their input under that name. Rename it.'
            )
        if "math" in specs:
            _check_golds(data, alone=len(specs) == 1)
        self._math = MathReward()
        self._sources = [self._source(spec) for spec in specs]
        self._functions = [source for source in self._sources if isinstance(source, Function)]
        names = [source.name for source in self._sources] + own
        self.names = [
            name if names.count(name) == 1 else f"{name}_{names[: i + 1].count(name)}" for i, name in enumerate(names)
        ]
        users = [*self._functions, *filter(None, [played])]
        self.files = list(dict.fromkeys(path for user in users for path in user.files))
        self.fingerprints = {s.spec: s.source.fingerprint for s in self._sources if isinstance(s, RewardModel)}
        self.metrics: dict[str, float] = {}
        """The means of what the functions gave `log_metric` in the last batch, as reward/FUNCTION/NAME."""
        self._warned, self._needs_own = not specs and not own, needed and not specs
        read = {name for function in self._functions for name in function.accepted}
        unread = [name for name in dict.fromkeys(n for rows in data for n in rows.unused_columns) if name not in read]
        if unread := [name for name in unread if not (played and played.reads(name))]:
            say(f"no reward reads these columns: {', '.join(unread)}")
        if played:
            played.check(data[0])

    def logged(self, prefix: str) -> dict[str, float]:
        return {f"{prefix}/{name}": value for name, value in self.metrics.items()}

    def load_models(self, dtype: torch.dtype, pack_tokens: int | None = None) -> None:
        for source in self._sources:
            if isinstance(source, RewardModel):
                source.load(dtype, pack_tokens)

    @memory.phase("scoring")
    def judge(
        self, data: Rows, rows: list[int], groups: list[list[Attempt]], size: int, step: int
    ) -> tuple[Tensor, Tensor, list[list[dict[str, Any]]]]:
        """For this rank's groups: the weighted total, (P, G); each source's value, (P, G, sources); and what was given
        to `log_extra`. NaN stands for "does not apply". Every rank must call this, and all get the same `Stop`.
        """
        attempts = [attempt for group in groups for attempt in group]
        batch = self._batch(data, rows, groups, size, step)
        batches = {f: self._for_math(attempts, batch) if f.spec == "math" else batch for f in self._functions}
        with stopping_together():
            self.give_up_on_a_signal()
            called = call_all(batches, self._timeout) if rows and batches else {}
            self.give_up_on_a_signal()
            scores = [s.score(batch) if isinstance(s, RewardModel) else called.get(s, Scores()) for s in self._sources]
        own = Scores([math.nan if attempt.reward is None else attempt.reward for attempt in attempts])
        scores += [own] * (len(self.names) - len(scores))
        by_source = torch.tensor([found.values for found in scores], dtype=torch.float64)
        by_source = by_source.view(len(scores), len(rows), size).permute(1, 2, 0)
        total = (by_source * self._weights).nansum(-1).masked_fill(by_source.isnan().all(-1), torch.nan)
        extras: list[dict[str, Any]] = [{} for _ in attempts]
        for found in scores:
            for joined, more in zip(extras, found.extras, strict=False):
                joined |= more
        logged = [
            (f"reward/{n}/{name}", v) for n, found in zip(self.names, scores, strict=True) for name, v in found.metrics
        ]
        unscored = [data.where(row) for row, values in zip(rows, total, strict=True) if values.isnan().any()]
        self._conclude(
            logged, unscored[:1], bool(total.isfinite().any()), [a.failure for a in attempts if a.failure][:1]
        )
        return total, by_source, [extras[start : start + size] for start in range(0, len(extras), size)]

    @staticmethod
    def give_up_on_a_signal() -> None:
        """The time to save may be short. The signal may also have ended a grader's helpers, so that it scores 0."""
        require(
            job.signalled_at is None or not job.rescue, "Stopped by a signal. The rollouts in progress are given up."
        )

    def _conclude(self, *found: Any) -> None:
        """From what each rank found: its metrics, a row without a reward, whether any had one, and an agent's error."""
        logged, unscored, scored, failures = zip(*distributed.gather(found), strict=True)
        by_name: dict[str, list[float]] = defaultdict(list)
        for name, value in chain(*logged):
            by_name[name] += [value] * math.isfinite(value)
        self.metrics = {name: statistics.fmean(values) for name, values in by_name.items() if values}
        if self._needs_own and not any(scored):  # asked of the first batch alone
            why = next(chain(*failures), f"{self.names[0]} returned no number")
            raise StopTogether(f"No episode got a reward: {why}\nHave it return one, or pass --reward.")
        self._needs_own = False
        if any(unscored) and not self._warned:
            self._warned, where = True, next(chain(*unscored))
            warn(
                f"No reward applied to a completion of {where}. Such completions get no advantage; see train/unscored."
            )

    def _source(self, spec: str) -> Function | RewardModel:
        if spec == "math":
            golds = [name for name in self._columns if column_key(name) in answers.GOLD_COLUMNS]
            return Function(spec, self._check_maths, golds)
        if spec.startswith("model:"):
            return RewardModel(spec)
        require(":" in spec.strip(":"), f"--reward {spec} is none of: {_KINDS}.")
        function, files = usercode.find("--reward", spec)
        return Function(spec, function, self._columns, files)

    def _batch(self, data: Rows, rows: list[int], groups: list[list[Attempt]], size: int, step: int) -> Batch:
        values: dict[str, list[Any]] = {name: [] for name in (*self._columns, *INPUTS)}
        for row, group in zip(rows, groups, strict=True):
            columns = data.columns(row)
            for attempt in group:
                inputs = attempt.prompt, attempt.completion, attempt.completion_ids
                given = columns | dict(zip(INPUTS, inputs, strict=True))
                given |= {} if attempt.environment is None else {"environments": attempt.environment}
                for name, column in values.items():
                    column.append(given.get(name))
        done, order = max(0, step - 1), self._order
        state = {"global_step": done, "max_steps": order.steps, "epoch": done / order.steps_per_epoch}
        state["num_train_epochs"] = math.ceil(order.steps / order.steps_per_epoch)
        state |= dict.fromkeys(("is_world_process_zero", "is_local_process_zero"), distributed.rank() == 0)
        return Batch(values, rows, [data.where(row) for row in rows], size, step, order.seed, state)

    def _for_math(self, attempts: list[Attempt], batch: Batch) -> Batch:
        """The last turn, unless that is no answer. With its start, if the prompt has that: a prefill, or <think>."""
        texts = []
        for attempt in attempts:
            *earlier, last = as_messages(attempt.prompt, "user") + as_messages(attempt.completion, "assistant")
            start = earlier[-1]["content"] if earlier[-1]["role"] == "assistant" and len(attempt.calls) <= 1 else ""
            rendered = self._chat.decode(list(attempt.calls[0][0]), True) if self._chat and not self._played else ""
            text = ("<think>" if answers.opens_reasoning(rendered, start) else start) + last["content"]
            texts.append("" if "tool_calls" in last else answers.stated_answer(text) if attempt.is_cut_off else text)
        return dataclasses.replace(batch, values=batch.values | {"completions": texts})

    def _check_maths(self, completions: list[str], **given: Any) -> list[float | None]:
        before = self._math.timeouts
        values = self._math(completions, **{n: v for n, v in given.items() if column_key(n) in answers.GOLD_COLUMNS})
        if late := self._math.timeouts - before:
            print(f"warning: {late} answer(s) took too long to check, and count as wrong.", file=sys.stderr)
        return values


def _check_golds(splits: list[Rows], alone: bool) -> None:
    """With other rewards beside `math`, a row without a gold is simply theirs."""
    unreadable, count = [], 0
    for split in splits:
        for row in range(len(split)):
            cell = answers.gold_cell(columns := split.columns(row))
            if cell is None and alone:
                raise Stop(
                    f'{split.where(row)}: --reward math needs a value in "answer" or "solution" (found: '
                    f"{', '.join(columns) or 'only the prompt'}). Fill it in, or pass --columns answer=YOUR_COLUMN."
                )
            count += cell is not None
            if cell is not None and answers.read_gold(cell) is None:
                unreadable.append(f"{split.where(row)}: {shorten(repr(cell), 80)}")
    require(count, '--reward math needs a column "answer" or "solution". Pass --columns answer=YOUR_COLUMN.')
    message = f"--reward math cannot read {len(unreadable):,} of {count:,} golds without a guess"
    shown = "".join(f"\n  {line}" for line in unreadable[:3])
    remedy = "\nWrite each as one value, or put it in \\boxed{}, or pass --columns answer=YOUR_COLUMN."
    require(2 * len(unreadable) <= count, f"{message}:{shown}{remedy}")
    if unreadable:
        warn(f"{message}, and gives their rows no score:{shown}{remedy}")
