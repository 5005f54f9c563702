"""The versions of a run's changing inputs: the commit of a repository on the hub, and an Iceberg table's snapshot."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rowmill.runner.notices import Notices
from rowmill.schemas.digests import digest
from rowmill.schemas.job import Job
from rowmill.schemas.stored import FileStamp, Snapshot


class StoredListing(NamedTuple):
    """The files that some URIs name at a commit, and the notices about skipped ones, as a plan has them."""

    stamps: tuple[FileStamp, ...]
    notices: Notices


class Snapshots:
    """Shared by all steps and combinations of a run, so that each source is resolved once."""

    def __init__(self, known: Iterable[Snapshot] = ()) -> None:
        self._known: dict[str, Snapshot] = {}
        self.adopt(known)
        # These two spare a finished job the hub. By `listing_key`:
        self.listings: dict[str, StoredListing] = {}
        # By output folder and `prompt.examples` as JSON: the URI of that folder's copy of those few-shot examples.
        self.example_copies: dict[tuple[str, str], str] = {}

    def adopt(self, snapshots: Iterable[Snapshot]) -> None:
        """Use these stored snapshots for the sources that have none yet."""
        for snapshot in snapshots:
            self._known.setdefault(snapshot.address, snapshot)

    def get(self, source: str) -> Snapshot | None:
        return self._known.get(digest(source))

    def with_id(self, wanted: str) -> Snapshot | None:
        return next((snapshot for snapshot in self._known.values() if snapshot.id == wanted), None)

    def add(self, source: str, hide: Callable[[str], str], version: str, metadata: str | None = None) -> Snapshot:
        """Record the version of `source`. `hide` takes the secrets out of a URI."""
        snapshot = Snapshot(uri=hide(source), address=digest(source), id=version, metadata=metadata and hide(metadata))
        return self._known.setdefault(snapshot.address, snapshot)


def snapshots_of(job: Job) -> Snapshots:
    """Those of the job's run. Outside a run, an empty set."""
    return job._snapshots or Snapshots()


def listing_key(pinned_uris: Sequence[str], input_format: str) -> str:
    return digest(pinned_uris, input_format)
