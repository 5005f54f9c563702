"""The record of one episode: its messages and tokens, and the result columns that they become."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.backends.types.prompts import FIRST_VIRTUAL_TOKEN, Messages, text_of
from rowmill.backends.types.results import Generation, Usage
from rowmill.runner.tasks.base import Cells
from rowmill.runner.tasks.score import TOP_FIELDS, top_cells

_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
_CALL = pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION})
_MESSAGE = pa.struct(
    {
        "role": pa.string(),
        "content": pa.string(),
        "reasoning_content": pa.string(),
        "tool_calls": pa.list_(_CALL),
        "tool_call_id": pa.string(),
        "name": pa.string(),
    }
)
EPISODE_FIELDS = {
    "messages": pa.list_(_MESSAGE),
    "turns": pa.int32(),
    "token_mask": pa.list_(pa.int8()),
    "rewrites": pa.int32(),
    "new_tokens": pa.int32(),
}
# The cells of an episode that are those of its last turn, and those that add up over its turns.
_OF_LAST_TURN = ("text", "reasoning", "json")
_SUMMED = ("reasoning_tokens", "prompt_tokens")


class Transcript:
    """What has been said in an episode, and the tokens that the model last saw and drew."""

    def __init__(self, messages: Messages) -> None:
        self.messages = list(messages)
        self.tool_errors = 0
        # Whether any turn has reached the limit on tokens, also one of the user's.
        self.is_cut = False
        # The first prompt, and the last context. Both stay empty with a server.
        self.prompt: list[int] = []
        self.context: list[int] = []
        # What a server has billed for each request, also for the user's turns and for one that failed.
        self.billed: list[Usage | None] = []
        self._rewrites = 0
        self._turns: list[tuple[Generation, Cells]] = []
        # The turns that were drawn in the last context, each with the position of its first token.
        self._drawn: list[tuple[int, Generation]] = []

    @property
    def turns(self) -> int:
        return len(self._turns)

    @property
    def num_calls(self) -> int:
        return sum(len(message.get("tool_calls", ())) for message in self.messages)

    def add_turn(self, prompt: Sequence[int], result: Generation, cells: Cells) -> None:
        """Record an assistant's turn: the tokens that it saw, its result, and the cells of that result alone."""
        prompt = list(prompt)
        if not self._turns:
            self.prompt = prompt
        elif prompt and prompt[: len(self.context)] != self.context:
            self._rewrites, self._drawn = self._rewrites + 1, []
        self._turns.append((result, cells))
        self._drawn.append((len(prompt), result))
        self.context = prompt and prompt + (result.token_ids or [])

    def cells(self, image_token: int) -> Cells:
        """The episode's cells. `image_token` stands for an image's tokens, if a rewrite has put them among the ids."""
        turns = [cells for _, cells in self._turns]
        cells: Cells = {
            "messages": list(map(_stored_message, self.messages)),
            "turns": len(turns),
            "tool_calls": [call for turn in turns for call in turn.get("tool_calls") or ()],
            "tool_errors": self.tool_errors,
            "notes": " ".join(sorted({note for turn in turns for note in (turn["notes"] or "").split()})),
        }
        if not turns:
            return cells
        cells |= {name: turns[-1].get(name) for name in _OF_LAST_TURN}
        cells |= {name: _total([turn.get(name) for turn in turns]) for name in _SUMMED}
        cells["finish_reason"] = "length" if self.is_cut else turns[-1]["finish_reason"]
        return cells | (self._token_cells(image_token) if self.context else self._server_cells())

    def _token_cells(self, image_token: int) -> Cells:
        """The cells that have an entry for each token of the last context, from where the first prompt ends."""
        start = len(self.prompt) if self.context[: len(self.prompt)] == self.prompt else 0
        ids = [token if token < FIRST_VIRTUAL_TOKEN else image_token for token in self.context[start:]]
        mask, logprobs = [0] * len(ids), [0.0] * len(ids)
        tops: list[list[Any]] = [[[]] * len(ids) for _ in TOP_FIELDS]
        for position, result in self._drawn:
            drawn = result.token_logprobs or []
            span = slice(position - start, position - start + len(drawn))
            mask[span], logprobs[span] = [1] * len(drawn), drawn
            for top, field in zip(tops, ("token", "logprob"), strict=True) if result.top is not None else ():
                top[span] = result.top[field].tolist()  # type: ignore[index]
        cells = {"token_ids": ids, "token_mask": mask, "token_logprobs": logprobs, "logprob": math.fsum(logprobs)}
        counts = {"prompt_tokens": start, "new_tokens": sum(len(result.token_ids or ()) for result, _ in self._turns)}
        has_top = self._turns[0][0].top is not None
        return (
            cells | counts | {"rewrites": self._rewrites} | dict(zip(TOP_FIELDS, tops, strict=True) if has_top else ())
        )

    def _server_cells(self) -> Cells:
        turns = [result.token_logprobs for result, _ in self._turns]
        cells: Cells = {"new_tokens": _total([cells.get("new_tokens") for _, cells in self._turns])}
        if all(result.top is not None for result, _ in self._turns):
            cells |= top_cells(np.concatenate([result.top for result, _ in self._turns]))
        if None in turns:
            return cells
        logprobs = [logprob for turn in turns for logprob in turn or ()]
        return cells | {"token_logprobs": logprobs, "logprob": math.fsum(logprobs)}


def _total(counts: list[int | None]) -> int | None:
    """The sum, or None if a server has left out one of the counts."""
    return None if None in counts else sum(count or 0 for count in counts)


def _stored_message(message: dict[str, Any]) -> dict[str, Any]:
    """A message in the type of `messages`. The row's own may have images, other keys, and arguments as objects."""
    texts = {name: message.get(name) for name in ("role", "reasoning_content", "tool_call_id", "name")}
    stored: dict[str, Any] = {name: _text(value) for name, value in texts.items()}
    calls = [
        {"id": _text(call.get("id")), "type": "function"}
        | {"function": {name: _text(call["function"][name]) for name in _FUNCTION.names}}
        for call in message.get("tool_calls", ())
    ]
    return stored | {"content": text_of(message["content"]), "tool_calls": calls or None}


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
