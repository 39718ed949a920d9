"""Fewer cases than a whole product. $PLAINTUNE_ALL runs all of it."""

import itertools
import os

import pytest

EVERYTHING = bool(os.environ.get("PLAINTUNE_ALL"))
exhaustive = pytest.mark.skipif(not EVERYTHING, reason="is long, or repeats a quicker test; set $PLAINTUNE_ALL")


def each_once(*axes):
    """Every value of every axis is in some case."""
    if EVERYTHING:
        return list(itertools.product(*axes))
    return [tuple(axis[at % len(axis)] for axis in axes) for at in range(max(map(len, axes)))]
