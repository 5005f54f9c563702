"""An output folder: its layout, and writes that a reader sees whole or not at all."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from rowmill.backends.filesystems import file_version, open_filesystem
from rowmill.schemas.errors import JobError, RunError, describe
from rowmill.schemas.secrets import hide_uri_secrets
from rowmill.schemas.stored import FileStamp, Manifest, PartFooter, Plan, Versioned

PLAN, MANIFEST, REPORT, SUCCESS = "_rowmill/plan.json", "_rowmill/manifest.json", "_rowmill/report.html", "_SUCCESS"
DATA, SAVED, TEMPORARY = "data", "_rowmill/saved", "_rowmill/tmp"
FOOTER_KEY = b"rowmill"
_PART = re.compile(r"data/part-\d{5,}\.parquet")

Stored = TypeVar("Stored", bound=Versioned)


def part_name(index: int) -> str:
    return f"{DATA}/part-{index:05d}.parquet"


class OutputFolder:
    """Names are relative to the folder."""

    def __init__(self, uri: str, storage_options: dict[str, Any] | None = None) -> None:
        self._filesystem, root = open_filesystem("output.uri", uri, storage_options or {})
        self._root = root.rstrip("/")
        self._local = "file" in self._filesystem.protocol
        self.uri: str = self._filesystem.unstrip_protocol(self._root)
        self.name: str = hide_uri_secrets(self._root if self._local else uri)

    def plan(self) -> Plan | None:
        return self._read_record(PLAN, Plan)

    def require_plan(self) -> Plan:
        if plan := self.plan():
            return plan
        raise JobError(f"{self.name} is not the output folder of a job: it has no {PLAN}. Check the path.")

    def manifest(self) -> Manifest | None:
        """None unless the table is complete."""
        return self._read_record(MANIFEST, Manifest) if self.exists(SUCCESS) else None

    def exists(self, name: str) -> bool:
        with self._errors("read"):
            return self._filesystem.exists(self._path(name))

    def listing(self, directory: str) -> tuple[FileStamp, ...]:
        with self._errors("list"):
            found = self._filesystem.find(self._path(directory), detail=True)
            stamps = []
            for path, info in sorted(found.items()):
                # Finder and network file systems leave hidden files about.
                if not path.rpartition("/")[2].startswith((".DS_Store", ".nfs")):
                    version = file_version(self._filesystem, info)
                    stamps.append(FileStamp(path=path[len(self._root) + 1 :], size=info["size"], version=version))
            return tuple(stamps)

    def footer(self, name: str) -> PartFooter | None:
        """None for a damaged file. Raises JobError for a sound one that rowmill did not write."""
        with self._errors("read"), self._filesystem.open(self._path(name), "rb") as stream:
            try:
                metadata = pq.read_metadata(stream)
            except (pa.ArrowException, OSError) as error:
                if getattr(error, "errno", None):
                    raise
                return None
        if FOOTER_KEY not in (metadata.metadata or {}):
            raise self._foreign(name)
        try:
            footer = PartFooter.parse(metadata.metadata[FOOTER_KEY], f"{self.name}/{name}")
        except ValueError:
            return None
        return footer if footer.rows == metadata.num_rows else None

    def footers(self) -> dict[str, PartFooter | None]:
        """Of everything in data/, which must all be parts."""
        names = [stamp.path for stamp in self.listing(DATA)]
        for name in names:
            if not _PART.fullmatch(name):
                raise self._foreign(name)
        return {name: self.footer(name) for name in names}

    def holds_results(self) -> bool:
        return bool(self.listing(DATA) or self.listing(SAVED))

    def check_unused(self) -> None:
        """A folder without a plan may hold other files, but none where ours would go."""
        if self._local and Path(self._root).is_file():
            raise JobError(f"output.uri: {self.name} is a file. Give a folder.")
        for name, footer in self.footers().items():
            if footer is None:
                raise self._foreign(name)
        if self.exists(SUCCESS) and not self.exists(MANIFEST):
            raise self._foreign(SUCCESS)

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """Raises ValueError if the file is damaged."""
        data = self.read(name)
        try:
            return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read(columns)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(describe(error)) from None

    def read(self, name: str) -> bytes:
        with self._errors("read"):
            return self._filesystem.cat_file(self._path(name))

    def write_record(self, name: str, record: Versioned) -> None:
        self.write(name, record.model_dump_json(indent=2).encode() + b"\n")

    def write(self, name: str, data: bytes) -> None:
        """The data is complete before any of it is stored: an open upload would be published even after an error."""
        with self._errors("write to"):
            if not self._local:
                self._filesystem.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
                self._filesystem.pipe_file(self._path(name), data)
                return
            target, draft = Path(self._path(name)), Path(self._path(f"{TEMPORARY}/{uuid.uuid4().hex}"))
            for directory in (target.parent, draft.parent):
                directory.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("wb") as stream:
                    stream.write(data)
                    stream.flush()
                    os.fsync(stream.fileno())
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
            _sync_directory(target.parent)

    def remove(self, name: str) -> None:
        with self._errors("write to"), suppress(FileNotFoundError):
            self._filesystem.rm_file(self._path(name))
            if self._local:
                _sync_directory(Path(self._path(name)).parent)

    def _read_record(self, name: str, kind: type[Stored]) -> Stored | None:
        if not self.exists(name):
            return None
        try:
            return kind.parse(self.read(name), f"{self.name}/{name}")
        except ValueError:
            raise JobError(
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
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise JobError(f"output.uri: cannot {action} {self.name}: {describe(error)}. Check the path.") from None
        except OSError as error:
            raise RunError(
                f"Cannot {action} {self.name}: {describe(error)}. Finished parts are kept; run the command again."
            ) from None


def _sync_directory(directory: Path) -> None:
    """Make a rename or a removal survive a power cut. Not every file system can."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
