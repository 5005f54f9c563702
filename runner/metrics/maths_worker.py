"""A program that compares mathematical answers through math-verify: a JSON line in, a JSON line out.

math-verify's time limits need a main thread, and a reply such as 9^9^9^9 escapes even those, hence the process.
"""

import json
import logging
import re
import sys
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

_PROSE = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2,} [A-Za-z]{2,}")
_TEXT_GROUP = re.compile(r"\\\w+\{[^{}]*\}")
# math-verify takes numbers that agree to 15 decimal places for equal, however small they are.
_TINY = 1e-12


@lru_cache(1024)
def _parsed(text: str, is_bare: bool) -> list[Any]:
    """With `is_bare`, the text is read as one expression even without `$` or a box around it."""
    if is_bare and "\\boxed" not in text:
        in_prose = parse(text) if _PROSE.search(_TEXT_GROUP.sub("", text)) else None
        return in_prose or parse("\\boxed{" + text.strip().strip("$") + "}")
    return parse(text)


def _is_equal(target: list[Any], answer: list[Any]) -> bool:
    if not verify(target, answer):
        return False
    if getattr(target[0], "is_number", False) and getattr(answer[0], "is_number", False):
        expected, actual = target[0].evalf(), answer[0].evalf()
        if expected.is_real and actual.is_real and 0 < abs(expected) < _TINY:
            return bool(abs(actual / expected - 1) < _TINY**0.5)
    return True


def _judge(targets: list[str], reply: str, is_bare: bool) -> tuple[str | None, bool | None]:
    parsed, answer = list(filter(None, (_parsed(target, True) for target in targets))), _parsed(reply, is_bare)
    verdict = any(_is_equal(target, answer) for target in parsed) if parsed else None
    return str(answer[-1]) if answer else None, verdict


if __name__ == "__main__":
    logging.disable()
    _parsed("1", True)  # The first parse is slow, and must not count against a row's time limit.
    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(_judge(*json.loads(line))), flush=True)
