"""Pins `hf://` URIs to a commit. The files at a commit never change, so nothing else needs a version."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from loguru import logger

from rowmill.backends.filesystems import open_filesystem
from rowmill.runner.inputs.snapshots import Snapshots
from rowmill.schemas.errors import JobError, RunError, describe
from rowmill.schemas.job import Job
from rowmill.schemas.public import hider
from rowmill.schemas.retries import fault_of, retried
from rowmill.schemas.stored import Snapshot

HUB = "hf://"


class _Location(NamedTuple):
    """A URI in a repository, taken apart."""

    kind: str
    repository: str
    revision: str
    path: str

    def at(self, revision: str, path: str = "") -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        return f"{HUB}{kind}{self.repository}@{revision}/{path}".rstrip("/")


def is_in_repository(uri: str) -> bool:
    """False for the hub's buckets, which have no commits."""
    return uri.startswith(HUB) and not uri.startswith(f"{HUB}buckets/")


def known_commit(snapshots: Snapshots, uri: str) -> Snapshot | None:
    """The commit that the URI has been pinned to. A URI may also name that commit, as a stored job file does."""
    if not is_in_repository(uri) or not (location := _parsed(uri)):
        return None
    return snapshots.get(location.at(location.revision)) or snapshots.with_id(location.revision)


def known_commits(snapshots: Snapshots, uris: Iterable[str]) -> list[Snapshot]:
    return list(filter(None, (known_commit(snapshots, uri) for uri in uris)))


def at_known_commit(snapshots: Snapshots, uri: str) -> str:
    """The URI at its pinned commit. Any other URI is returned as it is."""
    if (commit := known_commit(snapshots, uri)) and (location := _parsed(uri)):
        return location.at(commit.id, location.path)
    return uri


def at_known_commits(snapshots: Snapshots, uris: Iterable[str]) -> list[str] | None:
    """The URIs at their commits, or None unless all of them have one."""
    uris = list(uris)
    return (
        [at_known_commit(snapshots, uri) for uri in uris] if len(known_commits(snapshots, uris)) == len(uris) else None
    )


def pinned(job: Job, snapshots: Snapshots, uri: str) -> str:
    """The URI at its commit, for which the hub is asked if need be. Any other URI is returned as it is."""
    if is_in_repository(uri) and not known_commit(snapshots, uri):
        if not (location := _parsed(uri)):
            raise JobError(f"input.uri: {uri} names no repository. Write hf://datasets/ORG/NAME[@REVISION]/PATH.")
        commit = _resolve(location, job.input.storage_options)
        snapshot = snapshots.add(location.at(location.revision), hider(job, "input.uri", "prompt.examples.uri"), commit)
        logger.info("Reading {} at commit {}", snapshot.uri, commit)
    return at_known_commit(snapshots, uri)


def _parsed(uri: str) -> _Location | None:
    from huggingface_hub.utils import parse_hf_uri

    try:
        parsed = parse_hf_uri(uri)
    except ValueError:
        return None
    return _Location(parsed.type, parsed.id, parsed.revision or "main", parsed.path_in_repo)


def _resolve(location: _Location, options: dict[str, Any]) -> str:
    from huggingface_hub import HfApi, constants, errors

    kind, repository, revision, _ = location
    filesystem, _ = open_filesystem("input.uri", HUB + repository, options)
    api = HfApi(endpoint=filesystem.endpoint, token=filesystem.token)
    if constants.HF_HUB_OFFLINE:
        raise JobError(f"input.uri: {repository} is on the hub, and HF_HUB_OFFLINE is set. Unset it, or name a copy.")
    try:
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        return str(retried(lambda: api.repo_info(repository, revision=revision, repo_type=kind, timeout=timeout)).sha)
    except Exception as error:
        if isinstance(error.__context__, errors.RevisionNotFoundError):
            raise JobError(f"input.uri: {repository} has no revision {revision!r}. Check its name.") from None
        if fault_of(error) == "passing":
            raise RunError(f"input.uri: cannot reach {repository}: {describe(error)}. Check the connection.") from None
        raise JobError(
            f"input.uri: the hub has no {kind} {repository!r} that you have access to. Check the name, which for a "
            "data set follows hf://datasets/; for a private or gated one, run `hf auth login` or set HF_TOKEN."
        ) from None
