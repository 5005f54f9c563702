"""Reads the right answers out of a target cell, and converts answers to text, numbers and booleans."""

import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from rowmill.backends.model.calls.values import literal_at
from rowmill.runner.prompts.messages import without_padding

Answer = str | bool | int | float | Decimal
# The fields in which SQuAD, TriviaQA, DROP and their like keep the answers.
_ANSWER_FIELDS = ("text", "answer", "answers", "value", "aliases", "spans")
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,2}(,\d{3})+|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_MARKED = re.compile(r"#### *\$?(\S*\d)[ \t]*$", re.MULTILINE)
_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}


class UnclearTarget(Exception):
    """A target cell cannot be read. The message completes "the target is ...", and then gives the fix."""


def answers_in(cell: Any) -> list[Answer]:
    """The right answers in a cell, or none for a row without a target. Raises UnclearTarget."""
    if isinstance(cell, list) and not (cell and isinstance(cell[0], tuple)):
        return [answer for item in cell for answer in answers_in(item)]
    if isinstance(cell, dict | list):
        fields = without_padding(cell)
        named = [name for name in _ANSWER_FIELDS if name in fields] or (list(fields) if len(fields) < 2 else None)
        if named is None:
            first = next(iter(fields))
            raise UnclearTarget(f"an object. Name its field with the answer, as in target: COLUMN.{first}")
        # In SQuAD 2, a question without an answer wants an empty reply.
        return [""] if fields.get("text") == [] else [answer for name in named for answer in answers_in(fields[name])]
    if cell is None or cell == "" or (isinstance(cell, float) and math.isnan(cell)):
        return []
    if not isinstance(cell, Answer):
        raise UnclearTarget(f"of the type {type(cell).__name__}. Store it as the text that a right reply would have")
    return [int(cell) if isinstance(cell, float) and cell.is_integer() else cell]


def collection_in(text: str) -> list[Any] | dict[str, Any] | None:
    """Parse a list or an object, written in JSON or as pandas writes one into a CSV file. None for other text."""
    with suppress(ValueError, RecursionError):
        value, end = literal_at(text, 0) if text.lstrip().startswith(("[", "{")) else (None, 0)
        return None if text[end:].strip() else value
    return None


def as_text(answer: Answer) -> str:
    return format(Decimal(str(answer)), "f") if isinstance(answer, float | Decimal) else str(answer)


def marked_answer(solution: Answer, numbers_only: bool = True) -> Answer | None:
    """The number on the first line such as GSM8K's `#### 72`, or else, if allowed, the text after the last `####`."""
    if not (isinstance(solution, str) and "####" in solution):
        return None
    numbers = (number for number in map(number_of, _MARKED.findall(solution)) if number is not None)
    return next(numbers, None if numbers_only else solution.rpartition("####")[2])


def number_of(answer: Answer) -> Decimal | None:
    """The answer as a number, or None. Digits after a leading zero, as in 007, are a code and not a number."""
    if not isinstance(answer, str):
        return None if isinstance(answer, bool) else Decimal(str(answer))
    text = answer.strip().replace("\u2212", "-")
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def truth_of(answer: Answer) -> bool | None:
    """The answer as a boolean, or None. Text may say yes, no, true or false."""
    if isinstance(answer, str):
        return _TRUTHS.get(answer.strip().rstrip(".!").casefold())
    return answer if isinstance(answer, bool) else None


def same_value(first: Any, second: Any) -> bool:
    """Whether two JSON values are equal: 2 equals 2.0, and `true` does not equal 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_value(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_value, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and first == second
