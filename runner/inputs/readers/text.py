"""Plain text: each line that is not blank is a row, in the column `text`."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import IO

from rowmill.runner.inputs.readers.decoding import has_bad_bytes, split_lines, text_chunks
from rowmill.runner.inputs.readers.records import RecordBatch, RecordReader, bad_encoding, in_batches


class TextReader(RecordReader):
    extensions = (".txt", ".text")
    settings = ("encoding",)

    def read(self, stream: IO[bytes], name: str, columns: Collection[str]) -> Iterator[RecordBatch]:
        (column,) = self._names.settle(["text"], name)
        self._fields[column] = "text"
        lines = chain.from_iterable(split_lines(text_chunks(stream, name, self._settings.encoding, self.notes), name))
        rows = (
            bad_encoding(number) if has_bad_bytes(line) else {column: line.rstrip("\r\n")}
            for number, line in enumerate(lines, 1)
            if not line.isspace()
        )
        return map(RecordBatch, in_batches(rows))
