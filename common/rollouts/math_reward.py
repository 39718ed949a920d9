"""`--reward math`: 1 if a completion's final answer equals the row's, else 0.

Expressions are compared by math-verify in a child process, which is killed if one takes too long. Run as a program,
this file is that child.
"""

import json
import re
import select
import subprocess
import sys
from decimal import Decimal
from typing import Any

TIMEOUT_SECONDS = 5
_MAX_ANSWER = 1000  # characters
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{_DIGITS})(?:/\d+)?")
_PLAIN = re.compile(rf"-?(?:{_DIGITS})")
_MARKER = re.compile(r"<answer>\s*|####(?!#)|(?<!\bto )\banswer\b\**(?: is\b:?|:)|^A:", re.IGNORECASE | re.MULTILINE)
_LATEX = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!sqrt|sin|cos|tan|log|pi\b)[a-zA-Z]{2,}")
_SENTENCE = re.compile(r"(?<![\\{\w])[a-zA-Z]{2,},? [a-zA-Z]{2,}\b")
_LIST_ITEM = re.compile(r"\d+[.)]\s+[a-zA-Z*]")


def _boxed(text: str) -> str | None:
    """The content of the last \\boxed{...}, if it is closed."""
    start = max(text.rfind("\\boxed{"), text.rfind("\\fbox{"))
    if start < 0:
        return None
    start, depth = text.index("{", start) + 1, 1
    for at in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[at], 0)
        if not depth:
            return text[start:at]
    return None


def _marked(text: str) -> str | None:
    """What follows the last marker that has an answer on its line."""
    for marker in reversed(list(_MARKER.finditer(text))[-8:]):
        line = text[marker.end() :][:_MAX_ANSWER].lstrip(" *\n").partition("\n")[0].partition("</answer>")[0]
        line = line.strip().rstrip(".* ")
        opens_a_line = marker[0] == "####" or text[marker.end() :][:9].lstrip(" *").startswith("\n")
        if (marker[0] == "####" and _WORD.match(line)) or (opens_a_line and _LIST_ITEM.match(line)):
            continue  # a Markdown heading or list
        if (latex := _LATEX.search(line)) and not _WORD.search(formula := next(filter(None, latex.groups()))):
            return formula
        if line and not _WORD.search(line):
            return line.rpartition("=")[2].strip()
        sentence = re.split(r"\. |, ", line)[0]
        if number := _NUMBER.search(sentence.rpartition("=")[2]):
            return number[0]
    return None


def final_answer(completion: str) -> str | None:
    """A boxed answer, else a marked one, else the last number."""
    text = completion.replace("\u2212", "-")
    return _boxed(text) or _marked(text) or next(reversed(_NUMBER.findall(text)), None)


def gold_answer(answer: Any, solution: Any) -> str | None:
    """From the `answer` column, else from `solution`: a bare value, or a worked solution that ends in one."""
    for value in (answer, solution):
        if value is not None and (
            text := f"{Decimal(str(value)):f}" if isinstance(value, float) else str(value).strip()
        ):
            if "####" in text:
                return text.rpartition("####")[2].strip()
            is_prose = "\n" in text or _SENTENCE.search(text)
            return _boxed(text) or _marked(text) or (is_prose and final_answer(text)) or text
    return None


def _as_number(text: str) -> Decimal | None:
    text = text.strip().replace("\\$", "").replace("$", "").replace("{,}", ",").removesuffix("%").removesuffix("\\")
    return Decimal(text.replace(",", "")) if _PLAIN.fullmatch(text) else None


class MathReward:
    def __init__(self) -> None:
        self._child: subprocess.Popen[str] | None = None
        self.timeouts = 0

    def __call__(self, completions: list[Any], **columns: Any) -> list[float | None]:
        missing = [None] * len(completions)
        golds = map(gold_answer, columns.get("answer", missing), columns.get("solution", missing))
        texts = (text if isinstance(text, str) else text[-1]["content"] for text in completions)
        return [
            None if gold is None else float(self.equal(gold, final_answer(text)))
            for gold, text in zip(golds, texts, strict=True)
        ]

    def equal(self, gold: str, answer: str | None) -> bool:
        if answer is None or len(answer) > _MAX_ANSWER:
            return False
        numbers = _as_number(gold), _as_number(answer)
        if None not in numbers and (numbers[0] == numbers[1] or not any("." in text for text in (gold, answer))):
            return numbers[0] == numbers[1]
        gold, answer = (
            text if number is None else f"{number:f}" for text, number in zip((gold, answer), numbers, strict=True)
        )
        if self._child is None:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            # In its own session, so that a Ctrl-C meant for the trainer does not end it.
            self._child = subprocess.Popen([sys.executable, "-P", __file__], text=True, start_new_session=True, **pipes)
            if self._reply(120) != "ready":
                raise RuntimeError("math-verify did not start. Install it with `pip install math-verify`")
        print(json.dumps([gold, answer]), file=self._child.stdin, flush=True)
        reply = self._reply(TIMEOUT_SECONDS)
        self.timeouts += not reply
        return reply == "True"

    def _reply(self, seconds: float) -> str:
        child = self._child
        assert child and child.stdout
        reply = child.stdout.readline().strip() if select.select([child.stdout], [], [], seconds)[0] else ""
        if not reply:
            child.kill()
            child.communicate()
            self._child = None
        return reply


def _serve() -> None:
    import resource
    import signal
    from contextlib import suppress

    from math_verify import parse, verify

    def read(text: str) -> list[Any]:
        return parse("\\boxed{" + text.strip("$") + "}", parsing_timeout=None)

    read("\\frac{1}{2}")  # builds the parser's tables before the clock runs
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.alarm(4 * TIMEOUT_SECONDS)  # ends this process even if the trainer is gone
        gold, answer = json.loads(line)
        print(verify(read(gold), read(answer), timeout_seconds=None), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
