"""JSON Lines. A line that cannot be read is that row's error; an empty line is no row."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import IO, Any, ClassVar

import pyarrow as pa

from rowmill.runner.readers.base import BATCH_ROWS, Values, open_text
from rowmill.runner.readers.records import RecordBatch, Shape, arrow_type, widen_fields
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Input

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# Parquet readers refuse schemas that are much deeper.
_DEEPEST = 32
_decode_start = json.JSONDecoder().raw_decode


class JsonlReader:
    extensions: ClassVar[tuple[str, ...]] = (".jsonl", ".ndjson")
    settings: ClassVar[tuple[str, ...]] = ("encoding",)

    def __init__(self, settings: Input) -> None:
        self._encoding = settings.encoding
        self._fields: dict[str, Shape] = {}

    def read(self, stream: IO[bytes], name: str, columns: Collection[str]) -> Iterator[RecordBatch]:
        # With universal newlines, only CR and LF end a line; U+2028 does not.
        text = open_text(stream, self._encoding, errors="surrogateescape", newline="")
        rows = (_parse(line, number) for number, line in enumerate(text, 1) if line.strip())
        first = True
        while records := list(islice(rows, BATCH_ROWS)):
            if first and all(isinstance(record, RowError) for record in records):
                raise JobError(f"{name}: not JSON Lines ({records[0]}) Write one object a line, or set input.format.")
            first = False
            yield RecordBatch(records)

    def observe(self, batch: RecordBatch) -> None:
        for record in batch.records:
            if not isinstance(record, RowError):
                widen_fields(self._fields, record)

    def schema(self) -> pa.Schema:
        return pa.schema({name: arrow_type(shape) for name, shape in self._fields.items()})


def _parse(line: str, number: int) -> Values:
    # Nearly every line is a shallow object that can hold no surrogate.
    if line[0] == "{" and line.isascii() and "\\u" not in line and line.count("[") + line.count("{") <= _DEEPEST:
        try:
            record, end = _decode_start(line)
            if not line[end:].strip(" \t\r\n"):
                return record
        except ValueError:
            pass  # Explained below.
    if not line.isascii() and _SURROGATE.search(line):
        return RowError("bad_encoding", f"line {number} is not valid UTF-8. Set input.encoding, for example to cp1252.")
    try:
        record = json.loads(line.lstrip("\ufeff"))  # Joined files have a byte-order mark in the middle.
        if line.count("[") + line.count("{") > _DEEPEST and _depth(record) > _DEEPEST:
            raise RecursionError
    except RecursionError:
        return RowError("bad_json", f"line {number} is nested more than {_DEEPEST} deep.")
    except ValueError as error:
        return RowError(
            "bad_json", f"line {number} is not valid JSON: {getattr(error, 'msg', 'a number is too long')}."
        )
    if not isinstance(record, dict):
        return RowError("bad_json", f"line {number} is not a JSON object.")
    if _ESCAPED_SURROGATE.search(line) and _SURROGATE.search(json.dumps(record, ensure_ascii=False)):
        return RowError("bad_encoding", f"line {number} holds half of a surrogate pair.")
    return record


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
