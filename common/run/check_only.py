"""Takes a script only as far as its `Run`, which reads and compares all input, and then writes nothing.

A sweep checks its trials in this way. The script's `main` makes the `Run`, so the caller cannot pass it an argument.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_enabled = ContextVar("check_only", default=False)


class Passed(BaseException):
    """Ends the script once its run could start. It is no `Exception`, so a script's `except` lets it through."""

    def __init__(self, finished: bool) -> None:
        self.finished = finished
        """Whether the run directory holds this run, already finished."""


@contextmanager
def enabled() -> Iterator[None]:
    """Inside this block, making a `Run` raises `Passed`, or the `Stop` that a real start would raise."""
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def is_enabled() -> bool:
    return _is_enabled.get()
