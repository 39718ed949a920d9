"""$PLAINTUNE_DISABLE: the speed-ups to turn off, separated by commas."""

import os

from common.messages import require

_SWITCHES = ("prefix", "packing", "head", "kernels", "graphs", "gathered")


def disabled(name: str) -> bool:
    """Whether the user has turned this speed-up off."""
    names = set(os.environ.get("PLAINTUNE_DISABLE", "").split(",")) - {""}
    require(names <= set(_SWITCHES), f"PLAINTUNE_DISABLE has an unknown name. Choose from: {', '.join(_SWITCHES)}.")
    return name in names
