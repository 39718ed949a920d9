"""Runs a user's Python: importing it, seeding it, and ending a call that hangs."""

import faulthandler
import importlib
import importlib.util
import inspect
import random
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from common import failure
from common.files import digest
from common.messages import Stop, require

_AFTER_A_SIGNAL = 1  # seconds that a call still gets. Its scores will not be used
_OURS = Path(__file__).parent.parent
_imported: dict[str, tuple[ModuleType, list[Path]]] = {}


class Overdue(BaseException):
    """Raised inside a call that took too long. It is no Exception, so that few handlers swallow it."""


def find(flag: str, spec: str) -> tuple[Callable[..., Any], list[Path]]:
    """What FILE.py:NAME or MODULE:NAME stands for, and the user's files that importing it ran."""
    place, _, name = spec.rpartition(":")
    if place not in _imported:
        before = set(sys.modules)
        generators.seed("import")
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
        for path in own:  # and the neighbours that a function imports only when it is called
            names = re.findall(
                r"^\s*(?:from|import) \.?(\w+)", path.read_text("latin-1") if path.is_file() else "", re.M
            )
            own += sorted({path.with_name(f"{name}.py") for name in names} - set(own))
        _imported[place] = module, [path for path in dict.fromkeys(own) if path.is_file()]
    (module, files), kind = _imported[place], "class" if flag == "--environment" else "function"
    functions = [key for key, f in vars(module).items() if callable(f) and inspect.getmodule(f) is module]
    require(
        callable(getattr(module, name, None)),
        f"{flag} {spec}: it has no {kind} {name} (found: {', '.join(functions) or 'none'}).",
    )
    return getattr(module, name), files


def line_of(error: BaseException, files: Sequence[Path]) -> str:
    """The last line of the user's `files` that it passed through, as " at FILE line N"."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in files]
    return f" at {Path(frames[-1].filename).name} line {frames[-1].lineno}" if frames else ""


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


class _Generators:
    """The global ones, which nothing of ours draws from."""

    def __init__(self) -> None:
        self._draws, self._state = 0, ""

    def seed(self, *parts: object) -> None:
        self.draws()
        number = int(digest(*parts)[:8], 16)
        random.seed(number)
        np.random.seed(number)
        torch.default_generator.manual_seed(number)
        self._state = self._current()

    def draws(self) -> int:
        """A count that has risen if anything was drawn since it was last asked for."""
        before, self._state = self._state, self._current()
        self._draws += before != self._state
        return self._draws

    @staticmethod
    def _current() -> str:
        numpy: Any = np.random.get_state()
        return digest(hash(random.getstate()[1]), numpy[1].tobytes(), numpy[2], torch.get_rng_state().numpy().tobytes())


generators = _Generators()


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `Overdue` in the block after `seconds` (0 is never), and again until it ends.

    The block stays in the main thread and keeps SIGALRM, because graders use both. A thread sends SIGPROF to one that
    waits, and the kernel to one that holds the interpreter's lock. One that cannot be reached ends the process.
    """
    began, main, done = time.monotonic(), threading.get_ident(), threading.Event()

    def is_overdue() -> bool:
        now, signalled = time.monotonic(), failure.job.signalled_at if failure.job.rescue else None
        return 0 < seconds < now - began or (signalled is not None and now - max(began, signalled) > _AFTER_A_SIGNAL)

    def interrupt(*_: object) -> None:
        if not done.is_set() and is_overdue():
            raise Overdue

    def watch() -> None:
        while not done.wait(0.5):
            if is_overdue():
                signal.pthread_kill(main, signal.SIGPROF)

    signal.signal(signal.SIGPROF, interrupt)
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    if seconds:
        signal.setitimer(signal.ITIMER_PROF, seconds, 0.5)
        faulthandler.dump_traceback_later(seconds + 60, exit=True, file=2)
    try:
        yield
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()
        watcher.join()
