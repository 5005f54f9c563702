"""A folder of recordings."""

import pyarrow as pa

from rowmill.runner.inputs.readers.documents import ImageReader


class AudioReader(ImageReader):
    """An audio file is a row, whose column `audio` holds its URI. The column `path` is added as a constant."""

    extensions = (".wav", ".flac", ".mp3", ".m4a", ".ogg", ".oga", ".opus")
    column = "audio"
    has_path_column = True

    def schema(self) -> pa.Schema:
        return super().schema().append(pa.field("path", pa.string()))
