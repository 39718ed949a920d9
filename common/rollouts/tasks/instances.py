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
_LINKS = socket.socket, threading.Thread, subprocess.Popen
_LOCKS = type(threading.Lock()), type(threading.RLock())
_CODE = type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType
_CLOCK_SLACK = 1  # seconds by which a file's time may lag


class Instance:
    """One `object` of the user's class. All its blocking methods run on one thread."""

    def __init__(self) -> None:
        self.worker = Worker()
        self.object: Any = None
        self.is_reusable = False
        self._made_at = time.time()
        self._data: dict[str, Any] = {}

    @property
    def connections(self) -> dict[str, Any]:
        """The attributes that lead to a socket, a thread, a process or a library's client."""
        held = getattr(self.object, "__dict__", {}).items()
        return {name: value for name, value in held if any(map(_is_link, self._parts(value)))}

    def remember(self) -> None:
        """Straight after __init__, unless that drew random numbers, which may be its task."""
        if hasattr(self.object, "close") or not hasattr(self.object, "__dict__"):
            return
        connections = self.connections
        data = {name: value for name, value in vars(self.object).items() if name not in connections}
        if any(self._is_local_state(part) or _can_close(part) for part in self._parts(data)):
            return
        try:
            self._data, self.is_reusable = self._copy(data, connections), True
        except Exception:  # whatever cannot be copied cannot be put back
            return

    def restore(self) -> None:
        """Connections stay, also those that an episode made."""
        attributes, connections = vars(self.object), self.connections
        data = self._copy(self._data, connections)
        attributes.clear()
        attributes.update(data | connections)

    def reseed(self, seed: int) -> None:
        """Its own generators, which would otherwise give every episode of the run the same first draw."""
        for number, part in enumerate(filter(_is_generator, self._parts(self._attributes()))):
            if isinstance(part, np.random.Generator):
                part.bit_generator.state = type(part.bit_generator)(seed + number * 2**32).state
            else:
                getattr(part, "manual_seed", part.seed)((seed + number * 0x9E3779B1) % 2**32)

    def closers(self) -> list[Callable[[], Any]]:
        """Its own `close`, or else that of each thing that it holds."""
        if hasattr(self.object, "close"):
            return [self.object.close]
        return [part.close for part in self._parts(self._attributes(), stop_at=_can_close) if _can_close(part)]

    def _attributes(self) -> dict[str, Any]:
        return dict(getattr(self.object, "__dict__", {}))

    def _shared(self) -> dict[int, Any]:
        """What belongs to its class or its module, and so is neither copied nor closed."""
        kinds = type(self.object).__mro__
        owners = [*kinds, *(sys.modules[kind.__module__] for kind in kinds if kind.__module__ in sys.modules)]
        shared = [value for owner in owners for value in list(vars(owner).values())]
        return {id(value): value for value in (self.object, sys.stdout, sys.stderr, *shared)}

    def _parts(self, value: Any, stop_at: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
        """It and all that it holds, short of what is shared or lies behind a link."""
        seen, waiting = set(self._shared()), [value]
        for part in waiting:
            if id(part) not in seen and not isinstance(part, _CODE) and type(part).__module__ != "logging":
                seen.add(id(part))
                yield part
                if not (_is_link(part) or isinstance(part, _LOCAL_STATE) or stop_at(part)):
                    waiting += gc.get_referents(part)

    def _copy(self, data: dict[str, Any], connections: dict[str, Any]) -> dict[str, Any]:
        """What a connection holds too stays the same object, and so does a lock."""
        kept = [*self._parts(dict(connections)), *(part for part in self._parts(data) if isinstance(part, _LOCKS))]
        return copy.deepcopy(data, self._shared() | {id(part): part for part in kept})

    def _is_local_state(self, value: Any) -> bool:
        if isinstance(value, str | os.PathLike) and str(value).startswith(tempfile.gettempdir()):
            return os.path.exists(value) and os.stat(value).st_mtime > self._made_at - _CLOCK_SLACK
        return isinstance(value, _LOCAL_STATE)


def _can_close(value: Any) -> bool:
    return callable(getattr(type(value), "close", None))


def _is_link(value: Any) -> bool:
    """A library's client may connect only when it is first used."""
    if isinstance(value, _LINKS):
        return True
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None) if _can_close(value) else None
    return bool(file) and ("-packages/" in str(file) or type(value).__module__ == "http.client")


def _is_generator(value: Any) -> bool:
    kinds = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
