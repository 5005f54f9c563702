"""Turns the bytes of a text file into text, where the job names no encoding."""

import codecs
import math
import re
from itertools import filterfalse, islice

from rowmill.schemas.errors import JobError

WESTERN = "cp1252"
_WIDE_ENCODINGS = ["utf-16", "utf-32", "utf-16-le", "utf-16-be"]
_WIDE_START = re.compile(rb"\xff\xfe|\xfe\xff|[^\0]{0,1023}\0")
# An accented letter, a curly quote or a dash in UTF-8.
_COMMON_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
# Most legacy files are Western, and chardetng has no setting for a mild prior. Without a few of this word before the
# text, it misreads one Western file in twenty, such as "£5" as "Ł5". The word's bytes are valid in every code page.
_WESTERN_WORD, _WORDS_PER_WESTERN_WORD = "informação ".encode(WESTERN), 35
# A byte outside ASCII with at most one letter beside it, as in "£5" or "m²". In a table, chardetng takes many such for
# letters of another script.
_LONE_SIGN = re.compile(rb"(?<![A-Za-z\x80-\xff])(?:[A-Za-z]?[\x80-\xff]|[\x80-\xff][A-Za-z])(?![A-Za-z\x80-\xff])")
_SAMPLE_WORDS, _SAMPLE_BYTES = 2000, 1 << 15
_MAX_STRAY_SHARE = 0.2
# Windows-1252 has capitals and signs where Mac Roman and DOS have small letters: "cafŽ", "k„se".
_SIGN_IN_WORD = re.compile(rb"[a-z](?:[\x82\x88\x8a\x8e\x9f]|[\x81\x84\x87\x8d\x8f\xa1\xa2\xa4][a-z])")
# chardetng uses the web's names, which for these mean the wider code pages that Windows writes.
_CODECS = {"Shift_JIS": "cp932", "EUC-KR": "cp949", "GBK": "gb18030", "Big5": "cp950", "windows-874": "cp874"}


def detect_encoding(data: bytes) -> str:
    """The name of the codec for text that begins with `data`. Any but a UTF is a guess."""
    if data.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if _WIDE_START.match(data):
        from charset_normalizer import from_bytes

        encodings = ["utf-8", WESTERN, *_WIDE_ENCODINGS]  # Text in the first two may have a stray zero byte.
        best = from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False).best()
        if best and (name := codecs.lookup(best.encoding).name) in _WIDE_ENCODINGS:
            return name
    valid = data.decode(errors="ignore")
    if len(data.decode(errors="replace")) - len(valid) <= len(valid) - len(valid.encode("ascii", "ignore")):
        return "utf-8"  # Its bad bytes are no more than its other characters outside ASCII, and spoil only their rows.
    guess = _guess_code_page(data)
    return "utf-8" if guess == WESTERN and _COMMON_UTF8.search(data) else guess


def _guess_code_page(data: bytes) -> str:
    """Firefox's guess, from the first words that are not UTF-8. It reads only a few megabytes a second."""
    try:
        from chardetng_py.detector import EncodingDetector
    except ImportError:
        raise JobError(
            "input.encoding: a file is not UTF-8, and chardetng-py, which guesses encodings, is not installed. "
            "Install it, set the key, or save the file as UTF-8."
        ) from None
    words = list(islice(filterfalse(_is_utf8, filterfalse(bytes.isascii, data.split())), _SAMPLE_WORDS))
    # One byte that Windows-1252 lacks would rule it out, where it should spoil only its row.
    sound = [word for word in words if "\ufffd" not in word.decode(WESTERN, "replace")]
    sample = b" ".join(sound if len(words) - len(sound) <= _MAX_STRAY_SHARE * len(words) else words)
    detector, prior = EncodingDetector(), _WESTERN_WORD * (2 + len(words) // _WORDS_PER_WESTERN_WORD)
    # Not the last, since the sample may end within a character.
    detector.feed(prior + _LONE_SIGN.sub(b" ", sample[:_SAMPLE_BYTES]), last=False)
    name = detector.guess(tld=None, allow_utf8=False)
    return codecs.lookup(_CODECS.get(name, name)).name


def is_garbled_as_western(data: bytes) -> bool:
    """Whether Windows-1252 would garble the words of `data`. chardetng knows neither Mac Roman nor DOS's Latin."""
    words = list(islice(filterfalse(bytes.isascii, data.split()), _SAMPLE_WORDS))
    return sum(bool(_SIGN_IN_WORD.search(word)) for word in words) > _MAX_STRAY_SHARE * len(words)


def _is_utf8(word: bytes) -> bool:
    return word.decode(errors="ignore").encode() == word


def decode(data: bytes, name: str) -> str:
    """The text of a job file or a template. Raises UnicodeDecodeError unless it is Unicode or Western.

    No setting could correct a wrong guess for such a file, so other code pages are not taken.
    """
    if (encoding := detect_encoding(data)) == WESTERN and is_garbled_as_western(data):
        encoding = "utf-8"
    if encoding == WESTERN:
        from loguru import logger

        logger.warning("{} is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.", name)
    return data.decode(encoding if encoding in (WESTERN, *_WIDE_ENCODINGS) else "utf-8").removeprefix("\ufeff")


def without_code_fence(text: str) -> str:
    """`text` without a Markdown code fence around it. The fence's lines are left empty, to keep line numbers."""
    opening = re.match(r"(\s*)```\w*[ \t]*(?=[\r\n])", text)
    if not opening or not text.rstrip().endswith(("\n```", "\r```")):
        return text
    return opening[1] + text.rstrip()[opening.end() : -3]
