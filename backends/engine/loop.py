"""The one loop for decoders: schedule, step, sample, finish."""

from collections.abc import Iterable, Iterator

from loguru import logger

from rowmill.backends.types.requests import Group
from rowmill.backends.types.results import TOO_LARGE, Progress
from rowmill.backends.types.sequence import Head, Outcome, OutOfMemoryError, Scheduler, Step, Stepper


class Engine:
    def __init__(self, scheduler: Scheduler, stepper: Stepper, head: Head) -> None:
        self._scheduler, self._stepper, self._head = scheduler, stepper, head
        self._counters = scheduler.counters

    def run(self, groups: Iterable[Group]) -> Iterator[Progress]:
        pending = iter(groups)
        while True:
            while self._scheduler.wants_more and (group := next(pending, None)):
                self._scheduler.add(
                    [each for request in group.requests for each in self._head.start(group.id, request)]
                )
            if self._scheduler.idle:
                return
            progress = self._step(self._scheduler.schedule())
            progress.counters = dict(self._counters)
            self._counters.clear()
            yield progress

    def _step(self, step: Step) -> Progress:
        try:
            states = self._stepper.forward(step)
        except OutOfMemoryError:
            return self._split(step)
        self._scheduler.advance(step)
        self._counters.update(steps=1, step_rows=len(step.spans))
        self._counters["tokens_computed"] += sum(span.stop - span.start for span in step.spans)
        progress = Progress()
        if spans := [span for span in step.spans if span.outputs]:
            for outcome in self._head.consume(spans, lambda rows: self._stepper.logits(states[rows])):
                self._settle(outcome, progress)
        return progress

    def _settle(self, outcome: Outcome, progress: Progress) -> None:
        progress.results += [(outcome.sequence.group, result) for result in outcome.results]
        self._counters["tokens_generated"] += outcome.generated
        if not outcome.successors:
            self._scheduler.release(outcome.sequence)
        elif outcome.successors != [outcome.sequence]:
            self._scheduler.fork(outcome.sequence, outcome.successors)

    def _split(self, step: Step) -> Progress:
        self._counters["batches_split"] += 1
        progress = Progress(degraded={span.sequence.group for span in step.spans})
        if self._scheduler.shrink(step):
            logger.warning("A batch ran out of memory and is split. Lower hardware.max_batch_tokens to avoid that.")
        else:
            sequence = step.spans[0].sequence
            self._settle(Outcome(sequence, self._head.fail(sequence, TOO_LARGE, retryable=True), []), progress)
        return progress
