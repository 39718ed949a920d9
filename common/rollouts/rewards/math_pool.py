"""Asks math-verify whether two formulas are equal: in a pool of child processes, and never twice for the same two."""

import asyncio
import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from common.rollouts.loop import Overdue, time_limit

TIMEOUT_SECONDS = 5
_START_SECONDS = 120
_MAX_CHILDREN = 16
_CACHE_SIZE = 100_000  # pairs


class Undecided(Exception):
    """The check took too long, or too much memory."""


class Child:
    """A math-verify process. It starts with the first question, and again after a question that it did not answer."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[str] | None = None

    async def ask(self, pair: tuple[str, str]) -> bool | None:
        """Return whether the two formulas are equal, or None if that takes too long or too much memory."""
        for _ in range(3):  # a signal to the whole job may have ended the child, which is no reason to score 0
            if not self.process:
                is_ready = await self._start()
                if not is_ready:
                    continue
            assert self.process
            with suppress(BrokenPipeError):
                print(json.dumps(pair), file=self.process.stdin, flush=True)
            reply = await self._read_reply(TIMEOUT_SECONDS)
            if reply is None:  # too late
                return None
            if reply:
                return reply == "True"
            # The reply was "": the child has died, so a new one is asked.
        # No try got a reply. If a new child starts, math-verify works, and it was this question that killed the others.
        is_ready = await self._start()
        if not is_ready:
            raise RuntimeError("math-verify did not start. Install it with `pip install math-verify`")
        return None

    async def _start(self) -> bool:
        """Start the process, and return whether it became ready."""
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("math_child.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # out of Ctrl-C's reach
        )
        return await self._read_reply(_START_SECONDS) == "ready"

    async def _read_reply(self, seconds: float) -> str | None:
        """Return the child's next line: None if it is late, and "" if it is dead. Either ends the process."""
        process = self.process
        assert process and process.stdout
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(process.stdout, readable.set)
        with suppress(Overdue):
            async with time_limit(seconds):
                await readable.wait()
        loop.remove_reader(process.stdout)
        # Look even after a timeout, because the event loop may have been late, and not the child.
        has_replied = select.select([process.stdout], [], [], 0)[0]
        reply = process.stdout.readline().strip() if has_replied else None
        if not reply:
            process.kill()
            with suppress(OSError):
                process.communicate()
            self.process = None
        return reply


class Pool:
    """Up to a child for each of this rank's cores. The child that worked last is asked first, so that few start."""

    def __init__(self) -> None:
        self.children = [Child() for _ in range(min(_MAX_CHILDREN, _cores_per_rank()))]
        self.timeouts = 0
        self._idle = asyncio.LifoQueue[Child]()
        for child in self.children:
            self._idle.put_nowait(child)
        self._cache: dict[tuple[str, str], asyncio.Task[bool | None]] = {}  # oldest first. Some are still running

    async def are_equal(self, gold: str, answer: str) -> bool:
        """Return math-verify's verdict, or raise `Undecided`."""
        pair = gold, answer
        if pair not in self._cache:
            if len(self._cache) == _CACHE_SIZE:
                oldest = next(iter(self._cache))
                del self._cache[oldest]
            self._cache[pair] = asyncio.create_task(self._ask(pair))
        verdict = await asyncio.shield(self._cache[pair])
        if verdict is None:
            self.timeouts += 1
            raise Undecided
        return verdict

    async def _ask(self, pair: tuple[str, str]) -> bool | None:
        child = await self._idle.get()
        verdict = None
        try:
            verdict = await child.ask(pair)
        finally:
            self._idle.put_nowait(child)
            if verdict is None:  # not cached, because the machine may only have been busy
                self._cache.pop(pair, None)
        return verdict


def _cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
