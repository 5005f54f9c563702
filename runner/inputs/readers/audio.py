"""A folder of recordings."""

from rowmill.runner.inputs.readers.documents import ImageReader


class AudioReader(ImageReader):
    """An audio file is a row, whose only column `audio` holds its URI."""

    extensions = (".wav", ".flac", ".mp3", ".m4a", ".ogg", ".oga", ".opus")
    column = "audio"
