"""The one loop for decoders: schedule, step, sample, finish."""

from collections.abc import Iterable, Iterator

from loguru import logger

from rowmill.backends.api import Failure, Group, Progress
from rowmill.backends.generation import GenerationHead
from rowmill.backends.sequence import Outcome, OutOfMemoryError, Scheduler, Step, Stepper

# Logits are as wide as the vocabulary, so only this many rows of them exist at a time.
_LOGIT_ROWS = 128
_TOO_LARGE = "out_of_memory: the row does not fit on the device even alone. Shorten it, or use a smaller model.dtype."


class Engine:
    def __init__(self, scheduler: Scheduler, stepper: Stepper, head: GenerationHead) -> None:
        self._scheduler, self._stepper, self._head = scheduler, stepper, head
        self._counters = scheduler.counters

    def run(self, groups: Iterable[Group]) -> Iterator[Progress]:
        pending = iter(groups)
        while True:
            while self._scheduler.wants_more and (group := next(pending, None)):
                self._scheduler.add([self._head.start(group.id, request) for request in group.requests])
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
        sequences = [span.sequence for span in step.spans if span.outputs]
        progress = Progress()
        for start in range(0, len(sequences), _LOGIT_ROWS):
            chunk = slice(start, start + _LOGIT_ROWS)
            for outcome in self._head.consume(sequences[chunk], self._stepper.logits(states[chunk])):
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
            failures = [Failure(key, _TOO_LARGE, retryable=True) for key in self._head.keys(sequence)]
            self._settle(Outcome(sequence, [*failures], []), progress)
        return progress
