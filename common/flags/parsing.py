"""Parses a command line with tyro, in the spellings that wandb agents and people use, and with --config."""

import os
import sys
import time
import typing
from collections.abc import Sequence
from typing import Any, TypeVar

from common.flags import config_file, inert
from common.messages import Stop, warn
from common.messages.credentials import without_credentials_in

T = TypeVar("T")

_ON = ("true", "1", "yes", "on")
_OFF = ("false", "0", "no", "off")


def parse(schema: type[T], argv: Sequence[str] | None = None, description: str | None = None) -> T:
    """Build the dataclass `schema` from the command line.

    Accepts `--pack-tokens 8`, `--pack_tokens=8`, `--flag`, `--no-flag` and `--flag=False`. A list flag may be repeated.
    """
    import tyro  # the tools that only read runs start without it

    from common.flags import help_page

    types = typing.get_type_hints(schema)
    words = list(sys.argv[1:] if argv is None else argv)
    safe_words = without_credentials_in(words)  # from here on, messages hide those credentials too
    if argv is None:
        sys.argv[1:] = safe_words  # trackers record the command line
    words = _normalise(words + config_file.added_words(words, types), types)
    if "--help" in words or "-h" in words:
        schema = help_page.in_boxes(schema)
    should_print = os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        args = tyro.cli(schema, args=words, description=description, console_outputs=should_print)
    except SystemExit:
        if not should_print:
            time.sleep(5)  # torchrun kills every rank when one exits: let rank 0 print first
        raise
    if argv is None:
        inert.report(args)
    return args


def _normalise(argv: Sequence[str], types: dict[str, Any]) -> list[str]:
    """Rewrite a command line in the one spelling that tyro takes. A list flag goes last, with all of its values."""
    words, options = _split_into_options(argv)
    list_values: dict[str, list[str]] = {}
    last_values: dict[str, list[str]] = {}
    for option, values in options:
        flag_type = types.get(option[2:].replace("-", "_"))
        if not flag_type:  # tyro's complaint about an unknown flag would show its values
            _, *safe_values = without_credentials_in([option, *values])
            words += [option, *safe_values]
        elif typing.get_origin(flag_type) in (list, tuple):
            list_values.setdefault(option, [])
            if values != ["None"]:  # a wandb agent passes an empty list as "None"
                list_values[option] += values
        else:
            if last_values.get(option, values) != values:
                warn(f"{option} is given more than once. Only the last counts: {' '.join(values)}")
            last_values[option] = values
            words += _spell_scalar(option, values, flag_type)
    for option, values in list_values.items():
        words += [option, *values]
    return words


def _split_into_options(argv: Sequence[str]) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """The positional words, and each option with its values. An option's underscores become dashes."""
    positional: list[str] = []
    options: list[tuple[str, list[str]]] = []
    values = positional  # the list that the next plain word joins
    for word in argv:
        if word.startswith("--"):
            option, equals, value = word.partition("=")
            values = [value] if equals else []
            options.append((option.replace("_", "-"), values))
        else:
            values.append(word)
    return positional, options


def _spell_scalar(option: str, values: list[str], flag_type: Any) -> list[str]:
    """The words that tyro takes for a flag that is not a list."""
    if len(values) != 1:  # a bare switch, or a mistake for tyro to report
        return [option, *values]
    (value,) = values
    if flag_type is not bool:
        return [f"{option}={value}"]  # joined, because a value may start with a dash
    if value.lower() in _ON:
        return [option]
    if value.lower() in _OFF:
        return [f"--no-{option[2:]}"]
    raise Stop(f"{option} is on or off, but got {value!r}. Write {option} or {option}=False.")
