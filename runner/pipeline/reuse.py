"""The one lookup of finished results by key. It serves a resumed shard, a changed input and `reuse_from` alike."""

import marshal
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from loguru import logger

from rowmill.runner.output.folder import DATA, SAVED, OutputFolder
from rowmill.runner.planning.fingerprint import differences
from rowmill.runner.planning.plan import Preparation
from rowmill.runner.tasks.base import Cells
from rowmill.schemas.stored import PartFooter


@dataclass(frozen=True)
class Finding:
    cells: Cells
    origin: PartFooter


class ResultIndex:
    """Holds the results themselves, so the files that they came from may be replaced meanwhile."""

    def __init__(self, preparation: Preparation, found: dict[str, PartFooter | None]) -> None:
        self._preparation = preparation
        self._origins: list[PartFooter] = []
        # With an empty name, SQLite spills to a temporary file that vanishes with the process.
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE results (key TEXT, origin INT, cells BLOB)")
        plan, folder = preparation.plan, preparation.folder
        self._add(
            folder, [name for name, part in found.items() if part and (part.plan_id != plan.id or part.retryable)]
        )
        # Listed only now: another task saves a part here before it replaces that part.
        self._add(folder, [stamp.path for stamp in folder.listing(SAVED)])
        for other in self._other_folders():
            self._add(other, [stamp.path for stamp in other.listing(DATA) + other.listing(SAVED)])
        self._database.execute("CREATE INDEX by_key ON results (key)")
        self.is_empty = not self._origins

    def find(self, key: str, input_digest: str) -> Finding | None:
        """Prefers a part made of the very same rows, and then the highest level."""
        matches = self._database.execute("SELECT origin, cells FROM results WHERE key = ?", (key,)).fetchall()
        if not matches:
            return None

        def preference(match: tuple[int, bytes]) -> tuple[bool, bool]:
            origin = self._origins[match[0]]
            return origin.input_digest == input_digest, origin.level == "row"

        origin, cells = max(matches, key=preference)
        return Finding(marshal.loads(cells), self._origins[origin])

    def close(self) -> None:
        self._database.close()

    def _other_folders(self) -> Iterator[OutputFolder]:
        output, fingerprint = self._preparation.job.output, self._preparation.plan.fingerprint
        for number, uri in enumerate(output.reuse_from):
            other = OutputFolder(uri, output.storage_options, key="output.reuse_from")
            if other.uri == self._preparation.folder.uri:
                continue
            # The first run of a daily job has no yesterday.
            if (plan := other.plan()) is None:
                logger.warning("output.reuse_from.{} holds no results, so none are reused from it", number)
            elif plan.fingerprint.id != fingerprint.id:
                changed = "; ".join(differences(plan.fingerprint, fingerprint))
                logger.warning("output.reuse_from.{} has other settings, so nothing is reused: {}", number, changed)
            else:
                yield other

    def _add(self, folder: OutputFolder, files: Iterable[str]) -> None:
        names = ["key", "error", "prompt_tokens", *self._preparation.task.fields.names]
        for file in files:
            try:
                found = folder.results(file, self._preparation.plan.fingerprint.id, names)
            except ValueError as error:
                logger.warning("{} is damaged ({}), so its rows are computed again", file, error)
                continue
            if found is None:
                continue
            footer, table = found
            skipped = set(footer.retryable)
            rows = {row.pop("key"): row for at, row in enumerate(table.to_pylist()) if at not in skipped}
            entries = ((key, len(self._origins), marshal.dumps(row)) for key, row in rows.items())
            self._database.executemany("INSERT INTO results VALUES (?, ?, ?)", entries)
            self._origins.append(footer)
