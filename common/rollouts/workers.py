"""Runs an episode's share of the user's code on a thread of its own, so that a call can be given up."""

import asyncio
import ctypes
import functools
import inspect
import queue
import resource
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from common.rollouts.usercode import Overdue


@functools.cache
def event_loop(name: str) -> asyncio.AbstractEventLoop:
    """One that runs on a thread of its own until the process ends. Ask for it first from the main thread."""
    with suppress(ValueError):  # every episode may hold a few sockets
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop


class Worker:
    """Plain functions run one after another on the same thread, as a database connection needs. Async ones all run on
    one event loop, as a shared client needs. `timeout` is in seconds, and 0 is none."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self._loop = timeout or None, event_loop("user code")
        self._begin()

    def start(self, function: Callable[..., Any], /, **arguments: Any) -> Future[Any]:
        """The future is of the result, or of another future if the function is async."""
        self._calls.put((future := Future[Any](), functools.partial(function, **arguments)))
        return future

    def wait(self, future: Future[Any]) -> Any:
        """Its result or its exception, or `Overdue`."""
        if not wait([future], self.timeout).done:
            self.give_up(future)
            raise Overdue(f"it gave no result within {self.timeout:g} s (--tool-timeout)")
        return future.result()

    def call(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        return self.finish(self.wait(self.start(function, **arguments)))

    def finish(self, result: Any) -> Any:
        return self.wait(result) if isinstance(result, Future) else result

    def give_up(self, future: Future[Any]) -> None:
        """A thread cannot be killed. This one raises at its next line of Python, and another takes over."""
        if not future.cancel() and not future.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(Overdue)
            )
            self.close()
            self._begin()

    def close(self) -> None:
        self._calls.put(None)

    def _begin(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=(self._calls,), daemon=True)
        self._thread.start()

    def _work(self, calls: queue.SimpleQueue[Any]) -> None:
        for future, function in iter(calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    result = function()
                    if inspect.isawaitable(result):
                        result = asyncio.run_coroutine_threadsafe(_awaited(result), self._loop)
                    future.set_result(result)
                except BaseException as error:
                    future.set_exception(_harmless(error))


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except (SystemExit, KeyboardInterrupt) as error:  # either would end the loop
        raise _harmless(error) from None


def _harmless(error: BaseException) -> BaseException:
    return error if isinstance(error, Exception) else RuntimeError(f"it raised {error!r}")
