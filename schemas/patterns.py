"""Users' regular expressions, bounded in time and memory."""

import re
import warnings
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import regex

MAX_SECONDS = 2.0
# A repeat is compiled as that many copies.
_MAX_COPIES = 100_000
_BRACE = re.compile(r"\\[NpP]\{[^}]*\}|\\.|\{\d*,?\d*\}|(\{)", re.DOTALL)


class Pattern:
    """A user's pattern, run by `regex` since `re` cannot be stopped. Each method may raise TimeoutError."""

    def __init__(self, source: str, as_python: bool = True) -> None:
        """Raises ValueError for a bad pattern. `as_python=False` also allows JSON Schema's Unicode classes."""
        try:
            with warnings.catch_warnings(action="ignore"):
                parsed = _parser.parse(source if as_python else re.sub(r"\\[pP]\{[^}]*\}", r"\\w", source))
            if _copies(parsed) > _MAX_COPIES:
                raise ValueError(f"too large: its repeats come to over {_MAX_COPIES:,} characters. Lower their counts")
            # To `regex`, a brace that is no repeat asks for an inexact match.
            self._compiled = regex.compile(_BRACE.sub(lambda match: r"\{" if match[1] else match[0], source))
        except (re.error, regex.error, OverflowError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        except RecursionError:
            raise ValueError("nested too deeply. Use fewer groups") from None

    def matches(self, text: str) -> bool:
        return self._compiled.search(text, timeout=MAX_SECONDS) is not None

    def find(self, text: str, last: bool) -> str | None:
        """The first group that took part, else the whole match."""
        match = None
        for match in self._compiled.finditer(text, timeout=MAX_SECONDS):  # noqa: B007
            if not last:
                break
        return match and next((group for group in match.groups() if group is not None), match[0])

    def remove_from(self, text: str) -> str:
        return self._compiled.sub("", text, timeout=MAX_SECONDS)


def _copies(node: Any) -> int:
    if not isinstance(node, _parser.SubPattern | list | tuple):
        return 0
    if isinstance(node, tuple) and getattr(node[0], "name", "").endswith("_REPEAT"):
        least, _, inner = node[1]
        return max(1, least) * _copies(inner)
    return max(1, sum(map(_copies, node)))
