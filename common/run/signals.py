"""Puts off the signals that end a job until the run has saved."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from common.failure import job

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP}
_replaced: dict[int, Any] = {}
_received: set[int] = set()


@contextmanager
def deferred() -> Iterator[None]:
    """Inside, a signal only sets `job.signalled_at`. A hang-up that nohup ignores stays ignored."""
    for number in _SIGNALS - ({signal.SIGHUP} if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else set()):
        _replaced.setdefault(number, signal.signal(number, _note))
    try:
        yield
    finally:
        if job.signalled_at is None:  # else the job is ending, and a second signal must not cut that short
            _restore()


def _note(number: int, frame: object) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait
    _received.add(number)
    job.signalled_at = job.signalled_at or time.monotonic()
    job.on_signal()


def _restore() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


def _mask(how: int) -> None:
    signal.pthread_sigmask(how, _SIGNALS)


# A child that a reward forks must stay one that can be terminated, from its first moment.
os.register_at_fork(before=lambda: _mask(signal.SIG_BLOCK), after_in_child=_restore)
os.register_at_fork(after_in_parent=lambda: _mask(signal.SIG_UNBLOCK), after_in_child=lambda: _mask(signal.SIG_UNBLOCK))
