"""Settles everything about a job before any row is computed. Writes nothing."""

import base64
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa
from loguru import logger

from rowmill.backends.types.route import Route
from rowmill.runner.inputs.columns import kept_columns
from rowmill.runner.metrics import check_metrics
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.parts import result_schema
from rowmill.runner.output.results import input_schema
from rowmill.runner.planning.fingerprint import differences
from rowmill.runner.planning.setup import Site, open_setup
from rowmill.runner.prompts.named_columns import open_inputs
from rowmill.runner.tasks.openai_requests import fit_to_batch_file
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job, public_settings
from rowmill.schemas.stored import Plan, digest

# (up to this many input rows, rows per part)
_PART_SIZES = ((1_000, 64), (10_000, 256), (100_000, 1024), (1_000_000, 4096))
_LARGEST_PART = 16384
# A part's images are all in memory at once.
_MOST_IMAGES_PER_PART = 256


def auto_rows_per_part(rows: int) -> int:
    return next((size for most, size in _PART_SIZES if rows <= most), _LARGEST_PART)


class Preparation:
    """A job held against its input and its output folder."""

    def __init__(self, job: Job, site: Site, overwrite: bool = False) -> None:
        self.job = job = fit_to_batch_file(job)
        self._overwrite = overwrite
        self.folder = OutputFolder(job.output.uri, job.output.storage_options)
        self.earlier = earlier = self.folder.plan()
        if earlier is None:
            self.folder.check_unused()
        self.inputs = open_inputs(job, self.folder.uri)
        layout = job.input.model_dump(mode="json", exclude={"uri", "storage_options"}, exclude_defaults=True)
        self._layout = digest(layout, job.output.prefix)
        self._same_input = bool(earlier and (earlier.inputs, earlier.layout) == (self.inputs.stamps, self._layout))
        if earlier and self._same_input and not self.inputs.respells(input_schema(earlier)):
            self._rows = earlier.input_rows
            self.input_schema = input_schema(earlier)
        else:
            survey = self.inputs.survey()
            self._rows, self.input_schema = survey.rows, survey.schema
        schema = self.input_schema
        self.setup = open_setup(job, site, earlier, schema if self._rows else None)
        self.task = self.setup.task
        results = result_schema(self.task)
        self.kept = kept_columns(job, schema, results) if self._rows or schema.names else pa.schema([])
        check_metrics(job, schema if self._rows else None, results)

    @cached_property
    def plan(self) -> Plan:
        job, earlier = self.job, self.earlier
        fingerprint = self.setup.fingerprint
        if earlier and earlier.fingerprint.id != fingerprint.id:
            self._check_replaceable("other settings:\n  " + "\n  ".join(differences(earlier.fingerprint, fingerprint)))
            earlier = None
        if earlier and earlier.input_rows - self._rows > job.output.max_removed_fraction * earlier.input_rows:
            self._check_replaceable(
                f"{earlier.input_rows:,} input rows, and this run has {self._rows:,}. That removes more than "
                "output.max_removed_fraction allows. Check input.uri and input.limit."
            )
        rows_per_part = job.output.rows_per_part
        if rows_per_part == "auto":
            rows_per_part = earlier.rows_per_part if earlier and self._same_input else auto_rows_per_part(self._rows)
            if not self.task.reads_prompts:
                rows_per_part = min(rows_per_part, _MOST_IMAGES_PER_PART)
        stamps = [stamp.model_dump() for stamp in self.inputs.stamps]
        return Plan(
            id=digest(
                fingerprint.id,
                stamps,
                self._layout,
                self.kept.names,
                rows_per_part,
                self.setup.clock,
                self._outside_version(),
            ),
            fingerprint=fingerprint,
            model=self.setup.pin,
            job=public_settings(job),
            clock=self.setup.clock,
            inputs=self.inputs.stamps,
            layout=self._layout,
            input_schema=base64.b64encode(self.input_schema.serialize()).decode(),
            input_rows=self._rows,
            results_per_row=self.task.results_per_row,
            rows_per_part=rows_per_part,
            batch_limits=earlier.batch_limits if earlier else None,
        )

    @cached_property
    def route(self) -> Route:
        """At level `batch`, whatever decides bits stays as it was for the finished parts."""
        frozen = self.plan.batch_limits
        if frozen is None or self._overwrite or not self.folder.holds_results():
            return self.setup.route
        route = (
            self.setup.route if frozen.cache_bytes else self.setup.route_with(batching="left_pad", cache_memory="auto")
        )
        if route.level != "batch" or bool(frozen.cache_bytes) != bool(route.limits.cache_bytes):
            return route
        kept: dict[str, Any] = frozen.model_dump(include={"max_batch_rows", "max_batch_tokens", "threads"})
        if frozen.cache_bytes:
            size = "auto" if frozen.cache_is_ceiling else frozen.cache_bytes
            kept |= {"cache_memory": size, "prefix_sharing": frozen.prefix_sharing}
        else:
            kept |= {"cache_memory": "auto", "batching": "left_pad"}
            route = replace(route, note="the plan was begun so") if self.job.hardware.batching != "left_pad" else route
        for key, value in kept.items():
            if getattr(self.job.hardware, key) not in ("auto", value):
                logger.warning(
                    "hardware.{} stays {}: at level `batch` it decides bits, so the plan froze it. "
                    "--overwrite takes the new value for the remaining parts, at level `none`.",
                    key,
                    str(value).lower(),
                )
        return replace(route, limits=frozen)

    def _outside_version(self) -> str:
        columns = self.setup.columns
        shards = (shard.values(columns) for shard in self.inputs.shards(_LARGEST_PART, self._rows, columns))
        return self.task.outside_version([row for row in rows if not isinstance(row, RowError)] for rows in shards)

    def _check_replaceable(self, what_it_has: str) -> None:
        # A run that never finished a row has left nothing to protect.
        if not self._overwrite and self.folder.holds_results():
            raise JobError(
                f"{self.folder.name} holds results of {what_it_has}\n"
                "Choose another output.uri, or add --overwrite to replace them."
            )
