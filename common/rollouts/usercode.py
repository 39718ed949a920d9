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

from common.files import digest, file_digest
from common.files.imports import imported_files
from common.messages import Stop, require, shorten
from common.rollouts import generators
from common.rollouts.loop import Exited, Overdue

_COMMON = Path(__file__).parent.parent
_SERVICE_ERROR_NAME = re.compile("Connect|HTTP|APIError|Transport|WebSocket|Rpc|RateLimit|Unavailable|ServerError")
_PATH_ERRORS = FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError
_imported: dict[str, tuple[ModuleType, list[Path]]] = {}  # by `_version_of`: the module, and the user's files


def find(flag: str, spec: str) -> tuple[Callable[..., Any], list[Path]]:
    """Return the callable that FILE.py:NAME or MODULE:NAME stands for, and the user's files that it may run."""
    file_or_module, _, name = spec.rpartition(":")
    version = _version_of(file_or_module)
    if version not in _imported:
        modules_before = set(sys.modules)
        module = _import(flag, spec, file_or_module)
        _imported[version] = module, _user_files(module, sorted(sys.modules.keys() - modules_before))
    module, files = _imported[version]
    kind = "class" if flag == "--environment" else "function"
    defined = [key for key, value in vars(module).items() if callable(value) and inspect.getmodule(value) is module]
    require(
        callable(getattr(module, name, None)),
        f"{flag} {spec}: it has no {kind} {name} (found: {', '.join(defined) or 'none'}).",
    )
    return getattr(module, name), files


def _version_of(file_or_module: str) -> str:
    """A key that changes when a file is edited, as it may be between two runs in one notebook."""
    path = Path(file_or_module).expanduser()
    return f"{file_or_module} {file_digest(path)}" if path.is_file() else file_or_module


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The function's parameters, without *args and **kwargs."""
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.kind not in variadic]


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    """Whether the function has **kwargs."""
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def bind(
    function: Callable[..., Any], given: dict[str, Any], if_named: dict[str, Any], who: str, where: str
) -> Callable[[], Any]:
    """Bind the arguments that the function names, from `given` or else from `if_named`.

    Any **kwargs get the rest of `given`, but none of `if_named`. `who` and `where` name the code and the row in errors.
    """
    available = if_named | given
    arguments = {}
    for parameter in named_parameters(function):
        if parameter.name in available:
            arguments[parameter.name] = available[parameter.name]
        elif parameter.default is parameter.empty:
            raise Stop(
                f'{who} takes "{parameter.name}", which {where} does not have (available: {", ".join(available)}). '
                "Pass --data with that column, rename the argument, or give it a default."
            )
    if takes_any_keyword(function):
        arguments = given | arguments
    return functools.partial(function, **arguments)


def as_reward(value: Any, who: str, where: str, detail: str = "") -> float | None:
    """Read a returned reward: None, or any finite number, also in a tensor. Anything else stops the run."""
    if value is None:
        return None
    if not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            number = float(value.item() if hasattr(value, "item") else value)
            if math.isfinite(number):
                return number
    raise Stop(
        f"{who} returned {shown(value)} for {where}. Return a finite number, or None where none applies.{detail}"
    )


def as_json(value: Any, depth: int = 8) -> Any:
    """Keep what JSON can hold of a value, so that it can reach other ranks and the log. The rest becomes its repr."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict) and depth:
        return {key if isinstance(key, str) else shown(key): as_json(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth:
        return [as_json(item, depth - 1) for item in value]
    # Python refuses to print an integer of very many digits.
    is_plain = type(value) in (str, float, bool, type(None)) or (type(value) is int and value.bit_length() < 4096)
    return value if is_plain else shown(value)


def shown(value: Any, as_text: Callable[[Any], str] = repr, limit: int = 60) -> str:
    """A short text of the value, for a message. Even `repr` may fail, as it does for a number of too many digits."""
    try:
        return shorten(as_text(value), limit)
    except Exception:
        return f"an unprintable {type(value).__name__}"


def may_be_policys_fault(error: BaseException) -> bool:
    """False only for a failing service or an exit. Any other error may be the user's code tripping over a reply."""
    if isinstance(error, Exited):
        return False
    # An OSError counts as a service's, unless it is about a path, which may have come from a reply.
    if isinstance(error, OSError) and not isinstance(error, _PATH_ERRORS):
        return False
    if any(_SERVICE_ERROR_NAME.search(base.__name__) for base in type(error).__mro__):
        return False
    return error.__cause__ is None or may_be_policys_fault(error.__cause__)


def message_of(error: BaseException) -> str:
    text = shown(error, str, sys.maxsize) or shown(error)
    return f"{text} (--tool-timeout)" if isinstance(error, Overdue) else text


def kind_and_line(error: BaseException, files: Sequence[Path]) -> str:
    """The error's type, and the last line of the user's `files` that it passed through."""
    if isinstance(error, Exited) and error.__cause__:
        error = error.__cause__
    kind = type(error).__name__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in files]
    if not frames:
        return kind
    return f"{kind} at {Path(frames[-1].filename).name} line {frames[-1].lineno}"


def describe(error: BaseException, files: Sequence[Path]) -> str:
    return f"{kind_and_line(error, files)}: {shorten(message_of(error), 300)}"


def _import(flag: str, spec: str, file_or_module: str) -> ModuleType:
    """Import a file or a module."""
    generators.route_draws()  # before the user's code can bind a name such as `random.choice`
    generators.seed_the_globals(generators.Generators("import"))  # so that what the import draws is always the same
    is_file = re.search(r"\.py$|/", file_or_module)
    try:
        return _import_file(flag, file_or_module) if is_file else _import_module(file_or_module)
    except Stop:
        raise
    except (Exception, SystemExit) as error:
        raise Stop(f"{flag} {spec}: importing it raised {error!r}. Correct the file or the name.") from None


def _user_files(module: ModuleType, new_modules: list[str]) -> list[Path]:
    """The files of a module and of the modules that importing it loaded, apart from libraries and common/."""
    new_files = [getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in new_modules]
    loaded = [Path(file).resolve() for file in (module.__file__, *new_files) if isinstance(file, str)]
    libraries = [_COMMON, Path(sys.prefix).resolve() / "lib", Path(sys.base_prefix).resolve() / "lib"]

    def is_in_a_library(path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in libraries) or "-packages/" in str(path)

    user_files = [path for path in loaded if not is_in_a_library(path)]
    importable = [other for path in user_files for other in imported_files(path)]  # a function may import when called
    return [path for path in dict.fromkeys(user_files + importable) if path.is_file()]


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(flag: str, file: str) -> ModuleType:
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"plaintune_user_{digest(str(path))}", path)
    if not path.is_file() or not spec or not spec.loader:
        raise Stop(f"{flag}: there is no Python file {file}. Check the path.")
    top_package = path.parent
    while (top_package.parent / "__init__.py").is_file():
        top_package = top_package.parent
    package_root = top_package.parent
    sys.path += map(str, (path.parent, package_root, Path.cwd()))  # for its neighbours, its package and its project
    has_relative_imports = re.search(rb"^\s*from \.", path.read_bytes(), re.MULTILINE)
    if has_relative_imports:
        dotted_name = ".".join(path.relative_to(package_root).with_suffix("").parts)
        spec = importlib.util.spec_from_file_location(dotted_name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module
