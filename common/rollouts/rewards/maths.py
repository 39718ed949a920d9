"""`--reward math`: 1 if a completion's final answer equals the row's gold, else 0."""

import json
import re
import select
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from common.rollouts.rewards import answers

TIMEOUT_SECONDS = 5
_PLAIN = re.compile(rf"(-?(?:{answers.DIGITS}))({answers.POWER})?\s*(\\?%| percent)?")
_OPTION = re.compile(r"(?:\\\w+\{)?\(?([A-J])\) ?\}?(?:\\? |~)*([^\s}].*)")  # a choice with its value
_CHOICE = re.compile(
    r"\(?([A-Ja-j])(?:$|[).:,]|\s+(?=because|since|as\b|[-(]))(?!.*\([A-J]\)|\W*(?:or|and)\b|\W*[A-J]\W*(?:$|[,)]))"
)
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"


class MathReward:
    """Words and plain numbers are compared here. The rest goes to math-verify, in a child that can be killed."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[str] | None = None
        self.timeouts = 0

    def __call__(self, completions: list[Any], /, **columns: list[Any]) -> list[float | None]:
        scores = []
        for index, completion in enumerate(completions):
            gold = answers.read_gold(answers.gold_cell({name: values[index] for name, values in columns.items()}))
            text = completion if isinstance(completion, str) else completion[-1]["content"]
            scores.append(None if gold is None else float(self._is_right(gold, text)))
        return scores

    def _is_right(self, gold: str, completion: str) -> bool:
        if option := _OPTION.fullmatch(gold):
            return any(self._is_right(part, completion) for part in option.groups())
        words = answers.as_words(_as_symbols(gold))
        answer = answers.final_answer(completion, in_words=bool(words))
        if answer is None or len(answer) > answers.MAX_ANSWER:
            return False
        if not words:
            answer = option[2] if (option := _OPTION.fullmatch(answer)) else answer
            return self._equal(_as_symbols(gold), answers.without_unit(_as_symbols(answer)))
        if len(words) == 1:
            choice = _CHOICE.match(re.sub(r"(?i)\\\w+\s*\{|[{}$*]|^\W*(?:option|choice)\b", "", answer).strip())
            return choice is not None and choice[1].casefold() == words
        first_clause = re.split(r"[.;!] (?!or\b)|, (?!or\b)(?=[^,]+ [^,]+ )| (?:because|since) ", answer)[0]
        if words in (answers.as_words(answer), answers.as_words(first_clause)):
            return True
        return bool(re.search(r"\\cdot|\\times|\w ?\* ?\w", answer)) and self._equal(
            gold, answer
        )  # a product after all

    def _equal(self, gold: str, answer: str) -> bool:
        texts = [re.sub(r"\\?\$|\\[()]|\\[,!]", "", text.replace("{,}", ",")).strip() for text in (gold, answer)]
        first, second = map(_PLAIN.fullmatch, texts)
        if not first or not second:
            return texts[0] == texts[1] or self._verify([_for_latex(text) for text in texts])
        values = [_value(first), _value(second)]
        readings = [values]
        if bool(first[3]) != bool(second[3]):  # 50% is both 50 and 0.5
            readings.append([value / 100 if n[3] else value for value, n in zip(values, (first, second), strict=True)])
        from_a_float = "." in first[1] and len(first[1].strip("-0.")) > 15  # as in 0.30000000000000004
        return any(abs(a - b) <= abs(a) * from_a_float / 10**14 for a, b in readings)

    def _verify(self, pair: list[str]) -> bool:
        for _ in range(3):  # a signal to the whole job may have ended the child, which is no reason to score 0
            if not self._child and not self._start():
                continue
            assert self._child
            with suppress(BrokenPipeError):
                print(json.dumps(pair), file=self._child.stdin, flush=True)
            if (reply := self._reply(TIMEOUT_SECONDS)) != "":
                self.timeouts += reply is None
                return reply == "True"
        if not self._start():
            raise RuntimeError("math-verify did not start. Install it with `pip install math-verify`")
        self.timeouts += 1  # the answer itself ends it, as by taking all its memory
        return False

    def _start(self) -> bool:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-P", str(Path(__file__).with_name("math_child.py"))]
        self._child = subprocess.Popen(command, text=True, start_new_session=True, **pipes)  # out of Ctrl-C's reach
        return self._reply(120) == "ready"

    def _reply(self, seconds: float) -> str | None:
        """None if the child is late, and "" if it is dead."""
        child = self._child
        assert child and child.stdout
        reply = child.stdout.readline().strip() if select.select([child.stdout], [], [], seconds)[0] else None
        if not reply:
            child.kill()
            with suppress(OSError):
                child.communicate()
            self._child = None
        return reply


def _as_symbols(text: str) -> str:
    symbols = {name: str(number) for number, name in enumerate(_SMALL_NUMBERS.split())} | {"infinity": "\\infty"}
    return symbols.get(answers.as_words(text) or "", text)


def _value(number: re.Match[str]) -> Decimal:
    power = re.findall(r"[-+]?\d+", number[2] or "0")[-1]
    return Decimal(f"{number[1].replace(',', '')}e{power}")


def _for_latex(text: str) -> str:
    """To LaTeX, 1e-7 is Euler's number minus 7, and 1 1/2 is 11/2."""
    text = re.sub(r"^(\d+) (\d+)/(\d+)$", r"\1 + \2/\3", text)
    if number := _PLAIN.fullmatch(text):
        return f"{_value(number):f}" + "\\%" * bool(number[3])
    return re.sub(
        rf"(?<=\d)(?:{answers.POWER})", lambda p: " \\times 10^{" + re.findall(r"[-+]?\d+", p[0])[-1] + "}", text
    )
