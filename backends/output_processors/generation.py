"""The output processor for generation: samples the next tokens, and ends or forks sequences.

A step works on arrays indexed by slot. A sample's `Completion` is visited only for a token that may matter to it: a
possible stop, the end of a thought, the last token within its limit, or any token under a constraint.
"""

from collections import abc
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from rowmill.backends.model.text import Tokenizer
from rowmill.backends.output_processors.completion import Completion
from rowmill.backends.output_processors.constraints import GrammarCompiler
from rowmill.backends.output_processors.stops import StopConditions, StopTokenTable
from rowmill.backends.output_processors.thinking import ThinkingCompletion
from rowmill.backends.types.batch import ScheduledBatch, SequenceUpdate, StepUpdates
from rowmill.backends.types.outputs import (
    ALTERNATIVE,
    BIAS,
    DrawSettings,
    LogitBias,
    Outputs,
    Pending,
    SampledTokens,
    SamplingBatch,
)
from rowmill.backends.types.prompts import embeddings_of
from rowmill.backends.types.requests import GenerateRequest, Sample, SamplingParams
from rowmill.backends.types.results import Failure, Generation, Result
from rowmill.backends.types.sequence import RaggedArray, Sequence, SequenceTable, pending_token, ragged_range

_SPARE_TOKENS = 256
_CACHED_STOPS = 256
_SAMPLE = np.dtype(
    [
        ("settings", np.float64, len(DrawSettings._fields)),
        ("seed", np.uint64),
        ("limit", np.int64),
        ("alternatives", np.int64),
        # Copies of the `Completion` properties of the same names, as of its last visit.
        ("next_visit", np.int64),
        ("is_masked", np.bool_),
        ("may_be_masked", np.bool_),
    ],
    align=True,
)


@dataclass(frozen=True)
class _StepDraws:
    """The draws of one step. A shared row has one per sample; a single-sample row has one per output."""

    table: SequenceTable
    # By row: the slot, the number of draws, the index of the first, and whether several samples share the row.
    slots: np.ndarray
    counts: np.ndarray
    firsts: np.ndarray
    is_shared: np.ndarray
    # By draw: the row, the drafted tokens before it, all generated tokens before it, and its `_SAMPLE` record.
    rows: np.ndarray
    depths: np.ndarray
    steps: np.ndarray
    samples: np.ndarray


class GenerationProcessor:
    """Generates samples. A sequence's `work` is the list of the `Completion`s that share it."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        vocabulary: int,
        eos_ids: frozenset[int],
        codebooks: np.ndarray | None = None,
        fork_at_once: bool = False,
        threads: int = 1,
    ) -> None:
        """Samples share a sequence while they draw the same tokens, or with `fork_at_once` only for the prompt.

        `fork_at_once` suits an engine that plans ahead, where a shared sequence would wait for each of its tokens.
        """
        self._codebooks, self._fork_at_once = codebooks, fork_at_once
        self._vocabulary = min(vocabulary, tokenizer.vocabulary) if tokenizer else vocabulary
        self._stop_tokens = StopTokenTable(self._vocabulary, tokenizer)
        self._completions = CompletionFactory(tokenizer, eos_ids, threads, self._stop_tokens.add)
        # By slot. The log-probabilities are those sampled since the completion's last visit.
        self._samples, self._biases = RaggedArray(_SAMPLE), RaggedArray(BIAS)
        self._logprobs, self._alternatives = RaggedArray(np.float32, _SPARE_TOKENS), RaggedArray(ALTERNATIVE)
        # Until a request needs them, no step looks for penalties or biases.
        self._needs_logit_bias = False

    def start(self, table: SequenceTable, group: int, request: GenerateRequest) -> list[Sequence]:
        prompt, params = request.prompt, request.params
        self._needs_logit_bias |= params.adjusts_logits
        work = self._completions.start(request.samples, prompt, params)
        longest = len(prompt) + params.max_new_tokens - 1  # The last token is never fed back.
        embeddings = embeddings_of(request.conditions, self._codebooks)
        sequence = table.add(group, prompt, len(prompt), longest, work=work, branches=len(work), embeddings=embeddings)
        sequence.spare_length = params.max_new_tokens - params.planned_tokens
        sequence.has_next_turn = params.has_next_turn
        return [self._register(sequence)]

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        return [Failure(completion.key, error, retryable) for completion in sequence.work]

    def submit(self, batch: ScheduledBatch, outputs: Outputs) -> Pending[StepUpdates]:
        table = batch.table
        # Skip spans that were planned ahead for a row that has since ended or been rolled back.
        live = (
            (batch.num_outputs > 0) & (table.ended[batch.slots] == 0) & (table.num_computed[batch.slots] == batch.stops)
        )
        if not live.any():
            return lambda: StepUpdates([])
        slots, widths, last_outputs = batch.slots[live], batch.num_outputs[live], batch.num_outputs.cumsum()[live] - 1
        sizes = self._samples.lengths[slots]
        counts, is_shared = widths * sizes, sizes > 1
        rows, indices = ragged_range(counts)
        depths = np.where(is_shared[rows], 0, indices)
        steps = (table.num_final[slots] - table.prompt_lengths[slots])[rows] + depths
        samples = self._samples.values.take(self._samples.starts[slots][rows] + indices - depths)
        draws = _StepDraws(table, slots, counts, counts.cumsum() - counts, is_shared, rows, depths, steps, samples)
        sampled = outputs.draw(self._sampling_batch(draws, (last_outputs - widths + 1)[rows] + depths))
        # Only a single sample below its limit can run its next step before this result arrives.
        continues = ~is_shared & (steps + 1 < samples["limit"])[draws.firsts + counts - 1]
        table.tokens.extend(slots, continues.astype(np.int64), pending_token(last_outputs[continues]))
        table.blocked[slots] = ~continues
        return partial(self._collect, draws, sampled)

    def _register(self, sequence: Sequence) -> Sequence:
        """Copy what steps need from a sequence's completions into the arrays."""
        table, slot, (first, *others) = sequence.table, sequence.slot, sequence.work
        self._samples[slot] = list(map(_sample_record, sequence.work))
        self._biases[slot], self._logprobs[slot], self._alternatives[slot] = list(first.params.logit_bias), (), ()
        if not others:
            table.draft_limits[slot] = sequence.prompt_length + first.limit - 1
            if len(stored := first.sample.stored_output):
                # The output may come from a checkpoint with a larger vocabulary.
                ids = np.asarray(stored, np.int64)
                table.stored_outputs[slot] = np.where((ids >= 0) & (ids < self._vocabulary), ids, 0)
                table.replaying[slot] = first.sample.replay
        return sequence

    def _sampling_batch(self, draws: _StepDraws, outputs: np.ndarray) -> SamplingBatch:
        return SamplingBatch(
            outputs=outputs,
            settings=draws.samples["settings"].copy(),
            counters=np.stack([draws.samples["seed"], draws.steps.astype(np.uint64)], axis=1),
            masks=self._masks(draws),
            vocabulary=self._vocabulary,
            logit_bias=self._logit_bias(draws) if self._needs_logit_bias else None,
            top=int(draws.samples["alternatives"].max()),
        )

    def _logit_bias(self, draws: _StepDraws) -> LogitBias:
        table, slots, settings = draws.table, draws.slots, DrawSettings(*draws.samples["settings"][draws.firsts].T)
        prompts, stops = table.prompt_lengths[slots], table.tokens.lengths[slots]
        counts_output = (settings.presence_penalty != 0) | (settings.frequency_penalty != 0)
        starts = np.where(settings.repetition_penalty != 1, 0, np.where(counts_output, prompts, stops))
        # Where each row's first token would be in the history.
        origins, biased = (stops - starts).cumsum() - stops, self._biases.lengths[slots]
        ranges = np.stack([starts, prompts, prompts], axis=1)[draws.rows]
        ranges[:, 2] += draws.steps
        ranges = np.maximum(ranges, starts[draws.rows, None]) + origins[draws.rows, None]
        bias_ranges = np.stack([biased.cumsum() - biased, biased.cumsum()], axis=1)[draws.rows]
        biases = self._biases.take(slots, 0 * biased, biased)
        return LogitBias(table.tokens.take(slots, starts, stops), biases, np.hstack([ranges, bias_ranges]))

    def _masks(self, draws: _StepDraws) -> np.ndarray:
        is_masked = draws.samples["is_masked"] | (draws.samples["may_be_masked"] & (draws.depths > 0))
        if not is_masked.any():
            return np.zeros((len(draws.rows), 0), np.int32)
        masked = []
        for row in np.unique(draws.rows[is_masked]).tolist():
            sequence, first = draws.table.sequences[draws.slots[row]], int(draws.firsts[row])
            if not draws.is_shared[row]:
                self._catch_up(sequence)
            draft = sequence.tokens[sequence.num_final :].tolist()
            masked += [(first + index, completion, draft) for index, completion in enumerate(sequence.work)]
        return _token_masks(masked, len(draws.rows), self._vocabulary, self._completions.grammars)

    def _collect(self, draws: _StepDraws, pending: Pending[SampledTokens]) -> StepUpdates:
        sampled, table, slots, rows = pending(), draws.table, draws.slots, draws.rows
        is_single = ~draws.is_shared
        # A single-sample row keeps its draws up to and including the first that differs from its draft.
        kept = draws.counts * is_single
        if len(drafted := np.flatnonzero(draws.depths + 1 < kept[rows])):
            indices = (table.tokens.starts[slots] + table.num_final[slots])[rows[drafted]] + draws.depths[drafted]
            wrong = drafted[sampled.tokens[drafted] != table.tokens.values[indices]]
            np.minimum.at(kept, rows[wrong], draws.depths[wrong] + 1)
        is_kept = draws.depths < kept[rows]
        table.settle(slots[is_single], kept[is_single], sampled.tokens[(draws.firsts + kept - 1)[is_single]])
        self._logprobs.extend(slots, kept, sampled.logprobs[is_kept])
        if sampled.top is not None:
            wanted = np.arange(sampled.top.shape[1]) < (draws.samples["alternatives"] * is_kept)[:, None]
            self._alternatives.extend(slots, kept * draws.samples["alternatives"][draws.firsts], sampled.top[wanted])
        matters = self._stop_tokens.may_stop(sampled.tokens) | ~np.isfinite(sampled.logprobs)
        matters = (matters | (draws.steps >= draws.samples["next_visit"])) & is_kept | draws.is_shared[rows]
        updates, num_unused, continues = [], 0, is_single.copy()
        for row in np.unique(rows[matters]).tolist() if matters.any() else ():
            if (sequence := table.sequences[slots[row]]).ended:
                continues[row] = False
            elif draws.is_shared[row]:
                updates += self._advance_shared(sequence, sampled, int(draws.firsts[row]))
            elif result := self._visit(sequence, int(kept[row])):
                updates.append(SequenceUpdate(sequence, [result], []))
                continues[row] = False
                num_unused += max(0, sequence.num_final - sequence.prompt_length - len(sequence.work[0].tokens))
        rejected = slots[continues & (kept < draws.counts)]
        num_generated, num_accepted = (
            int(kept.sum() + draws.counts[draws.is_shared].sum()),
            int(kept.sum() - is_single.sum()),
        )
        return StepUpdates(updates, num_generated - num_unused, num_accepted, rejected if len(rejected) else None)

    def _catch_up(self, sequence: Sequence, held_back: int = 0) -> list[tuple[int, float]]:
        """Give a single completion its new tokens. The last `held_back` are returned, with their log-probabilities."""
        slot, completion = sequence.slot, sequence.work[0]
        logprobs = self._logprobs[slot].tolist()
        tokens = sequence.tokens[sequence.num_final - len(logprobs) : sequence.num_final].tolist()
        num_unchecked = len(tokens) - held_back
        completion.extend(tokens[:num_unchecked], logprobs[:num_unchecked])
        self._logprobs.lengths[slot] = 0
        if completion.params.top_logprobs:
            completion.top += self._alternatives[slot].tobytes()
            self._alternatives.lengths[slot] = 0
        return list(zip(tokens[num_unchecked:], logprobs[num_unchecked:], strict=True))

    def _visit(self, sequence: Sequence, num_new: int) -> Result | None:
        """Have a single completion check its last `num_new` tokens. Returns its result if one of them ends it."""
        completion = sequence.work[0]
        for token, logprob in self._catch_up(sequence, held_back=num_new):
            if result := completion.push(token, logprob):
                return result
        sample = self._samples.values[self._samples.starts[sequence.slot]]
        sample["next_visit"], sample["is_masked"] = completion.next_visit, completion.is_masked
        return None

    def _advance_shared(self, sequence: Sequence, sampled: SampledTokens, first: int) -> list[SequenceUpdate]:
        """Advance the samples of a shared sequence, whose draws start at `first`. They end, fork or stay together."""
        results: list[Result] = []
        continuing: dict[object, list[Completion]] = {}
        for draw, completion in enumerate(sequence.work, first):
            token = int(sampled.tokens[draw])
            if sampled.top is not None:
                completion.top += sampled.top[draw, : completion.params.top_logprobs].tobytes()
            if result := completion.push(token, float(sampled.logprobs[draw])):
                results.append(result)
            else:
                continuing.setdefault(completion if self._fork_at_once else token, []).append(completion)
        if len(continuing) != 1:
            branches = [sequence.branch(work[0].tokens[-1:], work, len(work)) for work in continuing.values()]
            return [SequenceUpdate(sequence, results, list(map(self._register, branches)))]
        sequence.work = continuing.popitem()[1]
        sequence.table.settle(np.array([sequence.slot]), np.array([1]), np.array(sequence.work[0].tokens[-1:]))
        return [SequenceUpdate(self._register(sequence), results, [sequence])]


def _sample_record(completion: Completion) -> tuple[object, ...]:
    """The completion's `_SAMPLE` record."""
    sample, params = completion.sample, completion.params
    settings = sample.temperature, *(getattr(params, name) for name in DrawSettings._fields[1:])
    visit_state = completion.next_visit, completion.is_masked, completion.may_be_masked
    return settings, sample.seed, completion.limit, params.top_logprobs, *visit_state


class CompletionFactory:
    """Creates the `Completion`s of a request, and caches their grammars and stop conditions."""

    def __init__(
        self, tokenizer: Tokenizer | None, eos_ids: frozenset[int], threads: int = 1,
        watch: Callable[[StopConditions], StopConditions] = lambda stops: stops,
    ) -> None:  # fmt: skip
        """`watch` is called with each new `StopConditions`, and must return it."""
        self._tokenizer, self.grammars = tokenizer, GrammarCompiler(tokenizer, eos_ids, threads)
        self._stops = lru_cache(_CACHED_STOPS)(lambda rules: watch(StopConditions(rules, eos_ids, tokenizer)))

    def start(
        self, samples: abc.Sequence[Sample], prompt: abc.Sequence[int], params: SamplingParams
    ) -> list[Completion]:
        tokenizer, thinking = self._tokenizer, params.thinking
        stops = self._stops(
            SamplingParams(0, stop=params.stop, stop_token_ids=params.stop_token_ids, ignore_eos=params.ignore_eos)
        )
        if not (thinking and tokenizer):
            return [Completion(sample, prompt, params, stops, tokenizer, self.grammars) for sample in samples]
        markers = self._stops(SamplingParams(0, stop=tuple(filter(None, [thinking.end, thinking.header_end]))))
        return [
            ThinkingCompletion(sample, prompt, params, stops, tokenizer, self.grammars, markers) for sample in samples
        ]

    def reread(self, earlier: Generation, prompt: abc.Sequence[int], params: SamplingParams) -> Generation | None:
        """Derive text and thought again from the stored tokens, under `params`. None if they would end elsewhere."""
        tokens = earlier.token_ids or []
        (completion,) = self.start([Sample(earlier.key)], prompt, params)
        for count, token in enumerate(tokens, 1):
            if result := completion.push(token, 0.0):
                if count < len(tokens) or not isinstance(result, Generation):
                    return None
                return replace(earlier, text=result.text, thought=result.thought, finish_reason=result.finish_reason)
        return None


def _token_masks(
    masked: list[tuple[int, Completion, list[int]]], num_draws: int, vocabulary: int, grammars: GrammarCompiler
) -> np.ndarray:
    """Build `SamplingBatch.masks`. `masked` holds (first draw, completion, draft) for each sample that needs a mask.

    Later draws follow the draft. A copy of the completion is stepped through it, so the completion itself is never
    rolled back. If the draft ends the copy, the remaining draws are unused.
    """
    if any(completion.params.constraint for _, completion, _ in masked):
        vocabulary = grammars.vocabulary
    masks = np.full((num_draws, -(-vocabulary // 32)), -1, np.int32)
    current, depth = [(draw, copy(completion) if draft else completion, draft) for draw, completion, draft in masked], 0
    while current:
        grammars.fill(
            masks, [(matcher, draw + depth) for draw, completion, _ in current if (matcher := completion.matcher)]
        )
        for draw, completion, _ in current:
            completion.restrict_mask(masks[draw + depth])
        current = [
            (draw, completion, draft)
            for draw, completion, draft in current
            if depth < len(draft) and completion.push(draft[depth], 0.0) is None
        ]
        depth += 1
    return masks
