"""The program in which math-verify runs. It answers each line, a gold and an answer in JSON, with True or False."""

import json
import math
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

# The decimal places to which a decimal must match an exact value. Below 0.01, they count from its first nonzero digit.
_PLACES = 6


def _parse(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    # Parse only the whole box. If that fails, math-verify compares the text, and picks no number out of it.
    whole_box = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(f"\\boxed{{{text}}}", whole_box, extraction_mode="first_match", parsing_timeout=None)


def _equal(gold: list[Any], answer: list[Any]) -> bool:
    """math-verify's verdict, with more places for small numbers, which its fixed rounding would all take for equal."""
    import sympy
    from math_verify import verify

    parsed = [value for value in (*gold, *answer) if not isinstance(value, str)]
    magnitudes = [0.1]  # which gives `_PLACES`, unless a smaller number is found
    with suppress(Exception):
        if len(parsed) == 2 and all(value.is_number and not value.has(sympy.UnevaluatedExpr) for value in parsed):
            gold_value, answer_value = (complex(sympy.N(value, 30)) for value in parsed)
            if _clearly_differ(gold_value, answer_value):
                return False
            magnitudes.append(abs(gold_value))
    with suppress(Exception):
        magnitudes += [abs(float(number)) for value in parsed for number in value.atoms(sympy.Number)]
    return verify(gold, answer, float_rounding=_decimal_places(magnitudes), timeout_seconds=None)


def _clearly_differ(gold: complex, answer: complex) -> bool:
    """Whether two values differ by more than rounding, which is taken to be 1e-5 of the gold.

    An exact 0 does not differ from a value within 1e-100 of it, which may be a 0 that was evaluated numerically.
    """
    gap = abs(gold - answer)
    return gap > 1e-5 * abs(gold) and (gap > 1e-100 or gold * answer != 0)


def _decimal_places(magnitudes: list[float]) -> int:
    """The places to round to, so that the smallest number keeps its significant digits."""
    smallest = min(magnitude for magnitude in magnitudes if magnitude > 0)
    places = _PLACES - 1 - math.floor(math.log10(smallest))
    return _PLACES if places <= _PLACES + 1 else places  # `_PLACES` if the smallest is 0.01 or more


def _serve() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):  # Slurm signals every process. This one ends when stdin closes
        signal.signal(number, signal.SIG_IGN)
    _parse("\\frac{1}{2}")  # builds the parser's tables before the clock runs
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.alarm(20)  # ends this process even if the trainer is gone
        gold, answer = json.loads(line)
        print(_equal(_parse(gold), _parse(answer)), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
