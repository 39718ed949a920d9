"""The tool. Run as a script, it writes the chats for the warm-up and the sums for GRPO into a folder."""

import json
import random
import sys
from pathlib import Path
from typing import Any


def calculate(expression: str) -> int:
    """Add numbers.

    Args:
        expression: A sum.
    """
    return sum(int(number) for number in expression.split("+"))


def new_sum(generator: random.Random) -> dict[str, Any]:
    expression = " + ".join(str(generator.randrange(1000, 10_000)) for _ in range(3))
    return {"prompt": [{"role": "user", "content": f"What is {expression}?"}], "answer": calculate(expression)}


def as_chat(row: dict[str, Any], uses_the_tool: bool) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    expression = row["prompt"][0]["content"].removeprefix("What is ").removesuffix("?")
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    working = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(row["answer"])}]
    answer = {"role": "assistant", "content": f"It is {row['answer']}."}
    return {"messages": [*row["prompt"], *working * uses_the_tool, answer], "tools": [get_json_schema(calculate)]}


def write(folder: Path) -> None:
    """One chat in three uses the tool. So the warm-up teaches how to call it, and leaves GRPO to teach that it pays."""
    generator = random.Random(0)
    chats = [as_chat(new_sum(generator), index % 3 == 0) for index in range(192)]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (("chats", chats), ("sums", [new_sum(generator) for _ in range(256)])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
