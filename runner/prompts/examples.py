"""Few-shot examples. All rows of a group get the same ones, so their prompts share a prefix."""

import heapq
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from rowmill.runner.inputs.columns import require_column
from rowmill.runner.inputs.files import Inputs
from rowmill.runner.inputs.snapshots import snapshots_of
from rowmill.runner.prompts.templates import Template
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.inputs import Input
from rowmill.schemas.job import Job, read_once

_SHARD_ROWS = 1024


class _Example(NamedTuple):
    text: str
    values: dict[str, Any]


class Examples:
    """Picks the examples of `prompt.examples`, and renders them for each row. The file is read on first use."""

    def __init__(self, job: Job) -> None:
        assert job.prompt.examples is not None
        self._settings = settings = job.prompt.examples
        self._template = Template("prompt.examples.template", settings.template, job.params)
        self._job, self.match_column = job, settings.match_column

    @cached_property
    def _chosen(self) -> tuple[dict[str, list[_Example]], pa.Schema]:
        """The examples by their value of `match_column`, and the schema of the columns that they use."""
        try:
            return read_once(self._job, "prompt.examples", self._read)
        except JobError as error:
            raise JobError(f"prompt.examples: {str(error).removeprefix('input.')}") from None

    def settings(self) -> dict[str, Any]:
        """The entries in the fingerprint. The examples' text counts, and not their path."""
        chosen = digest({group: [example.text for example in examples] for group, examples in self._chosen[0].items()})
        return {"prompt.examples": self._settings.model_dump(mode="json", exclude={"uri"}), "examples' text": chosen}

    def chosen_rows(self) -> tuple[list[dict[str, Any]], pa.Schema]:
        """The rows in use, ordered so that the same settings pick the same examples from a copy of them."""
        groups, schema = self._chosen
        rows = [example.values for examples in groups.values() for example in examples]
        placed = dict(zip(sorted(range(len(rows)), key=self._rank), rows, strict=True))
        return [{name: placed[at][name] for name in schema.names} for at in range(len(rows))], schema

    def block(self, values: dict[str, Any]) -> str:
        """The row's examples, each followed by the separator. The row itself is never among them."""
        group, count = self._group_of(values), self._settings.count
        texts = [example.text for example in self._chosen[0].get(group, ()) if not self._is_row(example, values)]
        if len(texts) < count:
            where = f" with {self.match_column} {group!r}" if self.match_column else ""
            raise RowError("too_few_examples", f"there are {len(texts)} other examples{where}, and {count} are needed.")
        return "".join(text + self._settings.separator for text in texts[:count])

    def _is_row(self, example: _Example, values: dict[str, Any]) -> bool:
        shared = (example.values.keys() & values.keys()) - {self.match_column}
        return bool(shared) and all(example.values[name] == values[name] for name in shared)

    def _group_of(self, values: dict[str, Any]) -> str:
        return str(values[self._settings.match_column]) if self._settings.match_column else ""

    def _rank(self, position: int) -> Any:
        # A hash, unlike a shuffle, gives the same choice in every version of Python.
        return position if self._settings.seed is None else digest(self._settings.seed, position)

    def _read(self) -> tuple[dict[str, list[_Example]], pa.Schema]:
        job, settings = self._job, self._settings
        source = Input(uri=settings.uri, storage_options=job.input.storage_options, catalog=job.input.catalog)
        # A fallback's attempts share the table's copy, unless they choose other examples.
        table = job._enclosing[0] if job._is_attempt else job.output.uri
        if copy := snapshots_of(job).example_copies.get((table, settings.model_dump_json())):
            source = Input(uri=(copy,), storage_options=job.output.storage_options)
        named = self._template.variables().union(filter(None, [self.match_column]))
        inputs = Inputs(job.model_copy(update={"input": source}), job.output.uri, named)
        rows, schema = (scan := inputs.scan()).rows, scan.schema
        if rows < settings.count:
            raise JobError(f"count is {settings.count}, and there are only {rows}. Lower it.")
        columns = self._template.columns(schema)
        if settings.match_column:
            require_column("match_column", settings.match_column, schema)
            columns.add(settings.match_column)
        ranked: dict[str, list[tuple[Any, _Example]]] = defaultdict(list)
        for shard in inputs.shards(_SHARD_ROWS, rows, columns):
            for position, values in enumerate(shard.values(columns), shard.first_row):
                try:
                    if isinstance(values, RowError):
                        raise values
                    example = _Example(self._template.render(values), values)
                except RowError as error:
                    raise JobError(f"row {position} (from 0): {error} Correct it, or remove it.") from None
                ranked[self._group_of(values)].append((self._rank(position), example))
            # One spare, for a row that is itself an example.
            ranked.update({group: heapq.nsmallest(settings.count + 1, pairs) for group, pairs in ranked.items()})
        groups = {group: [example for _, example in pairs] for group, pairs in ranked.items()}
        return groups, pa.schema([field for field in schema if field.name in columns])
