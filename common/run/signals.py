"""Puts off the signals that end a job until the run has saved."""

import os
import signal
import time
from typing import Any

from common.failure import is_interactive, job

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP}
_original_handlers: dict[int, Any] = {}
_received: set[int] = set()


def defer() -> None:
    """From here on, a signal only sets `job.signalled_at`. A SIGHUP that nohup ignores stays ignored."""
    if is_interactive():  # a notebook's interrupt must keep working after a run that failed
        return
    for number in _SIGNALS:
        if number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN:
            continue
        previous_handler = signal.signal(number, _handle)
        _original_handlers.setdefault(number, previous_handler)  # a second `defer` finds `_handle` installed


def stop_deferring() -> None:
    """Restore the handlers, unless a signal has come: a second signal must not cut the job's shutdown short."""
    if job.signalled_at is None:
        _restore_handlers()


def _handle(number: int, frame: object) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait
    _received.add(number)
    if job.signalled_at is None:
        job.signalled_at = time.monotonic()
    job.on_signal()


def _restore_handlers() -> None:
    while _original_handlers:
        number, handler = _original_handlers.popitem()
        signal.signal(number, handler)


def _block() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


# A child process that a reward function forks would inherit `_handle`, and so survive SIGTERM. Signals are therefore
# blocked across the fork, until the child has the original handlers back. Hooks after a fork run in this order.
os.register_at_fork(before=_block, after_in_child=_restore_handlers)
os.register_at_fork(after_in_parent=_unblock, after_in_child=_unblock)
