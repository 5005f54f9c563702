"""What a call comes to: a reply for the model, or a failure that ends the episode."""

import re
import signal
from typing import Any, NamedTuple

MAX_REPLY_BYTES = 1 << 20
# As in `<shop.Cart object at 0x7f3a2c1d9e50>`. The address differs from run to run.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}(?=[>;,])")
_MEDIA_BLOCKS = ("image", "image_url", "audio", "video")


class ToolReply(NamedTuple):
    """The text that the model gets for one call."""

    text: str
    # Whether the tool raised or the call was refused. `text` then says why.
    failed: bool = False


class ToolFailure(Exception):
    """Ends an episode as its row's error."""

    def __init__(self, code: str, sentence: str, retryable: bool = False) -> None:
        super().__init__(code, sentence, retryable)
        self.code, self.sentence, self.retryable = code, sentence, retryable

    def __str__(self) -> str:
        return f"{self.code}: {self.sentence}"


class SetupError(Exception):
    """The user's file or server cannot give tools, so no row could work. The text has the key, cause and fix."""


def error_reply(reason: str) -> ToolReply:
    """A failed reply, in the form that TRL gives an exception."""
    return ToolReply(str({"error": without_addresses(reason)}), failed=True)


def text_of(result: Any, source: str) -> str:
    """A function's result as text. A list of content blocks gives their texts, and anything else its `str`."""
    if isinstance(result, list) and result and all(isinstance(block, dict) for block in result):
        if all(block.get("type") == "text" and block.keys() == {"type", "text"} for block in result):
            return "".join(str(block["text"]) for block in result)
        for kind in _MEDIA_BLOCKS:
            if any(block.get("type") == kind and kind in block for block in result):
                raise not_text(source, kind)
    return str(result) if isinstance(result, str) else without_addresses(str(result))


def checked_text(text: str, source: str) -> str:
    """`text` as valid Unicode. Raises ToolFailure if it is too long. `source` names the function, for the message."""
    if len(text) > MAX_REPLY_BYTES or len(data := text.encode(errors="backslashreplace")) > MAX_REPLY_BYTES:
        raise too_long(source)
    return data.decode()


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("", text)


def ending(status: int | None) -> str:
    """How a process ended, as in `was ended by SIGSEGV`."""
    if status is None:
        return "ended"
    return (
        f"was ended by {signal.Signals(-status).name}"
        if -status in set(signal.Signals)
        else f"exited with status {status}"
    )


def too_long(source: str) -> ToolFailure:
    return ToolFailure("reply_too_long", f"{source} returned over {MAX_REPLY_BYTES >> 20} MiB. Make it return less.")


def not_text(source: str, kind: str) -> ToolFailure:
    return ToolFailure("reply_not_text", f"{source} returned content of the type {kind}. Make it return text.")
