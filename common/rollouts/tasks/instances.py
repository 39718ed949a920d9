"""An environment's instances. No episode finds another's state, and connections do not pile up.

A class for TRL connects in __init__ and never closes, so its instances are reused, with their data put back as __init__
left it. Each episode gets a new instance if the class has `close`, or if __init__ made what cannot be put back.
"""

import copy
import gc
import io
import os
import random
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from common.rollouts.loop import Worker

_LOCAL_STATE = sqlite3.Connection, sqlite3.Cursor, io.IOBase, tempfile.TemporaryDirectory, types.GeneratorType
_CONNECTIONS = socket.socket, threading.Thread, subprocess.Popen
_LOCKS = type(threading.Lock()), type(threading.RLock())
_CODE = type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType
_CLOCK_SLACK = 1  # seconds by which a file's time may lag
_SEED_STRIDE = 0x9E3779B1  # a prime near 2**32 over the golden ratio, whose multiples spread evenly over 32 bits


class Instance:
    """One `object` of the user's class. All its blocking methods run on one thread."""

    def __init__(self) -> None:
        self.worker = Worker()
        self.object: Any = None
        self.is_reusable = False
        self._made_at = time.time()
        self._initial_data: dict[str, Any] = {}

    @property
    def connections(self) -> dict[str, Any]:
        """The attributes that lead to a socket, a thread, a process or a library's client."""
        attributes = getattr(self.object, "__dict__", {})
        return {name: value for name, value in attributes.items() if any(map(_is_connection, self._reachable(value)))}

    def snapshot(self) -> None:
        """Copy the data that __init__ has just left. If all of it can be restored later, the instance is reusable."""
        if hasattr(self.object, "close") or not hasattr(self.object, "__dict__"):
            return
        connections = self.connections
        data = {name: value for name, value in vars(self.object).items() if name not in connections}
        if any(self._is_local_state(part) or _can_close(part) for part in self._reachable(data)):
            return
        try:
            self._initial_data = self._copy(data, connections)
        except Exception:  # whatever cannot be copied cannot be restored
            return
        self.is_reusable = True

    def restore(self) -> None:
        """Put back the snapshot's data. Connections stay, also those that an episode made."""
        connections = self.connections
        data = self._copy(self._initial_data, connections)
        attributes = vars(self.object)  # directly, to go round any properties or __setattr__ of the user's
        attributes.clear()
        attributes.update(data | connections)

    def reseed(self, seed: int) -> None:
        """Seed the object's generators, which would otherwise give every episode of the run the same first draw."""
        generators = filter(_is_generator, self._reachable(self._attributes()))
        # Each generator's seed is offset by its index, so that no two draw the same numbers.
        for index, generator in enumerate(generators):
            if isinstance(generator, np.random.Generator):
                fresh = type(generator.bit_generator)(seed + index * 2**32)
                generator.bit_generator.state = fresh.state
            else:
                set_seed = getattr(generator, "manual_seed", generator.seed)
                set_seed((seed + index * _SEED_STRIDE) % 2**32)

    def closers(self) -> list[Callable[[], Any]]:
        """The object's `close` method, or else that of each thing that it holds."""
        if hasattr(self.object, "close"):
            return [self.object.close]
        return [part.close for part in self._reachable(self._attributes(), stop_at=_can_close) if _can_close(part)]

    def _attributes(self) -> dict[str, Any]:
        return dict(getattr(self.object, "__dict__", {}))

    def _shared(self) -> dict[int, Any]:
        """By id, the objects that belong to the class or its module, and so are neither copied nor closed."""
        classes = type(self.object).__mro__
        modules = [sys.modules[base.__module__] for base in classes if base.__module__ in sys.modules]
        shared = [self.object, sys.stdout, sys.stderr]
        for owner in (*classes, *modules):
            shared += vars(owner).values()
        return {id(value): value for value in shared}

    def _reachable(self, value: Any, stop_at: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
        """Yield `value` and all that it holds, breadth first, short of what is shared or lies behind a connection."""
        seen = set(self._shared())
        queue = [value]  # which grows while it is read, and keeps its objects alive so that their ids stay unique
        for part in queue:
            if id(part) in seen or isinstance(part, _CODE) or type(part).__module__ == "logging":
                continue
            seen.add(id(part))
            yield part
            is_leaf = _is_connection(part) or isinstance(part, _LOCAL_STATE) or stop_at(part)
            if not is_leaf:
                queue += gc.get_referents(part)

    def _copy(self, data: dict[str, Any], connections: dict[str, Any]) -> dict[str, Any]:
        """A deep copy of `data`. Locks stay the same objects, and so does anything that a connection holds too."""
        kept = list(self._reachable(dict(connections)))
        kept += [part for part in self._reachable(data) if isinstance(part, _LOCKS)]
        # deepcopy takes whatever is in its memo for already copied.
        return copy.deepcopy(data, memo=self._shared() | {id(part): part for part in kept})

    def _is_local_state(self, value: Any) -> bool:
        """Whether a value is state that no copy restores, such as an open file or a temporary path made by __init__."""
        if isinstance(value, str | os.PathLike) and str(value).startswith(tempfile.gettempdir()):
            return os.path.exists(value) and os.stat(value).st_mtime > self._made_at - _CLOCK_SLACK
        return isinstance(value, _LOCAL_STATE)


def _can_close(value: Any) -> bool:
    return callable(getattr(type(value), "close", None))


def _is_connection(value: Any) -> bool:
    """Whether a value is a socket, a thread, a process, or a library's object that has `close`.

    The last kind counts because a client may connect only when it is first used.
    """
    if isinstance(value, _CONNECTIONS):
        return True
    if not _can_close(value):
        return False
    module_name = type(value).__module__
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return bool(file) and ("-packages/" in str(file) or module_name == "http.client")


def _is_generator(value: Any) -> bool:
    kinds = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
