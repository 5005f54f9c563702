"""Collects the results of some rows: from earlier runs where they exist, and from the model for the rest."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.backends.types.requests import Request
from rowmill.backends.types.results import Failure, Result
from rowmill.runner.execute.messages import ResultOrigin
from rowmill.runner.execute.reuse import Reused
from rowmill.runner.execute.spool import Spool, Spooled
from rowmill.runner.output.parts import result_table, working_schema
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.runner.tasks.base import SKIPPED, Cells, Outcome, RowWork, Slot, Task, row_notices
from rowmill.runner.tasks.costs import cost_cells


class Piece:
    """Consecutive rows of one shard, from when they are prepared until all have their results."""

    def __init__(
        self, positions: list[int], rows: list[RowWork], reused: Reused | None, task: Task, policy: BatchPolicy,
        input_digest: str = "",
    ) -> None:  # fmt: skip
        """The last piece of a shard has an `input_digest`, of the keys of all that shard's rows."""
        self.positions, self.rows, self.input_digest, self._task = positions, rows, input_digest, task
        self._reused, self.reused_parts = reused.table if reused else None, reused.parts if reused else []
        self._whole_groups = policy.is_fixed
        self._results: dict[str, Cells] = {}
        # Equal keys have equal results, so each is asked for once, however many output rows wait for it.
        self._waiting: dict[str, list[Slot]] = {}
        self.num_rows = len(rows) * task.results_per_row
        self.retryable: set[str] = set()
        self.notices = row_notices(rows)
        self.groups = policy.groups(self._distinct_requests())
        self.rows_reused, self.splits_a_group = 0, False
        # For each output row, once `finish` has been called.
        is_asked = np.repeat([row.request is not None for row in rows], task.results_per_row)
        self.origins = np.where(is_asked, ResultOrigin.MODEL, ResultOrigin.PREPARED).astype(np.uint8)
        if self._reused:
            self._leave_out(self._reused["key"].to_pylist())
        self.rows_waiting = sum(map(len, self._waiting.values()))
        # For each group, the keys whose results have not been saved.
        self._unsaved = [[key for request in group for key in request.keys] for group in self.groups]
        # The result columns, once `finish` has made them.
        self.table: Spooled | None = None

    @property
    def done(self) -> bool:
        return not self._waiting

    def accept(self, result: Result | Outcome, reply_id: int | None = None) -> int:
        """Take a result of the model, or a batch's with its `reply_id`. Returns how many output rows it completes."""
        slots = self._waiting.pop(result.key)
        if getattr(result, "retryable", False):
            self.retryable.add(result.key)
        if isinstance(result, Failure):
            self._results[result.key] = {"error": self._task.clean_error(result.error)}
        else:
            self._results[result.key] = self._task.cells(result, slots[0])
        self._results[result.key] |= cost_cells(result, self._task.job, reply_id)
        return len(slots)

    def finish(self, spool: Spool) -> None:
        """Make `table`, and let go of the rows."""
        rows: list[Cells] = [
            {**self._results.get(slot.key, {}), **slot.cells, "row": position, "key": slot.key}
            for position, row in zip(self.positions, self.rows, strict=True)
            for slot in row.slots
        ]
        table = result_table(rows, working_schema(self._task))
        if self._reused:
            reused = self._reused.take(pc.index_in(table["key"], self._reused["key"]))
            self.origins[reused["key"].is_valid().to_numpy()] = ResultOrigin.STORED
            # What is known without the model is today's, and goes first.
            merged = {name: pc.coalesce(table[name], reused[name]) for name in reused.column_names}
            table = pa.table([merged.get(name, table[name]) for name in table.column_names], schema=table.schema)
        if table["error"].null_count < len(table):
            pairs = zip((slot for row in self.rows for slot in row.slots), table["error"].to_pylist(), strict=True)
            errors = pa.array(
                [error and self._task.error_in(slot, error) for slot, error in pairs], table["error"].type
            )
            table = table.set_column(table.column_names.index("error"), table.field("error"), errors)
        self.table = spool.put(table)
        self.rows, self._results, self._reused = [], {}, None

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
        for row in self.rows:
            if row.request:
                asked = [slot for slot in row.slots if slot.key != SKIPPED]
                new = [slot.key for slot in asked if slot.key not in self._waiting]
                for slot in asked:
                    self._waiting.setdefault(slot.key, []).append(slot)
                if new:
                    requests.append(row.request if len(new) == len(row.slots) else row.request.only(set(new)))
        return requests

    def _leave_out(self, keys: list[str]) -> None:
        self.rows_reused = sum(len(self._waiting.pop(key)) for key in keys)
        groups, self.groups, waiting = self.groups, [], self._waiting.keys()
        for group in groups:
            if left := [request.only(waiting) for request in group if not waiting.isdisjoint(request.keys)]:
                self.groups.append(left)
                self.splits_a_group |= not all(key in waiting for request in group for key in request.keys)
