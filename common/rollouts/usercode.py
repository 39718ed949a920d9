"""A user's Python: importing it, calling it, reading what it returns, and saying where it failed."""

import functools
import importlib
import importlib.util
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from common.files import digest
from common.files.imports import imported_files
from common.messages import Stop, require, shorten
from common.rollouts import generators
from common.rollouts.loop import Exited, Overdue

_OURS = Path(__file__).parent.parent
_OF_A_SERVICE = re.compile("Connect|HTTP|APIError|Transport|WebSocket|Rpc|RateLimit|Unavailable|ServerError")
_OF_A_PATH = FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError
_imported: dict[str, tuple[ModuleType, list[Path]]] = {}


def find(flag: str, spec: str) -> tuple[Callable[..., Any], list[Path]]:
    """What FILE.py:NAME or MODULE:NAME stands for, and the user's files that importing it ran."""
    place, _, name = spec.rpartition(":")
    if place not in _imported:
        before = set(sys.modules)
        generators.route_draws()
        generators.seed_the_globals(generators.Generators("import"))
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


def bound(
    function: Callable[..., Any], given: dict[str, Any], offered: dict[str, Any], who: str, where: str
) -> Callable[[], Any]:
    """The call with those of `given` that it takes, and those of `offered` that it names."""
    parameters, available = inspect.signature(function).parameters.values(), offered | given
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    for name in (each.name for each in named if each.default is each.empty and each.name not in available):
        raise Stop(
            f'{who} takes "{name}", which {where} does not have (available: {", ".join(available)}). '
            "Pass --data with that column, rename the argument, or give it a default."
        )
    arguments = {each.name: available[each.name] for each in named if each.name in available}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return functools.partial(function, **(given | arguments if takes_all else arguments))


def as_reward(value: Any, who: str, where: str, more: str = "") -> float | None:
    """None stays None. Any number counts, also in a tensor, and anything else stops the run."""
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        number = (
            math.nan if isinstance(value, str | bytes) else float(value.item() if hasattr(value, "item") else value)
        )
        if math.isfinite(number):
            return number
    raise Stop(f"{who} returned {shown(value)} for {where}. Return a finite number, or None where none applies.{more}")


def as_data(value: Any, depth: int = 8) -> Any:
    """What JSON can hold of it, so that it reaches other ranks and the log. The rest is described."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict) and depth:
        return {key if isinstance(key, str) else shown(key): as_data(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth:
        return [as_data(item, depth - 1) for item in value]
    is_plain = type(value) in (str, float, bool, type(None)) or (type(value) is int and value.bit_length() < 4096)
    return value if is_plain else shown(value)


def shown(value: Any, as_text: Callable[[Any], str] = repr, limit: int = 60) -> str:
    """Even that may fail, as for a number of too many digits."""
    try:
        return shorten(as_text(value), limit)
    except Exception:
        return f"an unprintable {type(value).__name__}"


def is_about_a_reply(error: BaseException) -> bool:
    """Code may trip over a reply in any way. Only a failing service, or an exit, is surely not the policy's doing."""
    if isinstance(error, Exited) or (isinstance(error, OSError) and not isinstance(error, _OF_A_PATH)):
        return False
    if any(_OF_A_SERVICE.search(kind.__name__) for kind in type(error).__mro__):
        return False
    return error.__cause__ is None or is_about_a_reply(error.__cause__)


def message_of(error: BaseException) -> str:
    text = shown(error, str, sys.maxsize) or shown(error)
    return f"{text} (--tool-timeout)" if isinstance(error, Overdue) else text


def kind_and_line(error: BaseException, files: Sequence[Path]) -> str:
    """The error's type, and the last line of the user's `files` that it passed through."""
    if isinstance(error, Exited) and error.__cause__:
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in files]
    return type(error).__name__ + (f" at {Path(frames[-1].filename).name} line {frames[-1].lineno}" if frames else "")


def describe(error: BaseException, files: Sequence[Path]) -> str:
    return f"{kind_and_line(error, files)}: {shorten(message_of(error), 300)}"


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
