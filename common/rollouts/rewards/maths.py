"""`--reward math`: 1 if a completion's final answer equals the row's gold, else 0."""

import re
from decimal import Decimal
from typing import Any

from common.rollouts import loop
from common.rollouts.rewards import answers
from common.rollouts.rewards.math_pool import Pool

_PLAIN = re.compile(rf"(-?(?:{answers.DIGITS}))({answers.POWER})?\s*(\\?%| percent)?")
_OPTION = re.compile(r"(?:\\\w+\{)?\(?([A-J])\) ?\}?(?:\\? |~)*([^\s}].*)")  # a choice with its value
_CHOICE = re.compile(
    r"\(?([A-Ja-j])(?:$|[).:,]|\s+(?=because|since|as\b|[-(]))(?!.*\([A-J]\)|\W*(?:or|and)\b|\W*[A-J]\W*(?:$|[,)]))"
)
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"


class MathReward:
    """Words and plain numbers are compared here. The rest goes to math-verify, in children that can be killed."""

    def __init__(self) -> None:
        self.pool = Pool()

    async def __call__(self, completions: list[Any], /, **columns: list[Any]) -> list[float | None]:
        rows = ({name: values[index] for name, values in columns.items()} for index in range(len(completions)))
        return await loop.together(map(self._score, completions, rows))

    async def _score(self, completion: Any, row: dict[str, Any]) -> float | None:
        gold = answers.read_gold(answers.gold_cell(row))
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        return None if gold is None else float(await self._is_right(gold, text))

    async def _is_right(self, gold: str, completion: str) -> bool:
        if option := _OPTION.fullmatch(gold):
            return await self._is_right(option[1], completion) or await self._is_right(option[2], completion)
        words = answers.as_words(_as_symbols(gold))
        answer = answers.final_answer(completion, in_words=bool(words))
        if answer is None or len(answer) > answers.MAX_ANSWER:
            return False
        if not words:
            answer = option[2] if (option := _OPTION.fullmatch(answer)) else answer
            return await self._equal(_as_symbols(gold), answers.without_unit(_as_symbols(answer)))
        if len(words) == 1:
            choice = _CHOICE.match(re.sub(r"(?i)\\\w+\s*\{|[{}$*]|^\W*(?:option|choice)\b", "", answer).strip())
            return choice is not None and choice[1].casefold() == words
        first_clause = re.split(r"[.;!] (?!or\b)|, (?!or\b)(?=[^,]+ [^,]+ )| (?:because|since) ", answer)[0]
        if words in (answers.as_words(answer), answers.as_words(first_clause)):
            return True
        is_a_product = bool(re.search(r"\\cdot|\\times|\w ?\* ?\w", answer))
        return is_a_product and await self._equal(gold, answer)

    async def _equal(self, gold: str, answer: str) -> bool:
        texts = [re.sub(r"\\?\$|\\[()]|\\[,!]", "", text.replace("{,}", ",")).strip() for text in (gold, answer)]
        first, second = map(_PLAIN.fullmatch, texts)
        if not first or not second:
            return texts[0] == texts[1] or await self.pool.are_equal(*map(_for_latex, texts))
        values = [_value(first), _value(second)]
        readings = [values]
        if bool(first[3]) != bool(second[3]):  # 50% is both 50 and 0.5
            readings.append([value / 100 if n[3] else value for value, n in zip(values, (first, second), strict=True)])
        from_a_float = "." in first[1] and len(first[1].strip("-0.")) > 15  # as in 0.30000000000000004
        return any(abs(a - b) <= abs(a) * from_a_float / 10**14 for a, b in readings)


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
