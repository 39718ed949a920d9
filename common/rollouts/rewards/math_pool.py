"""Asks math-verify whether two formulas are equal: in a pool of child processes, and never twice for the same two."""

import asyncio
import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.rollouts.loop import Overdue, time_limit

TIMEOUT_SECONDS = 5
_MOST_CHILDREN = 16
_REMEMBERED = 100_000  # pairs


class Child:
    """Its process starts with its first question, and again after one that it did not answer."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[str] | None = None

    async def ask(self, pair: tuple[str, str]) -> bool | None:
        """None if the answer takes too long, or too much memory."""
        for _ in range(3):  # a signal to the whole job may have ended the child, which is no reason to score 0
            if not self.process and not await self._start():
                continue
            assert self.process
            with suppress(BrokenPipeError):
                print(json.dumps(pair), file=self.process.stdin, flush=True)
            if (reply := await self._reply(TIMEOUT_SECONDS)) != "":
                return None if reply is None else reply == "True"
        if not await self._start():
            raise RuntimeError("math-verify did not start. Install it with `pip install math-verify`")
        return None

    async def _start(self) -> bool:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-P", str(Path(__file__).with_name("math_child.py"))]
        self.process = subprocess.Popen(command, text=True, start_new_session=True, **pipes)  # out of Ctrl-C's reach
        return await self._reply(120) == "ready"

    async def _reply(self, seconds: float) -> str | None:
        """None if the child is late, and "" if it is dead."""
        process, loop, readable = self.process, asyncio.get_running_loop(), asyncio.Event()
        assert process and process.stdout
        loop.add_reader(process.stdout, readable.set)
        with suppress(Overdue):
            async with time_limit(seconds):
                await readable.wait()
        loop.remove_reader(process.stdout)
        has_replied = select.select([process.stdout], [], [], 0)[0]  # it may be the loop that was late
        if not (reply := process.stdout.readline().strip() if has_replied else None):
            process.kill()
            with suppress(OSError):
                process.communicate()
            self.process = None
        return reply


class Pool:
    """Up to a child for each of this rank's cores. The one that was last at work is asked first, so few may start."""

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = min(_MOST_CHILDREN, max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
        self.children, self._idle = [Child() for _ in range(count)], asyncio.LifoQueue[Child]()
        for child in self.children:
            self._idle.put_nowait(child)
        self._verdicts: dict[tuple[str, str], asyncio.Task[bool | None]] = {}  # oldest first, and also those to come
        self.timeouts = 0

    async def are_equal(self, gold: str, answer: str) -> bool:
        if (pair := (gold, answer)) not in self._verdicts:
            if len(self._verdicts) == _REMEMBERED:
                del self._verdicts[next(iter(self._verdicts))]
            self._verdicts[pair] = asyncio.create_task(self._ask(pair))
        verdict = await asyncio.shield(self._verdicts[pair])
        self.timeouts += verdict is None
        return bool(verdict)

    async def _ask(self, pair: tuple[str, str]) -> bool | None:
        child, verdict = await self._idle.get(), None
        try:
            verdict = await child.ask(pair)
        finally:
            self._idle.put_nowait(child)
            if verdict is None:  # the machine may only have been busy
                self._verdicts.pop(pair, None)
        return verdict
