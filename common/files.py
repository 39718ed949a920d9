"""File primitives: the cache folder, hashes, text, writes that are whole or absent, and unpickling without code."""

import ast
import codecs
import functools
import hashlib
import importlib
import io
import itertools
import json
import math
import os
import pickle
import re
import shutil
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import xxhash
from filelock import FileLock, Timeout

from common.messages import Stop, require

NULLS = ("null", "Null", "NULL", "~", "")
_SETTINGS_CHARACTERS, _SETTINGS_VALUES, _SETTINGS_DEPTH = 1_000_000, 100_000, 32
_CODE = (".py", ".c", ".h", ".cpp")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_COMPRESSED = {"gzip": rb"\x1f\x8b", "lzma": rb"\xfd7zXZ", "bz2": rb"BZh\d1AY", "pyzstd": rb"\(\xb5/\xfd|P\*M\x18"}


def cache_dir(name: str) -> Path:
    """A folder under $PLAINTUNE_CACHE."""
    path = Path(os.environ.get("PLAINTUNE_CACHE") or "~/.cache/plaintune").expanduser() / name
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Stop(f"Cannot create the cache {path}: {error.strerror}. Point PLAINTUNE_CACHE elsewhere.") from None
    return path


def digest(*parts: object) -> str:
    """A hash of bytes and JSON values."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=str).encode()
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@functools.cache
def code_digest() -> str:
    """A hash of all the code in common/, so that no cache outlives what filled it, wherever that moves."""
    return digest([file_digest(path) for path in sorted(Path(__file__).parent.rglob("*")) if path.suffix in _CODE])


def first_bytes(path: Path) -> bytes:
    """Enough of a user's file to tell its kind."""
    with path.open("rb") as file:
        start = file.read(64)
    require(
        not start.startswith(b"version https://git-lfs"),
        f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` beside it, or download it again.",
    )
    return start


def open_bytes(path: Path) -> IO[bytes]:
    start = first_bytes(path)
    library = next((name for name, magic in _COMPRESSED.items() if re.match(magic, start)), "io")
    return importlib.import_module(library).open(path, "rb")


def open_text(path: Path) -> io.TextIOWrapper:
    """A user's file as a stream of text, with its line endings and any byte-order mark of UTF-8 left in."""
    with open_bytes(path) as file:  # the sample: the start, then the first block that is more than ASCII
        sample = file.read(64)
        sample += next((b for b in iter(lambda: file.read(1 << 20), b"") if not (sample + b).isascii()), b"")
        while not sample[-2:].isascii() and (more := file.read(2)):  # it must not end inside a character
            sample += more
    # Only the first characters are judged for plausibility: by its defaults, it takes UTF-8 code for Windows-1252.
    options: dict[str, Any] = {"steps": 1, "chunk_size": 10, "threshold": 1, "preemptive_behaviour": False}
    may_be_wide = b"\0" in sample or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encodings = [name for name in _ENCODINGS if may_be_wide or "16" not in name and "32" not in name]
    if not (match := charset_normalizer.from_bytes(sample, cp_isolation=encodings, **options).best()):
        raise Stop(f"{path} is not text in UTF-8, UTF-16 or Windows-1252, or it mixes them. Save it as UTF-8.")
    return io.TextIOWrapper(open_bytes(path), match.encoding, newline="")


def imported_files(script: Path, roots: Sequence[Path] = ()) -> list[Path]:
    """The Python files beside it, or under `roots`, that it imports, in functions and through each other too."""
    found, ours = [script.resolve()], Path(__file__).resolve().parent
    for path in found:
        with suppress(SyntaxError, ValueError, OSError), warnings.catch_warnings(action="ignore"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if not isinstance(node, ast.Import | ast.ImportFrom):
                    continue
                level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
                places = path.parents[level - 1 : level] if level else [found[0].parent, *roots]
                for place, alias in itertools.product(places, node.names):
                    for part in f"{package}.{alias.name}".strip(".").split("."):
                        place = place.resolve() / part
                        files = (place.with_name(f"{part}.py"), place / "__init__.py")
                        found += [f for f in files if f.is_file() and f not in found and not f.is_relative_to(ours)]
    return found[1:]


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(partial: Path, final: Path) -> None:
    """Give a finished file or folder its real name, in one step that survives a power cut."""
    for path in [*partial.rglob("*"), partial]:
        sync(path)
    earlier = final.with_name(f".{final.name}.earlier")
    if final.is_dir() and any(final.iterdir()):  # a folder takes two steps, between which both are whole
        shutil.rmtree(earlier, ignore_errors=True)
        final.replace(earlier)
    partial.replace(final)
    sync(final.parent)
    shutil.rmtree(earlier, ignore_errors=True)


@contextmanager
def creating(*paths: Path) -> Iterator[None]:
    """Hold the lock of each file or folder that the block makes. None of them may exist."""
    with ExitStack() as locks:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = path.with_name(f".{path.name}.lock")
            try:
                locks.enter_context(FileLock(lock, blocking=False))
            except Timeout:
                raise Stop(f"Another process is writing {path}. Wait for it, or choose another name.") from None
            locks.callback(lock.unlink, missing_ok=True)
            require(not path.exists(), f"{path} exists already. Choose another name, or remove it.")
        yield


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with writing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise Stop(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise Stop(f"{path} is not valid JSON: {error}. Restore the file from where it came.") from None


def read_settings(path: Path) -> Any:
    """A file of flags or a sweep, in YAML or JSON. Values stay as they were typed: 1e-6, 007, no and 4:00:00 too."""
    import yaml

    class AsTyped(yaml.BaseLoader):
        depth = 0
        sizes: dict[int, int] = {}  # of each node, with its aliases written out

        def compose_node(self, parent: Any, index: Any) -> Any:
            where = f"{path} line {self.peek_event().start_mark.line + 1}"
            is_alias, self.depth = self.check_event(yaml.AliasEvent), self.depth + 1
            require(self.depth <= _SETTINGS_DEPTH, f"{where}: it is nested over {_SETTINGS_DEPTH} deep. Flatten it.")
            node, self.depth = super().compose_node(parent, index), self.depth - 1
            assert node
            if not is_alias:
                inner = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
                inner = () if isinstance(node, yaml.ScalarNode) else inner
                self.sizes[id(node)] = 1 + sum(self.sizes[id(each)] for each in inner)
            require(
                self.sizes.get(id(node), math.inf) <= _SETTINGS_VALUES,
                f"{where}: with its aliases written out, it has over {_SETTINGS_VALUES:,} values. Remove some.",
            )
            return node

        def construct_scalar(self, node: Any) -> Any:
            return None if node.style is None and node.value in NULLS else node.value

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            seen = set()
            for key, _ in node.value:
                name = str(key.value).lstrip("-").replace("-", "_")
                require(name not in seen, f"{path} line {key.start_mark.line + 1}: {name} is given twice. Keep one.")
                seen.add(name)
            return super().construct_mapping(node, deep)

    with open_text(path) as file:
        text = file.read(_SETTINGS_CHARACTERS + 1)
    require(len(text) <= _SETTINGS_CHARACTERS, f"{path} has over {_SETTINGS_CHARACTERS:,} characters. Shorten it.")
    try:
        return yaml.load(
            text.expandtabs(1) if path.suffix == ".json" else text, AsTyped
        )  # YAML takes JSON without tabs
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path} line {mark.line + 1}" if mark else path
        raise Stop(f"{where}: not valid YAML ({getattr(error, 'problem', error)}). Correct it.") from None


def unpickle(data: bytes, allowed: Collection[str]) -> Any:
    """Load a pickle that may name only the `allowed` classes ("module.Name"), and so cannot run code."""

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in allowed:
                raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not plain data")
            return super().find_class(module, name)

    return Restricted(io.BytesIO(data)).load()
