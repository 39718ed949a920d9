"""Checks that a flag's value is in its range."""

import math
from typing import Any

from common.messages import require


def as_option(name: str) -> str:
    """A field's name as it is typed on the command line."""
    return f"--{name.replace('_', '-')}"


def check_ranges(flags: dict[str, Any], positive: str = "", non_negative: str = "") -> None:
    """Check the flags named in two space-separated lists. A flag left at None passes; NaN and infinity never do."""
    for name in positive.split():
        value = flags[name]
        is_valid = value is None or 0 < value < math.inf
        require(is_valid, f"{as_option(name)} is {value}, but it must be a finite number, above 0.")
    for name in non_negative.split():
        value = flags[name]
        is_valid = value is None or 0 <= value < math.inf
        require(is_valid, f"{as_option(name)} is {value}, but it must be a finite number, 0 or more.")
