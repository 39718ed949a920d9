"""The sources that need no file.

`demo` is a small task in which kind answers beat rude ones, and sums have right answers. `seeds` has blank rows, for an
environment that makes its own tasks.
"""

import json
import random
from pathlib import Path
from typing import Any

from filelock import FileLock

from common.files import cache_dir

TASK_NUMBER = "plaintune_task"  # the one column of `seeds`
_TASKS = 2048
_TRAINING_ROWS = 1400  # of the 1,600 sums in `demo`
_QUESTIONS = ("What is {} + {}?", "Please add {} and {}.", "What do {} and {} add up to?")
_KIND = ("Happy to help!", "Good question.", "Of course.", "Thanks for asking.", "Sure thing!", "Gladly.")
_RUDE = ("Ugh, fine.", "What a waste of time.", "Obviously.", "Do it yourself next time.", "Boring.", "Seriously?")


def write_demo(responses: int, role: str) -> Path:
    """Write prompts, demonstrations or pairs, for 0, 1 or 2 `responses`, and return their file."""
    generator = random.Random(0)
    all_sums = [(a, b) for a in range(10, 50) for b in range(10, 50)]
    generator.shuffle(all_sums)
    sums = all_sums[:_TRAINING_ROWS] if role == "train" else all_sums[_TRAINING_ROWS:]
    rows = []
    for a, b in sums:
        prompt = generator.choice(_QUESTIONS).format(a, b)
        kind = f"{generator.choice(_KIND)} The sum is {a + b}."
        rude = f"{generator.choice(_RUDE)} The sum is {a + b}."
        if responses == 0:
            rows.append({"prompt": prompt, "answer": str(a + b)})
        elif responses == 1:
            rows.append({"prompt": prompt, "response": kind})
        else:
            rows.append({"prompt": prompt, "chosen": kind, "rejected": rude})
    return _write_if_changed(f"demo-{role}-{responses}.jsonl", rows)


def write_seeds() -> Path:
    return _write_if_changed("seeds.jsonl", [{"prompt": "", TASK_NUMBER: number} for number in range(_TASKS)])


def _write_if_changed(name: str, rows: list[dict[str, Any]]) -> Path:
    """Write rows to the cache, but leave a file that already holds them, because another rank may be reading it."""
    path = cache_dir("demo") / name
    text = "".join(json.dumps(row) + "\n" for row in rows)
    with FileLock(path.with_suffix(".lock")):
        if not path.is_file() or path.read_text(errors="replace") != text:
            path.write_text(text)
    return path
