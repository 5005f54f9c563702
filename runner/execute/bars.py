"""A progress bar, wherever one can be drawn."""

import sys
from html import escape
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rowmill.runner import terminal


class Bar(Protocol):
    def update(self, done: int, line: str) -> None: ...

    def stop(self) -> None: ...


class _TerminalBar:
    def __init__(self, total: int) -> None:
        columns = BarColumn(), TextColumn("{task.description}")
        self._progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
        self._task = self._progress.add_task("", total=total)
        self._progress.start()

    def update(self, done: int, line: str) -> None:
        self._progress.update(self._task, completed=done, description=line)

    def stop(self) -> None:
        self._progress.stop()


class _NotebookBar:
    """One output of the cell, which is replaced. It needs no widgets."""

    def __init__(self, total: int) -> None:
        from IPython.display import display

        self._total, self._output = total, display({"text/plain": ""}, raw=True, display_id=True)

    def update(self, done: int, line: str) -> None:
        page = f'<progress value="{done}" max="{self._total}"></progress> {escape(line)}'
        self._output.update({"text/plain": line, "text/html": page}, raw=True)

    def stop(self) -> None:
        pass


def open_bar(total: int) -> Bar | None:
    if "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _NotebookBar(total)
    return _TerminalBar(total) if terminal.shows_bars() else None
