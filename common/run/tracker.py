"""Sends metrics to wandb, TensorBoard or MLflow, beside metrics.jsonl. If a tracker fails, the run goes on."""

import queue
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from common.messages import first_line, warn
from common.records import Config, Record
from common.run.tracker_clients import CLIENTS

_LONG_WAIT_SECONDS = 300
_SHORT_WAIT_SECONDS = 10
_MAX_QUEUED_STEPS = 10_000
_PACKAGES = {"mlflow": "mlflow-skinny alembic"}  # what to install, where that is not the tracker's name


class _Call(NamedTuple):
    """A call of a client's method, which waits in the queue for the tracker's thread."""

    method: str
    arguments: tuple[Any, ...]
    returned: threading.Event


class Tracker:
    """Runs one of `CLIENTS` on a separate thread, because a client may wait for ever on a dead subprocess or server.

    Steps queue up while the client is slow, and are sent when it answers again.
    """

    def __init__(self, name: str, config: Config, folder: Path, start_step: int) -> None:
        self._name = name
        self._calls = queue.SimpleQueue[_Call]()
        self._answered_at = time.monotonic()
        self._dropped_steps = 0
        self._failed_steps = 0

        started = threading.Event()
        self._last_call_returned = started
        self._thread = threading.Thread(target=self._serve, args=(config, folder, start_step, started), daemon=True)
        self._thread.start()
        started.wait(_LONG_WAIT_SECONDS)

    def log(self, record: Record, episodes: list[Record]) -> None:
        """Queue a step. Unless the client is behind already, wait briefly for it, so that a kill loses no step."""
        if not self._thread.is_alive() or self._calls.qsize() >= _MAX_QUEUED_STEPS:
            self._dropped_steps += 1
            return
        is_behind = not self._last_call_returned.is_set()
        self._last_call_returned = threading.Event()
        self._calls.put(_Call("log", (dict(record), episodes), self._last_call_returned))
        if not is_behind:
            self._last_call_returned.wait(_SHORT_WAIT_SECONDS)

    def finish(self, failed: bool = False) -> None:
        """Wait for the queue for as long as the client keeps answering. A run that has `failed` waits only briefly."""
        if not self._thread.is_alive():
            return
        self._calls.put(_Call("finish", (failed,), threading.Event()))
        began = time.monotonic()
        self._answered_at = began
        while self._thread.is_alive():
            deadline = began + _SHORT_WAIT_SECONDS if failed else self._answered_at + _LONG_WAIT_SECONDS
            if time.monotonic() >= deadline:
                break
            self._thread.join(0.1)
        # If the client is stuck on a step, the queued "finish" call counts in that step's place.
        if missed := self._dropped_steps + self._failed_steps + self._calls.qsize():
            warn(f"{self._name} did not get {missed:,} step(s). metrics.jsonl has every step.")

    def _serve(self, config: Config, folder: Path, start_step: int, started: threading.Event) -> None:
        """The thread's work: start the client, and then make the queued calls up to "finish"."""
        try:
            client = CLIENTS[self._name](config, folder, start_step)
        except Exception as error:
            remedy = f"; pip install {_PACKAGES.get(self._name, self._name)}" if isinstance(error, ImportError) else ""
            warn(f"{self._name} failed ({_cause(error)}{remedy}), so it gets nothing. metrics.jsonl has every step.")
            return
        finally:
            started.set()
        while True:
            call = self._calls.get()
            self._make_call(client, call)
            if call.method == "finish":
                return

    def _make_call(self, client: Any, call: _Call) -> None:
        try:
            getattr(client, call.method)(*call.arguments)
        except Exception as error:
            if not self._failed_steps:  # warn of the first failure only
                warn(f"{self._name} failed ({_cause(error)}). Later steps are still sent to it.")
            if call.method == "log":
                self._failed_steps += 1
        self._answered_at = time.monotonic()
        call.returned.set()


def _cause(error: Exception) -> str:
    return first_line(error) or type(error).__name__
