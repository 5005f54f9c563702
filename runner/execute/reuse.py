"""Joins rows with earlier results. It serves a resumed shard, a changed input, other bounds and `reuse_from` alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.backends.types.requests import GenerateRequest, Request, SamplingParams
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.result_index import ResultIndex
from rowmill.runner.output.migrations import may_read_otherwise, revised, was_asked_wrongly
from rowmill.runner.output.parts import generated_lengths, result_schema, result_table
from rowmill.runner.tasks.base import RowWork
from rowmill.schemas.digests import digest
from rowmill.schemas.stored import RULES_VERSION, PartFooter


@dataclass(frozen=True)
class Reused:
    # One row for each key that has a result, under today's key.
    table: pa.Table
    origins: list[PartFooter]


class Reuse:
    def __init__(self, assignment: Assignment) -> None:
        plan, schema = assignment.plan, result_schema(assignment.preparer.binding.task)
        self._plan, self._whole_shards = plan, assignment.execution.level == "batch"
        self._execution, self._task = assignment.execution, assignment.preparer.binding.task
        # At level `batch`, the other settings of the job's own folder have cut the very same batches.
        self._batched_alike = assignment.donors[0].fingerprints.keys() - {plan.fingerprint.id}
        columns = pa.schema([field for field in schema if field.name not in ("row", "truncated_tokens")])
        self.index = ResultIndex(assignment, columns)

    @property
    def other_fingerprints(self) -> set[str]:
        return {origin.footer.fingerprint for origin in self.index.origins} - {self._plan.fingerprint.id}

    @property
    def rows(self) -> int:
        """At most so many stored rows are waiting for a part."""
        return sum(o.footer.rows for o in self.index.origins if not self._plan.owns(o.footer, o.footer.index))

    def find(
        self, rows: list[RowWork], other_keys: Mapping[str, Sequence[str]], shard: int, input_digest: str
    ) -> Reused | None:
        """`other_keys` are those of the rows' slots under `other_fingerprints`."""
        origins = self.index.origins
        if not origins or not len(wanted := _wanted(rows, other_keys)):
            return None
        # At level `batch`, only results that were computed among the very same rows keep the level.
        alike = self._batched_alike & other_keys.keys() if self._whole_shards else ()
        digests = {input_digest, *(digest(list(other_keys[fingerprint])) for fingerprint in alike)}
        own = [n for n, o in enumerate(origins) if o.footer.index == shard and o.footer.input_digest in digests]
        found = list(self.index.candidates(wanted["stored_key"].to_pylist(), own if self._whole_shards else ()))
        if not found:
            return None
        stored = pa.concat_tables(table for _, table in found)
        numbers = np.repeat([number for number, _ in found], [len(table) for _, table in found])
        matches = wanted.join(
            self._narrow(stored, numbers, input_digest), "stored_key", join_type="inner", use_threads=False
        )
        if "length" in matches.column_names:
            matches = matches.filter(pc.field("has_same_limit") | _ENDS_ALIKE)
        if pc.any(matches["is_old"]).as_py():
            wrong = [slot.key for row in rows if was_asked_wrongly(row, self._execution) for slot in row.slots]
            matches = matches.filter(~(pc.field("is_old") & pc.field("key").isin(pa.array(wrong, pa.string()))))
        matches = matches.sort_by([("rank", "descending"), ("position", "ascending")])
        best = matches.take(pc.index_in(matches["key"].unique(), matches["key"]))
        table = stored.take(best["position"]).set_column(0, "key", best["key"])
        table, numbers = self._by_todays_rules(table, numbers[best["position"].to_numpy()], rows)
        if alike and len(table) < len(wanted["key"].unique()):
            # A part with a row to compute is computed whole, which keeps the level.
            kept = np.flatnonzero([origins[number].footer.fingerprint not in alike for number in numbers])
            table, numbers = table.take(kept), numbers[kept]
        footers = (origins[number].footer for number in np.unique(numbers))
        same = [
            each.model_copy(update={"input_digest": input_digest}) if each.input_digest in digests else each
            for each in footers
        ]
        return Reused(table, same) if len(table) else None

    def _by_todays_rules(
        self, table: pa.Table, numbers: np.ndarray, rows: list[RowWork]
    ) -> tuple[pa.Table, np.ndarray]:
        """Reads again the rows of earlier rules or other settings, and drops those that do not hold.

        `numbers` has each row's origin, and comes back for the rows that are left.
        """
        footers = {number: self.index.origins[number].footer for number in np.unique(numbers)}
        own, may_differ = self._plan.fingerprint.id, may_read_otherwise(self._task)
        is_current = (
            each.rules_version == RULES_VERSION and (each.fingerprint == own or not may_differ)
            for each in footers.values()
        )
        if all(is_current):
            return table, numbers
        slots = {slot.key: (row, slot) for row in rows if row.request for slot in row.slots}
        cells = [
            revised(self._task, *slots[stored["key"]], stored, footers[number].rules_version)
            for stored, number in zip(table.to_pylist(), numbers, strict=True)
        ]
        return result_table(list(filter(None, cells)), table.schema), numbers[np.array(list(map(bool, cells)), bool)]

    def _narrow(self, stored: pa.Table, numbers: np.ndarray, input_digest: str) -> pa.Table:
        """What decides among the candidates. A join cannot carry their lists."""
        present, of_row = np.unique(numbers, return_inverse=True)
        origins = [self.index.origins[number] for number in present]
        ranks = [2 * (o.footer.input_digest == input_digest) + (o.footer.level == "row") for o in origins]
        columns = {
            "stored_key": stored["key"],
            "position": np.arange(len(stored)),
            "rank": np.array(ranks, np.int64)[of_row],
            "is_old": np.array([not origin.footer.rules_version for origin in origins], bool)[of_row],
            "has_same_limit": np.array([origin.has_same_limit for origin in origins], bool)[of_row],
        }
        if "finish_reason" in stored.column_names:
            columns |= {"length": generated_lengths(stored), "finish_reason": stored["finish_reason"]}
            columns["is_whole"] = stored["error"].is_null()
        return pa.table(columns)


# It ended by itself within today's limit. Being cut off is an error under one limit, and none under another.
_ENDS_ALIKE = (pc.field("length") <= pc.field("limit")) & (pc.field("finish_reason") != "length") | (
    (pc.field("length") == pc.field("limit")) & pc.field("is_whole") & ~pc.field("limit_is_auto")
)


def _wanted(rows: list[RowWork], other_keys: Mapping[str, Sequence[str]]) -> pa.Table:
    """For each slot that needs a result, a row for each key under which that may be stored."""
    keys = pa.array([slot.key for row in rows for slot in row.slots], pa.string())
    repeats = np.repeat(np.arange(len(rows)), [len(row.slots) for row in rows])
    decodings = [row.request and _shown_decoding(row.request) for row in rows]
    limits = {
        "limit": pa.array([each and each.max_new_tokens for each in decodings], pa.int64()).take(repeats),
        "limit_is_auto": pa.array([each and each.has_auto_limit for each in decodings], pa.bool_()).take(repeats),
    }
    asked = np.array([row.request is not None for row in rows], bool)[repeats]
    tables = (
        pa.table({"key": keys, "stored_key": pa.array(stored, pa.string()), **limits}).filter(asked)
        for stored in (keys, *other_keys.values())
    )
    return pa.concat_tables(tables)


def _shown_decoding(request: Request) -> SamplingParams | None:
    """None where the stored columns do not show how each of its samples ended."""
    first, *others = unbundle(request)
    is_shown = first is request or (not others and len(first.keys) == 1)
    return first.params if isinstance(first, GenerateRequest) and is_shown else None
