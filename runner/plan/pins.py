"""Starts a run from the versions of its inputs that its output folders have pinned."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from rowmill.runner.inputs.hub import HUB, at_known_commits, is_in_repository
from rowmill.runner.inputs.listing import SKIPPED
from rowmill.runner.inputs.snapshots import Snapshots, StoredListing, listing_key
from rowmill.runner.output.folder import EXAMPLES, OutputFolder
from rowmill.schemas.errors import DamagedRecordError
from rowmill.schemas.job import FewShot, Job
from rowmill.schemas.stored import RULES_VERSION, Manifest


@contextmanager
def pinned_inputs(jobs: Sequence[Job], joins: bool) -> Iterator[None]:
    """Within the block, the jobs read each changing input in one version.

    A commit on the hub stays as the folders have it. An Iceberg table is read as it is now, unless the run `joins`
    other tasks in an unfinished plan.
    """
    # Two catalogues may each have a table of one name.
    by_catalog: dict[str, Snapshots] = defaultdict(Snapshots)
    try:
        for job in jobs:
            job._snapshots = by_catalog[repr(job.input.catalog)]
            uris = [*job.input.uri, *(job.prompt.examples.uri if job.prompt.examples else ())]
            if joins or any(map(is_in_repository, uris)):
                with suppress(DamagedRecordError):  # The job's own stage reports that.
                    _adopt(job, job._snapshots, joins)
        yield
    finally:
        for job in jobs:
            job._snapshots = None


def _adopt(job: Job, snapshots: Snapshots, joins: bool) -> None:
    folder = OutputFolder(job.output.uri, job.output.storage_options)
    if not (record := (plan := folder.plan()) or folder.last_manifest()) or not record.snapshots:
        return
    manifest = folder.readable_manifest()
    snapshots.adopt(pin for pin in record.snapshots if not pin.metadata or (joins and not manifest))
    if not (plan and manifest and manifest.plan_id == plan.id and plan.rules_version == RULES_VERSION):
        return
    stored, settings = Snapshots(plan.snapshots), plan.job["input"]
    stamps = tuple(stamp for stamp in plan.inputs if stamp.path.startswith(HUB))
    if stamps and (uris := at_known_commits(stored, settings["uri"])):
        notices = {code: notice for code, notice in plan.notices.items() if code in SKIPPED}
        snapshots.listings[listing_key(uris, settings["format"])] = StoredListing(stamps, notices)
    if job.prompt.examples and (copy := _copy_of_examples(job, snapshots, folder, manifest)):
        snapshots.example_copies[job.output.uri, job.prompt.examples.model_dump_json()] = f"{folder.given_uri}/{copy}"


def _copy_of_examples(job: Job, snapshots: Snapshots, folder: OutputFolder, manifest: Manifest) -> str | None:
    """The name of the folder's copy, if it was chosen from the same commit by the same settings."""
    if not job.prompt.examples or not manifest.job["prompt"]["examples"]:
        return None
    new, old = job.prompt.examples, FewShot(**manifest.job["prompt"]["examples"])
    uris = at_known_commits(snapshots, new.uri)
    if not uris or uris != at_known_commits(Snapshots(manifest.snapshots), old.uri):
        return None
    copies = {name: digest for name, digest in manifest.files.items() if name.startswith(EXAMPLES)}
    is_same = new.model_dump(exclude={"uri"}) == old.model_dump(exclude={"uri"})
    return next(filter(folder.exists, copies), None) if is_same and not folder.altered(copies) else None
