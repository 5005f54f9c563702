"""Counts what a run has done, and shows it: a bar on a terminal or in a notebook, a log line now and then elsewhere."""

import sys
import time
from collections import Counter
from datetime import timedelta
from html import escape

import rich.progress
from loguru import logger
from rich.console import Console

from rowmill.runner import terminal
from rowmill.runner.execute.messages import PartPublished, ProgressUpdate

LOG_SECONDS = 30.0
_TIMELINE_POINTS = 60


class Progress:
    """The rows, parts and tokens of one run, as its workers report them."""

    def __init__(self, rows: int, loading: str) -> None:
        """`loading` is logged when the first row needs the model."""
        self._rows, self.done, self._loading = rows, 0, loading
        self.parts: dict[int, PartPublished] = {}
        self.counters: Counter[str] = Counter()
        self.timeline: list[tuple[float, int]] = []
        self._timeline_step = 0.25
        self._asked = self._settled = self._computed = self._reusable = 0
        self.started: float | None = None
        self._latest = self._logged = 0.0
        self._bar: _TerminalBar | _NotebookBar | None = None

    @property
    def seconds(self) -> float:
        """The time from the moment that the first replica was ready to the latest report."""
        return 0.0 if self.started is None else self._latest - self.started

    @property
    def rows_to_compute(self) -> float:
        """An estimate of the rows that the model has yet to finish.

        Of the rows not yet prepared, those beyond the number of stored rows need it for certain. The others are
        expected to need it as often as such rows have so far.
        """
        seen = self._asked + self._settled
        unseen, uncovered = max(0, self._rows - seen), max(0, self._rows - self._reusable)
        certain = min(unseen, max(0, uncovered - self._asked))
        likely = (unseen - certain) * max(0, self._asked - uncovered) / max(1, seen)
        return min(self._rows - self.done, self._asked - self._computed + certain + likely)

    def announce_loading(self) -> None:
        logger.info("{}", self._loading)

    def update(self, update: ProgressUpdate | PartPublished) -> None:
        if isinstance(update, PartPublished):
            self.parts[update.part] = update
            return
        self.done += update.settled + update.computed
        self._asked, self._settled = self._asked + update.asked, self._settled + update.settled
        self._computed, self._reusable = self._computed + update.computed, update.reusable
        if update.counters is not None:
            self._report(update.counters)

    def _report(self, counters: Counter[str]) -> None:
        self._latest = time.monotonic()
        if self.started is None:
            self.started = self._logged = self._latest
            self._bar = _open_bar(self._rows)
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
        """Extend the timeline. Its last point is the latest. The others lie a step apart, which keeps doubling."""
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


class _TerminalBar:
    def __init__(self, total: int) -> None:
        columns = rich.progress.BarColumn(), rich.progress.TextColumn("{task.description}")
        self._progress = rich.progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
        self._task = self._progress.add_task("", total=total)
        self._progress.start()

    def update(self, done: int, line: str) -> None:
        self._progress.update(self._task, completed=done, description=line)

    def stop(self) -> None:
        self._progress.stop()


class _NotebookBar:
    """A bar as one output of the cell, which is replaced. It needs no widgets."""

    def __init__(self, total: int) -> None:
        from IPython.display import display

        self._total, self._output = total, display({"text/plain": ""}, raw=True, display_id=True)

    def update(self, done: int, line: str) -> None:
        page = f'<progress value="{done}" max="{self._total}"></progress> {escape(line)}'
        self._output.update({"text/plain": line, "text/html": page}, raw=True)

    def stop(self) -> None:
        pass


def _open_bar(total: int) -> _TerminalBar | _NotebookBar | None:
    if "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _NotebookBar(total)
    return _TerminalBar(total) if terminal.shows_bars() else None
