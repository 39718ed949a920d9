"""Recognises a row's shape, and turns it into one prompt and its responses. docs/data.md lists the shapes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from common.data.calls import TOOL_ROLES, as_tools, untagged, without_listing
from common.data.columns import CHOSEN, PROMPTS, REJECTED, REQUEST, RESPONSE, Columns, plain
from common.data.conversations import as_text, from_transcript, unpacked
from common.data.masks import MEANINGS, as_meant, ignored, is_labelled_bad
from common.data.tables import MESSAGE_LIST
from common.data.turns import Malformed, Message, Text, Unusable, as_messages, as_number, as_string, is_empty
from common.data.values import UnclearCell, column_key, structure
from common.data.verdicts import TIED, apply_verdict


@dataclass
class Example:
    prompt: Text
    responses: list[Text]
    tools: list[Any] | None = None
    margin: float = 0.0
    columns: dict[str, Any] = field(default_factory=dict)  # all but the prompt, as written
    notes: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # the columns that are not in the text
    prompt_is_context: bool = False  # whether its assistant turns are never trained

    @property
    def conversations(self) -> list[list[Message]]:
        """The prompt with each response, or alone if there is none."""
        prompt = as_messages(self.prompt or [], "user")
        return [prompt + as_messages(response, "assistant") for response in self.responses] or [prompt]

    @property
    def unused_values(self) -> dict[str, Any]:
        return {name: self.columns.get(name, self.columns.get(name.partition(".")[0])) for name in self.unused}

    def change_turns(self, change: Callable[[list[Message]], list[Message]]) -> None:
        self.prompt, *self.responses = (
            change(text) if isinstance(text, list) else text for text in (self.prompt, *self.responses)
        )


def to_example(
    values: dict[str, Any],
    responses: int,
    columns: dict[str, str],
    every_turn: bool = False,
    may_be_blank: bool = False,
    writes_calls: bool = False,
) -> Example:
    """Read one row. `responses` is what the script needs of it: 2 (a pair), 1 (a demonstration) or 0 (a prompt).

    With `every_turn`, a demonstration may also be plain text, which is then a response to an empty prompt. A prompt
    `may_be_blank`, or missing, where the user's code writes its own. Where the chat template `writes_calls`, calls and
    results that are written as text are read, so that it can.
    """
    row = Columns(values, columns)
    for column, value in values.items() if not responses else ():  # rewards get every column
        if isinstance(value, UnclearCell) and column_key(column) not in ignored(columns):
            raise Malformed(f"{value.problem} If no reward reads it, pass --columns ignore={column}.")
    if responses and is_labelled_bad(values, columns):
        raise Unusable("labelled as not to be trained")
    apply_verdict(row, columns, needs_responses=responses > 0)
    if every_turn and row.get("text") is not None and ("text" in columns or not row.first((*PROMPTS, *RESPONSE))):
        if isinstance(text := unpacked(row.take("text")), list | dict):
            renamed = {name: columns[name] for name in MEANINGS if name in columns}
            renamed["messages"] = columns.get("text", "text")
            return to_example(values, responses, renamed, every_turn, writes_calls=writes_calls)
        row.refuse_media(text := as_string(text, "text"))
        if not text.strip():
            raise Unusable("empty")
        return Example("", [text], columns=row.others(None), unused=row.unused())
    notes: list[str] = []
    chat = _whole_chat(row) if every_turn and not columns.keys() & {*PROMPTS, *RESPONSE, "chosen"} else None
    prompt_name, prompt, tools = _prompt(row, notes, chat)
    example = Example(prompt or "", [], _tools(row, tools), notes=notes)
    answered = isinstance(prompt, list) and bool(prompt) and prompt[-1]["role"] == "assistant"
    name = row.first((*RESPONSE, "chosen"))
    continued = name and (name in columns or prompt_name == "prompt" or not answered)
    if every_turn and isinstance(prompt, list) and not continued:
        ends = [index for index, turn in enumerate(prompt) if turn["role"] == "assistant" and not is_empty([turn])]
        if not ends:
            raise Unusable("no assistant turn")
        example.prompt, example.responses = prompt[: ends[-1]], [prompt[ends[-1] :]]
    elif responses == 2:
        example.responses = _pair(row, example, answered)
        example.margin = as_number(row.get("margin"), "margin") if row.get("margin") not in (None, "") else 0.0
        if prompt is None and any(isinstance(response, str) for response in example.responses):
            raise row.missing("prompt")
        _separate_prompt(example)
    elif responses == 1 and name:
        example.prompt_is_context = prompt_name == "prompt" and isinstance(prompt, list)
        text = as_text(row.take(name), name)
        is_transcript = prompt is None and isinstance(text, str) and re.match(r"\n?\n?Human:", text)
        example.responses = [from_transcript(str(text)) if is_transcript else text]
        if prompt is None and isinstance(example.responses[0], str):
            raise row.missing("prompt")
        _separate_prompt(example)
    elif prompt is None and not may_be_blank:
        raise row.missing("prompt")
    elif answered and not responses and columns.get("prompt", prompt_name or "").split(".")[-1] in ("prompt", REQUEST):
        notes.append("final assistant turn is a prefill, which completions continue")
    elif answered and isinstance(prompt, list):
        example.prompt, example.responses = prompt[:-1], [prompt[-1:]] * responses
        notes += ["final assistant turn left out of the prompt"] * (not responses)
    elif responses == 1:
        raise row.missing("response")

    example.prompt, example.columns = plain(example.prompt), row.others(prompt_name)
    turns = [turn for text in (example.prompt, *example.responses) for turn in as_messages(text, "user")]
    row.refuse_media("".join(turn["content"] for turn in turns))
    if (is_empty(example.prompt) and not may_be_blank) or any(is_empty(response) for response in example.responses):
        raise Unusable("empty")
    if any(MESSAGE_LIST.match(turn["content"]) for turn in turns):
        notes.append("text that starts like a list of messages, used as text")
    _add_earlier_turns(row, example, prompt_name)
    if writes_calls and (example.tools or any(turn["role"] in TOOL_ROLES for turn in turns)):
        _read_tags(example)
    if responses and columns.keys() & set(MEANINGS):
        example.change_turns(lambda turns: [as_meant(turn, columns) for turn in turns])
    example.unused = row.unused()
    return example


def _tools(row: Columns, inside_the_prompt: Any) -> list[Any] | None:
    """OpenAI's older name for them is `functions`, which data about code uses for other things."""
    tools = as_tools(row.take("tools") or inside_the_prompt) or []
    older = structure(row.get("functions"))
    if isinstance(older, list) and older and all(_is_schema(structure(entry)) for entry in older):
        tools += [tool for tool in as_tools(row.take("functions")) or [] if tool not in tools]
    return tools or None


def _is_schema(entry: Any) -> bool:
    return isinstance(entry, dict) and (
        "function" in entry or {"name"} < entry.keys() & {"name", "description", "parameters"}
    )


def _read_tags(example: Example) -> None:
    """Hermes' data has its calls, results and schemas as text between tags."""
    before = [as_messages(example.prompt, "user"), *(as_messages(text, "assistant") for text in example.responses)]
    prompt, *responses = map(untagged, before)
    if prompt and prompt[0]["role"] == "system":
        system, listed = without_listing(prompt[0]["content"])
        if listed:
            own = example.tools or []
            names = [tool.get("function", {}).get("name") for tool in own]
            example.tools = own + [tool for tool in listed if tool.get("function", {}).get("name") not in names]
            prompt = [prompt[0] | {"content": system}, *prompt[1:]] if system else prompt[1:]
            example.notes.append("tools that the system turn lists, which the chat template lists in its place")
    if [prompt, *responses] != before:
        example.prompt, example.responses = prompt, list(responses)


def _whole_chat(row: Columns) -> str | None:
    """The column of a finished conversation. Data sets often repeat its question or its answer beside it."""
    name = row.first(("messages", "conversations"))
    turns = as_text(row.get(name), name) if name and isinstance(unpacked(row.get(name)), list) else []
    return name if as_messages(turns, "")[-1:] and as_messages(turns, "")[-1]["role"] == "assistant" else None


def _prompt(row: Columns, notes: list[str], name: str | None) -> tuple[str | None, Text | None, Any]:
    """The prompt's column, the prompt, and any tools that came inside it."""
    name = name or row.first((REQUEST, *PROMPTS)) or (row.first(("query",)) if row.first(REJECTED[2:]) else None)
    if name is None:
        return None, None, None
    value = unpacked(row.take(name))
    if isinstance(request := structure(value) if name == REQUEST else value, dict) and "role" not in request:
        row.used[row.written(name)] = {"messages", "tools", "functions", "input", "instructions", "system"}
        system = as_messages(
            as_text(request.get("instructions") or request.get("system") or [], name, "system"), "system"
        )
        tools = request.get("tools") or request.get("functions")
        if "messages" in request:  # OpenAI's preference format
            return name, system + as_messages(as_text(request["messages"], name), "user"), tools
        if "input" in request:  # a request to its Responses API, as in NeMo Gym
            return name, system + as_messages(as_text(request["input"], name), "user"), tools
    prompt = as_text(value, name, "user")
    for other in (other for other in PROMPTS if other != name and isinstance(prompt, str)):
        given = row.get(other)
        if other in ("input", "context") and not isinstance(given, list | dict | None):
            passage = as_string(row.take(other), other)  # Alpaca and Dolly keep it apart from the instruction
            if passage.strip() and (name == "instruction" or passage.strip() not in prompt):
                prompt = f"{prompt}\n\n{passage}"
        elif given and given != row.get("chosen") and not (isinstance(given, str) and given.strip() in prompt):
            notes.append(f'"{other}" left out, because "{name}" is the prompt (see --columns)')
    if isinstance(prompt, str) and prompt.startswith("\n\nHuman:") and prompt.rstrip(" ").endswith("\n\nAssistant:"):
        prompt = from_transcript(prompt)[:-1]
    return name, prompt, None


def _add_earlier_turns(row: Columns, example: Example, prompt_name: str | None) -> None:
    """From the columns `history`, which has messages or pairs of a question and an answer, and `system`."""
    history = structure(row.get("history"))
    earlier: list[Any] = []
    for entry in history if isinstance(history, list) else ():
        if isinstance(entry, list | tuple) and len(entry) == 2:
            earlier += [
                {"role": role, "content": text} for role, text in zip(("user", "assistant"), entry, strict=True)
            ]
        else:
            earlier.append(entry)
    turns = as_messages(example.prompt, "user")
    if any(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in earlier):
        earlier, start = as_messages(as_text(earlier, "history"), "user"), turns[0]["role"] == "system"
        row.take("history")
        if not all(turn in turns for turn in earlier) or len(turns) <= len(earlier):  # unless the prompt has them
            example.prompt = turns = [*turns[:start], *plain(earlier), *turns[start:]]
    name = row.first(("system", "instructions") if prompt_name == "input" else ("system",))  # as in the Responses API
    given = as_text(row.take(name), name, "system") if name else ""
    system = "\n\n".join(turn["content"] for turn in as_messages(given, "system"))
    if system.strip():
        if turns[0]["role"] != "system":
            example.prompt = [{"role": "system", "content": system}, *turns]
        elif turns[0]["content"] != system:
            example.notes.append("system column left out, because the messages have their own")


def _pair(row: Columns, example: Example, answered: bool) -> list[Text]:
    chosen, rejected = row.first(CHOSEN), row.first(REJECTED)
    if row.get("completions") is not None and not chosen:
        return _ranked(structure(row.take("completions")), example.notes)
    if not chosen and rejected in REJECTED[2:]:  # ms-swift's: a demonstration, with a worse response beside it
        if answered and rejected and isinstance(whole := example.prompt, list):
            other = as_text(row.take(rejected), rejected)
            start = 0 if any(turn["role"] == "user" for turn in as_messages(other, "")) else -1
            example.prompt = whole[:start]
            return [whole[start:], other]
        chosen = row.first(RESPONSE)
    if not chosen or not rejected:
        raise row.missing("rejected" if chosen else "chosen")
    texts = [as_text(row.take(name), name) for name in (chosen, rejected)]
    opening = r"\n\nHuman:" if row.first(PROMPTS) else r"\n?\n?Human:"
    if all(isinstance(text, str) and re.match(opening, text) for text in texts):
        return [from_transcript(str(text)) for text in texts]
    return texts


def _ranked(completions: Any, notes: list[str]) -> list[Text]:
    """NeMo-RL's completions. The lower rank wins."""
    entries = completions if isinstance(completions, list) else []
    if len(entries) < 2 or not all(
        isinstance(entry, dict) and {"rank", "completion"} <= set(entry) for entry in entries
    ):
        raise Malformed('"completions" must list two or more objects with "rank" and "completion". Correct the row.')
    best, *_, worst = sorted(entries, key=lambda entry: as_number(entry["rank"], "rank"))
    pair = [as_text(entry["completion"], "completion") for entry in (best, worst)]
    if as_number(best["rank"], "rank") == as_number(worst["rank"], "rank"):
        raise Unusable(TIED)
    if len(entries) > 2:
        notes.append("more than two completions: the best and the worst are used")
    return pair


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
