"""The one event loop of a rank, its time limits, and the threads on which blocking code runs.

The loop has a thread of its own, so that episodes go on while the main thread trains. Whenever the main thread waits
for the loop, it runs the blocking reward functions, because only there can they use `signal.alarm`.
"""

import asyncio
import contextvars
import ctypes
import faulthandler
import functools
import inspect
import math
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
from typing import Any, NamedTuple, TypeVar

from common.failure import job
from common.messages import Stop
from common.rollouts import generators

T = TypeVar("T")
TICK = 0.25  # seconds between the main thread's looks at signals, at the loop and at the other ranks
BLOCKED_AFTER = 10  # seconds past a time limit, after which only a blocked loop can have missed it
_INTERRUPT_EVERY = 0.5  # seconds between the interrupts of a call that was given up

_deadlines: dict[object, float] = {}  # of the time limits that are running, by `time.monotonic`


class Overdue(BaseException):
    """Time is up. This is also raised inside blocking code, and is no Exception, so that few handlers swallow it."""


class Exited(Exception):
    """The user's code raised this error's `__cause__`, such as SystemExit, which would have ended the loop."""

    def __str__(self) -> str:
        return repr(self.__cause__)


class _Call(NamedTuple):
    """A blocking function in a worker's queue."""

    future: Future[Any]
    function: Callable[[], Any]


class _LoopThread(NamedTuple):
    loop: asyncio.AbstractEventLoop
    thread: threading.Thread


@functools.cache
def _loop_thread() -> _LoopThread:
    """The event loop and its thread, which start on first use."""
    with suppress(ValueError):  # every episode may hold a few sockets
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # While a tool computes, each of the sampler's operations waits this many seconds for the GIL.
    sys.setswitchinterval(2e-4)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=_call_with_routed_draws, args=(loop.run_forever,), name="rollouts", daemon=True)
    thread.start()
    return _LoopThread(loop, thread)


def _call_with_routed_draws(function: Callable[[], T]) -> T:
    """Call the function so that torch's random draws on this thread come from the current `Generators`."""
    with generators.TorchDraws():
        return function()


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the loop. Call this from the main thread."""
    return asyncio.run_coroutine_threadsafe(work, _loop_thread().loop)


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the loop, and wait for its result. Call this from the main thread."""
    future = start(work)
    main_thread.serve(until=future)
    return future.result()


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines side by side. The first error cancels the rest, and is raised as it is."""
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
        if not limit.expired():  # the block itself raised it
            raise
        raise Overdue(f"it gave no result within {seconds:g} s") from None
    finally:
        _deadlines.pop(limit, None)


class Worker:
    """Runs blocking functions one after another on the same thread, as a database connection needs."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.was_interrupted = False
        """Whether a call was given up, and so may have left its work half done."""

    async def call(self, function: Callable[[], Any], seconds: float = 0) -> Any:
        """Call the user's function, with `seconds` counted from its start. An async function runs on the loop."""
        try:
            if inspect.iscoroutinefunction(function):
                result = function()
            else:
                async with self._lock:
                    await self._wait_until_available()
                    async with time_limit(seconds):
                        result = await self._call_blocking(function, seconds)
            if inspect.isawaitable(result):
                return await _await_in_a_task(result, seconds)
            return result
        except Overdue:
            self.was_interrupted = True
            raise

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Queue a call. The thread starts with the first call, and ends when the worker is closed or collected."""
        if self._thread is None:
            self._thread = threading.Thread(target=_execute_until_closed, args=(self._calls,), daemon=True)
            self._thread.start()
            self._end_thread = weakref.finalize(self, self._calls.put, None)
        future = Future[T]()
        self._calls.put(_Call(future, function))
        return future

    def close(self) -> None:
        """Let the thread end. A later call starts a new one."""
        if self._thread:
            self._end_thread()
            self._thread = None
            self._calls = queue.SimpleQueue()

    async def _wait_until_available(self) -> None:
        """A dedicated thread is always available."""

    async def _call_blocking(self, function: Callable[[], Any], seconds: float) -> Any:
        """A thread cannot be killed. A call that is given up raises at its next line, and a new thread takes over."""
        future = self.submit(functools.partial(contextvars.copy_context().run, _call_with_routed_draws, function))
        try:
            return await asyncio.wrap_future(future)
        finally:
            if future.running() and self._thread:
                job.has_given_up_threads = True
                _interrupt_until_done(self._thread, future)
                self.close()


def _interrupt_until_done(thread: threading.Thread, future: Future[Any]) -> None:
    """Raise `Overdue` in the thread again and again, because a bare `except` may swallow the first."""
    if future.running():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Overdue))
        asyncio.get_running_loop().call_later(_INTERRUPT_EVERY, _interrupt_until_done, thread, future)


class _MainThread(Worker):
    """The main thread as a worker. A call that is given up gets SIGPROF until it ends, so SIGALRM stays the user's."""

    def __init__(self) -> None:
        super().__init__()
        self._serving = asyncio.Event()
        self._deadline = math.inf  # of the call that is running

    def serve(self, until: Future[Any], seconds: float = math.inf) -> None:
        """Run blocking calls until the future is done, or `seconds` have passed."""
        loop = _loop_thread().loop
        end = time.monotonic() + seconds
        until.add_done_callback(lambda _: self._calls.put(None))  # which wakes this thread
        loop.call_soon_threadsafe(self._serving.set)
        try:
            while not until.done() and time.monotonic() < end:
                with suppress(queue.Empty):
                    _execute(self._calls.get(timeout=TICK))
                _check_loop_is_not_blocked()
        finally:
            loop.call_soon_threadsafe(self._serving.clear)

    async def _wait_until_available(self) -> None:
        await self._serving.wait()

    async def _call_blocking(self, function: Callable[[], Any], seconds: float) -> Any:
        interruptible = functools.partial(self._call_interruptibly, function, seconds, generators.current())
        future = Future[Any]()
        self._calls.put(_Call(future, interruptible))
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._signal_until_done(future)

    def _signal_until_done(self, future: Future[Any]) -> None:
        if future.running():
            self._deadline = min(self._deadline, 0)  # a time in the past, so that the signal's handler raises
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGPROF)
            asyncio.get_running_loop().call_later(_INTERRUPT_EVERY, self._signal_until_done, future)

    def _call_interruptibly(
        self, function: Callable[[], Any], seconds: float, rngs: generators.Generators | None
    ) -> Any:
        """Call the function under the kernel's timer, because the loop cannot interrupt a call that holds the GIL.

        If the call outlasts its limit by a minute even so, the process prints its stacks and exits.
        """

        def raise_if_overdue(*_: object) -> None:
            must_stop_to_save = job.signalled_at and job.save_before_exit
            if is_running and (time.monotonic() > self._deadline or must_stop_to_save):
                raise Overdue

        if rngs:
            generators.seed_the_globals(rngs)
        self._deadline = time.monotonic() + (seconds or math.inf)
        is_running = True
        signal.signal(signal.SIGPROF, raise_if_overdue)
        job.on_signal = raise_if_overdue
        if seconds:
            # This timer counts CPU time, and leaves SIGALRM to the user. `_signal_until_done` wakes a call that sleeps.
            signal.setitimer(signal.ITIMER_PROF, seconds, _INTERRUPT_EVERY)
            faulthandler.dump_traceback_later(seconds + 60, exit=True, file=2)
        try:
            return function()
        finally:
            is_running = False
            signal.setitimer(signal.ITIMER_PROF, 0)
            faulthandler.cancel_dump_traceback_later()


main_thread = _MainThread()


def _execute_until_closed(calls: queue.SimpleQueue[_Call | None]) -> None:
    with suppress(Overdue):  # an interrupt may arrive just after its call has ended
        while (call := calls.get()) is not None:
            _execute(call)
            del call  # an idle thread must not keep the function's objects, or their worker, alive


def _execute(call: _Call | None) -> None:
    """Run a call, unless it was cancelled, and put its outcome in its future."""
    if call is None:  # queued only to wake the thread
        return
    has_started = call.future.set_running_or_notify_cancel()
    if not has_started:
        return
    try:
        call.future.set_result(call.function())
    except KeyboardInterrupt as error:
        call.future.set_exception(_safe_for_the_loop(error))
        if threading.current_thread() is threading.main_thread():
            raise
    except BaseException as error:
        call.future.set_exception(_safe_for_the_loop(error))


async def _await_in_a_task(awaitable: Awaitable[T], seconds: float) -> T:
    """Await in a separate task, so that the time limit holds even if the awaitable ignores being cancelled."""

    async def contained() -> T:
        try:
            return await awaitable
        except BaseException as error:
            raise _safe_for_the_loop(error)  # noqa: B904 (it has its cause)

    task = asyncio.create_task(contained())
    task.add_done_callback(_retrieve_exception)
    try:
        async with time_limit(seconds):
            return await asyncio.shield(task)
    finally:
        task.cancel()


def _retrieve_exception(task: asyncio.Task[Any]) -> None:
    """Keep asyncio from logging the error of a task that was given up."""
    if not task.cancelled():
        task.exception()


def _safe_for_the_loop(error: BaseException) -> BaseException:
    """Wrap in `Exited` an error that would end the loop, or that asyncio would take for one of its signals."""
    if isinstance(error, Exception | Overdue) and not isinstance(error, StopIteration | CancelledError):
        return error
    exited = Exited(error)
    exited.__cause__ = error
    return exited


def _check_loop_is_not_blocked() -> None:
    """If the loop has long missed a time limit, stop the run and name the line that blocks it."""
    earliest_deadline = min(list(_deadlines.values()), default=math.inf)  # a copy, as the loop's thread edits the dict
    if time.monotonic() - earliest_deadline <= BLOCKED_AFTER:
        return
    stack = traceback.extract_stack(sys._current_frames()[_loop_thread().thread.ident or 0])
    last_frame_here = max((index for index, frame in enumerate(stack) if frame.filename == __file__), default=0)
    culprit = stack[min(last_frame_here + 1, len(stack) - 1)]  # the function that this module has called
    raise Stop(
        f"An async function blocks the event loop, at {culprit.filename} line {culprit.lineno}. Await what it waits "
        "for, or make it a plain function."
    )
