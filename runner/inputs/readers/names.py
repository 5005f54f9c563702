"""Column names that differ only in letter case or spaces are one column, unless a file has both."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rowmill.runner.inputs.shapes import LONGEST_NAME
from rowmill.schemas.errors import JobError

_DATA = re.compile(r"^-?[0-9]+(\.[0-9]+)?$|\s\S{1,40}[.?!]$|.{80}|(\S+ ){5}|.{4}[\u3002\uff1f\uff01\u0964\u061f]$")
NO_HEADER = "If the first row is data, set input.column_names."


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def look_like_data(names: Sequence[str]) -> bool:
    """Whether a header has a sentence or a number in it."""
    return any(_DATA.search(name) for name in names)


class ColumnNames:
    """A column takes its first spelling in `preferred`, else that of the first file which has it."""

    def __init__(self, preferred: Sequence[str], header_hints: Iterable[str] = ()) -> None:
        self._kept = set(preferred)
        self._by_fold = {fold(name): name for name in reversed(preferred)}
        self._renamed: set[str] = set()
        # Folded names by which a header is told from what stands above it.
        self.hints = frozenset(map(fold, header_hints))

    def settle(self, header: Sequence[str], file: str) -> list[str]:
        if max(map(len, header), default=0) > LONGEST_NAME:
            raise JobError(f"{file}: a column's name has over {LONGEST_NAME:,} characters. Shorten it. {NO_HEADER}")
        if doubled := [name for name, count in Counter(header).items() if count > 1]:
            raise JobError(f"{file}: two columns are named {doubled[0]!r}. Rename one. {NO_HEADER}")
        spellings = Counter(map(fold, header))
        return [self._settle(name, spellings[fold(name)] > 1, file) for name in header]

    def rename(self, record: dict[str, Any], file: str) -> dict[str, Any]:
        if record.keys() <= self._kept:
            return record
        return dict(zip(self.settle(list(record), file), record.values(), strict=True))

    def _settle(self, name: str, has_twin: bool, file: str) -> str:
        known = self._by_fold.setdefault(fold(name), name)
        if has_twin and name in self._renamed:
            raise JobError(f"{file}: {name!r} and {known!r} are two columns here, and one in earlier rows. Rename one.")
        if has_twin or name == known or name in self._kept:
            self._kept.add(name)
            return name
        self._renamed.add(name)
        return known
