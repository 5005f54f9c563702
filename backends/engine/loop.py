"""The engine loop for decoders: schedule a batch, run it, and postprocess its outputs."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from loguru import logger

from rowmill.backends.memory import if_it_fits
from rowmill.backends.types.batch import (
    ModelRunner,
    OutputProcessor,
    ScheduledBatch,
    Scheduler,
    SequenceUpdate,
    StepUpdates,
)
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.outputs import Pending
from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import TOO_LARGE, EngineOutput


class EngineCore:
    """A back end made of a scheduler, a model runner and an output processor."""

    def __init__(
        self,
        scheduler: Scheduler,
        model_runner: ModelRunner,
        processor: OutputProcessor,
        plan_ahead: bool = False,
        processor_for: Callable[[ExecutionConfig], OutputProcessor] | None = None,
    ) -> None:
        """With `plan_ahead`, a step is postprocessed while the device already runs the next one.

        The model runner must then accept `pending_token`s, and a sequence that samples a stop token ends one step late.
        `processor_for` makes the output processor for `switch_task`.
        """
        self._scheduler, self._model_runner, self._processor, self._plan_ahead = (
            scheduler,
            model_runner,
            processor,
            plan_ahead,
        )
        self._counters, self._sequences = scheduler.counters, scheduler.sequences
        self._in_flight: Pending[StepUpdates] | None = None
        self._processor_for = processor_for

    def switch_task(self, execution: ExecutionConfig) -> None:
        assert self._processor_for is not None
        self._processor = self._processor_for(execution)

    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        remaining = iter(groups)
        while True:
            self._sequences.recycle()
            while self._scheduler.wants_more and (group := next(remaining, None)):
                if group.requests:
                    started = (self._processor.start(self._sequences, group.id, request) for request in group.requests)
                    self._scheduler.add(list(chain.from_iterable(started)))
                elif not self._scheduler.idle:
                    break
            if self._scheduler.idle:
                return
            output = EngineOutput()
            self._step(self._scheduler.schedule(), output)
            output.counters = dict(self._counters)
            self._counters.clear()
            yield output

    def _step(self, batch: ScheduledBatch, output: EngineOutput) -> None:
        for sequence in batch.too_large:
            output.results += [
                (sequence.group, failure) for failure in self._processor.fail(sequence, TOO_LARGE, retryable=True)
            ]
            self._sequences.remove(sequence)
        if not len(batch):
            return self._postprocess(output)
        outputs = if_it_fits(lambda: self._model_runner.forward(batch))
        if outputs is not None:
            self._scheduler.advance(batch)
        # Sampling needs each sequence's constraint and history to be up to date.
        self._postprocess(output)
        if outputs is None:
            return self._split(batch, output)
        if batch.num_outputs.any():
            self._in_flight = if_it_fits(lambda: self._processor.submit(batch, outputs))
            if self._in_flight is None:
                return self._split(batch, output)
        self._counters.update(steps=1, step_rows=len(batch), tokens_computed=batch.num_tokens)
        return None if self._plan_ahead else self._postprocess(output)

    def _postprocess(self, output: EngineOutput) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            updates, num_generated, num_accepted, rejected = in_flight()
            self._counters["tokens_generated"] += num_generated
            if num_accepted:
                self._counters["drafted_tokens_accepted"] += num_accepted
            if rejected is not None:
                self._scheduler.reject(rejected)
            for update in updates:
                self._apply(update, output)

    def _apply(self, update: SequenceUpdate, output: EngineOutput) -> None:
        sequence, results, successors = update
        output.results += [(sequence.group, result) for result in results]
        if successors == [sequence]:
            return
        if successors:
            self._scheduler.fork(sequence, successors)
        else:
            self._scheduler.release(sequence)
        self._sequences.remove(sequence)

    def _split(self, batch: ScheduledBatch, output: EngineOutput) -> None:
        self._counters["batches_split"] += 1
        output.degraded |= {span.sequence.group for span in batch.spans}
        if self._scheduler.shrink(batch):
            logger.warning("A batch ran out of memory and is split. Lower hardware.max_batch_tokens to avoid that.")
        elif not (sequence := batch.spans[0].sequence).ended:
            self._apply(SequenceUpdate(sequence, self._processor.fail(sequence, TOO_LARGE, retryable=True), []), output)
