"""Reads --config, which is an earlier run's config.json or a YAML file of flags."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from common import records
from common.files import read_json
from common.files.settings import read_settings
from common.flags.checks import as_option
from common.messages import require
from common.messages.credentials import HIDDEN, without_credentials
from common.records import Config, earlier_releases

_NOT_INHERITED = ("run_dir", "on_edit", "dry_run")  # from an earlier run
# A key that is given on the command line cancels the file's setting of the flag that it maps to.
_OVERRIDES = {"epochs": "max_steps", "eval_data": "eval_size", "eval_size": "eval_data"}


def overridden(given: Collection[str]) -> set[str]:
    """The flags that the `given` ones take the place of, because they are another way to say the same thing."""
    return {other for name, other in _OVERRIDES.items() if name in given} - set(given)


def added_words(words: list[str], known_flags: Collection[str]) -> list[str]:
    """The words that --config adds to a command line: those of the file's flags that the command does not set."""
    options = [word.partition("=")[0].replace("_", "-") for word in words]
    if "config" not in known_flags or "--config" not in options:
        return []
    path = _path_at(words, options.index("--config"))
    values = _read_flags(path)
    given = _given_flags(options)

    added = []
    for key, value in values.items():
        name = key.lstrip("-").replace("-", "_")
        option = as_option(name)
        require(
            name in known_flags, f"{path}: this script has no flag {option}. Remove it, or run the script that has."
        )
        items = _as_list(value)
        is_nested = any(isinstance(item, dict | list) for item in items)
        require(not is_nested, f"{path}: {key} is nested. Put JSON in quotes.")
        if name not in given:
            require(HIDDEN not in str(value), f"{path} does not hold the credential in {option}. Pass that flag too.")
            without_credentials(name, value)  # only for its side effect: messages now hide the value's credentials
            added += [f"{option}={item}" for item in items]
    return added


def _path_at(words: list[str], position: int) -> Path:
    """The file that the --config at `position` names. A run directory stands for its config.json."""
    value = words[position].partition("=")[2]
    if not value and position + 1 < len(words):
        value = words[position + 1]
    path = Path(value).expanduser()
    if path.is_dir():
        path /= "config.json"
    require(path.is_file(), f"--config: there is no file {path}. Pass a run's config.json, or a YAML file of flags.")
    return path


def _read_flags(path: Path) -> dict[str, Any]:
    values = read_settings(path)
    require(isinstance(values, dict), f"{path} must map flags to values, as in `lr: 1e-5`.")
    is_of_a_run = "format" in values and "inputs" in values
    return _inherited_flags(read_json(path)) if is_of_a_run else values


def _inherited_flags(config: Config) -> dict[str, Any]:
    """The flags that a new run takes from an earlier one. A default whose credential was hidden is left out."""
    defaults = earlier_releases.flag_defaults(config)
    inherited = {}
    for name, value in records.flags_of(config).items():
        is_hidden_default = HIDDEN in str(value) and value == defaults.get(name)
        if name not in _NOT_INHERITED and not is_hidden_default:
            inherited[name] = value
    return inherited


def _given_flags(options: list[str]) -> set[str]:
    """The flags that the command line settles, also by --no-FLAG or by a flag that overrides them."""
    given = {option[2:].replace("-", "_") for option in options if option.startswith("--")}
    switched_off = {name.removeprefix("no_") for name in given}  # --no-shuffle settles shuffle
    return given | switched_off | overridden(given) | {"config"}


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
