"""Keeps the credentials in flags and URLs out of files, trackers and messages."""

import hashlib
import json
import re
from typing import Any

from common.messages.names import words_of

HIDDEN = "<hidden>"

# Names are matched word by word. Some say that they are credentials, and others only may be.
_SECRET = re.compile(
    r".*\b(secrets?|passwords?|passwd|pwd|passphrase|creds|credentials?|cookies?|bearer|authorization|"
    r"(api|access|auth|hf|hub|private) ?(keys?|token))\b(?! (file|path|dir|env|name|var)$).*|(.* )?auth( header)?"
)
_MAYBE_SECRET = re.compile(r"(.* )?(keys?|token|pass|sig|signature|dsn|webhook|pat)( (id|url|header|value))?")
_HARMLESS = re.compile(
    r"(.* )?(pad|eos|bos|unk|sep|cls|mask|stop|end|start|special|think|thinking|step|per|first|last|answer|prompt|"
    r"question|input|output|label|text|content|role|messages?|response|completion|chosen|rejected|gold|target|reward|"
    r"score|metric|column|field|sort|group|task|data|id|solution|image|eot) (keys?|token)"
)
_IN_A_URL = re.compile(
    r"(?<=://)[^\s/:@\"']*(?::(?!\d+/[^\s@]*@[^\s:.]*(?:\s|$))[^\s\"']*)?(?=@[^\s@/]*(?:[/\s\"']|$))|^[^\s/:@]+:[^\s/]+(?=@[\w.-]+:\d+(?:/|$))"
)
_ASSIGNED = re.compile(
    r"""(?<![\w/-])([\w-]{1,60})(=|["']\s*:\s*["']|: ?|(?<=[a-z]) (?!-))"""
    r"""((?i:bearer |basic |token )?[^\s"'&,;]{1,4000})"""
)
_ISSUED = re.compile(r"\b(sk-[\w-]{16,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|xox[a-z]-[\w-]{16,})")
_ORDINARY = re.compile(r"[A-Za-z_ ]{0,10}|[a-z]+([_ ][a-z]+)+|[\d.]{0,7}|.{0,3}")  # too common to replace in text
_known: set[str] = set()


def without_credentials(name: str, value: Any) -> Any:
    """A flag's value as it may be stored or shown. From then on, `hide` knows what was in it."""
    if isinstance(value, dict):
        return {key: without_credentials(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_credentials(name, item) for item in value]
    if type(value) is int and value > 999 and _SECRET.fullmatch(words_of(name)):
        return _remember(str(value))
    if not isinstance(value, str) or not value:
        return value
    if stand_in := _stand_in(name, value):
        return stand_in
    value = _IN_A_URL.sub(lambda found: _remember(found[0], found[0].partition(":")[2]), value)
    value = _without_assigned(value)
    return _ISSUED.sub(lambda found: _remember(found[0]), value)


def without_credentials_in(words: list[str]) -> list[str]:
    """The same for a command line."""
    shown, flag = [], ""
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            shown.append(flag + equals + without_credentials(flag, value))
        else:
            shown.append(without_credentials(flag, word))
    return shown


def hide(text: str) -> str:
    """`text` without the credentials that flags have had, or those of any URL."""
    text = _IN_A_URL.sub(HIDDEN, text) if "@" in text else text
    return hide_known(text)


def hide_known(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def _without_assigned(text: str) -> str:
    """As in a URL's query, JSON, a header or a command."""
    at = 0
    while found := _ASSIGNED.search(text, at):
        name, sign, value = found.groups()
        is_assigned = name.startswith("--") or sign != " "
        if is_assigned and (stand_in := _stand_in(name, value)):
            text = text[: found.start(3)] + stand_in + text[found.end(3) :]
        at = found.start(3)
    return text


def _stand_in(name: str, value: str) -> str:
    """What is shown in place of a credential, or "" if this is none.

    One that only may be a credential ends in four digits of its hash, so that runs which differ in it stay apart.
    """
    words = words_of(name)
    if value.startswith(HIDDEN):
        return value
    if _SECRET.fullmatch(words):
        return _remember(value, value.rpartition(" ")[2])
    if _MAYBE_SECRET.fullmatch(words) and not _HARMLESS.fullmatch(words) and not re.fullmatch(r"[<\[].*[>\]]", value):
        return _remember(value) + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:4]
    return ""


def _remember(*secrets: str) -> str:
    spellings = {spelling for secret in secrets for spelling in (secret, json.dumps(secret)[1:-1])}
    _known.update(spelling for spelling in spellings - {HIDDEN} if not _ORDINARY.fullmatch(spelling))
    return HIDDEN
