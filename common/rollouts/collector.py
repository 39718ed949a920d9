"""Runs a batch's episodes over all ranks, scores each group where it ran, and gives every rank the result."""

import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from common import distributed
from common.data import Rows
from common.failure import stopping_together
from common.messages import require
from common.rollouts.attempts import Attempt
from common.rollouts.draws import Reply, Request
from common.rollouts.engine import Engine
from common.rollouts.episodes import Rollout, as_episodes, as_line
from common.rollouts.player import Player
from common.rollouts.rewards import Rewards
from common.rollouts.sampler import Sampler


@dataclass
class Ticket:
    """Some rows whose episodes have been asked for."""

    data: Rows
    rows: list[int]
    count: int
    step: int
    greedy: bool
    claims: Iterator[int]  # indices into `rows`, each of which is this rank's once it is drawn
    started: dict[int, list[Future[Attempt]]] = field(default_factory=dict)
    running: int = 0
    error: BaseException | None = None


class Collector:
    """`at_once` is the most episodes that one rank runs side by side. Every rank must make the same calls."""

    def __init__(self, sampler: Sampler | Engine, player: Player, scorer: Rewards, seed: int, at_once: int) -> None:
        self._sampler, self._player, self._scorer, self._seed, self._at_once = sampler, player, scorer, seed, at_once
        self._lock, self._numbers, self._running = threading.RLock(), itertools.count(), 0
        self._unclaimed: list[Ticket] = []
        self._seconds: dict[str, float] = defaultdict(float)

    def submit(self, data: Rows, rows: list[int], count: int, step: int, greedy: bool = False) -> Ticket:
        """Start `count` episodes of each row. Their randomness comes from (seed, step, row, episode)."""
        ticket = Ticket(data, rows, count, step, greedy, self._claims(next(self._numbers), len(rows), count))
        with self._lock:
            self._unclaimed.append(ticket)
            self._top_up()
        return ticket

    def collect(self, ticket: Ticket) -> list[Rollout]:
        began, source = time.perf_counter(), self._player.source
        with stopping_together():
            self._sampler.wait(lambda: self._is_done(ticket))
        sampled, indices = time.perf_counter(), sorted(ticket.started)
        groups = [[future.result() for future in ticket.started[index]] for index in indices]
        self._check(ticket, [attempt for group in groups for attempt in group])
        rows = [ticket.rows[index] for index in indices]
        totals, by_source, extras = self._scorer.judge(ticket.data, rows, groups, ticket.count, ticket.step)
        mine = zip(indices, map(as_episodes, groups), totals.numpy(), by_source.numpy(), strict=True)
        lines = {
            index: [_line(as_line(attempt, not source), more) for attempt, more in zip(group, own, strict=True)]
            for index, group, own in zip(indices, groups, extras, strict=True)
        }
        everyone = sorted(itertools.chain(*distributed.gather(list(mine))), key=lambda entry: entry[0])
        self._seconds["generate"] += sampled - began
        self._seconds["score"] += time.perf_counter() - sampled
        return [
            Rollout(ticket.rows[index], *played, torch.tensor(total), torch.tensor(each), lines.get(index, []))
            for index, played, total, each in everyone
        ]

    def lines(self, rollouts: list[Rollout]) -> list[dict[str, Any]]:
        """For `Run.log_episodes`: each episode's text, its reward and each source's. NaN becomes None."""
        found = []
        for rollout, *copies in zip(rollouts, *distributed.gather([each.lines for each in rollouts]), strict=True):
            values = torch.column_stack([rollout.rewards, rollout.by_source]).tolist()
            names = ["reward", *(f"reward/{name}" for name in self._scorer.names)]
            for line, own in zip(max(copies, key=len), values, strict=True):
                found.append(line | {n: None if math.isnan(v) else v for n, v in zip(names, own, strict=True)})
        return found

    def reset_perf(self) -> None:
        self._seconds.clear()
        self._sampler.most_at_once = 0

    def perf(self) -> dict[str, float]:
        """Since `reset_perf`: the time spent in `collect`, and the most sequences that this rank sampled at once."""
        seconds = self._seconds | {"sync": self._sampler.sync_seconds}
        metrics = {f"perf/{name}_seconds": value for name, value in seconds.items()}
        return metrics | {"perf/concurrent_sequences": self._sampler.most_at_once}

    def _check(self, ticket: Ticket, attempts: list[Attempt]) -> None:
        """An agent that gets nowhere is a mistake in the set-up, where one that sometimes fails is not."""
        reached = any(attempt.calls for attempt in attempts)
        failure = next((f"{a.failure} ({a.where})" for a in attempts if a.failure), "")
        reached_by_rank, failures = zip(*distributed.gather((reached, failure)), strict=True)
        with stopping_together():
            require(
                any(reached_by_rank),
                f"{f'Step {ticket.step}' if ticket.step else 'Evaluation'}: no episode got a reply from the model. "
                f"{max(failures) or 'The agent returned without a call'}\nIt must send its calls to `base_url`.",
            )

    def _is_done(self, ticket: Ticket) -> bool:
        self._scorer.give_up_on_a_signal()
        with self._lock:
            if ticket.error:
                raise ticket.error
            return not ticket.running and not any(ticket is each for each in self._unclaimed)

    def _claims(self, number: int, count: int, size: int) -> Iterator[int]:
        """This rank's share, and then what is left of the shares of ranks that have begun and are slower."""
        rank, world = distributed.rank(), distributed.world()
        at_once = max(1, self._room() // size)  # taken in one go, so that timing moves nothing when all of it fits
        for owner in (other % world for other in range(rank, rank + world)):
            share, name = range(owner, count, world), f"rollouts/{number}/{owner}"
            if owner == rank:
                yield from share[: distributed.count(name, at_once)]
            if owner == rank or 0 < distributed.count(name, 0) < len(share):
                while (taken := distributed.count(name, 1)) <= len(share):
                    yield share[taken - 1]

    def _top_up(self) -> None:
        """Start groups while there is room for them. Whoever ends an episode calls this too."""
        while self._unclaimed and (not self._running or self._running + self._unclaimed[0].count <= self._room()):
            ticket = self._unclaimed[0]
            if (index := next(ticket.claims, None)) is None:
                del self._unclaimed[0]
                continue
            row = ticket.rows[index]
            seeds = [(self._seed, ticket.step, row, episode) for episode in range(ticket.count)]
            ticket.started[index] = [self._player.start(partial(self._ask, ticket), ticket.data, row, s) for s in seeds]
            ticket.running, self._running = ticket.running + ticket.count, self._running + ticket.count
            for future in ticket.started[index]:
                future.add_done_callback(lambda done, ticket=ticket: self._ended(ticket, done))  # type: ignore[misc]

    def _ask(self, ticket: Ticket, request: Request) -> Future[Reply]:
        return self._sampler.submit(request._replace(greedy=ticket.greedy))

    def _room(self) -> int:
        """A rank takes no more single turns than its cache holds, so that the others can take the rest."""
        if self._player.source or distributed.world() == 1:
            return self._at_once
        return min(self._at_once, self._sampler.capacity)

    def _ended(self, ticket: Ticket, future: Future[Attempt]) -> None:
        with self._lock:
            ticket.running, self._running = ticket.running - 1, self._running - 1
            try:
                future.result()
                self._top_up()
            except BaseException as error:
                ticket.error = ticket.error or error


def _line(line: dict[str, Any], extras: dict[str, Any]) -> dict[str, Any]:
    ours = ("step", "eval", "prompt", "completion", "messages", "reward")
    return line | {f"extra/{name}" if name.partition("/")[0] in ours else name: value for name, value in extras.items()}
