"""A sample that may think before it answers. Markers are found in the decoded text, so they may span tokens."""

from collections import deque
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np

from rowmill.backends.model.text import Continuation, Tokenizer
from rowmill.backends.output_processors.completion import Completion
from rowmill.backends.output_processors.constraints import GrammarCompiler
from rowmill.backends.output_processors.stops import StopConditions
from rowmill.backends.types.requests import Sample, SamplingParams
from rowmill.backends.types.results import Failure, FinishReason, Generation, Thought


class ThinkingCompletion(Completion):
    """A completion with four phases: `before` a thought, `thought`, the answer's `header`, and `answer`."""

    def __init__(
        self, sample: Sample, prompt: Sequence[int], params: SamplingParams, stops: StopConditions,
        tokenizer: Tokenizer, grammars: GrammarCompiler, markers: StopConditions,
    ) -> None:  # fmt: skip
        """The strings of `markers` are the end markers of a thought and of a header."""
        super().__init__(sample, prompt, params, stops, tokenizer, grammars)
        assert params.thinking is not None
        self._thinking, self._markers, self._encode = params.thinking, markers, tokenizer.encode
        self._phase: str = params.thinking.phase
        # The text including special tokens, and how many tokens it covers.
        self._marked, self._num_marked = Continuation(tokenizer, prompt, with_special=True), 0
        # Where the phase began, in that text and in tokens, and where the search for its end marker resumes.
        self._phase_start = self._phase_tokens = self._search_start = 0
        self._thought, self._answer_start, self._skips_space = Thought("", 0, True), 0, False
        self._forced: deque[int] = deque()
        if self._phase == "thought":
            self._begin_thought(0)
        elif self._phase == "before" and self.constraint and self._thinking.header:
            # A constraint cannot tell the start of a thought from that of a header.
            self._force(self._thinking.start)

    def __copy__(self) -> Self:
        other = super().__copy__()
        other._marked, other._forced = copy(self._marked), self._forced.copy()
        return other

    @property
    def is_masked(self) -> bool:
        return bool(self._forced or self.params.constraint)

    @property
    def may_be_masked(self) -> bool:
        return super().may_be_masked or self._thinking.budget is not None

    @property
    def next_visit(self) -> int:
        if self._phase == "before":
            return len(self.tokens)
        if self._phase == "thought" and self._thinking.budget is not None:
            return min(super().next_visit, self._phase_tokens + self._thinking.budget - 1)
        return super().next_visit

    def restrict_mask(self, mask: np.ndarray) -> None:
        bits = mask.view(np.uint32)
        if self._forced:
            bits[:] = 0
            _set_bit(bits, self._forced[0], True)
        elif self._phase == "before" and self.constraint:
            _set_bit(bits, self._encode(self._thinking.start)[0], True)
        elif self._phase == "thought" and self.params.constraint:
            for token in self._stops.eos_ids:
                _set_bit(bits, token, False)

    def _check_token(self, token: int) -> Generation | Failure | None:
        if self._phase == "answer":
            return super()._check_token(token)
        if self._forced:
            self._forced.popleft()
        elif token in self._stops.eos_ids or token in self.params.stop_token_ids:
            self._phase = "answer" if self._phase == "before" else self._phase
            return super()._check_token(token)
        if self._phase == "before":
            self._look_for_start(token)
            if self._phase == "answer":
                return self._stop_so_far() or super()._check_token(token)
        elif self._phase == "header" and self.params.constraint:
            if not self._forced:
                self._begin_answer("")
        elif self._markers.may_complete_a_string(token):
            self._look_for_end()
        if self._phase == "thought":
            self._enforce_budget()
        elif self._phase == "answer" and (result := self._stop_so_far()):
            return result
        return self._finish(self._text(len(self.tokens)), "length") if len(self.tokens) == self.limit else None

    def _look_for_start(self, token: int) -> None:
        start = self._thinking.start.lstrip()
        if self.constraint:
            first, *rest = self._encode(self._thinking.start)
            if token != first:
                self._phase = "answer"
                return
            self._constrain(None)
            self._forced = deque(rest)
        text = self._marked_text(0)
        if text.lstrip().startswith(start):
            self._begin_thought(text.index(start) + len(start))
        elif not (self._forced or start.startswith(text.lstrip())):
            self._phase = "header" if self._thinking.header else "answer"
            if self._thinking.header:
                self._look_for_end()

    def _begin_thought(self, at: int) -> None:
        self._phase, self._phase_start, self._search_start, self._phase_tokens = "thought", at, at, len(self.tokens)
        self._constrain(None)
        self._enforce_budget()

    def _enforce_budget(self) -> None:
        if not self._forced and len(self.tokens) - self._phase_tokens == self._thinking.budget:
            self._force(self._thinking.end)

    def _look_for_end(self) -> None:
        thinking, constraint, search_start = self._thinking, self.params.constraint, self._search_start
        marker = thinking.end if self._phase == "thought" else thinking.header_end
        before, match, rest = self._marked_text(search_start).partition(marker)
        if not match:
            self._search_start = max(search_start, self._marked.settled - len(marker) + 1)
            return
        if self._phase == "thought":
            text = self._marked.text[self._phase_start : search_start + len(before)]
            self._thought = Thought(text.strip(), len(self.tokens), True)
            self._phase, self._search_start = "header", search_start + len(before) + len(marker)
            self._forced.clear()
            if constraint:
                # A grammar of calls has its own header.
                self._force(thinking.gap.removeprefix(rest) + thinking.header * (constraint.kind != "calls"))
            if self._forced or (thinking.header and not constraint):
                return
        self._begin_answer("" if constraint else rest)

    def _begin_answer(self, begun: str) -> None:
        """Enter the answer phase. `begun` is the start of the answer that the last token already holds."""
        self._phase, self._skips_space = "answer", True
        self._constrain(self.params.constraint)
        self._answer_start = self._num_searched = len(self._decode(len(self.tokens)).text) - len(begun)

    def _force(self, text: str) -> None:
        self._forced.extend(self._encode(text))
        self._constrain(None)

    def _marked_text(self, start: int) -> str:
        self._marked.extend(self.tokens[self._num_marked :])
        self._num_marked = len(self.tokens)
        return self._marked.text_from(start)

    def _stop_so_far(self) -> Generation | None:
        text = self._text_before_stop() if self._stops.strings else None
        return None if text is None else self._finish(text, "stop")

    def _text_before_stop(self) -> str | None:
        """As in `Completion`, but white space after a thought is not part of the answer."""
        if self._skips_space:
            text = self._decode(len(self.tokens)).text_from(self._answer_start)
            self._answer_start = self._num_searched = self._answer_start + len(text) - len(text.lstrip())
            self._skips_space = not text.strip()
        return super()._text_before_stop()

    def _finish(self, text: str | None, reason: FinishReason) -> Generation:
        answer, thought = (text or "")[self._answer_start :], self._thought
        if self._phase == "before" and not self._marked.text.strip():
            self._phase = "answer"  # No part of a marker was generated.
        if self._phase == "thought":
            self._marked.extend(self.tokens[self._num_marked : len(self.tokens) - (reason != "length")])
            thought = Thought(self._marked.text_from(self._phase_start).strip(), len(self.tokens), False)
        elif self._phase == "before":
            thought = Thought("", len(self.tokens), False)
        if self._phase != "answer":
            answer = ""
        elif self._skips_space and not self.params.constraint:
            answer = answer.lstrip()
        result = super()._finish(answer, reason)
        result.thought = thought
        return result


def _set_bit(bits: np.ndarray, token: int, allowed: bool) -> None:
    if token // 32 < len(bits):
        bit = np.uint32(1 << token % 32)
        bits[token // 32] = bits[token // 32] | bit if allowed else bits[token // 32] & ~bit
