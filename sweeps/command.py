"""How the commands here end when the user must fix something."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from common.messages import Stop, printable


@contextmanager
def errors_exit_with_2() -> Iterator[None]:
    """2, because 1 and 3 are verdicts."""
    try:
        yield
    except (Stop, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
