"""A job held against its input and its output folder."""

import base64
from collections.abc import Container
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from loguru import logger

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.inputs.files import Inputs
from rowmill.runner.inputs.listing import SKIPPED
from rowmill.runner.inputs.splits import InputScan, changed
from rowmill.runner.notices import Notices, notice
from rowmill.runner.output.folder import DATA, PLAN, SUCCESS, OutputFolder
from rowmill.runner.output.footers import damaged_parts, finished_parts, sound_footers
from rowmill.runner.output.migrations import has_old_int8, may_need_the_model, may_read_otherwise, skipped_pdfs
from rowmill.runner.output.results import input_schema
from rowmill.runner.plan import parts
from rowmill.runner.plan.binding import Binding, bind
from rowmill.runner.plan.fingerprint import differences, is_related
from rowmill.runner.plan.model import Site, open_setup
from rowmill.runner.plan.outdated import parts_still_hold
from rowmill.runner.prompts.named_columns import open_inputs
from rowmill.runner.tasks.openai_requests import fit_to_batch_file
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowError
from rowmill.schemas.job import Job, for_one_run
from rowmill.schemas.public import public_settings
from rowmill.schemas.stored import RULES_VERSION, FileStamp, Fingerprint, PartFooter, Plan


class Preparation:
    def __init__(self, job: Job, site: Site, overwrite: bool = False) -> None:
        self.job = job = fit_to_batch_file(for_one_run(job))
        self._site, self._overwrite, self._keeps_columns = site, overwrite, True
        self.folder = folder = OutputFolder(job.output.uri, job.output.storage_options)
        self.earlier = earlier = folder.plan()
        self._orphans = [] if earlier else site.near_storage(folder.is_shared, folder.check_unplanned)
        # It may be that of an earlier plan, or of a table that has since lost its _SUCCESS.
        self.manifest = manifest = folder.last_manifest()
        self.was_complete = bool(
            earlier
            and manifest
            and (manifest.plan_id, manifest.input_rows) == (earlier.id, earlier.input_rows)
            and folder.exists(SUCCESS)
        )
        self.inputs = open_inputs(job, folder.uri, earlier.model if earlier else None)
        layout = job.input.model_dump(mode="json", exclude={"uri", "storage_options"}, exclude_defaults=True)
        self._layout = digest(layout, job.output.prefix, *self.inputs.version)
        self._same_input = bool(earlier and (earlier.inputs, earlier.layout) == (self.inputs.stamps, self._layout))
        # What the earlier plan says of the input is taken over. A table that may need nothing is not counted again.
        self._scanned = earlier if earlier and self._same_input and earlier.rules_version == RULES_VERSION else None
        self.rows = self._scanned.input_rows if self._scanned and self.was_complete else self._scan.rows
        known = input_schema(self._scanned) if self._scanned else None
        self._schema = self._scan.schema if known is None or self.inputs.respells(known) else known
        binding = bind(job, self._schema, has_rows=bool(self.rows))
        self._open_setup = partial(
            open_setup, binding, site, earlier, finds_images=lambda: bool(self._outside), manifest=manifest
        )
        self.setup = self._open_setup(computes=not self.was_complete)

    @property
    def scan(self) -> InputScan:
        if self._scan.rows != self.rows:
            raise changed("The input")
        return self._scan

    @cached_property
    def _scan(self) -> InputScan:
        contents = self.earlier.contents if self.earlier else ()
        return self._site.near_storage(self.inputs.is_shared, partial(self.inputs.scan, contents))

    @cached_property
    def plan(self) -> Plan:
        setup, fingerprint = self.setup, self.setup.fingerprint
        self._protect_results(fingerprint)
        before = (self.earlier.fingerprint, *self.earlier.related) if self.earlier else ()
        related = {old.id: old for old in before if old.id != fingerprint.id and is_related(old, fingerprint)}
        earlier = self.earlier if self.earlier and self.earlier.fingerprint.id == fingerprint.id else None
        outside = self._outside
        schema = base64.b64encode(self._schema.serialize()).decode()

        is_outdated = bool(earlier and earlier.rules_version < RULES_VERSION)
        salt = RULES_VERSION if earlier and is_outdated and not self._still_holds(earlier) else earlier and earlier.salt

        added = setup.task.added_columns

        def plan_id(inputs: Any, rows_per_part: int, columns: tuple[str, ...] = added) -> str:
            stamps, kept = [stamp.model_dump() for stamp in inputs], setup.binding.kept.names
            deciding = fingerprint.id, stamps, self._layout, kept, rows_per_part, setup.clock, outside
            return digest(*deciding, *filter(None, [salt, columns]))

        unchanged = 0
        # With the earlier files, this job would have had the earlier plan.
        if earlier and earlier.id == plan_id(earlier.inputs, earlier.rows_per_part) and not self._same_input:
            same_columns = input_schema(earlier).equals(self._schema)
            unchanged = parts.unchanged_rows(earlier, self.inputs.stamps, self.scan) if same_columns else 0
        rows_per_part = self._rows_per_part(earlier, unchanged)
        own_id, inherited = plan_id(self.inputs.stamps, rows_per_part), {}
        self.has_earlier_rows = bool(
            earlier and earlier.id == plan_id(self.inputs.stamps, rows_per_part, earlier.added_columns)
        )
        if earlier and self.has_earlier_rows and self.was_complete and self._keeps_columns:
            own_id, added = earlier.id, earlier.added_columns
        if earlier and earlier.id == own_id:
            inherited = earlier.inherited
        elif earlier and earlier.rows_per_part == rows_per_part:
            inherited = parts.inherited_parts(earlier, unchanged, self.rows)
        return Plan(
            id=own_id,
            fingerprint=fingerprint,
            model=setup.pin,
            job=public_settings(setup.binding.job),
            clock=setup.clock,
            inputs=self.inputs.stamps,
            layout=self._layout,
            input_schema=schema,
            input_rows=self.rows,
            results_per_row=setup.task.results_per_row,
            rows_per_part=rows_per_part,
            batch_limits=earlier.batch_limits if earlier else None,
            contents=(self._scanned or self.scan).contents,
            inherited=inherited,
            related=tuple(old.model_copy(update={"shown": {}}) for old in related.values()),
            rules_version=RULES_VERSION,
            salt=salt or 0,
            notices=self._notices(),
            lists_as_text=(self._scanned or self.scan).lists_as_text,
            has_images=setup.has_images,
            added_columns=added,
        )

    def upgrade(self, found: dict[str, PartFooter | None]) -> bool:
        """Plan anew without an earlier release's columns or int8, if need be. Returns whether the plan changed.

        Call it when parts must be written, with the footers in data/. Old int8 stays if no row must be computed.
        """
        if has_old_int8(self.plan) and not self._has_every_row(found):
            self.setup = self._open_setup(computes=True)
        elif self.plan.added_columns == self.setup.task.added_columns:
            return False
        self._keeps_columns = False
        del self.plan
        return True

    def _has_every_row(self, found: dict[str, PartFooter | None]) -> bool:
        """Whether the earlier table has just the rows of this input, so that writing it again takes no model."""
        earlier, setup = self.earlier, self.setup
        if not earlier or earlier.input_rows != self.rows or may_need_the_model(setup.task):
            return False
        finished, trusted = finished_parts(earlier, found), self.manifest.parts if self.manifest else ()
        if len(finished) < earlier.parts or any(part.retryable for part in finished.values()):
            return False
        check = partial(parts_still_hold, finished, earlier.rows_per_part, self.inputs, self.scan, setup.preparer)
        is_sound = not damaged_parts(self.folder, self.folder.listing(DATA), trusted)
        return is_sound and self._site.near_storage(self.inputs.is_shared, check)

    @cached_property
    def _outside(self) -> str:
        """Changes with the files that cells point to. Empty where prompts have no images, and no task reads any."""
        setup, images, earlier = self.setup, self.setup.binding.images, self._scanned
        if images and images.chat_columns and not images.column_points_outside:
            # A finished job must not wait for transformers, nor a text model's job for another pass.
            is_known = earlier and earlier.has_images is not None and earlier.fingerprint.id == setup.fingerprint.id
            looks = earlier.has_images if earlier and is_known else setup.facts.vision
        else:
            looks = setup.task.reads_outside or bool(images and images.column_points_outside)
        look = partial(outside_version, setup.binding, self.inputs, self.rows)
        return self._site.near_storage(self.inputs.is_shared, look) if looks else ""

    @cached_property
    def execution(self) -> ExecutionConfig:
        """At level `batch`, whatever decides bits stays as it was for the finished parts."""
        frozen = self.plan.batch_limits
        if frozen is None or self._overwrite or not self.folder.holds_results():
            return self.setup.execution
        execution = (
            self.setup.execution
            if frozen.cache_bytes
            else self.setup.execution_with(batching="left_pad", cache_memory="auto")
        )
        if execution.level != "batch" or bool(frozen.cache_bytes) != bool(execution.limits.cache_bytes):
            return execution
        kept: dict[str, Any] = frozen.model_dump(include={"max_batch_rows", "max_batch_tokens", "threads"})
        if frozen.cache_bytes:
            size = "auto" if frozen.cache_is_ceiling else frozen.cache_bytes
            kept |= {"cache_memory": size, "prefix_sharing": frozen.prefix_sharing}
        else:
            kept |= {"cache_memory": "auto", "batching": "left_pad"}
            if self.job.hardware.batching != "left_pad":
                execution = replace(execution, note=self.setup.facts.unpackable or "the plan was begun so")
        for key, value in kept.items():
            if getattr(self.job.hardware, key) not in ("auto", value):
                logger.warning(
                    "hardware.{} stays {}: at level `batch` it decides bits, so the plan froze it. "
                    "--overwrite takes the new value for the remaining parts, at level `none`.",
                    key,
                    str(value).lower(),
                )
        return replace(execution, limits=frozen)

    def stored_parts(self, share: Container[int]) -> tuple[dict[str, PartFooter | None], set[FileStamp]]:
        """The footers in data/, with None for a damaged part, and the stamps under which parts are known sound."""
        trusted = set(self.manifest.parts if self.manifest else ())
        look = partial(sound_footers, self.folder, self.plan, trusted, share)
        found, sound = self._site.near_storage(self.folder.is_shared, look)
        return found, sound | trusted

    def _notices(self) -> Notices:
        of_values = (self._scanned or self.scan).notices
        notices = self.inputs.notices | {code: found for code, found in of_values.items() if code not in SKIPPED}
        return notices if self.rows else notices | notice("empty_input", 0)

    def _still_holds(self, earlier: Plan) -> bool:
        """Whether its parts are right by today's rules. If not, they are written anew, and serve as donors."""
        scan, setup = self.scan, self.setup
        same_rows = self._same_input and scan.rows == earlier.input_rows and "nan_values" not in scan.notices
        if not (same_rows and scan.schema.equals(input_schema(earlier))):
            return False
        finished = finished_parts(earlier, self._site.near_storage(self.folder.is_shared, self.folder.footers))
        if may_read_otherwise(setup.task) or any(part.noted for part in finished.values()):
            return False
        logger.info("An earlier release wrote {:,} parts; checking them once against today's rules", len(finished))
        check = partial(parts_still_hold, finished, earlier.rows_per_part, self.inputs, scan, setup.preparer)
        return self._site.near_storage(self.inputs.is_shared, check)

    def _rows_per_part(self, earlier: Plan | None, unchanged_rows: int) -> int:
        task = self.setup.task
        if self.job.output.rows_per_part != "auto":
            return self.job.output.rows_per_part
        if earlier and self._same_input:
            size = earlier.rows_per_part
        else:
            staying = earlier.rows_per_part if earlier and unchanged_rows >= earlier.rows_per_part else None
            size = parts.auto_rows_per_part(self.scan, task.results_per_row, staying)
        return size if task.reads_prompts and not self.setup.has_images else min(size, parts.MAX_IMAGES_PER_PART)

    def _protect_results(self, fingerprint: Fingerprint) -> None:
        """Where the plan is lost, the manifest and the parts still tell what the folder holds."""
        record = self.earlier or self.manifest
        if record and record.fingerprint.id != fingerprint.id and not self.setup.is_upgrade_of(record):
            pin, whose = self.setup.pin, "other settings"
            if record.model.traits is None and pin.adapter and not self.job.model.adapter:
                whose = "an earlier release, which misread this model"
            self._check_replaceable(f"{whose}:\n  " + "\n  ".join(differences(record.fingerprint, fingerprint)))
        if any(footer.fingerprint != fingerprint.id for footer in self._orphans):
            self._check_replaceable(f"other settings, and has lost the {PLAN} that named them.")
        if self.earlier and skipped_pdfs(self.earlier, self.inputs.stamps):
            self._check_replaceable(
                "a release that skipped PDF files. Their pages are rows now, which moves the others."
            )
        orphaned = sum(footer.rows for footer in self._orphans) // self.setup.task.results_per_row
        rows = max(orphaned, record.input_rows if record else 0)
        if rows - self.rows > self.job.output.max_removed_fraction * rows:
            self._check_replaceable(
                f"{rows:,} input rows, and this run has {self.rows:,}. That removes more than "
                "output.max_removed_fraction allows. Check input.uri, input.where and input.limit."
            )

    def _check_replaceable(self, what_it_has: str) -> None:
        check_replaceable(self.folder, self._overwrite, what_it_has)


def check_replaceable(folder: OutputFolder, overwrite: bool, what_it_has: str) -> None:
    # A run that never finished a row has left nothing to protect.
    if not overwrite and folder.holds_results():
        raise JobError(
            f"{folder.name} holds results of {what_it_has}\n"
            "Choose another output.uri, or add --overwrite to replace them."
        )


def outside_version(binding: Binding, inputs: Inputs, rows: int) -> str:
    shards = (shard.values(binding.columns) for shard in inputs.shards(parts.LARGEST_PART, rows, binding.columns))
    version = binding.images.version if binding.images else binding.task.outside_version
    return version([row for row in own if not isinstance(row, RowError)] for own in shards)
