"""What the host's benchmarks share: small stand-ins for real models, a clock, and a count of calls."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from common.hub import ModelSource
from common.model import Model, load_weights
from sweeps.lib.random_models import PREFIX, resolve_for_random_text

GPU_FLOPS = 400e12


class Finding(NamedTuple):
    """One row of the table."""

    where: str
    measured: str
    target: str
    is_met: bool


def source_of(name: str, folder: Path) -> ModelSource:
    return ModelSource(resolve_for_random_text(PREFIX + name, folder))


def loaded(source: ModelSource, **options: Any) -> Model:
    model = Model(source, torch.float32, max_length=8192, **options)
    load_weights(model)
    return model


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The time of the fastest of `repeats` calls of `work`."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


@contextmanager
def counting(owner: Any, name: str, size: Callable[..., int] = lambda *_: 1) -> Iterator[list[int]]:
    """Watch the function `name` of `owner`. The yielded list gains the `size` of each call's positional arguments."""
    sizes: list[int] = []
    original = getattr(owner, name)

    def counted(*args: Any, **kwargs: Any) -> Any:
        sizes.append(size(*args))
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, counted):
        yield sizes
