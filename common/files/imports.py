"""Finds the files that a user's code imports, without running it."""

import ast
import itertools
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def imported_files(script: Path, roots: Sequence[Path] = ()) -> list[Path]:
    """The Python files beside it, or under `roots`, that it imports, in functions and through each other too."""
    found, ours = [script.resolve()], Path(__file__).resolve().parents[1]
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
