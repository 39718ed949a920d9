"""A row's values under our names for them, and an account of which were used."""

import re
from datetime import datetime, timedelta
from typing import Any

from common.data.masks import MEANINGS
from common.data.turns import Malformed
from common.data.values import UnclearCell, WrittenFloat, column_key, structure
from common.messages import Stop
from common.messages.names import words_of

PROMPTS = ("prompt", "question", "problem", "instruction", "messages", "conversations", "input", "context")
CHOSEN = ("chosen", "preferred_output", "chosen_response")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
RESPONSE = ("response", "completion", "output", "answer")
REQUEST = "responses_create_params"
KNOWN_COLUMNS = frozenset(
    (
        *PROMPTS,
        *CHOSEN,
        *REJECTED,
        *RESPONSE,
        REQUEST,
        "completions",
        "history",
        "system",
        "tools",
        "margin",
        "solution",
        *("response_a", "response_b", "winner"),
    )
)
_RENAMABLE = KNOWN_COLUMNS | {"label", "text"}
SIDE = re.compile(r".*(_[ab]|[012])")  # the name of one of two responses
_VERDICT = re.compile(r"\b(win|winner|won|prefer\w*|pref|better|best|safer|verdict|votes?|choice|labels?|judge?ment)\b")
_MEDIA_NAME = re.compile(r"(?<![a-z])(image|img|picture|photo|video|audio|pixel_value)s?(?![a-z])")
_MEDIA_TEXT = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|mp[34]|wav|flac|avi|mov)$|^data:|^[\w+/]{200}", re.I)
_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)\w*\|?>")


def parse_columns(pairs: list[str]) -> dict[str, str]:
    """`--columns ours=theirs ...` as a mapping."""
    mapping: dict[str, str] = {}
    for pair in (part for text in pairs for part in re.split(r",(?=\s*\w+=)", text)):
        ours, equals, theirs = pair.partition("=")
        if not equals or column_key(ours) not in (*_RENAMABLE, *MEANINGS):
            raise Stop(
                f"--columns {pair}: write OURS=YOURS, as in --columns chosen=good. "
                f"OURS is one of: {', '.join(sorted({*_RENAMABLE, *MEANINGS}))}."
            )
        earlier = [mapping["ignore"]] if column_key(ours) == "ignore" and "ignore" in mapping else []
        mapping[column_key(ours)] = ",".join([*earlier, column_key(theirs)])
    return mapping


def known_names(renamed: dict[str, str]) -> set[str]:
    """The column names by which readers find a header."""
    return {*KNOWN_COLUMNS, *renamed.values(), *(_steps(path)[0] for path in renamed.values())}


class Columns:
    def __init__(self, values: dict[str, Any], renamed: dict[str, str]) -> None:
        renamed = {ours: theirs for ours, theirs in renamed.items() if ours not in MEANINGS}
        self.values, self.renamed = values, renamed
        self.used: dict[str, set[str]] = {}  # by written name: the keys in it that were used, or none if it all was
        written = {column_key(name): name for name in values}
        if len(written) < len(values):
            keys = [column_key(name) for name in values]
            if twice := [key for key in keys if keys.count(key) > 1 and key in known_names(renamed)]:
                raise Malformed(f'two columns are named "{twice[0]}" but for case or spaces. Rename one.')
        self._found = {key: (name, values[name]) for key, name in written.items() if key not in renamed.values()}
        self._nested = {ours for ours, path in renamed.items() if path not in written}
        for ours, path in renamed.items():
            top, *steps = _steps(path) if ours in self._nested else [path]
            try:
                self._found[ours] = written[top], _inside(values[written[top]], steps)
            except (LookupError, TypeError, ValueError):
                raise Malformed(
                    f"--columns {ours}={path} names a column that is missing (found: {', '.join(_paths(values))}). "
                    "Correct the flag or the row."
                ) from None

    def get(self, name: str | None) -> Any:
        value = self._found.get(name or "", ("", None))[1]
        if isinstance(value, UnclearCell):
            raise Malformed(value.problem)
        return value

    def take(self, name: str) -> Any:
        """`get`, for a value that becomes part of the row's text."""
        self.used.setdefault(self.written(name), set()).update(
            _steps(self.renamed[name])[1:2] if name in self._nested else ()
        )
        return self.get(name)

    def stand_in(self, ours: str, column: str, value: Any = None) -> None:
        """From here on, `column` goes by our name, and has `value` if that is given."""
        written, own = self._found[column] if column in self.renamed else self._found.pop(column)
        self._found[ours] = written, own if value is None else value

    def unused_verdict(self) -> str | None:
        """A column that seems to say which of two responses is better."""
        unused = (
            name for name in self.values if name not in self.used and column_key(name) not in self.renamed.values()
        )
        return next((name for name in unused if _VERDICT.search(words_of(name))), None)

    def written(self, name: str) -> str:
        return self._found.get(name, ("",))[0]

    def first(self, names: tuple[str, ...]) -> str | None:
        """The first of `names` that has a value. One that --columns asks for goes before the others."""
        ordered = sorted(names, key=lambda name: name not in self.renamed or name in ("input", "context"))
        return next((name for name in ordered if self.get(name) is not None), None)

    def others(self, prompt_name: str | None) -> dict[str, Any]:
        values = self.values | {ours: self.get(ours) for ours in self.renamed}
        left_out = ("prompt", prompt_name and prompt_name not in self._nested and self._found[prompt_name][0])
        return {name: plain(value) for name, value in values.items() if name not in left_out}

    def unused(self) -> list[str]:
        """The columns with a value that is not in the text, by our name for them where --columns gives one."""
        names = {self._found[ours][0]: ours for ours in self.renamed}
        found = {names.get(name, name): value for name, value in self.values.items() if name not in self.used}
        for name, keys in self.used.items():
            inner = structure(self.values[name]) if keys else None
            for key, value in inner.items() if isinstance(inner, dict) else ():
                found |= {} if column_key(str(key)) in keys else {f"{name}.{key}": value}
        return [name for name, value in found.items() if value not in (None, "", [], {})]

    def refuse_media(self, text: str) -> None:
        for name, value in self.values.items():
            item = value[0] if isinstance(value, list) and value else value
            by_value = isinstance(item, dict) and item.keys() == {"bytes", "path"}
            by_name: Any = isinstance(item, str | bytes | dict | list) and _MEDIA_NAME.search(name.lower())
            if isinstance(item, str):  # a video's address is usually just the source of a transcript
                is_file = _MEDIA_TEXT.search(item[:300])
                is_link = item.startswith("http") and "video" not in name.lower()
                by_name = (by_name and (is_file or is_link)) or ((by_name or is_file) and _PLACEHOLDER.search(text))
            if item and (by_value or by_name):
                raise Malformed(
                    f'"{name}" holds an image, video or sound, but only text is trained. Remove the rows that need '
                    "one, and the column."
                )

    def missing(self, name: str) -> Malformed:
        if name in self._found:
            return Malformed(f'"{name}" is null. Give it a value, or remove the row.')
        problem = f'"{name}" is missing (found: {", ".join(_paths(self.values)) or "no columns"}).'
        sides = [written for written in self.values if SIDE.fullmatch(column_key(written))]
        verdict = (
            self.unused_verdict() if name in ("chosen", "rejected") or (name == "response" and sides[1:]) else None
        )
        if verdict:
            return Malformed(
                f'{problem} "{verdict}" seems to say which response is better, so no one column can stand for {name}. '
                'Write "chosen" and "rejected" by that verdict, or else "response_a", "response_b" and a "winner" that '
                "is a, b or tie."
            )
        spare = [written for key, (written, _) in self._found.items() if key not in KNOWN_COLUMNS]
        guess = next((written for written in spare if column_key(written)[:4] == name[:4]), "YOUR_COLUMN")
        return Malformed(f"{problem} Rename it, or pass --columns {name}={guess}.")


def _steps(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path) or [path]


def _inside(value: Any, steps: list[str]) -> Any:
    for step in steps:
        value = structure(value)
        if not isinstance(value, list | dict):
            raise LookupError(step)
        value = value[int(step)] if isinstance(value, list) else {column_key(str(k)): v for k, v in value.items()}[step]
    return value


def _paths(values: dict[str, Any]) -> list[str]:
    inner = {name: list(value) if isinstance(value, dict) else [] for name, value in values.items()}
    return [path for name, keys in inner.items() for path in [f"{name}.{key}" for key in keys[:8]] or [name]]


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, datetime):  # Arrow hands out pandas' subclass, and time zones of other libraries
        return datetime.fromisoformat(value.isoformat())
    if isinstance(value, timedelta):
        return timedelta(value.days, value.seconds, value.microseconds)
    if isinstance(value, UnclearCell):
        return str(value)
    return float(value) if isinstance(value, WrittenFloat) else value
