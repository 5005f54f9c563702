"""Reads a finished table back, for metrics, `verify` and `compare`."""

import base64
import json
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from rowmill.runner.inputs.files import Shard
from rowmill.runner.inputs.listing import FILE_KINDS, format_of
from rowmill.runner.inputs.snapshots import Snapshots
from rowmill.runner.metrics.base import Samples
from rowmill.runner.output.folder import EXAMPLES, OutputFolder, part_name
from rowmill.runner.output.migrations import has_earlier_rules, labels_in, lacks_lists_as_text
from rowmill.runner.prompts.named_columns import open_inputs
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError, RunError
from rowmill.schemas.inputs import ACCESS_KEYS
from rowmill.schemas.job import Job
from rowmill.schemas.loader import stored_job
from rowmill.schemas.stored import Plan

_WITHOUT_LISTS, _JSON = ("csv", "tsv", "xlsx", "text"), ("json", "jsonl", "openai_batch")


def input_schema(plan: Plan) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(plan.input_schema)))


def tables_of(folder: OutputFolder, plan: Plan, index: int, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """One of the plan's parts, in pieces of a bounded size."""
    try:
        with folder.open_part(part_name(index)) as part:
            if not plan.owns(part.footer, index):
                raise ValueError("it belongs to another plan")
            yield from part.tables(columns)
    except ValueError as error:
        raise RunError(f"{folder.name}/{part_name(index)} is damaged: {error}. Run its job again to mend it.") from None


class Results:
    """A stored table with its job and its plan."""

    def __init__(self, job: Job, folder: OutputFolder, plan: Plan) -> None:
        self.job, self.folder, self.plan = job, folder, plan
        self.name, self.read = folder.name, folder.read
        self._digests: dict[tuple[str, ...], np.ndarray] = {}

    @classmethod
    def open(cls, output: str | OutputFolder, overrides: Collection[str] = ()) -> "Results":
        """A folder's table, or its last step's, with the job that it records, fitted to this machine."""
        folder = (OutputFolder(output) if isinstance(output, str) else output).final()
        plan = folder.require_plan()
        settings = plan.job | {"hardware": {key: plan.job["hardware"][key] for key in ("backend", "tensor_parallel")}}
        # Each attempt's own folder records its job.
        settings["errors"] = {key: value for key, value in plan.job["errors"].items() if key != "fallback"}
        if server := plan.job["hardware"].get("server"):
            # The folder may be a stranger's, who must not choose a variable of ours to be sent.
            settings["hardware"]["server"] = server | {"api_key_env": None}
        if isinstance(settings["sampling"].get("json_schema"), str):
            schema = plan.fingerprint.shown["sampling.json_schema"]
            settings["sampling"] = settings["sampling"] | {"json_schema": schema}
        if isinstance(settings["prompt"].get("tools"), str):
            tools = json.loads(plan.fingerprint.shown.get("prompt.tools", "[]"))
            settings["prompt"] = settings["prompt"] | {"tools": tools}
        if settings["prompt"]["template_file"]:
            source = plan.fingerprint.shown["prompt.template"]
            settings["prompt"] = settings["prompt"] | {"template_file": None, "template": source}
        # The folder has a copy of the few-shot examples, so it can be checked where their file is not.
        copies = (EXAMPLES + extension for extension in (".jsonl", ".parquet") if settings["prompt"].get("examples"))
        if copy := next(filter(folder.exists, copies), None):
            examples = settings["prompt"]["examples"] | {"uri": [f"{folder.uri}/{copy}"]}
            settings["prompt"] = settings["prompt"] | {"examples": examples}
        # A catalogue of a stranger's choice could be sent our credentials. The plan says where the table's files are.
        settings["input"] = {key: value for key, value in settings["input"].items() if key != "catalog"}
        job = stored_job(settings, list(overrides))
        job._snapshots = Snapshots(plan.snapshots)
        if not plan.inputs:  # The step's folder had files only for other steps.
            job._sibling_formats = frozenset(FILE_KINDS) - {job.input.format}
        return cls(job, folder, plan)

    def with_access_of(self, job: Job) -> "Results":
        """The table with the credentials of the running `job` that wrote it, which reach its input's other columns."""
        access = {key: getattr(job.input, key) for key in ACCESS_KEYS}
        stored = self.job.model_copy(update={"input": self.job.input.model_copy(update=access)})
        stored._environment, stored._interpolated = job._environment, job._interpolated
        stored._enclosing = job._enclosing
        return Results(stored, self.folder, self.plan)

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's labels."""
        column = f"{self.job.output.prefix}top"
        return self.plan.model.labels or labels_in(
            entry for (row,) in self.rows([column]) for entry in row[column] or ()
        )

    def is_dropped(self, column: str) -> bool:
        """Whether `column` is an input column that the output does not keep."""
        kept = self.job.input.keep_columns
        return self.plan.runs_model and kept != "all" and column not in kept and column in input_schema(self.plan).names

    @cached_property
    def input_schema(self) -> pa.Schema:
        return input_schema(self.plan)

    @cached_property
    def schema(self) -> pa.Schema:
        """The columns of the finished table."""
        return next(self.tables(0)).schema

    @cached_property
    def result_schema(self) -> pa.Schema:
        """The result columns of a model's table, without the prefix."""
        prefix = self.job.output.prefix
        fields = list(self.schema)[self.schema.names.index(f"{prefix}row") :]
        return pa.schema([field.with_name(field.name.removeprefix(prefix)) for field in fields])

    @property
    def computed_rows(self) -> Sequence[int]:
        """The indexes of the input rows that the table has results for."""
        return range(self.plan.input_rows)

    @cached_property
    def column_names(self) -> list[str]:
        """The names of all columns that `rows` can give."""
        return list(dict.fromkeys([*input_schema(self.plan).names, *self.schema.names]))

    def table(self, index: int, columns: Collection[str] | None = None) -> pa.Table:
        return pa.concat_tables(self.tables(index, columns))

    def tables(self, index: int, columns: Collection[str] | None = None) -> Iterator[pa.Table]:
        return tables_of(self.folder, self.plan, index, None if columns is None else sorted(columns))

    def shards(self, columns: Collection[str]) -> Iterator[Shard]:
        """The input, cut as the parts are."""
        inputs = open_inputs(self.job, self.folder.uri, self.plan.model)
        return inputs.shards(self.plan.rows_per_part, self.plan.input_rows, columns)

    def holds_lists_as_text(self, column: str) -> bool:
        """Whether `rows` gives this column's lists as JSON text. A CSV file or a sheet has no other way to hold one."""
        if self._format in _WITHOUT_LISTS:
            return True
        is_mixed = column in self.plan.lists_as_text or (self._format in _JSON and lacks_lists_as_text(self.plan))
        return is_mixed and not self._comes_from_input(column)

    @property
    def holds_numbers_as_text(self) -> bool:
        """Whether the input has no types, or a column whose numbers stand among texts."""
        return self._format in ("csv", "tsv") or "mixed_columns" in self.plan.notices

    @property
    def is_graded_leniently(self) -> bool:
        """Whether a row with an unclear target is left out, where today's run would stop."""
        return has_earlier_rules(self.plan)

    @cached_property
    def _format(self) -> str:
        given = self.job.input.format
        return format_of(self.plan.inputs[0].path.partition("?")[0]) if given == "auto" else given

    def _comes_from_input(self, column: str) -> bool:
        """Whether the output lacks a column, or its copy cannot tell a list from a text that looks like one."""
        is_target = any(metric.target == column for metric in self.job.metrics)
        if is_target and self._format in _JSON and lacks_lists_as_text(self.plan):
            is_text = (column, pa.string()) in ((field.name, field.type) for field in input_schema(self.plan))
            return self.is_dropped(column) or (is_text and self._has_input)
        return self.is_dropped(column) or (is_target and self.plan.lists_as_text.get(column, False))

    @cached_property
    def _has_input(self) -> bool:
        try:
            return open_inputs(self.job, self.folder.uri, self.plan.model).stamps == self.plan.inputs
        except JobError:
            return False

    def row_digests(self, columns: Sequence[str]) -> np.ndarray:
        """A number for each input row's values as text, since one table may come from CSV and another from Parquet."""
        if (key := tuple(columns)) not in self._digests:
            digests = (digest([str(samples[0][name]) for name in columns]) for samples in self.rows(columns))
            self._digests[key] = np.fromiter((int(text[:16], 16) for text in digests), np.uint64)
        return self._digests[key]

    def rows(self, columns: Collection[str]) -> Iterator[Samples]:
        """Each input row's output rows, in order. Columns that were not kept come from the input, if unchanged."""
        dropped, size = set(filter(self._comes_from_input, columns)), self.plan.results_per_row
        if dropped and open_inputs(self.job, self.folder.uri, self.plan.model).stamps != self.plan.inputs:
            raise JobError(f"{self.folder.name} lacks the column {min(dropped)!r}, and its input has changed since.")
        shards = self.shards(dropped) if dropped else None
        for index in range(self.plan.parts if self.plan.input_rows else 0):
            stored = {*columns, f"{self.job.output.prefix}row"} - dropped
            stored = (
                stored if self.plan.runs_model else stored.intersection(self.schema.names) or {self.schema.names[0]}
            )
            rows = self.table(index, stored).to_pylist()
            extras = next(shards).values(dropped) if shards else [{}] * (len(rows) // size)
            for position, extra in enumerate(extras):
                values = dict.fromkeys(dropped) if isinstance(extra, RowError) else extra
                yield [row | values for row in rows[position * size : (position + 1) * size]]
