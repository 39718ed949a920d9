"""What the host's benchmarks share: small stand-ins for real models, a clock, and a count of calls."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from common.hub import ModelSource
from common.model import Model, load_weights
from sweeps import random_models

GPU_FLOPS = 400e12
_WORDS = "a boat came down the river at dawn with tea and old maps for nobody on this island".split()  # noqa: SIM905


class Finding(NamedTuple):
    where: str
    measured: str
    target: str
    is_met: bool


def words(generator: random.Random, count: int) -> str:
    """Each is one token of a random model."""
    return " ".join(generator.choices(_WORDS, k=count))


def source_of(name: str, folder: Path) -> ModelSource:
    return ModelSource(random_models.resolve(random_models.PREFIX + name, folder, [words(random.Random(0), 999)]))


def loaded(source: ModelSource, **options: Any) -> Model:
    load_weights(model := Model(source, torch.float32, max_length=8192, **options))
    return model


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The least of some runs."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


@contextmanager
def counting(owner: Any, name: str, size: Callable[..., int] = lambda *_: 1) -> Iterator[list[int]]:
    """The list gains the `size` of each call's arguments."""
    sizes, real = list[int](), getattr(owner, name)

    def counted(*given: Any, **named: Any) -> Any:
        sizes.append(size(*given))
        return real(*given, **named)

    with mock.patch.object(owner, name, counted):
        yield sizes
