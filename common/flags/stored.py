"""How config.json holds a run's flags."""

import dataclasses
import json
import math
import typing
from typing import Any, Literal

from common import records
from common.flags import inert
from common.flags.annotations import Sources
from common.messages import require
from common.messages.credentials import without_credentials


def as_config(args: Any) -> dict[str, Any]:
    """The flags as config.json holds them, with their defaults and the names of the free ones."""
    values = dataclasses.asdict(args)
    require(not values.keys() & set(records.NOT_FLAGS), f"No flag may be named {', '.join(records.NOT_FLAGS)}.")
    for name, value in values.items():
        if value == math.inf:
            values[name] = "inf"  # JSON has no number for it

    hints = typing.get_type_hints(type(args), include_extras=True)
    defaults = inert.defaults(args)
    for name, hint in hints.items():
        if hint == Sources:
            _unwrap_sources(values, name)
            _unwrap_sources(defaults, name)

    config = values | {
        "free-flags": [name for name, hint in hints.items() if _is_free(hint)],
        "choice-flags": [name for name, hint in hints.items() if _is_choice(hint)],
        "flag-defaults": defaults,
    }
    as_read_back = json.loads(json.dumps(config, default=str))  # so that it compares equal to a stored config
    return without_credentials("", as_read_back)


def _unwrap_sources(flags: dict[str, Any], name: str) -> None:
    """Replace a list of one source by that source, and an empty list by None."""
    sources = flags.get(name)
    if isinstance(sources, list) and len(sources) < 2:
        flags[name] = sources[0] if sources else None


def _is_free(hint: Any) -> bool:
    return "free" in getattr(hint, "__metadata__", ())


def _is_choice(hint: Any) -> bool:
    """Whether a type is a `Literal`, or holds one as a list or an optional does."""
    return typing.get_origin(hint) is Literal or any(map(_is_choice, typing.get_args(hint)))
