"""Finds the files that a user's code imports, without running it."""

import ast
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path


def imported_files(script: Path, roots: Sequence[Path] = ()) -> list[Path]:
    """The Python files beside `script`, or under `roots`, that it imports, also in functions and through each other.

    The files of common/ are left out.
    """
    script = script.resolve()
    common = Path(__file__).resolve().parents[1]
    found = [script]
    for importer in found:  # the list grows as imports are found
        with suppress(SyntaxError, ValueError, OSError), warnings.catch_warnings(action="ignore"):
            for path in _candidate_files(importer, [script.parent, *roots]):
                if path.is_file() and path not in found and not path.is_relative_to(common):
                    found.append(path)
    return found[1:]  # without the script


def _candidate_files(importer: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Every path that an import statement in the file `importer` could mean. Most do not exist."""
    for node in ast.walk(ast.parse(importer.read_bytes())):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
            folders = roots
        elif isinstance(node, ast.ImportFrom):
            modules = [f"{node.module}.{alias.name}" if node.module else alias.name for alias in node.names]
            # A relative import starts `level` folders up. The slice is empty if that is above the file system's root.
            folders = importer.parents[node.level - 1 : node.level] if node.level else roots
        else:
            continue
        for folder in folders:
            for module in modules:
                yield from _files_along(folder, module)


def _files_along(folder: Path, module: str) -> Iterator[Path]:
    """For the module a.b: a.py, a/__init__.py, a/b.py and a/b/__init__.py."""
    for part in module.split("."):
        folder = folder.resolve() / part
        yield folder.with_name(f"{part}.py")
        yield folder / "__init__.py"
