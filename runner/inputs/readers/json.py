"""JSON Lines and JSON arrays. A line that cannot be read is that row's error; an empty line is no row."""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice, starmap
from typing import IO, Any, ClassVar

from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.inputs.readers.decoding import has_bad_bytes
from rowmill.runner.inputs.readers.frames import looks_like_table, rows_of_frame
from rowmill.runner.inputs.readers.limits import DEEPEST
from rowmill.runner.inputs.readers.lines import TextFile
from rowmill.runner.inputs.readers.names import fold
from rowmill.runner.inputs.readers.records import (
    RecordBatch,
    RecordReader,
    bad_encoding,
    in_batches,
    line_batches,
    unless_all_bad,
)
from rowmill.schemas.errors import JobError, RowError

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SPACE = re.compile(r"\s*")
_LEADING_COMMENTS = re.compile(r"(?:\s*+(?:(?://|#)[^\r\n]*+[\r\n]|/\*.*?\*/))++", re.DOTALL)


class JsonlReader(RecordReader):
    """Either extension may hold either form, so the first characters decide."""

    extensions: ClassVar[tuple[str, ...]] = (".jsonl", ".ndjson")
    settings = ("encoding",)

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        file = TextFile(stream, name, self._settings, self.notes, entry)
        file.drop_code_fence()
        if not entry and (comments := _LEADING_COMMENTS.match(file.first_chunk)):
            file.drop_start(comments.end())
            self.notes.append(f"{name} starts with a comment, which is skipped")
        start = "" if entry else file.first_chunk.lstrip()
        missing: list[int] = []
        decoder = _decoder(partial(missing.append, 1))
        if self._is_document(start):
            rows = _Document(file.chunks(), name, decoder).rows()
            batches: Iterator[RecordBatch] = starmap(RecordBatch, in_batches(rows))
        else:
            batches = line_batches(file.blocks(","), partial(_parse, decoder))
        if start.startswith("{"):
            batches = self._unless_frame(batches, name)
        rename = self.names.rename
        for batch in batches if entry else unless_all_bad(batches, partial(_not_json, name)):
            self.noted["nan_values", posixpath.basename(name)] += len(missing)
            missing.clear()
            yield replace(batch, records=[r if isinstance(r, RowError) else rename(r, name) for r in batch.records])

    def _is_document(self, start: str) -> bool:
        return re.match(r"\[\s*(\{|\"|\]\s*\Z)|\{\s*\n\s+\"", start) is not None

    def _unless_frame(self, batches: Iterator[RecordBatch], name: str) -> Iterator[RecordBatch]:
        return batches


class JsonReader(JsonlReader):
    extensions = (".json",)

    def _is_document(self, start: str) -> bool:
        return start.startswith("[") or super()._is_document(start)

    def _unless_frame(self, batches: Iterator[RecordBatch], name: str) -> Iterator[RecordBatch]:
        first = list(islice(batches, 2))
        if sum(map(len, first)) == 1 and isinstance(only := first[0].records[0], dict):
            if (rows := rows_of_frame(only)) is not None:
                size = first[0].size // max(1, len(rows))
                return starmap(RecordBatch, in_batches((row, size) for row in rows))
            is_row = any(isinstance(cell, str) and fold(key) in self.names.hints for key, cell in only.items())
            if looks_like_table(only) and not is_row:
                raise JobError(
                    f"{name}: its one object may be a row or a whole table. Save the rows as a list, as "
                    'orient="records" does; if it is one row, put [ and ] around it.'
                )
        return chain(first, batches)


def _decoder(on_nan: Callable[[], None]) -> json.JSONDecoder:
    """Python writes a frame's missing values as NaN, and pandas reads them back as missing."""
    return json.JSONDecoder(parse_constant=lambda word: on_nan() if word == "NaN" else float(word))


def _not_json(name: str, first: Values) -> JobError:
    return JobError(f"{name}: not JSON Lines ({first}) Write one object a line, or set input.format.")


def _parse(decoder: json.JSONDecoder, line: str, number: int) -> Values:
    # Nearly every line is a shallow object that can hold no surrogate.
    if line[0] == "{" and line.isascii() and "\\u" not in line and line.count("[") + line.count("{") <= DEEPEST:
        try:
            record, end = decoder.raw_decode(line)
            if not line[end:].strip(" \t\r\n"):
                return record
        except ValueError:
            pass  # Explained below.
    try:
        record = decoder.decode(line.lstrip("\ufeff"))  # Joined files have a byte-order mark in the middle.
    except RecursionError:
        return _too_deep(number)
    except ValueError as error:
        return RowError("bad_json", f"line {number} is not valid JSON: {_reason(error)}.")
    return _checked(record, line, number)


def _checked(record: Any, text: str, number: int) -> Values:
    if has_bad_bytes(text):
        return bad_encoding(number)
    if not isinstance(record, dict):
        return RowError("bad_json", f"line {number} is not a JSON object.")
    if text.count("[") + text.count("{") > DEEPEST and _is_deeper(record, DEEPEST):
        return _too_deep(number)
    if _ESCAPED_SURROGATE.search(text) and has_bad_bytes(json.dumps(record, ensure_ascii=False)):
        return RowError("bad_encoding", f"line {number} holds half of a surrogate pair.")
    return record


def _too_deep(number: int) -> RowError:
    return RowError("bad_json", f"line {number} is nested more than {DEEPEST} deep.")


def _reason(error: ValueError) -> str:
    """Some of Python's messages end in "at", before the position."""
    return getattr(error, "msg", "a number is too long").removesuffix(" at").removesuffix(" starting")


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(item, levels - 1) for item in items)


class _Document:
    """The items of an array, or indented objects one after another, read a chunk at a time.

    After a syntax error nothing says where the next row starts, so that refuses the file.
    """

    def __init__(self, chunks: Iterator[str], name: str, decoder: json.JSONDecoder) -> None:
        self._chunks, self._name, self._decoder = chunks, name, decoder
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[tuple[Values, int]]:
        """Each with the length of its text."""
        while self._peek():
            if not self._take("["):
                yield self._row()
                continue
            while not self._take("]"):
                yield self._row()
                if not self._take(",") and self._peek() != "]":
                    raise self._refusal(self._line, "a comma or ] is missing")

    def _row(self) -> tuple[Values, int]:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                # A number at the end of a chunk may go on in the next.
                if end < len(self._text) or not self._read_more():
                    break
            except RecursionError:
                raise self._refusal(self._line, f"it is nested more than {DEEPEST} deep") from None
            except ValueError as error:
                place = getattr(error, "pos", self._at)
                line = self._line + self._text.count("\n", self._at, place)
                maybe_cut = place > len(self._text) - 16 or _reason(error).startswith("Unterminated")
                if not (maybe_cut and self._read_more()):
                    raise self._refusal(line, _reason(error)) from None
        line, text = self._line, self._advance(end)
        return _checked({"text": value} if isinstance(value, str) else value, text, line), len(text)

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long row is parsed only a few times."""
        pieces = [self._text[self._at :]]
        if len(pieces[0]) > limits.ROW_BYTES:
            raise limits.row_too_large(self._name, f"the value at line {self._line:,}")
        limits.check_values(pieces[0], ",", self._name, self._line)
        for chunk in self._chunks:
            pieces.append(chunk)
            if sum(map(len, pieces)) > min(2 * len(pieces[0]), limits.ROW_BYTES):
                break
        if any(pieces[1:]):
            self._text, self._at = "".join(pieces), 0
        return any(pieces[1:])

    def _peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _advance(self, end: int) -> str:
        passed, self._at = self._text[self._at : end], end
        self._line += passed.count("\n")
        return passed

    def _refusal(self, line: int, reason: str) -> JobError:
        return JobError(f"{self._name}: line {line:,} is not valid JSON: {reason}. Mend it, or copy the file again.")
