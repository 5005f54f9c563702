"""Counts what a run has done, and shows it: a bar on a terminal or in a notebook, a log line now and then elsewhere."""

import time
from collections import Counter
from datetime import timedelta

from loguru import logger

from rowmill.runner.execute.bars import Bar, open_bar
from rowmill.runner.execute.events import Published, Tally

LOG_SECONDS = 30.0
_TIMELINE_POINTS = 60


class Progress:
    def __init__(self, rows: int, loading: str) -> None:
        """`loading` is logged when the first row needs the model."""
        self._rows, self.done, self._loading = rows, 0, loading
        self.parts: dict[int, Published] = {}
        self.counters: Counter[str] = Counter()
        self.timeline: list[tuple[float, int]] = []
        self._timeline_step = 0.25
        self._asked = self._settled = self._computed = self._reusable = 0
        self.started: float | None = None
        self._latest = self._logged = 0.0
        self._bar: Bar | None = None

    @property
    def seconds(self) -> float:
        """From the moment that the first replica was ready to the latest report."""
        return 0.0 if self.started is None else self._latest - self.started

    @property
    def rows_to_compute(self) -> float:
        """Of the rows not yet prepared: those that the stored rows cannot cover, and of the rest the share that has
        needed the model beyond that so far."""
        seen = self._asked + self._settled
        unseen, uncovered = max(0, self._rows - seen), max(0, self._rows - self._reusable)
        certain = min(unseen, max(0, uncovered - self._asked))
        likely = (unseen - certain) * max(0, self._asked - uncovered) / max(1, seen)
        return min(self._rows - self.done, self._asked - self._computed + certain + likely)

    def announce_loading(self) -> None:
        logger.info("{}", self._loading)

    def published(self, part: Published) -> None:
        self.parts[part.index] = part

    def take_back(self, rows: int) -> None:
        """They were lost with their worker."""
        self.done -= rows

    def count(self, tally: Tally) -> None:
        self.done += tally.settled + tally.computed
        self._asked, self._settled = self._asked + tally.asked, self._settled + tally.settled
        self._computed, self._reusable = self._computed + tally.computed, tally.reusable
        if tally.counters is not None:
            self._report(tally.counters)

    def _report(self, counters: Counter[str]) -> None:
        self._latest = time.monotonic()
        if self.started is None:
            self.started = self._logged = self._latest
            self._bar = open_bar(self._rows)
        self.counters.update(counters)
        self._note_throughput()
        if self._bar:
            self._bar.update(self.done, self._line())
        elif self._latest - self._logged >= LOG_SECONDS:
            self._logged = self._latest
            logger.info("{}", self._line())

    def close(self) -> None:
        if self._bar:
            self._bar.update(self.done, self._line())
            self._bar.stop()
        elif self.started is not None:
            logger.info("{}", self._line())

    def _note_throughput(self) -> None:
        """The last point is always the latest. The others lie a step apart, which doubles as the run goes on."""
        if len(self.timeline) > 1 and self.timeline[-1][0] - self.timeline[-2][0] < self._timeline_step:
            self.timeline.pop()
        if len(self.timeline) > _TIMELINE_POINTS:
            self.timeline, self._timeline_step = self.timeline[::2], self._timeline_step * 2
        self.timeline.append((round(self.seconds, 3), self.counters["tokens_computed"]))

    def _line(self) -> str:
        seconds = max(self.seconds, 1e-9)
        rate = (self.counters["tokens_generated"] or self.counters["tokens_computed"]) / seconds
        left = timedelta(seconds=round(self.rows_to_compute * seconds / self._computed)) if self._computed else "?"
        unit = "new tokens/s" if self.counters["tokens_generated"] else "prompt tokens/s"
        return f"{self.done:,}/{self._rows:,} rows, {rate:,.0f} {unit}, {left} left"
