"""Imports in common/ point one way."""

import ast
import subprocess
import sys

import pytest
from launching import ROOT

from common import files

LEVELS = {"kernels": 1, "data": 2, "model": 3, "run": 4, "rollouts": 4}  # the ground floor is 0
ENTRIES = {path.stem for path in (ROOT / "common").iterdir() if path.name != "__pycache__"}


def imports(source):
    """The dotted name of everything that `source` imports, in functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def wrong_imports(home, source):
    def allowed(top, entry="", *_):
        if top != "common":
            return top not in ("", "sweeps", "plaintune", *(path.stem for path in ROOT.glob("*.py")))
        return entry in ENTRIES and (entry in (home, *(ENTRIES - LEVELS.keys())) or LEVELS[entry] < LEVELS.get(home, 0))

    return [".".join(name) for name in imports(source) if not allowed(*name)]


def test_imports_point_down():
    assert LEVELS.keys() <= ENTRIES and len(ENTRIES) <= 16
    for path in (ROOT / "common").rglob("*.py"):
        assert not wrong_imports(path.relative_to(ROOT / "common").parts[0], path.read_text()), path


@pytest.mark.parametrize(
    ("home", "line"),
    [
        ("data", "from common.model import Pack"),
        ("run", "def f():\n    from common import rollouts"),
        ("memory.py", "import common.kernels.cpu"),
        ("model", "from common.chat import Chat"),
        ("model", "from ..run import Run"),
        ("run", "import sweeps.lib.results"),
    ],
)
def test_the_check_sees_a_wrong_import(home, line):
    assert wrong_imports(home, line)


def test_readers_never_import_formats():
    for path in (ROOT / "common/data/readers").glob("*.py"):
        assert ["common", "data", "formats"] not in [name[:3] for name in imports(path.read_text())], path


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("*.py")))
def test_a_script_imports_from_a_few_faces(script):
    names = [name for name in imports((ROOT / script).read_text()) if name[0] == "common"]
    assert max(map(len, names)) == 3 and {name[1] for name in names} <= ENTRIES
    assert len({name[1] for name in names}) <= 12


def test_the_tools_that_compare_runs_need_no_torch():
    check = "import sys, sweeps.report.__main__, sweeps.converge.__main__; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", ["files.py", "data/readers/files.py", "moved/far/away.py", "kernels/cpu/ops.c"])
def test_cache_keys_cover_every_source_file_wherever_it_is(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "__file__", str(tmp_path / "files/__init__.py"))
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    digests = set()
    for text in "ab":
        (tmp_path / name).write_text(text)
        digests.add(files.code_digest.__wrapped__())
    assert len(digests) == 2
