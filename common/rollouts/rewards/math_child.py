"""The program in which math-verify runs. It answers each line, a gold and an answer in JSON, with True or False."""

import json
import math
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

_PLACES = 6  # to which a decimal must give a value that is not one, counted from its first digit below 0.1


def _read(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    # Nothing but the whole box: what it cannot parse is then compared as text, and no number is picked out of it.
    whole = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(f"\\boxed{{{text}}}", whole, extraction_mode="first_match", parsing_timeout=None)


def _equal(gold: list[Any], answer: list[Any]) -> bool:
    """math-verify rounds to fixed places, so alone it would take all very small numbers for one."""
    import sympy
    from math_verify import verify

    parsed = [value for value in (*gold, *answer) if not isinstance(value, str)]
    sizes = [0.1]
    with suppress(Exception):
        if len(parsed) == 2 and all(value.is_number and not value.has(sympy.UnevaluatedExpr) for value in parsed):
            a, b = (complex(sympy.N(value, 30)) for value in parsed)
            if abs(a - b) > 1e-5 * abs(a) and (abs(a - b) > 1e-100 or a * b != 0):
                return False
            sizes.append(abs(a))
    with suppress(Exception):
        sizes += [abs(float(number)) for value in parsed for number in value.atoms(sympy.Number)]
    places = _PLACES - 1 - math.floor(math.log10(min(size for size in sizes if size > 0)))
    return verify(gold, answer, float_rounding=_PLACES if places <= _PLACES + 1 else places, timeout_seconds=None)


def _serve() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):  # Slurm signals every process. This one ends with its input
        signal.signal(number, signal.SIG_IGN)
    _read("\\frac{1}{2}")  # builds the parser's tables before the clock runs
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.alarm(20)  # ends this process even if the trainer is gone
        print(_equal(*map(_read, json.loads(line))), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
