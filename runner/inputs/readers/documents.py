"""A folder of documents: each text file is a row, in the columns `path` and `text`, and so is each page of a PDF."""

from collections.abc import Collection, Iterator
from itertools import starmap
from typing import IO, Any

from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import Values
from rowmill.runner.inputs.readers.decoding import Coding, has_bad_bytes, text_chunks
from rowmill.runner.inputs.readers.pdf import page_texts
from rowmill.runner.inputs.readers.records import RecordBatch, RecordReader, in_batches
from rowmill.schemas.errors import JobError, RowError

# In a folder, these are skipped and counted. Any other file that holds no text is that row's error.
NOT_TEXT = (
    ".doc", ".docx", ".ppt", ".pptx", ".xls", ".odt", ".epub", ".tar", ".tgz", ".7z", ".mp3", ".mp4", ".wav",
    ".ico", ".woff", ".woff2", ".ttf", ".pyc", ".so", ".exe", ".bin", ".db", ".sqlite", ".safetensors", ".npy",
)  # fmt: skip

_PDF_BYTES = 1 << 30


class DocumentReader(RecordReader):
    """`path` comes with the file's other constants."""

    settings = ("encoding",)

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        path, column = self.names.settle(["path", "text"], name)
        self._fields |= {path: "text", column: "text"}
        if name.partition("?")[0].lower().endswith(".pdf"):
            yield from starmap(RecordBatch, in_batches(self._pages(stream, name, column)))
            return
        chunks, size = [], 0
        row: Values = RowError(
            "bad_encoding", "the bytes are no text in its encoding. Remove it, or set input.encoding."
        )
        try:
            for chunk in text_chunks(stream, name, self._settings.encoding, Coding(), self.notes):
                chunks.append(chunk)
                if (size := size + len(chunk)) > limits.ROW_BYTES:
                    break
        except JobError:
            chunks, size = ["\0"], 0
        if size > limits.ROW_BYTES:
            raise limits.row_too_large(name, "its text")
        text = "".join(chunks).replace("\r\n", "\n").replace("\r", "\n")
        yield RecordBatch([row if "\0" in text or has_bad_bytes(text) else {column: text}], size)

    def _pages(self, stream: IO[bytes], name: str, column: str) -> Iterator[tuple[Values, int]]:
        """Each with its size."""
        (page,) = self.names.settle(["page"], name)
        self._fields |= {page: "int"}
        try:
            if len(data := stream.read(_PDF_BYTES + 1)) > _PDF_BYTES:
                raise RowError("bad_row", f"the PDF has over {_PDF_BYTES >> 30} GiB. Split it.")
            texts = page_texts(data)
        except RowError as error:
            yield error, 0
            return
        for number, text in enumerate(texts, 1):
            without_text = RowError("bad_row", f"page {number} has no text. If it is a scan, run OCR on the file.")
            yield {column: text, page: number} if text.strip() else without_text, len(text)
