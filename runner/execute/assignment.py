"""All that a worker is told of a job, beside its shards: the plan, the request builder, and what it may reuse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loguru import logger

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.inputs.readers.base import Reader
from rowmill.runner.inputs.selection import Selection
from rowmill.runner.output.folder import OutputFolder, attempt_folders
from rowmill.runner.plan.batching import BatchPolicy
from rowmill.runner.plan.fingerprint import differences
from rowmill.runner.plan.planner import PlannedJob
from rowmill.runner.plan.requests import RequestBuilder
from rowmill.schemas.stored import TOKEN_LIMIT, Fingerprint, PartFooter, Plan


@dataclass(frozen=True)
class ReuseSource:
    """A folder whose results may be reused."""

    folder: OutputFolder
    # The fingerprints that are of use, each with whether its limit of new tokens is today's.
    fingerprints: dict[str, bool]
    # For the job's own folder: the level that results of other settings must have. They must not lower the table's.
    level: str | None = None

    def offers(self, footer: PartFooter, job_fingerprint: str) -> bool:
        is_fit = footer.fingerprint == job_fingerprint or self.level in (None, footer.level)
        # A part that is merged from attempts cannot tell how each row was computed. The attempts' own parts do.
        return footer.fingerprint in self.fingerprints and is_fit and not footer.attempts


@dataclass(frozen=True)
class Assignment:
    """A job as a worker gets it."""

    plan: Plan
    execution: ExecutionConfig
    builder: RequestBuilder
    reader: Reader
    selection: Selection | None
    # The job's own folder comes first.
    reuse_sources: tuple[ReuseSource, ...]
    # The parts in that folder whose rows may be wanted in other parts, by name.
    old_parts: dict[str, PartFooter]
    # The folders with results of other settings, which may serve as drafts.
    draft_folders: tuple[OutputFolder, ...]
    # The outermost folder, if batches may have answered some of the requests.
    batches: OutputFolder | None = None

    @property
    def is_paid(self) -> bool:
        return bool(self.execution.server and self.execution.server.price)

    @property
    def folder(self) -> OutputFolder:
        return self.reuse_sources[0].folder


def assign(
    planned: PlannedJob, execution: ExecutionConfig, footers: dict[str, PartFooter | None],
    shared: Sequence[OutputFolder] = (),
) -> Assignment:  # fmt: skip
    """`footers` are those of all files in data/. The `shared` folders serve like those of `output.reuse_from`."""
    plan, fingerprint = planned.plan, planned.plan.fingerprint
    # At level `batch` a row's bits depend on its neighbours, which other settings change. `auto` changes none.
    related = [
        old for old in plan.related if not BatchPolicy(execution).is_fixed or old.differs_only_by_auto(fingerprint)
    ]
    sources = [_source(planned.folder, [fingerprint, *related], fingerprint, execution.level)]
    old_parts = {
        name: part
        for name, part in footers.items()
        if part and (part.plan_id != plan.id or part.retryable) and sources[0].offers(part, fingerprint.id)
    }
    takes_drafts = execution.speculates and execution.task.kind == "generate"
    drafts = [planned.folder] if any(part and part.fingerprint != fingerprint.id for part in footers.values()) else []
    for key, folder, other in _other_folders(planned, shared):
        generates = other.runs_model and other.job.get("task", {}).get("kind", "generate") == "generate"
        drafts += [folder] if generates and other.fingerprint.id != fingerprint.id else []
        if other.fingerprint.is_related_to(fingerprint):
            sources.append(_source(folder, [other.fingerprint, *other.related], fingerprint))
        elif key:
            effect = "its rows serve only as drafts" if takes_drafts and generates else "nothing is reused"
            changed = "; ".join(differences(other.fingerprint, fingerprint))
            logger.warning("{} has other settings, so {}: {}", key, effect, changed)
    reader = planned.input.files.reader(planned.model.binding.schema.names)
    selection = planned.input.scan.selection if planned.job.input.selects else None
    builder, draft_folders = planned.model.request_builder, tuple(drafts) if takes_drafts else ()
    return Assignment(plan, execution, builder, reader, selection, tuple(sources), old_parts, draft_folders)


def _other_folders(planned: PlannedJob, shared: Sequence[OutputFolder]) -> Iterator[tuple[str, OutputFolder, Plan]]:
    """The other folders that hold results, each with the job's key that names it, if any, and with its plan."""
    output, others = planned.job.output, [*attempt_folders(planned.folder)]
    others += [one for folder in shared for one in (folder, *attempt_folders(folder)) if one.uri != planned.folder.uri]
    yield from (("", folder, plan) for folder in others if (plan := folder.plan()))
    for number, uri in enumerate(output.reuse_from):
        folder, key = OutputFolder(uri, output.storage_options, key="output.reuse_from"), f"output.reuse_from.{number}"
        if folder.uri == planned.folder.uri:
            continue
        if plan := folder.plan():
            yield key, folder, plan
            yield from (("", one, plan) for one in attempt_folders(folder) if (plan := one.plan()))
        else:  # The first run of a daily job has no yesterday.
            logger.warning("{} holds no results, so none are reused from it", key)


def _source(folder: OutputFolder, stored: list[Fingerprint], new: Fingerprint, level: str | None = None) -> ReuseSource:
    return ReuseSource(folder, {old.id: TOKEN_LIMIT not in old.changed_in(new) for old in stored}, level)
