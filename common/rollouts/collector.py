"""From rows to rollouts. A group is one coroutine: it runs its episodes side by side, and then scores them."""

import asyncio
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from common import distributed, memory
from common.data import Order, Rows
from common.data.images import store
from common.failure import StopTogether, as_stop, give_up_on_a_signal, release_with_the_run, stopping_together
from common.files.images import MENTION
from common.flags import Default, SamplingFlags
from common.kernels.decoding import release_threads
from common.messages import Stop
from common.model import Model
from common.model.selfcheck import self_check_with_an_image
from common.rollouts import loop
from common.rollouts.episodes import Rollout, as_episodes
from common.rollouts.loglines import log_lines
from common.rollouts.ranks import claim_indices, share_rollouts
from common.rollouts.rewards import Rewards, ScoredGroup
from common.rollouts.sampling import Engine, Reply, Request, Sampler
from common.rollouts.tasks import Task
from common.rollouts.trajectory import EpisodeSeed, Trajectory

T = TypeVar("T")
_CLOSING_SECONDS = 5  # how long environments get to close when a run stops. It is short, as the run has yet to save
_submissions = itertools.count()  # shared by all collectors, because each number names a counter that lasts the job


@dataclass
class PendingRollouts:
    """Rows whose episodes have been submitted but not yet collected."""

    data: Rows
    rows: list[int]
    count: int  # episodes for each row
    step: int
    new_tokens: int | None
    sampling: dict[str, Any]  # overrides for the fields of each `Request`
    sampled_at: float = 0.0  # when this rank's latest episode ended
    groups: Future[dict[int, ScoredGroup]] = field(init=False)  # this rank's groups, by their index in `rows`


class Collector:
    """Gives every rank the rollouts of all ranks, so every rank must make the same calls.

    Token ids and log-probs go only to the rank that trains on them, in its pack, unless a script sets `tokens_to_all`.
    """

    def __init__(
        self,
        sampler: Sampler | Engine,
        task: Task,
        rewards: Rewards,
        data: Rows,
        order: Order,
        args: SamplingFlags,
        tokens_to_all: bool = False,
    ) -> None:
        self._sampler = sampler
        self._task = task
        self._rewards = rewards
        self._data = data
        self._order = order
        self._args = args
        self._tokens_to_all = tokens_to_all or distributed.world() == 1
        self._inflight_updates = args.inflight_updates
        self._pending_by_step: dict[int, PendingRollouts] = {}
        self._running: set[asyncio.Task[Any]] = set()  # one task for each group whose episodes are running
        self._may_start = asyncio.Event()
        self._may_start.set()
        self._deferred_stop: StopTogether | None = None  # from `publish`, for the next `collect` to raise
        self._seconds: dict[str, float] = defaultdict(float)
        self._policy: Model | None = None  # from `publish`
        self._images_of_lines: list[list[store.Image | None]] = []
        self._is_closed = False
        release_with_the_run(self.close)

    def collect_step(self, step: int) -> list[Rollout]:
        """Return the groups of a training step. This also starts the groups of the next --max-staleness steps."""
        self.reset_perf()
        last_step = min(step + self._args.max_staleness, self._order.steps)
        for upcoming in range(step, last_step + 1):
            if upcoming not in self._pending_by_step:
                rows = self._order.rows(upcoming)
                self._pending_by_step[upcoming] = self.submit(self._data, rows, self._args.group_size, upcoming)
        return self.collect(self._pending_by_step.pop(step))

    def submit(
        self, data: Rows, rows: list[int], count: int, step: int, new_tokens: int | None = None, **sampling: Any
    ) -> PendingRollouts:
        """Start `count` episodes of each row. Their randomness comes from (seed, step, row, episode).

        An evaluation passes `sampling`, which may override greedy, temperature and top_p.
        """
        pending = PendingRollouts(data, rows, count, step, new_tokens, sampling)
        groups_that_fit = self._max_concurrent_episodes() // count
        concurrency = distributed.min_over_ranks(max(1, min(len(rows), groups_that_fit)))
        group_indices = claim_indices(f"rollouts/{next(_submissions)}", len(rows), concurrency)
        pending.groups = loop.start(self._run_groups(pending, group_indices, concurrency))
        return pending

    def collect(self, pending: PendingRollouts) -> list[Rollout]:
        """Wait for the submitted rows, and return a rollout for each, in their order."""
        if self._deferred_stop:
            raise self._deferred_stop
        began = time.perf_counter()
        release_threads()  # the sampler's thread has the cores now
        with memory.phase("sampling"):
            groups = self._wait_for_all_ranks(pending.groups)
        with stopping_together():
            self._rewards.add_model_scores(list(groups.values()), pending.step)
        local = {index: self._as_rollout(group, pending.data) for index, group in groups.items()}
        rollouts = share_rollouts(local, self._tokens_to_all)
        self._check_first_image(any(rollout.images for rollout in local.values()))

        _check_model_was_called(rollouts, pending.step)
        _check_default_token_limit(rollouts, pending.step, pending.new_tokens or self._args.max_new_tokens)
        self._rewards.check(rollouts, pending.data)

        sampling_ended = max(began, pending.sampled_at)
        self._seconds["generate"] += sampling_ended - began
        self._seconds["score"] += time.perf_counter() - sampling_ended
        return rollouts

    def publish(self, policy: Model, step: int) -> None:
        """Give the sampler the weights of `step`. With --no-inflight-updates, running episodes end first.

        If they fail, the next `collect` raises the error. By then the script has logged its step, which can be saved.
        """
        self._policy = policy
        if self._inflight_updates:
            self._sampler.refresh(policy, step)
            return
        if isinstance(self._sampler, Engine):  # a server that fails meanwhile is sent the policy as it is now
            self._sampler.version = step
        began = time.perf_counter()
        try:
            self._wait_for_all_ranks(loop.start(self._drain_episodes()))
        except StopTogether as stop:
            self._deferred_stop = stop
            return
        self._seconds["generate"] += time.perf_counter() - began
        self._sampler.refresh(policy, step)
        loop.run(self._resume_episodes())

    def lending_memory(self, policy: Model) -> AbstractContextManager[None]:
        """A context in which a forward pass has the memory that it has in a training step. Every rank must enter."""
        return self._sampler.lending_memory(policy) if isinstance(self._sampler, Sampler) else nullcontext()

    def lines(self, rollouts: list[Rollout]) -> list[dict[str, Any]]:
        """Gather the lines for `Run.log_episodes`: each episode's text, its reward and each source's reward."""
        local_lines = [rollout.lines for rollout in rollouts]
        images = [store.find_if_known(digest) for digest in set(MENTION.findall(str(local_lines)))]
        by_rank, images_by_rank = zip(*distributed.gather((local_lines, images)), strict=True)
        self._images_of_lines = list(images_by_rank)  # which stay in the store, so that the run can keep small copies
        lines = []
        for copies in zip(*by_rank, strict=True):
            lines += max(copies, key=len)  # only the rank that ran a group has its lines
        return lines

    def close(self) -> None:
        """Close the sampler and the environments that were kept for reuse. Episodes of later steps are cancelled."""
        if self._is_closed:
            return
        self._is_closed = True
        self._cancel_later_steps()
        self._sampler.close()
        loop.run(self._task.close())

    def reset_perf(self) -> None:
        self._seconds.clear()
        self._sampler.most_at_once = 0

    def perf(self) -> dict[str, float]:
        """This step's time in `collect` so far, and the most sequences that this rank has sampled at once in it."""
        seconds = self._seconds | {"sync": self._sampler.sync_seconds}
        metrics = {f"perf/{name}_seconds": value for name, value in seconds.items()}
        return metrics | {"perf/concurrent_sequences": self._sampler.most_at_once}

    def _check_first_image(self, has_images: bool) -> None:
        """Whether the user's code returns images shows only when it does. The self-check then runs before training."""
        policy = self._policy
        if self._task.is_one_turn or not policy or not policy.vision or policy.vision.is_checked:
            return
        if distributed.any_rank(has_images):
            self_check_with_an_image(policy)

    async def _run_groups(
        self, pending: PendingRollouts, group_indices: Iterator[int], concurrency: int
    ) -> dict[int, ScoredGroup]:
        """Run this rank's groups, `concurrency` at a time. Each of `group_indices` is an index into `pending.rows`."""
        slots = asyncio.Semaphore(concurrency)
        tasks = {}
        try:
            async with asyncio.TaskGroup() as running:
                while True:
                    await slots.acquire()  # before an index is claimed, because another rank may have room sooner
                    index = next(group_indices, None)
                    if index is None:
                        break
                    tasks[index] = running.create_task(self._run_group(pending, pending.rows[index], slots))
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return {index: tasks[index].result() for index in sorted(tasks)}

    async def _run_group(self, pending: PendingRollouts, row: int, slots: asyncio.Semaphore) -> ScoredGroup:
        """Sample and score one group. Without environments, its slot goes to the next group before scoring starts."""
        group = await self._run_episodes(pending, row)
        pending.sampled_at = time.perf_counter()
        if not self._task.environments:
            slots.release()
        scored = await self._rewards.score(pending.data, row, group, pending.step)
        await self._task.end(group)
        if self._task.environments:  # their instances were in use until now
            slots.release()
        return scored

    async def _run_episodes(self, pending: PendingRollouts, row: int) -> list[Trajectory]:
        """Run a row's episodes side by side. Without in-flight updates, retry if an episode mixed weights."""
        sample = partial(self._sample, pending.sampling)
        seeds = [EpisodeSeed(self._args.seed, pending.step, row, episode) for episode in range(pending.count)]
        while True:
            while not self._may_start.is_set():  # it may be cleared again before this task wakes
                await self._may_start.wait()
            group = [self._task.begin(pending.data, seed, sample, pending.new_tokens) for seed in seeds]
            episodes = (self._task.run(trajectory, pending.data) for trajectory in group)
            running = asyncio.create_task(loop.together(episodes))
            self._running.add(running)
            running.add_done_callback(self._running.discard)
            await running
            if self._inflight_updates or not any(trajectory.mixes_versions for trajectory in group):
                return group
            await self._task.end(group)  # a server failed while the episodes drained, and now has later weights

    async def _drain_episodes(self) -> None:
        """Let no new group start, and wait for the running ones."""
        self._may_start.clear()
        if self._running:
            await asyncio.wait(self._running)

    async def _resume_episodes(self) -> None:
        self._may_start.set()

    async def _sample(self, sampling: dict[str, Any], request: Request) -> Reply:
        return await self._sampler.sample(request._replace(**sampling))

    def _wait_for_all_ranks(self, future: Future[T]) -> T:
        """Return this rank's result once all have theirs. Ranks poll in lockstep, to stop or resend weights as one."""
        while True:
            is_done, problem = _poll(future)
            rank_counts = torch.tensor([not is_done, problem is not None, bool(self._sampler.fault)], dtype=torch.int)
            try:
                summed = distributed.start_sum(rank_counts)  # in place, over all ranks
                loop.main_thread.serve(until=summed)
            except Stop as error:
                problem = problem or error
            summed.result()
            unfinished_ranks, stopping_ranks, faulty_ranks = rank_counts.tolist()
            if stopping_ranks:
                future.cancel()
                self._stop_together(problem)
            if not unfinished_ranks:
                return future.result()
            if faulty_ranks:  # a vLLM server has failed for some rank
                self._sampler.recover()

    def _stop_together(self, problem: Stop | None) -> None:
        """Give up all episodes, and raise on every rank. `problem` is this rank's, if it has one."""
        self._cancel_later_steps()
        self._sampler.pause()
        with suppress(Stop):
            loop.main_thread.serve(until=loop.start(self._task.close()), seconds=_CLOSING_SECONDS)
        with stopping_together():
            if problem:
                raise problem

    def _cancel_later_steps(self) -> None:
        for pending in self._pending_by_step.values():
            pending.groups.cancel()

    def _max_concurrent_episodes(self) -> int:
        """The most episodes that this rank runs at once: as a rule, its share of a step.

        With the built-in sampler, it takes no more single turns than its cache holds, so other ranks can take the rest.
        """
        share_of_step = math.ceil(self._args.batch_size / distributed.world()) * self._args.group_size
        if not self._task.is_one_turn or isinstance(self._sampler, Engine):
            return share_of_step
        if distributed.world() == 1:
            return 2**31  # no limit, as there is no other rank
        return min(share_of_step, self._sampler.capacity)

    def _as_rollout(self, group: ScoredGroup, data: Rows) -> Rollout:
        row = group.inputs.row
        totals = self._rewards.totals(group)
        source = data.source_of(row)
        environment = group.trajectories[0].played_in

        origin: dict[str, Any] = {"row": row, "where": group.inputs.where, "source": source}
        if self._task.environments:
            origin["environment"] = environment
        lines = log_lines(group, totals, origin, self._task.is_one_turn)

        # Metrics are also logged by data source and by environment, where there are several.
        parts = []
        if len(data.names) > 1:
            parts.append(source)
        if len(self._task.environments) > 1:
            parts.append(environment)

        failures = (f"{episode.failure} ({episode.where})" for episode in group.trajectories if episode.failure)
        prompt, episodes = as_episodes(group.trajectories, totals.failed)
        return Rollout(
            row,
            prompt,
            episodes,
            rewards=totals.total,
            by_source=totals.by_source,
            task_rewards=totals.task,
            has_task_reward=totals.has_task_reward,
            lowest_reward=totals.lowest,
            parts=parts,
            logged=self._rewards.logged(group),
            failure=next(failures, ""),
            lines=lines,
            images=list({image for trajectory in group.trajectories for image in trajectory.images}),
        )


def _poll(future: Future[Any]) -> tuple[bool, Stop | None]:
    """Serve blocking calls for one tick. Return whether the future has succeeded, and any reason to stop the run."""
    try:
        give_up_on_a_signal()
        loop.main_thread.serve(until=future, seconds=loop.TICK)
        give_up_on_a_signal()  # a signal may also have ended the processes that grade
        if not future.done():
            return False, None
        future.result()
        return True, None
    except Exception as error:
        if memory.is_out_of_memory(error):
            raise
        return False, as_stop(error)


def _check_model_was_called(rollouts: list[Rollout], step: int) -> None:
    if any(episode.turns for rollout in rollouts for episode in rollout.episodes):
        return
    any_failure = max(rollout.failure for rollout in rollouts)  # "" sorts first, so this picks a message if any exists
    failure = any_failure or "The agent returned without a call"
    when = f"Step {step}" if step else "Evaluation"
    raise StopTogether(
        f"{when}: no episode got a reply from the model. {failure}\nIt must send its calls to `base_url`."
    )


def _check_default_token_limit(rollouts: list[Rollout], step: int, limit: int) -> None:
    """Stop if the default limit cuts off over half of the first batch. Training on would teach the model to hurry."""
    episodes = [episode for rollout in rollouts for episode in rollout.episodes]
    # Step 0 is any evaluation, so the weights must also be the untrained ones, of version 0.
    is_first_batch = step <= 1 and min(episode.version for episode in episodes) == 0
    cut_off = sum(episode.truncated for episode in episodes)
    if isinstance(limit, Default) and is_first_batch and 2 * cut_off > len(episodes):
        raise StopTogether(
            f"The default --max-new-tokens of {limit} cuts off {cut_off} of the first {len(episodes)} episodes, "
            f"so nothing was trained. Raise it, or pass --max-new-tokens {limit} if that is what you want."
        )
