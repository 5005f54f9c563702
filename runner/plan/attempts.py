"""Planning a job with `errors.fallback`: an ordinary plan for each attempt, and the plan of the table they make."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from rowmill.runner.inputs.columns import kept_columns
from rowmill.runner.metrics import check_metrics
from rowmill.runner.output.attempts import FIRST, StoredAttempt, merged_schema
from rowmill.runner.output.folder import ATTEMPTS, DATA, OutputFolder, attempt_folders
from rowmill.runner.output.parts import result_schema
from rowmill.runner.plan.binding import Binding, bind
from rowmill.runner.plan.model import ResolvedModel, Site, resolve_model
from rowmill.runner.plan.planner import PlannedJob, cut_into_parts
from rowmill.schemas.attempts import attempt_jobs
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job, for_one_run
from rowmill.schemas.public import public_settings
from rowmill.schemas.steps import inside
from rowmill.schemas.stored import Attempt, Plan

SiteOf = Callable[[Job], Site]


@dataclass(frozen=True)
class PlannedTable(PlannedJob):
    """A job with a fallback. Its model is that of the first attempt, and its plan that of the merged table."""

    attempts: tuple[PlannedJob, ...]

    @cached_property
    def output_schema(self) -> pa.Schema:
        return checked_schema(self.model.binding, [attempt.model for attempt in self.attempts])

    @property
    def stored_attempts(self) -> list[StoredAttempt]:
        pairs = zip(self.attempts, self.plan.attempts, strict=True)
        return [StoredAttempt(attempt.folder, attempt.plan, record.when) for attempt, record in pairs]

    @property
    def has_failures(self) -> bool:
        """Whether any attempt has failed a row, even one that a later attempt has mended."""
        return super().has_failures or bool(self.manifest and any(one.rows_tried for one in self.manifest.attempts[1:]))

    @property
    def is_finished(self) -> bool:
        if not (self.manifest and super().is_finished):
            return False
        return all(
            attempt.earlier and (attempt.earlier.id, attempt.folder.listing(DATA)) == (stored.plan_id, stored.parts)
            for attempt, stored in zip(self.attempts, self.manifest.attempts, strict=True)
        )


def plan_attempts(table: PlannedJob, site_of: SiteOf, shared: Sequence[OutputFolder]) -> PlannedTable:
    """Add the attempts to the plan that a job would have without its fallback. They share its scan and its cuts.

    `shared` are other folders of the same job, whose attempts' models stay pinned.
    """
    output = table.job.output.model_copy(update={"rows_per_part": table.plan.rows_per_part})
    jobs, source, attempts = placed_jobs(table.job.model_copy(update={"output": output})), table.input, []
    for number, job in enumerate(jobs.values()):
        with named_entry(number):
            folder = OutputFolder(job.output.uri, job.output.storage_options)
            earlier, binding = folder.plan(), bind(job, source.schema, has_rows=bool(source.rows))
            if number:
                pinning = earlier or _with_same_model(job, table.plan, [table.folder, *shared])
                model = resolve_model(binding, site_of(job), pinning, is_dry=table.options.is_dry)
            else:
                model = resolve_model(binding, table.model.site, table.plan, is_dry=table.options.is_dry)
            model, plan = cut_into_parts(model, source, earlier, table.options)
            attempts.append(PlannedJob(job, source, model, plan, folder, earlier, None, False, table.options))
            _check_batch_replies(attempts, table.job.errors.fallback[number - 1].when if number else ())
    records = (
        Attempt(name=name, when=when, plan_id=one.plan.id, model=one.plan.model, fingerprint=one.plan.fingerprint)
        for name, when, one in zip(jobs, [(), *(e.when for e in table.job.errors.fallback)], attempts, strict=True)
    )
    plan = table.plan.merged(records)
    plan = plan.model_copy(update={"inherited": _inherited(table, plan, [attempt.plan for attempt in attempts])})
    planned = {field.name: getattr(table, field.name) for field in fields(table)}
    return replace(PlannedTable(**planned, attempts=tuple(attempts)), plan=plan)


def placed_jobs(job: Job) -> dict[str, Job]:
    """The job of each attempt, by the name of the hidden folder that it writes.

    A name follows from what its entry asks, and where, so that it stays when other entries come, go or move.
    """
    names, seen, placed = [FIRST], Counter[str](), {}
    for entry in public_settings(job)["errors"]["fallback"]:
        hardware = entry["hardware"] or {}
        place = hardware | {"server": (hardware.get("server") or {}).get("urls")}
        model = (entry["model"] or {}).get("uri")
        asked = digest(model, place, entry["prompt"], entry["sampling"], entry["episode"])[:12]
        seen[asked] += 1
        names.append(f"{asked}_{seen[asked]}")
    for number, (name, attempt) in enumerate(zip(names, attempt_jobs(job), strict=True)):
        with named_entry(number):
            check_metrics(attempt, None, pa.schema([]))
        output = job.output.model_copy(update={"uri": inside(job.output.uri, f"{ATTEMPTS}/{name}")})
        # A later attempt is expected to differ from the tables in `reuse_from`, which is no cause for a warning.
        output = output.model_copy(update={"reuse_from": ()}) if number else output
        placed[name] = attempt = for_one_run(attempt.model_copy(update={"output": output, "metrics": ()}))
        attempt._is_attempt, attempt._enclosing = True, (job.output.uri, *job._enclosing)
        attempt._sibling_formats = job._sibling_formats
    return placed


def checked_schema(table: Binding, models: Sequence[ResolvedModel]) -> pa.Schema:
    """The table's columns. Raises JobError unless each attempt's model can run here, and all fit into one table."""
    job, schemas = table.job, []
    for number, model in enumerate(models):
        with named_entry(number):
            if model.execution and model.pin.labels != models[0].pin.labels:
                raise JobError("model.uri: its labels are not those of the job's model. Name one with the same labels.")
            schemas.append(result_schema(model.request_builder.binding.task))
    results = merged_schema(schemas, job.output.prefix)
    check_metrics(job, table.schema if table.has_rows else None, results)
    kept = kept_columns(job, table.schema, results) if table.kept.names else table.kept
    return pa.schema([*kept, *(field.with_name(job.output.prefix + field.name) for field in results)])


@contextmanager
def named_entry(attempt: int) -> Iterator[None]:
    """Put the key of an attempt's entry before an error. The first attempt has none."""
    try:
        yield
    except JobError as error:
        raise type(error)(f"errors.fallback.{attempt - 1}: {error}" if attempt else str(error)) from None


def _check_batch_replies(attempts: Sequence[PlannedJob], when: Sequence[str]) -> None:
    """Refuse a last attempt that would be handed the very replies that an earlier one's batches have stored."""
    *earlier, last = attempts
    servers = [one.job.hardware.server for one in earlier if one.plan.fingerprint.id == last.plan.fingerprint.id]
    if any(server and server.batch for server in servers) and set(when) != {"server_error"}:
        raise JobError(
            "it asks what an earlier attempt's batch has asked, and would get the same stored replies. "
            "If its server has another model under that name, give it any label as model.revision."
        )


def _with_same_model(job: Job, table: Plan, folders: Sequence[OutputFolder]) -> Plan | None:
    """A plan that has pinned the job's model for the same kind of device: the table's, or one of these folders'."""

    def decisive(settings: dict[str, Any]) -> Any:
        return settings["model"], [settings["hardware"][key] for key in ("backend", "accelerator", "batching")]

    stored = (attempt.plan() for folder in folders for attempt in attempt_folders(folder))
    wanted = decisive(public_settings(job))
    return next((plan for plan in (table, *stored) if plan and decisive(plan.job) == wanted), None)


def _inherited(table: PlannedJob, merged: Plan, attempts: Sequence[Plan]) -> dict[str, int]:
    """The merged parts of earlier plans that can stay: those whose rows are unchanged for every attempt."""
    if not (earlier := table.earlier):
        return {}
    if earlier.id == merged.id:
        return earlier.inherited
    if [(one.name, one.when) for one in earlier.attempts] != [(one.name, one.when) for one in merged.attempts]:
        return {}
    old_ids = [earlier.unmerged().id, *(attempt.plan_id for attempt in earlier.attempts)]
    parts = min(plan.inherited.get(old, 0) for plan, old in zip([table.plan, *attempts], old_ids, strict=True))
    counts = earlier.inherited | {earlier.id: parts}
    return {plan_id: min(count, parts) for plan_id, count in counts.items() if parts}
