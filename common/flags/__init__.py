"""A script's flags: parsing by tyro, with the spellings that wandb agents and people use, and how a run stores them."""

import dataclasses
import json
import math
import os
import sys
import time
import typing
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from common import records
from common.files import read_json
from common.files.settings import read_settings
from common.flags import inert
from common.flags.inert import Inert
from common.messages import Stop, require, warn
from common.messages.credentials import HIDDEN, without_credentials, without_credentials_in

T = TypeVar("T")

Free = Annotated[T, "free"]
"""The type of a flag that leaves the objective alone, and so may change when a run resumes: `eval_every: Free[int]`."""

Sources = Annotated[list[str], "sources"]
"""The type of --data and --environment. A run stores one value as a string and none as null."""

latest: list[dict[str, Any]] = []
"""The flags that were parsed last, for a message about the run that they name."""

_NOT_INHERITED = ("run_dir", "on_edit", "dry_run")  # from an earlier run
_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)


def parse(schema: type[T], argv: Sequence[str] | None = None, description: str | None = None) -> T:
    """Build the dataclass `schema` from the command line.

    Accepts `--pack-tokens 8`, `--pack_tokens=8`, `--flag`, `--no-flag` and `--flag=False`. A list flag may be repeated.
    """
    import tyro

    types = typing.get_type_hints(schema)
    words = list(sys.argv[1:] if argv is None else argv)
    shown = without_credentials_in(words)
    if argv is None:
        sys.argv[1:] = shown  # trackers record the command line
    words = _normalise(_with_file(words, types), types)
    speaks = os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        args = tyro.cli(schema, args=words, description=description, console_outputs=speaks)
    except SystemExit:
        if not speaks:
            time.sleep(5)  # torchrun kills every rank when one exits: let rank 0 print first
        raise
    latest[:] = [without_credentials("", vars(args))]
    if argv is None:
        inert.report(args)
    return args


def as_config(args: Any) -> dict[str, Any]:
    """The flags as config.json holds them, with their defaults and the names of the free ones."""
    values, hints = dataclasses.asdict(args), typing.get_type_hints(type(args), include_extras=True)
    require(not values.keys() & set(records.NOT_FLAGS), f"No flag may be named {', '.join(records.NOT_FLAGS)}.")
    free = [name for name, hint in hints.items() if "free" in getattr(hint, "__metadata__", ())]
    defaults = inert.defaults(args)
    values |= {name: "inf" for name, value in values.items() if value == math.inf}  # which JSON has no number for
    for name in (name for name, hint in hints.items() if hint == Sources):
        for table in (values, defaults):
            if isinstance(table.get(name), list) and len(table[name]) < 2:
                table[name] = [*table[name], None][0]
    choices = [name for name, hint in hints.items() if _is_choice(hint)]
    config = values | {"free-flags": free, "choice-flags": choices, "flag-defaults": defaults}
    return without_credentials("", json.loads(json.dumps(config, default=str)))


def _is_choice(hint: Any) -> bool:
    return typing.get_origin(hint) is Literal or any(map(_is_choice, typing.get_args(hint)))


def overridden(given: Collection[str]) -> set[str]:
    """The flags that these take the place of. Each is one of two ways to say the same thing."""
    pairs = [("epochs", "max_steps"), ("eval_data", "eval_size"), ("eval_size", "eval_data")]
    return {other for name, other in pairs if name in given} - set(given)


def _with_file(words: list[str], types: dict[str, Any]) -> list[str]:
    """With the flags of --config that the command line does not set."""
    names = [word.partition("=")[0].replace("_", "-") for word in words]
    if "config" not in types or "--config" not in names:
        return words
    at = names.index("--config")
    path = Path(words[at].partition("=")[2] or [*words, ""][at + 1]).expanduser()
    path = path / "config.json" if path.is_dir() else path
    require(path.is_file(), f"--config: there is no file {path}. Pass a run's config.json, or a YAML file of flags.")
    values = read_settings(path)
    require(isinstance(values, dict), f"{path} must map flags to values, as in `lr: 1e-5`.")
    if "format" in values and "inputs" in values:
        stored = read_json(path)
        defaults = stored.get("flag-defaults", {})
        values = {
            name: value
            for name, value in records.flags_of(stored).items()
            if name not in _NOT_INHERITED and not (HIDDEN in str(value) and value == defaults.get(name))
        }
    given = {name[2:].replace("-", "_") for name in names if name.startswith("--")}
    given |= {name.removeprefix("no_") for name in given} | overridden(given) | {"config"}
    for name, value in values.items():
        key = name.lstrip("-").replace("-", "_")
        flag = f"--{key.replace('_', '-')}"
        require(key in types, f"{path}: this script has no flag {flag}. Remove it, or run the script that has.")
        items = value if isinstance(value, list) else [] if value is None else [value]
        require(
            not any(isinstance(item, dict | list) for item in items), f"{path}: {name} is nested. Put JSON in quotes."
        )
        if key not in given:
            require(HIDDEN not in str(value), f"{path} does not hold the credential in {flag}. Pass that flag too.")
            without_credentials(key, value)
            words += [f"{flag}={item}" for item in items]
    return words


def _normalise(argv: Sequence[str], types: dict[str, Any]) -> list[str]:
    flags: list[list[str]] = [[]]  # each is a flag and its values; the first holds positional words
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            flags.append([name.replace("_", "-"), value] if equals else [name.replace("_", "-")])
        else:
            flags[-1].append(word)

    words = flags[0]
    lists: dict[str, list[str]] = {}
    given: dict[str, list[str]] = {}
    for name, *values in flags[1:]:
        kind = types.get(name[2:].replace("-", "_"))
        if kind and typing.get_origin(kind) not in (list, tuple):
            if given.get(name, values) != values:
                warn(f"{name} is given more than once. Only the last counts: {' '.join(values)}")
            given[name] = values
        if kind is bool and len(values) == 1:
            if values[0].lower() not in _BOOLEANS:
                raise Stop(f"{name} is on or off, but got {values[0]!r}. Write {name} or {name}=False.")
            words.append(name if _BOOLEANS[values[0].lower()] else f"--no-{name[2:]}")
        elif typing.get_origin(kind) in (list, tuple):
            lists.setdefault(name, []).extend(values * (values != ["None"]))  # as a wandb agent spells none
        elif not kind:  # the parser's complaint would show its value
            words += [name, *without_credentials_in([name, *values])[1:]]
        elif len(values) == 1:
            words.append(f"{name}={values[0]}")  # joined, because a value may start with a dash
        else:
            words += [name, *values]
    return words + [word for name, values in lists.items() for word in (name, *values)]


def check_ranges(flags: dict[str, Any], positive: str, non_negative: str) -> None:
    """Check the flags named in two space-separated lists. A flag left at None passes; NaN and infinity never do."""
    for names, rule in ((positive, "above 0"), (non_negative, "0 or more")):
        for name in names.split():
            value = flags[name]
            valid = value is None or (math.isfinite(value) and (value > 0 if rule == "above 0" else value >= 0))
            require(valid, f"--{name.replace('_', '-')} is {value}, but it must be a finite number, {rule}.")
