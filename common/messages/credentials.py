"""Keeps the credentials in flags and URLs out of files, trackers and messages."""

import json
import re
from typing import Any

HIDDEN = "<hidden>"

# Names are matched word by word.
_SECRET = re.compile(
    r"(.* )?(secrets?|passwords?|passwd|pwd|passphrase|credentials?|cookies?|bearer|auth|authorization|apikeys?|keys?|"
    r"token|sig|signature|dsn|webhook|pat)( (key|id|url|header))?"
)
_HARMLESS = re.compile(
    r"(.* )?(pad|eos|bos|unk|sep|cls|mask|stop|end|start|special|think|thinking|step|per|first|last|answer|prompt|"
    r"question|input|output|label|text|content|role|messages?|response|completion|chosen|rejected|gold|target|reward|"
    r"score|metric|column|field|sort|group|task|data|id) (keys?|token)"
)
_IN_A_URL = re.compile(
    r"(?<=://)[^\s/:@\"']*(?::(?!\d+/)[^\s\"']*)?(?=@[^\s@/]*(?:[/\s\"']|$))|^[^\s/:@]+:[^\s/]+(?=@[\w.-]+:\d+(?:/|$))"
)
_ASSIGNED = re.compile(r"""(?<![\w-])([\w-]{1,60})(=|["']\s*:\s*["']|: )((?:Bearer |Basic )?[^\s"'&,;]+)""")
_ISSUED = re.compile(r"\b(sk-[\w-]{16,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|xox[a-z]-[\w-]{16,})")
_SHORTEST = 4  # shorter ones are hidden where their flag is, but would garble other text
_known: set[str] = set()


def without_credentials(name: str, value: Any) -> Any:
    """A flag's value as it may be stored or shown. From then on, `hide` knows what was in it."""
    if isinstance(value, dict):
        return {key: without_credentials(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_credentials(name, item) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if _is_secret(name):
        return _remember(value)
    value = _IN_A_URL.sub(lambda found: _remember(found[0], found[0].partition(":")[2]), value)
    value = _ASSIGNED.sub(_assigned, value)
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


def _assigned(found: re.Match[str]) -> str:
    """As in a URL's query, JSON or a header."""
    name, sign, value = found.groups()
    if _is_secret(name):
        return name + sign + _remember(value, value.rpartition(" ")[2])
    return name + sign + _ASSIGNED.sub(_assigned, value[:2000]) + value[2000:]


def _is_secret(name: str) -> bool:
    words = " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    return bool(_SECRET.fullmatch(words)) and not _HARMLESS.fullmatch(words)


def _remember(*secrets: str) -> str:
    spellings = {spelling for secret in secrets for spelling in (secret, json.dumps(secret)[1:-1])}
    _known.update(spelling for spelling in spellings - {HIDDEN, "None"} if len(spelling) >= _SHORTEST)
    return HIDDEN
