"""Gives each episode, and each call of a reward, global random generators of its own.

A user's code draws from `random`, `numpy.random` and torch, in many episodes at once. Those functions are routed to the
generators of whoever calls them, so that no draw depends on timing. Anywhere else they do what they always did.
"""

import functools
import random
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from common.files import digest

_MAKERS: dict[str, Callable[[int], Any]] = {
    "python": random.Random,
    "numpy": np.random.RandomState,
    "torch": lambda number: torch.Generator().manual_seed(number),
    "seeds": random.Random,  # for generators that the user makes without a seed
}
_TORCH_DRAWS = re.compile("rand(n|int|perm)?|(multinomial|bernoulli|normal|uniform|random|exponential)_?")
_current: ContextVar["Generators | None"] = ContextVar("generators", default=None)


class Generators:
    def __init__(self, *seed: object) -> None:
        self.seeded_by_the_user = False
        self.reseed(*seed)

    def reseed(self, *seed: object) -> None:
        if not self.seeded_by_the_user:
            self.number = int(digest(*seed)[:8], 16)
            self.used: dict[str, Any] = {}

    def use(self) -> "Generators":
        """From here on in this asyncio task, and in all that it calls."""
        _current.set(self)
        return self

    def __getitem__(self, kind: str) -> Any:
        if kind not in self.used:
            self.used[kind] = _MAKERS[kind](self.number)
        return self.used[kind]


def current() -> Generators | None:
    return _current.get()


def seed_the_globals(generators: Generators) -> None:
    """For code that runs alone. This also reaches libraries that hold the global generators themselves."""
    random.seed(generators.number)
    np.random.seed(generators.number)
    torch.default_generator.manual_seed(generators.number)


class TorchDraws(TorchFunctionMode):
    """Routes torch's draws on the CPU, for the thread that enters it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (own := current()) and _TORCH_DRAWS.fullmatch(getattr(func, "__name__", "")):
            device = kwargs.get("device") or next((each.device for each in args if torch.is_tensor(each)), "cpu")
            if kwargs.get("generator") is None and torch.device(device).type == "cpu":
                kwargs = kwargs | {"generator": own["torch"]}
        return func(*args, **kwargs)


@functools.cache
def route_draws() -> None:
    """Before the user's code is imported, since that may import a function by its name."""
    for kind, module, generator in (("python", random, random.Random), ("numpy", np.random, np.random.RandomState)):
        for name in module.__all__:
            if hasattr(generator, name):
                _route(module, name, kind)
    _route(torch, "manual_seed", "torch")

    seed, default_rng = random.Random.seed, np.random.default_rng
    random.Random.seed = lambda self, a=None, version=2: seed(self, _or_drawn(a), version)  # type: ignore[method-assign]
    np.random.default_rng = lambda seed=None: default_rng(_or_drawn(seed))


def _route(module: Any, name: str, kind: str) -> None:
    usual = getattr(module, name)

    @functools.wraps(usual)
    def routed(*given: Any, **named: Any) -> Any:
        if not (own := current()):
            return usual(*given, **named)
        own.seeded_by_the_user |= name.endswith("seed")
        return getattr(own[kind], name)(*given, **named)

    routed.__module__, routed.__qualname__ = module.__name__, name  # by which pickle finds it
    setattr(module, name, routed)


def _or_drawn(seed: Any) -> Any:
    return own["seeds"].getrandbits(64) if seed is None and (own := current()) else seed
