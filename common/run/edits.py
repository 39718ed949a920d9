"""Tells whether a run's code was edited. Comments are no edit, and neither is a new release of one of our scripts.

A stock script is one of ours, unedited. `make stock` lists their digests in stock.json, after any change to them.
"""

import ast
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from common.files import digest, file_digest, read_json, write_json
from common.files.imports import imported_files
from common.records import Config, earlier_releases

STOCK = Path(__file__).with_name("stock.json")


def describe(script: Path, other_files: Sequence[Path]) -> Config:
    """The entries of config.json that identify the script and the user's other files."""
    paths = _files_by_name(script, other_files)
    logic = {name: logic_digest(path) for name, path in paths.items()}
    stock_scripts = [*read_json(STOCK)["current"].values(), *earlier_releases.SCRIPTS_OF_0_1_0]
    return {
        "code": {name: file_digest(path) for name, path in paths.items()},
        "code-logic": logic,
        "stock-script": logic[script.name] in stock_scripts,
    }


def _files_by_name(script: Path, other_files: Sequence[Path]) -> dict[str, Path]:
    """The script, what it imports, and `other_files`. A name that is taken gets its folder's name in front."""
    roots = [Path(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    paths: dict[str, Path] = {}
    for path in dict.fromkeys([script, *imported_files(script, roots), *other_files]):  # each path once
        name = f"{path.parent.name}/{path.name}" if path.name in paths else path.name
        paths[name] = path
    return paths


def changed(folder: Path, before: Config, now: Config) -> list[str]:
    """The files whose code differs from that of the run in `folder`."""
    names = []
    for name, bytes_digest in now["code"].items():
        has_other_bytes = name in before["code"] and before["code"][name] != bytes_digest
        if has_other_bytes and _stored_logic(folder, before, name) != now["code-logic"][name]:
            names.append(name)
    return names


def edited(folder: Path, before: Config, now: Config) -> list[str]:
    """The files that the user changed. A stock script that an upgrade has replaced is not among them."""
    script = before["script"]
    was_stock = earlier_releases.ran_stock_script(before, _stored_logic(folder, before, script))
    is_upgrade = was_stock and now["stock-script"]
    names = changed(folder, before, now)
    return [name for name in names if name != script] if is_upgrade else names


def _stored_logic(folder: Path, before: Config, name: str) -> str | None:
    """The `logic_digest` that the file `name` had in the stored run, if that is known."""
    return earlier_releases.logic_digest_of(folder, before, name, logic_digest)


def logic_digest(path: Path) -> str:
    """A hash of a file's syntax tree without its docstrings, which is the same under every version of Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return digest(list(_tokens(ast.parse(path.read_bytes()))))
    except (SyntaxError, ValueError, RecursionError):  # the file may be a compiled module
        return file_digest(path)


def _tokens(node: Any) -> Iterator[str]:
    """Flatten a syntax tree into strings."""
    if isinstance(node, list):
        for item in node:
            yield from _tokens(item)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not _is_docstring(node):
        yield f"({type(node).__name__}"
        for name, value in ast.iter_fields(node):
            if value not in (None, []):  # later versions of Python add fields that are empty
                yield name
                yield from _tokens(value)
        yield ")"


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def current_stock() -> dict[str, str]:
    """The logic digest of each script in the project's root."""
    return {path.name: logic_digest(path) for path in sorted(Path(__file__).parents[2].glob("*.py"))}


def write_stock() -> None:
    write_json(STOCK, {"current": current_stock()})
