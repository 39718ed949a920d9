"""A row's images, from however they were written to markers in its text.

It takes two steps. `to_slots` leaves a *slot* in the text for each image, and lists what was written for the slots: a
path, a data URL or bytes. `read_into_slots` reads those, and turns each slot into its image's marker.
"""

import base64
import binascii
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import PIL.Image

from common.data.formats.parts import IMAGE_SLOT, SLOT_IMAGES, is_image_part, part_type, tool_output
from common.data.formats.turns import Malformed, Message, Text, all_turns, as_messages
from common.data.images import store
from common.data.images.store import MARKER, Image
from common.data.readers.values import is_blank, is_null
from common.files.images import MAX_FILE_BYTES, UnreadableImage, as_png
from common.messages import shorten
from common.messages.credentials import without_credentials

PLACEHOLDER = "<image>"
"""What LLaVA, LLaMA-Factory, ms-swift and verl write in the text for each image of a row's column."""
IMAGE_COLUMNS = ("images", "image")

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{80,}={0,2}")  # a path of that length has a dot, a dash or an underscore
_WRAPPER_KEYS = ("bytes", "image", "image_url", "source", "url", "path", "data", "base64", "value")

Locate = Callable[[str], Path]
"""Gives the file that a path in the data names, or raises an `UnreadableImage`."""


class ReadImage(NamedTuple):
    image: Image
    path: Path | None = None  # of its file, if it has one
    file_state: str = ""  # just before the file was read


def file_state(path: Path) -> str:
    """A text that changes whenever the file does."""
    try:
        stat = path.stat()
    except OSError:
        return "missing"
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def listed_images(cell: Any) -> list[Any]:
    """The entries of a column of images. A table fills that column with nulls of several kinds in a row of text."""
    entries = cell if isinstance(cell, list) else [cell]
    return [entry for entry in entries if not is_blank(unwrapped(entry))]


def to_slots(texts: list[Text], listed: list[Any]) -> tuple[list[Text], list[Any]]:
    """The texts with a slot for each image, and what was written for each slot. The first text is the prompt.

    The `listed` images, from the row's column, go where the messages have an image part that holds none, or a
    `PLACEHOLDER`. If they have neither, the images open the first user turn.
    """
    if not listed and not any(SLOT_IMAGES in turn for turn in all_turns(texts)):
        return texts, []
    roles = ["user"] + ["assistant"] * (len(texts) - 1)
    chats = [[dict(turn) for turn in as_messages(text, role)] for text, role in zip(texts, roles, strict=True)]
    turns = [turn for chat in chats for turn in chat]
    in_places = [image for turn in turns for image in _make_slots(turn, with_placeholders=bool(listed))]
    if in_places:
        written = _with_listed_images(in_places, listed)
    else:
        _open_first_question(chats[0], turns, len(listed))
        written = listed
    return [
        chat[0]["content"] if isinstance(text, str) else chat for text, chat in zip(texts, chats, strict=True)
    ], written


def _with_listed_images(in_places: list[Any], listed: list[Any]) -> list[Any]:
    """`in_places`, with the next of the `listed` images for each None."""
    empty_places = sum(image is None for image in in_places)
    if empty_places != len(listed):
        raise Malformed(
            f'the messages have {empty_places} place(s) for an image ({PLACEHOLDER}, or a part of the type "image"), '
            f'but "images" has {len(listed)}. Give each place its image.'
        )
    remaining = iter(listed)
    return [next(remaining) if image is None else image for image in in_places]


def _open_first_question(prompt: list[Message], turns: list[Message], count: int) -> None:
    """Puts `count` slots before the text of the prompt's first user turn. `turns` are all of the row's."""
    question = next((turn for turn in prompt if turn["role"] == "user"), None)
    if question is None or any(PLACEHOLDER in turn["content"] for turn in turns):  # which is then in an answer
        raise Malformed(
            f"a model can only write text, so the row's images need a user's turn. Put {PLACEHOLDER} there."
        )
    question["content"] = IMAGE_SLOT * count + question["content"]


def _make_slots(turn: Message, with_placeholders: bool) -> list[Any]:
    """Returns what the turn has for each of its slots, with None where it has nothing. The turn is changed."""
    from_parts = turn.pop(SLOT_IMAGES, [])
    if turn["role"] == "assistant":
        if from_parts:
            raise Malformed("an assistant's turn has an image, but a model can only write text. Remove the image.")
        return []
    if turn["content"].count(IMAGE_SLOT) != len(from_parts):
        raise Malformed(f"the text has {IMAGE_SLOT}, which is reserved in a row with images. Write {PLACEHOLDER}.")
    if not with_placeholders:
        return from_parts
    remaining = iter(from_parts)
    places = re.findall(f"{IMAGE_SLOT}|{PLACEHOLDER}", turn["content"])
    turn["content"] = turn["content"].replace(PLACEHOLDER, IMAGE_SLOT)
    return [next(remaining) if place == IMAGE_SLOT else None for place in places]


def read_into_slots(texts: list[Text], written: list[Any], locate: Locate) -> tuple[list[Text], list[ReadImage]]:
    """The texts with a marker in each slot, and the images. The markers mean something only while those are held."""
    read = [read_image(image, locate) for image in written]
    markers = (entry.image.marker for entry in read)
    return [fill_slots(_without_markers(text), markers) for text in texts], read


def _without_markers(text: Text) -> Text:
    if isinstance(text, str):
        return as_mere_text(text)
    return [turn | {"content": as_mere_text(turn["content"])} for turn in text]


def as_mere_text(text: str) -> str:
    """A text may quote a marker, as from a run's logs. With a space put in, that is not taken for an image."""
    return MARKER.sub(r"<image: \1>", text)


def fill_slots(text: Text, fillings: Iterator[str]) -> Text:
    if isinstance(text, str):
        return re.sub(IMAGE_SLOT, lambda slot: next(fillings, slot[0]), text)
    return [
        turn if turn["role"] == "assistant" else turn | {"content": fill_slots(turn["content"], fillings)}
        for turn in text
    ]


def read_image(written: Any, locate: Locate) -> ReadImage:
    """Reads and decodes one image, so that any fault shows now."""
    source = unwrapped(written)
    path = None
    try:
        if is_path(source):
            path = locate(source)
            state = file_state(path)
            read = ReadImage(Image.of(_read_file(path)), path, state)
        else:
            read = ReadImage(Image.of(_content_of(source)))
        read.image.size  # noqa: B018 (which decodes it)
    except UnreadableImage as problem:
        raise Malformed(f"the image {path or _name_of(source)} {problem}") from None
    return read


def unwrapped(written: Any) -> Any:
    """The text, bytes or Pillow image inside a part, or inside the object in which `datasets` stores an image.

    It is None if the object holds only nulls.
    """
    while isinstance(written, dict):
        key = next((key for key in _WRAPPER_KEYS if not is_null(written.get(key))), None)
        if key is None:
            return None if all(map(is_null, written.values())) else written
        written = written[key]
    if not isinstance(written, str):
        return written
    text = written.strip()
    return unquote(text.removeprefix("file://")) if text.startswith("file://") else text


def is_path(source: Any) -> bool:
    """Whether what `unwrapped` gave names a file."""
    if not isinstance(source, str) or source.startswith("data:") or _URL.match(source):
        return False
    return bool(source) and not _BASE64.fullmatch(source)


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise UnreadableImage(
                "does not exist, or is no file. A path is relative to the folder of the data's file. If the column "
                "holds no images, leave it out with --columns ignore=NAME."
            )
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UnreadableImage(f"is larger than {MAX_FILE_BYTES // 2**20} MiB. Scale it down.")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(f"cannot be read ({error.strerror}). Check its path and its permissions.") from None


def _content_of(source: Any) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, PIL.Image.Image):
        return as_png(source)
    if not isinstance(source, str) or not source:
        raise UnreadableImage("is no path, data URL or bytes. Correct it.")
    if _URL.match(source):
        raise UnreadableImage("is a URL, and none is ever fetched. Download the image, and give its path or its bytes.")
    try:
        return base64.b64decode(source.rpartition("base64,")[2])
    except (binascii.Error, ValueError):
        raise UnreadableImage("is not whole base64. Encode it again.") from None


def _name_of(source: Any) -> str:
    if isinstance(source, bytes | PIL.Image.Image):
        return "that is given whole"
    return shorten(repr(without_credentials("", source)), 80)


def refuse_paths(path: str) -> Path:
    """The `Locate` for tools and agents. A path from those may be the policy's invention, and could name any file."""
    raise UnreadableImage("is a path, which only data files may give. Give a Pillow image, or a data URL.")


# What the user's code gives and gets.


def has_image(value: Any) -> bool:
    """Whether a tool's result or an observation is an image, or parts of which one is. Other values are text."""
    parts = value if isinstance(value, list | tuple) else [value]
    is_image = [isinstance(part, PIL.Image.Image) or is_image_part(part, needs_content=True) for part in parts]
    is_text = [isinstance(part, str) or part_type(part) == "text" for part in parts]
    return any(is_image) and all(image or text for image, text in zip(is_image, is_text, strict=True))


def with_markers(value: Any) -> tuple[str, list[Image]]:
    """A value that `has_image` as text, and its images."""
    parts = []
    for part in value if isinstance(value, list | tuple) else [value]:
        if isinstance(part, PIL.Image.Image):
            parts.append({"type": "image", "image": part})
        elif isinstance(part, str):
            parts.append({"type": "text", "text": part})
        else:
            parts.append({"type": "text"} | part)
    text, written = tool_output(parts, "the result")
    (marked,), read = read_into_slots([text], written, refuse_paths)
    return str(marked), [entry.image for entry in read]


def digests_in(*texts: Text) -> list[str]:
    return [digest for turn in all_turns(texts) for digest in MARKER.findall(turn["content"])]


def as_parts(text: str, image_part: Callable[[str], dict[str, Any]]) -> list[dict[str, Any]]:
    """A text with markers as typed parts. `image_part` makes one from a digest."""
    parts = []
    for position, piece in enumerate(MARKER.split(text)):
        is_digest = position % 2 == 1
        if is_digest:
            parts.append(image_part(piece))
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts


def with_data_urls(prompt: Text) -> Any:
    """The prompt as OpenAI's API takes it. One that has images becomes messages, even if it was a string."""
    if not digests_in(prompt):
        return prompt

    def image_part(digest: str) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": store.find(digest).data_url()}}

    turns = as_messages(prompt, "user")
    return [turn | {"content": as_parts(turn["content"], image_part)} if digests_in([turn]) else turn for turn in turns]


def with_pixels(columns: dict[str, Any]) -> dict[str, Any]:
    """A row's columns, with Pillow images in place of the markers in its column of images."""

    def opened(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(opened, value))
        found = MARKER.fullmatch(value) if isinstance(value, str) else None
        return store.find(found[1]).pixels() if found else value

    return {name: opened(value) for name, value in columns.items()}
