"""Tells the encoding of a text file from its bytes."""

import codecs
import re

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDEFINED_IN_CP1252 = re.compile(rb"[\x81\x8d\x8f\x90\x9d]")
_HIGH_RUN = re.compile(rb"[\x80-\xff]+")
_CUT_CHARACTER = re.compile(rb"(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")


def encoding_by_start(start: bytes) -> str | None:
    """By a byte-order mark, or by the zero bytes of UTF-16 without one."""
    if marked := next((name for mark, name in _MARKS if start.startswith(mark)), None):
        return marked
    even, odd = start[0:1024:2], start[1:1024:2]
    for zeros, others, name in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 8 + 4 * others.count(0):
            return name
    return None


def utf8_evidence(data: bytes) -> tuple[int, int]:
    """How many characters outside ASCII are sound UTF-8, and how many are not. A long piece may end inside one."""
    if len(data) > 1 << 16 and (cut := _CUT_CHARACTER.search(data[-3:])):
        data = data[: -len(cut[0])]
    sound = data.decode(errors="ignore")
    return len(sound) - len(sound.encode("ascii", "ignore")), len(data.decode(errors="replace")) - len(sound)


def looks_like_cp1252(data: bytes) -> bool:
    """Western languages put a few accented letters among plain ones. Other scripts have whole words of such bytes."""
    runs = list(map(len, _HIGH_RUN.findall(data)))
    return not _UNDEFINED_IN_CP1252.search(data) and sum(run for run in runs if run > 3) <= sum(runs) / 2


def without_code_fence(text: str) -> str:
    """Of a whole text that was copied from Markdown. The fence's lines are left empty, so lines keep their numbers."""
    opening = re.match(r"(\s*)```\w*[ \t]*(?=[\r\n])", text)
    if not opening or not text.rstrip().endswith(("\n```", "\r```")):
        return text
    return opening[1] + text.rstrip()[opening.end() : -3]
