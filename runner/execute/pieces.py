"""Collects the results of some rows: from earlier runs where they exist, from the model for the rest."""

import pyarrow as pa
import pyarrow.compute as pc

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.backends.types.requests import Request
from rowmill.backends.types.results import Failure, Result
from rowmill.runner.execute.groups import cut_groups
from rowmill.runner.execute.preparing import Prepared
from rowmill.runner.execute.spool import Spool, Spooled
from rowmill.runner.output.parts import result_table, working_schema
from rowmill.runner.tasks.base import Cells, Slot, Task, row_notices


class Piece:
    def __init__(self, prepared: Prepared, task: Task, execution: ExecutionConfig) -> None:
        self._positions, self._rows, self._task = prepared.positions, prepared.rows, task
        self._reused = prepared.reused and prepared.reused.table
        self._whole_groups = execution.level == "batch"
        self._results: dict[str, Cells] = {}
        # Equal keys have equal results, so each is asked for once, however many output rows wait for it.
        self._waiting: dict[str, list[Slot]] = {}
        self.rows = len(prepared.rows) * task.results_per_row
        self.retryable: set[str] = set()
        self.notices = row_notices(prepared.rows)
        self.groups = cut_groups(execution, self._distinct_requests())
        self.rows_reused, self.splits_a_group = 0, False
        if self._reused:
            self._leave_out(self._reused["key"].to_pylist())
        self.rows_waiting = sum(map(len, self._waiting.values()))
        # What can be saved as one, once it is finished.
        self._unsaved = [[key for request in group for key in request.keys] for group in self.groups]
        # Its result columns, once `finish` has made them.
        self.table: Spooled | None = None

    @property
    def done(self) -> bool:
        return not self._waiting

    def accept(self, result: Result) -> int:
        """Returns how many output rows it completes."""
        slots = self._waiting[result.key]
        if not isinstance(result, Failure):
            self._results[result.key] = self._task.cells(result, slots[0])
        else:
            if result.retryable:
                self.retryable.add(result.key)
            self._results[result.key] = {"error": self._task.clean_error(result.error)}
        del self._waiting[result.key]
        return len(slots)

    def finish(self, spool: Spool) -> None:
        rows: list[Cells] = [
            {**self._results.get(slot.key, {}), **slot.cells, "row": position, "key": slot.key}
            for position, row in zip(self._positions, self._rows, strict=True)
            for slot in row.slots
        ]
        table = result_table(rows, working_schema(self._task))
        if self._reused:
            reused = self._reused.take(pc.index_in(table["key"], self._reused["key"]))
            # What is known without the model is today's, and goes first.
            merged = {name: pc.coalesce(table[name], reused[name]) for name in reused.column_names}
            table = pa.table([merged.get(name, table[name]) for name in table.column_names], schema=table.schema)
        self.table = spool.put(table)
        self._rows, self._results, self._reused = [], {}, None

    def take_unsaved(self) -> pa.Table | None:
        """The results since the last call. At level `batch` only whole groups repeat, so only they count."""
        finished = []
        for keys in self._unsaved:
            waiting = [key for key in keys if key in self._waiting]
            if not waiting or not self._whole_groups:
                finished += [key for key in keys if key not in self._waiting and key not in self.retryable]
                keys[:] = waiting
        if not finished:
            return None
        if self.table:
            table = self.table()
            return table.take(pc.index_in(pa.array(finished), table["key"]))
        return result_table([self._results[key] | {"key": key} for key in finished], working_schema(self._task))

    def _distinct_requests(self) -> list[Request]:
        requests = []
        for row in self._rows:
            if row.request:
                new = [slot.key for slot in row.slots if slot.key not in self._waiting]
                for slot in row.slots:
                    self._waiting.setdefault(slot.key, []).append(slot)
                if new:
                    requests.append(row.request if len(new) == len(row.slots) else row.request.only(set(new)))
        return requests

    def _leave_out(self, keys: list[str]) -> None:
        self.rows_reused = sum(len(self._waiting.pop(key)) for key in keys)
        whole, self.groups, waiting = self.groups, [], self._waiting.keys()
        for group in whole:
            if left := [request.only(waiting) for request in group if not waiting.isdisjoint(request.keys)]:
                self.groups.append(left)
                self.splits_a_group |= not all(key in waiting for request in group for key in request.keys)
