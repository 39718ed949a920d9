"""From rows to rollouts. A group is one coroutine: it runs its episodes side by side, scores them, and hands over."""

import asyncio
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from common import distributed, memory
from common.data import Order, Rows
from common.failure import StopTogether, as_stop, give_up_on_a_signal, stopping_together
from common.kernels.cpu import native
from common.messages import Stop
from common.model import Model
from common.rollouts import loop
from common.rollouts.episodes import Rollout, as_episodes, as_line
from common.rollouts.rewards import Rewards, ScoredGroup
from common.rollouts.sampling import Engine, Reply, Request, Sampler
from common.rollouts.tasks import Task
from common.rollouts.trajectory import EpisodeSeed, Trajectory

T = TypeVar("T")
_CLOSING_SECONDS = 5  # that environments have when a run stops. It has yet to save
_submissions = itertools.count()  # of all collectors, because each names a counter that lasts as long as the job


class CollectorFlags(Protocol):
    seed: int
    batch_size: int
    group_size: int
    max_staleness: int


@dataclass
class PendingRollouts:
    """Some rows whose episodes have been asked for."""

    data: Rows
    rows: list[int]
    count: int  # episodes of each
    step: int
    new_tokens: int | None
    sampling: dict[str, Any]  # fields of each `Request`
    sampled_at: float = 0.0  # when this rank's latest episode ended
    groups: Future[dict[int, ScoredGroup]] = field(init=False)  # this rank's, by their index in `rows`


class Collector:
    """Gives every rank the rollouts of all ranks, so every rank must make the same calls.

    Their ids and log-probs go only to the rank that trains on them, in its pack, unless a script needs `tokens_to_all`.
    """

    def __init__(
        self,
        sampler: Sampler | Engine,
        task: Task,
        rewards: Rewards,
        data: Rows,
        order: Order,
        args: CollectorFlags,
        tokens_to_all: bool = False,
    ) -> None:
        self._tokens_to_all = tokens_to_all or distributed.world() == 1
        self._sampler, self._task, self._rewards = sampler, task, rewards
        self._data, self._order, self._args = data, order, args
        self._by_step: dict[int, PendingRollouts] = {}
        self._updates_in_flight = getattr(args, "inflight_updates", True)
        self._running: set[asyncio.Task[Any]] = set()  # the episodes of each group
        self._may_start = asyncio.Event()
        self._may_start.set()
        self._stop: StopTogether | None = None
        self._seconds: dict[str, float] = defaultdict(float)

    def collect_step(self, step: int) -> list[Rollout]:
        """The groups of a training step. This also starts those of the next --max-staleness steps."""
        self.reset_perf()
        for later in range(step, min(step + self._args.max_staleness, self._order.steps) + 1):
            if later not in self._by_step:
                self._by_step[later] = self.submit(self._data, self._order.rows(later), self._args.group_size, later)
        return self.collect(self._by_step.pop(step))

    def submit(
        self, data: Rows, rows: list[int], count: int, step: int, new_tokens: int | None = None, **sampling: Any
    ) -> PendingRollouts:
        """Start `count` episodes of each row. Their randomness comes from (seed, step, row, episode).

        `sampling` is for an evaluation: greedy, temperature and top_p.
        """
        pending = PendingRollouts(data, rows, count, step, new_tokens, sampling)
        at_once = distributed.min_over_ranks(max(1, min(len(rows), self._room() // count)))
        indices = _shared_out(f"rollouts/{next(_submissions)}", len(rows), at_once)
        pending.groups = loop.start(self._run_groups(pending, indices, at_once))
        return pending

    def collect(self, pending: PendingRollouts) -> list[Rollout]:
        if self._stop:
            raise self._stop
        began = time.perf_counter()
        native.release_threads()  # the sampler's thread has the cores now
        with memory.phase("sampling"):
            groups = self._wait(pending.groups)
        with stopping_together():
            self._rewards.add_model_scores(list(groups.values()), pending.step)
        worst = self._rewards.update_worst(list(groups.values()), is_evaluation=pending.step == 0)
        mine = {index: self._as_rollout(group, pending.data, worst) for index, group in groups.items()}
        rollouts = share_rollouts(mine, self._tokens_to_all)
        if not any(episode.turns for rollout in rollouts for episode in rollout.episodes):
            failure = max(rollout.failure for rollout in rollouts) or "The agent returned without a call"
            when = f"Step {pending.step}" if pending.step else "Evaluation"
            raise StopTogether(
                f"{when}: no episode got a reply from the model. {failure}\nIt must send its calls to `base_url`."
            )
        self._rewards.check(rollouts, pending.data)
        sampled = max(began, pending.sampled_at)
        self._seconds["generate"] += sampled - began
        self._seconds["score"] += time.perf_counter() - sampled
        return rollouts

    def publish(self, policy: Model, step: int) -> None:
        """Give the sampler the weights of `step`. With --no-inflight-updates, running episodes end first.

        A failure meanwhile waits for the next `collect`. By then the script has logged its step, which can so be saved.
        """
        if self._updates_in_flight:
            return self._sampler.refresh(policy, step)
        if isinstance(self._sampler, Engine):  # a server that fails meanwhile is sent the policy as it is now
            self._sampler.version = step
        began = time.perf_counter()
        try:
            self._wait(loop.start(self._let_episodes_end()))
        except StopTogether as stop:
            self._stop = stop
            return
        self._seconds["generate"] += time.perf_counter() - began
        self._sampler.refresh(policy, step)
        loop.run(self._let_episodes_start())

    def lines(self, rollouts: list[Rollout]) -> list[dict[str, Any]]:
        """For `Run.log_episodes`: each episode's text, its reward and each source's."""
        by_rank = distributed.gather([rollout.lines for rollout in rollouts])
        return [line for copies in zip(*by_rank, strict=True) for line in max(copies, key=len)]

    def close(self) -> None:
        """The sampler, and the environments that were kept for reuse. Episodes of later steps are given up."""
        self._cancel_later_steps()
        self._sampler.close()
        loop.run(self._task.close())

    def reset_perf(self) -> None:
        self._seconds.clear()
        self._sampler.most_at_once = 0

    def perf(self) -> dict[str, float]:
        """Since this step began: the time spent in `collect`, and the most sequences that this rank sampled at once."""
        seconds = self._seconds | {"sync": self._sampler.sync_seconds}
        metrics = {f"perf/{name}_seconds": value for name, value in seconds.items()}
        return metrics | {"perf/concurrent_sequences": self._sampler.most_at_once}

    async def _run_groups(
        self, pending: PendingRollouts, indices: Iterator[int], at_once: int
    ) -> dict[int, ScoredGroup]:
        """A group makes room for the next when its episodes have ended, and is scored meanwhile."""
        room, tasks = asyncio.Semaphore(at_once), {}
        try:
            async with asyncio.TaskGroup() as running:
                while await room.acquire() and (index := next(indices, None)) is not None:
                    tasks[index] = running.create_task(self._run_group(pending, pending.rows[index], room))
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return {index: tasks[index].result() for index in sorted(tasks)}

    async def _run_group(self, pending: PendingRollouts, row: int, room: asyncio.Semaphore) -> ScoredGroup:
        group = await self._run_episodes(pending, row)
        pending.sampled_at = time.perf_counter()
        if not self._task.environments:
            room.release()
        scored = await self._rewards.score(pending.data, row, group, pending.step)
        await self._task.end(group)
        if self._task.environments:  # they are in use until now
            room.release()
        return scored

    async def _run_episodes(self, pending: PendingRollouts, row: int) -> list[Trajectory]:
        while True:
            while not self._may_start.is_set():
                await self._may_start.wait()
            sample = partial(self._sample, pending.sampling)
            seeds = [EpisodeSeed(self._args.seed, pending.step, row, episode) for episode in range(pending.count)]
            group = [self._task.begin(pending.data, seed, sample, pending.new_tokens) for seed in seeds]
            running = asyncio.create_task(loop.together(self._task.run(each, pending.data) for each in group))
            self._running.add(running)
            running.add_done_callback(self._running.discard)
            await running
            if self._updates_in_flight or all(len({call.reply.version for call in each.calls}) < 2 for each in group):
                return group
            await self._task.end(group)  # a server failed while they were awaited, and now has later weights

    async def _let_episodes_end(self) -> None:
        self._may_start.clear()
        if self._running:
            await asyncio.wait(self._running)

    async def _let_episodes_start(self) -> None:
        self._may_start.set()

    async def _sample(self, sampling: dict[str, Any], request: Request) -> Reply:
        return await self._sampler.sample(request._replace(**sampling))

    def _wait(self, mine: Future[T]) -> T:
        """Until all ranks have their result. They go round together, so that they can stop or resend weights as one."""
        while True:
            problem: Stop | None = None
            try:
                give_up_on_a_signal()
                loop.main_thread.serve(until=mine, seconds=loop.TICK)
                give_up_on_a_signal()  # it may also have ended the processes that grade
                if is_done := mine.done():
                    mine.result()
            except Exception as error:
                if memory.is_out_of_memory(error):
                    raise
                problem, is_done = as_stop(error), False
            counts = torch.tensor([not is_done, problem is not None, bool(self._sampler.fault)], dtype=torch.int)
            try:
                loop.main_thread.serve(until=(summed := distributed.start_sum(counts)))
            except Stop as error:
                problem = problem or error
            summed.result()
            unfinished, stopping, faults = counts.tolist()
            if stopping:
                mine.cancel()
                self._cancel_later_steps()
                self._sampler.pause()
                with suppress(Stop):
                    loop.main_thread.serve(until=loop.start(self._task.close()), seconds=_CLOSING_SECONDS)
                with stopping_together():
                    if problem:
                        raise problem
            if not unfinished:
                return mine.result()
            if faults:
                self._sampler.recover()

    def _cancel_later_steps(self) -> None:
        for pending in self._by_step.values():
            pending.groups.cancel()

    def _room(self) -> int:
        """In episodes. A rank takes no more single turns than its cache holds, so that the others can take the rest."""
        step = math.ceil(self._args.batch_size / distributed.world()) * self._args.group_size
        if not self._task.is_one_turn or isinstance(self._sampler, Engine):
            return step
        return 2**31 if distributed.world() == 1 else min(step, self._sampler.capacity)

    def _as_rollout(self, group: ScoredGroup, data: Rows, worst: Tensor) -> Rollout:
        row, totals, first = group.inputs.row, self._rewards.totals(group, worst), group.trajectories[0]
        origin: dict[str, Any] = {"row": row, "where": group.inputs.where, "source": data.source_of(row)}
        origin |= {"environment": first.played_in} if self._task.environments else {}
        values = {"reward": totals.total} | {f"reward/{name}": own for name, own in totals.by_source.items()}
        lines = [
            origin
            | as_line(trajectory, self._task.is_one_turn, extras)
            | {name: None if own[index].isnan() else own[index].item() for name, own in values.items()}
            for index, (trajectory, extras) in enumerate(zip(group.trajectories, group.extras, strict=True))
        ]
        parts = {origin["source"]: len(data.names), first.played_in: len(self._task.environments)}
        prompt, episodes = as_episodes(group.trajectories, totals.failed)
        return Rollout(
            row,
            prompt,
            episodes,
            rewards=totals.total,
            by_source=totals.by_source,
            task_rewards=totals.task,
            parts=[name for name, of_its_kind in parts.items() if of_its_kind > 1],
            logged=self._rewards.logged(group),
            failure=next((f"{each.failure} ({each.where})" for each in group.trajectories if each.failure), ""),
            lines=lines,
        )


def share_rollouts(mine: dict[int, Rollout], with_tokens: bool) -> list[Rollout]:
    """Those of all ranks, in the order of their keys."""
    sent = mine
    if not with_tokens:
        mine = {index: rollout.owned_by(distributed.rank()) for index, rollout in mine.items()}
        sent = {index: rollout.without_tokens() for index, rollout in mine.items()}
    shares = distributed.gather({index: rollout._replace(lines=[]) for index, rollout in sent.items()})
    everyone = {index: rollout for share in [*shares, mine] for index, rollout in share.items()}
    return [everyone[index] for index in sorted(everyone)]


def _shared_out(name: str, count: int, at_once: int) -> Iterator[int]:
    """This rank's indices. Its first `at_once` are fixed, so timing moves nothing when they all fit.

    The rest go to whichever rank has room, through one counter: a request for each, and one more for each rank.
    """
    rank, world = distributed.rank(), distributed.world()
    fixed = min(count, at_once * world)
    yield from range(rank, fixed, world)
    while fixed < count and (index := fixed + distributed.count(name, 1) - 1) < count:
        yield index
