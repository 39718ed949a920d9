"""Turns the Python objects that a notebook gives `Args` into the names that a command line would give."""

import functools
import inspect
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from common.files import cache_dir, digest, file_digest
from common.messages import require


def as_sources(value: Any) -> list[str]:
    """The value of --data, given a name, a path, a `datasets.Dataset`, or a list of those."""
    return [_source_name(source) for source in _as_list(value)]


def as_rewards(value: Any) -> list[str]:
    """The value of --reward, given a name, a function, or a list of those."""
    rewards = _as_list(value)
    return [_function_name(reward, index) if callable(reward) else reward for index, reward in enumerate(rewards)]


def _as_list(value: Any) -> list[Any]:
    if value is None or (isinstance(value, str) and not value):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _source_name(source: Any) -> str:
    """A data set is saved in the cache, in a folder that its content names."""
    if isinstance(source, str | os.PathLike):
        return str(source)
    require(
        hasattr(source, "flatten_indices") and hasattr(source, "to_parquet"),
        f"Data must be a path or a datasets.Dataset, but is a {type(source).__name__}. Pass one split, as in "
        'dataset["train"], or make one with Dataset.from_list.',
    )
    with tempfile.TemporaryDirectory(dir=cache_dir("datasets")) as scratch:
        saved = Path(scratch, "dataset.parquet")
        source.to_parquet(saved)
        folder = cache_dir(f"datasets/{file_digest(saved)}")
        return str(saved.replace(folder / saved.name))


def _function_name(function: Callable[..., Any], index: int) -> str:
    """MODULE:FUNCTION, for a module that is made here. Its name hashes the function, so an edit makes another run."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier():  # a lambda, a partial or a callable object
        name = "reward"
    module = ModuleType(f"given_{digest(index, _describe(function, seen=set()))[:12]}")
    module.__file__ = None
    setattr(module, name, function)
    sys.modules[module.__name__] = module
    return f"{module.__name__}:{name}"


def _describe(value: Any, seen: set[int]) -> Any:
    """What identifies a function: its code, and the numbers, texts and neighbouring functions that it refers to."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, tuple):
        return [_describe(item, seen) for item in value]
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _describe(value.co_consts, seen)]
    if isinstance(value, functools.partial):
        return _describe((value.func, value.args, *value.keywords.items()), seen)
    if inspect.isfunction(value) and id(value) not in seen:
        seen.add(id(value))
        defaults = value.__defaults__, *(value.__kwdefaults__ or {}).items()
        return _describe((value.__code__, defaults, *_referred_to_by(value)), seen)
    if inspect.ismethod(value) and id(value.__self__) not in seen:
        seen.add(id(value.__self__))
        return _describe((value.__func__, *getattr(value.__self__, "__dict__", {}).items()), seen)
    if inspect.isfunction(type(value).__dict__.get("__call__")):
        return _describe(value.__call__, seen)
    return type(value).__qualname__


def _referred_to_by(function: Any) -> list[Any]:
    """The values of the outer names in a function, without what it calls from other modules."""
    values = [function.__globals__.get(name) for name in _names_in(function.__code__)]
    values += inspect.getclosurevars(function).nonlocals.values()
    return [value for value in values if not callable(value) or getattr(value, "__module__", "") == function.__module__]


def _names_in(code: CodeType) -> list[str]:
    """The global names and attributes that some code uses, also in its comprehensions and inner functions."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for part in inner for name in _names_in(part))]
