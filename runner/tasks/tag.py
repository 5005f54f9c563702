"""The `tag` task. A text longer than the context is read in windows that overlap."""

import math
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from rowmill.backends.model.facts import ModelFacts, text_room
from rowmill.backends.types.requests import Bundle, EncodeRequest
from rowmill.backends.types.results import Bundled
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task, require_tokenizer
from rowmill.runner.tasks.entities import Tagged, by_first_token, entities_of
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError

# Windows overlap by one part in so many.
_OVERLAP = 4


class _Text(NamedTuple):
    text: str
    # For each token: its start, its end and its word.
    places: list[tuple[int, int, int | None]]
    # The first token of each window, and the tokens of one.
    starts: list[int]
    size: int
    # How many special tokens go before them.
    framing: int


class TagTask(Task):
    headline: ClassVar[tuple[str, ...]] = ("entities",)
    _ENTITY: ClassVar = {
        "label": pa.string(),
        "text": pa.string(),
        "start": pa.int32(),
        "end": pa.int32(),
        "score": pa.float64(),
    }
    fields = pa.schema({"entities": pa.list_(pa.struct(_ENTITY))})

    def fit(self, facts: ModelFacts) -> None:
        self._labels = facts.labels

    def check(self, model: ModelView) -> None:
        require_tokenizer("task.kind", model)
        if model.prompter.chat or model.prompter.source.key not in ("column", "template"):
            raise JobError("prompt: tag finds entities in plain text. Use prompt.column or prompt.template.")
        if not model.prompter.text_tokenizer.is_compiled:
            raise JobError("model.tokenizer: tag needs the offsets that a tokenizer.json gives. Use such a tokenizer.")
        if (self.prompt.max_tokens or math.inf) <= sum(map(len, model.prompter.text_tokenizer.added_around)):
            raise JobError("prompt.max_tokens: it leaves no room beside the special tokens. Raise it.")
        if self.prompt.overflow.startswith("truncate"):
            raise JobError("prompt.overflow: tag reads a long text whole, in windows. Remove the key.")

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        tokenizer, text = model.prompter.text_tokenizer, model.prompter.read(values)
        tokens, places = tokenizer.encode_with_places(text)
        before, after = ([], []) if self.prompt.add_special_tokens is False else tokenizer.added_around
        if not (before or tokens or after):
            raise RowError("empty_prompt", "the text has no tokens.")
        length = len(before + tokens + after)
        room = model.prompter.within_limit(text_room(model.facts, tokenizer.longest, "tag"))
        if room and length > room and self.prompt.overflow == "error":
            raise RowError("prompt_too_long", f"the text has {length} tokens, and there is room for {room}.")
        size = min(length, room or length) - len(before + after)
        starts = [*range(0, len(tokens) - size, max(1, size - size // _OVERLAP)), len(tokens) - size]
        windows = (EncodeRequest(str(start), (*before, *tokens[start : start + size], *after)) for start in starts)
        key, cells = digest(model.fingerprint, text), {"prompt_tokens": length, "truncated_tokens": 0}
        return RowWork([Slot(key, cells, _Text(text, places, starts, size, len(before)))], Bundle(key, tuple(windows)))

    def cells(self, result: Bundled, slot: Slot) -> Cells:
        text, places, starts, size, framing = slot.detail
        tokens: list[Tagged] = []
        for start, following in zip(starts, [*starts[1:], None], strict=True):
            # Each token is taken from the window in which it is furthest from an edge.
            stop = start + size if following is None else (following + start + size) // 2
            for scores in result.results[str(start)].values[framing + len(tokens) - start : framing + stop - start]:
                first, end, word = places[len(tokens)]
                tokens.append(Tagged(first, end, word, self._labels[scores.index(best := max(scores))], best))
        return {
            "entities": entities_of(
                text, by_first_token(text, tokens) if self.job.task.aggregation == "first" else tokens
            )
        }
