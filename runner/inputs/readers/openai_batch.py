"""OpenAI Batch files. A request's body stays JSON text, so that no line's parameters affect another's."""

import json
from collections.abc import Collection, Iterator
from typing import IO, Any

import pyarrow as pa

from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.inputs.readers.json import JsonlReader
from rowmill.runner.inputs.readers.records import RecordBatch
from rowmill.schemas.errors import JobError, RowError

COLUMNS = ("custom_id", "method", "url", "body")


class OpenAiBatchReader(JsonlReader):
    extensions = ()

    def read(self, stream: IO[bytes], name: str, columns: Collection[str]) -> Iterator[RecordBatch]:
        for index, batch in enumerate(super().read(stream, name, columns)):
            requests = list(map(_request, batch.records))
            if not index and all(isinstance(request, RowError) for request in requests):
                raise JobError(
                    f"{name}: not an OpenAI Batch file. Give each line custom_id, method, url and body, "
                    "or remove input.format."
                )
            yield RecordBatch(requests)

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
