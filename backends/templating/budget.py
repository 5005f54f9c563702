"""Limits what rendering one row may spend.

Steps and sizes are counted, so a row fails or passes on every machine alike.
"""

import re
import threading
import time
from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any

from jinja2.nodes import Impossible

from rowmill.schemas.errors import JobError, RowError

MAX_STEPS, MAX_CHARACTERS, MAX_SECONDS = 1_000_000, 16 << 20, 10.0
# A template may always build this many times what its row holds.
_ROW_MULTIPLE = 8
# All strings together may be this many times the limit of one: joining in a loop builds a text many times over.
_TOTAL_MULTIPLE = 16
_MAX_NUMBER_BITS = 1 << 16
_STEPS_BETWEEN_CLOCKS = 32
_CONTAINERS = (list, tuple, set, KeysView, ValuesView, ItemsView)
_WIDTH = re.compile(r"[%:][^%{}]{0,8}?([0-9]{4,30})")


class OverBudget(RowError):
    """A row's rendering went past a limit of steps or size."""

    def __init__(self, what: str) -> None:
        super().__init__("template_error", what)


def _measure(value: Any, max_items: int) -> tuple[int, int]:
    """Roughly the value's printed length, and its number of items. An object that occurs twice counts twice."""
    characters, items, pending = 0, 0, [value]
    while pending and items <= max_items:
        value = pending.pop()
        if isinstance(value, str | bytes):
            characters += len(value)
        elif isinstance(value, int):
            characters += value.bit_length() // 3
        elif isinstance(value, (dict, *_CONTAINERS)):
            items += len(value)
            pending += [*value, *value.values()] if isinstance(value, dict) else value
    return characters + 2 * items, items


class _Budget(threading.local):
    """What the row that this thread is rendering has spent."""

    row: Any = None

    def start(self, key: str, row: Any) -> None:
        self._key, self.row, self._steps, self._built, self._began = key, row, 0, 0, 0.0
        self._max_steps, self._max_characters, self._has_measured_row = MAX_STEPS, MAX_CHARACTERS, False

    def step(self, characters: int = 0, steps: int = 1) -> None:
        """Charge for steps and for characters built. Raises OverBudget past a limit."""
        if self.row is None:
            raise Impossible  # Jinja folds constants while compiling. This makes it leave them for render time.
        self._built += characters
        self._steps += steps
        if self._steps > self._max_steps or self._built > _TOTAL_MULTIPLE * self._max_characters:
            self._raise_limits_for_row()
            if self._steps > self._max_steps:
                raise OverBudget(f"it takes over {self._max_steps:,} steps for one row. Shorten its loops.")
            self.expect(self._built // _TOTAL_MULTIPLE)
        if steps > 1 or characters > 1 << 16 or not self._steps % _STEPS_BETWEEN_CLOCKS:
            self._check_clock()

    def weigh(self, value: Any) -> Any:
        """Charge for a value that the template has built, and return it."""
        if self.row is None:
            raise Impossible
        characters, items = (len(value), 0) if type(value) is str else _measure(value, 4 * self._max_steps)
        if characters > self._max_characters:  # Most values are spared the call.
            self.expect(characters)
        self.step(characters, 1 + items // 4)
        return value

    def expect(self, characters: int) -> None:
        """Raise OverBudget if a value of this size may not be built."""
        if characters > self._max_characters:
            self._raise_limits_for_row()
        if characters > self._max_characters:
            raise OverBudget(f"it builds over {self._max_characters:,} characters for one row. Make it write less.")

    def expect_operation(self, operator: str, left: Any, right: Any) -> None:
        """Check an operator's result before it is computed."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() + right.bit_length()
            if (right * (abs(left).bit_length() - 1) if operator == "**" else bits) > _MAX_NUMBER_BITS:
                raise OverBudget(f"it computes a number of over {_MAX_NUMBER_BITS:,} bits. Use smaller ones.")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            self.expect(times * self._size(repeated) if hasattr(repeated, "__len__") else 0)
        elif operator == "%" and isinstance(left, str):
            self.expect_call("format", left, right if isinstance(right, tuple) else (right,))

    def expect_call(self, name: str, subject: Any, arguments: tuple[Any, ...]) -> None:
        """Check beforehand the filters and methods whose result can be far larger than their arguments."""
        numbers = [abs(item) for item in arguments if isinstance(item, int)]
        texts = [len(item) for item in arguments if isinstance(item, str | bytes)]
        if name in ("center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"):
            self.expect(max(numbers, default=0))
        elif name == "round":
            self.expect_operation("**", 10, max(numbers, default=0))
        elif name in ("indent", "tojson", "expandtabs", "wordwrap", "urlize", "translate"):
            widest = max([*texts, *(numbers if name in ("indent", "tojson", "expandtabs") else ()), 0])
            widest = self._size(arguments) if name == "translate" else widest
            self.expect(widest * self._size(subject) // 32 if widest > 32 else 0)
        elif name == "replace" and len(texts) == 2:
            old: Any = next(item for item in arguments if isinstance(item, str | bytes))
            self.expect((subject if isinstance(subject, str | bytes) else str(subject)).count(old) * texts[1])
        elif name == "join":
            sizes = [len(item) for item in (subject, *arguments[:1]) if hasattr(item, "__len__")]
            self.expect(sizes[0] * sizes[1] if len(sizes) == 2 else 0)
        elif name in ("format", "format_map") and isinstance(subject, str):
            fields = subject.count("%") + subject.count("{")
            widths = [*map(int, _WIDTH.findall(subject)), *(numbers if re.search(r"[%.]\*|:[^{}]*\{", subject) else ())]
            self.expect(fields * max([*widths, *texts, 0]) if fields > 32 or widths else 0)

    def _size(self, value: Any) -> int:
        return max(1, _measure(value, 4 * self._max_steps)[0])

    def _raise_limits_for_row(self) -> None:
        """Add the row's own size to the limits. Few rows come near them, so a row is measured only then."""
        if not self._has_measured_row:
            characters, items = _measure(self.row, 1 << 40)
            self._max_characters += _ROW_MULTIPLE * characters
            self._max_steps += _ROW_MULTIPLE * items
            self._has_measured_row = True

    def _check_clock(self) -> None:
        """Stop the whole job on a timeout. No row is marked as failed, since a faster machine might finish it."""
        self._began = self._began or time.thread_time()
        if time.thread_time() - self._began > MAX_SECONDS:
            raise JobError(f"{self._key}: it took over {MAX_SECONDS:g} seconds for one row. Shorten its loops.")


BUDGET = _Budget()
