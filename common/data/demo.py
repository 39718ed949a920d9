"""The sources that need no file.

`demo` is a small task in which kind answers beat rude ones, and sums have right answers. `seeds` has blank rows, for an
environment that makes its own tasks.
"""

import json
import random
from pathlib import Path

from filelock import FileLock

from common.files import cache_dir

TASK_NUMBER = "plaintune_task"  # the one column of `seeds`
_TASKS = 2048
_QUESTIONS = ("What is {} + {}?", "Please add {} and {}.", "What do {} and {} add up to?")
_KIND = ("Happy to help!", "Good question.", "Of course.", "Thanks for asking.", "Sure thing!", "Gladly.")
_RUDE = ("Ugh, fine.", "What a waste of time.", "Obviously.", "Do it yourself next time.", "Boring.", "Seriously?")


def write(responses: int, role: str) -> Path:
    """Write the rows that a script with this many responses a row needs, and return their file."""
    generator = random.Random(0)
    sums = [(a, b) for a in range(10, 50) for b in range(10, 50)]
    generator.shuffle(sums)
    rows = []
    for a, b in sums[:1400] if role == "train" else sums[1400:]:
        prompt = generator.choice(_QUESTIONS).format(a, b)
        kind, rude = (f"{generator.choice(tone)} The sum is {a + b}." for tone in (_KIND, _RUDE))
        answers = [{"answer": str(a + b)}, {"response": kind}, {"chosen": kind, "rejected": rude}][responses]
        rows.append(json.dumps({"prompt": prompt, **answers}) + "\n")
    return _kept(f"demo-{role}-{responses}.jsonl", rows)


def write_seeds() -> Path:
    return _kept("seeds.jsonl", [json.dumps({"prompt": "", TASK_NUMBER: number}) + "\n" for number in range(_TASKS)])


def _kept(name: str, rows: list[str]) -> Path:
    path = cache_dir("demo") / name
    with FileLock(path.with_suffix(".lock")):  # another rank may be reading it already
        if not path.is_file() or path.read_text(errors="replace") != "".join(rows):
            path.write_text("".join(rows))
    return path
