"""Recognises a row's shape, and turns it into one prompt and its responses. docs/data.md lists the shapes."""

import json
import math
import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from common.data.readers import WrittenFloat, column_key
from common.messages import Stop, shorten

Message = dict[str, Any]
Text = str | list[Message]

_PROMPTS = ("prompt", "question", "problem", "instruction", "messages", "conversations", "input", "context")
_CHOSEN, _REJECTED = ("chosen", "preferred_output"), ("rejected", "non_preferred_output")
_RESPONSE = ("response", "completion", "output", "answer", "chosen")
KNOWN_COLUMNS = frozenset(
    (*_PROMPTS, *_CHOSEN, *_REJECTED, *_RESPONSE, "completions", "system", "tools", "margin", "solution")
)
_RENAMABLE = KNOWN_COLUMNS | {"label"}
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_TRANSCRIPT_TURN = re.compile(r"(?:^\n?\n?|\n\n)(Human|Assistant): ?")


class Malformed(Exception):
    """The row is wrong and the run must stop. The caller adds the file and line."""


class Unusable(Exception):
    """The row is well formed but cannot be trained on. It is dropped and counted under this reason."""


@dataclass
class Example:
    prompt: Text
    responses: list[Text]
    tools: list[Any] | None = None
    margin: float = 0.0
    columns: dict[str, Any] = field(default_factory=dict)  # all but the prompt, as written
    notes: list[str] = field(default_factory=list)


def parse_columns(pairs: list[str]) -> dict[str, str]:
    """`--columns ours=theirs ...` as a mapping."""
    mapping = {}
    for pair in (part for text in pairs for part in re.split(r",(?=\s*\w+=)", text)):
        ours, equals, theirs = pair.partition("=")
        if not equals or column_key(ours) not in _RENAMABLE:
            raise Stop(
                f"--columns {pair}: write OURS=YOURS, as in --columns chosen=good. "
                f"OURS is one of: {', '.join(sorted(_RENAMABLE))}."
            )
        mapping[column_key(ours)] = column_key(theirs)
    return mapping


def to_example(values: dict[str, Any], responses: int, columns: dict[str, str]) -> Example:
    """Read one row. `responses` is what the script needs of it: 2 (a pair), 1 (a demonstration) or 0 (a prompt)."""
    row = _Columns(values, columns)
    notes: list[str] = []
    prompt_name, prompt, tools = _prompt(row, notes)
    example = Example(prompt or "", [], _tools(row.get("tools") or tools), notes=notes)
    if responses == 2:
        example.responses = _pair(row, example.notes)
        example.margin = as_number(row.get("margin"), "margin") if row.get("margin") not in (None, "") else 0.0
        if prompt is None and any(isinstance(response, str) for response in example.responses):
            raise row.missing("prompt")
        _separate_prompt(example)
    elif responses == 1 and (name := row.first(_RESPONSE)):
        example.responses = [_text(row.get(name), name)]
        if prompt is None and isinstance(example.responses[0], str):
            raise row.missing("prompt")
        _separate_prompt(example)
    elif prompt is None:
        raise row.missing("prompt")
    elif isinstance(prompt, list) and bool(prompt) and prompt[-1]["role"] == "assistant":
        example.prompt, example.responses = prompt[:-1], [prompt[-1:]] * responses
        example.notes += ["final assistant turn left out of the prompt"] * (not responses)
    elif responses == 1:
        raise row.missing("response")

    example.prompt, example.columns = _plain(example.prompt), row.others(prompt_name)
    if _is_empty(example.prompt) or any(_is_empty(response) for response in example.responses):
        raise Unusable("empty")
    system = _string(row.get("system"), "system") if row.get("system") is not None else ""
    if system.strip():
        turns = as_messages(example.prompt, "user")
        if turns[0]["role"] != "system":
            example.prompt = [{"role": "system", "content": system}, *turns]
        elif turns[0]["content"] != system:
            example.notes.append("system column left out, because the messages have their own")
    return example


def beside_the_text(columns: dict[str, Any]) -> dict[str, Any]:
    """The columns of a row that its token ids do not stand for."""
    return {name: value for name, value in columns.items() if column_key(name) not in KNOWN_COLUMNS - {"margin"}}


def as_messages(text: Text, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


class _Columns:
    """A row's values by our names for them."""

    def __init__(self, values: dict[str, Any], renamed: dict[str, str]) -> None:
        self.values, self.renamed = values, renamed
        self.written = {column_key(name): name for name in values}
        if len(self.written) < len(values):
            keys = [column_key(name) for name in values]
            if twice := [key for key in keys if keys.count(key) > 1 and key in {*KNOWN_COLUMNS, *renamed.values()}]:
                raise Malformed(f'two columns are named "{twice[0]}" but for case or spaces. Rename one.')
        found = {ours: self.written.get(theirs) for ours, theirs in renamed.items()}
        for ours, name in found.items():
            if name is None:
                raise Malformed(
                    f"--columns {ours}={renamed[ours]} names a column that is missing (found: {', '.join(values)}). "
                    "Correct the flag or the row."
                )
        kept = {key: name for key, name in self.written.items() if key not in renamed.values()}
        self.written = kept | {ours: name for ours, name in found.items() if name}

    def get(self, name: str) -> Any:
        return self.values[self.written[name]] if name in self.written else None

    def first(self, names: tuple[str, ...]) -> str | None:
        """The first of `names` that has a value. One that --columns asks for goes before the others."""
        ordered = sorted(names, key=lambda name: name not in self.renamed or name in ("input", "context"))
        return next((name for name in ordered if self.get(name) is not None), None)

    def others(self, prompt_name: str | None) -> dict[str, Any]:
        values = self.values | {ours: self.get(ours) for ours in self.renamed}
        left_out = ("prompt", self.written.get(prompt_name or ""))
        return {name: _plain(value) for name, value in values.items() if name not in left_out}

    def missing(self, name: str) -> Malformed:
        if name in self.written:
            return Malformed(f'"{name}" is null. Give it a value, or remove the row.')
        spare = [written for key, written in self.written.items() if key not in KNOWN_COLUMNS]
        guess = next((written for written in spare if column_key(written)[:4] == name[:4]), "YOUR_COLUMN")
        return Malformed(
            f'"{name}" is missing (found: {", ".join(self.values) or "no columns"}). '
            f"Rename it, or pass --columns {name}={guess}."
        )


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, datetime):  # Arrow hands out pandas' subclass, and time zones of other libraries
        return datetime.fromisoformat(value.isoformat())
    if isinstance(value, timedelta):
        return timedelta(value.days, value.seconds, value.microseconds)
    return float(value) if isinstance(value, WrittenFloat) else value


def _prompt(row: _Columns, notes: list[str]) -> tuple[str | None, Text | None, Any]:
    """The prompt's column, the prompt, and any tools that came inside it."""
    name = row.first(_PROMPTS)
    if name is None:
        return None, None, None
    value = row.get(name)
    if isinstance(value, dict) and "messages" in value:  # OpenAI's preference format
        return name, _text(value["messages"], name), value.get("tools")
    prompt = _text(value, name)
    for other in (other for other in _PROMPTS if other != name and isinstance(prompt, str)):
        given = row.get(other)
        if other in ("input", "context") and not isinstance(given, list | dict | None):
            passage = _string(given, other)  # Alpaca and Dolly keep it apart from the instruction
            if passage.strip() and (name == "instruction" or passage.strip() not in prompt):
                prompt = f"{prompt}\n\n{passage}"
        elif given and given != row.get("chosen") and not (isinstance(given, str) and given.strip() in prompt):
            notes.append(f'"{other}" left out, because "{name}" is the prompt (see --columns)')
    if isinstance(prompt, str) and prompt.startswith("\n\nHuman:") and prompt.rstrip(" ").endswith("\n\nAssistant:"):
        prompt = _transcript(prompt)[:-1]
    return name, prompt, None


def _pair(row: _Columns, notes: list[str]) -> list[Text]:
    if row.get("completions") is not None and not row.first(_CHOSEN):
        return _ranked(row.get("completions"), notes)
    texts = []
    for names in (_CHOSEN, _REJECTED):
        if (name := row.first(names)) is None:
            raise row.missing(names[0])
        texts.append(_text(row.get(name), name))
    opening = r"\n\nHuman:" if row.first(_PROMPTS) else r"\n?\n?Human:"
    if all(isinstance(text, str) and re.match(opening, text) for text in texts):
        return [_transcript(str(text)) for text in texts]
    return texts


def _ranked(completions: Any, notes: list[str]) -> list[Text]:
    """NeMo-RL's completions. The lower rank wins."""
    entries = completions if isinstance(completions, list) else []
    if len(entries) < 2 or not all(
        isinstance(entry, dict) and {"rank", "completion"} <= set(entry) for entry in entries
    ):
        raise Malformed('"completions" must list two or more objects with "rank" and "completion". Correct the row.')
    best, *_, worst = sorted(entries, key=lambda entry: as_number(entry["rank"], "rank"))
    pair = [_text(entry["completion"], "completion") for entry in (best, worst)]
    if as_number(best["rank"], "rank") == as_number(worst["rank"], "rank"):
        raise Unusable("tied")
    if len(entries) > 2:
        notes.append("more than two completions: the best and the worst are used")
    return pair


def _transcript(text: str) -> list[Message]:
    parts = _TRANSCRIPT_TURN.split(text)[1:]
    speakers = zip(parts[0::2], parts[1::2], strict=True)
    return [{"role": "user" if who == "Human" else "assistant", "content": said} for who, said in speakers]


def _separate_prompt(example: Example) -> None:
    """Move the turns that all responses open with into the prompt. The cut is always between turns."""
    chats = [response for response in example.responses if isinstance(response, list)]
    if not any(turn["role"] in ("user", "system") for chat in chats for turn in chat):
        if example.prompt or len(chats) < len(example.responses):
            return
    elif len(chats) < len(example.responses):
        raise Malformed("one response is a whole conversation and the other is a string. Give both the same form.")
    if not all(chats):
        raise Unusable("empty")
    shared = 0
    while all(shared < len(chat) - 1 and chat[shared] == chats[0][shared] for chat in chats):
        shared += 1
    tails = [chat[shared:] for chat in chats]
    if any(tail[-1]["role"] != "assistant" for tail in tails):
        raise Unusable("no final assistant turn")
    if any(turn["role"] in ("user", "system") for tail in tails for turn in tail):
        raise Unusable("different prompts")
    opening = chats[0][:shared]
    column = as_messages(example.prompt, "user") if example.prompt else []
    said = [turn["content"].strip() for turn in opening]
    if not any(turn["role"] in ("user", "assistant") for turn in opening):
        opening = [turn for turn in opening if turn not in column] + column  # they share only a system turn
    elif column[-len(opening) :] == opening:  # they repeat the end of the prompt column
        opening = column
    elif not all(turn["content"].strip() in said for turn in column):
        if opening[0]["role"] == "assistant" or all(turn["role"] != "user" for turn in column):
            opening = column + opening  # they carry on from the prompt column
        else:
            example.notes.append("prompt column left out, because the messages hold another prompt")
    example.prompt, example.responses = opening, list(tails)


def _is_empty(text: Text) -> bool:
    return not any(turn["content"].strip() or turn.get("tool_calls") for turn in as_messages(text, "user"))


def _text(value: Any, name: str) -> Text:
    if isinstance(value, dict):
        return [_message(value, name)]
    if isinstance(value, list):
        return [_message(turn, name) for turn in value]
    return _string(value, name)


def _string(value: Any, name: str) -> str:
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return str(value)
    raise Malformed(f'"{name}" must be text or messages, but it is {shorten(repr(value), 60)}. Correct the row.')


def as_number(value: Any, name: str) -> float:
    try:
        if not isinstance(value, bool) and abs(float(value)) < 1e30:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise Malformed(f'"{name}" must be a finite number such as 0.5, but it is {shorten(repr(value), 60)}. Correct it.')


def _message(turn: Any, name: str) -> Message:
    given = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role = str(given.pop("role", None) or given.pop("from", "")).strip().lower()
    content = given.pop("content", given.pop("value", "" if given.get("tool_calls") else None))
    if not role or content is None:
        raise Malformed(
            f'each message in "{name}" needs "role" and "content" (or "from" and "value"), but one is '
            f"{shorten(repr(turn), 100)}. Correct the row."
        )
    if role == "function_call":  # ShareGPT's spelling of a tool call
        role, content, given = "assistant", "", {"tool_calls": [{"function": _json(content, "function_call")}]}
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise Malformed(f'a message in "{name}" has the role {role!r}. Use one of: {", ".join(_KNOWN_ROLES)}.')
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise Malformed(f'a message in "{name}" has a part that is not text. Only text is trained: remove it.')
        content = "".join(part["text"] for part in content)
    if calls := given.pop("tool_calls", None):
        given["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": role, "content": _string(content, name), **given}


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates expect arguments as an object. OpenAI's format has them as a JSON string."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise Malformed(f'a tool call has no function "name": {shorten(repr(call), 100)}. Correct the row.')
    arguments = _json(function.get("arguments") or {}, "arguments")
    return {"type": "function", **(call if "function" in call else {}), "function": function | {"arguments": arguments}}


def _tools(value: Any) -> list[Any] | None:
    tools = _json(value, "tools") if value else []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise Malformed('"tools" must be a list of JSON schemas. Correct the row.')
    return tools or None


def _json(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Malformed(f'"{name}" is not valid JSON: {shorten(value, 60)!r}. Correct the row.') from None
