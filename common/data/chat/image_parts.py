"""Gets images through a chat template, which takes each as a typed part and writes a placeholder for it."""

from itertools import groupby

from common.data.formats.images import as_parts, digests_in
from common.data.formats.turns import Malformed, Message
from common.data.images.store import MARKER

_HIDDEN = "\ue000placeholder\ue000"  # stands for a placeholder that is part of the text, until the images have theirs


def with_text_part(turn: Message) -> Message:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def with_image_parts(turns: list[Message], placeholder: str) -> list[Message]:
    """The turns, with typed parts in those that have a marker. `with_markers` takes what the template makes of them."""
    converted = []
    for turn in turns:
        text = turn["content"].replace(placeholder, _HIDDEN)
        content = as_parts(text, lambda _: {"type": "image"}) if MARKER.search(text) else text
        converted.append(turn | {"content": content})
    return converted


def with_markers(rendered: str, placeholder: str, digests: list[str]) -> str:
    first, *after_each_image = rendered.split(placeholder)
    if len(after_each_image) != len(digests):
        raise Malformed(
            f"the chat template writes {placeholder} {len(after_each_image)} time(s) for {len(digests)} image(s). Pass "
            'a --chat-template that writes it for each part of the type "image", or move the images to a user\'s turn.'
        )
    marked = [f"<image:{digest}>{text}" for digest, text in zip(digests, after_each_image, strict=True)]
    return "".join([first, *marked]).replace(_HIDDEN, placeholder)


def with_tool_images_in_user_turns(turns: list[Message]) -> list[Message]:
    """For a template that drops the images of tools: after each run of results, a user's turn shows their images."""
    moved: list[Message] = []
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        run_turns = list(run)
        digests = digests_in(run_turns) if are_results else []
        if not digests:
            moved += run_turns
            continue
        moved += [turn | {"content": MARKER.sub("", turn["content"])} for turn in run_turns]
        moved.append({"role": "user", "content": "".join(f"<image:{digest}>" for digest in digests)})
    return moved
