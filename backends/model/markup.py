"""The tags that chat templates put around parts of a turn."""

import re

TAG = re.compile(r"""<[^<>\s'"{}%]{1,40}>|\[/?[A-Z_]{3,30}\]|\u25c1/?\w+\u25b7""")
_COUNTERPARTS = (("begin", "end"), ("start", "end"), ("BEGIN", "END"), ("START", "END"))


def tag_pairs(source: str) -> list[tuple[str, str]]:
    """Each tag in a template's source with its likely counterpart, as (opening, closing), best guesses first."""
    tags = list(dict.fromkeys(TAG.findall(source)))
    pairs = []
    for tag in tags:
        # `<|/think|>` has its slash after the bar.
        bracket = 2 if tag[1] == "|" else 1
        if "/" in tag:
            pairs.append((tag.replace("/", "", 1), tag))
        elif named := [
            (tag.replace(end, start), tag.replace(start, end))
            for start, end in _COUNTERPARTS
            if start in tag or end in tag
        ]:
            pairs += named
        else:
            pairs.append((tag, f"{tag[:bracket]}/{tag[bracket:]}"))
    # A pair that the source spells in full is the better guess.
    return sorted(dict.fromkeys(pairs), key=lambda pair: not set(pair) <= set(tags))
