"""Scores completions with the sources that --reward names: `math`, Python functions, and reward models."""

import dataclasses
import math
import statistics
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from common import distributed, memory
from common.data import Chat, Order, Rows
from common.data.turns import as_messages
from common.data.values import column_key
from common.failure import job, stopping_together
from common.messages import Stop, require, say, shorten, warn
from common.rollouts import answers, usercode
from common.rollouts.functions import INPUTS, Batch, Function, Scores, call_all
from common.rollouts.math_reward import MathReward
from common.rollouts.reward_model import RewardModel

_KINDS = "math, FILE.py:FUNCTION, MODULE:FUNCTION or model:NAME_OR_DIR"


class Rewards:
    """Making one checks every source against the data. Reward models get their weights in `load_models`.

    Unless they are `needed` there may be none, and then no completion has a reward. `timeout` is the seconds that the
    functions have for one call of `score`. The first release's scripts pass the number of steps as `order`.
    """

    def __init__(
        self,
        specs: list[str],
        weights: list[float],
        chat: Chat,
        data: list[Rows],
        order: Order | int = 0,
        needed: bool = True,
        timeout: float = 1800,
    ) -> None:
        require(specs or not needed, f"--reward needs a value: {_KINDS}.")
        require(
            len(weights) in (0, len(specs)) and all(map(math.isfinite, weights)) and (any(weights) or not weights),
            f"--reward-weights needs one finite number for each of the {len(specs)} rewards, not all 0, "
            f"but got {weights}.",
        )
        require(
            distributed.world() == 1 or timeout < distributed.PATIENCE - 120,
            f"--reward-timeout must stay two minutes under {distributed.PATIENCE} s, which is how long ranks wait.",
        )
        self._chat, self._weights = chat, torch.tensor(weights or [1.0] * len(specs), dtype=torch.float64)
        self._order, self._timeout = order if isinstance(order, Order) else Order(1, 1, 0, max_steps=order), timeout
        self._columns = list(
            dict.fromkeys(name for rows in data for row in range(len(rows)) for name in rows.columns(row))
        )
        for name in set(self._columns).intersection(INPUTS):
            raise Stop(
                f'The data has a column "{name}", but reward functions get their input under that name. Rename it.'
            )
        if "math" in specs:
            _check_golds(data, alone=len(specs) == 1)
        self._math = MathReward()
        self._sources = [self._source(spec) for spec in specs]
        self._functions = [source for source in self._sources if isinstance(source, Function)]
        names = [source.name for source in self._sources]
        self.names = [
            name if names.count(name) == 1 else f"{name}_{names[: i + 1].count(name)}" for i, name in enumerate(names)
        ]
        self.files = list(dict.fromkeys(path for function in self._functions for path in function.files))
        self.fingerprints = {s.spec: s.source.fingerprint for s in self._sources if isinstance(s, RewardModel)}
        self.metrics: dict[str, float] = {}
        """The means of what the functions gave `log_metric` in the last call of `score`, as reward/FUNCTION/NAME."""
        self.extras: dict[int, list[dict[str, Any]]] = {}
        """By row, for each completion: what they gave `log_extra` in this step."""
        self._step, self._warned = 0, not specs
        read = {name for function in self._functions for name in function.accepted}
        if unread := [
            name for name in dict.fromkeys(n for rows in data for n in rows.unused_columns) if name not in read
        ]:
            say(f"no reward reads these columns: {', '.join(unread)}")

    def load_models(self, dtype: torch.dtype, pack_tokens: int | None = None) -> None:
        for source in self._sources:
            if isinstance(source, RewardModel):
                source.load(dtype, pack_tokens)

    @memory.phase("scoring")
    def score(
        self, data: Rows, rows: list[int], completions: list[list[list[int]]], step: int
    ) -> tuple[Tensor, Tensor]:
        """The weighted total, (P, G), and each source's value, (P, G, sources). NaN stands for "does not apply".

        All ranks pass the same arguments and get the same result, or the same `Stop`. Each scores some of the groups.
        """
        rank, world, size = distributed.rank(), distributed.world(), len(completions[0])
        batch = self._batch(data, rows[rank::world], completions[rank::world], size, step)
        batches = {f: self._for_math(data, batch) if f.spec == "math" else batch for f in self._functions}
        with stopping_together():
            self._distrust_after_a_signal()
            mine = call_all(batches, self._timeout) if batch.rows and batches else {}
            self._distrust_after_a_signal()
        scores = distributed.gather([mine.get(source, Scores()) for source in self._sources])  # type: ignore[arg-type]

        by_source = torch.zeros(len(rows), size, len(self._sources), dtype=torch.float64)
        for index, source in enumerate(self._sources):
            for owner, of_rank in enumerate(scores if isinstance(source, Function) else ()):
                by_source[owner::world, :, index] = torch.tensor(of_rank[index].values, dtype=torch.float64).view(
                    -1, size
                )
            if isinstance(source, RewardModel):
                by_source[..., index] = source.score(batch)
        self._keep_what_was_logged(scores, rows, size, step)
        total = (by_source * self._weights).nansum(-1).masked_fill(by_source.isnan().all(-1), torch.nan)
        if total.isnan().any() and not self._warned:
            self._warned = True
            where = data.where(rows[int(total.isnan().any(-1).int().argmax())])
            warn(
                f"No reward applied to a completion of {where}. Such completions get no advantage; see train/unscored."
            )
        return total, by_source

    def _distrust_after_a_signal(self) -> None:
        """It may have ended a function's helpers too, and a grader whose tests were killed scores 0."""
        exposed = job.rescue and any(function.spec != "math" for function in self._functions)
        require(job.signalled_at is None or not exposed, "Stopped by a signal. The rollouts in progress are given up.")

    def _source(self, spec: str) -> Function | RewardModel:
        if spec == "math":
            golds = [name for name in self._columns if column_key(name) in answers.GOLD_COLUMNS]
            return Function(spec, self._check_maths, golds)
        if spec.startswith("model:"):
            return RewardModel(spec)
        require(":" in spec.strip(":"), f"--reward {spec} is none of: {_KINDS}.")
        function, files = usercode.find("--reward", spec)
        return Function(spec, function, self._columns, files)

    def _batch(self, data: Rows, rows: list[int], completions: list[list[list[int]]], size: int, step: int) -> Batch:
        values: dict[str, list[Any]] = {name: [] for name in (*self._columns, *INPUTS)}
        for row, group in zip(rows, completions, strict=True):
            prompt, columns = data.prompt(row), data.columns(row)
            for ids in group:
                text = self._chat.decode(ids[:-1] if ids[-1] in self._chat.stop_ids else ids)
                completion = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
                given = columns | {"prompts": prompt, "completions": completion, "completion_ids": ids}
                for name, column in values.items():
                    column.append(given.get(name))
        done, order = max(0, step - 1), self._order
        state = {"global_step": done, "max_steps": order.steps, "epoch": done / order.steps_per_epoch}
        state["num_train_epochs"] = math.ceil(order.steps / order.steps_per_epoch)
        state |= dict.fromkeys(("is_world_process_zero", "is_local_process_zero"), distributed.rank() == 0)
        return Batch(values, rows, [data.where(row) for row in rows], size, step, order.seed, state)

    def _for_math(self, data: Rows, batch: Batch) -> Batch:
        """Each completion with the start of its turn, if the prompt has that: a prefill, or an open <think>."""
        texts = []
        for group, (prompt, _) in zip(batch.groups(), data.groups(batch.rows), strict=True):
            last = as_messages(group.values["prompts"][0], "user")[-1]
            start = last["content"] if last["role"] == "assistant" else ""
            start = "<think>" if answers.opens_reasoning(self._chat.decode(prompt, special=True), start) else start
            texts += [start + as_messages(text, "")[0]["content"] for text in group.values["completions"]]
        return dataclasses.replace(batch, values=batch.values | {"completions": texts})

    def _check_maths(self, completions: list[str], **given: Any) -> list[float | None]:
        before = self._math.timeouts
        values = self._math(completions, **{n: v for n, v in given.items() if column_key(n) in answers.GOLD_COLUMNS})
        if late := self._math.timeouts - before:
            print(f"warning: {late} answer(s) took too long to check, and count as wrong.", file=sys.stderr)
        return values

    def _keep_what_was_logged(self, scores: list[list[Scores]], rows: list[int], size: int, step: int) -> None:
        logged: dict[str, list[float]] = defaultdict(list)
        earlier = self.extras if step == self._step else {}
        self._step, self.extras = step, earlier | {row: [{} for _ in range(size)] for row in rows}
        for owner, of_rank in enumerate(scores):
            for source, found in zip(self.names, of_rank, strict=True):
                for name, value in found.metrics:
                    logged[f"reward/{source}/{name}"] += [value] * math.isfinite(value)
                for index, extras in enumerate(found.extras):
                    self.extras[rows[owner :: len(scores)][index // size]][index % size] |= extras
        self.metrics = {name: statistics.fmean(values) for name, values in logged.items() if values}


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
