"""The reuse join. It serves a resumed shard, a changed input, other bounds, old parts and `reuse_from` alike."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.backends.types.requests import GenerateRequest, Request, SamplingParams
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.execute.result_index import ResultIndex
from rowmill.runner.output.migrations import may_read_otherwise, revised
from rowmill.runner.output.parts import generated_lengths, result_schema, result_table
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.runner.tasks.base import SKIPPED, RowWork
from rowmill.schemas.digests import digest
from rowmill.schemas.stored import RULES_VERSION, PartFooter


class Reused(NamedTuple):
    """Stored results for a piece."""

    # One row for each key that has a result, under today's key.
    table: pa.Table
    # The footers of the parts that they came from.
    parts: list[PartFooter]


class Reuse:
    """Finds the stored results that hold for prepared rows."""

    def __init__(self, assignment: Assignment) -> None:
        self._plan, self._task, self._is_paid = assignment.plan, assignment.builder.binding.task, assignment.is_paid
        self._server, self._whole_shards = assignment.execution.server, BatchPolicy(assignment.execution).is_fixed
        # At level `batch`, the other settings of the job's own folder have cut the very same batches.
        self._batched_alike = assignment.reuse_sources[0].fingerprints.keys() - {self._plan.fingerprint.id}
        fields = [field for field in result_schema(self._task) if field.name not in ("row", "truncated_tokens")]
        self.index = ResultIndex(assignment, pa.schema(fields))

    @property
    def other_fingerprints(self) -> set[str]:
        return {file.footer.fingerprint for file in self.index.files} - {self._plan.fingerprint.id}

    @property
    def rows(self) -> int:
        """An upper bound on the stored rows that wait for a part."""
        return sum(file.footer.rows for file in self.index.files if not self._plan.owns(file.footer, file.footer.index))

    def find(
        self, rows: list[RowWork], other_keys: Mapping[str, Sequence[str]], shard: int, input_digest: str
    ) -> Reused | None:
        """The best stored result for each slot that has one. `other_keys` are the slots' under `other_fingerprints`."""
        files = self.index.files
        if not files or not len(wanted := _wanted(rows, other_keys)):
            return None
        # At level `batch`, only results that were computed among the very same rows keep the level.
        alike = self._batched_alike & other_keys.keys() if self._whole_shards else ()
        digests = {input_digest, *(digest(list(other_keys[fingerprint])) for fingerprint in alike)}
        twins = [
            n for n, file in enumerate(files) if file.footer.index == shard and file.footer.input_digest in digests
        ]
        # Equal rows in several parts have each been paid for, and a resumed part keeps the replies that it has saved.
        own = [n for n, file in enumerate(files) if self._is_paid and self._is_of_shard(file.footer, shard)]
        candidates = list(self.index.candidates(wanted["stored_key"].to_pylist(), twins if self._whole_shards else own))
        if not candidates:
            return None
        stored = pa.concat_tables(table for _, table in candidates)
        numbers = np.repeat([number for number, _ in candidates], [len(table) for _, table in candidates])
        matches = wanted.join(
            self._ranked(stored, numbers, input_digest, own), "stored_key", join_type="inner", use_threads=False
        )
        if "length" in matches.column_names:
            matches = matches.filter(pc.field("has_same_limit") | _ENDS_ALIKE)
        matches = matches.sort_by([("rank", "descending"), ("position", "ascending")])
        best = matches.take(pc.index_in(matches["key"].unique(), matches["key"]))
        table = stored.take(best["position"]).set_column(0, "key", best["key"])
        table, numbers = self._by_todays_rules(table, numbers[best["position"].to_numpy()], rows)
        if alike and len(table) < len(wanted["key"].unique()):
            # A part with a row to compute is computed whole, which keeps the level.
            kept = np.flatnonzero([files[number].footer.fingerprint not in alike for number in numbers])
            table, numbers = table.take(kept), numbers[kept]
        footers = [
            footer.model_copy(update={"input_digest": input_digest}) if footer.input_digest in digests else footer
            for footer in (files[number].footer for number in np.unique(numbers))
        ]
        return Reused(table, footers) if len(table) else None

    def _is_of_shard(self, footer: PartFooter, shard: int) -> bool:
        return (footer.plan_id, footer.index) == (self._plan.id, shard)

    def _by_todays_rules(
        self, table: pa.Table, numbers: np.ndarray, rows: list[RowWork]
    ) -> tuple[pa.Table, np.ndarray]:
        """Read again the rows of earlier rules or other settings, and drop those that do not hold.

        `numbers` has the number of each row's file, and comes back for the rows that are left.
        """
        footers = {number: self.index.files[number].footer for number in np.unique(numbers)}
        fingerprint, may_differ = self._plan.fingerprint.id, may_read_otherwise(self._task)
        if all(
            footer.rules_version == RULES_VERSION and (footer.fingerprint == fingerprint or not may_differ)
            for footer in footers.values()
        ):
            return table, numbers
        slots = {slot.key: (row, slot) for row in rows if row.request for slot in row.slots}
        cells = [
            revised(self._task, *slots[stored["key"]], stored, footers[number].rules_version, self._server)
            for stored, number in zip(table.to_pylist(), numbers, strict=True)
        ]
        return result_table(list(filter(None, cells)), table.schema), numbers[np.array(list(map(bool, cells)), bool)]

    def _ranked(self, stored: pa.Table, numbers: np.ndarray, input_digest: str, own: list[int]) -> pa.Table:
        """The columns that decide among the candidates. A join cannot carry their lists."""
        present, of_row = np.unique(numbers, return_inverse=True)
        files = [self.index.files[number] for number in present]
        # Today's rules come first, then a part of the very same rows, then level `row`, then the `own` files.
        ranks = [
            4 * file.footer.rules_version
            + 2 * (file.footer.input_digest == input_digest)
            + (file.footer.level == "row")
            for file in files
        ]
        columns = {
            "stored_key": stored["key"],
            "position": np.arange(len(stored)),
            "rank": (2 * np.array(ranks, np.int64) + np.isin(present, own))[of_row],
            "has_same_limit": np.array([file.has_same_limit for file in files], bool)[of_row],
        }
        if "finish_reason" in stored.column_names:
            columns |= {"length": generated_lengths(stored), "finish_reason": stored["finish_reason"]}
            columns["is_whole"] = stored["error"].is_null()
        return pa.table(columns)


# The sample ended by itself within today's limit. Being cut off is an error under one limit, and none under another.
_ENDS_ALIKE = (pc.field("length") <= pc.field("limit")) & (pc.field("finish_reason") != "length") | (
    (pc.field("length") == pc.field("limit")) & pc.field("is_whole") & ~pc.field("limit_is_auto")
)


def _wanted(rows: list[RowWork], other_keys: Mapping[str, Sequence[str]]) -> pa.Table:
    """For each slot that needs a result, a row for each key under which that may be stored."""
    keys = pa.array([slot.key for row in rows for slot in row.slots], pa.string())
    repeats = np.repeat(np.arange(len(rows)), [len(row.slots) for row in rows])
    samplings = [row.request and _shown_sampling(row.request) for row in rows]
    limits = {
        "limit": pa.array([params and params.max_new_tokens for params in samplings], pa.int64()).take(repeats),
        "limit_is_auto": pa.array([params and params.has_auto_limit for params in samplings], pa.bool_()).take(repeats),
    }
    asked = np.array([row.request is not None for row in rows], bool)[repeats]
    asked &= pc.not_equal(keys, SKIPPED).to_numpy(zero_copy_only=False)
    tables = (
        pa.table({"key": keys, "stored_key": pa.array(stored, pa.string()), **limits}).filter(asked)
        for stored in (keys, *other_keys.values())
    )
    return pa.concat_tables(tables)


def _shown_sampling(request: Request) -> SamplingParams | None:
    """The request's sampling, or None where the stored columns do not show how each of its samples ended."""
    first, *others = unbundle(request)
    is_shown = first is request or (not others and len(first.keys) == 1)
    return first.params if isinstance(first, GenerateRequest) and is_shown else None
