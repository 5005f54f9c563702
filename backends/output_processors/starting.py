"""Starts a sample's `Completion`, for the engine to feed or for tokens that were drawn earlier."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from rowmill.backends.model.text import Tokenizer
from rowmill.backends.output_processors.completion import Completion
from rowmill.backends.output_processors.constraints import Guides
from rowmill.backends.output_processors.stops import Stops
from rowmill.backends.output_processors.thinking import ThinkingCompletion
from rowmill.backends.types.requests import Sample, SamplingParams
from rowmill.backends.types.results import Generation

_CACHED_STOPS = 256


class Completions:
    def __init__(
        self, tokenizer: Tokenizer | None, eos_ids: frozenset[int], threads: int = 1,
        watch: Callable[[Stops], Stops] = lambda stops: stops,
    ) -> None:  # fmt: skip
        """`watch` is shown each new set of stops, and returns it."""
        self._tokenizer, self.guides = tokenizer, Guides(tokenizer, eos_ids, threads)
        self._stops = lru_cache(_CACHED_STOPS)(lambda rules: watch(Stops(rules, eos_ids, tokenizer)))

    def start(self, samples: Sequence[Sample], prompt: Sequence[int], decoding: SamplingParams) -> list[Completion]:
        tokenizer, thinking = self._tokenizer, decoding.thinking
        stops = self._stops(
            SamplingParams(
                0, stop=decoding.stop, stop_token_ids=decoding.stop_token_ids, ignore_eos=decoding.ignore_eos
            )
        )
        if not (thinking and tokenizer):
            return [Completion(sample, prompt, decoding, stops, tokenizer, self.guides) for sample in samples]
        markers = self._stops(SamplingParams(0, stop=tuple(filter(None, [thinking.end, thinking.header_end]))))
        return [ThinkingCompletion(each, prompt, decoding, stops, tokenizer, self.guides, markers) for each in samples]

    def reread(self, earlier: Generation, prompt: Sequence[int], decoding: SamplingParams) -> Generation | None:
        """The text and the thought of its tokens under `decoding`. None if they would not end where they do."""
        tokens = earlier.token_ids or []
        (completion,) = self.start([Sample(earlier.key)], prompt, decoding)
        for count, token in enumerate(tokens, 1):
            if result := completion.push(token, 0.0):
                if count < len(tokens) or not isinstance(result, Generation):
                    return None
                return replace(earlier, text=result.text, thought=result.thought, finish_reason=result.finish_reason)
        return None
