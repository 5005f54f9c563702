"""The one loop for decoders: schedule a batch, run it, and settle its results."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from loguru import logger

from rowmill.backends.memory import if_it_fits
from rowmill.backends.types.batch import ScheduledBatch
from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.outputs import Pending
from rowmill.backends.types.protocols import Collected, ModelRunner, OutputProcessor, Scheduler, SequenceUpdate
from rowmill.backends.types.requests import RequestGroup
from rowmill.backends.types.results import TOO_LARGE, EngineOutput


class EngineCore:
    def __init__(
        self,
        scheduler: Scheduler,
        model_runner: ModelRunner,
        head: OutputProcessor,
        plan_ahead: bool = False,
        processor_for: Callable[[ExecutionConfig], OutputProcessor] | None = None,
    ) -> None:
        """With `plan_ahead`, a step is settled only when the device has been given the next, and so while that runs.

        The stepper must then take a `pending_token`. A row that ends by what it drew is retired a step late.
        """
        self._scheduler, self._model_runner, self._head, self._plan_ahead = scheduler, model_runner, head, plan_ahead
        self._counters, self._sequences = scheduler.counters, scheduler.sequences
        self._unsettled: Pending[Collected] | None = None
        self._head_for = processor_for

    def switch_task(self, execution: ExecutionConfig) -> None:
        assert self._head_for is not None
        self._head = self._head_for(execution)

    def run(self, groups: Iterable[RequestGroup]) -> Iterator[EngineOutput]:
        pending = iter(groups)
        while True:
            self._sequences.recycle()
            while self._scheduler.wants_more and (group := next(pending, None)):
                if group.requests:
                    started = (self._head.start(self._sequences, group.id, request) for request in group.requests)
                    self._scheduler.add(list(chain.from_iterable(started)))
                elif not self._scheduler.idle:
                    break
            if self._scheduler.idle:
                return
            progress = EngineOutput()
            self._step(self._scheduler.schedule(), progress)
            progress.counters = dict(self._counters)
            self._counters.clear()
            yield progress

    def _step(self, batch: ScheduledBatch, progress: EngineOutput) -> None:
        for sequence in batch.too_large:
            progress.results += [
                (sequence.group, each) for each in self._head.fail(sequence, TOO_LARGE, retryable=True)
            ]
            self._sequences.remove(sequence)
        if not len(batch):
            return self._settle(progress)
        outputs = if_it_fits(lambda: self._model_runner.forward(batch))
        if outputs is not None:
            self._scheduler.advance(batch)
        # Before the next draw, which needs each row's constraint and history to be up to date.
        self._settle(progress)
        if outputs is None:
            return self._split(batch, progress)
        if batch.outputs.any():
            self._unsettled = if_it_fits(lambda: self._head.submit(batch, outputs))
            if self._unsettled is None:
                return self._split(batch, progress)
        self._counters.update(steps=1, step_rows=len(batch), tokens_computed=batch.tokens)
        return None if self._plan_ahead else self._settle(progress)

    def _settle(self, progress: EngineOutput) -> None:
        unsettled, self._unsettled = self._unsettled, None
        if unsettled:
            outcomes, generated, accepted, rejected = unsettled()
            self._counters["tokens_generated"] += generated
            if accepted:
                self._counters["drafted_tokens_accepted"] += accepted
            if rejected is not None:
                self._scheduler.reject(rejected)
            for outcome in outcomes:
                self._follow(outcome, progress)

    def _follow(self, outcome: SequenceUpdate, progress: EngineOutput) -> None:
        sequence, results, successors = outcome
        progress.results += [(sequence.group, result) for result in results]
        if successors == [sequence]:
            return
        if successors:
            self._scheduler.fork(sequence, successors)
        else:
            self._scheduler.release(sequence)
        self._sequences.remove(sequence)

    def _split(self, batch: ScheduledBatch, progress: EngineOutput) -> None:
        self._counters["batches_split"] += 1
        progress.degraded |= {span.sequence.group for span in batch.spans}
        if self._scheduler.shrink(batch):
            logger.warning("A batch ran out of memory and is split. Lower hardware.max_batch_tokens to avoid that.")
        elif not (sequence := batch.spans[0].sequence).ended:
            self._follow(SequenceUpdate(sequence, self._head.fail(sequence, TOO_LARGE, retryable=True), []), progress)
