"""How well a step uses its device: the useful arithmetic, and the time in which the device had nothing to do."""

import functools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from common import distributed
from common.messages import Stop

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first key that occurs in a device's name is taken.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
}
_POLL_SECONDS = 0.003


class Usage(NamedTuple):
    """Running totals. The difference of two gives the usage between them."""

    seconds: float
    idle_seconds: float
    flops: float
    computed_tokens: int  # in training forward passes


class _Meter:
    """Adds up the FLOPs, the tokens, and the time in which nothing was busy."""

    def __init__(self) -> None:
        self.flops = 0.0
        self.computed_tokens = 0
        self.idle_seconds = 0.0
        self.updated_at = time.perf_counter()
        self.streams: list[Any] = []  # the CUDA streams that are polled
        self._busy: set[object] = set()
        self._lock = threading.Lock()

    def update(self, worker: object, is_busy: bool) -> None:
        """Add the time since the last update to the idle time if no worker was busy, then note `worker`'s state."""
        with self._lock:
            now = time.perf_counter()
            if not self._busy:
                self.idle_seconds += now - self.updated_at
            self.updated_at = now
            if is_busy:
                self._busy.add(worker)
            else:
                self._busy.discard(worker)


_meter = _Meter()


def read() -> Usage:
    _meter.update(None, is_busy=False)  # no worker is None, so this only brings the idle time up to now
    return Usage(_meter.updated_at, _meter.idle_seconds, _meter.flops, _meter.computed_tokens)


def add_flops(count: float) -> None:
    _meter.flops += count


def add_computed_tokens(count: int) -> None:
    _meter.computed_tokens += count


def note_work(worker: object, is_computing: bool) -> None:
    """Record that `worker`, the model or an optimizer, starts or ends its work.

    This does nothing once a GPU's streams are polled, since they show when the device is busy.
    """
    if not _meter.streams:
        _meter.update(worker, is_computing)


@contextmanager
def computing() -> Iterator[None]:
    """Count the block as time in which a CPU is busy."""
    worker = object()
    note_work(worker, True)
    try:
        yield
    finally:
        note_work(worker, False)


@contextmanager
def polling_the_device() -> Iterator[None]:
    """On a GPU, have a thread poll every few milliseconds whether the current or the sampler's stream has work."""
    if distributed.device().type != "cuda":
        yield
        return
    ended = threading.Event()

    def poll() -> None:
        distributed.use_this_ranks_device()
        while not ended.wait(_POLL_SECONDS):
            _meter.update("streams", is_busy=not all(stream.query() for stream in _meter.streams))

    _meter.streams[:] = torch.cuda.current_stream(), second_stream()
    poller = threading.Thread(target=poll, daemon=True)
    poller.start()
    try:
        yield
    finally:
        ended.set()
        poller.join()


@functools.cache
def second_stream() -> Any:
    """The stream for sampling during training. It has priority, so that its short kernels go first."""
    return torch.cuda.Stream(priority=-1)


def peak_flops(dtype: torch.dtype) -> float | None:
    """The peak FLOP/s of one device, if that is known."""
    if stated := os.environ.get("PLAINTUNE_PEAK_TFLOPS"):
        try:
            return 1e12 * float(stated)
        except ValueError:
            raise Stop(f"PLAINTUNE_PEAK_TFLOPS is {stated!r}, which is no number. Write, say, 989.") from None
    if distributed.device().type != "cuda" or dtype != torch.bfloat16:
        return None
    device_name = torch.cuda.get_device_name()
    for name, tflops in _PEAK_TFLOPS.items():
        if name in device_name:
            return 1e12 * tflops
    return None
