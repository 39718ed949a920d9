"""Finds the answer in a completion, and the gold in a row. A gold is read or given up on, never guessed.

A gold is a row's correct answer. A box is \\boxed{...}, and a marker is text such as "Answer:" or "####".
"""

import math
import re
from decimal import Decimal
from typing import Any

from common.data.readers.values import column_key, structure

GOLD_COLUMNS = ("answer", "final_answer", "expected_answer", "ground_truth", "reward_model", "solution")
MAX_ANSWER = 1000  # characters
_MAX_CANDIDATES = 8  # how many of a text's last boxes or markers are looked at
_MARKER_TAIL = 9  # characters after a marker in which a line break is looked for, past any spaces and asterisks
_FORMULA_REACH = 200  # characters on each side of a number in which its formula is looked for

# Reasoning, and other tags.
_THINKING = r"(?:\w+:)?(?i:think|thinking|thought|reasoning)"
_REASONING_STARTS = re.compile(
    rf"[<◁]{_THINKING}[>▷]|\[THINK\]|<\|channel\|?>(?:analysis|thought)|<\|(?:begin_of_thought|START_THINKING)\|>"
)
_REASONING_ENDS = re.compile(
    rf"[<◁]/{_THINKING}[>▷]|\[/THINK\]|<\|channel\|>final|<channel\|>|<\|(?:end_of_thought|END_THINKING)\|>"
)
_OTHER_TAG = re.compile(r"<(?!/?answer>)[|/｜]?[A-Za-z][\w|｜▁]+>")  # any tag but <answer> and </answer>

# Numbers. POWER is the "e-7" or "x 10^{-7}" of scientific notation.
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
POWER = (
    r"[eE][-+]?\d{1,3}|\s*(?:\\times|\\cdot|[x×*·])\s*10\s*(?:\^|\*\*)\s*(?:[{(]\s*[-+]?\d{1,3}\s*[})]|[-+]?\d{1,3})"
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_SCALES = {"thousand": 3, "million": 6, "billion": 9}
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{DIGITS})(?:(?: \d+)?/\d+|{POWER})?")

# What announces an answer.
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| (?P<unbraced>[^\s${]+))")
_CUT_OFF_BOX = re.compile(r"\\(?:boxed|fbox) \S*$")  # without braces, nothing shows that its content is whole
_MARKER = re.compile(r"<answer>\s*|####(?!#)|(?<!\bto )\banswer\b\**(?: is\b:?|:)|^A:", re.IGNORECASE | re.MULTILINE)
_MARKER_OF_WORDS = re.compile(rf"{_MARKER.pattern}|\b(?:option|choice) is\b:?", _MARKER.flags)
_WHOLE_SENTENCE = re.compile(r"[\s*]*\S.*?(?:\n|[.!] |</answer>)")  # text, up to and including its ending

# Formulas and words.
_CLOSING_LATEX = re.compile(r"(?<!\S)\$([^$]*\\[^$]*)\$\.?$")  # a formula with a command, at the end of a line
_LATEX = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!sqrt|sin|cos|tan|log|pi\b)[a-zA-Z]{2,}")  # not a command or a function
_LIST_ITEM = re.compile(r"\d+[.)]\s+[a-zA-Z*]")
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_PHRASE = re.compile(r"(?:[A-Z][a-z]?\. ?)*[^\W\d_]+(?:[ '’-][^\W\d_]+){0,5}")  # any initials, then up to six words
_TWO_LETTERS = re.compile(r"[^\W\d_]{2}")
_PRODUCT_OF_VARIABLES = re.compile(r"[b-df-hj-np-tv-z -]+|a[b-d]+")  # only consonants, as in "xy", or as in "abc"

# Units. A word that changes the value, or that may be a variable, is no unit.
_NO_UNIT = (
    r"(?:pi|or|and|to|hundred|thousand|\w+illion|[mb]n|lakh|crore|dozen|percent|squared|cubed|factorial|times|more|less|"
    r"hal(?:f|ve)|third|(?:four|fif|six|seven|eigh|nin|ten|hundred)th|[xyz]+)s?\b"
)
_UNIT = rf"(?!{_NO_UNIT})(?:[a-zA-Z]{{2,}}|[msgJKLNVW])(?:/[a-z]+)?(?:\^\{{?\d\}}?)?"
_WITH_A_UNIT = re.compile(rf"(\\?\$?{_NUMBER.pattern})(?:°[CF]?|(?:\s+{_UNIT}){{1,3}})")

# Golds.
_SERIALISED = re.compile(r"""\s*[\[{]\s*["']""")  # a list or a dict, written as text
_CONCLUSION = re.compile(  # a last sentence such as "So the total is 12.", without a negation
    rf"\b(?:so|thus|therefore|hence)\b(?!.*n[o']t\b)[a-z ,']* (?:is|are|was|were|ha(?:s|ve|d)|gets?|equals) "
    rf"\$?({_NUMBER.pattern})\$?\.?$",
    re.IGNORECASE,
)
_LOCAL_NUMBER = re.compile(  # a decimal comma, or digits that are grouped otherwise than in 1,234.5
    r"(?:\\?\$|[-+\s])*(?![1-9]\d{0,2}(?:,\d{3})+(?![\d,]))"
    r"(?:\d+,\d+|\d{1,3}(?:[.'’\s]\d{3})+,\d+|\d{1,3}(?:['’\s]\d{3})+(?:\.\d+)?|\d{1,3}(?:\.\d{3}){2,}|\d\d?(?:,\d\d)+,\d{3}(?:\.\d+)?)"
    r"(?:\s*\\?[%$°]|\s[^\d]*)?"
)
_NO_GOLD = re.compile(r"n/?a|nan|null|proof|not ?found|unknown|see .*", re.IGNORECASE)  # placeholders for a gold

_PROSE = re.compile(  # an English word that is neither a function's name nor an operand
    r"(?<![^\s(])(?!(?:and|sqrt|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|exp|mod|inf)\b)"
    r"(?:(?=[a-z]*[aeiou])[a-z]{3,}|is|of|to|at|in|no|if|so|it)(?![^\s,.:;)])(?!\s*[-+*/^=])",
    re.IGNORECASE,
)


def opens_reasoning(prompt: str, prefill: str = "") -> bool:
    """Whether a completion of this rendered prompt begins inside the model's reasoning."""
    openings = list(_REASONING_STARTS.finditer(prompt))
    if not openings:
        return False
    start = openings[-1].end()
    # A tag that is followed by more than the prefill belongs to the user's instructions.
    is_in_the_models_turn = len(prompt[start:].strip()) <= len(prefill.strip())
    return is_in_the_models_turn and not _REASONING_ENDS.search(prompt, start)


def after_reasoning(completion: str) -> str:
    """The text after the reasoning, without tags. Reasoning that is never closed has nothing after it."""
    text = _REASONING_ENDS.split(completion)[-1]
    return "" if _REASONING_STARTS.search(text) else _OTHER_TAG.sub(" ", text)


def as_words(text: str) -> str | None:
    """Normalise a choice such as "(B)", or a phrase without mathematics. Anything else gives None."""
    bare = _TEXT.sub(r"\1", text).replace("\\ ", " ").strip("$*\"'“”(). !\n")
    words = " ".join(bare.split())
    is_choice = re.fullmatch("[A-J]", words)
    is_phrase = _PHRASE.fullmatch(words) and _TWO_LETTERS.search(words)
    is_product = _PRODUCT_OF_VARIABLES.fullmatch(words) and not _TEXT.search(text)
    is_plain_phrase = is_phrase and not is_product
    return words.casefold() if is_choice or is_plain_phrase else None


def without_unit(text: str) -> str:
    found = _WITH_A_UNIT.fullmatch(text.strip().rstrip("."))
    return found[1] if found else text


def final_answer(completion: str, in_words: bool = False) -> str | None:
    """The answer after the reasoning: a box, else what follows a marker, else the last line, formula or number.

    With `in_words`, a phrase or a choice's letter is expected, so a line is returned whole.
    """
    text = _normalised(after_reasoning(completion))
    boxes = _boxes(text, last=1)
    if boxes and boxes[0]:
        return boxes[0]
    if after_marker := _marked_answer(text, in_words):
        return after_marker

    last_line = text.strip().rpartition("\n")[2][-MAX_ANSWER:]
    if in_words:
        return last_line
    if latex := _LATEX.fullmatch(last_line.rstrip(".")) or _CLOSING_LATEX.search(last_line):
        return _content(latex)
    if last_line == text.strip() and _is_formula(last_line):
        return _right_hand_side(last_line.rstrip("."))
    if numbers := list(_NUMBER.finditer(text)):
        return _enclosing_formula(numbers[-1])
    return _marked_answer(text, in_words=True)  # the number may be spelt out


def stated_answer(cut_off: str) -> str:
    """The answer that a cut-off completion states, or "". Only a closed box counts, or a marker's whole sentence."""
    text = _normalised(after_reasoning(cut_off))
    if boxes := _boxes(_CUT_OFF_BOX.sub("", text), last=1):
        return f"\\boxed{{{boxes[0]}}}"
    markers = list(_MARKER_OF_WORDS.finditer(text))
    if not markers:
        return ""
    marker = markers[-1]
    sentence = _WHOLE_SENTENCE.match(text[marker.end() :][:MAX_ANSWER])
    if not sentence:
        return ""
    stated = marker[0] + sentence[0]
    if not _NUMBER.search(stated):  # an answer in words
        return stated
    # Words with an equation, as in "The answer is the sum 3 + 4 = 7. ", may be only a step of the working.
    is_still_calculating = re.search("[A-Za-z]{2} ", sentence[0]) and "=" in sentence[0]
    return stated if _marked_answer(stated, in_words=False) and not is_still_calculating else ""


def is_gold_column(name: str) -> bool:
    return column_key(name) in GOLD_COLUMNS


def gold_cell(columns: dict[str, Any]) -> Any:
    """The value of the first gold column that has one, or None."""
    by_key = {column_key(str(name)): value for name, value in columns.items()}
    for name in GOLD_COLUMNS:
        value = by_key.get(name)
        if value not in (None, [], {}) and str(value).strip() not in ("", "nan", "None"):
            return value
    return None


def read_gold(value: Any) -> str | None:
    """Read a bare value, or the value that a worked solution states. Return None if that would take a guess."""
    if isinstance(value, str) and _SERIALISED.match(value):
        value = structure(value)
    if value is None:
        return None
    if isinstance(value, dict):
        inner = gold_cell(value)
        if inner is None:
            inner = value.get("value", value.get("target"))
        return read_gold(inner)
    if isinstance(value, list | tuple):  # several values are ambiguous: alternatives, or parts of one answer
        return read_gold(value[0]) if len(value) == 1 else None
    if isinstance(value, float):
        return f"{Decimal(str(value)):f}" if math.isfinite(value) else None
    return _gold_in_text(str(value))


def _gold_in_text(solution: str) -> str | None:
    text = _normalised(_REASONING_ENDS.split(solution)[-1]).strip()
    boxes = _boxes(text)
    stated = _unanimous(boxes) if boxes else _unboxed_gold(text)
    gold = without_unit(stated.strip())
    if not boxes and _LOCAL_NUMBER.fullmatch(gold.replace("{,}", ",").rstrip(".")):  # 2,5 is one number, or two
        return None
    is_readable = as_words(gold) or (_is_formula(gold) and gold.count("{") == gold.count("}"))
    if not is_readable or len(gold) > MAX_ANSWER or _NO_GOLD.fullmatch(gold):
        return None
    return gold


def _unboxed_gold(text: str) -> str:
    """What a solution's markers state, else the number in its concluding sentence, else all of the text."""
    if markers := list(_MARKER.finditer(text)):
        marker_count = 1 if "####" in text else _MAX_CANDIDATES  # "####" announces the final answer
        stated = []
        for marker in markers[-marker_count:]:
            rest = text[marker.end() :].strip(" *\n")
            stated.append(re.split("\n|</answer>", rest)[0].rstrip(".* "))
        return _unanimous(stated)
    if _PROSE.search(text) and (conclusion := _CONCLUSION.search(text)):
        return conclusion[1]
    return text


def _unanimous(candidates: list[str]) -> str:
    """The candidates' common value, or "" if they disagree."""
    return candidates[0] if len(set(candidates)) == 1 else ""


def _content(match: re.Match[str]) -> str:
    """The text of whichever alternative's group has matched."""
    return next(filter(None, match.groups()))


def _right_hand_side(text: str) -> str:
    """What follows the last "=", or all of a text that has none."""
    return text.rpartition("=")[2]


def _is_formula(text: str) -> bool:
    is_one_line = "\n" not in text or "\\begin" in text
    if not is_one_line or not re.search(r"\w|∞", text):
        return False
    return not _PROSE.search(_TEXT.sub("", text).replace("$", " "))


def _normalised(text: str) -> str:
    """Give signs, powers and scales one spelling, drop currency signs, and put each displayed formula on one line."""
    text = re.sub(r"\u2212|(?<![\w)])\u2013(?=\d)", "-", text)
    text = re.sub("[€£¥₹]", "", text)
    text = re.sub("[⁰¹²³⁴-⁹⁻⁺]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(rf"(?<=\d) ({'|'.join(_SCALES)})\b", lambda scale: f"e{_SCALES[scale[1]]}", text)
    return re.sub(r"(?s)\\\[.{0,300}?\\\]|\$\$[^$]{0,300}\$\$", lambda shown: " ".join(shown[0].split()), text)


def _enclosing_formula(number: re.Match[str]) -> str:
    """The formula that a number is part of, or else the number. The 2 of \\frac{1}{2} is no answer."""
    window_start = max(0, number.start() - _FORMULA_REACH)
    window = number.string[window_start : number.end() + _FORMULA_REACH]
    start_in_window = number.start() - window_start
    for span in (*_LATEX.finditer(window), *re.finditer(r"(\S+)", window)):
        formula = _content(span)
        if span.start() <= start_in_window < span.end() and re.search(r"\\[a-z]|\^", formula):
            return _right_hand_side(formula).strip(".,* ")
    return number[0]


def _boxes(text: str, last: int = _MAX_CANDIDATES) -> list[str]:
    """The contents of the `last` few \\boxed{...}, leaving out any box that is not closed."""
    contents = []
    for opening in list(_BOX.finditer(text))[-last:]:
        if opening["unbraced"]:
            contents.append(opening["unbraced"].rstrip("."))
            continue
        content = _up_to_closing_brace(text[opening.end() :][: MAX_ANSWER + 2])
        if content is not None:
            contents.append(content.strip())
    return contents


def _up_to_closing_brace(text: str) -> str | None:
    """The text before the brace that closes one which is already open, or None if no brace does."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()]
    return None


def _marked_answer(text: str, in_words: bool) -> str | None:
    """The answer after the last marker, such as "Answer:", that has one on its line."""
    pattern = _MARKER_OF_WORDS if in_words else _MARKER
    for marker in reversed(list(pattern.finditer(text))[-_MAX_CANDIDATES:]):
        rest = text[marker.end() :][:MAX_ANSWER]
        line = rest.lstrip(" *\n").partition("\n")[0].partition("</answer>")[0]
        line = line.strip().rstrip(".* ")
        if line and in_words:
            return line
        if _is_heading_or_list(marker[0], rest, line):
            continue
        answer = _answer_in_line(line)
        if answer is not None:
            return answer
    return None


def _is_heading_or_list(marker: str, rest: str, line: str) -> bool:
    """Whether a marker only opens some Markdown. `rest` is the text after it, and `line` is the first line of that."""
    if marker == "####":
        return bool(_WORD.match(line) or _LIST_ITEM.match(line))
    ends_its_line = rest[:_MARKER_TAIL].lstrip(" *").startswith("\n")
    return ends_its_line and bool(_LIST_ITEM.match(line))


def _answer_in_line(line: str) -> str | None:
    """The mathematical answer in the line that follows a marker."""
    clause = re.split(r"\. |, (?=[a-zA-Z]{2})", line)[0]  # up to a full stop, or to a comma before a word
    has_several_values = re.search(r"[\d$] and \$?-?[\d\\]", clause) and _is_formula(clause)
    denies_or_hedges = re.search(r"^not\b|[\d$],? or (?:[a-z]+ )?\$?-?[\d\\]", clause)
    if has_several_values or denies_or_hedges:
        return clause  # right only if the gold says the same
    latex = _LATEX.search(line)  # in the whole line, because the clause may end inside a formula, as in $(1, ab)$
    if latex and _is_formula(_content(latex)):
        return _content(latex)
    if _is_formula(without_unit(clause)):
        is_inequality = re.search("[<>]=", clause)
        return clause if is_inequality else _right_hand_side(clause).strip()
    number = _NUMBER.search(_right_hand_side(clause))
    return _enclosing_formula(number) if number else None
