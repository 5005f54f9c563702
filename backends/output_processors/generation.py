"""The head that generates: has the next tokens of each sample drawn, and ends or forks its sequence.

A step works on arrays by slot. A sample's `Completion` sees its tokens only when one of them may matter to it: a
possible stop, the end of a thought, the last that its limit allows, or any token under a constraint.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from rowmill.backends.model.text import Tokenizer
from rowmill.backends.output_processors.completion import Completion
from rowmill.backends.output_processors.masks import masks_of
from rowmill.backends.output_processors.starting import Completions
from rowmill.backends.output_processors.stops import Watchlist
from rowmill.backends.types.batch import ScheduledBatch
from rowmill.backends.types.conditions import embeddings_of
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
from rowmill.backends.types.protocols import Collected, SequenceUpdate
from rowmill.backends.types.ragged import Ragged, ragged_range
from rowmill.backends.types.requests import GenerateRequest
from rowmill.backends.types.results import Failure, Result
from rowmill.backends.types.sequence import Sequence, SequenceTable, pending_token

_SPARE_TOKENS = 256
_SAMPLE = np.dtype(
    [
        ("settings", np.float64, len(DrawSettings._fields)),
        ("seed", np.uint64),
        ("limit", np.int64),
        ("alternatives", np.int64),
        # The `Completion`'s properties of the same names, as they were when it was last visited.
        ("next_visit", np.int64),
        ("is_masked", np.bool_),
        ("may_be_masked", np.bool_),
    ],
    align=True,
)


@dataclass(frozen=True)
class _Round:
    """The draws of one step. A row has one for each of its samples, or as a lone sample one for each of its outputs."""

    table: SequenceTable
    # By row: its slot, its draws, the first of those, and whether several samples share it.
    slots: np.ndarray
    counts: np.ndarray
    firsts: np.ndarray
    is_shared: np.ndarray
    # By draw: its row, how many drafted tokens precede it, how many generated ones in all, and its `_SAMPLE`.
    rows: np.ndarray
    depths: np.ndarray
    steps: np.ndarray
    samples: np.ndarray


class GenerationProcessor:
    """A sequence's `work` is the list of the completions that share it."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        vocabulary: int,
        eos_ids: frozenset[int],
        codebooks: np.ndarray | None = None,
        fork_at_once: bool = False,
        threads: int = 1,
    ) -> None:
        """Samples share a sequence for as long as they draw the same tokens, or with `fork_at_once` only the prompt.

        That is for an engine which plans ahead: there a shared sequence would wait for each of its tokens.
        """
        self._codebooks, self._fork_at_once = codebooks, fork_at_once
        self._vocabulary = min(vocabulary, tokenizer.vocabulary) if tokenizer else vocabulary
        self._watchlist = Watchlist(self._vocabulary, tokenizer)
        self._completions = Completions(tokenizer, eos_ids, threads, self._watchlist.add)
        # By slot. The last two hold what has been drawn since the completion's last visit.
        self._samples, self._biases = Ragged(_SAMPLE), Ragged(BIAS)
        self._logprobs, self._alternatives = Ragged(np.float32, _SPARE_TOKENS), Ragged(ALTERNATIVE)
        # Until a request needs them, no step looks for penalties or biases.
        self._any_adjustments = False

    def start(self, table: SequenceTable, group: int, request: GenerateRequest) -> list[Sequence]:
        prompt, decoding = request.prompt, request.decoding
        self._any_adjustments |= decoding.adjusts_logits
        work = self._completions.start(request.samples, prompt, decoding)
        longest = len(prompt) + decoding.max_new_tokens - 1  # The last token is never fed back.
        embeddings = embeddings_of(request.conditions, self._codebooks)
        sequence = table.add(group, prompt, len(prompt), longest, work=work, branches=len(work), embeddings=embeddings)
        sequence.spare_length = decoding.max_new_tokens - decoding.planned_tokens
        return [self._enter(sequence)]

    def fail(self, sequence: Sequence, error: str, retryable: bool) -> list[Result]:
        return [Failure(completion.key, error, retryable) for completion in sequence.work]

    def submit(self, batch: ScheduledBatch, outputs: Outputs) -> Pending[Collected]:
        table = batch.table
        # A row whose draft failed has gone back, and its span in this step, planned ahead, is of no use.
        live = (batch.outputs > 0) & (table.ended[batch.slots] == 0) & (table.computed[batch.slots] == batch.stops)
        if not live.any():
            return lambda: Collected([])
        slots, widths, last_outputs = batch.slots[live], batch.outputs[live], batch.outputs.cumsum()[live] - 1
        sizes = self._samples.lengths[slots]
        counts, is_shared = widths * sizes, sizes > 1
        rows, places = ragged_range(counts)
        depths = np.where(is_shared[rows], 0, places)
        steps = (table.settled[slots] - table.prompt_lengths[slots])[rows] + depths
        samples = self._samples.values.take(self._samples.starts[slots][rows] + places - depths)
        own = _Round(table, slots, counts, counts.cumsum() - counts, is_shared, rows, depths, steps, samples)
        drawn = outputs.draw(self._draws(own, (last_outputs - widths + 1)[rows] + depths))
        # Only a lone sample with tokens left to draw can take its next step before this one's result is back.
        goes_on = ~is_shared & (steps + 1 < samples["limit"])[own.firsts + counts - 1]
        table.tokens.extend(slots, goes_on.astype(np.int64), pending_token(last_outputs[goes_on]))
        table.blocked[slots] = ~goes_on
        return partial(self._collect, own, drawn)

    def _enter(self, sequence: Sequence) -> Sequence:
        """Write what the steps need to know of a sequence's completions into the arrays."""
        table, slot, (first, *others) = sequence.table, sequence.slot, sequence.work
        self._samples[slot] = list(map(_sample_of, sequence.work))
        self._biases[slot], self._logprobs[slot], self._alternatives[slot] = list(first.decoding.logit_bias), (), ()
        if not others:
            table.draft_limits[slot] = sequence.prompt_length + first.limit - 1
            if len(stored := first.sample.stored_output):
                # Another checkpoint may have had other tokens.
                ids = np.asarray(stored, np.int64)
                table.stored_outputs[slot] = np.where((ids >= 0) & (ids < self._vocabulary), ids, 0)
                table.replaying[slot] = first.sample.replay
        return sequence

    def _draws(self, own: _Round, outputs: np.ndarray) -> SamplingBatch:
        return SamplingBatch(
            outputs=outputs,
            settings=own.samples["settings"].copy(),
            counters=np.stack([own.samples["seed"], own.steps.astype(np.uint64)], axis=1),
            masks=self._masks(own),
            vocabulary=self._vocabulary,
            adjustments=self._adjustments(own) if self._any_adjustments else None,
            top=int(own.samples["alternatives"].max()),
        )

    def _adjustments(self, own: _Round) -> LogitBias:
        table, slots, settings = own.table, own.slots, DrawSettings(*own.samples["settings"][own.firsts].T)
        prompts, stops = table.prompt_lengths[slots], table.tokens.lengths[slots]
        counts_output = (settings.presence_penalty != 0) | (settings.frequency_penalty != 0)
        starts = np.where(settings.repetition_penalty != 1, 0, np.where(counts_output, prompts, stops))
        # Where each row's first token would be in the history.
        origins, biased = (stops - starts).cumsum() - stops, self._biases.lengths[slots]
        ranges = np.stack([starts, prompts, prompts], axis=1)[own.rows]
        ranges[:, 2] += own.steps
        ranges = np.maximum(ranges, starts[own.rows, None]) + origins[own.rows, None]
        bias_ranges = np.stack([biased.cumsum() - biased, biased.cumsum()], axis=1)[own.rows]
        biases = self._biases.take(slots, 0 * biased, biased)
        return LogitBias(table.tokens.take(slots, starts, stops), biases, np.hstack([ranges, bias_ranges]))

    def _masks(self, own: _Round) -> np.ndarray:
        is_masked = own.samples["is_masked"] | (own.samples["may_be_masked"] & (own.depths > 0))
        if not is_masked.any():
            return np.zeros((len(own.rows), 0), np.int32)
        masked = []
        for row in np.unique(own.rows[is_masked]).tolist():
            sequence, first = own.table.sequences[own.slots[row]], int(own.firsts[row])
            if not own.is_shared[row]:
                self._catch_up(sequence)
            draft = sequence.tokens[sequence.settled :].tolist()
            masked += [(first + index, completion, draft) for index, completion in enumerate(sequence.work)]
        return masks_of(masked, len(own.rows), self._vocabulary, self._completions.guides)

    def _collect(self, own: _Round, pending: Pending[SampledTokens]) -> Collected:
        drawn, table, slots, rows = pending(), own.table, own.slots, own.rows
        is_lone = ~own.is_shared
        # A lone row keeps its draws up to the first that is not its draft's next token.
        kept = own.counts * is_lone
        if len(drafted := np.flatnonzero(own.depths + 1 < kept[rows])):
            places = (table.tokens.starts[slots] + table.settled[slots])[rows[drafted]] + own.depths[drafted]
            wrong = drafted[drawn.tokens[drafted] != table.tokens.values[places]]
            np.minimum.at(kept, rows[wrong], own.depths[wrong] + 1)
        is_kept = own.depths < kept[rows]
        table.settle(slots[is_lone], kept[is_lone], drawn.tokens[(own.firsts + kept - 1)[is_lone]])
        self._logprobs.extend(slots, kept, drawn.logprobs[is_kept])
        if drawn.top is not None:
            wanted = np.arange(drawn.top.shape[1]) < (own.samples["alternatives"] * is_kept)[:, None]
            self._alternatives.extend(slots, kept * own.samples["alternatives"][own.firsts], drawn.top[wanted])
        matters = self._watchlist.holds(drawn.tokens) | ~np.isfinite(drawn.logprobs)
        matters = (matters | (own.steps >= own.samples["next_visit"])) & is_kept | own.is_shared[rows]
        outcomes, unused, goes_on = [], 0, is_lone.copy()
        for row in np.unique(rows[matters]).tolist() if matters.any() else ():
            if (sequence := table.sequences[slots[row]]).ended:
                goes_on[row] = False
            elif own.is_shared[row]:
                outcomes += self._part_ways(sequence, drawn, int(own.firsts[row]))
            elif result := self._visit(sequence, int(kept[row])):
                outcomes.append(SequenceUpdate(sequence, [result], []))
                goes_on[row] = False
                unused += max(0, sequence.settled - sequence.prompt_length - len(sequence.work[0].tokens))
        rejected = slots[goes_on & (kept < own.counts)]
        generated, accepted = int(kept.sum() + own.counts[own.is_shared].sum()), int(kept.sum() - is_lone.sum())
        return Collected(outcomes, generated - unused, accepted, rejected if len(rejected) else None)

    def _catch_up(self, sequence: Sequence, but: int = 0) -> list[tuple[int, float]]:
        """Hand a lone completion its new tokens. Returns the last `but` instead, with their log-probabilities."""
        slot, completion = sequence.slot, sequence.work[0]
        logprobs = self._logprobs[slot].tolist()
        tokens = sequence.tokens[sequence.settled - len(logprobs) : sequence.settled].tolist()
        quiet = len(tokens) - but
        completion.extend(tokens[:quiet], logprobs[:quiet])
        self._logprobs.lengths[slot] = 0
        if completion.decoding.top_logprobs:
            completion.top += self._alternatives[slot].tobytes()
            self._alternatives.lengths[slot] = 0
        return list(zip(tokens[quiet:], logprobs[quiet:], strict=True))

    def _visit(self, sequence: Sequence, new: int) -> Result | None:
        """Have a lone completion look at each of its last `new` tokens. Returns its result if one of them ends it."""
        completion = sequence.work[0]
        for token, logprob in self._catch_up(sequence, but=new):
            if result := completion.push(token, logprob):
                return result
        sample = self._samples.values[self._samples.starts[sequence.slot]]
        sample["next_visit"], sample["is_masked"] = completion.next_visit, completion.is_masked
        return None

    def _part_ways(self, sequence: Sequence, drawn: SampledTokens, first: int) -> list[SequenceUpdate]:
        """The samples of a shared sequence end, fork, or go on together. Their draws start at `first`."""
        results: list[Result] = []
        going_on: dict[object, list[Completion]] = {}
        for draw, completion in enumerate(sequence.work, first):
            token = int(drawn.tokens[draw])
            if drawn.top is not None:
                completion.top += drawn.top[draw, : completion.decoding.top_logprobs].tobytes()
            if result := completion.push(token, float(drawn.logprobs[draw])):
                results.append(result)
            else:
                going_on.setdefault(completion if self._fork_at_once else token, []).append(completion)
        if len(going_on) != 1:
            branches = [sequence.branch(work[0].tokens[-1:], work, len(work)) for work in going_on.values()]
            return [SequenceUpdate(sequence, results, list(map(self._enter, branches)))]
        sequence.work = going_on.popitem()[1]
        sequence.table.settle(np.array([sequence.slot]), np.array([1]), np.array(sequence.work[0].tokens[-1:]))
        return [SequenceUpdate(self._enter(sequence), results, [sequence])]


def _sample_of(completion: Completion) -> tuple[object, ...]:
    """As a `_SAMPLE`."""
    sample, decoding = completion.sample, completion.decoding
    settings = sample.temperature, *(getattr(decoding, name) for name in DrawSettings._fields[1:])
    progress = completion.next_visit, completion.is_masked, completion.may_be_masked
    return settings, sample.seed, completion.limit, decoding.top_logprobs, *progress
