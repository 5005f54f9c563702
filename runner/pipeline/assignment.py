"""All that a pipeline is told of a job, beside the places of its shards."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from loguru import logger

from rowmill.backends.types.route import Route
from rowmill.runner.inputs.readers.base import Reader
from rowmill.runner.inputs.selection import Selection
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.planning.fingerprint import differences, has_same_limit, is_related
from rowmill.runner.planning.plan import Preparation
from rowmill.runner.planning.preparer import Preparer
from rowmill.schemas.stored import Fingerprint, PartFooter, Plan


@dataclass(frozen=True)
class Donor:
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
    route: Route
    preparer: Preparer
    reader: Reader
    # The job's own folder comes first.
    donors: tuple[Donor, ...]
    # The parts in that folder whose rows may be wanted in others, by name.
    old_parts: dict[str, PartFooter]
    selection: Selection | None = None

    @property
    def folder(self) -> OutputFolder:
        return self.donors[0].folder


def assign(preparation: Preparation, route: Route, found: dict[str, PartFooter | None]) -> Assignment:
    """`found` is all that data/ holds."""
    plan, setup = preparation.plan, preparation.setup
    # At level `batch` a row's bits depend on its neighbours, which other settings change.
    related = () if route.level == "batch" else plan.related
    own = Donor(preparation.folder, _of_use([plan.fingerprint, *related], plan.fingerprint), route.level)
    old_parts = {
        name: part
        for name, part in found.items()
        if part and (part.plan_id != plan.id or part.retryable) and own.offers(part, plan.fingerprint.id)
    }
    reader = preparation.inputs.reader(setup.binding.schema.names)
    selection = preparation.survey.selection if preparation.job.input.selects else None
    return Assignment(plan, route, setup.preparer, reader, (own, *_other_donors(preparation)), old_parts, selection)


def _other_donors(preparation: Preparation) -> Iterator[Donor]:
    output, fingerprint = preparation.job.output, preparation.plan.fingerprint
    for number, uri in enumerate(output.reuse_from):
        other = OutputFolder(uri, output.storage_options, key="output.reuse_from")
        if other.uri == preparation.folder.uri:
            continue
        # The first run of a daily job has no yesterday.
        if (plan := other.plan()) is None:
            logger.warning("output.reuse_from.{} holds no results, so none are reused from it", number)
        elif not is_related(plan.fingerprint, fingerprint):
            changed = "; ".join(differences(plan.fingerprint, fingerprint))
            logger.warning("output.reuse_from.{} has other settings, so nothing is reused: {}", number, changed)
        else:
            yield Donor(other, _of_use([plan.fingerprint, *plan.related], fingerprint))


def _of_use(related: Collection[Fingerprint], own: Fingerprint) -> dict[str, bool]:
    return {each.id: has_same_limit(each, own) for each in related}
