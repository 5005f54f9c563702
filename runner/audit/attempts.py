"""For `rowmill verify`: the attempts of a job with `errors.fallback`, each as a table of its own."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.files import Shard
from rowmill.runner.output.attempts import PartHistory, StoredAttempt, folder_of_attempt
from rowmill.runner.output.folder import ATTEMPTS, PLAN, part_name
from rowmill.runner.output.results import Results
from rowmill.schemas.errors import JobError, RunError
from rowmill.schemas.keys import FALLBACK, FALLBACK_SECTIONS
from rowmill.schemas.stored import PartFooter, Plan

_ENTRY = ".".join(FALLBACK) + "."


class AttemptResults(Results):
    """An attempt's results, beside the input columns that the merged table keeps."""

    def __init__(self, attempt: Results, table: Results) -> None:
        super().__init__(attempt.job, attempt.folder, attempt.plan)
        self._table = table
        self.footers: list[PartFooter] = []
        self._tried: list[int] = []

    def add(self, footer: PartFooter, tried: np.ndarray) -> None:
        """Note one of its parts, with whether each output row was tried."""
        self.footers.append(footer)
        offsets = np.flatnonzero(tried.reshape(-1, self.plan.results_per_row).any(axis=1))
        self._tried += (footer.index * self.plan.rows_per_part + offsets).tolist()

    @property
    def computed_rows(self) -> Sequence[int]:
        return self._tried

    @cached_property
    def schema(self) -> pa.Schema:
        return self._table.schema

    def table(self, index: int, columns: Collection[str] | None = None) -> pa.Table:
        results = {self.job.output.prefix + name for name in self._table.result_schema.names}.intersection(
            columns or ()
        )
        table = super().table(index, results)
        if kept := set(columns or ()) - results:
            inputs = self._table.table(index, kept)
            return pa.table([*inputs.columns, *table.columns], schema=pa.schema([*inputs.schema, *table.schema]))
        return table

    def shards(self, columns: Collection[str]) -> Iterator[Shard]:
        return self._table.shards(columns)


def own_overrides(overrides: Sequence[str]) -> list[str]:
    """The overrides that name no entry of the fallback."""
    return [override for override in overrides if not override.startswith(_ENTRY)]


def open_attempts(table: Results, overrides: Sequence[str], problems: list[str]) -> list[AttemptResults]:
    """The table's attempts. Whatever shows that it is not merged from them is added to `problems`."""
    entries = [f"{_ENTRY}{at}." for at in range(len(table.plan.attempts) - 1)]
    for override in set(overrides).difference(own_overrides(overrides)):
        if not override.startswith(tuple(entries)) and (entries or not table.folder.member("..").overview()):
            raise JobError(f"command line: {override.partition('=')[0]}: the job's fallback has no such entry.")
    stored, attempts = [], []
    for number, record in enumerate(table.plan.attempts):
        folder = folder_of_attempt(table.folder, record.name)
        if not (plan := folder.plan()) or (plan.id, plan.fingerprint.id) != (record.plan_id, record.fingerprint.id):
            problems.append(f"{ATTEMPTS}/{record.name}/{PLAN} is missing, or from another plan")
            return []
        stored.append(StoredAttempt(folder, plan, record.when))
        attempts.append(AttemptResults(Results.open(folder, _overrides_of(number, plan, table.plan, overrides)), table))
    for index in range(table.plan.parts if attempts else 0):
        try:
            history = PartHistory(stored, index, whole=True)
        except RunError as error:
            problems.append(str(error))
            continue
        for number, part in history.parts.items():
            attempts[number].add(part.footer, part.tried)
        problems += _differences(table, index, history)
    return attempts


def _differences(table: Results, index: int, history: PartHistory) -> list[str]:
    schema, prefix = table.result_schema, table.job.output.prefix
    expected, actual = history.merged(schema), table.table(index, [prefix + name for name in schema.names])
    # Only the merged table counts a shared reply's cost once.
    for name in (name for name in schema.names if name != "cost" and not expected[name].equals(actual[prefix + name])):
        # As text, a NaN equals itself.
        pairs = zip(expected[name].to_pylist(), actual[prefix + name].to_pylist(), strict=True)
        if (at := next((at for at, (a, b) in enumerate(pairs) if repr(a) != repr(b)), None)) is not None:
            row, attempt = expected["row"][at], history.latest[at]
            return [f"{part_name(index)}, row {row}: {prefix}{name} is not what attempt {attempt} has stored"]
    return []


def _overrides_of(number: int, plan: Plan, table: Plan, overrides: Sequence[str]) -> list[str]:
    """An attempt's overrides. One that names no entry is for each attempt that has the job's own value of its key."""
    entry, chosen = f"{_ENTRY}{number - 1}.", []
    for override in own_overrides(overrides):
        section, *names = override.partition("=")[0].strip().split(".")
        keys = [[section, *names[: 1 + (names[:1] == ["server"])]]] if section in FALLBACK_SECTIONS else []
        # So a key for the job's servers goes to no others.
        keys += [["hardware", "server", "urls"]] * (section == "hardware")
        is_same = all(_setting(plan, key) == _setting(table, key) for key in keys)
        chosen += [override] if is_same and section not in ("metrics", "errors", "output") else []
    return chosen + [override.removeprefix(entry) for override in overrides if override.startswith(entry)]


def _setting(plan: Plan, key: list[str]) -> Any:
    value: Any = plan.job
    for name in key:
        value = (value or {}).get(name)
    return value
