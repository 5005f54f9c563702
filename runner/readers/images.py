"""A folder of images: each file is a row, whose one column `image` says where it is."""

from collections.abc import Collection, Iterator
from typing import IO, Any, ClassVar

import pyarrow as pa

from rowmill.runner.readers.records import RecordBatch
from rowmill.schemas.job import Input

LISTED = {b"rowmill": b"listed images"}


class ImageReader:
    extensions: ClassVar[tuple[str, ...]] = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
    settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Input) -> None:
        pass

    def read(self, stream: IO[bytes], name: str, columns: Collection[str]) -> Iterator[RecordBatch]:
        yield RecordBatch([{"image": name}])

    def observe(self, batch: Any) -> None:
        """Every row has the same column."""

    def schema(self) -> pa.Schema:
        return pa.schema({"image": pa.string()}, LISTED)
