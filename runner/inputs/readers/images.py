"""A folder of images: each file is a row, whose one column `image` says where it is."""

from collections.abc import Collection, Iterator
from typing import IO, Any

import pyarrow as pa

from rowmill.runner.inputs.readers.base import Reader
from rowmill.runner.inputs.readers.records import RecordBatch

LISTED = {b"rowmill": b"listed images"}


class ImageReader(Reader):
    extensions = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")

    def read(self, stream: IO[bytes], name: str, columns: Collection[str], entry: Any = None) -> Iterator[RecordBatch]:
        yield RecordBatch([{"image": name}])

    def schema(self) -> pa.Schema:
        return pa.schema({"image": pa.string()}, LISTED)
