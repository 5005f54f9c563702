"""One reader per input format."""

from rowmill.runner.inputs.readers.arrow import ArrowReader, ParquetReader
from rowmill.runner.inputs.readers.audio import AudioReader
from rowmill.runner.inputs.readers.base import Reader
from rowmill.runner.inputs.readers.csv import CsvReader, TsvReader
from rowmill.runner.inputs.readers.documents import DocumentReader, ImageReader
from rowmill.runner.inputs.readers.json import JsonlReader, JsonReader, OpenAiBatchReader
from rowmill.runner.inputs.readers.text import TextReader
from rowmill.runner.inputs.readers.xlsx import XlsxReader

READERS: dict[str, type[Reader]] = {
    "parquet": ParquetReader,
    "delta": ParquetReader,
    "iceberg": ParquetReader,
    "arrow": ArrowReader,
    "jsonl": JsonlReader,
    "json": JsonReader,
    "csv": CsvReader,
    "tsv": TsvReader,
    "xlsx": XlsxReader,
    "text": TextReader,
    "documents": DocumentReader,
    "openai_batch": OpenAiBatchReader,
    "images": ImageReader,
    "audio": AudioReader,
}
LISTINGS = tuple(name for name, reader in READERS.items() if reader.lists_files)
