"""An output folder: its layout, and writes that a reader sees whole or not at all."""

import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from rowmill.backends.filesystems import file_version, info_of, is_object_store, open_filesystem, storage_error
from rowmill.runner.background import in_parallel
from rowmill.runner.inputs.streams import open_ranges
from rowmill.runner.output.migrations import Stored, upgraded
from rowmill.runner.output.transfer import Content, open_snapshot, put
from rowmill.runner.part_format import NotAPartError, Part, read_footer
from rowmill.schemas.digests import digest, file_digest
from rowmill.schemas.errors import DamagedRecordError, JobError
from rowmill.schemas.retries import retried
from rowmill.schemas.secrets import hide_uri_secrets
from rowmill.schemas.stored import FileStamp, Manifest, Overview, PartFooter, Plan, Publication, Versioned

PLAN, MANIFEST, REPORT, SUCCESS = "_rowmill/plan.json", "_rowmill/manifest.json", "_rowmill/report.html", "_SUCCESS"
# The examples take the extension of their format.
JOB, EXAMPLES = "_rowmill/job.yaml", "_rowmill/examples"
OVERVIEW, MATRIX_RESULTS = "_rowmill/overview.json", "results.parquet"
# Marks a table that an edit of its job, or of an earlier step, has made out of date.
STALE = "_rowmill/stale"
PUBLISHED = "_rowmill/published.json"
# The rows that a `dedupe` step has dropped.
DROPPED = "_rowmill/dropped.parquet"
DATA, SAVED, TEMPORARY = "data", "_rowmill/saved", "_rowmill/tmp"
# With `errors.fallback`, each attempt has a folder in this one.
ATTEMPTS = "_rowmill/attempts"
# The paid replies of unfinished episodes.
TURNS = "_rowmill/turns"
_READERS = 16
# A finished part is worth minutes of trying.
_PART_PATIENCE = 3
_PART = re.compile(r"data/part-\d{5,}\.parquet")


def part_name(index: int) -> str:
    return f"{DATA}/part-{index:05d}.parquet"


def displaced_name(footer: PartFooter) -> str:
    """Where a part is kept after another has taken its place."""
    return f"{SAVED}/{footer.plan_id}-{footer.index:05d}.parquet"


class OutputFolder:
    """The storage of one table, or of a job's steps or matrix. File names are relative to the folder."""

    def __init__(self, uri: str, storage_options: dict[str, Any] | None = None, key: str = "output.uri") -> None:
        self._key, self.given_uri, self.storage_options = key, uri, storage_options or {}
        self._filesystem, root = open_filesystem(key, uri, storage_options or {})
        self._root = root.rstrip("/")
        # A folder in memory is freed with its object, so its members hold on to that.
        self._around: OutputFolder | None = None
        self._local = "file" in self._filesystem.protocol
        # Whether other machines see the same files under this address.
        self.is_shared = is_object_store(self._filesystem)
        self.uri: str = self._filesystem.unstrip_protocol(self._root)
        self.name: str = hide_uri_secrets(self._root if self._local else uri)

    def plan(self) -> Plan | None:
        return self._read_record(PLAN, Plan)

    def overview(self) -> Overview | None:
        """The record of steps or a matrix. None for the folder of a single table."""
        return self._read_record(OVERVIEW, Overview)

    def member(self, name: str) -> "OutputFolder":
        """The folder of a step or combination. `..` gives the enclosing folder."""
        here = self.given_uri.rstrip("/") if not self._local else self._root
        uri = posixpath.dirname(here) if name == ".." else f"{here}/{name}"
        member = OutputFolder(uri, self.storage_options, self._key)
        member._around = self
        return member

    def subfolders(self) -> list[str]:
        """The names of the folders in this one: its steps or combinations, also those that its job no longer has."""
        with self._errors("list"), suppress(FileNotFoundError):
            entries = retried(lambda: self._filesystem.ls(self._root, detail=True))
            names = (posixpath.basename(entry["name"].rstrip("/")) for entry in entries if entry["type"] == "directory")
            return sorted(name for name in names if not name.startswith(("_", ".")))
        return []

    def final(self) -> "OutputFolder":
        """The folder of the last step, or this folder if it has no steps."""
        if (overview := self.overview()) is None:
            return self
        if overview.kind == "matrix":
            example = self.member(overview.members[0].name).name
            raise JobError(f"{self.name} holds a matrix. Name one of its combinations, such as {example}.")
        return self.member(overview.members[-1].name)

    def members_digest(self, overview: Overview) -> str:
        """A digest that changes whenever a step or combination is committed."""
        members = (self.member(member.name) for member in overview.members)
        return digest([file_digest(member.read(MANIFEST) or member.read(OVERVIEW) or b"") for member in members])

    def has_current(self, overview: Overview) -> bool:
        """Whether the steps or the matrix ran to the end, and no member has been committed since."""
        return self.exists(SUCCESS) and overview.digest == self.members_digest(overview)

    def require_plan(self) -> Plan:
        if plan := self.plan():
            return plan
        raise JobError(f"{self.name} is not the output folder of a job: it has no {PLAN}. Check the path.")

    def manifest(self) -> Manifest | None:
        """The manifest, or None unless the table is complete."""
        return self._read_record(MANIFEST, Manifest) if self.exists(SUCCESS) else None

    def last_manifest(self) -> Manifest | None:
        """The manifest, even if the table is no longer complete. None if it is missing or damaged."""
        with suppress(DamagedRecordError):
            return self._read_record(MANIFEST, Manifest)
        return None

    def readable_manifest(self) -> Manifest | None:
        """The manifest of a complete table. Unlike `manifest`, this gives None for a damaged one too."""
        return self.last_manifest() if self.exists(SUCCESS) else None

    def publication(self) -> Publication | None:
        """What `output.publish` last did. None if that record is missing or damaged."""
        with suppress(DamagedRecordError):
            return self._read_record(PUBLISHED, Publication)
        return None

    def exists(self, name: str) -> bool:
        with self._errors("read"):
            return info_of(self._filesystem, self._path(name)) is not None

    def stamp(self, name: str) -> FileStamp | None:
        with self._errors("read"):
            info = info_of(self._filesystem, self._path(name))
            return None if info is None else self._stamp(self._path(name), info)

    def listing(self, directory: str) -> tuple[FileStamp, ...]:
        with self._errors("list"), suppress(FileNotFoundError):
            infos = retried(lambda: self._filesystem.find(self._path(directory), detail=True))
            return tuple(stamp for path, info in sorted(infos.items()) if (stamp := self._stamp(path, info)))
        return ()

    def footer(self, name: str, size: int | None = None) -> PartFooter | None:
        """A part's footer, or None if it is damaged or missing. Raises JobError if rowmill did not write the file."""
        try:
            with self.open_footer(name, size) as (footer, _):
                return footer
        except NotAPartError:
            raise self._foreign(name) from None
        except ValueError:
            return None

    def footers(self, listing: tuple[FileStamp, ...] | None = None) -> dict[str, PartFooter | None]:
        """The footers of all files in data/, by name. Raises JobError if one is no part."""
        stamps = self.listing(DATA) if listing is None else listing
        for stamp in stamps:
            if not _PART.fullmatch(stamp.path):
                raise self._foreign(stamp.path)
        footers = self.for_each(lambda stamp: self.footer(stamp.path, stamp.size), stamps)
        return {stamp.path: footer for stamp, footer in zip(stamps, footers, strict=True)}

    def for_each(self, read: Callable[[Any], Any], files: Sequence[Any]) -> list[Any]:
        """Call `read` on each file, several at once where storage is slow to answer."""
        return in_parallel(read, files, 1 if self._local else _READERS)

    def holds_results(self) -> bool:
        return bool(self.listing(DATA) or self.listing(SAVED))

    def check_unplanned(self) -> list[PartFooter]:
        """Refuse a folder without a plan that has other files where ours would go. Returns its parts' footers."""
        if self._local and Path(self._root).is_file():
            raise JobError(f"output.uri: {self.name} is a file. Give a folder.")
        if is_object_store(self._filesystem) and self._lacks_bucket():
            raise JobError(f"output.uri: the bucket of {self.name} does not exist. Create it, or check its name.")
        if self.exists(OVERVIEW):
            raise JobError(f"output.uri: {self.name} holds steps or a matrix. Choose another folder.")
        footers = self.footers()
        for name, footer in footers.items():
            if footer is None:
                raise self._foreign(name)
        if self.exists(SUCCESS) and not self.exists(MANIFEST):
            raise self._foreign(SUCCESS)
        return [footer for footer in footers.values() if footer]

    @contextmanager
    def open_part(self, name: str) -> Iterator[Part]:
        """A part, with every byte checked. Raises ValueError if it is damaged or missing."""
        with self.open_whole(name) as stream:
            part = Part(stream, f"{self.name}/{name}")
            part.footer = upgraded(part.footer)
            yield part

    def open_whole(self, name: str) -> IO[bytes]:
        """One version of a file, which another run may replace at any time. Raises ValueError if it is missing."""
        with self._errors("read"), suppress(FileNotFoundError, NotADirectoryError):
            return open_snapshot(self._filesystem, self._path(name))
        raise ValueError("it is missing")

    @contextmanager
    def open_footer(self, name: str, size: int | None = None) -> Iterator[tuple[PartFooter, IO[bytes]]]:
        """A part's footer, and a stream for reading a little more. Raises ValueError if it is damaged or missing."""
        path = self._path(name)
        try:
            size = retried(lambda: self._filesystem.size(path)) if size is None else size
            with open_ranges(self._filesystem, path, size) as stream:
                yield upgraded(read_footer(stream, f"{self.name}/{name}")), stream
        except FileNotFoundError:
            raise ValueError("it is missing") from None
        except ValueError:
            raise
        except Exception as error:
            raise storage_error(self._key, f"read {self.name}", error) from None

    def read(self, name: str) -> bytes | None:
        with self._errors("read"), suppress(FileNotFoundError, NotADirectoryError):
            return retried(lambda: self._filesystem.cat_file(self._path(name)))
        return None

    def altered(self, digests: dict[str, str]) -> list[str]:
        """The names of the files that exist with another digest than the given one."""
        contents = {name: self.read(name) for name in digests}
        return [name for name, data in contents.items() if data is not None and file_digest(data) != digests[name]]

    def write_record(self, name: str, record: Versioned) -> None:
        self.write(name, record.serialize())

    def write(self, name: str, data: Content, fence: Callable[[], None] | None = None) -> None:
        """Store a file whole or not at all. `data` is complete first: an open upload would land even after an error.

        `fence` may forbid the write by raising. It is called when the data waits in `_rowmill/tmp`, which a new plan
        and every commit clear. So a write that was allowed before another run's plan cannot land after that.
        """

        def attempt() -> None:
            # Azure's copies may end after their call does, so a blob is uploaded straight to its place.
            if self.is_shared and (fence is None or "abfs" in self._filesystem.protocol):
                if fence:
                    fence()
                put(self._filesystem, self._path(name), data)
            else:
                self._write_and_move(self._path(name), data, fence)

        with self._errors("write to"):
            retried(attempt, _PART_PATIENCE if _PART.fullmatch(name) else 1)

    def mark_stale(self) -> None:
        """Withdraw the table, if there is one, until its job has run again."""
        if self.exists(PLAN):
            self.remove(SUCCESS)
            self.write(STALE, b"")

    def remove(self, name: str) -> None:
        def attempt() -> None:
            self._filesystem.rm_file(self._path(name))
            if self._local:
                _sync(Path(self._path(name)).parent)

        with self._errors("write to"), suppress(FileNotFoundError):
            retried(attempt)

    def remove_all(self) -> None:
        """Remove the folder, with all that it holds."""
        with self._errors("write to"), suppress(FileNotFoundError):
            retried(lambda: self._filesystem.rm(self._root, recursive=True))

    def _lacks_bucket(self) -> bool:
        # Credentials may reach only a part of the bucket, and then cannot tell.
        with suppress(JobError), self._errors("read"):
            return info_of(self._filesystem, self._root.partition("/")[0]) is None
        return False

    def _write_and_move(self, path: str, data: Content, fence: Callable[[], None] | None) -> None:
        filesystem, draft = self._filesystem, self._path(f"{TEMPORARY}/{uuid.uuid4().hex}")
        for file in () if self.is_shared else (path, draft):
            filesystem.makedirs(posixpath.dirname(file), exist_ok=True)
        try:
            put(filesystem, draft, data)
            if self._local:
                _sync(Path(draft), required=True)
            if fence:
                fence()
            if self._local:
                Path(draft).replace(path)
                _sync(Path(path).parent)
            elif self.is_shared:
                filesystem.cp_file(draft, path)
                filesystem.rm_file(draft)
            else:
                filesystem.mv(draft, path)
        except FileNotFoundError:
            raise OSError("another run has cleared the temporary file away") from None
        except BaseException:
            with suppress(OSError):
                filesystem.rm_file(draft)
            raise

    def _stamp(self, path: str, info: dict[str, Any]) -> FileStamp | None:
        # Finder and network file systems leave hidden files about, and consoles leave markers for folders.
        if posixpath.basename(path).startswith((".DS_Store", ".nfs")) or path.endswith("/") or info["type"] != "file":
            return None
        with suppress(FileNotFoundError):
            version = file_version(self._filesystem, info)
            return FileStamp(path=path[len(self._root) + 1 :], size=info["size"], version=version)
        return None

    def _read_record(self, name: str, kind: type[Stored]) -> Stored | None:
        if (data := self.read(name)) is None:
            return None
        try:
            return upgraded(kind.parse(data, f"{self.name}/{name}"))
        except ValueError:
            raise DamagedRecordError(
                f"{self.name}/{name} is damaged. Delete that file and run the job again; finished rows are reused."
            ) from None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _foreign(self, name: str) -> JobError:
        return JobError(
            f"output.uri: rowmill did not write {self.name}/{name}. Move it away, or choose another folder."
        )

    @contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise storage_error(self._key, f"{action} {self.name}", error) from None


def attempt_folders(folder: OutputFolder) -> list[OutputFolder]:
    """The folders of a table's attempts, also of those that its job no longer has."""
    return [folder.member(f"{ATTEMPTS}/{name}") for name in folder.member(ATTEMPTS).subfolders()]


def _sync(path: Path, required: bool = False) -> None:
    """Make a write, a rename or a removal survive a power cut. Not every file system can for a folder."""
    with nullcontext() if required else suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
