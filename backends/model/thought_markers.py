"""Finds the markers around a model's reasoning, such as <think> and </think>, and splits text at them."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from rowmill.backends.model.chat import ENDING, ChatEncoder
from rowmill.backends.model.markup import tag_pairs
from rowmill.backends.model.text import Tokenizer
from rowmill.backends.types.requests import Phase, Thinking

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
# Models whose thought is a message of its own: gpt-oss, Muse and Inkling.
_MESSAGES = (
    HARMONY,
    Thinking(" to=self<|message|>", "<|eom|>", "<|start|>assistant", " to=user<|message|>", "<|message|>"),
    Thinking("<|content_thinking|>", "<|end_message|>", "<|message_model|>", "<|content_text|>", "<|content_text|>"),
)
# The keys of a message under which templates look for its thought.
THOUGHT_KEYS = ("thinking", "reasoning", "reasoning_content")
# The variables with which templates turn thinking on and off.
SWITCHES = ("enable_thinking", "thinking")
_ABOUT_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_THOUGHT, _ANSWER = "739100001", "739100002"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
# Enough for two markers and white space, a byte at a time.
_LAST_TOKENS = 96


def confirmed_markers(tokenizer: Tokenizer, encoder: ChatEncoder) -> Thinking | None:
    """The markers that the response template names, or that the chat template writes or strips.

    None means that nothing shows the model to be a reasoning model.
    """
    fields = (tokenizer.response_fields.get(name, {}) for name in THOUGHT_KEYS)
    pairs = ((field.get("open"), field.get("close")) for field in fields)
    named = [Thinking(start.strip(), end.strip()) for start, end in pairs if type(start) is type(end) is str]
    samples, source = _Samples(encoder), tokenizer.template_source
    if markers := next(filter(samples.writes, _MESSAGES), None):
        return markers
    spelt = (pair for pair in _PAIRS if pair.start in source or pair.end in source)
    candidates = (*spelt, *(Thinking(*pair) for pair in tag_pairs(source)))
    markers = named[0] if named else next(filter(samples.confirms, candidates), None)
    return markers and _with_gap(markers, source)


def likely_markers(tokenizer: Tokenizer) -> Thinking | None:
    """Well-known markers that the tokenizer has or its template mentions, for a job that says the model reasons."""
    if {"<|channel|>", "<|message|>", "<|start|>"} <= tokenizer.added_ids.keys():
        return HARMONY
    source = tokenizer.template_source
    if markers := next((pair for pair in _PAIRS if pair.start in source or pair.end in source), None):
        return _with_gap(markers, source)
    return next((pair for pair in _PAIRS if pair.end in tokenizer.added_ids), None)


def takes_thought_keys(encoder: ChatEncoder) -> bool:
    """Whether the template reads a message's thought from a key of its own, and not from the message's text."""
    return any(_THOUGHT in turn for turn in _Samples(encoder).turns)


def _with_gap(markers: Thinking, source: str) -> Thinking:
    return replace(markers, gap="\n\n" * (f"{markers.end}\n\n" in source.replace("\\n", "\n")))


class _Samples:
    """Sample renderings that show what a chat template does with a thought."""

    def __init__(self, encoder: ChatEncoder) -> None:
        self._encoder = encoder
        switches = [name for name in SWITCHES if not encoder.unread([name])]
        on, off = dict.fromkeys(switches, True), dict.fromkeys(switches, False)
        self._prompts = [encoder.sample_prompt(**options) for options in ({}, on, off)]
        thinking = {"content": _ANSWER} | dict.fromkeys(THOUGHT_KEYS, _THOUGHT)
        # Some templates keep a thought only before a tool call.
        self.turns = [encoder.sample_reply(thinking | fields, **on) for fields in ({}, {"tool_calls": [_CALL]})]
        self._before_answer = encoder.sample(encoder.sample_chat({"content": _ANSWER})).partition(_ANSWER)[0].rstrip()

    def confirms(self, markers: Thinking) -> bool:
        return self.writes(markers) or self._prompts_with(markers) or self._cuts_at(markers)

    def writes(self, markers: Thinking) -> bool:
        pattern = re.compile(rf"{re.escape(markers.start)}\s*{_THOUGHT}\s*{re.escape(markers.end)}")
        return any(pattern.search(prompt + turn) for prompt in ("", self._prompts[1]) for turn in self.turns)

    def _prompts_with(self, markers: Thinking) -> bool:
        """Whether a prompt opens a thought, closes an empty one, or tells the model its markers."""
        start, end = markers.start, markers.end
        if self._before_answer.endswith(start):
            return False  # The marker opens the answer, and not a thought.
        endings = [prompt.rstrip() for prompt in self._prompts]
        if any(ending.removesuffix(end).rstrip().endswith(start) for ending in endings):
            return True
        return bool(_ABOUT_THINKING.search(start)) and start in endings[0] and end in endings[0]

    def _cuts_at(self, markers: Thinking) -> bool:
        """Whether the template strips the text between these markers from an earlier turn."""
        chat = self._encoder.sample_chat({"content": f"{markers.start}{_THOUGHT}{markers.end}{_ANSWER}"})
        text = self._encoder.sample([*chat, chat[0]])
        return _ANSWER in text and _THOUGHT not in text


def phase_after(text: str, markers: Thinking) -> Phase:
    """Whether a prompt that ends in `text` leaves the assistant before its thought, in it, or in the answer."""
    ending = text.rstrip()
    if ending.endswith(markers.header or markers.end):
        return "answer"
    return "thought" if ending.endswith(markers.start.rstrip()) else "before"


def after_prompt(thinking: Thinking, tokenizer: Tokenizer, prompt: list[int], prefill: str) -> Thinking:
    """`thinking` with the phase in which the prompt ends. `prefill` is the chat's unfinished assistant turn."""
    phase: Phase = (
        "answer" if thinking.end in prefill else phase_after(tokenizer.decode(prompt[-_LAST_TOKENS:]), thinking)
    )
    if phase == "before" and prefill.strip():
        phase = "thought" if thinking.start.rstrip() in prefill else "answer"
    return thinking if phase == thinking.phase else replace(thinking, phase=phase)


def options_for_answering(markers: Thinking, encoder: ChatEncoder, job_options: dict[str, Any]) -> dict[str, Any]:
    """The chat options that make a prompt end where the answer begins, without overriding `job_options`."""
    phase = phase_after(encoder.sample_prompt(), markers)
    off = {name: False for name in SWITCHES if name not in job_options and not encoder.unread([name])}
    if phase != "answer" and off and phase_after(encoder.sample_prompt(**off), markers) == "answer":
        return off
    ending = {"thought": markers.end + markers.gap + markers.header, "before": markers.header}.get(phase)
    return {ENDING: ending} if ending else {}


class Split(NamedTuple):
    """A reply cut into its thought and its answer."""

    # Up to the end of the closing marker. Empty if the text has no thought.
    thought: str
    answer: str
    is_closed: bool = True


def markers_opening(text: str) -> Thinking | None:
    """The well-known pair of markers with which the text begins, if any."""
    return next((pair for pair in _PAIRS if text.lstrip().startswith(pair.start)), None)


def split_thought(text: str, markers: Thinking | None = None) -> Split:
    """Cut a reply after the thought that it begins with. Without `markers`, the well-known ones are tried."""
    begun, markers = text.lstrip(), markers or markers_opening(text)
    if markers is None or markers.phase == "answer":
        return Split("", text)
    thought, end, answer = text.partition(markers.end)
    # Some models leave out the opening marker.
    is_unopened = end and not markers.header and markers.start not in thought
    if markers.phase == "thought" or begun.startswith(markers.start.lstrip()) or is_unopened:
        return Split(thought + end, answer, bool(end))
    return Split("", text)
