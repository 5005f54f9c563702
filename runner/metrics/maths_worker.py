"""A program that compares mathematical answers through math-verify: a JSON line in, a JSON line out.

It runs apart because math-verify's time limits need a main thread, and a reply such as 9^9^9^9 escapes even those.
"""

import json
import logging
import re
import sys
from functools import lru_cache
from typing import Any

_PROSE = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{2,} [A-Za-z]{2,}")
_TEXT_GROUP = re.compile(r"\\\w+\{[^{}]*\}")
# math-verify takes numbers that agree to 15 decimal places for equal, however small they are.
_TINY = 1e-12


@lru_cache(1024)
def _parsed(text: str, is_bare: bool) -> list[Any]:
    """A bare text is one expression, and needs no marks around it to be read as that."""
    from math_verify import parse

    if is_bare and "\\boxed" not in text:
        in_prose = parse(text) if _PROSE.search(_TEXT_GROUP.sub("", text)) else None
        return in_prose or parse("\\boxed{" + text.strip().strip("$") + "}")
    return parse(text)


def _is_equal(target: list[Any], answer: list[Any]) -> bool:
    from math_verify import verify

    if not verify(target, answer):
        return False
    first, second = target[0], answer[0]
    if getattr(first, "is_number", False) and getattr(second, "is_number", False):
        right, given = first.evalf(), second.evalf()
        if right.is_real and given.is_real and 0 < abs(right) < _TINY:
            return bool(abs(given / right - 1) < _TINY**0.5)
    return True


def _judge(targets: list[str], reply: str, is_bare: bool) -> tuple[str | None, bool | None]:
    """The answer in the reply, and whether it is right: None if no target can be read."""
    right, answer = list(filter(None, (_parsed(each, True) for each in targets))), _parsed(reply, is_bare)
    verdict = any(_is_equal(each, answer) for each in right) if right else None
    return str(answer[-1]) if answer else None, verdict


def main() -> None:
    logging.disable()
    _parsed("1", True)
    print("null", flush=True)  # It is ready.
    for line in sys.stdin:
        print(json.dumps(_judge(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
