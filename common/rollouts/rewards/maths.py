"""`--reward math`: 1 if a completion's final answer equals the row's gold, else 0."""

import re
from decimal import Decimal
from typing import Any

from common.data import Rows
from common.messages import Stop, require, shorten, warn
from common.rollouts import loop
from common.rollouts.rewards import answers
from common.rollouts.rewards.math_pool import Pool, Undecided

_PLAIN_NUMBER = re.compile(
    rf"(?P<digits>-?(?:{answers.DIGITS}))(?P<power>{answers.POWER})?\s*(?P<percent>\\?%| percent)?"
)
_LETTER_AND_VALUE = re.compile(r"(?:\\\w+\{)?\(?(?P<letter>[A-J])\) ?\}?(?:\\? |~)*(?P<value>[^\s}].*)")  # "(B) 12"
_SINGLE_CHOICE = re.compile(  # a letter that no second choice follows
    r"\(?([A-Ja-j])(?:$|[).:,]|\s+(?=because|since|as\b|[-(]))(?!.*\([A-J]\)|\W*(?:or|and)\b|\W*[A-J]\W*(?:$|[,)]))"
)
# What is stripped to leave the letter: LaTeX, asterisks, and a leading "option" or "choice".
_AROUND_A_CHOICE = re.compile(r"(?i)\\\w+\s*\{|[{}$*]|^\W*(?:option|choice)\b")
# Where an explanation may begin: after a sentence, at a comma before several words, or at "because" or "since".
_END_OF_CLAUSE = re.compile(r"[.;!] (?!or\b)|, (?!or\b)(?=[^,]+ [^,]+ )| (?:because|since) ")
_MULTIPLICATION = re.compile(r"\\cdot|\\times|\w ?\* ?\w")
_OPERATOR = r"[-−+*×·÷]|\\cdot|\\times|\\div"  # not a slash or a power, with which a value itself may be written
_ONLY_ARITHMETIC = re.compile(rf"(?:[\d.,\s()/]|{_OPERATOR})+")
_OPERATION = re.compile(rf"[\d)]\s*(?:{_OPERATOR})\s*[-\d(]")
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_SYMBOLS = {name: str(number) for number, name in enumerate(_SMALL_NUMBERS.split())} | {"infinity": "\\infty"}


class MathReward:
    """Words and plain numbers are compared here. The rest goes to math-verify, in children that can be killed."""

    def __init__(self) -> None:
        self.pool = Pool()

    async def __call__(self, completions: list[Any], /, **columns: list[Any]) -> list[float | None]:
        rows = ({name: values[index] for name, values in columns.items()} for index in range(len(completions)))
        return await loop.together(map(self._score, completions, rows))

    async def _score(self, completion: Any, row: dict[str, Any]) -> float | None:
        """Return 1 or 0, or None if the gold cannot be read or the check is undecided."""
        gold = answers.read_gold(answers.gold_cell(row))
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        if gold is None:
            return None
        try:
            return float(await self._is_right(gold, text))
        except Undecided:
            return None

    async def _is_right(self, gold: str, completion: str) -> bool:
        if option := _LETTER_AND_VALUE.fullmatch(gold):  # for a gold of "(B) 12", both B and 12 are right
            has_the_letter = await self._is_right(option["letter"], completion)
            return has_the_letter or await self._is_right(option["value"], completion)
        gold_words = answers.as_words(_as_symbol(gold))
        answer = answers.final_answer(completion, in_words=bool(gold_words))
        if answer is None or len(answer) > answers.MAX_ANSWER:
            return False
        if not gold_words:
            if option := _LETTER_AND_VALUE.fullmatch(answer):
                answer = option["value"]
            return await self._equal(_as_symbol(gold), answers.without_unit(_as_symbol(answer)))
        if len(gold_words) == 1:  # one character: the letter of a choice
            return _chosen_letter(answer) == gold_words
        first_clause = _END_OF_CLAUSE.split(answer)[0]
        if gold_words in (answers.as_words(answer), answers.as_words(first_clause)):
            return True
        # A gold that reads as a word may be a product of variables.
        return bool(_MULTIPLICATION.search(answer)) and await self._equal(gold, answer)

    async def _equal(self, gold: str, answer: str) -> bool:
        gold = _without_delimiters(gold)
        answer = _without_delimiters(answer)
        gold_number = _PLAIN_NUMBER.fullmatch(gold)
        answer_number = _PLAIN_NUMBER.fullmatch(answer)
        if gold_number and answer_number:
            return _equal_numbers(gold_number, answer_number)
        if gold_number and _ONLY_ARITHMETIC.fullmatch(answer) and _OPERATION.search(answer):
            return False  # "42 + 27" equals 69, but a policy would learn to repeat the question
        return gold == answer or await self.pool.are_equal(_as_latex(gold), _as_latex(answer))


def check_golds(splits: list[Rows], is_only_reward: bool) -> None:
    """Stop or warn if golds are absent or unreadable. With other rewards beside `math`, a row may have no gold."""
    gold_count = 0
    unreadable = []
    for split in splits:
        for row in range(len(split)):
            columns = split.columns(row)
            cell = answers.gold_cell(columns)
            if cell is not None:
                gold_count += 1
                if answers.read_gold(cell) is None:
                    unreadable.append(f"{split.where(row)}: {shorten(repr(cell), 80)}")
            elif is_only_reward:
                raise Stop(
                    f'{split.where(row)}: --reward math needs a value in "answer" or "solution" (found: '
                    f"{', '.join(columns) or 'only the prompt'}). Fill it in, or pass --columns answer=YOUR_COLUMN."
                )
    require(gold_count, '--reward math needs a column "answer" or "solution". Pass --columns answer=YOUR_COLUMN.')
    message = f"--reward math cannot read {len(unreadable):,} of {gold_count:,} golds without a guess"
    examples = "".join(f"\n  {line}" for line in unreadable[:3])
    remedy = "\nWrite each as one value, or put it in \\boxed{}, or pass --columns answer=YOUR_COLUMN."
    is_half_readable = 2 * len(unreadable) <= gold_count
    require(is_half_readable, f"{message}:{examples}{remedy}")
    if unreadable:
        warn(f"{message}, and gives their rows no score:{examples}{remedy}")


def _chosen_letter(answer: str) -> str | None:
    """The letter of a multiple-choice answer, in lower case, if the answer chooses exactly one."""
    choice = _SINGLE_CHOICE.match(_AROUND_A_CHOICE.sub("", answer).strip())
    return choice[1].casefold() if choice else None


def _as_symbol(text: str) -> str:
    """Turn a small number or infinity that is spelt out into its symbol. Any other text stays."""
    return _SYMBOLS.get(answers.as_words(text) or "", text)


def _without_delimiters(text: str) -> str:
    """Drop dollar signs, and LaTeX's inline delimiters and thin spaces."""
    return re.sub(r"\\?\$|\\[()]|\\[,!]", "", text.replace("{,}", ",")).strip()


def _equal_numbers(gold: re.Match[str], answer: re.Match[str]) -> bool:
    """Compare two matches of `_PLAIN_NUMBER`. If just one is a percentage, then 50% is both 50 and 0.5."""
    gold_value = _value(gold)
    answer_value = _value(answer)
    readings = [(gold_value, answer_value)]
    if gold["percent"] and not answer["percent"]:
        readings.append((gold_value / 100, answer_value))
    elif answer["percent"] and not gold["percent"]:
        readings.append((gold_value, answer_value / 100))
    is_from_a_float = "." in gold["digits"] and len(gold["digits"].strip("-0.")) > 15  # as in 0.30000000000000004
    tolerance = Decimal("1e-14") if is_from_a_float else 0  # relative
    return any(abs(expected - given) <= abs(expected) * tolerance for expected, given in readings)


def _value(number: re.Match[str]) -> Decimal:
    digits = number["digits"].replace(",", "")
    return Decimal(f"{digits}e{_exponent(number['power'] or '0')}")


def _exponent(power: str) -> str:
    """The -7 of "e-7" or of "x 10^{-7}"."""
    return re.findall(r"[-+]?\d+", power)[-1]


def _as_latex(text: str) -> str:
    """Rewrite what LaTeX would misread: to it, 1e-7 is Euler's number minus 7, and 1 1/2 is 11/2."""
    text = re.sub(r"^(\d+) (\d+)/(\d+)$", r"\1 + \2/\3", text)
    if number := _PLAIN_NUMBER.fullmatch(text):
        percent_sign = "\\%" if number["percent"] else ""
        return f"{_value(number):f}{percent_sign}"
    return re.sub(rf"(?<=\d)(?:{answers.POWER})", lambda power: f" \\times 10^{{{_exponent(power[0])}}}", text)
