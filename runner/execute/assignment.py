"""All that a pipeline is told of a job, beside the places of its shards."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from loguru import logger

from rowmill.backends.types.execution import ExecutionConfig
from rowmill.runner.inputs.readers.base import Reader
from rowmill.runner.inputs.selection import Selection
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.plan.fingerprint import differences, has_same_limit, is_only_more_automatic, is_related
from rowmill.runner.plan.planner import Preparation
from rowmill.runner.plan.requests import RequestBuilder
from rowmill.schemas.stored import Fingerprint, PartFooter, Plan


@dataclass(frozen=True)
class ReuseSource:
    """A folder whose results may be reused."""

    folder: OutputFolder
    # The fingerprints that are of use, each with whether its limit of new tokens is today's.
    fingerprints: dict[str, bool]
    # For the job's own folder: the level that results of other settings must have. They must not lower the table's.
    level: str | None = None

    def offers(self, footer: PartFooter, own_fingerprint: str) -> bool:
        is_fit = footer.fingerprint == own_fingerprint or self.level in (None, footer.level)
        return footer.fingerprint in self.fingerprints and is_fit


@dataclass(frozen=True)
class Assignment:
    plan: Plan
    execution: ExecutionConfig
    preparer: RequestBuilder
    reader: Reader
    # The job's own folder comes first.
    donors: tuple[ReuseSource, ...]
    # The parts in that folder whose rows may be wanted in others, by name.
    old_parts: dict[str, PartFooter]
    selection: Selection | None = None
    # The folders with results of other settings, which may serve as drafts.
    draft_folders: tuple[OutputFolder, ...] = ()

    @property
    def folder(self) -> OutputFolder:
        return self.donors[0].folder


def assign(preparation: Preparation, execution: ExecutionConfig, found: dict[str, PartFooter | None]) -> Assignment:
    """`found` is all that data/ holds."""
    plan, setup = preparation.plan, preparation.setup
    # At level `batch` a row's bits depend on its neighbours, which other settings change. `auto` changes none.
    related = [
        old for old in plan.related if execution.level != "batch" or is_only_more_automatic(old, plan.fingerprint)
    ]
    own = ReuseSource(preparation.folder, _of_use([plan.fingerprint, *related], plan.fingerprint), execution.level)
    old_parts = {
        name: part
        for name, part in found.items()
        if part and (part.plan_id != plan.id or part.retryable) and own.offers(part, plan.fingerprint.id)
    }
    reader = preparation.inputs.reader(setup.binding.schema.names)
    selection = preparation.scan.selection if preparation.job.input.selects else None
    others = list(_other_folders(preparation))
    takes_drafts = execution.speculates and execution.task.kind == "generate"
    donors = own, *_donors_among(others, plan.fingerprint, takes_drafts)
    drafts = tuple(_draft_folders(preparation, found, others)) if takes_drafts else ()
    return Assignment(plan, execution, setup.preparer, reader, donors, old_parts, selection, drafts)


def _draft_folders(
    preparation: Preparation, found: dict[str, PartFooter | None], others: list[tuple[int, OutputFolder, Plan]]
) -> Iterator[OutputFolder]:
    """The folders that hold rows generated under other settings, with the job's own first."""
    own = preparation.plan.fingerprint.id
    if any(part and part.fingerprint != own for part in found.values()):
        yield preparation.folder
    yield from (folder for _, folder, plan in others if _generates(plan) and plan.fingerprint.id != own)


def _other_folders(preparation: Preparation) -> Iterator[tuple[int, OutputFolder, Plan]]:
    """Those of `output.reuse_from` that hold results, each after its place in that list."""
    output = preparation.job.output
    for number, uri in enumerate(output.reuse_from):
        other = OutputFolder(uri, output.storage_options, key="output.reuse_from")
        if other.uri == preparation.folder.uri:
            continue
        if plan := other.plan():
            yield number, other, plan
        else:  # The first run of a daily job has no yesterday.
            logger.warning("output.reuse_from.{} holds no results, so none are reused from it", number)


def _donors_among(
    others: list[tuple[int, OutputFolder, Plan]], own: Fingerprint, takes_drafts: bool
) -> Iterator[ReuseSource]:
    for number, folder, plan in others:
        if is_related(plan.fingerprint, own):
            yield ReuseSource(folder, _of_use([plan.fingerprint, *plan.related], own))
        else:
            effect = "its rows serve only as drafts" if takes_drafts and _generates(plan) else "nothing is reused"
            changed = "; ".join(differences(plan.fingerprint, own))
            logger.warning("output.reuse_from.{} has other settings, so {}: {}", number, effect, changed)


def _generates(plan: Plan) -> bool:
    return plan.runs_model and plan.job.get("task", {}).get("kind", "generate") == "generate"


def _of_use(related: Collection[Fingerprint], own: Fingerprint) -> dict[str, bool]:
    return {each.id: has_same_limit(each, own) for each in related}
