"""One reader per input format."""

from rowmill.runner.readers.base import Reader
from rowmill.runner.readers.csv import CsvReader
from rowmill.runner.readers.images import ImageReader
from rowmill.runner.readers.jsonl import JsonlReader
from rowmill.runner.readers.parquet import ParquetReader

READERS: dict[str, type[Reader]] = {
    "parquet": ParquetReader,
    "jsonl": JsonlReader,
    "csv": CsvReader,
    "images": ImageReader,
}
