"""What an output folder stores beside its rows: the plan, each part's footer and the manifest.

Readers ignore fields that they do not know, so a field with a default can be added within a format version.
"""

import hashlib
import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Dtype

FORMAT_VERSION = 1

Level = Literal["none", "batch", "row"]
_LEVELS: tuple[Level, ...] = ("none", "batch", "row")
_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str, check_circular=False).encode


def lowest_level(levels: Iterable[Level]) -> Level:
    return min(levels, key=_LEVELS.index, default="row")


def digest(*values: Any) -> str:
    """128 bits of SHA-256 over canonical JSON, in hex."""
    return hashlib.sha256(_canonical_json(values).encode()).hexdigest()[:32]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Versioned(Record):
    format_version: int = FORMAT_VERSION

    @classmethod
    def parse(cls, data: bytes, where: str) -> Self:
        """Raises ValueError if the data is damaged."""
        fields = json.loads(data)
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if not isinstance(version, int):
            raise ValueError("it has no format version")
        if version > FORMAT_VERSION:
            raise JobError(f"{where} has format version {version}, which a newer rowmill wrote. Upgrade rowmill.")
        return cls.model_validate(fields)


class FileStamp(Record):
    """A file as a listing shows it. `version` covers its ETag, or its times of change."""

    path: str
    size: int | None
    version: str


class Source(Record):
    """Exactly which files a model, tokenizer or adapter is: a hub commit, or a digest for each file of a folder."""

    uri: str
    revision: str | None = None
    subfolder: str | None = None
    # A digest of the three above as they were before secrets were taken out.
    address: str = ""
    commit: str | None = None
    files: tuple[FileStamp, ...] = ()
    digests: dict[str, str] = {}


class ModelPin(Record):
    weights: Source
    tokenizer: Source
    adapter: Source | None
    # None for a server, which does not say.
    dtype: Dtype | None


class Fingerprint(Record):
    """What decides results. `digests` has one entry per setting, so that a refusal can name what differs."""

    id: str
    digests: dict[str, str]
    shown: dict[str, Any]


class BatchLimits(Record):
    """At level `batch` these decide bits, so the plan freezes them."""

    max_batch_rows: int
    max_batch_tokens: int
    threads: int
    cache_bytes: int = 0


class Environment(Record):
    """Bits are promised only between equal environments."""

    processor: str
    versions: dict[str, str]

    def difference_from(self, other: "Environment") -> str:
        own = [f"{name} {number}" for name, number in self.versions.items() if other.versions.get(name) != number]
        return ", ".join(own if self.processor == other.processor else [self.processor, *own])


class Plan(Versioned):
    """`_rowmill/plan.json`: how the input is cut into parts, and everything that is settled once per folder."""

    id: str
    fingerprint: Fingerprint
    model: ModelPin
    job: dict[str, Any]
    # What the chat template takes for the present time.
    clock: datetime
    inputs: tuple[FileStamp, ...]
    # A digest of the settings that decide how the files become rows, and the rows an output table.
    layout: str
    # The Arrow schema of the input, serialised, in base64.
    input_schema: str
    input_rows: int
    results_per_row: int
    rows_per_part: int
    batch_limits: BatchLimits | None = None

    @property
    def parts(self) -> int:
        """An empty input still has one part, which carries the schema."""
        return max(1, -(-self.input_rows // self.rows_per_part))

    @property
    def rows(self) -> int:
        return self.input_rows * self.results_per_row

    def rows_of(self, part: int) -> int:
        return min(self.rows_per_part, self.input_rows - part * self.rows_per_part) * self.results_per_row


class ErrorCount(Record):
    rows: int
    # The first row with this error code, and its message.
    row: int
    example: str


class PartFooter(Versioned):
    """The `rowmill` entry in a part's Parquet metadata. A part is its own commit record."""

    plan_id: str
    fingerprint: str
    index: int
    rows: int
    prefix: str
    # A digest of the rows' keys in order: of all that the model saw of the input rows.
    input_digest: str
    level: Level
    engine: str
    environments: tuple[Environment, ...]
    batch_limits: BatchLimits | None = None
    errors: dict[str, ErrorCount] = {}
    # Positions in this part of rows that failed for a reason other than their data. They are never reused.
    retryable: tuple[int, ...] = ()
    prompt_tokens: int = 0
    generated_tokens: int = 0
    # How many rows have each finish reason or length, by what is counted. Long lengths are rounded down.
    tallies: dict[str, dict[str, int]] = {}
    # The SHA-256 of the file's first `data_bytes` bytes, which hold all of its rows.
    data_bytes: int = 0
    data_digest: str = ""


class Estimate(Record):
    # None where no row has a value, or one row has no spread.
    value: float | None
    standard_error: float | None
    rows: int
    # Rows with an error. They count as wrong where a row can be, and are otherwise left out.
    rows_failed: int
    rows_left_out: int


class MetricResult(Estimate):
    name: str
    kind: str
    by: str | None = None
    groups: dict[str, Estimate] = {}


class RunRecord(Record):
    """What one invocation did."""

    started: datetime
    seconds: float
    inference_seconds: float = 0.0
    rows_computed: int = 0
    workers: int = 0
    counters: dict[str, int] = {}
    # (seconds of inference, tokens computed by then)
    timeline: tuple[tuple[float, int], ...] = ()


class Manifest(Versioned):
    """`_rowmill/manifest.json`: the description of a complete table."""

    plan_id: str
    fingerprint: Fingerprint
    job: dict[str, Any]
    model: ModelPin
    inputs: tuple[FileStamp, ...]
    parts: tuple[FileStamp, ...]
    part_digests: tuple[str, ...]
    reproducibility: Level
    engines: tuple[str, ...]
    environments: tuple[Environment, ...]
    input_rows: int
    rows: int
    rows_failed: int
    errors: dict[str, ErrorCount]
    prompt_tokens: int
    generated_tokens: int
    # The run that completed the table.
    run: RunRecord
    metrics: tuple[MetricResult, ...] = ()
