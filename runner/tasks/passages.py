"""Tokenises what `score` and `choose` score, as lm-evaluation-harness does."""

from itertools import takewhile
from typing import Any, NamedTuple

from rowmill.backends.types.prompts import Conditions, is_continued
from rowmill.backends.types.requests import Passage, ScoreRequest
from rowmill.runner.tasks.base import Cells, ModelView, RowWork, Slot
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import RowError


class Scoring(NamedTuple):
    """The passages to score for one row, and the token counts of its prompt."""

    passages: tuple[Passage, ...]
    prompt_tokens: int
    truncated_tokens: int
    conditions: Conditions | None = None

    def work(self, model: ModelView, cells: Cells, *key_parts: Any, top_logprobs: int = 0) -> RowWork:
        """The row's request. `key_parts` are whatever decides its result beside the passages."""
        key = digest(model.fingerprint, [(passage.tokens, passage.scored) for passage in self.passages], *key_parts)
        counts = {"prompt_tokens": self.prompt_tokens, "truncated_tokens": self.truncated_tokens}
        return RowWork([Slot(key, counts | cells)], ScoreRequest(key, self.passages, self.conditions, top_logprobs))


def score_continuations(model: ModelView, values: dict[str, Any], continuations: list[str]) -> Scoring:
    """One passage for every continuation, all with the row's prompt as their context."""
    prompter = model.prompter
    content = prompter.before_answer(prompter.read(values), continuations)
    condition, is_seq2seq = model.condition(values), model.facts.family == "seq2seq"
    if is_seq2seq or condition.frames:  # No token can span the join.
        context, endings = prompter.encode(content), prompter.text_tokenizer.encode_all(continuations)
    else:
        context, endings = _split(model, content, prompter.encode(content, ending=False), continuations)
    if not context:
        raise RowError("empty_prompt", "the prompt has no tokens.")
    if not all(endings):
        raise RowError("empty_continuation", "the text to score has no tokens.")
    longest, length, limit = max(map(len, endings)), len(context), model.context
    if limit and longest > limit:
        raise RowError("prompt_too_long", f"the text to score has {longest} tokens, and there is room for {limit}.")
    # The last token is never fed to the model.
    room = prompter.within_limit(limit and limit - condition.length - (0 if is_seq2seq else longest - 1))
    if room is not None and length > room:
        if is_seq2seq or condition.frames:
            context = prompter.shorten(content, room)
        elif prompter.chat:
            context = _split(model, content, prompter.shorten(content, room), continuations)[0]
        else:
            content = content.rstrip() if isinstance(content, str) else content
            # Tokens at the join that are scored with the continuation come off the end again.
            joined = len(prompter.encode(content, ending=False)) - length if room > 0 else 0
            context = prompter.shorten(content, room + joined, ending=False)[:room]
    truncated, context = length - len(context), condition.apply(context)
    passages = tuple(Passage((*context, *ending), len(ending)) for ending in endings)
    return Scoring(passages, len(context), truncated, condition.values)


def score_tokens(model: ModelView, values: dict[str, Any], tokens: list[int]) -> Scoring:
    """One passage that scores `tokens` after exactly the prompt that `generate` would use."""
    condition, reserved = model.condition(values), 0 if model.facts.family == "seq2seq" else len(tokens) - 1
    context, truncated = model.prompter.tokens(values, model.context and model.context - condition.length - reserved)
    context = condition.apply(context)
    return Scoring((Passage((*context, *tokens), len(tokens)),), len(context), truncated, condition.values)


def score_document(model: ModelView, values: dict[str, Any]) -> tuple[Scoring, str | None]:
    """Rolling windows that score every token of the prompt once, after one BOS, and the text that they score."""
    prompter, content = model.prompter, model.prompter.read(values)
    tokens = uncut = prompter.encode(content, ending=False)
    start, room = _start_token(model), prompter.within_limit(model.context)
    if room and prompter.overflow != "auto" and len(uncut) > room + (uncut[:1] == [start]):
        tokens = prompter.shorten(content, room, ending=False)
    ids = tokens if start is None or tokens[:1] == [start] else [start, *tokens]
    if len(ids) < 2:
        raise RowError("empty_prompt", "the prompt has no tokens to score.")
    size = room or len(ids)
    spans = ((first, min(first + size, len(ids))) for first in range(1, len(ids), size))
    passages = tuple(Passage(tuple(ids[max(0, stop - size - 1) : stop]), stop - first) for first, stop in spans)
    is_verbatim = isinstance(content, str) and not prompter.chat and tokens is uncut
    text = content if is_verbatim else prompter.tokenizer.decode(ids[1:]) if prompter.tokenizer else None
    return Scoring(passages, len(tokens), len(uncut) - len(tokens)), text


def _start_token(model: ModelView) -> int | None:
    tokenizer, facts = model.tokenizer, model.facts
    bos, eos = (tokenizer.bos_id, tokenizer.eos_id) if tokenizer else (facts.bos_id, min(facts.eos_ids, default=None))
    return eos if bos is None else bos


def _split(model: ModelView, content: Any, ids: list[int], texts: list[str]) -> tuple[list[int], list[list[int]]]:
    """Tokenise the prompt joined with every continuation, and return the context and the continuations' tokens.

    If a token spans the join, all continuations are scored from the last token boundary that they share.
    """
    prompter, tokenizer = model.prompter, model.prompter.text_tokenizer
    if isinstance(content, str) and not prompter.chat:
        context = prompter.encode(content.rstrip(), ending=False)
        joined = [prompter.encode(content + text, ending=False) for text in texts]
    else:
        # Only what follows the chat's last control token can merge with a continuation.
        border = next((end for end in range(len(ids), 0, -1) if not tokenizer.visible(ids[end - 1 : end])), 0)
        tail = tokenizer.decode(ids[border:])
        if not prompter.chat or tokenizer.encode(tail) != ids[border:]:
            border, tail = len(ids), ""
        context = ids[:border] + tokenizer.encode(tail.rstrip())
        joined = [ids[:border] + tokenizer.encode(tail + text) for text in texts]
        if prompter.chat and not is_continued(content):
            # The assistant's turn begins after all that the template writes, as it does when the model generates.
            pairs, size = zip(joined, texts, strict=True), len(ids)
            return ids, [tokens[size:] if tokens[:size] == ids else tokenizer.encode(text) for tokens, text in pairs]
    shared = sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(context, *joined, strict=False)))
    if shared:
        return context[:shared], [tokens[shared:] for tokens in joined]
    if (start := _start_token(model)) is None:
        raise RowError("empty_prompt", "the prompt has no tokens, and the model has no BOS or EOS to stand in.")
    return [start], [tokens[tokens[:1] == [start] :] for tokens in joined]
