"""JSON Lines, JSON arrays and OpenAI Batch files. A broken line is a row error, and an empty line is no row."""

import json
import posixpath
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice, starmap
from typing import IO, Any, ClassVar

import pyarrow as pa

from rowmill.runner.inputs.column_types import fit
from rowmill.runner.inputs.columns import fold
from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import BATCH_ROWS, Values
from rowmill.runner.inputs.readers.limits import MAX_DEPTH
from rowmill.runner.inputs.readers.records import (
    RecordBatch,
    RecordReader,
    bad_encoding,
    in_batches,
)
from rowmill.runner.inputs.readers.text import TextFile, has_bad_bytes, line_batches
from rowmill.schemas.errors import JobError, RowError

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_BATCH_COLUMNS = ("custom_id", "method", "url", "body")
_SPACE = re.compile(r"\s*")
_LEADING_COMMENTS = re.compile(r"(?:\s*+(?:(?://|#)[^\r\n]*+[\r\n]|/\*.*?\*/))++", re.DOTALL)


class JsonlReader(RecordReader):
    """JSON Lines, or a JSON array under the wrong extension: the first characters decide."""

    extensions: ClassVar[tuple[str, ...]] = (".jsonl", ".ndjson")
    settings = ("encoding",)

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        file = TextFile(stream, name, self._settings.encoding, self.guessed_encodings, entry)
        file.drop_code_fence()
        if not entry and (comments := _LEADING_COMMENTS.match(file.first_chunk)):
            file.drop_start(comments.end())
            self.guesses.append(f"{name} starts with a comment, which is skipped")
        start = "" if entry else file.first_chunk.lstrip()
        nans: list[int] = []
        # Python writes a frame's missing values as NaN, and pandas reads them back as missing.
        decoder = json.JSONDecoder(parse_constant=lambda word: nans.append(1) if word == "NaN" else float(word))
        if self._is_document(start):
            rows = _Document(file.chunks(), name, decoder).rows()
            batches: Iterator[RecordBatch] = starmap(RecordBatch, in_batches(rows))
        else:
            batches = line_batches(file.blocks(","), partial(_parse, decoder))
        if start.startswith("{"):
            batches = self._unless_frame(batches, name)
        rename = self.names.rename
        refusal = "not JSON Lines ({}) Write one object a line, or set input.format."
        for batch in batches if entry else _unless_all_bad(batches, name, refusal):
            self.notices["nan_values", posixpath.basename(name)] += len(nans)
            nans.clear()
            yield replace(batch, records=[r if isinstance(r, RowError) else rename(r, name) for r in batch.records])

    def _is_document(self, start: str) -> bool:
        return re.match(r"\[\s*(\{|\"|\]\s*\Z)|\{\s*\n\s+\"", start) is not None

    def _unless_frame(self, batches: Iterator[RecordBatch], name: str) -> Iterator[RecordBatch]:
        return batches


class JsonReader(JsonlReader):
    """A `.json` file: an array, JSON Lines, or one object that pandas wrote for a whole frame."""

    extensions = (".json",)

    def _is_document(self, start: str) -> bool:
        return start.startswith("[") or super()._is_document(start)

    def _unless_frame(self, batches: Iterator[RecordBatch], name: str) -> Iterator[RecordBatch]:
        first = list(islice(batches, 2))
        if sum(map(len, first)) == 1 and isinstance(only := first[0].records[0], dict):
            if (rows := _rows_of_frame(only)) is not None:
                size = first[0].size // max(1, len(rows))
                return starmap(RecordBatch, in_batches((row, size) for row in rows))
            is_row = any(isinstance(cell, str) and fold(key) in self.names.hints for key, cell in only.items())
            if _looks_like_table(only) and not is_row:
                raise JobError(
                    f"{name}: its one object may be a row or a whole table. Save the rows as a list, as "
                    'orient="records" does; if it is one row, put [ and ] around it.'
                )
        return chain(first, batches)


class OpenAiBatchReader(JsonlReader):
    """An OpenAI Batch file. A body stays JSON text, so that one line's parameters never change another's types."""

    extensions = ()

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        lines = super().read(stream, name, columns, entry)
        batches = (replace(batch, records=list(map(_request, batch.records))) for batch in lines)
        refusal = "not an OpenAI Batch file. Give each line custom_id, method, url and body, or remove input.format."
        return batches if entry else _unless_all_bad(batches, name, refusal)

    def schema(self) -> pa.Schema:
        others = [field for field in super().schema() if field.name not in _BATCH_COLUMNS]
        return pa.schema([*(pa.field(name, pa.string()) for name in _BATCH_COLUMNS), *others])


def _request(record: Values) -> Values:
    if isinstance(record, RowError):
        return record
    if type(record.get("custom_id")) not in (str, int) or record["custom_id"] == "":
        return RowError("bad_request", "the line has no custom_id.")
    return record | {name: fit(record.get(name), pa.string()) for name in _BATCH_COLUMNS}


def _unless_all_bad(batches: Iterator[RecordBatch], name: str, refusal: str) -> Iterator[RecordBatch]:
    """Refuse a file whose first rows are all errors, as being in another format. `refusal` may quote the first."""
    held: list[RecordBatch] = []
    for batch in batches:
        held.append(batch)
        if not all(isinstance(record, RowError) for record in batch.records):
            yield from chain(held, batches)
            return
        if sum(map(len, held)) >= BATCH_ROWS:
            break
    if held:
        raise JobError(f"{name}: {refusal.format(held[0].records[0])}")


def _parse(decoder: json.JSONDecoder, line: str, number: int) -> Values:
    # The fast path: a shallow ASCII object, which needs none of the checks below.
    if line[0] == "{" and line.isascii() and "\\u" not in line and line.count("[") + line.count("{") <= MAX_DEPTH:
        try:
            record, end = decoder.raw_decode(line)
            if not line[end:].strip(" \t\r\n"):
                return record
        except ValueError:
            pass  # The slow path gives the reason.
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
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_deeper(record, MAX_DEPTH):
        return _too_deep(number)
    if _ESCAPED_SURROGATE.search(text) and has_bad_bytes(json.dumps(record, ensure_ascii=False)):
        return RowError("bad_encoding", f"line {number} holds half of a surrogate pair.")
    return record


def _too_deep(number: int) -> RowError:
    return RowError("bad_json", f"line {number} is nested more than {MAX_DEPTH} deep.")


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

    After a syntax error nothing says where the next row starts, so the whole file is refused.
    """

    def __init__(self, chunks: Iterator[str], name: str, decoder: json.JSONDecoder) -> None:
        self._chunks, self._name, self._decoder = chunks, name, decoder
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[tuple[Values, int]]:
        """The rows, each with the length of its text."""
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
                raise self._refusal(self._line, f"it is nested more than {MAX_DEPTH} deep") from None
            except ValueError as error:
                offset = getattr(error, "pos", self._at)
                line = self._line + self._text.count("\n", self._at, offset)
                maybe_cut = offset > len(self._text) - 16 or _reason(error).startswith("Unterminated")
                if not (maybe_cut and self._read_more()):
                    raise self._refusal(line, _reason(error)) from None
        line, text = self._line, self._advance(end)
        return _checked({"text": value} if isinstance(value, str) else value, text, line), len(text)

    def _read_more(self) -> bool:
        """Double the buffer, so that a long row is parsed only a few times. False at the end of the file."""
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
        is_next = self._peek() == character
        self._at += is_next
        return is_next

    def _advance(self, end: int) -> str:
        passed, self._at = self._text[self._at : end], end
        self._line += passed.count("\n")
        return passed

    def _refusal(self, line: int, reason: str) -> JobError:
        return JobError(f"{self._name}: line {line:,} is not valid JSON: {reason}. Mend it, or copy the file again.")


def _rows_of_frame(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of an object in one of the layouts of pandas' `to_json`. None if it may as well be one row."""
    match document:
        case {"schema": {"fields": list()}, "data": list(rows)} if len(document) == 2 and _all_are(dict, rows):
            return rows
        case {"columns": list(names), "data": list(rows)} if document.keys() <= {"columns", "index", "data"}:
            fits = _all_are(list, rows) and all(len(row) == len(names) for row in rows)
            return [dict(zip(map(str, names), row, strict=True)) for row in rows] if fits else None
    if document and all(map(_is_numbered, document.values())):
        index = dict.fromkeys(at for column in document.values() for at in column)
        return [{name: column.get(at) for name, column in document.items()} for at in index]
    return (
        list(document.values())
        if document and _is_numbered(document) and _all_are(dict, list(document.values()))
        else None
    )


def _looks_like_table(document: dict[str, Any]) -> bool:
    """Whether an object may hold columns keyed by an index, columns as lists, or a list of rows."""
    values = list(document.values())
    if any(_is_numbered(value) and len(value) > 1 for value in values):
        return True
    if values and _all_are(dict, values) and all(value.keys() == values[0].keys() for value in values):
        return len(values[0]) > 1
    if values and _all_are(list, values) and len(set(map(len, values))) == 1 and _all_are(str, values[0]):
        return len(values[0]) > 1
    return any(isinstance(document.get(name), list) for name in ("data", "rows", "records"))


def _all_are(kind: type, values: list[Any]) -> bool:
    return all(isinstance(value, kind) for value in values)


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and all(key.removeprefix("-").isdecimal() for key in value)
