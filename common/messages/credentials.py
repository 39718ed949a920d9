"""Keeps the credentials in flags and URLs out of files, trackers and messages.

A value is a secret by the name that it stands under: a flag's, a key's in JSON, an option's, a header's or a query's.
The whole value, however nested, is replaced by one mark: <hidden>#HASH. The hash is of the value, so that a run with
another value counts as another run. An API key's mark has no hash, because a key may be renewed in the middle of a run.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from common.messages.names import words_of

HIDDEN = "<hidden>"
_MARK = re.compile(rf"{HIDDEN}(#[0-9a-f]{{12}})?")
_EARLIER_MARK = re.compile(f"{HIDDEN}[0-9a-f]{{4}}")  # as earlier releases stored it

# These patterns match names as `words_of` spells them. An ambiguous name counts as a secret's unless it is harmless.
_API_KEY = r"(api|access|auth|hf|hub) ?(keys?|tokens?)|bearer|authorization"
_SECRET = rf"{_API_KEY}|private ?(keys?|tokens?)|secrets?|passwords?|passwd|pwd|passphrase|creds|credentials?|cookies?"
_NAMES_AN_API_KEY = re.compile(rf"(.* )?({_API_KEY})")
# A name such as "password file" or "api key env" only says where a secret is, so it does not match.
_NAMES_A_SECRET = re.compile(rf".*\b({_SECRET})\b(?! (file|path|dir|env|name|var)$).*|(.* )?auth( header)?")
_AMBIGUOUS_NAME = re.compile(r"(.* )?(keys?|token|pass|sig|signature|dsn|webhook|pat)( (id|url|header|value))?")
_HARMLESS_NAME = re.compile(
    r"(.* )?(pad|eos|bos|unk|sep|cls|mask|stop|end|start|special|think|thinking|step|per|first|last|answer|prompt|"
    r"question|input|output|label|text|content|role|messages?|response|completion|chosen|rejected|gold|target|reward|"
    r"score|metric|column|field|sort|group|task|data|id|solution|image|eot) (keys?|token)"
)

# These patterns find secrets inside a text.
_LOGIN_IN_A_URL = re.compile(
    r"(?<=://)[^\s/:@\"']*"  # a user after the scheme,
    r"(?::(?!\d+/[^\s@]*@[^\s:.]*(?:\s|$))[^\s\"']*)?"  # and any password, but not the port in HOST:80/PATH@TAG,
    r"(?=@[^\s@/]*(?:[/\s\"']|$))"  # before @HOST;
    r"|^[^\s/:@]+:[^\s/]+(?=@[\w.-]+:\d+(?:/|$))"  # or USER:PASSWORD before @HOST:PORT, without a scheme
)
# Keys that are known by their form: OpenAI's, Hugging Face's, GitHub's, Slack's, and PEM private keys.
_ISSUED_KEY = re.compile(
    r"\b(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|xox[a-z]-[\w-]{16,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?s:.*?)(?:-----END [A-Z ]*-----|$)"
)
_NAMED_IN_TEXT = re.compile(
    r"""(?<![\w/-])(?:
        (?P<option>--[\w-]{1,60})[ ]+(?!-)  # --api-key VALUE
        | (?P<variable>[\w-]{1,60})=        # api_key=VALUE
        | (?P<header>[\w-]{1,60})["']?\s*:[ ]*  # Authorization: VALUE
    )""",
    re.VERBOSE,
)
_QUOTED_OR_LISTED = r""""(?:[^"\\]|\\.)*"|'[^']*'|\[[^\]]*\]|\([^)]*\)|\{[^}]*\}"""
_VALUE_OF_A_HEADER = re.compile(rf"""{_QUOTED_OR_LISTED}|[^\n"']+""")
_VALUE_OF_A_VARIABLE = re.compile(rf"""{_QUOTED_OR_LISTED}|(?i:bearer |basic |token )?[^\s"'&;]+""")
_ORDINARY = re.compile(r"[A-Za-z_ ]{0,10}|[a-z]+([_ ][a-z]+)+|[\d.]{0,7}|.{0,3}")  # too common to replace in text

_TAG = re.compile(r"[<\[].*[>\]]")  # a special token, such as <pad> or [SEP]

_known_secrets: set[str] = set()
_earlier_hashes: dict[str, str] = {}  # for each mark: the four-digit hash that earlier releases gave the same secret


def without_credentials(name: str, value: Any) -> Any:
    """The value of the flag `name` as it may be stored or shown. From then on, `hide` knows the secrets in it."""
    if _is_secret(name, value):
        return _mark_for(name, value)
    if isinstance(value, dict):
        return _without_credentials_in_dict(value)
    if isinstance(value, list | tuple):
        return _without_credentials_in_list(value)
    if isinstance(value, str):
        return _without_credentials_in_string(value)
    return value


def without_credentials_in(words: list[str]) -> list[str]:
    """A command line as it may be stored or shown. Each value is judged by the name of the last flag before it."""
    shown = []
    flag = ""
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            shown.append(flag + equals + without_credentials(flag, value))
        else:
            shown.append(without_credentials(flag, word))
    return shown


def is_stored_form(stored: Any, shown: Any) -> bool:
    """Whether `stored` and `shown`, two results of `without_credentials`, come from the same value.

    `stored` may be from an earlier release, whose marks had a shorter hash or none.
    """
    if HIDDEN not in str(shown):
        return stored == shown
    pattern = re.escape(json.dumps(shown))
    for mark, earlier_hash in _earlier_hashes.items():
        any_form_of_the_mark = f"(?:{mark}|{HIDDEN}(?:{earlier_hash})?)"
        pattern = pattern.replace(re.escape(mark), any_form_of_the_mark)
    return bool(re.fullmatch(pattern, json.dumps(stored)))


def hide(text: str) -> str:
    """`text` without the credentials that flags have had, or those of any URL."""
    if "@" in text:
        text = _LOGIN_IN_A_URL.sub(HIDDEN, text)
    return hide_known(text)


def hide_known(text: str) -> str:
    """`text` without the credentials that flags have had."""
    for secret in sorted(_known_secrets, key=len, reverse=True):  # a secret may contain a shorter one
        text = text.replace(secret, HIDDEN)
    return text


def _is_secret(name: str, value: Any) -> bool:
    words = words_of(name)
    texts = list(_texts_in(value))
    if _NAMES_A_SECRET.fullmatch(words):
        could_be_a_pin = type(value) is int and value > 999
        return bool(texts) or could_be_a_pin
    if not _AMBIGUOUS_NAME.fullmatch(words) or _HARMLESS_NAME.fullmatch(words):
        return False
    # An ambiguous name such as "token" may hold special tokens. The mark <hidden> looks like one, but is a secret's.
    has_only_tags = all(_TAG.fullmatch(text) and HIDDEN not in text for text in texts)
    return not has_only_tags


def _texts_in(value: Any) -> Iterator[str]:
    """Every non-empty string in a JSON value, keys included."""
    if isinstance(value, dict):
        yield from _texts_in([*value.keys(), *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, str) and value:
        yield value


def _mark_for(name: str, value: Any) -> str:
    """The mark that replaces a secret. The secret is remembered for `hide`."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    if HIDDEN in text:  # the value comes from a stored run. Earlier releases hid only a part of some values
        is_a_mark = _MARK.fullmatch(text) or _EARLIER_MARK.fullmatch(text)
        return text if is_a_mark else HIDDEN
    for secret in (text, *_texts_in(value)):
        _remember(secret)
    if _NAMES_AN_API_KEY.fullmatch(words_of(name)):
        return HIDDEN
    mark = f"{HIDDEN}#{_slow_hash(text)}"
    _earlier_hashes[mark] = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:4]
    return mark


@functools.cache
def _slow_hash(text: str) -> str:
    """A hash that is slow, so that whoever sees the mark cannot try passwords against it quickly."""
    return hashlib.scrypt(text.encode(errors="replace"), salt=b"plaintune", n=2**14, r=8, p=1, dklen=6).hex()


def _without_credentials_in_dict(entries: dict[Any, Any]) -> dict[Any, Any]:
    """A value is named by its key, except in the form {"name": "API_KEY", "value": "..."}."""
    shown = {}
    for key, value in entries.items():
        name = entries.get("name", "") if key == "value" else key
        shown[key] = without_credentials(str(name), value)
    return shown


def _without_credentials_in_list(items: list[Any] | tuple[Any, ...]) -> list[Any]:
    """An item may be named by the one before it, as in ["--api-key", VALUE, ...] or the pair ["password", VALUE]."""
    name_pattern = r"[\w-]+" if len(items) == 2 else r"-[\w-]+"
    shown = []
    name = ""
    for item in items:
        shown.append(without_credentials(name, item))
        is_a_name = isinstance(item, str) and re.fullmatch(name_pattern, item)
        name = item if is_a_name else ""
    return shown


def _without_credentials_in_string(string: str) -> str:
    """A string may hold JSON, which keeps its spelling unless it has a secret."""
    try:
        parsed = json.loads(string, strict=False)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict | list):
        return _without_credentials_in_text(string)
    shown = json.dumps(without_credentials("", parsed), ensure_ascii=False)
    return shown if HIDDEN in shown else string


def _without_credentials_in_text(text: str) -> str:
    """Hide the secrets in free text, such as a URL, a header or a command."""
    text = _LOGIN_IN_A_URL.sub(_hide_login, text)
    text = _ISSUED_KEY.sub(_hide_issued_key, text)
    position = 0
    while named := _NAMED_IN_TEXT.search(text, position):
        name = named["option"] or named["variable"] or named["header"]
        position = named.end()
        value_pattern = _VALUE_OF_A_HEADER if named["header"] else _VALUE_OF_A_VARIABLE
        value = value_pattern.match(text, position)
        if not value:
            continue
        unquoted = value[0].strip("\"'")
        if _is_secret(name, unquoted):
            hidden_value = value[0].replace(unquoted, _mark_for(name, unquoted), 1)
            text = text[:position] + hidden_value + text[value.end() :]
    return text


def _hide_login(login: re.Match[str]) -> str:
    _, _, password = login[0].partition(":")
    _remember(login[0])
    _remember(password)
    return HIDDEN


def _hide_issued_key(key: re.Match[str]) -> str:
    _remember(key[0])
    return HIDDEN


def _remember(secret: str) -> None:
    """Have `hide` replace a secret, in each spelling in which it may turn up."""
    as_in_json = json.dumps(secret)[1:-1]
    without_scheme = secret.rpartition(" ")[2]  # the KEY of "Bearer KEY"
    lines = secret.splitlines()  # a PEM key has several
    for spelling in (secret, as_in_json, without_scheme, *lines):
        if spelling != HIDDEN and not _ORDINARY.fullmatch(spelling):
            _known_secrets.add(spelling)
