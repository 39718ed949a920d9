"""Finds a row's prompt: in a column, in a request to an API, or in the turns that its responses start with."""

from typing import Any, NamedTuple

from common.data.formats.columns import PROMPTS, REQUEST, SWIFT_REJECTED, Columns, plain
from common.data.formats.conversations import as_text, from_transcript, parse_if_messages
from common.data.formats.parts import SLOT_IMAGES
from common.data.formats.turns import Malformed, Message, Text, Unusable, as_messages, as_string
from common.data.readers.values import structure


class PromptColumn(NamedTuple):
    """The column that holds a row's prompt. All fields are None if the row has no such column."""

    name: str | None = None
    text: Text | None = None
    tools: Any = None  # as written inside a request

    @property
    def is_answered(self) -> bool:
        """Whether it holds messages that end with an assistant's turn."""
        return _ends_with_an_answer(self.text)


def _ends_with_an_answer(text: Text | None) -> bool:
    return isinstance(text, list) and bool(text) and text[-1]["role"] == "assistant"


def finished_chat_column(row: Columns) -> str | None:
    """The name of the column that holds a finished conversation, if any.

    Data sets often repeat the conversation's question or answer in other columns, so this column takes precedence.
    """
    name = row.first(("messages", "conversations"))
    if not name or not isinstance(parse_if_messages(row.get(name)), list):
        return None
    return name if _ends_with_an_answer(as_text(row.get(name), name)) else None


def read_prompt_column(row: Columns, name: str | None, notes: list[str]) -> PromptColumn:
    """Reads the column `name`, or without a name the first column that can hold a prompt."""
    name = name or row.first((REQUEST, *PROMPTS))
    if name is None and row.first(SWIFT_REJECTED):  # ms-swift's pairs may call the prompt `query`
        name = row.first(("query",))
    if name is None:
        return PromptColumn()

    value = parse_if_messages(row.take(name))
    request = structure(value) if name == REQUEST else value
    if isinstance(request, dict) and "role" not in request and (found := _read_request(row, name, request)):
        return found

    prompt = as_text(value, name, "user")
    if isinstance(prompt, list):
        return PromptColumn(name, prompt)
    prompt = _with_other_prompt_columns(row, name, prompt, notes)
    # A transcript that ends with an open "Assistant:" has an empty last turn, which is dropped.
    if prompt.startswith("\n\nHuman:") and prompt.rstrip(" ").endswith("\n\nAssistant:"):
        return PromptColumn(name, from_transcript(prompt)[:-1])
    return PromptColumn(name, prompt)


def _read_request(row: Columns, name: str, request: dict[str, Any]) -> PromptColumn | None:
    """OpenAI's preference format has `messages`. A request to its Responses API, as in NeMo Gym, has `input`."""
    row.used[row.written(name)] = {"messages", "tools", "functions", "input", "instructions", "system"}
    instructions = as_text(request.get("instructions") or request.get("system") or [], name, "system")
    tools = request.get("tools") or request.get("functions")
    for key in ("messages", "input"):
        if key in request:
            turns = as_messages(as_text(request[key], name), "user")
            return PromptColumn(name, as_messages(instructions, "system") + turns, tools)
    return None


def _with_other_prompt_columns(row: Columns, name: str, prompt: str, notes: list[str]) -> str:
    """Appends a passage from `input` or `context`. Any other column that could be the prompt is refused or noted."""
    for other in PROMPTS:
        if other == name:
            continue
        value = row.get(other)
        if other in ("input", "context") and not isinstance(value, list | dict | None):
            passage = as_string(row.take(other), other)  # Alpaca and Dolly keep it apart from the instruction
            # The passage always follows an `instruction`. It follows another prompt only if that does not quote it.
            if passage.strip() and (name == "instruction" or passage.strip() not in prompt):
                prompt = f"{prompt}\n\n{passage}"
            continue
        if not value or value == row.get("chosen"):
            continue
        if isinstance(value, str) and value.strip() in prompt:
            continue
        # A second, different text is ambiguous, unless --columns has chosen the prompt.
        if isinstance(value, str) and name not in row.renamed:
            raise row.ambiguous("prompt", name, other)
        notes.append(f'"{other}" left out, because "{name}" is the prompt (see --columns)')
    return prompt


def with_history(row: Columns, prompt: Text) -> Text:
    """Puts the turns of the column `history` before the prompt's, and after its system turn."""
    entries = _history_entries(structure(row.get("history")))
    if not any(isinstance(entry, dict) and entry.keys() & {"role", "from"} for entry in entries):
        return prompt
    history = as_messages(as_text(entries, "history"), "user")
    turns = as_messages(prompt, "user")
    system_turn_count = 1 if turns and turns[0]["role"] == "system" else 0
    row.take("history")
    if len(turns) > len(history) and all(turn in turns for turn in history):  # the prompt has them already
        return prompt
    return [*turns[:system_turn_count], *plain(history), *turns[system_turn_count:]]


def _history_entries(history: Any) -> list[Any]:
    """A history lists messages, or pairs of a question and an answer. Each pair becomes two messages."""
    if not isinstance(history, list):
        return []
    entries = []
    for entry in history:
        if isinstance(entry, list | tuple) and len(entry) == 2:
            question, answer = entry
            entries += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        else:
            entries.append(entry)
    return entries


def with_system_turn(row: Columns, prompt: Text, prompt_name: str | None, notes: list[str]) -> Text:
    """Puts the column `system` before the prompt. Beside `input` it may be `instructions`, as in the Responses API."""
    name = row.first(("system", "instructions") if prompt_name == "input" else ("system",))
    if not name:
        return prompt
    system_turns = as_messages(as_text(row.take(name), name, "system"), "system")
    system = "\n\n".join(turn["content"] for turn in system_turns)
    if any(SLOT_IMAGES in turn for turn in system_turns):
        raise Malformed(f'"{name}" has an image. Put it into a message of the prompt.')
    if not system.strip():
        return prompt
    turns = as_messages(prompt, "user")
    if not turns or turns[0]["role"] != "system":
        return [{"role": "system", "content": system}, *turns]
    if turns[0]["content"] != system:
        notes.append("system column left out, because the messages have their own")
    return prompt


def separate_prompt(prompt: Text, responses: list[Text], notes: list[str]) -> tuple[Text, list[Text]]:
    """Moves the turns that all responses start with into the prompt. The cut is always between turns."""
    chats = [response for response in responses if isinstance(response, list)]
    has_a_string = len(chats) < len(responses)
    if any(map(_has_prompt_turns, chats)):
        if has_a_string:
            raise Malformed("one response is a whole conversation and the other is a string. Give both the same form.")
    elif prompt or has_a_string:  # no response has a user's or a system turn, so there is nothing to move
        return prompt, responses
    if not all(chats):
        raise Unusable("empty")

    # Every response keeps at least its last turn.
    shared_turns = 0
    while all(shared_turns < len(chat) - 1 and chat[shared_turns] == chats[0][shared_turns] for chat in chats):
        shared_turns += 1
    tails = [chat[shared_turns:] for chat in chats]
    if any(tail[-1]["role"] != "assistant" for tail in tails):
        raise Unusable("no final assistant turn")
    if any(map(_has_prompt_turns, tails)):
        raise Unusable("different prompts")
    column_turns = as_messages(prompt, "user") if prompt else []
    return _merge_prompts(column_turns, chats[0][:shared_turns], notes), list(tails)


def _has_prompt_turns(turns: list[Message]) -> bool:
    return any(turn["role"] in ("user", "system") for turn in turns)


def _merge_prompts(column_turns: list[Message], prefix: list[Message], notes: list[str]) -> list[Message]:
    """Makes one prompt of the turns in the prompt's column, and the `prefix` that all responses share."""
    if not any(turn["role"] in ("user", "assistant") for turn in prefix):  # they share nothing, or a system turn
        return [turn for turn in prefix if turn not in column_turns] + column_turns
    if column_turns[-len(prefix) :] == prefix:  # the responses repeat the end of the column
        return column_turns
    shared_texts = [turn["content"].strip() for turn in prefix]
    if all(turn["content"].strip() in shared_texts for turn in column_turns):
        return prefix  # the responses repeat all of the column
    continues_the_column = prefix[0]["role"] == "assistant" or all(turn["role"] != "user" for turn in column_turns)
    if continues_the_column:
        return column_turns + prefix
    notes.append("prompt column left out, because the messages hold another prompt")
    return prefix
