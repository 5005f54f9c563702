"""The markers that a model puts around a thought."""

from dataclasses import replace

from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.requests import Thinking

# gpt-oss writes each message into a channel.
HARMONY = Thinking(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>", "<|message|>"
)
_PAIRS = (
    Thinking(),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
)
_FIELDS = ("thinking", "reasoning", "reasoning_content")
# Enough for two markers and white space, a byte at a time.
_LAST_TOKENS = 96


def speaks_harmony(tokenizer: Tokenizer) -> bool:
    return {"<|channel|>", "<|message|>", "<|start|>"} <= tokenizer.added_ids.keys()


def taught_markers(tokenizer: Tokenizer) -> Thinking | None:
    """Those that its response template or its chat template knows, so that it is likely to think."""
    if speaks_harmony(tokenizer):
        return HARMONY
    fields = (tokenizer.response_fields.get(name, {}) for name in _FIELDS)
    pairs = ((field.get("open"), field.get("close")) for field in fields)
    named = [Thinking(start.strip(), end.strip()) for start, end in pairs if type(start) is type(end) is str]
    source = tokenizer.template_source
    found = next(iter(named or [each for each in _PAIRS if each.start in source or each.end in source]), None)
    return found and replace(found, gap="\n\n" * (f"{found.end}\n\n" in source.replace("\\n", "\n")))


def find_markers(tokenizer: Tokenizer) -> Thinking | None:
    return taught_markers(tokenizer) or next((each for each in _PAIRS if each.end in tokenizer.added_ids), None)


def after_prompt(thinking: Thinking, tokenizer: Tokenizer, prompt: list[int], prefill: str) -> Thinking:
    """With the phase in which a prompt leaves off. `prefill` is what a chat has of the assistant's last turn."""
    ending, start, end = tokenizer.decode(prompt[-_LAST_TOKENS:]).rstrip(), thinking.start.rstrip(), thinking.end
    if (ending.endswith(end) and not thinking.header) or end in prefill:
        return replace(thinking, phase="answer")
    if ending.endswith(start) or start in prefill:
        return replace(thinking, phase="thought")
    return replace(thinking, phase="answer") if prefill.strip() else thinking
