"""Shortens a prompt while keeping its special tokens and its chat framing. None: not even the framing fits."""

from collections.abc import Callable

from rowmill.backends.types.prompts import Messages, text_of, with_text


def cut_tokens(body: list[int], room: int, left: bool, frame: Callable[[list[int]], list[int]]) -> list[int] | None:
    keep = room - len(frame([]))
    return frame(body[-keep:] if left else body[:keep]) if keep > 0 else None


def cut_chat(messages: Messages, room: int, left: bool, encode: Callable[[Messages], list[int]]) -> list[int] | None:
    """Keep as many characters of the turns as fit. The system message stays whole, as do a kept turn's images.

    Bisecting on the rendered chat works with any template, whatever it writes around or does to a turn.
    """
    system = messages[:1] if messages[0]["role"] in ("system", "developer") else []
    turns = messages[len(system) :]
    fits, too_many, best = 0, sum(len(text_of(turn["content"])) for turn in turns), None
    while too_many - fits > 1:
        middle = (fits + too_many) // 2
        tokens = encode(system + (_last_characters if left else _first_characters)(turns, middle))
        if len(tokens) <= room:
            fits, best = middle, tokens
        else:
            too_many = middle
    return best


def _last_characters(turns: Messages, count: int) -> Messages:
    kept: Messages = []
    for turn in reversed(turns):
        content = text_of(turn["content"])[-count:] if count else ""
        kept.insert(0, with_text(turn, content))
        count -= len(content)
        # Templates want a chat to start with the user.
        if not count and turn["role"] == "user":
            break
    return kept


def _first_characters(turns: Messages, count: int) -> Messages:
    kept: Messages = []
    for turn in turns:
        content = text_of(turn["content"])[:count]
        kept.append(with_text(turn, content))
        count -= len(content)
        # Ending on the same role as before keeps the choice between answering and continuing.
        if not count and turn["role"] == turns[-1]["role"]:
            break
    return kept
