"""Looks up a row's values under our names for them, and keeps track of the columns that were used."""

import re
from datetime import datetime, timedelta
from typing import Any

from common.data.formats.images import IMAGE_COLUMNS, listed_images
from common.data.formats.masks import MASK_OPTIONS, ignored
from common.data.formats.meanings import SIGNED_VERDICTS
from common.data.formats.media import holds_media
from common.data.formats.turns import Malformed
from common.data.readers.values import UnclearCell, WrittenFloat, column_key, columns_flag, is_null, structure
from common.messages import Stop
from common.messages.names import words_of

PROMPTS = ("prompt", "question", "problem", "instruction", "messages", "conversations", "input", "context")
CHOSEN = ("chosen", "preferred_output", "chosen_response")
SWIFT_REJECTED = ("rejected_response", "rejected_messages")  # ms-swift's names
REJECTED = ("rejected", "non_preferred_output", *SWIFT_REJECTED)
# `answer` comes last, as it is the response only in a row that has none of the other three. Beside one of them it is
# the gold answer, which rewards read and which is not trained.
RESPONSE = ("response", "completion", "output", "answer")
REQUEST = "responses_create_params"
TEMPLATE_ARGS = "chat_template_kwargs"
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
_RENAMABLE = KNOWN_COLUMNS | {"label", "text", "images", TEMPLATE_ARGS, *SIGNED_VERDICTS, *MASK_OPTIONS}
# These may stand beside the prompt or the response: `input` and `context` as a passage, `answer` as the gold answer.
# So --columns answer=... does not make that column win over `response`, as mapping any other name in RESPONSE would.
_BESIDE_THE_TEXT = ("input", "context", "answer")
SIDE = re.compile(r".*(_[ab]|[012])")  # a column that holds one of two responses, such as response_a or response1
_VERDICT = re.compile(r"\b(win|winner|won|prefer\w*|pref|better|best|safer|verdict|votes?|choice|labels?|judge?ment)\b")
_ABSENT = ("", None)  # the written name and the value of a column that the row lacks


def parse_columns(arguments: list[str]) -> dict[str, str]:
    """`--columns ours=theirs ...` as a mapping. Repeated `ignore`s add up to one list, separated by commas."""
    # A comma separates two pairs only if NAME= follows it. Other commas belong to a list, as in ignore=a,b.
    pairs = [pair for argument in arguments for pair in re.split(r",(?=\s*\w+=)", argument)]
    mapping: dict[str, str] = {}
    for pair in pairs:
        ours, equals, theirs = pair.partition("=")
        ours, theirs = column_key(ours), column_key(theirs)
        if not equals or ours not in _RENAMABLE:
            raise Stop(
                f"--columns {pair}: write OURS=YOURS, as in --columns chosen=good. "
                f"OURS is one of: {', '.join(sorted(_RENAMABLE))}."
            )
        if ours == "ignore" and "ignore" in mapping:
            mapping[ours] += f",{theirs}"
        else:
            mapping[ours] = theirs
    return mapping


def known_names(renamed: dict[str, str]) -> set[str]:
    """The column names by which a file's reader recognises the header row."""
    return {*KNOWN_COLUMNS, *renamed.values(), *(_steps(path)[0] for path in renamed.values())}


class Columns:
    """One row, as --columns maps it. Methods take our name for a column, and messages show the name as written."""

    def __init__(self, values: dict[str, Any], columns: dict[str, str]) -> None:
        self.values = values
        self.renamed = {ours: theirs for ours, theirs in columns.items() if ours not in MASK_OPTIONS}
        """By our name, the column or path that --columns maps it to."""
        self.used: dict[str, set[str]] = {}
        """By written name, the keys inside a column that were used. An empty set stands for the whole column."""
        self._ignored = set(ignored(columns))

        written_by_key = {column_key(name): name for name in values}
        if len(written_by_key) < len(values):
            self._refuse_duplicates()
        self.nested = {ours for ours, path in self.renamed.items() if path not in written_by_key}
        """Our names that --columns maps to a path inside a column, such as `a.b[0]`."""
        self._found = {
            key: (name, values[name]) for key, name in written_by_key.items() if key not in self.renamed.values()
        }
        """By our name, a column's written name and its value."""
        for ours in self.renamed:
            self._found[ours] = self._find_renamed(ours, written_by_key)

    def _refuse_duplicates(self) -> None:
        keys = [column_key(name) for name in self.values]
        for key in keys:
            if keys.count(key) > 1 and key in known_names(self.renamed):
                raise Malformed(f'two columns are named "{key}" but for case or spaces. Rename one.')

    def _find_renamed(self, ours: str, written_by_key: dict[str, str]) -> tuple[str, Any]:
        path = self.renamed[ours]
        top, *steps = _steps(path) if ours in self.nested else [path]
        try:
            written = written_by_key[top]
            return written, _follow(self.values[written], steps)
        except (LookupError, TypeError, ValueError):
            raise Malformed(
                f"--columns {ours}={path} names a column that is missing (found: {', '.join(_paths(self.values))}). "
                "Correct the flag or the row."
            ) from None

    def get(self, name: str) -> Any:
        """A column's value, or None if it is missing, null or ignored."""
        if name in self._ignored:
            return None
        value = self._checked_value(name)
        return None if is_null(value) else value

    def peek(self, name: str) -> Any:
        """Like `get`, for a value that will not be used, so an unclear spreadsheet cell is no error."""
        if name in self._ignored:
            return None
        _, value = self._found.get(name, _ABSENT)
        return value

    def take(self, name: str) -> Any:
        """Like `get`, for a value that becomes part of the row's text. The column then counts as used."""
        if name in self._ignored:
            return None
        used_keys = self.used.setdefault(self.written(name), set())
        if name in self.nested:
            _, *inner_steps = _steps(self.renamed[name])
            if inner_steps:
                used_keys.add(inner_steps[0])
        return self.get(name)

    def _checked_value(self, name: str) -> Any:
        """A column's value. Raises `Malformed` for a spreadsheet cell whose value is unclear."""
        _, value = self._found.get(name, _ABSENT)
        if isinstance(value, UnclearCell):
            raise Malformed(value.problem)
        return value

    def written(self, name: str) -> str:
        """The column's name in the file, or "" if it is missing or ignored."""
        if name in self._ignored:
            return ""
        written, _ = self._found.get(name, _ABSENT)
        return written

    def first(self, names: tuple[str, ...]) -> str | None:
        """The first of `names` that has a value.

        If --columns maps some of them, only those are considered. Mapping a name in `_BESIDE_THE_TEXT` does not count.
        """
        mapped = [name for name in names if name in self.renamed and name not in _BESIDE_THE_TEXT]
        for name in mapped or names:
            if self.get(name) is not None:
                return name
        return None

    def alias(self, ours: str, column: str, value: Any = None) -> None:
        """From here on, `column` goes by the name `ours`, and has `value` if that is given."""
        written, old_value = self._found[column]
        if column not in self.renamed:  # the old name goes, unless --columns gave it
            del self._found[column]
        self._found[ours] = written, (old_value if value is None else value)

    def others(self, prompt_name: str | None) -> dict[str, Any]:
        """All columns but the prompt's. One that --columns maps is there under both of its names."""
        values = self.values | {ours: self._checked_value(ours) for ours in self.renamed}
        left_out = {"prompt"}
        if prompt_name and prompt_name not in self.nested:
            written, _ = self._found[prompt_name]
            left_out.add(written)
        return {name: plain(value) for name, value in values.items() if name not in left_out}

    def unused(self) -> list[str]:
        """The columns with a value that is not in the text, by our name for them where --columns gives one."""
        ours_by_written = {self._found[ours][0]: ours for ours in self.renamed}
        unused = {
            ours_by_written.get(name, name): value for name, value in self.values.items() if name not in self.used
        }
        for name, used_keys in self.used.items():
            if used_keys:
                unused |= self._unused_inside(name, used_keys)
        return [name for name, value in unused.items() if value not in (None, "", [], {})]

    def _unused_inside(self, written: str, used_keys: set[str]) -> dict[str, Any]:
        fields = structure(self.values[written])
        if not isinstance(fields, dict):
            return {}
        return {f"{written}.{key}": value for key, value in fields.items() if column_key(str(key)) not in used_keys}

    def unused_verdict(self) -> str | None:
        """The written name of an unused column that seems to say which of two responses is better."""
        for name in self.values:
            is_unused = name not in self.used and column_key(name) not in self.renamed.values()
            if is_unused and _VERDICT.search(words_of(name)):
                return name
        return None

    def image_column(self, text: str) -> str | None:
        """Our name for the column of this row's images, if it has any. `text` is as for `refuse_media`.

        A column named `image` may also hold something else, such as the name of a container.
        """
        for name in IMAGE_COLUMNS:
            value = structure(self.get(name))
            is_named_as_such = name in self.renamed or (name == "images" and isinstance(value, list))
            if listed_images(value) and (is_named_as_such or holds_media(name, value, text)):
                return name
        return None

    def refuse_media(self, text: str) -> None:
        """Refuses media in an unused column. `text` is all of the row's text, where a placeholder may point to it."""
        for name, value in self.values.items():
            if name not in self.used and holds_media(name, value, text) and column_key(name) not in self._ignored:
                raise Malformed(
                    f'"{name}" holds an image, video or sound that the model would not see. If these are the images '
                    f"of the prompt, pass {columns_flag(images=name)}. Any other media cannot be trained: remove the "
                    f"rows that need them, and pass {columns_flag(ignore=name)}."
                )

    def ambiguous(self, role: str, first: str, second: str) -> Malformed:
        """The error for two columns that could both be the prompt, or both the response."""
        first, second = self.written(first), self.written(second)
        return Malformed(
            f'"{first}" and "{second}" differ, and either could be the {role}. Pass {columns_flag(ignore=second)} '
            f'to use "{first}", or {columns_flag(ignore=first)} to use "{second}". Rewards still get both.'
        )

    def missing(self, name: str) -> Malformed:
        """The error for a column that is needed and has no value, with the likeliest remedy."""
        if name in self._ignored:
            return Malformed(f'"{name}" is needed as text, but is ignored or only for a teacher. Name another column.')
        if name in self._found:
            return Malformed(f'"{name}" is null. Give it a value, or remove the row.')
        problem = f'"{name}" is missing (found: {", ".join(_paths(self.values)) or "no columns"}).'
        sides = [written for written in self.values if SIDE.fullmatch(column_key(written))]
        is_one_of_a_pair = name in ("chosen", "rejected") or (name == "response" and len(sides) > 1)
        if is_one_of_a_pair and (verdict := self.unused_verdict()):
            return Malformed(
                f'{problem} "{verdict}" seems to say which response is better, so no one column can stand for {name}. '
                'Write "chosen" and "rejected" by that verdict, or else "response_a", "response_b" and a "winner" that '
                "is a, b or tie."
            )
        unknown = [written for key, (written, _) in self._found.items() if key not in KNOWN_COLUMNS]
        # Suggest a column that starts with the same four letters, such as `reject` for `rejected`.
        guess = next((written for written in unknown if column_key(written)[:4] == name[:4]), "YOUR_COLUMN")
        return Malformed(f"{problem} Rename it, or pass {columns_flag(**{name: guess})}.")


def _steps(path: str) -> list[str]:
    """The keys and indices of a path such as `a.b[0]`."""
    return re.findall(r"[^.\[\]]+", path) or [path]


def _follow(value: Any, steps: list[str]) -> Any:
    for step in steps:
        container = structure(value)
        if isinstance(container, list):
            value = container[int(step)]
        elif isinstance(container, dict):
            by_key = {column_key(str(key)): item for key, item in container.items()}
            value = by_key[step]
        else:
            raise LookupError(step)
    return value


def _paths(values: dict[str, Any]) -> list[str]:
    """The column names to list in a message. A column that holds a dict is listed by its first keys."""
    paths = []
    for name, value in values.items():
        if isinstance(value, dict) and value:
            paths += [f"{name}.{key}" for key in list(value)[:8]]
        else:
            paths.append(name)
    return paths


def plain(value: Any) -> Any:
    """A deep copy in which the readers' subclasses are replaced by standard types."""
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
