"""Ends a failed job: every rank exits promptly, and only the first error is shown."""

import errno
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, TextIO

import torch.distributed as dist

from common import distributed, flags, memory, records
from common.messages import BadRows, Stop, first_line, printable

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
_KEY = f"plaintune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/failure"


class StopTogether(Stop):
    """All ranks raise it at the same place, so they can still save."""


@dataclass
class _Job:
    signalled_at: float | None = None
    on_signal: Callable[[], object] = str  # in its handler. It may raise, to end what the main thread is doing
    rescue: Callable[[], str] | None = None  # on every rank, after a `StopTogether`. It says what it saved
    finish_saving: Callable[[], object] = str  # waits for a checkpoint that is being written
    has_given_up_threads: bool = False  # of the user's code, which Python might wait for when it exits
    last_words: Callable[[], object] = str  # on the rank that shows the error


job = _Job()


def as_stop(error: Exception) -> Stop:
    """For a bug after which the run can still save. It keeps its traceback."""
    return (
        error if isinstance(error, Stop) else Stop(f"{first_line(error)}\n{''.join(traceback.format_exception(error))}")
    )


def give_up_on_a_signal() -> None:
    """The time to save may be short. The signal may also have ended a grader's helpers, so that it scores 0."""
    if job.signalled_at is not None and job.rescue:
        raise Stop("Stopped by a signal. The rollouts in progress are given up.")


@contextmanager
def stopping_together() -> Iterator[None]:
    """For a block without collectives: a `Stop` on any rank becomes one on all. Every rank must enter."""
    message = ""
    try:
        yield
    except Stop as error:
        message = str(error)
    for first in filter(None, distributed.gather(message)):
        raise StopTogether(first)


@contextmanager
def first_error_ends_the_job() -> Iterator[None]:
    """Wrap a script's `main`. A `Stop` prints its message; a bug keeps its traceback."""
    _outlive_readers()
    board, ended = _connect(), threading.Event()
    watcher = threading.Thread(target=_exit_when_another_rank_fails, args=(board, ended), daemon=True)
    watcher.start()
    try:
        yield
    except SystemExit:
        raise
    except BaseException as error:  # torch's checkpoint errors do not derive from Exception
        message, together = _describe(error), isinstance(error, StopTogether)
        try:
            message += job.rescue() if together and job.rescue else ""
            if not isinstance(error, KeyboardInterrupt):
                job.finish_saving()
        except Exception as second:
            message += f"\nSaving failed too: {first_line(second)}"
        if distributed.rank() == 0 if together else _is_first(board):
            print(f"\n{printable(message)}", file=sys.stderr, flush=True)
            job.last_words()
            with suppress(RuntimeError):
                if board:
                    board.add(f"{_KEY}/shown", 1)
        else:
            time.sleep(30)  # the watcher ends this rank as soon as the first error is on the screen
        _exit(130 if isinstance(error, KeyboardInterrupt) else 1)
    finally:
        ended.set()
        watcher.join()  # a thread that is inside torch when the interpreter ends aborts the process
    if dist.is_initialized():
        dist.destroy_process_group()
    if job.has_given_up_threads:
        _exit(0)


def _outlive_readers() -> None:
    """Output that nobody can read any more, as after `| head`, is discarded from then on."""

    def forgiving(stream: TextIO, method: Callable[..., Any], *text: str) -> Any:
        try:
            return method(*text)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            return method(*text)

    for name in ("stdout", "stderr"):
        setattr(sys, name, stream := getattr(sys, name) or open(os.devnull, "w"))  # noqa: SIM115
        for method in ("write", "flush"):
            setattr(stream, method, functools.partial(forgiving, stream, getattr(stream, method)))


def _describe(error: BaseException) -> str:
    if isinstance(error, BadRows) and flags.latest and (folder := records.run_with(flags.latest[0])):
        return (
            f"error: {error}\nThe run in {folder} is unchanged. If the rows that it began with were wrong, you can "
            f"train on from its weights on the right ones: pass --init-from {folder} with another --run-dir."
        )
    if isinstance(error, Stop):
        return f"error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return "error: Interrupted. Run the same command to continue."
    if memory.is_out_of_memory(error):
        return f"error: {memory.advice(error)}"
    if isinstance(error, OSError) and error.errno in (
        errno.ENOSPC,
        errno.EDQUOT,
        errno.EFBIG,
        errno.EACCES,
        errno.EROFS,
    ):
        return (
            f"error: Cannot use {error.filename or 'a file'} during {memory.now.phase}: {error.strerror}. Check the "
            "space and permissions of --run-dir and PLAINTUNE_CACHE, then run the same command to continue."
        )
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in _LOST_PEER):
        return (
            f"error: Another rank died during {memory.now.phase} without a message. Likely causes: the kernel killed "
            "it for lack of host memory, or its node went down. Run the same command to resume."
        )
    where = f"rank {os.environ.get('RANK', 0)}, during {memory.now.phase}"
    return f"{''.join(traceback.format_exception(error))}error: {type(error).__name__} on {where}: {first_line(error)}"


def _connect() -> dist.Store | None:
    """A connection of our own to torchrun's key-value store. It works when collectives no longer do."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=60))


def _is_first(board: dist.Store | None) -> bool:
    try:
        return board is None or board.add(_KEY, 1) == 1
    except RuntimeError:
        return True


def _exit_when_another_rank_fails(board: dist.Store | None, ended: threading.Event) -> None:
    # A rank inside an NCCL collective would otherwise wait for the failed one until the timeout.
    with suppress(RuntimeError):  # the store closes with the first node, also when the job succeeds
        while board and not ended.wait(0.25):
            if board.add(f"{_KEY}/shown", 0):
                _exit(1)


def _exit(code: int) -> NoReturn:
    sys.stdout.flush()
    os._exit(code)  # a normal exit would wait for the process group to close
