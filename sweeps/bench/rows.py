"""Chooses the benchmark's rows, and writes them as messages, which both sides read alike."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from common.data.chat.chat import Chat
from common.data.formats.columns import KNOWN_COLUMNS
from common.data.formats.shapes import to_example
from common.data.formats.turns import Malformed, Message, Unusable, as_messages
from common.data.groups import trained_flags
from common.data.images.store import Image
from common.data.readers.files import Row
from common.data.readers.sources import find_source
from common.files.images import as_png
from common.messages import Stop, say

SAMPLING_SCRIPTS = ("grpo", "distill")


def source_rows(spec: str, responses: int) -> Iterator[Row]:
    return find_source(spec, "any", responses).rows(KNOWN_COLUMNS, Counter())


def system_prompt(chat: Chat, tokens: int) -> list[Message]:
    """A system turn of numbered rules that has about `tokens` tokens, or no turn for 0."""
    if not tokens:
        return []
    text = " ".join(f"Rule {number}: answer plainly, and say what you do not know." for number in range(1, tokens))
    return [{"role": "system", "content": chat.decode(chat.ids(text)[:tokens]).strip()}]


def _picture(seed: int) -> Image:
    """A smooth pattern of colours, at the size of a small photograph."""
    colours = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.of(as_png(PIL.Image.fromarray(colours).resize((640, 480))))


def write_rows(
    script: str, spec: str, count: int, system: list[Message], chat: Chat, max_length: int, path: Path, images: bool
) -> list[list[float]]:
    """Write the first `count` usable rows, each after `system`. Returns the lengths of their prompts and responses."""
    responses = 0 if script in SAMPLING_SCRIPTS else 2
    lines: list[str] = []
    lengths = []
    for row in source_rows(spec, responses):
        image = _picture(len(lines)) if images else None
        try:
            converted, row_lengths = _convert(row, script, responses, system, chat, max_length, image)
        except Malformed as error:
            raise Stop(f"{row.where}: {error}") from None
        except Unusable:
            continue
        if image:
            image_path = path.with_name(f"{image.digest}.png")
            image_path.write_bytes(image.content)
            converted["images"] = [str(image_path)]
        lines.append(json.dumps(converted) + "\n")
        lengths.append(row_lengths)
        if len(lines) == count:
            path.write_text("".join(lines))
            say(f"  using {count} rows of {spec}, up to {row.where}")
            return lengths
    raise Stop(
        f"{spec} has {len(lines)} usable rows, but the benchmark needs {count}. Lower the batch size or the steps."
    )


def _convert(
    row: Row, script: str, responses: int, system: list[Message], chat: Chat, max_length: int, image: Image | None
) -> tuple[dict[str, Any], list[float]]:
    """A row as messages, and its lengths. sft.py takes the chosen chat of a pair."""
    example = to_example(row.values, responses, {})
    first, *later = as_messages(example.prompt, "user")
    prompt = [*system, first, *later]
    as_seen = [*system, first | {"content": image.marker + first["content"]}, *later] if image else prompt
    prompt_ids, response_ids, _ = chat.encode(as_seen, example.responses)
    turns = chat.encode_turns(prompt, example.responses[0], None, False) if script == "sft" else None
    if len(prompt_ids) + max(map(len, response_ids), default=0) > max_length:
        raise Unusable("too long")
    if response_ids and response_ids[0] == response_ids[1]:
        raise Unusable("the two responses are the same")

    messages = {"prompt": prompt}
    for name, response in zip(("chosen", "rejected"), example.responses, strict=False):
        messages[name] = as_messages(response, "assistant")
    if not turns:
        return messages, [len(prompt_ids), *map(len, response_ids)]
    trained = sum(sum(trained_flags(response)) for response in turns.responses)
    only_seen = len(prompt_ids) + len(response_ids[0]) - trained
    return {"messages": messages["prompt"] + messages["chosen"]}, [only_seen, trained]
