"""A user's Python: importing it, seeding it, and saying where it failed."""

import importlib
import importlib.util
import inspect
import pickle
import random
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from common.files import digest
from common.files.imports import imported_files
from common.messages import Stop, require, shorten

_OURS = Path(__file__).parent.parent
_imported: dict[str, tuple[ModuleType, list[Path]]] = {}


def find(flag: str, spec: str) -> tuple[Callable[..., Any], list[Path]]:
    """What FILE.py:NAME or MODULE:NAME stands for, and the user's files that importing it ran."""
    place, _, name = spec.rpartition(":")
    if place not in _imported:
        before = set(sys.modules)
        seed_generators("import")
        try:
            module = _from_file(flag, place) if re.search(r"\.py$|/", place) else _from_name(place)
        except Stop:
            raise
        except (Exception, SystemExit) as error:
            raise Stop(f"{flag} {spec}: importing it raised {error!r}. Correct the file or the name.") from None
        new = [getattr(sys.modules[key], "__dict__", {}).get("__file__") for key in sorted(sys.modules.keys() - before)]
        paths = [Path(file).resolve() for file in (module.__file__, *new) if isinstance(file, str)]
        libraries = [_OURS, *(Path(folder).resolve() / "lib" for folder in (sys.prefix, sys.base_prefix))]
        own = [p for p in paths if not any(map(p.is_relative_to, libraries)) and "-packages/" not in str(p)]
        own += [other for path in own for other in imported_files(path)]  # a function may import when it is called
        _imported[place] = module, [path for path in dict.fromkeys(own) if path.is_file()]
    (module, files), kind = _imported[place], "class" if flag == "--environment" else "function"
    functions = [key for key, f in vars(module).items() if callable(f) and inspect.getmodule(f) is module]
    require(
        callable(getattr(module, name, None)),
        f"{flag} {spec}: it has no {kind} {name} (found: {', '.join(functions) or 'none'}).",
    )
    return getattr(module, name), files


def kind_and_line(error: BaseException, files: Sequence[Path]) -> str:
    """The error's type, and the last line of the user's `files` that it passed through."""
    if error.args == (error.__cause__,) and error.__cause__:  # it stands in for one that would end the loop
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in files]
    return type(error).__name__ + (f" at {Path(frames[-1].filename).name} line {frames[-1].lineno}" if frames else "")


def describe(error: BaseException, files: Sequence[Path]) -> str:
    return f"{kind_and_line(error, files)}: {shorten(str(error), 300)}"


def _from_name(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _from_file(flag: str, file: str) -> ModuleType:
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"plaintune_user_{digest(str(path))}", path)
    if not path.is_file() or not spec or not spec.loader:
        raise Stop(f"{flag}: there is no Python file {file}. Check the path.")
    top = path.parent
    while (top.parent / "__init__.py").is_file():
        top = top.parent
    sys.path += map(str, (path.parent, top.parent, Path.cwd()))  # for its neighbours, its package and its project
    if re.search(rb"^\s*from \.", path.read_bytes(), re.MULTILINE):
        spec = importlib.util.spec_from_file_location(
            ".".join(path.relative_to(top.parent).with_suffix("").parts), path
        )
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def seed_generators(*parts: object) -> None:
    """The global ones, which nothing of ours draws from. Without `parts`, they are left alone."""
    if parts:
        number = int(digest(*parts)[:8], 16)
        random.seed(number)
        np.random.seed(number)
        torch.default_generator.manual_seed(number)


def generators_state() -> str:
    return digest(pickle.dumps((random.getstate(), np.random.get_state())), torch.get_rng_state().numpy().tobytes())
