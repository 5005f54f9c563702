"""The `tag` task: token classification, gathered into entities."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from rowmill.backends.model.facts import ModelFacts, max_text_tokens
from rowmill.backends.types.requests import Bundle, EncodeRequest
from rowmill.backends.types.results import Bundled
from rowmill.runner.inputs.identity import Identity
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot, Task, require_tokenizer
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError

_ENTITY = {"label": pa.string(), "text": pa.string(), "start": pa.int32(), "end": pa.int32(), "score": pa.float64()}
# A label of the schemes IOB, BIOES or BILOU.
_PREFIXED = re.compile(r"([BIESLU])-(.+)")


class TaggedToken(NamedTuple):
    """A token's offsets in the text, the index of its word, and its likeliest label."""

    start: int
    end: int
    word: int | None
    label: str
    score: float


class TagTask(Task):
    """Finds the entities of a text. A text longer than the context is read in windows that overlap by a quarter."""

    headline, fields = ("entities",), pa.schema({"entities": pa.list_(pa.struct(_ENTITY))})

    def fit(self, facts: ModelFacts) -> None:
        self._labels = facts.labels

    def check(self, model: ModelView) -> None:
        require_tokenizer("task.kind", model)
        tokenizer = model.prompter.text_tokenizer
        if not model.prompter.is_plain_text:
            raise JobError("prompt: tag finds entities in plain text. Use prompt.column or prompt.template.")
        if not tokenizer.is_compiled:
            raise JobError("model.tokenizer: tag needs the offsets that a tokenizer.json gives. Use such a tokenizer.")
        if (self.prompt.max_tokens or math.inf) <= sum(map(len, tokenizer.added_around)):
            raise JobError("prompt.max_tokens: it leaves no room beside the special tokens. Raise it.")
        if self.prompt.overflow.startswith("truncate"):
            raise JobError("prompt.overflow: tag reads a long text whole, in windows. Remove the key.")
        # The special tokens around every window.
        self._before, self._after = ([], []) if self.prompt.add_special_tokens is False else tokenizer.added_around

    def prepare(self, values: dict[str, Any], identity: Identity, model: ModelView) -> RowWork:
        tokenizer, text = model.prompter.text_tokenizer, model.prompter.read(values)
        (tokens, offsets), before, after = tokenizer.encode_with_offsets(text), self._before, self._after
        if not (length := len(before + tokens + after)):
            raise RowError("empty_prompt", "the text has no tokens.")
        room = model.prompter.within_limit(max_text_tokens(model.facts, tokenizer.longest, "tag"))
        if room and length > room and self.prompt.overflow == "error":
            raise RowError("prompt_too_long", f"the text has {length} tokens, and there is room for {room}.")
        size = min(length, room or length) - len(before + after)
        starts = [*range(0, len(tokens) - size, max(1, size - size // 4)), len(tokens) - size]
        windows = (EncodeRequest(str(start), (*before, *tokens[start : start + size], *after)) for start in starts)
        key, cells = digest(model.fingerprint, text), {"prompt_tokens": length, "truncated_tokens": 0}
        return RowWork([Slot(key, cells, (text, offsets, starts, size))], Bundle(key, tuple(windows)))

    def cells(self, result: Bundled, slot: Slot) -> Cells:
        text, offsets, starts, size = slot.detail
        tokens: list[TaggedToken] = []
        for start, following in zip(starts, [*starts[1:], None], strict=True):
            # Each token is taken from the window in which it is furthest from an edge.
            stop, shift = start + size if following is None else (following + start + size) // 2, len(self._before)
            for scores in result.results[str(start)].values[shift + len(tokens) - start : shift + stop - start]:
                first, end, word = offsets[len(tokens)]
                tokens.append(TaggedToken(first, end, word, self._labels[scores.index(best := max(scores))], best))
        words = merge_subwords(text, tokens) if self.job.task.aggregation == "first" else tokens
        return {"entities": entities_of(text, words)}


def merge_subwords(text: str, tokens: Sequence[TaggedToken]) -> list[TaggedToken]:
    """One token for every word, with the label and score of the word's first token."""
    words: list[TaggedToken] = []
    for token in tokens:
        if words and _continues_word(text, words[-1], token):
            words[-1] = words[-1]._replace(end=token.end)
        else:
            words.append(token)
    return words


def _continues_word(text: str, word: TaggedToken, token: TaggedToken) -> bool:
    # The word index is not enough: some tokenizers split words only at spaces, and some scripts have none.
    join = text[word.end - 1 : token.start + 1]
    is_letters = all(character.isalnum() or unicodedata.category(character).startswith("M") for character in join)
    is_wide = "W" in map(unicodedata.east_asian_width, join)
    return token.start < word.end or (token.word == word.word and is_letters and not is_wide)


def entities_of(text: str, tokens: Sequence[TaggedToken]) -> list[dict[str, Any]]:
    """Group runs of tokens into entities. An entity's score is the mean of its tokens' scores."""
    runs: list[tuple[str, list[TaggedToken]]] = []
    is_open = False
    for token in tokens:
        prefix, label = match.groups() if (match := _PREFIXED.fullmatch(token.label)) else ("I", token.label)
        if is_open and label == runs[-1][0] and prefix not in "BSU":
            runs[-1][1].append(token)
        else:
            runs.append((label, [token]))
        is_open = prefix in "BI"
    entities = []
    for label, run in runs:
        # A token may hold the space before its word.
        span = text[run[0].start : run[-1].end]
        if label != "O" and (name := span.strip()):
            start, score = run[0].start + span.index(name), math.fsum(token.score for token in run) / len(run)
            entities.append({"label": label, "text": name, "start": start, "end": start + len(name), "score": score})
    return entities
