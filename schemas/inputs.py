"""The `input` section: the files to read, and which of their rows to process."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from rowmill.schemas.catalogs import Catalog
from rowmill.schemas.fields import Auto, Count, Name, Names, Natural, Section, StorageSection, unless_auto, wrong

CHUNK_COLUMNS = ("chunk_index", "chunk_start", "chunk_end")
# The keys that say where the files are and how to reach them, and not how they become rows.
ACCESS_KEYS = {"uri", "storage_options", "catalog"}
_CHUNK_TOKENS = 256


class Chunk(Section):
    """Cuts a text into chunks, each a row with `chunk_index`, `chunk_start` and `chunk_end`."""

    column: Name = "text"
    """The column to cut. The chunk takes its place."""
    tokens: Auto | Count = "auto"
    """The maximum tokens of a chunk. `auto` is 256, or fewer if the chunk's whole prompt would not fit the model."""
    overlap: Natural = 0
    """Up to this many tokens of a chunk are repeated at the start of the next."""
    tokenizer: Name | None = None
    """A hub name or folder of the model that counts the tokens. By default the job's own; a server needs one."""

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if self.overlap >= self.max_tokens:
            raise wrong("overlap", f"it must be less than `tokens`, which is {self.max_tokens}. Lower it")
        return self

    @property
    def max_tokens(self) -> int:
        return unless_auto(self.tokens, _CHUNK_TOKENS)


class Input(StorageSection):
    """The rows to process."""

    uri: Annotated[Names, Field(min_length=1)]
    """A file, folder, glob or list of them, on any fsspec file system, or `iceberg://NAMESPACE.TABLE` in `catalog`."""
    format: Literal[
        "auto", "parquet", "delta", "iceberg", "arrow", "jsonl", "json", "csv", "tsv", "xlsx", "text", "documents",
        "openai_batch", "images", "audio",
    ] = "auto"  # fmt: skip
    """`auto` goes by the file extension, and finds Delta and Iceberg. `documents` and `openai_batch` must be named."""
    # Only a job that has a catalogue stores the key.
    catalog: Catalog | None = Field(None, repr=False, exclude_if=lambda catalog: catalog is None)
    """An Iceberg catalogue, as pyiceberg's properties or a name in .pyiceberg.yaml. Credentials are never stored."""
    encoding: Name = "auto"
    """The encoding of a text format. `auto` finds UTF-8, UTF-16 and UTF-32, and guesses any other."""
    delimiter: Auto | Annotated[str, Field(min_length=1, max_length=1)] = "auto"
    """CSV only. `auto` finds a comma, semicolon, tab or bar."""
    quoting: Auto | Literal[False] = "auto"
    """CSV only. `false` takes quotes for ordinary characters, as many tab-separated files need."""
    sheet: Name = "auto"
    """xlsx only: a sheet's name, or its number from 1. `auto` is the only one with data, or with the job's columns."""
    header_row: Auto | Count = "auto"
    """CSV and xlsx: the line of the column names, from 1. `auto` finds it below a title."""
    column_names: Names = ()
    """CSV and xlsx: the names of the columns of a table that has no header."""
    page_images: bool = Field(False, exclude_if=lambda page_images: not page_images)
    """`documents`: adds the column `image`, a picture of each PDF page. A vision-language model is shown it."""
    id_column: Names = ()
    """One or more columns that identify a row, unique and stable. Without it a row's identity is its position."""
    keep_columns: Literal["all"] | Names = "all"
    """The input columns that are copied to the output, with their types."""
    limit: Natural | None = None
    """Process only the first rows: after `where`, and before `chunk`."""
    where: Name | None = None
    """A DuckDB condition, such as `lang = 'en'`. Rows that do not meet it are left out, and counted."""
    chunk: Chunk | None = None
    """Cuts a text into chunks, each a row with `chunk_index`, `chunk_start` and `chunk_end`."""
    error_column: Name | tuple[Name, ...] | None = None
    """Columns of earlier errors. A row that has one fails with `upstream`, and is never sent to the model."""

    @property
    def error_columns(self) -> tuple[str, ...]:
        return (self.error_column,) if isinstance(self.error_column, str) else self.error_column or ()

    @property
    def selects(self) -> bool:
        """Whether `where` or `chunk` makes the job's rows differ from those of the files."""
        return bool(self.where or self.chunk)

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            if name != "auto":
                "".encode(codecs.lookup(name).name)
        except LookupError:
            raise ValueError("no such text encoding. Try utf-8, utf-16 or cp1252") from None
        return name

    @model_validator(mode="after")
    def _check_page_images(self) -> Self:
        if self.page_images and self.format != "documents":
            raise wrong("page_images", "it is for the pages of PDFs. Set input.format: documents, or remove it")
        return self

    @model_validator(mode="after")
    def _check_column_names(self) -> Self:
        if self.column_names and self.header_row != "auto":
            raise wrong("column_names", "it is for a table without a header, and header_row names one. Keep one")
        if len(set(self.column_names)) < len(self.column_names):
            raise wrong("column_names", "a name is given twice. Give each column its own")
        return self
