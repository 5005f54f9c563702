"""Formats in which a file is a row: documents and images."""

import threading
from collections.abc import Collection, Iterator
from itertools import starmap
from typing import IO, Any

import pyarrow as pa

from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import Reader, Values
from rowmill.runner.inputs.readers.records import RecordBatch, RecordReader, in_batches
from rowmill.runner.inputs.readers.text import TextFile, has_bad_bytes
from rowmill.schemas.errors import JobError, RowError, describe

# In a folder, these are skipped and counted. Any other file without text gives a row error.
NOT_TEXT = (
    ".doc", ".docx", ".ppt", ".pptx", ".xls", ".odt", ".epub", ".tar", ".tgz", ".7z", ".mp3", ".mp4", ".wav",
    ".ico", ".woff", ".woff2", ".ttf", ".pyc", ".so", ".exe", ".bin", ".db", ".sqlite", ".safetensors", ".npy",
)  # fmt: skip

# The schema metadata of a folder of images.
LISTED = {b"rowmill": b"listed images"}
_PDF_BYTES = 1 << 30
# PDFium is not thread-safe.
_PDF_LOCK = threading.Lock()


class DocumentReader(RecordReader):
    """A text file is a row, and so is each page of a PDF. The column `path` is added later, as a constant."""

    settings = ("encoding",)

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        path, column = self.names.settle(["path", "text"], name)
        self._shapes |= {path: "text", column: "text"}
        if name.partition("?")[0].lower().endswith(".pdf"):
            yield from starmap(RecordBatch, in_batches(self._pages(stream, name, column)))
            return
        chunks, size = [], 0
        row: Values = RowError(
            "bad_encoding", "the bytes are no text in its encoding. Remove it, or set input.encoding."
        )
        try:
            for chunk in TextFile(stream, name, self._settings.encoding, self.notices).chunks():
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
        """The row of each page, with its size."""
        import pypdfium2

        (page,) = self.names.settle(["page"], name)
        self._shapes |= {page: "int"}
        texts: list[str] = []
        if len(data := stream.read(_PDF_BYTES + 1)) > _PDF_BYTES:
            yield RowError("bad_row", f"the PDF has over {_PDF_BYTES >> 30} GiB. Split it."), 0
            return
        try:
            with _PDF_LOCK, pypdfium2.PdfDocument(data) as pdf:
                texts = [pdf_page.get_textpage().get_text_bounded().replace("\r\n", "\n") for pdf_page in pdf]
        except pypdfium2.PdfiumError as error:
            yield RowError("bad_row", f"the PDF cannot be read: {describe(error)}. Mend or decrypt it."), 0
        for number, text in enumerate(texts, 1):
            without_text = RowError("bad_row", f"page {number} has no text. If it is a scan, run OCR on the file.")
            yield {column: text, page: number} if text.strip() else without_text, len(text)


class ImageReader(Reader):
    """An image file is a row, whose only column `image` holds its URI."""

    extensions = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        yield RecordBatch([{"image": name}])

    def schema(self) -> pa.Schema:
        return pa.schema({"image": pa.string()}, LISTED)
