"""A part as a file: Parquet, with rowmill's footer in its metadata and a digest over every byte."""

import hashlib
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.schemas.errors import describe
from rowmill.schemas.stored import PartFooter

FOOTER_KEY = b"rowmill"
# A file that is larger is kept on disk.
MAX_BYTES_IN_MEMORY = 32 << 20
_ROW_GROUP_BYTES = 32 << 20
_TAIL_BYTES = 1 << 16
_UNSEALED = "0" * 64


class NotAPartError(ValueError):
    """A sound Parquet file without rowmill's footer."""


class PartWriter:
    """Writes tables into a part, in row groups of a bounded size."""

    def __init__(self, schema: pa.Schema) -> None:
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115  `finish` hands it on.
        # Lists, such as token ids, are smaller without a dictionary, and are written up to three times as fast.
        flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
        # The footer stays out of the Arrow schema, which is the same for all parts.
        self._writer = pq.ParquetWriter(
            self._file, schema, compression="zstd", use_dictionary=flat, write_page_checksum=True
        )
        self._held, self._held_bytes = [pa.Table.from_batches([], schema)], 0

    def add(self, table: pa.Table) -> None:
        if self._held_bytes and self._held_bytes + table.nbytes > _ROW_GROUP_BYTES:
            self._flush()
        self._held.append(table)
        self._held_bytes += table.nbytes

    def finish(self, footer: PartFooter) -> IO[bytes]:
        self._flush()
        file, size = self._file, self._file.tell()
        digests = {"data_bytes": size, "data_digest": _digest_of(file, size), "tail_digest": _UNSEALED}
        self._writer.add_key_value_metadata({FOOTER_KEY: footer.model_copy(update=digests).model_dump_json()})
        self._writer.close()
        file.seek(size)
        tail = file.read()
        file.seek(size)
        file.write(tail.replace(_entry(_UNSEALED), _entry(hashlib.sha256(tail).hexdigest())))
        return file

    def _flush(self) -> None:
        self._writer.write_table(pa.concat_tables(self._held))
        self._held, self._held_bytes = [], 0


def read_footer(stream: IO[bytes], where: str) -> PartFooter:
    """A part's footer. Only the end of the file is read and checked. Raises ValueError if that is damaged."""
    size = stream.seek(0, io.SEEK_END)

    def last(count: int) -> bytes:
        stream.seek(max(0, size - count))
        return stream.read()

    tail = last(_TAIL_BYTES)
    # A Parquet file ends with its metadata, that one's length, and four magic bytes.
    if len(tail) < (length := int.from_bytes(tail[-8:-4], "little") + 12) <= size and tail.endswith(b"PAR1"):
        tail = last(length)
    with _as_damage():
        metadata = pq.read_metadata(pa.BufferReader(tail))
    if FOOTER_KEY not in (metadata.metadata or {}):
        raise NotAPartError("it has lost rowmill's footer, so another program has written it")
    footer = PartFooter.parse(metadata.metadata[FOOTER_KEY], where)
    if footer.tail_digest:
        tail = tail[len(tail) - count :] if (count := size - footer.data_bytes) <= len(tail) else last(count)
        if (
            hashlib.sha256(tail.replace(_entry(footer.tail_digest), _entry(_UNSEALED))).hexdigest()
            != footer.tail_digest
        ):
            raise ValueError("its footer has changed since it was written")
    if footer.rows != metadata.num_rows:
        raise ValueError("its footer counts other rows")
    return footer


class Part:
    """A part whose every byte has been checked. Opening a damaged one raises ValueError."""

    def __init__(self, stream: IO[bytes], where: str) -> None:
        self.footer = read_footer(stream, where)
        if _digest_of(stream, self.footer.data_bytes) != self.footer.data_digest:
            raise ValueError("its content has changed since it was written")
        with _as_damage():
            self._file = pq.ParquetFile(stream, pre_buffer=False)
            self.schema: pa.Schema = self._file.schema_arrow

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """A table for each row group."""
        for index in range(self._file.num_row_groups):
            with _as_damage():
                table = self._file.read_row_group(index, columns, use_threads=False)
            yield table


def read_parquet(data: bytes) -> pa.Table:
    """A small Parquet file's table, read on the calling thread."""
    # One of Arrow's own threads could still hold `data` as Python exits, which aborts the process.
    file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False, page_checksum_verification=True)
    return file.read(use_threads=False)


def read_unchecked_columns(stream: IO[bytes], names: list[str]) -> pa.Table:
    """Some columns of a part, without reading the rest. Only Parquet's own checksums guard them."""
    with _as_damage():
        file = pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
        return file.read(names, use_threads=False)


def _entry(tail_digest: str) -> bytes:
    return f'"tail_digest":"{tail_digest}"'.encode()


def _digest_of(stream: IO[bytes], size: int) -> str:
    content = hashlib.sha256()
    stream.seek(0)
    while size > 0 and (chunk := stream.read(min(size, 1 << 22))):
        content.update(chunk)
        size -= len(chunk)
    return content.hexdigest()


@contextmanager
def _as_damage() -> Iterator[None]:
    """Turn Arrow's errors into ValueError. Some are bare OSErrors; the system's have a number or a subclass."""
    try:
        yield
    except (pa.ArrowException, KeyError, OSError) as error:
        if isinstance(error, OSError) and (type(error) is not OSError or error.errno):
            raise
        raise ValueError(f"it is cut short or damaged ({describe(error)})") from None
