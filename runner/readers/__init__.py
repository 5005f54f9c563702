"""One reader per input format."""

from rowmill.runner.readers.arrow import ArrowReader, ParquetReader
from rowmill.runner.readers.base import Reader
from rowmill.runner.readers.csv import CsvReader, TsvReader
from rowmill.runner.readers.images import ImageReader
from rowmill.runner.readers.json import JsonlReader, JsonReader
from rowmill.runner.readers.openai_batch import OpenAiBatchReader
from rowmill.runner.readers.text import TextReader
from rowmill.runner.readers.xlsx import XlsxReader

READERS: dict[str, type[Reader]] = {
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "jsonl": JsonlReader,
    "json": JsonReader,
    "csv": CsvReader,
    "tsv": TsvReader,
    "xlsx": XlsxReader,
    "text": TextReader,
    "openai_batch": OpenAiBatchReader,
    "images": ImageReader,
}
