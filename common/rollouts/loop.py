"""The one event loop of a rank, its one time limit, and the threads on which blocking code runs.

The loop has a thread of its own, so that episodes go on while the main thread trains. Whenever the main thread waits
for the loop, it runs the blocking reward functions, because only there can they use `signal.alarm`.
"""

import asyncio
import contextvars
import ctypes
import faulthandler
import functools
import inspect
import queue
import resource
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from common.failure import job
from common.messages import Stop
from common.rollouts import generators

T = TypeVar("T")
TICK = 0.25  # seconds between the main thread's looks at signals, at the loop and at the other ranks
BLOCKED_AFTER = 10  # seconds past a time limit, after which only a blocked loop can have missed it

_deadlines: dict[object, float] = {}
_Call = tuple[Future[Any], Callable[[], Any]]


class Overdue(BaseException):
    """Time is up. It is also raised inside blocking code, and is no Exception, so that few handlers swallow it."""


@functools.cache
def _loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    with suppress(ValueError):  # every episode may hold a few sockets
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    sys.setswitchinterval(2e-4)  # each of the sampler's operations waits this long for a tool that computes
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=_routing_draws, args=(loop.run_forever,), name="rollouts", daemon=True)
    thread.start()
    return loop, thread


def _routing_draws(function: Callable[[], T]) -> T:
    with generators.TorchDraws():
        return function()


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    """From the main thread."""
    return asyncio.run_coroutine_threadsafe(work, _loop()[0])


def run(work: Coroutine[Any, Any, T]) -> T:
    """From the main thread, which waits for the result."""
    main_thread.serve(until=(future := start(work)))
    return future.result()


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Side by side. The first error cancels the rest, and is raised as it is."""
    tasks = list(map(asyncio.create_task, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@asynccontextmanager
async def time_limit(seconds: float) -> AsyncIterator[None]:
    """Cancel the block after `seconds`, and raise `Overdue`. 0 is no limit."""
    limit = asyncio.timeout(seconds or None)
    if seconds:
        _deadlines[limit] = time.monotonic() + seconds
    try:
        async with limit:
            yield
    except TimeoutError:
        if not limit.expired():  # it is the block's own
            raise
        raise Overdue(f"it gave no result within {seconds:g} s") from None
    finally:
        _deadlines.pop(limit, None)


class Worker:
    """Runs blocking functions one after another on the same thread, as a database connection needs."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.was_interrupted = False
        """Whether a call was given up, and so may have left its work half done."""

    async def call(self, function: Callable[[], Any], seconds: float = 0) -> Any:
        """The result of the user's function, whose `seconds` count from its start. An async one runs on the loop."""
        try:
            if inspect.iscoroutinefunction(function):
                result = function()
            else:
                async with self._turn:
                    await self._is_available()
                    async with time_limit(seconds):
                        result = await self._blocking(function, seconds)
            return await _awaited(result, seconds) if inspect.isawaitable(result) else result
        except Overdue:
            self.was_interrupted = True
            raise

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """The thread starts with the first call, and ends with this worker."""
        if self._thread is None:
            self._thread = threading.Thread(target=_work, args=(self._calls,), daemon=True)
            self._thread.start()
            self._end = weakref.finalize(self, self._calls.put, None)
        self._calls.put((future := Future[T](), function))
        return future

    def close(self) -> None:
        if self._thread:
            self._end()
            self._thread, self._calls = None, queue.SimpleQueue()

    async def _is_available(self) -> None:
        """A thread of its own always is."""

    async def _blocking(self, function: Callable[[], Any], seconds: float) -> Any:
        """A thread cannot be killed. If the call is given up, it raises at its next line, and another takes over."""
        future = self.submit(functools.partial(contextvars.copy_context().run, _routing_draws, function))
        try:
            return await asyncio.wrap_future(future)
        finally:
            if future.running() and self._thread:
                job.has_given_up_threads = True
                _interrupt_until_done(self._thread, future)
                self.close()


def _interrupt_until_done(thread: threading.Thread, future: Future[Any]) -> None:
    """A bare `except` may swallow the first."""
    if future.running():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Overdue))
        asyncio.get_running_loop().call_later(0.5, _interrupt_until_done, thread, future)


class _MainThread(Worker):
    """A call that is given up gets SIGPROF until it ends, so SIGALRM stays the user's."""

    def __init__(self) -> None:
        super().__init__()
        self._serving, self._deadline = asyncio.Event(), float("inf")  # of the call that is running

    def serve(self, until: Future[Any], seconds: float = float("inf")) -> None:
        """Run blocking calls until the future is done, or `seconds` have passed."""
        loop, end = _loop()[0], time.monotonic() + seconds
        until.add_done_callback(lambda _: self._calls.put(None))
        loop.call_soon_threadsafe(self._serving.set)
        try:
            while not until.done() and time.monotonic() < end:
                with suppress(queue.Empty):
                    _execute(self._calls.get(timeout=TICK))
                _refuse_a_blocked_loop()
        finally:
            loop.call_soon_threadsafe(self._serving.clear)

    async def _is_available(self) -> None:
        await self._serving.wait()

    async def _blocking(self, function: Callable[[], Any], seconds: float) -> Any:
        call = functools.partial(self._interruptibly, function, seconds, generators.current())
        self._calls.put((future := Future[Any](), call))
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._interrupt(future)

    def _interrupt(self, future: Future[Any]) -> None:
        if future.running():
            self._deadline = min(self._deadline, 0)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGPROF)
            asyncio.get_running_loop().call_later(0.5, self._interrupt, future)

    def _interruptibly(self, function: Callable[[], Any], seconds: float, draws: generators.Generators | None) -> Any:
        """The loop cannot end a call that holds the interpreter's lock. The kernel's timer does, or we exit."""

        def raise_if_overdue(*_: object) -> None:
            if is_running and (time.monotonic() > self._deadline or (job.signalled_at and job.rescue)):
                raise Overdue

        if draws:
            generators.seed_the_globals(draws)
        is_running, self._deadline = True, time.monotonic() + (seconds or float("inf"))
        signal.signal(signal.SIGPROF, raise_if_overdue)
        job.on_signal = raise_if_overdue
        if seconds:
            signal.setitimer(signal.ITIMER_PROF, seconds, 0.5)
            faulthandler.dump_traceback_later(seconds + 60, exit=True, file=2)
        try:
            return function()
        finally:
            is_running = False
            signal.setitimer(signal.ITIMER_PROF, 0)
            faulthandler.cancel_dump_traceback_later()


main_thread = _MainThread()


def _work(calls: queue.SimpleQueue[_Call | None]) -> None:
    with suppress(Overdue):  # it came just after the call had ended
        while _execute(calls.get()):
            pass


def _execute(call: _Call | None) -> bool:
    if call and call[0].set_running_or_notify_cancel():
        try:
            call[0].set_result(call[1]())
        except KeyboardInterrupt as error:
            call[0].set_exception(_harmless(error))
            if threading.current_thread() is threading.main_thread():
                raise
        except BaseException as error:
            call[0].set_exception(_harmless(error))
    return call is not None


async def _awaited(awaitable: Awaitable[T], seconds: float) -> T:
    """In a task of its own, so that the limit holds even if it ignores being cancelled."""

    async def contained() -> T:
        try:
            return await awaitable
        except BaseException as error:
            raise _harmless(error)  # noqa: B904 (it has its cause)

    task = asyncio.create_task(contained())
    task.add_done_callback(lambda done: done.cancelled() or done.exception())  # it may be given up
    try:
        async with time_limit(seconds):
            return await asyncio.shield(task)
    finally:
        task.cancel()


class Exited(Exception):
    """The user's code raised its `__cause__`, such as SystemExit, which would have ended the loop."""

    def __str__(self) -> str:
        return repr(self.__cause__)


def _harmless(error: BaseException) -> BaseException:
    if isinstance(error, Exception | Overdue) and not isinstance(error, StopIteration | CancelledError):
        return error
    exited = Exited(error)
    exited.__cause__ = error
    return exited


def _refuse_a_blocked_loop() -> None:
    if time.monotonic() - min(list(_deadlines.values()), default=float("inf")) > BLOCKED_AFTER:
        stack = traceback.extract_stack(sys._current_frames()[_loop()[1].ident or 0])
        ours = max(index for index, frame in enumerate(stack) if frame.filename == __file__ or not index)
        place = stack[min(ours + 1, len(stack) - 1)]
        raise Stop(
            f"An async function blocks the event loop, at {place.filename} line {place.lineno}. Await what it waits "
            "for, or make it a plain function."
        )
