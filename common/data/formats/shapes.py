"""Recognises a row's shape, and turns it into one prompt and its responses. docs/data.md lists the shapes."""

import re
from dataclasses import dataclass, field
from typing import Any

from common.data.formats import samples
from common.data.formats.calls import TOOL_ROLES, as_tools
from common.data.formats.columns import PROMPTS, REQUEST, RESPONSE, TEMPLATE_ARGS, Columns, plain
from common.data.formats.conversations import as_text, from_transcript, parse_if_messages
from common.data.formats.hermes import untagged, without_listing
from common.data.formats.images import Locate, ReadImage, listed_images, read_into_slots, to_slots
from common.data.formats.masks import LABELLED_BAD, MASK_OPTIONS, ignored, is_labelled_bad, with_mask_options
from common.data.formats.pairs import find_pair
from common.data.formats.prompts import (
    PromptColumn,
    finished_chat_column,
    read_prompt_column,
    separate_prompt,
    with_history,
    with_system_turn,
)
from common.data.formats.turns import (
    Malformed,
    Message,
    Text,
    Unusable,
    all_turns,
    as_messages,
    as_number,
    as_string,
    is_empty,
)
from common.data.formats.verdicts import apply_verdict
from common.data.readers.tables import MESSAGE_LIST
from common.data.readers.values import UnclearCell, column_key, columns_flag, is_blank, structure
from common.files.images import open_header


@dataclass
class Example:
    """One row as a prompt and its responses, before any chat template is applied."""

    prompt: Text
    responses: list[Text]
    tools: list[Any] | None = None
    margin: float = 0.0
    columns: dict[str, Any] = field(default_factory=dict)  # all but the prompt, as written
    notes: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # the columns that went into neither prompt nor response
    prompt_is_context: bool = False  # whether the prompt's assistant turns are never trained
    template_args: dict[str, Any] = field(default_factory=dict)
    meanings: dict[str, str] = field(default_factory=dict)
    """How this row uses each column that could be its prompt or its response. `Meanings` compares rows by these."""
    written_images: list[Any] = field(default_factory=list)  # for each slot in the text. See images.py
    image_column: str = ""  # the written name of the column that has some of them
    images: list[ReadImage] = field(default_factory=list)

    def read_images(self, locate: Locate) -> None:
        """Reads the `written_images`, and puts their markers into the text and into their column."""
        if not self.written_images:
            return
        texts, self.images = read_into_slots([self.prompt, *self.responses], self.written_images, locate)
        self.prompt, *self.responses = texts
        if self.image_column:
            markers = [read.image.marker for read in self.images]
            is_single = column_key(self.image_column) == "image" and len(markers) == 1
            self.columns.pop("images", None)  # which --columns may have added
            self.columns[self.image_column] = markers[0] if is_single else markers
        if any(getattr(open_header(read.image.content), "is_animated", False) for read in self.images):
            self.notes.append("an image of several frames, of which the first is used")

    @property
    def conversations(self) -> list[list[Message]]:
        """The prompt with each response, or alone if there is none."""
        prompt = as_messages(self.prompt or [], "user")
        return [prompt + as_messages(response, "assistant") for response in self.responses] or [prompt]

    @property
    def unused_values(self) -> dict[str, Any]:
        """The value of each unused column. A key inside a column, such as `a.b`, gets the whole column's value."""
        values = {}
        for name in self.unused:
            column = name if name in self.columns else name.partition(".")[0]
            values[name] = self.columns.get(column)
        return values


def to_example(
    values: dict[str, Any],
    responses: int,
    columns: dict[str, str],
    every_turn: bool = False,
    may_be_blank: bool = False,
    writes_calls: bool = False,
) -> Example:
    """Reads one row. `responses` is what the script needs of it: 2 (a pair), 1 (a demonstration) or 0 (a prompt).

    `values` is the row, and `columns` is the mapping that --columns gives. With `every_turn`, a demonstration may also
    be a whole conversation, or plain text, which is then a response to an empty prompt. A prompt `may_be_blank`, or
    missing, where the user's code writes one. If the chat template `writes_calls`, tool calls and results that the row
    has as tagged text are parsed, so that the template can write them in its way.
    """
    columns = samples.columns_for(values, columns, responses)
    row = Columns(values, columns)
    if not responses:  # the script needs only a prompt
        _refuse_unclear_cells(values, columns)
    elif is_labelled_bad(values, columns):
        raise Unusable(LABELLED_BAD)
    apply_verdict(row, columns, needs_responses=responses > 0)

    if every_turn and _uses_the_text_column(row, columns):
        text = parse_if_messages(row.take("text"))
        if isinstance(text, list | dict):
            return to_example(values, responses, _text_as_messages(columns), every_turn, writes_calls=writes_calls)
        return _read_plain_text(row, as_string(text, "text"))

    example, prompt = _start_example(row, columns, every_turn)
    response_name = row.first((*RESPONSE, "chosen"))
    if response_name == "answer" and row.first(("chosen",)):  # `answer` is then the gold answer, and no response
        response_name = "chosen"
    if every_turn and _is_whole_conversation(prompt, response_name, columns):
        _read_conversation(example)
    elif responses == 2:
        _read_pair(example, row, prompt)
    elif responses == 1 and response_name:
        _read_demonstration(example, row, prompt, response_name)
    elif prompt.text is None and not may_be_blank:
        raise row.missing("prompt")
    elif responses == 1:
        _read_final_turn(example, row, prompt)
    else:
        _read_prompt_only(example, prompt, columns)

    _finish_example(example, row, prompt.name, may_be_blank, writes_calls)
    if responses and not columns.keys().isdisjoint(MASK_OPTIONS):
        example.prompt = _apply_mask_options(example.prompt, columns)
        example.responses = [_apply_mask_options(response, columns) for response in example.responses]
    return example


# Which kind of row it is.


def _uses_the_text_column(row: Columns, columns: dict[str, str]) -> bool:
    if row.get("text") is None:
        return False
    was_named_by_user = "text" in columns
    is_the_only_text = not row.first((*PROMPTS, *RESPONSE))
    return was_named_by_user or is_the_only_text


def _text_as_messages(columns: dict[str, str]) -> dict[str, str]:
    """The --columns under which a `text` column that holds messages is read."""
    mask_options = {name: columns[name] for name in MASK_OPTIONS if name in columns}
    return mask_options | {"messages": columns.get("text", "text")}


def _is_whole_conversation(prompt: PromptColumn, response_name: str | None, columns: dict[str, str]) -> bool:
    """Whether the prompt's column holds messages that no response column continues.

    Beside messages that end with an assistant turn, a response column is taken to repeat that turn. It continues them
    only if their column is `prompt`, or if --columns maps the response column.
    """
    if not isinstance(prompt.text, list):
        return False
    if not response_name:
        return True
    return prompt.is_answered and prompt.name != "prompt" and response_name not in columns


# One reader for each kind of row. All but the first take an example that has its prompt, and set its responses.


def _read_plain_text(row: Columns, text: str) -> Example:
    if name := row.image_column(text):
        as_response = columns_flag(response=row.written("text"))
        raise Malformed(
            f'plain text cannot have images. Give the row a "prompt", and pass {as_response}. To train on the text '
            f"alone, pass {columns_flag(ignore=row.written(name))}."
        )
    row.refuse_media(text)
    if not text.strip():
        raise Unusable("empty")
    return Example("", [text], columns=row.others(None), unused=row.unused())


def _read_conversation(example: Example) -> None:
    """The response starts at the last assistant turn that is not empty."""
    turns = as_messages(example.prompt, "user")
    answer_indices = [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and not is_empty([turn])]
    if not answer_indices:
        raise Unusable("no assistant turn")
    example.prompt = turns[: answer_indices[-1]]
    example.responses = [turns[answer_indices[-1] :]]


def _read_pair(example: Example, row: Columns, prompt: PromptColumn) -> None:
    prompt_text, pair = find_pair(row, prompt, example.notes)
    if row.get("margin") not in (None, ""):
        example.margin = as_number(row.get("margin"), "margin")
    if prompt.text is None and any(isinstance(response, str) for response in pair):
        raise row.missing("prompt")
    example.prompt, example.responses = separate_prompt(prompt_text, pair, example.notes)


def _read_demonstration(example: Example, row: Columns, prompt: PromptColumn, name: str) -> None:
    """The response is in the column `name`. Without a prompt column, it must be a whole conversation."""
    _refuse_a_second_response(row, name)
    example.meanings |= _meanings(row, "response", name, RESPONSE)
    example.prompt_is_context = prompt.name == "prompt" and isinstance(prompt.text, list)
    response = as_text(row.take(name), name)
    if prompt.text is None and isinstance(response, str):
        if not re.match(r"\n?\n?Human:", response):
            raise row.missing("prompt")
        response = from_transcript(response)
    example.prompt, example.responses = separate_prompt(example.prompt, [response], example.notes)


def _read_final_turn(example: Example, row: Columns, prompt: PromptColumn) -> None:
    """The row has no response column, so the response is the last of the prompt's turns."""
    if not prompt.is_answered:
        raise row.missing("response")
    turns = as_messages(example.prompt, "user")
    example.prompt = turns[:-1]
    example.responses = [turns[-1:]]


def _read_prompt_only(example: Example, prompt: PromptColumn, columns: dict[str, str]) -> None:
    """A final assistant turn is a prefill if the column is named as a prompt, and otherwise an answer to leave out."""
    if not prompt.is_answered:
        return
    path = columns.get("prompt", prompt.name or "")  # --columns may give a dotted path, such as request.prompt
    if path.split(".")[-1] in ("prompt", REQUEST):
        example.notes.append("final assistant turn is a prefill, which completions continue")
    else:
        example.prompt = example.prompt[:-1]
        example.notes.append("final assistant turn left out of the prompt")


# What comes before and after the readers.


def _start_example(row: Columns, columns: dict[str, str], every_turn: bool) -> tuple[Example, PromptColumn]:
    """An example that has its prompt, tools and template arguments, and the column that the prompt came from."""
    user_chose_columns = not columns.keys().isdisjoint((*PROMPTS, *RESPONSE, "chosen"))
    chat_column = finished_chat_column(row) if every_turn and not user_chose_columns else None
    notes: list[str] = []
    prompt = read_prompt_column(row, chat_column, notes)
    tools = _read_tools(row, prompt.tools)
    example = Example(prompt.text or "", [], tools, notes=notes, template_args=_read_template_args(row))
    if isinstance(prompt.text, str):
        example.meanings |= _meanings(row, "prompt", prompt.name, PROMPTS)
    return example, prompt


def _finish_example(
    example: Example, row: Columns, prompt_name: str | None, may_be_blank: bool, writes_calls: bool
) -> None:
    """Checks the text that a reader found, and adds what the row's other columns hold."""
    example.prompt = plain(example.prompt)
    example.columns = row.others(prompt_name)

    turns = all_turns([example.prompt, *example.responses])
    text = "".join(turn["content"] for turn in turns)
    listed_images = _take_images(example, row, text)
    row.refuse_media(text)
    lacks_prompt = is_empty(example.prompt) and not listed_images and not may_be_blank
    if lacks_prompt or any(map(is_empty, example.responses)):
        raise Unusable("empty")
    if any(MESSAGE_LIST.match(turn["content"]) for turn in turns):
        example.notes.append("text that starts like a list of messages, used as text")

    example.prompt = with_history(row, example.prompt)
    example.prompt = with_system_turn(row, example.prompt, prompt_name, example.notes)
    if writes_calls and (example.tools or any(turn["role"] in TOOL_ROLES for turn in turns)):
        _parse_hermes_tags(example)
    texts, example.written_images = to_slots([example.prompt, *example.responses], listed_images)
    example.prompt, *example.responses = texts
    example.unused = row.unused()


def _take_images(example: Example, row: Columns, text: str) -> list[Any]:
    """What the row's column of images lists."""
    name = row.image_column(text)
    if not name:
        return []
    if row.get("objects"):
        raise Malformed(
            'ms-swift writes the boxes of "objects" into the text, and plaintune does not. Write them into the text '
            f"as your model expects them, and pass {columns_flag(ignore='objects')}."
        )
    example.image_column = "images" if name in row.nested else row.written(name)
    return listed_images(structure(row.take(name)))


def _refuse_unclear_cells(values: dict[str, Any], columns: dict[str, str]) -> None:
    """Rewards get every column of a prompt's row, so every spreadsheet cell in it must be clear."""
    for name, value in values.items():
        if isinstance(value, UnclearCell) and column_key(name) not in ignored(columns):
            raise Malformed(f"{value.problem} If no reward reads it, pass {columns_flag(ignore=name)}.")


def _refuse_a_second_response(row: Columns, name: str) -> None:
    """Refuses a row in which another response column differs from `name`, unless --columns has chosen `name`.

    `answer` may differ: beside a response it is the gold answer, such as "42" beside a worked solution.
    """
    if name not in RESPONSE or name in row.renamed:
        return
    for other in RESPONSE:
        if other not in (name, "answer") and not is_blank(row.get(other)) and row.get(other) != row.get(name):
            raise row.ambiguous("response", name, other)


def _meanings(row: Columns, role: str, name: str | None, candidates: tuple[str, ...]) -> dict[str, str]:
    """How this row uses each of the `candidates` that it fills, by the column's written name.

    `role` is "prompt" or "response". The column `name` has that role, and the other candidates stand beside it.
    """
    beside = [other for other in candidates if other != name and not is_blank(row.peek(other))]
    meanings = {row.written(other): f'beside "{name}"' for other in beside}
    meanings[row.written(name or "")] = f"the {role}"
    return meanings


def _read_template_args(row: Columns) -> dict[str, Any]:
    if is_blank(row.get(TEMPLATE_ARGS)):
        return {}
    arguments = structure(row.take(TEMPLATE_ARGS))
    if not isinstance(arguments, dict):
        raise Malformed(f'"{TEMPLATE_ARGS}" must be a JSON object, such as {{"enable_thinking": false}}. Correct it.')
    return {name: plain(value) for name, value in arguments.items() if value is not None}  # Arrow fills in nulls


def _read_tools(row: Columns, tools_in_request: Any) -> list[Any] | None:
    """Reads `tools`, and OpenAI's older `functions` if it holds schemas. Data about code uses that name differently."""
    tools = as_tools(row.take("tools") or tools_in_request) or []
    functions = structure(row.get("functions"))
    if isinstance(functions, list) and functions and all(_is_schema(structure(entry)) for entry in functions):
        older_tools = as_tools(row.take("functions")) or []
        tools += [tool for tool in older_tools if tool not in tools]
    return tools or None


def _is_schema(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    return "function" in entry or ("name" in entry and ("description" in entry or "parameters" in entry))


def _parse_hermes_tags(example: Example) -> None:
    """Turns tagged text into structured calls, results and tools. Without any, a string prompt or response stays so."""
    old_prompt = as_messages(example.prompt, "user")
    old_responses = [as_messages(response, "assistant") for response in example.responses]
    prompt = untagged(old_prompt)
    responses = [untagged(response) for response in old_responses]
    if prompt and prompt[0]["role"] == "system":
        system, listed_tools = without_listing(prompt[0]["content"])
        if listed_tools:
            example.tools = _with_new_tools(example.tools or [], listed_tools)
            prompt = [prompt[0] | {"content": system}, *prompt[1:]] if system else prompt[1:]
            example.notes.append("tools that the system turn lists, which the chat template lists in its place")
    if prompt != old_prompt or responses != old_responses:
        example.prompt, example.responses = prompt, list(responses)


def _with_new_tools(tools: list[Any], candidates: list[Any]) -> list[Any]:
    names = [tool.get("function", {}).get("name") for tool in tools]
    return tools + [tool for tool in candidates if tool.get("function", {}).get("name") not in names]


def _apply_mask_options(text: Text, columns: dict[str, str]) -> Text:
    return text if isinstance(text, str) else [with_mask_options(turn, columns) for turn in text]
