"""Ends a failed job: every rank exits promptly, and only the first error is shown."""

import errno
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NoReturn, TextIO

import torch.distributed as dist

from common import distributed, memory
from common.messages import Stop, first_line, printable

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
_EXIT_CODE_OF_CTRL_C = 130

# Two counters in torchrun's key-value store: the ranks that have failed, and the errors that are on the screen.
_FAILED_KEY = f"plaintune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/failure"
_SHOWN_KEY = f"{_FAILED_KEY}/shown"


class StopTogether(Stop):
    """A `Stop` that all ranks raise at the same place, so that they can still save."""


def _do_nothing() -> None:
    pass


@dataclass
class _ShutdownState:
    """What the signal handler and `first_error_ends_the_job` need to end this process.

    There is one for the process, because neither can be given arguments: Python calls the handler, and
    `first_error_ends_the_job` is entered before the script has made its `Run`.
    """

    signalled_at: float | None = None
    """When the first signal came, by `time.monotonic`."""
    on_signal: Callable[[], object] = _do_nothing
    """Runs in the signal handler. It may raise, to end what the main thread is doing."""
    save_before_exit: Callable[[], str] | None = None
    """Saves a checkpoint after a `StopTogether`, on every rank, and returns a sentence that says what is saved."""
    finish_saving: Callable[[], object] = _do_nothing
    """Waits for a checkpoint that is being written."""
    close_trackers: Callable[[], object] = _do_nothing
    """Marks the run as failed in its trackers. Only the rank that shows the error calls it."""
    has_given_up_threads: bool = False
    """Whether a thread of the user's code was abandoned. Python might wait for that thread when it exits."""
    held: ExitStack = field(default_factory=ExitStack)
    """Frees what the run holds, such as its directory's lock, in a process that outlives the run."""


job = _ShutdownState()


def is_interactive() -> bool:
    """Whether this is a notebook or Python's prompt, whose process must outlive a run."""
    return hasattr(sys, "ps1")


def release_with_the_run(release: Callable[[], object]) -> None:
    """Have `release_interactive_run` call this. Outside a notebook, the end of the process frees everything."""
    if is_interactive():
        job.held.callback(release)


def release_interactive_run() -> None:
    """In a notebook, free what the latest run still holds, however that ended, so that another can start."""
    if not is_interactive():
        return
    try:
        with job.held:
            job.finish_saving()
            job.close_trackers()
    finally:
        vars(job).update(vars(_ShutdownState()))  # in place, because other modules have imported `job`


def as_stop(error: Exception) -> Stop:
    """Turn a bug after which the run can still save into a `Stop`, whose message keeps the traceback."""
    if isinstance(error, Stop):
        return error
    return Stop(f"{first_line(error)}\n{_traceback_of(error)}")


def give_up_on_a_signal() -> None:
    """Stop sampling if a signal has come and the run is able to save.

    The time to save may be short. The signal may also have ended a grader's subprocesses, and made its scores 0.
    """
    if job.signalled_at is not None and job.save_before_exit:
        raise Stop("Stopped by a signal. The rollouts in progress are given up.")


@contextmanager
def stopping_together() -> Iterator[None]:
    """Turn a `Stop` on any rank into a `StopTogether` on all. Every rank must enter, and use no collective inside."""
    message = ""
    try:
        yield
    except Stop as error:
        message = str(error)
    messages = [text for text in distributed.gather(message) if text]
    if messages:
        raise StopTogether(messages[0])


@contextmanager
def first_error_ends_the_job() -> Iterator[None]:
    """Wrap a script's `main`. A `Stop` prints its message; a bug keeps its traceback. A notebook gets both raised."""
    with _raising_the_error() if is_interactive() else _exiting_on_an_error():
        yield


@contextmanager
def _raising_the_error() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if outcome := _save_before_exit(error):
            error.add_note(outcome.strip())
        raise
    finally:
        release_interactive_run()


@contextmanager
def _exiting_on_an_error() -> Iterator[None]:
    _survive_closed_output()
    store = _connect_to_store()
    main_has_ended = threading.Event()
    watcher = threading.Thread(target=_exit_when_another_rank_fails, args=(store, main_has_ended), daemon=True)
    watcher.start()
    try:
        yield
    except SystemExit:
        raise
    except BaseException as error:  # torch's checkpoint errors do not derive from Exception
        _fail(error, store)
    finally:
        main_has_ended.set()
        watcher.join()  # a thread that is inside torch when the interpreter ends aborts the process
    if dist.is_initialized():
        has_peers = dist.get_world_size() > 1
        dist.destroy_process_group()
        if has_peers:
            # torch's threads need the GIL to free the last collective's tensors. If one asks for it while the
            # interpreter ends, the process aborts. No call waits for them, so leave them a moment.
            time.sleep(0.1)
    if job.has_given_up_threads:
        _exit(0)


def _fail(error: BaseException, store: dist.Store | None) -> NoReturn:
    """Save what can be saved, show the error on one rank, and exit."""
    message = _describe(error) + _save_before_exit(error)
    shows_the_error = distributed.rank() == 0 if isinstance(error, StopTogether) else _is_first_to_fail(store)
    if shows_the_error:
        print(f"\n{printable(message)}", file=sys.stderr, flush=True)
        job.close_trackers()
        if store:
            with suppress(RuntimeError):
                store.add(_SHOWN_KEY, 1)
    else:
        time.sleep(30)  # `_exit_when_another_rank_fails` ends this rank once the first error is on the screen
    _exit(_EXIT_CODE_OF_CTRL_C if isinstance(error, KeyboardInterrupt) else 1)


def _save_before_exit(error: BaseException) -> str:
    """Save a checkpoint if all ranks have stopped together, and finish any write. Returns lines for the message."""
    outcome = ""
    try:
        if isinstance(error, StopTogether) and job.save_before_exit:
            outcome = job.save_before_exit()
        if not isinstance(error, KeyboardInterrupt):
            job.finish_saving()
    except Exception as saving_error:
        outcome += f"\nSaving failed too: {first_line(saving_error)}"
    return outcome


def _describe(error: BaseException) -> str:
    if isinstance(error, Stop):
        return f"error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return "error: Interrupted. Run the same command to continue."
    if memory.is_out_of_memory(error):
        return f"error: {memory.advice(error)}"
    if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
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
    return f"{_traceback_of(error)}error: {type(error).__name__} on {where}: {first_line(error)}"


def _traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _survive_closed_output() -> None:
    """Discard output once nobody can read it any more, as after `| head`, where Python would raise."""
    for name in ("stdout", "stderr"):
        # A stream that was closed before Python started is None.
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        setattr(sys, name, stream)
        for method in ("write", "flush"):
            setattr(stream, method, functools.partial(_call_or_discard, stream, getattr(stream, method)))


def _call_or_discard(stream: TextIO, method: Callable[..., Any], *text: str) -> Any:
    """Call a stream's `write` or `flush`. If that fails, point the stream at /dev/null and call it again."""
    try:
        return method(*text)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return method(*text)


def _connect_to_store() -> dist.Store | None:
    """A separate connection to torchrun's key-value store, which still works when collectives no longer do."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=60))


def _is_first_to_fail(store: dist.Store | None) -> bool:
    try:
        return store is None or store.add(_FAILED_KEY, 1) == 1
    except RuntimeError:  # the store is gone, so every rank shows its error
        return True


def _exit_when_another_rank_fails(store: dist.Store | None, main_has_ended: threading.Event) -> None:
    """Exit once any rank has shown its error. A rank inside an NCCL collective would otherwise wait for a timeout."""
    if not store:
        return
    with suppress(RuntimeError):  # the store closes with the first node, also when the job succeeds
        while not main_has_ended.wait(0.25):
            if store.add(_SHOWN_KEY, 0):  # adding 0 reads the counter without waiting for it to exist
                _exit(1)


def _exit(code: int) -> NoReturn:
    sys.stdout.flush()
    os._exit(code)  # a normal exit would wait for the process group to close
