"""Machinery that the scripts share. docs/architecture.md has the map, and lists what a fork may rely on.

This file keeps the import paths of the first release alive: `common.chat` is `common.data.chat`, and so on.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "data": "chat order",
    "model": "export lora packing reference selfcheck weights",
    "rollouts": "rewards sampler",
    "run": "checkpoint guards",
}
_NEW_PATHS = {f"common.{name}": f"common.{home}.{name}" for home, names in _MOVED.items() for name in names.split()}


class _OldPaths(MetaPathFinder, Loader):
    """Gives an old path the very module that the new one has, when it is first asked for."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _NEW_PATHS else None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = importlib.import_module(_NEW_PATHS[placeholder.__name__])


sys.meta_path.append(_OldPaths())
