"""The planner: scan the input, bind the job to its columns, resolve the model, and decide the parts."""

import base64
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.output.folder import DATA, PLAN, SUCCESS, OutputFolder
from rowmill.runner.output.footers import damaged_parts, finished_parts, sound_footers
from rowmill.runner.output.manifest import is_settled
from rowmill.runner.output.migrations import has_old_int8, is_upgrade, may_need_the_model, reason_to_overwrite
from rowmill.runner.output.results import input_schema
from rowmill.runner.plan.batching import with_frozen_limits
from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.fingerprint import differences
from rowmill.runner.plan.model import ResolvedModel, Site, resolve_model
from rowmill.runner.plan.page_images import with_page_images
from rowmill.runner.plan.recordings import rows_that_fit
from rowmill.runner.plan.scanning import ScannedInput, auto_rows_per_part
from rowmill.runner.tasks.costs import cost_fields
from rowmill.runner.tasks.openai_requests import fit_to_batch_file
from rowmill.runner.tools.toolsets import toolset_of
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job, for_one_run
from rowmill.schemas.public import public_settings
from rowmill.schemas.stored import RULES_VERSION, FileStamp, Manifest, PartFooter, Plan

# At level `batch`, a part's images are all in memory at once.
_MAX_IMAGES_PER_PART = 256
# For how many changes of a step's input its replaced results can be kept.
_MAX_REPLACED = 3


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """What decides, beside a job's settings, whether stored results may be replaced."""

    overwrite: bool = False
    # The name of the step. Empty in a job without steps.
    step: str = ""
    # The input is an earlier step's table, which may shrink at will.
    reads_step: bool = False
    # This job, or a step before it, has an `input.limit`.
    is_limited: bool = False
    # The plan is only shown, so nothing may be bought for it.
    is_dry: bool = False
    # The folders of the later steps with a model, each with the rows of the job's input that its table came from.
    downstream_input_rows: Callable[[], Iterable[tuple[OutputFolder, int]]] = tuple


@dataclass(frozen=True)
class PlannedJob:
    """A model's job with its plan. Nothing has been written yet."""

    job: Job
    input: ScannedInput
    model: ResolvedModel
    plan: Plan
    folder: OutputFolder
    # What the folder holds. The manifest may be that of an earlier plan, or of a table that has lost its _SUCCESS.
    earlier: Plan | None
    manifest: Manifest | None
    was_complete: bool
    options: PlanOptions

    @cached_property
    def execution(self) -> ExecutionConfig:
        """How the job runs here. At level `batch`, whatever decides bits stays as it was for the finished parts."""
        frozen = self.plan.batch_limits
        if frozen is None or self.options.overwrite or not self.folder.holds_results():
            return self.model.execution
        return with_frozen_limits(self.model, frozen)

    @property
    def output_schema(self) -> pa.Schema:
        return self.model.request_builder.binding.output_schema

    @property
    def has_failures(self) -> bool:
        """Whether the stored table may have a row for `--retry-errors`."""
        return bool(self.manifest and self.manifest.rows_failed)

    @property
    def is_finished(self) -> bool:
        """Whether the folder holds just what a run would write."""
        earlier, manifest, plan = self.earlier, self.manifest, self.plan
        if not (
            self.was_complete and earlier and manifest and (earlier.id, earlier.notices) == (plan.id, plan.notices)
        ):
            return False
        is_same = (earlier.snapshots, earlier.encodings) == (plan.snapshots, plan.encodings)
        return is_same and is_settled(self.job, self.folder, manifest, plan.job)

    def stored_parts(self, share: Container[int]) -> tuple[dict[str, PartFooter | None], set[FileStamp]]:
        """The footers in data/, with None for a damaged part of `share`, and the stamps of parts known to be sound."""
        trusted = set(self.manifest.parts if self.manifest else ())
        read = partial(sound_footers, self.folder, self.plan, trusted, share)
        footers, sound = self.model.site.near_storage(self.folder.is_shared, read)
        return footers, sound | trusted


def make_plan(job: Job, site: Site, options: PlanOptions, warm_up: Callable[[int], None] | None = None) -> PlannedJob:
    """Plan a job, or raise JobError. A job with nothing left to do reads no row, and imports no framework.

    `warm_up` is called with the number of input rows if there may be work, before the slow part of planning.
    """
    job = fit_to_batch_file(for_one_run(job))
    folder = OutputFolder(job.output.uri, job.output.storage_options)
    earlier = folder.plan()
    orphans = [] if earlier else site.near_storage(folder.is_shared, folder.check_unplanned)
    manifest = folder.last_manifest()
    is_committed = earlier and manifest and (manifest.plan_id, manifest.input_rows) == (earlier.id, earlier.input_rows)
    was_complete = bool(is_committed and folder.exists(SUCCESS))
    job = with_page_images(job, site, earlier)
    source = ScannedInput(job, site, folder, earlier, was_complete)
    binding = bind(job, source.schema, has_rows=bool(source.rows))
    if warm_up and source.rows and not was_complete:
        warm_up(source.rows)
    model = resolve_model(binding, site, earlier, manifest, is_dry=options.is_dry)
    if earlier and has_old_int8(earlier) and not _has_every_row(folder, earlier, source, model):
        model = resolve_model(binding, site, earlier, manifest, keeps_old_int8=False)
    for reason in _replaced_results(model, source, earlier or manifest, orphans, options):
        check_replaceable(folder, options, reason)
    if not earlier and not _may_shrink(source, options):
        check_downstream_shrinkage(job, options, source.rows)
    model, plan = cut_into_parts(model, source, earlier and earlier.unmerged(), options)
    return PlannedJob(job, source, model, plan, folder, earlier, manifest, was_complete, options)


def cut_into_parts(
    model: ResolvedModel, source: ScannedInput, earlier: Plan | None, options: PlanOptions
) -> tuple[ResolvedModel, Plan]:
    """The plan that follows on the `earlier` one, and the model, which then knows whether chats have images."""
    linked_files = _linked_files_version(source, model, earlier)
    model = model.with_chat_images(bool(linked_files))
    plan = _plan(model, source, linked_files, earlier)
    plan = plan.model_copy(update=_set_aside(model.job, earlier, source, options))
    if _may_shrink(source, options) and "filtered_rows" not in plan.notices:
        # Where rows were lost, the step that lost them says so.
        plan = plan.model_copy(update={"notices": {c: n for c, n in plan.notices.items() if c != "empty_input"}})
    if earlier and options.reads_step and not options.overwrite:
        just_replaced = [] if earlier.id == plan.id else [(earlier.id, *earlier.inherited)]
        plan = plan.model_copy(update={"replaced": (*earlier.replaced, *just_replaced)[-_MAX_REPLACED:]})
    return model, plan


def check_replaceable(folder: OutputFolder, options: PlanOptions, what_it_has: str) -> None:
    """Refuse to replace results without `overwrite`. A run that never finished a row has left nothing to protect."""
    if not options.overwrite and folder.holds_results():
        flag = f"--overwrite-only {options.step}" if options.step else "--overwrite"
        raise JobError(
            f"{folder.name} holds results of {what_it_has}\nChoose another output.uri, or add {flag} to replace them."
        )


def check_downstream_shrinkage(job: Job, options: PlanOptions, rows: int) -> None:
    """For a new step that reads `rows` of the job's input: refuse if far more led to a later step's results."""
    for folder, rows_before in options.downstream_input_rows():
        if has_shrunk(job, rows_before, rows):
            check_replaceable(folder, options, shrinkage(rows_before, rows))


def has_shrunk(job: Job, rows_before: int, rows: int) -> bool:
    return rows_before - rows > job.output.max_removed_fraction * rows_before


def shrinkage(rows_before: int, rows: int) -> str:
    """What a folder has, for `check_replaceable`, when its input has shrunk."""
    return (
        f"{rows_before:,} input rows, and this run has {rows:,}. That removes more than "
        "output.max_removed_fraction allows. Check input.uri, input.where and input.limit."
    )


def other_settings(record: Plan | Manifest | None, model: ResolvedModel) -> str | None:
    """What a folder has, for `check_replaceable`, if the job's results would differ from the stored ones."""
    new = model.fingerprint
    if record is None or record.fingerprint.id == new.id or is_upgrade(record, model.job, model.pin, new):
        return None
    if record.fingerprint.differs_only_by_tools(new):
        return None
    return "other settings:\n  " + "\n  ".join(differences(record.fingerprint, new))


def _replaced_results(
    model: ResolvedModel, source: ScannedInput, record: Plan | Manifest | None, orphans: list[PartFooter],
    options: PlanOptions,
) -> Iterator[str]:  # fmt: skip
    """Each reason why a run would lose stored results. Where the plan is lost, the manifest and the parts tell."""
    if isinstance(record, Plan) and (reason := reason_to_overwrite(record, model.job, model.pin, source.files.stamps)):
        yield reason
    if reason := other_settings(record, model):
        yield reason
    if any(footer.fingerprint != model.fingerprint.id for footer in orphans):
        yield f"other settings, and has lost the {PLAN} that named them."
    orphaned = sum(footer.rows for footer in orphans) // model.task.results_per_row
    rows_before = max(orphaned, record.input_rows if record else 0)
    if has_shrunk(model.job, rows_before, source.rows) and not _may_shrink(source, options):
        yield shrinkage(rows_before, source.rows)


def _may_shrink(source: ScannedInput, options: PlanOptions) -> bool:
    """Whether the input is an earlier step's table, or a kind of file that a shared folder does not have at present."""
    return options.reads_step or not source.files.stamps


def _set_aside(job: Job, earlier: Plan | None, source: ScannedInput, options: PlanOptions) -> dict[str, Any]:
    """The plan's fields that keep the rows which a limit, or an input that may shrink, has removed for now."""
    if not earlier or not (options.is_limited or (_may_shrink(source, options) and not options.overwrite)):
        return {}
    rows = source.rows
    if not has_shrunk(job, rows_before := max(earlier.rows_set_aside, earlier.input_rows), rows):
        return {}
    plan_ids = (earlier.id, *earlier.inherited) if has_shrunk(job, earlier.input_rows, rows) else ()
    return {"set_aside": (*earlier.set_aside, *plan_ids), "rows_set_aside": rows_before}


def _linked_files_version(source: ScannedInput, model: ResolvedModel, earlier: Plan | None) -> str:
    """A digest of the files that cells point to. Empty where prompts have no images, and the task reads none."""
    images = model.binding.images
    known = earlier if earlier and source.known and earlier.inputs == source.known.inputs else None
    if images and images.chat_columns and not images.column_points_outside:
        # A finished job must not wait for transformers, nor a text model's job for another pass over its input.
        is_known = known and known.has_images is not None and known.fingerprint.id == model.fingerprint.id
        may_link = known.has_images if known and is_known else model.facts.vision
    else:
        may_link = model.task.reads_outside or bool(images and images.column_points_outside)
    return source.linked_files_version(model.binding) if may_link else ""


def _plan(model: ResolvedModel, source: ScannedInput, linked_files: str, earlier: Plan | None) -> Plan:
    fingerprint = model.fingerprint
    before = (earlier.fingerprint, *earlier.related) if earlier else ()
    related = {old.id: old for old in before if old.id != fingerprint.id and old.is_related_to(fingerprint)}
    earlier = earlier if earlier and earlier.fingerprint.id == fingerprint.id else None

    def plan_id(inputs: Sequence[FileStamp], rows_per_part: int) -> str:
        stamps, kept = [stamp.model_dump() for stamp in inputs], [*model.binding.kept.names, *cost_fields(model.job)]
        return digest(
            fingerprint.id, stamps, source.layout, kept, rows_per_part, model.clock, linked_files, RULES_VERSION
        )

    # With the earlier files, this job would have had the earlier plan. So parts whose rows are unchanged can stay.
    only_files_differ = (
        earlier and not source.is_unchanged and earlier.id == plan_id(earlier.inputs, earlier.rows_per_part)
    )
    continued = earlier if earlier and only_files_differ and input_schema(earlier).equals(source.schema) else None
    unchanged_rows = source.unchanged_rows(continued) if continued else 0
    rows_per_part = _rows_per_part(model, source, earlier, unchanged_rows)
    new_id, inherited = plan_id(source.files.stamps, rows_per_part), {}
    if earlier and earlier.id == new_id:
        inherited = earlier.inherited
    elif continued and continued.rows_per_part == rows_per_part:
        inherited = _inherited_parts(continued, unchanged_rows, source.rows)
    return Plan(
        id=new_id,
        fingerprint=fingerprint,
        model=model.pin,
        job=public_settings(model.binding.job),
        clock=model.clock,
        inputs=source.files.stamps,
        snapshots=source.files.snapshots,
        layout=source.layout,
        input_schema=base64.b64encode(source.schema.serialize()).decode(),
        input_rows=source.rows,
        results_per_row=model.task.results_per_row,
        rows_per_part=rows_per_part,
        batch_limits=earlier.batch_limits if earlier else None,
        contents=(source.known or source.scan).contents,
        inherited=inherited,
        related=tuple(old.model_copy(update={"shown": {}}) for old in related.values()),
        rules_version=RULES_VERSION,
        notices=source.notices,
        encodings=source.encodings,
        lists_as_text=(source.known or source.scan).lists_as_text,
        has_images=model.has_images,
        embedding_width=earlier.embedding_width if earlier else 0,
        toolset=(toolset := toolset_of(model.job)) and asdict(toolset),
    )


def _rows_per_part(model: ResolvedModel, source: ScannedInput, earlier: Plan | None, unchanged_rows: int) -> int:
    if model.job.output.rows_per_part != "auto":
        return model.job.output.rows_per_part
    if earlier and source.is_unchanged:
        size = earlier.rows_per_part
    else:
        staying = earlier.rows_per_part if earlier and unchanged_rows >= earlier.rows_per_part else None
        size = auto_rows_per_part(source.rows, source.scan.size * model.task.results_per_row, staying)
        if model.job.task.kind == "transcribe" and source.rows:
            fitting = partial(rows_that_fit, model.binding, source.files, source.rows, min(size, _MAX_IMAGES_PER_PART))
            size = model.site.near_storage(source.files.is_shared, fitting)
    return size if model.task.reads_prompts and not model.has_images else min(size, _MAX_IMAGES_PER_PART)


def _inherited_parts(earlier: Plan, unchanged_rows: int, rows: int) -> dict[str, int]:
    """By plan id, how many of that plan's first parts hold the very rows that the new plan would write."""
    parts = earlier.parts if unchanged_rows == rows == earlier.input_rows else unchanged_rows // earlier.rows_per_part
    counts = {plan_id: min(count, parts) for plan_id, count in (earlier.inherited | {earlier.id: parts}).items()}
    return {plan_id: count for plan_id, count in counts.items() if count}


def _has_every_row(folder: OutputFolder, earlier: Plan, source: ScannedInput, model: ResolvedModel) -> bool:
    """Whether the stored parts hold just the rows of this input, so that writing them again takes no model."""
    if earlier.input_rows != source.rows or (earlier.rules_version < RULES_VERSION and may_need_the_model(model.task)):
        return False
    parts = finished_parts(earlier, folder.footers())
    if len(parts) < earlier.parts or damaged_parts(folder, folder.listing(DATA), ()):
        return False
    for shard in source.files.shards(earlier.rows_per_part, source.rows, model.binding.columns):
        rows = model.request_builder.prepare(shard.values(model.binding.columns), shard.positions)
        part = parts[shard.index]
        if part.retryable or part.input_digest != digest([slot.key for row in rows for slot in row.slots]):
            return False
    return True
