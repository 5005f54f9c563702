"""OpenAI Batch files. A request's body stays JSON text, so that no line's parameters affect another's."""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import IO, Any

import pyarrow as pa

from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.inputs.readers.json import JsonlReader
from rowmill.runner.inputs.readers.records import RecordBatch, unless_all_bad
from rowmill.schemas.errors import JobError, RowError

COLUMNS = ("custom_id", "method", "url", "body")


class OpenAiBatchReader(JsonlReader):
    extensions = ()

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        def refusal(_: Values) -> JobError:
            return JobError(
                f"{name}: not an OpenAI Batch file. Give each line custom_id, method, url and body, "
                "or remove input.format."
            )

        lines = super().read(stream, name, columns, entry)
        batches = (replace(batch, records=list(map(_request, batch.records))) for batch in lines)
        return batches if entry else unless_all_bad(batches, refusal)

    def schema(self) -> pa.Schema:
        others = [field for field in super().schema() if field.name not in COLUMNS]
        return pa.schema([*(pa.field(name, pa.string()) for name in COLUMNS), *others])


def _request(record: Values) -> Values:
    if isinstance(record, RowError):
        return record
    if type(record.get("custom_id")) not in (str, int) or record["custom_id"] == "":
        return RowError("bad_request", "the line has no custom_id.")
    return record | {name: _as_text(record.get(name)) for name in COLUMNS}


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
