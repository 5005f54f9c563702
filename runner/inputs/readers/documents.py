"""Formats in which a file is a row: documents and images."""

from collections.abc import Collection, Iterator
from typing import IO, Any, ClassVar, Literal, Self

import pyarrow as pa

from rowmill.runner.inputs.columns import ColumnNames, fold
from rowmill.runner.inputs.readers import limits
from rowmill.runner.inputs.readers.base import Reader, Values
from rowmill.runner.inputs.readers.pdf import PdfEntry, is_named_pdf, open_pdf, starts_as_pdf
from rowmill.runner.inputs.readers.pdf_cache import TextCache
from rowmill.runner.inputs.readers.pdfium import Pdfium
from rowmill.runner.inputs.readers.records import RecordBatch, RecordReader, blank_row, in_batches
from rowmill.runner.inputs.readers.text import TextFile, has_bad_bytes
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.inputs import Input
from rowmill.schemas.job import Job
from rowmill.schemas.steps import TableJob

# In a folder, these are skipped and counted. Any other file without text gives a row error.
NOT_TEXT = (
    ".doc", ".docx", ".ppt", ".pptx", ".xls", ".odt", ".epub", ".tar", ".tgz", ".7z", ".mp3", ".mp4", ".wav",
    ".ico", ".woff", ".woff2", ".ttf", ".pyc", ".so", ".exe", ".bin", ".db", ".sqlite", ".safetensors", ".npy",
)  # fmt: skip

# The schema metadata of a folder of images.
LISTED = {b"rowmill": b"listed images"}
# The usual size of a page's picture. The scan, which sizes the parts, draws none.
_PICTURE_BYTES = 256 << 10
_WITHOUT_BLANKS = 'To leave blank pages out, set input.where: "text is not null".'
_ONE_ENCODING = "That key applies to every file, so if the others differ, save this one as UTF-8."
PictureUse = Literal["model", "table"] | None


class DocumentReader(RecordReader):
    """A text file is a row, and so is each page of a PDF. The column `path` is added later, as a constant."""

    settings = ("encoding",)
    has_path_column = replays_scan = True

    def __init__(self, settings: Input, names: ColumnNames) -> None:
        super().__init__(settings, names)
        # Without a use for its picture, a page that has no text is an error.
        self._picture_use: PictureUse = None
        self._pdfium, self._cache = Pdfium(), TextCache()
        (self._image,) = names.settle(["image"], "input.page_images")

    @classmethod
    def for_job(cls, job: Job, names: ColumnNames) -> Self:
        reader = cls(job.input, names)
        reader._picture_use = _picture_use(job)
        return reader

    @classmethod
    def version(cls, job: Job) -> list[str]:
        return [use] if (use := _picture_use(job)) else []

    def reads_ahead(self, name: str) -> bool:
        return is_named_pdf(name)

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        path, column = self.names.settle(["path", "text"], name)
        self._shapes |= {path: "text", column: "text"}
        if is_named_pdf(name) or starts_as_pdf(stream):
            yield from self._pages(stream, name, column, self._settings.page_images and self._image in columns, entry)
            return
        # An id may not be null, so among ids a text file is one page.
        page = {self._page_column(name): 1} if "page" in map(fold, self._settings.id_column) else {}
        chunks, size = [], 0
        row: Values = RowError(
            "bad_encoding", "the bytes are no text in its encoding. Remove it, or set input.encoding.", _ONE_ENCODING
        )
        try:
            for chunk in TextFile(stream, name, self._settings.encoding, self.guessed_encodings).chunks():
                chunks.append(chunk)
                if (size := size + len(chunk)) > limits.ROW_BYTES:
                    break
        except JobError:
            chunks, size = ["\0"], 0
        if size > limits.ROW_BYTES:
            raise limits.row_too_large(name, "its text")
        text = "".join(chunks).replace("\r\n", "\n").replace("\r", "\n")
        yield RecordBatch([row if "\0" in text or has_bad_bytes(text) else {column: text} | page], size)

    def schema(self) -> pa.Schema:
        if not self._shapes:  # No file was read.
            self._shapes |= dict.fromkeys(self.names.settle(["path", "text"], "input.uri"), "text")
            self._page_column("input.uri")
        schema = super().schema()
        return schema.append(pa.field(self._image, pa.binary())) if self._settings.page_images else schema

    def observe(self, batch: RecordBatch) -> None:
        """The types are fixed, and `read` has noted the columns."""

    def _page_column(self, name: str) -> str:
        (page,) = self.names.settle(["page"], name)
        self._shapes |= {page: "int"}
        return page

    def _pages(
        self, stream: IO[bytes], name: str, column: str, draws: bool, scanned: PdfEntry | None
    ) -> Iterator[RecordBatch]:
        page = self._page_column(name)
        if scanned and scanned.error:
            yield RecordBatch([RowError("bad_row", scanned.error)], entry=scanned)
            return
        with open_pdf(stream, name, self._pdfium, self._cache) as pdf:
            texts, error, is_cut_off = pdf.text(scanned)
            entry = scanned or PdfEntry(len(texts), error)
            # Earlier releases did not know a PDF by its bytes, so their plans have other rows for one.
            if is_cut_off or not is_named_pdf(name):
                self.may_vary = True
            if error:
                yield RecordBatch([RowError("bad_row", error)], entry=entry)
            elif not (self._settings.page_images or any(map(str.strip, texts))):
                self.guesses.append(f"{name} has no text. A vision model can read a scan, with input.page_images: true")
            picture_bytes = _PICTURE_BYTES if self._settings.page_images else 0
            sizes = ((index, len(texts[index]) + picture_bytes) for index in range(entry.start, len(texts)))
            for indexes, size in in_batches(sizes):
                cells: list[dict[str, Any]] = [{page: index + 1} for index in indexes]
                if draws:
                    cells = [row | {self._image: one} for row, one in zip(cells, pdf.pictures(indexes), strict=True)]
                rows = [self._row(column, texts[index], index, row) for index, row in zip(indexes, cells, strict=True)]
                yield RecordBatch(rows, size, entry._replace(start=indexes[0]))

    def _row(self, column: str, text: str, index: int, cells: dict[str, Any]) -> Values:
        if text.strip():
            return {column: text} | cells
        if self._picture_use:
            # In a table, a null fails any later prompt that needs the text.
            return {column: "" if self._picture_use == "model" else None} | cells
        fix, note = "run OCR on the file", f"Or give a vision model input.page_images: true. {_WITHOUT_BLANKS}"
        if self._settings.page_images:
            fix, note = "give its picture to a vision model, in prompt.image_column", _WITHOUT_BLANKS
        return blank_row(RowError("bad_row", f"page {index + 1} has no text. If it is a scan, {fix}.", note), cells)


def _picture_use(job: Job) -> PictureUse:
    """What becomes of the pictures of pages: the job's model sees them, or its SQL or Python gets them, or neither."""
    if not job.input.page_images:
        return None
    if isinstance(job, TableJob):
        return "table"
    # A fallback shares the job's rows, and may be for a model that takes no images.
    columns = [(entry.prompt or {}).get("image_column", "image") for entry in job.errors.fallback]
    columns.append(job.prompt.image_column or job.task.image_column)
    return "model" if all(fold(column or "") == "image" for column in columns) else None


class ImageReader(Reader):
    """An image file is a row, whose only column `image` holds its URI."""

    extensions: ClassVar[tuple[str, ...]] = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
    column = "image"
    lists_files = True

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        yield RecordBatch([{self.column: name}])

    def schema(self) -> pa.Schema:
        return pa.schema({self.column: pa.string()}, LISTED)
