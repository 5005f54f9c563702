"""Extends a chat's tokens by a turn, without decoding and encoding again what the model drew."""

import os
import re
from collections.abc import Container
from functools import cached_property
from typing import Any

from rowmill.backends.model.chat import MARK_START, ChatEncoder, any_of
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.model.thought_markers import THOUGHT_KEYS, takes_thought_keys
from rowmill.backends.types.prompts import Chat, Messages, is_continued
from rowmill.backends.types.requests import Thinking

# Digits survive whatever a template does to a text.
_ANSWER_START, _ANSWER_END, _THOUGHT, _REPLY = (f"73920000{number}" for number in range(4))


class TurnEncoder:
    """Finds what a chat template writes between the end of an answer and the start of the next one."""

    def __init__(
        self, encoder: ChatEncoder, tokenizer: Tokenizer, end_ids: Container[int], markers: Thinking | None
    ) -> None:
        """`end_ids` are the tokens at which the model stops. `markers` are those of its thoughts, if it has any."""
        self._encoder, self._markers = encoder, markers
        self._end_ids = {text: id_ for text, id_ in tokenizer.added_ids.items() if id_ in end_ids}
        # After a mark, the same characters are a message's text.
        self._ending = re.compile(f"(?<!{MARK_START})(?:{any_of(self._end_ids).pattern})")

    def with_thought(self, answer: dict[str, Any], thought: str | None) -> dict[str, Any]:
        """An assistant's message with its thought where the template looks for one: in a key, or in the text."""
        if thought is None or self._markers is None:
            return answer
        if self._takes_thought_keys:
            return answer | dict.fromkeys(THOUGHT_KEYS, thought)
        markers = self._markers
        return answer | {"content": f"{markers.start}\n{thought}\n{markers.end}{markers.gap}{answer['content']}"}

    def ends_turn(self, token: int) -> bool:
        return token in self._end_ids.values()

    def framing(self, asked: Chat, answer: dict[str, Any], replies: Messages) -> list[int] | None:
        """The token that ends `answer`, then `replies` as the template frames them, up to where the assistant goes on.

        `asked` is the chat that `answer` answers or continues. None if the tokens so far cannot stay: the template
        rewrites them, drops the answer's thought or text, or ends it with no token at which the model stops.
        """
        before, (text, is_marked) = self._render(asked)[0], self._render(followed_by(asked, answer, replies))
        if not (text.startswith(before) and self._keeps(asked, before, answer, replies)):
            return None
        if ending := self._ending.search(text, len(before)):
            ids = self._encoder.tokenize(text[ending.start() :], is_marked)
            return ids if ids[0] == self._end_ids[ending[0]] else None
        return None

    def _keeps(self, asked: Chat, before: str, answer: dict[str, Any], replies: Messages) -> bool:
        """Whether the first ending after the prompt comes after all of the answer, and before the replies."""
        text = answer["content"]
        text = text.replace(self._markers.end, _THOUGHT + self._markers.end, 1) if self._markers else text
        marked = {"content": _ANSWER_START + text + _ANSWER_END} if text else {}
        marked |= {key: _THOUGHT for key in THOUGHT_KEYS if key in answer}
        probe, _ = self._render(followed_by(asked, answer | marked, [replies[0] | {"content": _REPLY}, *replies[1:]]))
        said, *after = self._ending.split(probe[len(os.path.commonprefix([before, probe])) :], 1)  # noqa: RUF071
        marks = (mark for mark in (_ANSWER_START, _ANSWER_END, _THOUGHT) if mark in str(marked))
        return all(mark in said for mark in marks) and _REPLY in "".join(after)

    def _render(self, chat: Chat) -> tuple[str, bool]:
        return self._encoder.render(self._encoder.fit(chat))

    @cached_property
    def _takes_thought_keys(self) -> bool:
        return takes_thought_keys(self._encoder)


def followed_by(asked: Chat, answer: dict[str, Any], replies: Messages) -> Chat:
    """The chat with an answer and the replies to it. The answer replaces a last message that it has continued."""
    return Chat.of([*(asked[:-1] if is_continued(asked) else asked), answer, *replies], asked.options)
