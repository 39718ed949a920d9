"""The typed parts of which providers' APIs make a message: text, images, reasoning, tool calls and their results."""

import re
from typing import Any

from common.data.formats.calls import as_result
from common.data.formats.turns import Malformed, Message, as_string
from common.data.readers.values import is_null, structure
from common.messages import shorten

Part = dict[str, Any]

# The `type` of a part of a message. The Responses API also has some of these as items between messages.
TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("reasoning", "thinking", "redacted_thinking")
CALL_TYPES = ("tool_use", "function_call", "tool_call", "custom_tool_call")
RESULT_TYPES = ("tool_result", "function_call_output", "custom_tool_call_output")
_PART_TYPES = (*TEXT_TYPES, *_REASONING_TYPES, *CALL_TYPES, *RESULT_TYPES)
# In a tool's output, a text part with only these keys is read as its text. Any other key keeps the output as JSON.
_TEXT_KEYS = {"type", "text", "annotations", "citations", "cache_control", "_meta"}
_MEDIA_TYPE = re.compile(r"(input_)?(image|audio|video|file|document)(_url)?")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "source", "data", "url", "path", "base64", "value")  # where a part has its image

IMAGE_SLOT = "<image:>"
"""What an image part leaves in its message's text, until images.py has read the image."""
SLOT_IMAGES = "slot images"
"""The field of a message that lists what was written for each slot, with None for a part that holds no image."""


def as_list(value: Any) -> list[Any]:
    """A list as it is, an empty value as no entries, and any other value as one entry."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def is_bare_part(item: Any) -> bool:
    """Whether an entry of a conversation is a part that stands outside any message."""
    if not isinstance(item, dict) or item.keys() & {"role", "from"}:
        return False
    return item.get("type") in (*_PART_TYPES, *_IMAGE_TYPES)


def is_image_part(part: Any, needs_content: bool = False) -> bool:
    """With `needs_content`, an entry that only names an image, as in a tool's listing of files, does not count."""
    if not isinstance(part, dict) or part.get("type") not in _IMAGE_TYPES:
        return False
    filled = {key: value for key, value in part.items() if not is_null(value)}
    has_content = _is_media(filled) or "base64" in filled or str(filled.get("url")).startswith("data:")
    return has_content or not needs_content


def slot_images(parts: list[Part]) -> list[Any]:
    """The value of `SLOT_IMAGES` for parts that `as_part` has read."""
    return [image for part in parts for image in part.get(SLOT_IMAGES, ())]


def part_type(value: Any) -> str:
    """The type of a part, or "" if `value` is not a part that we know."""
    if not isinstance(value, dict):
        return ""
    kind = "text" if value.keys() == {"text"} else value.get("type")
    if kind in TEXT_TYPES and not isinstance(value.get("text", value.get("refusal")), str):
        return ""
    return kind if kind in _PART_TYPES else ""


def as_part(value: Any, column: str) -> Part:
    """The part with a `type` that we know. An image becomes a slot, and another type counts as text if it has any."""
    if is_image_part(value):
        written = next((value[key] for key in _IMAGE_KEYS if not is_null(value.get(key))), None)
        return {"type": "text", "text": IMAGE_SLOT, SLOT_IMAGES: [written]}
    if isinstance(value, dict) and (part_type(value) or isinstance(value.get("text"), str)):
        return value | {"type": part_type(value) or "text"}
    raise Malformed(
        f'a message in "{column}" has a part that is not text, an image, a tool call or a result: '
        f"{shorten(repr(value), 80)}. Only those are trained: remove it."
    )


def with_usual_keys(part: Any) -> Any:
    """Moves a part's payload out of `value` (as LLaMA-Factory writes every kind) or `content`.

    Text and reasoning go to `text`, and the fields of a call go into the part itself. Other parts are unchanged.
    """
    if not isinstance(part, dict) or "text" in part:
        return part
    key = "value" if "value" in part else "content"
    if key not in part:
        return part
    rest = {name: value for name, value in part.items() if name != key}
    if part.get("type") in (*TEXT_TYPES, "reasoning", "thinking") and isinstance(part[key], str):
        return rest | {"text": part[key]}
    if part.get("type") in CALL_TYPES and isinstance(call := structure(part[key]), dict):
        return call | rest
    return part


def text_of(part: Part) -> str:
    return part["text"] if "text" in part else part.get("refusal", "")


def reasoning_fields(parts: list[Part]) -> dict[str, str]:
    """The fields that a message gets from its reasoning parts."""
    thoughts = [part for part in parts if part["type"] in _REASONING_TYPES]
    if not thoughts:
        return {}
    fields = {"reasoning_content": "".join(map(_reasoning_of, thoughts))}
    if any(part.keys() & {"data", "encrypted_content"} and not _reasoning_of(part) for part in thoughts):
        fields["encrypted_reasoning"] = "unreadable"  # so that the report counts it
    return fields


def _reasoning_of(part: Part) -> str:
    """A part's reasoning as text. The Responses API has a list of texts, or else a list of their summaries."""
    entries = as_list(part.get("thinking") or part.get("text") or part.get("content") or part.get("summary"))
    texts = [entry.get("text", "") if isinstance(entry, dict) else entry for entry in entries]
    return "\n\n".join(map(str, texts))


def result_message(part: Part, column: str) -> Message:
    """A part that holds a tool's result, as a message."""
    output = part.get("output", part.get("content", ""))
    content, images = tool_output(output, column)
    message: Message = {"role": "tool", "content": content}
    if images:
        message[SLOT_IMAGES] = images
    message["tool_call_id"] = part.get("call_id") or part.get("tool_use_id") or ""
    if part.get("is_error"):
        message["is_error"] = "true"  # as text, so that the report counts it
    return message


def tool_output(value: Any, column: str) -> tuple[str, list[Any]]:
    """A tool's output as text, whether it is written as text, as parts or as any other JSON, and its `SLOT_IMAGES`."""
    parts = as_list(value)
    if any(is_image_part(part, needs_content=not _is_only_a_path(part)) for part in parts):
        parts = [as_part(part, column) for part in parts]
        return "".join(map(text_of, parts)), slot_images(parts)
    if any(map(_is_media, parts)):
        raise Malformed(f'a result in "{column}" has a part that is neither text nor an image. Remove the row.')
    if parts and all(map(_is_only_text, parts)):
        return "".join(part.get("text", "") for part in parts), []
    return as_string(value, column) if isinstance(value, float) else as_result(value), []


def _is_only_a_path(part: Any) -> bool:
    return isinstance(part, dict) and part.keys() == {"type", "path"}


def _is_only_text(part: Any) -> bool:
    return part_type(part) in TEXT_TYPES and "type" in part and part.keys() <= _TEXT_KEYS


def _is_media(part: Any) -> bool:
    """Whether a part has a media type, and a payload or no other key. A file listing has entries of such types too."""
    if not isinstance(part, dict) or not _MEDIA_TYPE.fullmatch(str(part.get("type"))):
        return False
    # A payload may also be under the name of the type, as in {"type": "image", "image": ...}.
    return part.keys() == {"type"} or bool(part.keys() & {"source", "data", "image_url", "file_data", part["type"]})
