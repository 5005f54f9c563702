"""Reads one input file, and notices if it changes meanwhile."""

import math
import posixpath
import time
from collections.abc import Collection, Generator, Iterator
from typing import Any

from rowmill.backends.filesystems import storage_error
from rowmill.runner.inputs.listing import InputFile
from rowmill.runner.inputs.outputs import check_part
from rowmill.runner.inputs.readers.arrow import ParquetReader
from rowmill.runner.inputs.readers.base import Batch, Reader
from rowmill.runner.inputs.readers.compression import open_plain
from rowmill.runner.inputs.readers.images import ImageReader
from rowmill.schemas.errors import RunError

_CHECK_SECONDS = 5.0


def read_file(
    file: InputFile, constants: dict[str, Any], reader: Reader, columns: Collection[str], entry: Any = None
) -> Generator[Batch, None, None]:
    """`constants` are the columns that its folders give it."""
    name, is_image = file.name, isinstance(reader, ImageReader)
    # It becomes part of a row's key, so it stays the same when the input is moved.
    short_name = posixpath.join(*file.folders, posixpath.basename(name).partition("?")[0])
    try:
        with (
            file.open() if is_image else open_plain(file.open, name, file.plain_path.endswith(".zip"), reader.seeks)
        ) as stream:
            checked = time.monotonic() if is_image else -math.inf
            if isinstance(reader, ParquetReader) and file.member:
                batches: Iterator[Batch] = reader.read_member(stream, name, columns, entry, file.member.view)
            else:
                batches = reader.read(stream, name, columns, entry)
            for batch in batches:
                # Rows of a file that is being rewritten should not be paid for.
                if time.monotonic() - checked > _CHECK_SECONDS:
                    checked = time.monotonic()
                    if file.has_changed():
                        raise changed(name)
                yield batch.in_file(short_name, reader.names.rename(constants, name))
    except RunError:
        raise
    except Exception as error:
        if not isinstance(error, PermissionError) and file.has_changed():
            raise changed(name) from None
        raise storage_error("input.uri", f"read {name}", error) from None


def check_file(file: InputFile) -> None:
    """For a part of another job's output."""
    try:
        with file.open() as stream:
            check_part(stream, file.name)
    except Exception as error:
        raise storage_error("input.uri", f"read {file.name}", error) from None


def changed(what: str) -> RunError:
    return RunError(f"{what} changed while the job was reading it. Run the command again; finished rows are reused.")
