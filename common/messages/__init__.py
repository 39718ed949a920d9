"""What the user is told: notes, warnings, and the error that ends a run without a traceback."""

import functools
import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from common.messages.credentials import hide, hide_known

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Stop(Exception):
    """A problem that the user can fix. The message says what was seen and what to do about it."""


def require(condition: object, message: str) -> None:
    """Stop with `message` unless `condition` holds."""
    if not condition:
        raise Stop(message)


def printable(text: str) -> str:
    """Spell out control characters, so that text from a data file cannot drive the terminal, and hide credentials."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", hide(text))


def say(text: str) -> None:
    """Print once per job, above the progress bar."""
    if os.environ.get("RANK", "0") == "0":
        encoding = sys.stdout.encoding or "utf-8"
        # Characters that the terminal's encoding lacks become escapes, where printing them would raise.
        tqdm.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """tqdm's bar, on rank 0 and in a terminal only. In a log file, every frame of it would stay."""
    is_shown = os.environ.get("RANK", "0") == "0" and sys.stderr.isatty()
    return tqdm(items, disable=not is_shown, **options)


def warn(text: str) -> None:
    say(f"warning: {text}")


warn_once = functools.cache(warn)


def first_line(error: BaseException | str) -> str:
    """Enough of another program's error to name the cause inside one of our sentences."""
    return hide(str(error)).strip().partition("\n")[0][:240]


def shorten(text: str, limit: int = 200) -> str:
    """`text`, with its middle left out if it has over `limit` characters."""
    if len(text) <= limit:
        return text
    text = hide_known(text)  # before the cut, which might leave half of a credential
    return f"{text[: limit // 2]} [... {len(text) - limit} characters ...] {text[-limit // 2 :]}"


def json_object(flag: str, text: str, example: str) -> dict[str, Any]:
    """The value of a flag that takes a JSON object."""
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise Stop(f"{flag} {text} is not a JSON object. Write, say, '{example}'.")
    return value
