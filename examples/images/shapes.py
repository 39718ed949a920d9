"""Draws shapes for a model to sort into four bins by their colour. The text is the same in every row.

python examples/images/shapes.py FOLDER
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

BINS = {"A": (220, 40, 40), "B": (40, 170, 60), "C": (40, 80, 220), "D": (235, 210, 40)}  # red, green, blue, yellow
QUESTION = "Which bin? Answer A, B, C or D."
EDGE = 256


def draw(colour: tuple[int, int, int], generator: random.Random) -> Image.Image:
    """One shape of about that colour, of any kind, size and place, on a pale grey."""
    image = Image.new("RGB", (EDGE, EDGE), (generator.randint(215, 255),) * 3)
    radius = generator.randint(45, 100)
    x, y = (generator.randint(radius, EDGE - radius) for _ in range(2))
    shade = tuple(channel + generator.randint(-20, 20) for channel in colour)
    corners = generator.choice([3, 4, 5, 40])
    ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, generator.randrange(360), shade)
    return image


def write(folder: Path, name: str, count: int) -> None:
    """NAME.jsonl suits every script: `chosen` and `rejected` make a pair, and `answer` is for the reward."""
    generator = random.Random(name)
    (folder / name).mkdir(parents=True, exist_ok=True)
    with (folder / f"{name}.jsonl").open("w") as file:
        for number in range(count):
            answer = "ABCD"[number % 4]
            path = f"{name}/{number}.png"
            draw(BINS[answer], generator).save(folder / path)
            wrong = generator.choice([other for other in BINS if other != answer])
            row = {"prompt": QUESTION, "images": [path], "chosen": answer, "rejected": wrong, "answer": answer}
            print(json.dumps(row), file=file)


def right_bin(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(completion.strip() == gold) for completion, gold in zip(completions, answer, strict=True)]


if __name__ == "__main__":
    write(Path(sys.argv[1]), "train", 144)
    write(Path(sys.argv[1]), "test", 100)
