"""An environment's instances. No episode finds another's state, and connections do not pile up.

A class for TRL connects in __init__ and never closes, so its instances are reused, with their data put back as __init__
left it. Each episode gets a new instance if the class has `close`, or if __init__ made what cannot be put back.
"""

import copy
import io
import os
import sqlite3
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from common.rollouts.loop import Worker

_LOCAL_STATE = sqlite3.Connection, sqlite3.Cursor, io.IOBase, tempfile.TemporaryDirectory, types.GeneratorType
_CLOCK_SLACK = 1  # seconds by which a file's time may lag


class Instance:
    """One `object` of the user's class. All its blocking methods run on one thread."""

    def __init__(self) -> None:
        self.worker = Worker()
        self.object: Any = None
        self.is_reusable = False
        self._made_at = time.time()
        self._data: dict[str, Any] = {}

    def remember(self) -> None:
        """Straight after __init__, unless that drew random numbers, which may be its task."""
        if hasattr(self.object, "close") or not hasattr(self.object, "__dict__"):
            return
        if not any(map(self._is_local_state, self._held())):
            data = {name: value for name, value in vars(self.object).items() if not self._is_connection(value)}
            self._data, self.is_reusable = self._copy(data), True

    def restore(self) -> None:
        """Connections stay, also those that an episode made."""
        attributes = vars(self.object)
        connections = {name: value for name, value in attributes.items() if self._is_connection(value)}
        attributes.clear()
        attributes.update(self._copy(self._data) | connections)

    def closers(self) -> list[Callable[[], Any]]:
        """Its own `close`, or else that of each thing that it holds."""
        holders = [self.object] if hasattr(self.object, "close") else self._held()
        return [holder.close for holder in holders if callable(getattr(holder, "close", None))]

    def _shared(self) -> dict[int, Any]:
        """What belongs to its class or its module, and so is neither copied nor closed."""
        kinds = type(self.object).__mro__
        owners = [*kinds, *(sys.modules[kind.__module__] for kind in kinds if kind.__module__ in sys.modules)]
        shared = [value for owner in owners for value in list(vars(owner).values())]
        return {id(value): value for value in (self.object, sys.stdout, sys.stderr, *shared)}

    def _held(self) -> Iterator[Any]:
        shared = self._shared()
        return (value for value in getattr(self.object, "__dict__", {}).values() if id(value) not in shared)

    def _copy(self, value: Any) -> Any:
        return copy.deepcopy(value, self._shared())

    def _is_local_state(self, value: Any) -> bool:
        if isinstance(value, str | os.PathLike) and str(value).startswith(tempfile.gettempdir()):
            return os.path.exists(value) and os.stat(value).st_mtime > self._made_at - _CLOCK_SLACK
        return isinstance(value, _LOCAL_STATE)

    def _is_connection(self, value: Any) -> bool:
        if isinstance(value, _LOCAL_STATE):
            return False
        if any(hasattr(type(value), name) for name in ("close", "aclose", "__del__")):
            return True
        try:
            self._copy(value)
        except Exception:  # it holds a socket, a thread or a lock
            return True
        return False
