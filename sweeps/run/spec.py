"""A sweep file, and the trials that it stands for. docs/sweeps.md describes the format."""

import contextlib
import io
import itertools
import math
import random
import re
import typing
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import ModuleType
from typing import Any

from common.files import digest
from common.files.settings import NULLS, read_settings
from common.flags import overridden, parse
from common.messages import Stop, require, warn
from common.messages.credentials import without_credentials
from sweeps.command import ROOT, import_script, workload

_KEYS = (
    "script",
    "flags",
    "grid",
    "random",
    "trials",
    "search_seed",
    "seeds",
    "when",
    "scale",
    "ranks",
    "slurm",
    "engine",
)
MAX_TRIALS = 10_000


@dataclass
class Trial:
    name: str
    flags: dict[str, Any]

    def arguments(self, run_dir: Path) -> list[str]:
        """Words for the script. They are passed as they are, never through a shell."""
        words = []
        for name, value in {**self.flags, "run_dir": run_dir}.items():
            flag, values = f"--{name.replace('_', '-')}", value if isinstance(value, list) else [value]
            words += [f"{flag}={item}" for item in values if item is not None] if values else [flag]
        return words

    def parse(self, script: ModuleType, path: Path) -> Any:
        """The script's `Args`, as it will read them. `path` is the sweep file."""
        file = Path(str(script.__file__)).name
        for name in self.flags.keys() - {item.name for item in fields(script.Args)}:
            raise Stop(f"{path}: {file} has no flag {name}. See `python {file} --help`.")
        types = typing.get_type_hints(script.Args)
        for name, value in self.flags.items():
            many = typing.get_origin(types[name]) in (list, tuple)
            require(
                many or not isinstance(value, list) or len(value) == 1,
                f"{path}: {name} takes one value, but has a list. To try each, put that list under `grid`.",
            )
        try:
            with contextlib.redirect_stderr(io.StringIO()) as complaint:
                return parse(script.Args, self.arguments(Path()))
        except (Stop, SystemExit) as error:
            shown = re.sub(r"(\x1b\[[\d;]*m|[\s\u2500-\u257f])+", " ", complaint.getvalue())
            cause = error if isinstance(error, Stop) else shown.strip()
            raise Stop(f"{path}, trial {self.name}: {cause}\nNo trial was started.") from None


@dataclass
class Sweep:
    script: Path
    trials: list[Trial]
    ranks: int = 1  # on each node
    slurm: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)  # the servers that a Slurm job starts


def read_sweep(path: Path, overrides: dict[str, Any]) -> Sweep:
    """`overrides` replace flags in every trial, and end any search over them."""
    if not path.exists() and path.parts[:2] == ("sweeps", "recipes") and (ROOT / path).is_file():
        path = ROOT / path  # one of ours, from outside a clone
    require(path.is_file(), f"There is no sweep file {path}. The recipes are in {ROOT / 'sweeps/recipes'}.")
    spec = read_settings(path)
    require(isinstance(spec, dict), f"{path}: a sweep file is a YAML mapping, starting with `script: dpo.py`.")
    without_credentials("", [spec, overrides])  # so that no message shows them
    for key in spec.keys() - set(_KEYS):
        raise Stop(f'{path}: "{key}" is not a key of a sweep file. Use: {", ".join(_KEYS)}.')
    require(isinstance(spec.get("script"), str), f"{path}: say which script to run, as in `script: dpo.py`.")
    script = import_script(spec["script"], path.parent)
    overrides = {name: None if value in NULLS[:-1] else value for name, value in overrides.items()}
    fixed, grid, drawn = (_flag_table(path, spec, key) for key in ("flags", "grid", "random"))
    if "seeds" in spec:
        require("seed" not in grid, f"{path}: seeds are given twice. Keep `seeds`.")
        grid |= _flag_table(path, {"grid": {"seed": spec["seeds"]}}, "grid")
    for name in (fixed.keys() & grid.keys()) | ((fixed | grid).keys() & drawn.keys()):
        raise Stop(f"{path}: {name} is set in two places. Keep one of flags, grid and random.")
    require("run_dir" not in fixed | grid | drawn | overrides, f"{path}: the sweep sets run_dir. Use --out instead.")
    require(bool(drawn) == ("trials" in spec), f"{path}: `random` and `trials` (how many to draw) go together.")
    replaced = overridden(overrides)
    fixed = {name: value for name, value in fixed.items() if name not in replaced}
    replaced |= overrides.keys()
    grid, drawn = ({name: value for name, value in table.items() if name not in replaced} for table in (grid, drawn))
    for name, values in grid.items():
        require(isinstance(values, list) and values, f"{path}: {name} needs a list of values, as in [1, 2].")

    generator = random.Random(_number(path, "search_seed", spec.get("search_seed", 0), int, least=0))
    count = _number(path, "trials", spec["trials"], int) if drawn else 1
    size = int(count) * math.prod(map(len, grid.values()))
    require(
        size <= MAX_TRIALS, f"{path} has {size:,} trials, but a sweep may have {MAX_TRIALS:,}. Search a part of it."
    )
    is_whole = {name: _is_whole(script, name) for name in drawn}
    draws: dict[str, dict[str, Any]] = {}
    for _ in range(100 * int(count)):  # one that is there already is drawn again
        draw = {name: _draw(path, name, rule, generator, is_whole[name]) for name, rule in drawn.items()}
        draws.setdefault(repr(draw), draw)
        if len(draws) == count:
            break
    else:
        warn(f"{path}: `random` has too few different settings, so it gives {len(draws)} trials, not {count}.")
    trials = {}
    for draw, values in itertools.product(draws.values(), itertools.product(*grid.values())):
        varied = draw | dict(zip(grid, values, strict=True))
        flags = fixed | varied | _matching(path, spec, fixed | varied | overrides) | overrides
        if template := _beside(path, flags.get("chat_template")):
            flags["chat_template"] = template
        flags |= _scaled(path, _flag_table(path, spec, "scale"), flags, script, overrides)
        shown = without_credentials("", varied)
        label = "_".join(f"{name}-{re.sub(r'[^A-Za-z0-9.+-]+', '', str(value))[-24:]}" for name, value in shown.items())
        # Named by its own values, so that adding to the grid leaves finished trials where they are.
        name = f"{label[:120] or 'trial'}_{digest(varied)[:6]}"
        if name in trials:
            warn(f"{path}: the trial {name} is in the grid more than once. It runs once.")
        trials[name] = Trial(name, flags)
    slurm = {name.replace("_", "-"): value for name, value in _flag_table(path, spec, "slurm").items()}
    ranks = int(_number(path, "ranks", spec.get("ranks", 1), int))
    if engine := _flag_table(path, spec, "engine"):
        require(engine.keys() <= {"nodes", "command", "flags"}, f"{path}: `engine` takes nodes, command and flags.")
        engine["nodes"] = _number(path, "engine: nodes", engine.get("nodes", 1), int)
        require(
            engine["nodes"] < _number(path, "slurm: nodes", slurm.get("nodes", 1), int),
            f"{path}: the engine takes {engine['nodes']} node(s), and leaves none to train. Raise `slurm: {{nodes}}`.",
        )
        require(hasattr(script.Args, "engine_sync"), f"{path}: {spec['script']} takes no --engine. Remove `engine`.")
    return Sweep(Path(str(script.__file__)), list(trials.values()), ranks, slurm, engine)


def _matching(path: Path, spec: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """What `when` sets for a trial with these flags."""
    cases = spec.get("when") or {}
    found: dict[str, Any] = {}
    require(isinstance(cases, dict), f"{path}: write `when` as a mapping, as in `when: {{lr=1e-6: {{epochs: 2}}}}`.")
    for case in cases:
        name, equals, value = case.lstrip("-").partition("=")
        name, more = name.strip().replace("-", "_"), _flag_table(path, cases, case)
        require(
            equals and name in flags, f"{path}: `when` has {case}. Write FLAG=VALUE, for a flag that the sweep sets."
        )
        found |= more if _as_compared(flags[name]) == _as_compared(value) else {}
    return found


def _as_compared(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return float(value)
    return str(value).strip()


def _beside(path: Path, name: Any) -> str | None:
    """A file that lies beside the sweep file, and not in the current folder."""
    is_beside = isinstance(name, str) and not Path(name).exists() and (path.parent / name).is_file()
    return str((path.parent / name).resolve()) if is_beside else None


def _flag_table(path: Path, spec: dict[str, Any], key: str) -> dict[str, Any]:
    table = spec.get(key) or {}
    require(isinstance(table, dict), f"{path}: `{key}` must map names to values, as in `{key}: {{lr: ...}}`.")
    for name, value in table.items():
        values = value if key in ("grid", "random") and isinstance(value, list) else [value] * (key != "random")
        items = [item for value in values for item in (value if isinstance(value, list) else [value])]
        nested = any(isinstance(item, dict | list) for item in items)
        require(name and not nested, f"{path}: a value of {name} is a mapping or nested. Put JSON in single quotes.")
    return {name.lstrip("-").replace("-", "_"): value for name, value in table.items()}


def _number(path: Path, name: str, text: Any, kind: type = float, least: float = 1e-300) -> float:
    try:
        if least <= kind(text) < math.inf:
            return kind(text)
    except (TypeError, ValueError):
        pass
    raise Stop(f"{path}: {name} is {text!r}, which is not a {'whole ' * (kind is int)}number in range. Correct it.")


def _draw(path: Path, name: str, rule: Any, generator: random.Random, whole: bool) -> Any:
    if isinstance(rule, list) and rule:
        return generator.choice(rule)
    kind, bounds = next(iter(rule.items())) if isinstance(rule, dict) and len(rule) == 1 else ("", None)
    if kind not in ("uniform", "log_uniform") or not isinstance(bounds, list) or len(bounds) != 2:
        raise Stop(f"{path}: {name} must be a list, {{uniform: [LOW, HIGH]}} or {{log_uniform: [LOW, HIGH]}}.")
    if kind == "uniform":
        value = generator.uniform(*(_number(path, name, bound, least=-1e300) for bound in bounds))
    else:
        value = math.exp(generator.uniform(*(math.log(_number(path, name, bound)) for bound in bounds)))
    return str(round(value)) if whole else f"{value:.4g}"


def _is_whole(script: ModuleType, name: str) -> bool:
    kind = typing.get_type_hints(script.Args).get(name)
    return int in (kinds := typing.get_args(kind) or (kind,)) and float not in kinds


def _scaled(
    path: Path, rule: dict[str, Any], flags: dict[str, Any], script: ModuleType, overrides: dict[str, Any]
) -> dict[str, float]:
    """Each named flag times (samples in a step / `samples`) to its power."""
    if not rule:
        return {}
    args = Trial("to be scaled", flags).parse(script, path)
    ratio = workload(script, args).step_samples / _number(path, "scale: samples", rule.get("samples"))
    powers = {name: _number(path, name, power, least=-1e3) for name, power in rule.items() if name != "samples"}
    powers = {name: power for name, power in powers.items() if name not in overrides}
    values = {name: _number(path, name, getattr(args, name, None)) * ratio**power for name, power in powers.items()}
    return {name: max(1, round(value)) if _is_whole(script, name) else value for name, value in values.items()}
