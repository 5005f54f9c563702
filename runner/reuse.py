"""The one lookup of finished results by key. It serves a resumed shard and a changed input alike."""

import json
import sqlite3
from dataclasses import dataclass

from loguru import logger

from rowmill.runner.folder import OutputFolder
from rowmill.runner.tasks.base import Cells, Task
from rowmill.schemas.stored import PartFooter


@dataclass(frozen=True)
class Finding:
    cells: Cells
    origin: PartFooter


class ResultIndex:
    """Holds the results themselves, so the files that they came from may be replaced meanwhile."""

    def __init__(self, folder: OutputFolder, files: dict[str, PartFooter], task: Task) -> None:
        self._origins = list(files.values())
        # With an empty name, SQLite spills to a temporary file that vanishes with the process.
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE results (key TEXT, origin INT, cells TEXT, PRIMARY KEY (key, origin))")
        names = ["key", "error", *task.fields.names]
        for origin, (file, footer) in enumerate(files.items()):
            try:
                table = folder.table(file, [footer.prefix + name for name in names]).rename_columns(names)
            except ValueError as error:
                logger.warning("{} is damaged ({}), so its rows are computed again", file, error)
                continue
            skipped = set(footer.retryable)
            rows = (row for position, row in enumerate(table.to_pylist()) if position not in skipped)
            entries = ((row.pop("key"), origin, json.dumps(row)) for row in rows)
            self._database.executemany("INSERT OR IGNORE INTO results VALUES (?, ?, ?)", entries)

    def find(self, key: str, input_digest: str) -> Finding | None:
        """Prefers a part made of the very same rows, and then the highest level."""
        if not self._origins:
            return None
        matches = self._database.execute("SELECT origin, cells FROM results WHERE key = ?", (key,)).fetchall()
        if not matches:
            return None

        def preference(match: tuple[int, str]) -> tuple[bool, bool]:
            origin = self._origins[match[0]]
            return origin.input_digest == input_digest, origin.level == "row"

        origin, cells = max(matches, key=preference)
        return Finding(json.loads(cells), self._origins[origin])

    def close(self) -> None:
        self._database.close()
