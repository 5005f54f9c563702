"""Checks that a stored reply's text is what its token ids spell."""

from collections.abc import Sequence

from rowmill.backends.model.text import UNFINISHED, Continuation, Tokenizer
from rowmill.runner.tasks.base import Cells

_MISSPELT = "its text is not what its token ids spell"


def misspelling(stored: Cells, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> str | None:
    """What is wrong with the reply to `prompt` in `stored`, or None. It may have been cut at one of the `stops`."""
    tokens, reason = stored["token_ids"], stored["finish_reason"]
    if not all(0 <= token < tokenizer.vocabulary for token in tokens):
        return "a token id is not in the vocabulary"
    if stored.get("tool_calls") or "reasoning" in stored or "token_mask" in stored:
        return None if _spells_each_line(tokenizer, prompt, stored) else _MISSPELT
    written = Continuation(tokenizer, prompt)
    written.extend(tokens[:-1])
    texts = [] if reason == "length" else [written.text]
    written.extend(tokens[-1:])
    texts += [] if reason == "eos" else [written.text]
    texts += [written.text.partition(stop)[0] for stop in stops if reason == "stop"]
    return None if stored["text"] in texts else _MISSPELT


def _spells_each_line(tokenizer: Tokenizer, prompt: Sequence[int], stored: Cells) -> bool:
    """Whether the tokens spell each line. Where thoughts and calls were cut out is checked only by recomputing."""
    texts = [Continuation(tokenizer, prompt, with_special) for with_special in (False, True)]
    for text in texts:
        text.extend(stored["token_ids"])
    lines = (line for name in ("reasoning", "text") for line in (stored.get(name) or "").splitlines())
    words = (word for line in lines for word in (line.split() if stored.get("tool_calls") else [line]))
    spelt = "\n".join(text.text for text in texts)
    return all(word.rstrip(UNFINISHED) in spelt for word in words)
