"""From a prompt and its continuations to the tokens that are scored, as lm-evaluation-harness does it."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from rowmill.backends.types.prompts import Conditions, is_continued
from rowmill.backends.types.requests import Passage
from rowmill.runner.tasks.base import Cells, ModelView
from rowmill.schemas.errors import RowError


@dataclass(frozen=True)
class Scoring:
    passages: tuple[Passage, ...]
    prompt_tokens: int
    truncated: int
    conditions: Conditions | None = None

    @property
    def cells(self) -> Cells:
        return {"prompt_tokens": self.prompt_tokens, "truncated_tokens": self.truncated}


def pairs(model: ModelView, values: dict[str, Any], continuations: list[str]) -> Scoring:
    """One passage for each continuation, all with the same context."""
    prompter = model.prompter
    content = prompter.before_answer(prompter.read(values), continuations)
    condition, separate = model.condition(values), model.facts.family == "seq2seq"
    if separate or condition.frames:  # Nothing can merge across the join.
        context, endings = prompter.encode(content), prompter.text_tokenizer.encode_all(continuations)
    else:
        context, endings = _split(model, content, prompter.encode(content, ending=False), continuations)
    if not context:
        raise RowError("empty_prompt", "the prompt has no tokens.")
    if not all(endings):
        raise RowError("empty_continuation", "the text to score has no tokens.")
    longest, length = max(map(len, endings)), len(context)
    # The last token is never fed to the model.
    if model.context and longest > model.context:
        raise RowError(
            "prompt_too_long", f"the text to score has {longest} tokens, and there is room for {model.context}."
        )
    room = prompter.within_limit(model.context and model.context - condition.length - (0 if separate else longest - 1))
    if room is not None and length > room:
        if separate or condition.frames:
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


def given_tokens(model: ModelView, values: dict[str, Any], tokens: list[int]) -> Scoring:
    """After the very prompt that a generation would have."""
    condition, follows = model.condition(values), 0 if model.facts.family == "seq2seq" else len(tokens) - 1
    context, truncated = model.prompter.tokens(values, model.context and model.context - condition.length - follows)
    context = condition.apply(context)
    return Scoring((Passage((*context, *tokens), len(tokens)),), len(context), truncated, condition.values)


def document(model: ModelView, values: dict[str, Any]) -> tuple[Scoring, str | None]:
    """Windows that score each token once, after one BOS, and the text that they score."""
    prompter, content = model.prompter, model.prompter.read(values)
    tokens = whole = prompter.encode(content, ending=False)
    start, room = _start_token(model), prompter.within_limit(model.context)
    if room and prompter.overflow != "auto" and len(whole) > room + (whole[:1] == [start]):
        tokens = prompter.shorten(content, room, ending=False)
    marked = tokens if start is None or tokens[:1] == [start] else [start, *tokens]
    if len(marked) < 2:
        raise RowError("empty_prompt", "the prompt has no tokens to score.")
    size = room or len(marked)
    passages = []
    for first in range(1, len(marked), size):
        stop = min(first + size, len(marked))
        passages.append(Passage(tuple(marked[max(0, stop - size - 1) : stop]), stop - first))
    if isinstance(content, str) and not prompter.chat and tokens is whole:
        text: str | None = content
    else:
        text = prompter.tokenizer.decode(marked[1:]) if prompter.tokenizer else None
    return Scoring(tuple(passages), len(tokens), len(whole) - len(tokens)), text


def _start_token(model: ModelView) -> int | None:
    tokenizer, facts = model.prompter.tokenizer, model.facts
    own = (tokenizer.bos_id, tokenizer.eos_id) if tokenizer else (facts.bos_id, min(facts.eos_ids, default=None))
    return next((token for token in own if token is not None), None)


def _split(model: ModelView, content: Any, ids: list[int], texts: list[str]) -> tuple[list[int], list[list[int]]]:
    """The context, and each continuation's tokens within the text as a whole.

    Where a token spans the join, every continuation is scored from the last border that they all share.
    """
    prompter = model.prompter
    tokenizer = prompter.text_tokenizer
    if isinstance(content, str) and not prompter.chat:
        context = prompter.encode(content.rstrip(), ending=False)
        wholes = [prompter.encode(content + text, ending=False) for text in texts]
    else:
        # Only what follows the chat's last control token can merge with a continuation.
        border = next((end for end in range(len(ids), 0, -1) if not tokenizer.visible(ids[end - 1 : end])), 0)
        tail = tokenizer.decode(ids[border:])
        if not prompter.chat or tokenizer.encode(tail) != ids[border:]:
            border, tail = len(ids), ""
        context = ids[:border] + tokenizer.encode(tail.rstrip())
        wholes = [ids[:border] + tokenizer.encode(tail + text) for text in texts]
        if prompter.chat and not is_continued(content):
            # The assistant's turn begins after all that the template writes, as it does when the model generates.
            pieces = zip(wholes, texts, strict=True)
            return ids, [own[len(ids) :] if own[: len(ids)] == ids else tokenizer.encode(text) for own, text in pieces]
    shared = sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(context, *wholes, strict=False)))
    if shared:
        return context[:shared], [whole[shared:] for whole in wholes]
    if (start := _start_token(model)) is None:
        raise RowError("empty_prompt", "the prompt has no tokens, and the model has no BOS or EOS to stand in.")
    return [start], [whole[whole[:1] == [start] :] for whole in wholes]
