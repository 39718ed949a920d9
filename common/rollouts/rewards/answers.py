"""Finds the answer in a completion, and the gold in a row. A gold is read or given up on, never guessed."""

import math
import re
from decimal import Decimal
from typing import Any

from common.data.values import column_key, structure

GOLD_COLUMNS = ("answer", "final_answer", "expected_answer", "ground_truth", "reward_model", "solution")
MAX_ANSWER = 1000  # characters

_THINKING = r"(?:\w+:)?(?i:think|thinking|thought|reasoning)"
_REASONING_STARTS = re.compile(
    rf"[<◁]{_THINKING}[>▷]|\[THINK\]|<\|channel\|?>(?:analysis|thought)|<\|(?:begin_of_thought|START_THINKING)\|>"
)
_REASONING_ENDS = re.compile(
    rf"[<◁]/{_THINKING}[>▷]|\[/THINK\]|<\|channel\|>final|<channel\|>|<\|(?:end_of_thought|END_THINKING)\|>"
)
_OTHER_TAG = re.compile(r"<(?!/?answer>)[|/｜]?[A-Za-z][\w|｜▁]+>")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")

DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
POWER = (
    r"[eE][-+]?\d{1,3}|\s*(?:\\times|\\cdot|[x×*·])\s*10\s*(?:\^|\*\*)\s*(?:[{(]\s*[-+]?\d{1,3}\s*[})]|[-+]?\d{1,3})"
)
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{DIGITS})(?:(?: \d+)?/\d+|{POWER})?")
_MARKER = re.compile(r"<answer>\s*|####(?!#)|(?<!\bto )\banswer\b\**(?: is\b:?|:)|^A:", re.IGNORECASE | re.MULTILINE)
_MARKER_OF_WORDS = re.compile(rf"{_MARKER.pattern}|\b(?:option|choice) is\b:?", _MARKER.flags)
_LATEX = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!sqrt|sin|cos|tan|log|pi\b)[a-zA-Z]{2,}")
_LIST_ITEM = re.compile(r"\d+[.)]\s+[a-zA-Z*]")
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_NO_UNIT = (
    r"(?:pi|or|and|to|hundred|thousand|\w+illion|[mb]n|lakh|crore|dozen|percent|squared|cubed|factorial|times|more|less|"
    r"hal(?:f|ve)|third|(?:four|fif|six|seven|eigh|nin|ten|hundred)th|[xyz]+)s?\b"
)
_UNIT = rf"(?!{_NO_UNIT})(?:[a-zA-Z]{{2,}}|[msgJKLNVW])(?:/[a-z]+)?(?:\^\{{?\d\}}?)?"
_WITH_A_UNIT = re.compile(rf"(\\?\$?{_NUMBER.pattern})(?:°[CF]?|(?:\s+{_UNIT}){{1,3}})")
_CONCLUSION = re.compile(
    rf"\b(?:so|thus|therefore|hence)\b(?!.*n[o']t\b)[a-z ,']* (?:is|are|was|were|ha(?:s|ve|d)|gets?|equals) "
    rf"\$?({_NUMBER.pattern})\$?\.?$",
    re.IGNORECASE,
)
_NO_GOLD = re.compile(r"n/?a|nan|null|proof|not ?found|unknown|see .*", re.IGNORECASE)
_SCALES = {"thousand": 3, "million": 6, "billion": 9}
_PROSE = re.compile(
    r"(?<![^\s(])(?!(?:and|sqrt|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|exp|mod|inf)\b)"
    r"(?:(?=[a-z]*[aeiou])[a-z]{3,}|is|of|to|at|in|no|if|so|it)(?![^\s,.:;)])(?!\s*[-+*/^=])",
    re.IGNORECASE,
)


def opens_reasoning(prompt: str, prefill: str = "") -> bool:
    """Whether a completion of this rendered prompt begins inside the model's reasoning."""
    starts = [found.end() for found in _REASONING_STARTS.finditer(prompt)]
    own = bool(starts) and len(prompt[starts[-1] :].strip()) <= len(prefill.strip())  # not in the user's instructions
    return own and not _REASONING_ENDS.search(prompt, starts[-1])


def after_reasoning(completion: str) -> str:
    """Reasoning that is never closed has nothing after it."""
    text = _REASONING_ENDS.split(completion)[-1]
    return "" if _REASONING_STARTS.search(text) else _OTHER_TAG.sub(" ", text)


def as_words(text: str) -> str | None:
    """A choice such as "(B)", or a phrase without mathematics, in one spelling."""
    words = " ".join(_TEXT.sub(r"\1", text).replace("\\ ", " ").strip("$*\"'“”(). !\n").split())
    is_phrase = re.fullmatch(r"(?:[A-Z][a-z]?\. ?)*[^\W\d_]+(?:[ '’-][^\W\d_]+){0,5}", words) and re.search(
        r"[^\W\d_]{2}", words
    )
    is_product = re.fullmatch(r"[b-df-hj-np-tv-z -]+|a[b-d]+", words) and not _TEXT.search(text)
    return words.casefold() if re.fullmatch("[A-J]", words) or (is_phrase and not is_product) else None


def without_unit(text: str) -> str:
    return found[1] if (found := _WITH_A_UNIT.fullmatch(text.strip().rstrip("."))) else text


def final_answer(completion: str, in_words: bool = False) -> str | None:
    """Of what follows the reasoning: a boxed answer, else a marked one, else the last number or line."""
    text = _in_ascii(after_reasoning(completion))
    if found := next(reversed(_boxes(text, last=1)), None) or _marked(text, in_words):
        return found
    last_line = text.strip().rpartition("\n")[2][-MAX_ANSWER:]
    if in_words:
        return last_line
    formula = _LATEX.fullmatch(last_line.rstrip(".")) or re.search(r"(?<!\S)\$([^$]*\\[^$]*)\$\.?$", last_line)
    if formula or (last_line == text.strip() and _is_formula(last_line)):
        return next(filter(None, formula.groups())) if formula else last_line.rstrip(".").rpartition("=")[2]
    numbers = list(_NUMBER.finditer(text))
    return _in_its_formula(numbers[-1]) if numbers else _marked(text, in_words=True)  # it may be spelt out


def stated_answer(cut_off: str) -> str:
    """Of a completion that was cut off, only a closed box, or a marker with its whole sentence, states an answer."""
    text = _in_ascii(after_reasoning(cut_off))
    if boxes := _boxes(re.sub(r"\\(?:boxed|fbox) \S*$", "", text), last=1):
        return f"\\boxed{{{boxes[0]}}}"
    for marker in list(_MARKER_OF_WORDS.finditer(text))[-1:]:
        if sentence := re.match(r"[\s*]*\S.*?(?:\n|[.!] |</answer>)", text[marker.end() :][:MAX_ANSWER]):
            stated = marker[0] + sentence[0]
            if not _NUMBER.search(stated):
                return stated
            is_working = re.search("[A-Za-z]{2} ", sentence[0]) and "=" in sentence[0]
            return stated if _marked(stated, in_words=False) and not is_working else ""
    return ""


def gold_cell(columns: dict[str, Any]) -> Any:
    """The value of the first gold column that has one."""
    by_key = {column_key(str(name)): value for name, value in columns.items()}
    values = (by_key.get(name) for name in GOLD_COLUMNS)
    return next((v for v in values if v not in (None, [], {}) and str(v).strip() not in ("", "nan", "None")), None)


def read_gold(value: Any) -> str | None:
    """A bare value, or the one that a worked solution states. None if it takes a guess."""
    if isinstance(value, str) and re.match(r"""\s*[\[{]\s*["']""", value):
        value = structure(value)
    if isinstance(value, dict):
        inner = gold_cell(value)
        return read_gold(value.get("value", value.get("target")) if inner is None else inner)
    if isinstance(value, list | tuple):  # several may be alternatives, or parts of one answer
        return read_gold(value[0]) if len(value) == 1 else None
    if isinstance(value, float):
        return f"{Decimal(str(value)):f}" if math.isfinite(value) else None
    text = "" if value is None else _in_ascii(_REASONING_ENDS.split(str(value))[-1]).strip()
    if boxes := _boxes(text):
        text = boxes[0] if len(set(boxes)) == 1 else ""
    elif markers := list(_MARKER.finditer(text)):
        tails = (text[marker.end() :].strip(" *\n") for marker in markers[-1 if "####" in text else -8 :])
        stated = {re.split("\n|</answer>", tail)[0].rstrip(".* ") for tail in tails}
        text = stated.pop() if len(stated) == 1 else ""
    elif _PROSE.search(text) and (conclusion := _CONCLUSION.search(text)):
        text = conclusion[1]
    text = without_unit(text.strip())
    readable = as_words(text) or (_is_formula(text) and text.count("{") == text.count("}"))
    return text if readable and len(text) <= MAX_ANSWER and not _NO_GOLD.fullmatch(text) else None


def _is_formula(text: str) -> bool:
    one_line = "\n" not in text or "\\begin" in text
    return bool(one_line and re.search(r"\w|∞", text)) and not _PROSE.search(_TEXT.sub("", text).replace("$", " "))


def _in_ascii(text: str) -> str:
    """One spelling for signs, powers and scales, and each displayed formula on one line."""
    text = re.sub("[€£¥₹]", "", re.sub(r"\u2212|(?<![\w)])\u2013(?=\d)", "-", text))
    text = re.sub("[⁰¹²³⁴-⁹⁻⁺]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(rf"(?<=\d) ({'|'.join(_SCALES)})\b", lambda scale: f"e{_SCALES[scale[1]]}", text)
    return re.sub(r"(?s)\\\[.{0,300}?\\\]|\$\$[^$]{0,300}\$\$", lambda shown: " ".join(shown[0].split()), text)


def _in_its_formula(number: re.Match[str]) -> str:
    """The 2 of \\frac{1}{2} is no answer."""
    start = max(0, number.start() - 200)
    near = number.string[start : number.end() + 200]
    for found in (*_LATEX.finditer(near), *re.finditer(r"(\S+)", near)):
        formula = next(filter(None, found.groups()))
        if found.start() <= number.start() - start < found.end() and re.search(r"\\[a-z]|\^", formula):
            return formula.rpartition("=")[2].strip(".,* ")
    return number[0]


def _boxes(text: str, last: int = 8) -> list[str]:
    """The contents of the last few \\boxed{...}, but for any that is not closed."""
    contents = []
    for opening in list(re.finditer(r"\\(?:boxed|fbox)(?:\s*\{| ([^\s${]+))", text))[-last:]:
        depth, rest = 1, text[opening.end() :][: MAX_ANSWER + 2]
        for brace in () if opening[1] else re.finditer("[{}]", rest):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                contents.append(rest[: brace.start()].strip())
                break
        contents += [opening[1].rstrip(".")] if opening[1] else []
    return contents


def _marked(text: str, in_words: bool) -> str | None:
    """What follows the last marker that has an answer on its line."""
    for marker in reversed(list((_MARKER_OF_WORDS if in_words else _MARKER).finditer(text))[-8:]):
        line = text[marker.end() :][:MAX_ANSWER].lstrip(" *\n").partition("\n")[0].partition("</answer>")[0]
        line = line.strip().rstrip(".* ")
        if line and in_words:
            return line
        opens_a_line = marker[0] == "####" or text[marker.end() :][:9].lstrip(" *").startswith("\n")
        if (marker[0] == "####" and _WORD.match(line)) or (opens_a_line and _LIST_ITEM.match(line)):
            continue  # a Markdown heading or list
        sentence = re.split(r"\. |, (?=[a-zA-Z]{2})", line)[0]
        several = re.search(r"[\d$] and \$?-?[\d\\]", sentence) and _is_formula(sentence)
        if several or re.search(r"^not\b|[\d$],? or (?:[a-z]+ )?\$?-?[\d\\]", sentence):
            return sentence  # right only if the gold says the same
        if (latex := _LATEX.search(line)) and _is_formula(formula := next(filter(None, latex.groups()))):
            return formula
        if _is_formula(without_unit(sentence)):
            return sentence.rpartition("=")[2].strip() if not re.search("[<>]=", sentence) else sentence
        if number := _NUMBER.search(sentence.rpartition("=")[2]):
            return _in_its_formula(number)
    return None
