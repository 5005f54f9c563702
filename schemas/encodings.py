"""Turns the bytes of a text file into text, in the encodings that `input.encoding: auto` takes."""

import math
import re
from itertools import filterfalse, islice

_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_WIDE_START = re.compile(rb"\xff\xfe|\xfe\xff|[^\0]{0,1023}\0")
# An accented letter, a curly quote or a dash in UTF-8.
_COMMON_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
_ACCENTED, _SIGN = "[À-ÖØ-öø-ÿŠšŽžŒœŸ]", "[¡-ª¬-º¼-¿×÷]"  # noqa: RUF001
_LETTER = f"(?:[A-Za-z]|{_ACCENTED})"
# What other languages look like when they are read as Windows-1252, and Western words do not.
_GARBLED = re.compile(
    rf"""[\x00-\x08\x0e-\x1a\ufffd]  # a control character, or an undefined byte
    | {_ACCENTED}{{4}} | (?<!\\)[a-zà-öø-ÿ][À-ÖØ-Þ]  # many accents in a row, or a capital one inside a word
    | (?<!{_LETTER})(?![àáåèéíóöøÀÁÅÈÉÍÓÖØ]\b|Þú|þ[áúó]){_ACCENTED}+(?!{_LETTER})  # a word of accents alone
    | [ƒˆ˜‚‹‰][^\x00-?] | [†‡¤¦§¨¬¯¶¸¢£¥±¼½¾¹³•™®]{_LETTER} | {_LETTER}[“‘«¿¡©]{_LETTER}  # a sign inside a word
    | ({_SIGN})(?!\1){_SIGN} | (?![¡¿]){_SIGN}{_ACCENTED}  # a sign before another, or before an accent
    | (?<!\w)[‘’“”–—][B-HJ-~](?![\w”’]) | [‘’“”–—][@-~][‘’“”–—ŠšŽžŒœŸ][^\x00-?]  # the byte pairs of Shift JIS
    | [ìù][a-z] | ø[áéí] | [aeiouöüý]þ | ý\w{{1,3}}ý  # Czech and Turkish
    """,  # noqa: RUF001
    re.VERBOSE,
)
_SAMPLE_WORDS = 2000
_MAX_GARBLED_SHARE = 0.2


def detect_encoding(data: bytes) -> str | None:
    """The name of the codec for text that begins with `data`, or None if it has none of the encodings we take.

    Detection libraries are not asked about 8-bit text, since they misread many short texts in either direction.
    """
    if _WIDE_START.match(data):
        from charset_normalizer import from_bytes

        encodings = ["utf_8", "cp1252", *_WIDE_ENCODINGS]  # Text in the first two may have a stray zero byte.
        best = from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False).best()
        if best and best.encoding in _WIDE_ENCODINGS:
            return best.encoding
    valid = data.decode(errors="ignore")
    if len(data.decode(errors="replace")) - len(valid) <= len(valid) - len(valid.encode("ascii", "ignore")):
        return "utf_8"  # Its bad bytes are no more than its other characters outside ASCII, and spoil only their rows.
    words = list(islice(filterfalse(bytes.isascii, data.split()), _SAMPLE_WORDS))
    garbled = sum(bool(_GARBLED.search(word.decode("cp1252", "replace"))) for word in words)
    if garbled > _MAX_GARBLED_SHARE * len(words):
        return None
    return "utf_8" if _COMMON_UTF8.search(data) else "cp1252"


def decode(data: bytes, name: str) -> str:
    """The text of a small file. Raises UnicodeDecodeError if it has none of the encodings we take."""
    if (encoding := detect_encoding(data)) == "cp1252":
        from loguru import logger

        logger.warning("{} is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.", name)
    return data.decode(encoding or "utf_8").removeprefix("\ufeff")


def without_code_fence(text: str) -> str:
    """`text` without a Markdown code fence around it. The fence's lines are left empty, to keep line numbers."""
    opening = re.match(r"(\s*)```\w*[ \t]*(?=[\r\n])", text)
    if not opening or not text.rstrip().endswith(("\n```", "\r```")):
        return text
    return opening[1] + text.rstrip()[opening.end() : -3]
