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

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name that a device's own contains is taken.
_PEAKS = {"GB200": 2500, "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 NVL": 835, "H100 PCIe": 756, "H100": 989}
_PEAKS |= {"A100": 312, "L40S": 362, "RTX 4090": 165}
_LOOK_EVERY = 0.003  # seconds


class Reading(NamedTuple):
    """Since the process began."""

    seconds: float
    idle_seconds: float
    flops: float


class _Meter:
    def __init__(self) -> None:
        self.lock, self.busy, self.since = threading.Lock(), set[object](), time.perf_counter()
        self.idle_seconds = self.flops = 0.0
        self.streams: list[Any] = []

    def note(self, who: object, is_busy: bool) -> None:
        with self.lock:
            now = time.perf_counter()
            self.idle_seconds += 0 if self.busy else now - self.since
            self.since = now
            (self.busy.add if is_busy else self.busy.discard)(who)


_meter = _Meter()


def read() -> Reading:
    _meter.note(None, False)
    return Reading(_meter.since, _meter.idle_seconds, _meter.flops)


def add_flops(count: float) -> None:
    _meter.flops += count


def note_work(who: object, is_computing: bool) -> None:
    """On a CPU, which has no queue to look at, this says when the model or the optimizer is at work."""
    if not _meter.streams:
        _meter.note(who, is_computing)


@contextmanager
def computing() -> Iterator[None]:
    note_work(who := object(), True)
    try:
        yield
    finally:
        note_work(who, False)


@contextmanager
def watching_the_device() -> Iterator[None]:
    """On a GPU, a thread looks every few milliseconds whether this stream, or the sampler's, has anything queued."""
    if distributed.device().type != "cuda":
        yield
        return

    def look() -> None:
        distributed.use_this_ranks_device()
        while not ended.wait(_LOOK_EVERY):
            _meter.note("streams", not all(stream.query() for stream in _meter.streams))

    ended, watcher = threading.Event(), threading.Thread(target=look, daemon=True)
    _meter.streams[:] = torch.cuda.current_stream(), second_stream()
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


@functools.cache
def second_stream() -> Any:
    """For sampling beside training. Its short kernels go first."""
    return torch.cuda.Stream(priority=-1)


def peak_flops(dtype: torch.dtype) -> float | None:
    """Of one device, if it is known."""
    if stated := os.environ.get("PLAINTUNE_PEAK_TFLOPS"):
        try:
            return 1e12 * float(stated)
        except ValueError:
            raise Stop(f"PLAINTUNE_PEAK_TFLOPS is {stated!r}, which is no number. Write, say, 989.") from None
    if distributed.device().type != "cuda" or dtype != torch.bfloat16:
        return None
    return next((1e12 * peak for name, peak in _PEAKS.items() if name in torch.cuda.get_device_name()), None)
