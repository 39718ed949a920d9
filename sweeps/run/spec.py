"""A sweep file, and the trials that it stands for. docs/sweeps.md describes the format."""

import contextlib
import io
import itertools
import math
import random
import re
import typing
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import ModuleType
from typing import Any

from common.files import digest
from common.files.settings import NULLS, read_settings
from common.flags import overridden, parse
from common.messages import Stop, require, warn
from common.messages.credentials import without_credentials
from sweeps.lib.command import ROOT, import_script, workload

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
_NULL_WORDS = tuple(word for word in NULLS if word)  # `--set NAME=` gives the empty string, not null


@dataclass
class Trial:
    name: str
    flags: dict[str, Any]

    def arguments(self, run_dir: Path) -> list[str]:
        """The script's command line. Its words are passed as they are, never through a shell."""
        words = []
        for name, value in {**self.flags, "run_dir": run_dir}.items():
            flag = f"--{name.replace('_', '-')}"
            if value == []:
                words.append(flag)
            else:
                words += [f"{flag}={item}" for item in _as_list(value) if item is not None]
        return words

    def parse(self, script: ModuleType, path: Path) -> Any:
        """The script's `Args`, as the script will read them. `path` is the sweep file."""
        self._check_flags(script, path)
        try:
            with contextlib.redirect_stderr(io.StringIO()) as stderr:
                return parse(script.Args, self.arguments(Path()))
        except (Stop, SystemExit) as error:
            cause = str(error) if isinstance(error, Stop) else _without_decoration(stderr.getvalue())
            raise Stop(f"{path}, trial {self.name}: {cause}\nNo trial was started.") from None

    def _check_flags(self, script: ModuleType, path: Path) -> None:
        """Stop at a flag that the script lacks, or at a list for a flag that takes one value."""
        file = Path(str(script.__file__)).name
        if unknown := self.flags.keys() - {flag.name for flag in fields(script.Args)}:
            raise Stop(f"{path}: {file} has no flag {unknown.pop()}. See `python {file} --help`.")
        types = typing.get_type_hints(script.Args)
        for name, value in self.flags.items():
            takes_list = typing.get_origin(types[name]) in (list, tuple)
            require(
                takes_list or len(_as_list(value)) == 1,
                f"{path}: {name} takes one value, but has a list. To try each, put that list under `grid`.",
            )


@dataclass
class Sweep:
    script: Path
    trials: list[Trial]
    ranks: int = 1  # on each node
    slurm: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)  # the servers that a Slurm job starts


@dataclass
class _SearchSpace:
    fixed: dict[str, Any]  # `flags`: a value for each flag
    grid: dict[str, Any]  # `grid` and `seeds`: a list of values for each flag
    drawn: dict[str, Any]  # `random`: a rule for each flag


def read_sweep(path: Path, overrides: dict[str, Any]) -> Sweep:
    """Read a sweep file. `overrides` replace flags in every trial, and end any search over them."""
    path = _locate(path)
    spec = read_settings(path)
    require(isinstance(spec, dict), f"{path}: a sweep file is a YAML mapping, starting with `script: dpo.py`.")
    without_credentials("", [spec, overrides])  # this registers the credentials, so that no message shows them
    if unknown := spec.keys() - set(_KEYS):
        raise Stop(f'{path}: "{unknown.pop()}" is not a key of a sweep file. Use: {", ".join(_KEYS)}.')
    require(isinstance(spec.get("script"), str), f"{path}: say which script to run, as in `script: dpo.py`.")
    script = import_script(spec["script"], path.parent)
    overrides = {name: None if value in _NULL_WORDS else value for name, value in overrides.items()}

    space = _search_space(path, spec, overrides)
    trials = {}
    for varied in _search_points(path, spec, space, script):
        flags = _trial_flags(path, spec, space.fixed | varied, overrides, script)
        name = _trial_name(varied)
        if name in trials:
            warn(f"{path}: the trial {name} is in the grid more than once. It runs once.")
        trials[name] = Trial(name, flags)

    slurm = {name.replace("_", "-"): value for name, value in _flag_table(path, spec, "slurm").items()}
    ranks = _integer(path, "ranks", spec.get("ranks", 1))
    engine = _engine(path, spec, slurm, script)
    return Sweep(Path(str(script.__file__)), list(trials.values()), ranks, slurm, engine)


def _locate(path: Path) -> Path:
    """The sweep file's path. Our recipes are also found from outside a clone."""
    if not path.exists() and path.parts[:2] == ("sweeps", "recipes") and (ROOT / path).is_file():
        path = ROOT / path
    require(path.is_file(), f"There is no sweep file {path}. The recipes are in {ROOT / 'sweeps/recipes'}.")
    return path


def _search_space(path: Path, spec: dict[str, Any], overrides: dict[str, Any]) -> _SearchSpace:
    """The file's flags, grid and random rules, checked, and without the flags that `overrides` replace."""
    fixed = _flag_table(path, spec, "flags")
    grid = _flag_table(path, spec, "grid")
    drawn = _flag_table(path, spec, "random")
    if "seeds" in spec:
        require("seed" not in grid, f"{path}: seeds are given twice. Keep `seeds`.")
        grid |= _flag_table(path, {"grid": {"seed": spec["seeds"]}}, "grid")
    if repeated := (fixed.keys() & grid.keys()) | ((fixed | grid).keys() & drawn.keys()):
        raise Stop(f"{path}: {repeated.pop()} is set in two places. Keep one of flags, grid and random.")
    require("run_dir" not in fixed | grid | drawn | overrides, f"{path}: the sweep sets run_dir. Use --out instead.")
    require(bool(drawn) == ("trials" in spec), f"{path}: `random` and `trials` (how many to draw) go together.")

    displaced = overridden(overrides)
    not_searched = displaced | overrides.keys()
    space = _SearchSpace(_without(fixed, displaced), _without(grid, not_searched), _without(drawn, not_searched))
    for name, values in space.grid.items():
        require(isinstance(values, list) and values, f"{path}: {name} needs a list of values, as in [1, 2].")
    return space


def _search_points(
    path: Path, spec: dict[str, Any], space: _SearchSpace, script: ModuleType
) -> Iterator[dict[str, Any]]:
    """For each trial, the flags that vary: every random draw with every point of the grid."""
    generator = random.Random(_integer(path, "search_seed", spec.get("search_seed", 0), least=0))
    count = _integer(path, "trials", spec["trials"]) if space.drawn else 1
    size = count * math.prod(map(len, space.grid.values()))
    require(
        size <= MAX_TRIALS, f"{path} has {size:,} trials, but a sweep may have {MAX_TRIALS:,}. Search a part of it."
    )
    for draw in _distinct_draws(path, space.drawn, count, generator, script):
        for values in itertools.product(*space.grid.values()):
            yield draw | dict(zip(space.grid, values, strict=True))


def _distinct_draws(
    path: Path, rules: dict[str, Any], count: int, generator: random.Random, script: ModuleType
) -> list[dict[str, Any]]:
    """Up to `count` different draws of the flags in `rules`. A duplicate is drawn again."""
    integer_by_name = {name: _is_integer_flag(script, name) for name in rules}
    draws: dict[str, dict[str, Any]] = {}
    for _ in range(100 * count):
        draw = {name: _draw(path, name, rule, generator, integer_by_name[name]) for name, rule in rules.items()}
        draws.setdefault(repr(draw), draw)
        if len(draws) == count:
            break
    if len(draws) < count:
        warn(f"{path}: `random` has too few different settings, so it gives {len(draws)} trials, not {count}.")
    return list(draws.values())


def _draw(path: Path, name: str, rule: Any, generator: random.Random, is_integer: bool) -> Any:
    if isinstance(rule, list) and rule:
        return generator.choice(rule)
    distribution, bounds = "", None
    if isinstance(rule, dict) and len(rule) == 1:
        ((distribution, bounds),) = rule.items()
    if distribution not in ("uniform", "log_uniform") or not isinstance(bounds, list) or len(bounds) != 2:
        raise Stop(f"{path}: {name} must be a list, {{uniform: [LOW, HIGH]}} or {{log_uniform: [LOW, HIGH]}}.")
    if distribution == "uniform":
        low, high = (_number(path, name, bound, least=-1e300) for bound in bounds)
        value = generator.uniform(low, high)
    else:
        low, high = (_number(path, name, bound) for bound in bounds)
        value = math.exp(generator.uniform(math.log(low), math.log(high)))
    return str(round(value)) if is_integer else f"{value:.4g}"


def _trial_name(varied: dict[str, Any]) -> str:
    """A name made only of the trial's values, so that adding to the grid leaves finished trials where they are."""
    parts = []
    for name, value in without_credentials("", varied).items():
        text = re.sub(r"[^A-Za-z0-9.+-]+", "", str(value))
        parts.append(f"{name}-{text[-24:]}")
    label = "_".join(parts)[:120] or "trial"
    return f"{label}_{digest(varied)[:6]}"


def _trial_flags(
    path: Path, spec: dict[str, Any], base: dict[str, Any], overrides: dict[str, Any], script: ModuleType
) -> dict[str, Any]:
    """A trial's `base` flags after `when`, the overrides and `scale`, in that order."""
    flags = base | _conditional_flags(path, spec, base | overrides) | overrides
    if template := _file_beside(path, flags.get("chat_template")):
        flags["chat_template"] = template
    return flags | _scaled_flags(path, _flag_table(path, spec, "scale"), flags, script, overrides)


def _conditional_flags(path: Path, spec: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """What `when` sets for a trial with these flags."""
    cases = spec.get("when") or {}
    require(isinstance(cases, dict), f"{path}: write `when` as a mapping, as in `when: {{lr=1e-6: {{epochs: 2}}}}`.")
    added: dict[str, Any] = {}
    for case in cases:
        name, equals, value = case.lstrip("-").partition("=")
        name = name.strip().replace("-", "_")
        case_flags = _flag_table(path, cases, case)
        require(
            equals and name in flags, f"{path}: `when` has {case}. Write FLAG=VALUE, for a flag that the sweep sets."
        )
        if _comparable(flags[name]) == _comparable(value):
            added |= case_flags
    return added


def _comparable(value: Any) -> float | str:
    """A number if `value` spells one, so that 1e-3 equals 0.001, and otherwise its text."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return str(value).strip()


def _file_beside(path: Path, name: Any) -> str | None:
    """The full path of `name`, if that file lies beside the sweep file and not in the current folder."""
    is_beside = isinstance(name, str) and not Path(name).exists() and (path.parent / name).is_file()
    return str((path.parent / name).resolve()) if is_beside else None


def _scaled_flags(
    path: Path, rule: dict[str, Any], flags: dict[str, Any], script: ModuleType, overrides: dict[str, Any]
) -> dict[str, float]:
    """Multiply each flag that `rule` names by (samples in a step / the rule's `samples`) to that flag's power."""
    if not rule:
        return {}
    args = Trial("to be scaled", flags).parse(script, path)
    ratio = workload(script, args).step_samples / _number(path, "scale: samples", rule.get("samples"))
    powers = {name: _number(path, name, power, least=-1e3) for name, power in rule.items() if name != "samples"}
    scaled: dict[str, float] = {}
    for name, power in _without(powers, overrides).items():
        value = _number(path, name, getattr(args, name, None)) * ratio**power
        scaled[name] = max(1, round(value)) if _is_integer_flag(script, name) else value
    return scaled


def _engine(path: Path, spec: dict[str, Any], slurm: dict[str, Any], script: ModuleType) -> dict[str, Any]:
    """The file's `engine` section, checked. It is empty if the job starts no servers."""
    engine = _flag_table(path, spec, "engine")
    if not engine:
        return {}
    require(engine.keys() <= {"nodes", "command", "flags"}, f"{path}: `engine` takes nodes, command and flags.")
    engine["nodes"] = _integer(path, "engine: nodes", engine.get("nodes", 1))
    require(
        engine["nodes"] < _integer(path, "slurm: nodes", slurm.get("nodes", 1)),
        f"{path}: the engine takes {engine['nodes']} node(s), and leaves none to train. Raise `slurm: {{nodes}}`.",
    )
    require(hasattr(script.Args, "engine_sync"), f"{path}: {spec['script']} takes no --engine. Remove `engine`.")
    return engine


def _flag_table(path: Path, spec: dict[str, Any], key: str) -> dict[str, Any]:
    """The mapping under `key`, checked, with its names spelt as in `Args`."""
    table = spec.get(key) or {}
    require(isinstance(table, dict), f"{path}: `{key}` must map names to values, as in `{key}: {{lr: ...}}`.")
    for name, entry in table.items():
        is_nested = any(_is_nested(value) for value in _flag_values(key, entry))
        require(name and not is_nested, f"{path}: a value of {name} is a mapping or nested. Put JSON in single quotes.")
    return {name.lstrip("-").replace("-", "_"): entry for name, entry in table.items()}


def _flag_values(key: str, entry: Any) -> list[Any]:
    """The values that one entry under `key` can give its flag."""
    if key in ("grid", "random") and isinstance(entry, list):
        return entry
    if key == "random":  # the entry is a distribution, which `_draw` checks
        return []
    return [entry]


def _is_nested(value: Any) -> bool:
    return any(isinstance(item, dict | list) for item in _as_list(value))


def _number(path: Path, name: str, text: Any, kind: type = float, least: float = 1e-300) -> float:
    """Parse a finite number of at least `least`. By default it must be positive."""
    with contextlib.suppress(TypeError, ValueError):
        number = kind(text)
        if least <= number < math.inf:
            return number
    noun = "whole number" if kind is int else "number"
    raise Stop(f"{path}: {name} is {text!r}, which is not a {noun} in range. Correct it.")


def _integer(path: Path, name: str, text: Any, least: int = 1) -> int:
    return int(_number(path, name, text, int, least))


def _is_integer_flag(script: ModuleType, name: str) -> bool:
    annotation = typing.get_type_hints(script.Args).get(name)
    types = typing.get_args(annotation) or (annotation,)
    return int in types and float not in types


def _without(table: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _without_decoration(message: str) -> str:
    """An error of tyro's on one line, without its colours and its box."""
    return re.sub(r"(\x1b\[[\d;]*m|[\s\u2500-\u257f])+", " ", message).strip()
