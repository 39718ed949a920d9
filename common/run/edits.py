"""Tells whether a run's code was edited. Comments are no edit, and neither is a new release of one of our scripts.

`make stock` lists our scripts in stock.json, after any change to them.
"""

import ast
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from common.files import digest, file_digest, read_json, write_json
from common.files.imports import imported_files

STOCK = Path(__file__).with_name("stock.json")


def describe(script: Path, others: Sequence[Path]) -> dict[str, Any]:
    """What config.json says of the script and the user's other files. A name that occurs again has its folder too."""
    paths: dict[str, Path] = {}
    roots = [Path(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    for path in dict.fromkeys([script, *imported_files(script, roots), *others]):
        paths[f"{path.parent.name}/{path.name}" if path.name in paths else path.name] = path
    logic = {name: logic_digest(path) for name, path in paths.items()}
    stock = read_json(STOCK)
    return {
        "code": {name: file_digest(path) for name, path in paths.items()},
        "code-logic": logic,
        "stock-script": logic[script.name] in (*stock["current"].values(), *stock["0.1.0"]),
    }


def changed(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The files whose code differs from that of the run in `folder`."""
    return [
        name
        for name, content in now["code"].items()
        if before["code"].get(name, content) != content and _logic_then(folder, before, name) != now["code-logic"][name]
    ]


def edited(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Those that the user changed."""
    script = before["script"]
    digests = {before["code"].get(script), _logic_then(folder, before, script)}
    was_stock = before.get("stock-script", not digests.isdisjoint(read_json(STOCK)["0.1.0"]))
    is_upgrade = was_stock and now["stock-script"]
    return [name for name in changed(folder, before, now) if not (name == script and is_upgrade)]


def logic_digest(path: Path) -> str:
    """Of a file's syntax tree, without docstrings. It is the same under every version of Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return digest(list(_tokens(ast.parse(path.read_bytes()))))
    except (SyntaxError, ValueError, RecursionError):  # such as a compiled module
        return file_digest(path)


def _tokens(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _tokens(item)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield f"({type(node).__name__}"
        for name, value in ast.iter_fields(node):
            if value not in (None, []):  # later versions add fields that are empty
                yield name
                yield from _tokens(value)
        yield ")"


def _logic_then(folder: Path, before: dict[str, Any], name: str) -> str | None:
    """The runs of 0.1.0 do not have it, but they have copies of their script."""
    if "code-logic" in before:
        return before["code-logic"].get(name)
    copies = (path for path in folder.glob("*.py") if file_digest(path) == before["code"].get(name))
    return next(map(logic_digest, copies), None)


def current_stock() -> dict[str, str]:
    return {path.name: logic_digest(path) for path in sorted(Path(__file__).parents[2].glob("*.py"))}


def write_stock() -> None:
    write_json(STOCK, read_json(STOCK) | {"current": current_stock()})
