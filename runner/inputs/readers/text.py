"""Plain text: each line that is not blank is a row, in the column `text`."""

from collections.abc import Collection, Iterator
from typing import IO, Any

from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.inputs.readers.decoding import has_bad_bytes
from rowmill.runner.inputs.readers.lines import TextFile
from rowmill.runner.inputs.readers.records import RecordBatch, RecordReader, bad_encoding, line_batches


class TextReader(RecordReader):
    extensions = (".txt", ".text")
    settings = ("encoding",)

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        (column,) = self.names.settle(["text"], name)
        self._fields[column] = "text"

        def row(line: str, number: int) -> Values:
            return bad_encoding(number) if has_bad_bytes(line) else {column: line.rstrip("\r\n")}

        return line_batches(TextFile(stream, name, self._settings, self.notes, entry).blocks(), row)
