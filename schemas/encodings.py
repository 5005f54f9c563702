"""Turns the bytes of a text file into text, in the encodings that `input.encoding: auto` takes."""

import math
import re

# By preference. Short UTF-8 such as `£5` scores worse than its misreading, so the order counts before the score.
_ENCODINGS = ["utf_8", "cp1252"]
_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_WIDE_START = re.compile(rb"\xff\xfe|\xfe\xff|[^\0]{0,1023}\0")
# The first line that is not ASCII, up to the end of a character. A bad byte further on then spoils only its row.
_SAMPLE = re.compile(rb"[\x80-\xff][^\r\n]{0,1000}[\x80-\xbf]{0,3}|\Z")
# charset-normalizer's score for garbled text. Other scripts that are read as Windows-1252 mostly exceed this.
_MAX_CHAOS = 0.5


def detect_encoding(data: bytes) -> str | None:
    """The name of the codec for text that begins with `data`, or None if it has none of the encodings we take."""
    from charset_normalizer import from_bytes

    if not (is_wide := bool(_WIDE_START.match(data))):
        line = next(_SAMPLE.finditer(data))
        data = data[max(0, line.start() - 16) : line.end()]
    encodings = _ENCODINGS + _WIDE_ENCODINGS * is_wide
    matches = from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    best = matches.best() if is_wide else min(matches, key=lambda m: encodings.index(m.encoding), default=None)
    return best.encoding if best and (best.encoding != "cp1252" or best.chaos < _MAX_CHAOS) else None


def decode(data: bytes, name: str) -> str:
    """The text of a small file. Raises UnicodeDecodeError if it has none of the encodings we take."""
    if (encoding := "utf_8" if data.isascii() and b"\0" not in data else detect_encoding(data)) == "cp1252":
        from loguru import logger

        logger.warning("{} is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.", name)
    return data.decode(encoding or "utf_8").removeprefix("\ufeff")


def without_code_fence(text: str) -> str:
    """`text` without a Markdown code fence around it. The fence's lines are left empty, to keep line numbers."""
    opening = re.match(r"(\s*)```\w*[ \t]*(?=[\r\n])", text)
    if not opening or not text.rstrip().endswith(("\n```", "\r```")):
        return text
    return opening[1] + text.rstrip()[opening.end() : -3]
