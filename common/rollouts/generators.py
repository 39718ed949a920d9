"""Gives each episode, and each call of a reward, a private copy of the global random generators.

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

_FACTORIES: dict[str, Callable[[int], Any]] = {
    "python": random.Random,
    "numpy": np.random.RandomState,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
    "seeds": random.Random,  # for generators that the user makes without a seed
}
# The names of torch's functions and methods that draw random numbers.
_TORCH_DRAWS = re.compile("rand(n|int|perm)?|(multinomial|bernoulli|normal|uniform|random|exponential)_?")
_current: ContextVar["Generators | None"] = ContextVar("generators", default=None)


class Generators:
    """One generator for each library, made on first use. Their seed is a digest of `key`."""

    def __init__(self, *key: object) -> None:
        self.seeded_by_the_user = False
        self.reseed(*key)

    def reseed(self, *key: object) -> None:
        """Start anew from another key, unless the user's code has chosen a seed."""
        if not self.seeded_by_the_user:
            self.seed = int(digest(*key)[:8], 16)
            self.used: dict[str, Any] = {}  # by library, the generators that were made under this seed

    def use(self) -> "Generators":
        """Route draws to these generators from here on, in this asyncio task and in all that it calls."""
        _current.set(self)
        return self

    def __getitem__(self, library: str) -> Any:
        if library not in self.used:
            self.used[library] = _FACTORIES[library](self.seed)
        return self.used[library]


def current() -> Generators | None:
    return _current.get()


def seed_the_globals(generators: Generators) -> None:
    """Seed the global generators, for code that runs alone. This also reaches libraries that hold them directly."""
    random.seed(generators.seed)
    np.random.seed(generators.seed)
    torch.default_generator.manual_seed(generators.seed)


class TorchDraws(TorchFunctionMode):
    """Routes torch's draws on the CPU, for the thread that enters it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        generators = current()
        if generators and _TORCH_DRAWS.fullmatch(getattr(func, "__name__", "")):
            device = kwargs.get("device") or next((arg.device for arg in args if torch.is_tensor(arg)), "cpu")
            if kwargs.get("generator") is None and torch.device(device).type == "cpu":
                kwargs = kwargs | {"generator": generators["torch"]}
        return func(*args, **kwargs)


@functools.cache
def route_draws() -> None:
    """Patch the libraries' functions. Call this before importing the user's code, which may import one by name."""
    _route_module(random, random.Random, "python")
    _route_module(np.random, np.random.RandomState, "numpy")
    _route_function(torch, "manual_seed", "torch")
    _seed_new_generators()


def _route_module(module: Any, generator_class: type, library: str) -> None:
    """Route every function of the module that is also a method of its generator."""
    for name in module.__all__:
        if hasattr(generator_class, name):
            _route_function(module, name, library)


def _route_function(module: Any, name: str, library: str) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        generators = current()
        if not generators:
            return original(*args, **kwargs)
        if name.endswith("seed"):
            generators.seeded_by_the_user = True
        return getattr(generators[library], name)(*args, **kwargs)

    # pickle finds a function by its module and its qualified name.
    routed.__module__ = module.__name__
    routed.__qualname__ = name
    setattr(module, name, routed)


def _seed_new_generators() -> None:
    """Have `random.Random()` and `default_rng()` draw a missing seed from the current generators."""
    original_seed = random.Random.seed
    original_default_rng = np.random.default_rng

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        original_seed(self, _given_or_drawn(a), version)

    def default_rng(seed: Any = None) -> np.random.Generator:
        return original_default_rng(_given_or_drawn(seed))

    random.Random.seed = seed  # type: ignore[method-assign]
    np.random.default_rng = default_rng


def _given_or_drawn(seed: Any) -> Any:
    generators = current()
    if seed is None and generators:
        return generators["seeds"].getrandbits(64)
    return seed
