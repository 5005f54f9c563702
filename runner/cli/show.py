"""`rowmill show`: the first results, as a table."""

import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.glance import first_rows
from rowmill.runner.terminal import printable, say, write_line


def show(uri: str, count: int) -> None:
    folder = OutputFolder(uri)
    plan = folder.require_plan()
    rows, console = first_rows(folder, plan, count), Console()
    if rows:
        table = Table(show_lines=True)
        for name in rows[0]:
            table.add_column(Text(printable(name)), overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row.values()))
        with console.capture() as drawn:
            console.print(table)
        write_line(drawn.get().removesuffix("\n"), sys.stdout)
    say(f"{len(rows):,} of {plan.rows:,} rows{'' if folder.manifest() else '; the job is unfinished'}")
