"""Turns the bytes of a text file into text, where the job names no encoding."""

import codecs
import math
import re

WESTERN = "cp1252"
# charset-normalizer tries the first two only after a byte-order mark.
_ENCODINGS = ["utf_16", "utf_32", "utf_8", WESTERN]
# Without a zero byte, a few words in any encoding can pass for Chinese in these.
_UNMARKED = ["utf_16_le", "utf_16_be"]
# How garbled a reading without such a mark may look. The library's default of 0.2 refuses a table of prices,
# and 0.6 lets a short Russian text pass.
_MAX_CHAOS = 0.5
# The library averages over its sample, so long runs of ASCII are left out. Steps of four bytes keep UTF-16 and UTF-32
# aligned, and the sample does not end within a surrogate pair.
_ASCII_RUN = re.compile(rb"(?<=[\t-~]{6})(?:[\t-~]{4})+(?=[\t-~]{6})")
_SAMPLE = re.compile(rb"(?:.{4}){256,}?(?<=[^\xd8-\xdb]{2})|.*", re.DOTALL)


def detect_encoding(data: bytes) -> str | None:
    """The codec of text that begins with `data`: a UTF or Windows-1252. None if it looks garbled in each."""
    if data.startswith(codecs.BOM_UTF8) or _is_mostly_utf8(data):
        return "utf-8"
    from charset_normalizer import from_bytes

    sample = next(_SAMPLE.finditer(_ASCII_RUN.sub(b"", data)))[0]
    encodings = _ENCODINGS + _UNMARKED if b"\0" in sample else _ENCODINGS
    best = from_bytes(sample, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False).best()
    return codecs.lookup(best.encoding).name if best and (best.bom or best.chaos <= _MAX_CHAOS) else None


def _is_mostly_utf8(data: bytes) -> bool:
    """Whether the bad and zero bytes are no more than the sound characters outside ASCII.

    The library rules out UTF-8 for one bad byte, and would garble every row where only one should fail.
    """
    sound = data.decode(errors="ignore")
    bad = len(data.decode(errors="replace")) - len(sound) + data.count(0)
    return bad <= len(sound) - len(sound.encode("ascii", "ignore"))


def decode(data: bytes, name: str) -> str:
    """The text of a job file or a template. Raises UnicodeDecodeError unless it is Unicode or Windows-1252."""
    if (encoding := detect_encoding(data) or "utf-8") == WESTERN:
        from loguru import logger

        logger.warning("{} is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.", name)
    return data.decode(encoding).removeprefix("\ufeff")


def without_code_fence(text: str) -> str:
    """`text` without a Markdown code fence around it. The fence's lines are left empty, to keep line numbers."""
    opening = re.match(r"(\s*)```\w*[ \t]*(?=[\r\n])", text)
    if not opening or not text.rstrip().endswith(("\n```", "\r```")):
        return text
    return opening[1] + text.rstrip()[opening.end() : -3]
