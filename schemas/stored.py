"""What an output folder stores beside its rows: the plan, each part's footer and the manifest.

Readers ignore fields that they do not know, so a field with a default can be added within a format version.
"""

import json
from collections.abc import Collection, Iterable
from datetime import datetime
from operator import not_
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Dtype

FORMAT_VERSION = 1
# Raise it when the same job and input give other rows, prompts or metrics. Older parts are then written again, from
# those of their rows that the migrations keep.
RULES_VERSION = 2

Level = Literal["none", "batch", "row"]
LEVELS: tuple[Level, ...] = ("none", "batch", "row")

TOKEN_LIMIT = "sampling.max_new_tokens"
TOOL_CODE = "the code of the tools"
# Settings that decide which results there are and where one is cut off, or change a row's key along with its result.
_BOUNDS = {"sampling.n", "prompt.overflow", "prompt.max_tokens", "task.delimiter", TOKEN_LIMIT}
# What `auto` puts into a fingerprint, where the usual value would put nothing.
_AUTO = {TOKEN_LIMIT: digest("auto"), "task.delimiter": digest("auto"), "sampling.reasoning": digest(True)}


class Record(BaseModel):
    """An immutable value that is stored as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Versioned(Record):
    """A record that is a whole file or footer, with a format version and a checksum."""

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
        # Of the values and not the bytes, so that other line ends do no harm. The first release wrote none.
        if "checksum" in fields and fields.pop("checksum") != digest(fields):
            raise ValueError("it does not match its checksum")
        return cls.model_validate(fields)

    def serialize(self) -> bytes:
        fields = json.loads(self.model_dump_json())
        return json.dumps(fields | {"checksum": digest(fields)}, indent=2, ensure_ascii=False).encode() + b"\n"


class FileStamp(Record):
    """A file as a listing shows it. `version` covers its ETag, or its times of change."""

    path: str
    size: int | None
    version: str


class FileContent(Record):
    """The rows of an input file. Only formats that the counting pass reads whole have a digest."""

    rows: int
    digest: str | None


class Notice(Record):
    """How much was cut, skipped, replaced or left out. The message follows the count, and names the setting."""

    count: int
    message: str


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
    # Set by the migrations: a regex of the names that `digests` was limited to.
    covers: str = Field("", exclude=True)
    # The files that such a pin had missed. They stay out of the fingerprint for as long as they are unchanged.
    adopted: dict[str, str] = {}
    # Which of "model", "adapter" and "tokenizer" it holds. The first release did not look.
    holds: tuple[str, ...] | None = None
    # For an adapter: the model that its config names, with the revision.
    base: tuple[str, str | None] | None = None


class Snapshot(Record):
    """The version of a changing input that was read: a commit on the hub, or an Iceberg table's snapshot."""

    uri: str
    # A digest of the URI as it was before secrets were taken out.
    address: str
    id: str
    # For Iceberg: the metadata file, by its name in the table's folder or, from a catalogue, by its URI.
    metadata: str | None = None


class ChatTraits(Record):
    """What a model's chat template and generation config decide about a job's `auto` settings."""

    has_template: bool = False
    # Whether its template has markers for a thought.
    thinks: bool = False
    # Its own temperature, top_p and top_k, where the job's prompts let it think.
    sampling: dict[str, int | float] = {}


class ModelPin(Record):
    """The exact model files and dtype of a folder, with what was learnt from those files."""

    weights: Source
    tokenizer: Source
    adapter: Source | None
    # None for a server, which does not say.
    dtype: Dtype | None
    # What the files add to the fingerprint beside their digests, so that a finished job need not load them.
    traits: dict[str, Any] | None = None
    # A classifier's labels.
    labels: tuple[str, ...] = ()
    # None before version 2 of the rules.
    chat: ChatTraits | None = None


class Fingerprint(Record):
    """What decides results. `digests` has one entry per setting, so that a refusal can name what differs."""

    id: str
    digests: dict[str, str]
    shown: dict[str, Any]

    def changed_in(self, new: "Fingerprint") -> set[str]:
        """The names of the settings that differ."""
        return {name for name in self.digests | new.digests if self.digests.get(name) != new.digests.get(name)}

    def is_related_to(self, new: "Fingerprint") -> bool:
        """Whether some results under this fingerprint can hold under `new`."""
        return self.differs_only_by_auto(new, also=_BOUNDS)

    def differs_only_by_tools(self, new: "Fingerprint") -> bool:
        """Whether both are of episodes with tools, and nothing but an edit of those has changed."""
        return TOOL_CODE in self.digests.keys() & new.digests and self.changed_in(new) <= {TOOL_CODE, "prompt.tools"}

    def differs_only_by_auto(self, new: "Fingerprint", also: Collection[str] = ()) -> bool:
        """Whether nothing differs but unset keys that `auto` has filled in, and the settings named in `also`."""
        filled = {name for name, value in _AUTO.items() if name not in self.digests and new.digests.get(name) == value}
        return self.changed_in(new) <= filled.union(also)


class BatchLimits(Record):
    """The limits on a batch. At level `batch` they decide bits, so the plan freezes them."""

    max_batch_rows: int
    max_batch_tokens: int
    threads: int
    cache_bytes: int = 0
    # These two are None without a paged cache, and in parts that the first release wrote.
    # The user set no size: the engine takes no more of `cache_bytes` than its batch is likely to use.
    cache_is_ceiling: bool | None = None
    prefix_sharing: bool | None = None

    def completed_by(self, other: "BatchLimits") -> "BatchLimits":
        """These limits, with the values of `other` where they have none."""
        return other.model_copy(update=self.model_dump(exclude_none=True))


# How some results were computed: at which level, by which engine, and at level `batch` under which limits.
Method = tuple[Level, str, BatchLimits | None]


def combined_level(methods: Iterable[Method]) -> Level:
    """The lowest level. `batch` holds only if one engine with one set of limits would compute all results again."""
    distinct = set(methods)
    level: Level = min((method[0] for method in distinct), key=LEVELS.index, default="row")
    settings = {item for _, _, limits in distinct if limits for item in limits.model_dump(exclude_none=True).items()}
    mixed = len({method[:2] for method in distinct}) > 1 or len(settings) > len(dict(settings))
    return "none" if level == "batch" and mixed else level


class Environment(Record):
    """What computed some rows. Bits are promised only between environments that do not differ."""

    processor: str
    versions: dict[str, str]
    # The name and version of rowmill's kernels, such as "cuda 1", where they did the arithmetic.
    kernels: str | None = None
    # Whether all arithmetic was of rowmill's integer kernels, whose bits depend on neither the processor nor torch.
    portable: bool = False

    def difference_from(self, other: "Environment") -> str:
        """What in this environment could give other bits than `other` does. Empty if nothing could."""
        is_portable = self.portable and other.portable
        versions = {name: number for name, number in self.versions.items() if not (is_portable and name == "torch")}
        changed = [f"{name} {number}" for name, number in versions.items() if other.versions.get(name) != number]
        changed += [f"kernels {self.kernels or 'of the model'}"] if self.kernels != other.kernels else []
        return ", ".join(changed if is_portable or self.processor == other.processor else [self.processor, *changed])


class Attempt(Record):
    """One attempt of a job with `errors.fallback`. The first has the job's own settings."""

    # The name of its folder.
    name: Annotated[str, Field(pattern=r"^\w+$")]
    # The error codes of the rows that it is for. Empty for the first.
    when: tuple[str, ...]
    plan_id: str
    model: ModelPin
    fingerprint: Fingerprint


class AttemptCount(Record):
    """An attempt's share of some output rows."""

    rows_tried: int
    # The rows that no later attempt has replaced.
    rows: int
    engines: tuple[str, ...]


class FinishedAttempt(Attempt, AttemptCount):
    """An attempt as the manifest describes it."""

    parts: tuple[FileStamp, ...]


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
    # Beside `inputs`, as far as they were read.
    contents: tuple[FileContent, ...] = ()
    # By the id of an earlier plan: how many of its first parts hold the very rows that this one would write.
    inherited: dict[str, int] = {}
    # Earlier settings of this folder, some of whose results hold under the present ones.
    related: tuple[Fingerprint, ...] = ()
    rules_version: int = 0
    # About the input's files and values.
    notices: dict[str, Notice] = {}
    # See `InputScan.encodings`. None: not known, so the input must be scanned.
    encodings: tuple[str, ...] | None = ()
    # Text columns that hold lists as JSON, each with whether it also has texts that only look like lists.
    lists_as_text: dict[str, bool] = {}
    # Whether any prompt has an image. None: an earlier release did not look.
    has_images: bool | None = None
    # The ids of earlier plans whose parts stay in `_rowmill/saved` while the table is smaller, and their input rows.
    set_aside: tuple[str, ...] = ()
    rows_set_aside: int = 0
    # For a step that reads another: the plan ids of its last few tables, whose results an undone edit may need again.
    replaced: tuple[tuple[str, ...], ...] = ()
    # For a step without a model: the rows that it read from the job's own input.
    rows_read: int = 0
    # For a paid server: the length of its embeddings, so that it is asked only once.
    embedding_width: int = 0
    # For episodes: what the tools' code told of itself, so that `verify` need not run it.
    toolset: dict[str, Any] | None = None
    snapshots: tuple[Snapshot, ...] = ()
    # With `errors.fallback`. The fingerprint and the model above are then the first attempt's.
    attempts: tuple[Attempt, ...] = Field((), exclude_if=not_)

    @property
    def runs_model(self) -> bool:
        """False for a step such as SQL. Its input rows and their schema are then those of its own table."""
        return "sql" not in self.job

    @property
    def parts(self) -> int:
        """The number of parts. An empty input still has one, which carries the schema."""
        return max(1, -(-self.input_rows // self.rows_per_part))

    @property
    def rows(self) -> int:
        return self.input_rows * self.results_per_row

    def merged(self, attempts: Iterable[Attempt]) -> "Plan":
        """The plan of the table that these attempts make together, where this is the plan without a fallback."""
        attempts = tuple(attempts)
        suffix = digest([(attempt.name, attempt.when, attempt.plan_id) for attempt in attempts])
        return self.model_copy(update={"id": f"{self.id}_{suffix}", "attempts": attempts, "inherited": {}})

    def unmerged(self) -> "Plan":
        """The plan that the job would have without its fallback."""
        plain = {"id": self.id.partition("_")[0], "attempts": (), "inherited": {}}
        return self.model_copy(update=plain) if self.attempts else self

    def rows_of(self, part: int) -> int:
        return min(self.rows_per_part, self.input_rows - part * self.rows_per_part) * self.results_per_row

    def owns(self, footer: "PartFooter", index: int) -> bool:
        """Whether `footer` is that of this plan's part number `index`."""
        is_ours = footer.plan_id == self.id or index < self.inherited.get(footer.plan_id, 0)
        return is_ours and footer.index == index and footer.rows == self.rows_of(index)


class ErrorCount(Record):
    """The rows that failed with one error code."""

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
    # cpu, cuda, mps, tpu or server. None where it is not known.
    accelerator: str | None = None
    environments: tuple[Environment, ...]
    batch_limits: BatchLimits | None = None
    errors: dict[str, ErrorCount] = {}
    # Positions in this part of rows that failed for a reason other than their data. They are never reused.
    retryable: tuple[int, ...] = ()
    rules_version: int = 0
    notices: dict[str, Notice] = {}
    # For the notices that come with a result, and so go along when it is reused: positions in this part, by code.
    noted: dict[str, tuple[int, ...]] = {}
    prompt_tokens: int = 0
    generated_tokens: int = 0
    reasoning_tokens: int = 0
    # How many rows have each finish reason or length, by what is counted. Long lengths are rounded down.
    tallies: dict[str, dict[str, int]] = {}
    # For a part that is merged from attempts.
    attempts: tuple[AttemptCount, ...] = Field((), exclude_if=not_)
    # With a price: the paid replies that the rows hold, as runner/output/receipts.py packs them.
    receipts: str = Field("", exclude_if=not_)
    # The SHA-256 of the file's first `data_bytes` bytes, which hold all of its rows.
    data_bytes: int = 0
    data_digest: str = ""
    # The SHA-256 of the rest of the file, with zeros in place of these digits. The first release wrote none.
    tail_digest: str = ""

    @property
    def method(self) -> Method:
        return self.level, self.engine, self.batch_limits


class Estimate(Record):
    """A metric's value over some rows, with its uncertainty."""

    # None where no row has a value, or one row has no spread.
    value: float | None
    standard_error: float | None
    # A 95% interval.
    low: float | None = None
    high: float | None = None
    rows: int
    # Rows with an error. They count as wrong where a row can be, and are otherwise left out.
    rows_failed: int
    rows_left_out: int
    # Rows with a sample that reached a limit on tokens.
    rows_cut: int = 0


class MetricResult(Estimate):
    """A metric over the whole table, and over each group of its `by` column."""

    name: str
    kind: str
    by: str | None = None
    groups: dict[str, Estimate] = {}


class RunRecord(Record):
    """What one invocation did."""

    started: datetime
    seconds: float
    # Until the first replica was ready.
    loading_seconds: float = 0.0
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
    # The generated tokens that were thoughts.
    reasoning_tokens: int = 0
    # The run that completed the table.
    run: RunRecord
    metrics: tuple[MetricResult, ...] = ()
    notices: dict[str, Notice] = {}
    # The digests of the job file, its examples and the report, by name. The first release wrote none.
    files: dict[str, str] = {}
    # A digest of the file of each Python metric, by the metric's name.
    graders: dict[str, str] = {}
    snapshots: tuple[Snapshot, ...] = ()
    attempts: tuple[FinishedAttempt, ...] = Field((), exclude_if=not_)

    @property
    def digest(self) -> str:
        """A digest that changes whenever the table's rows or columns do."""
        return digest(self.plan_id, self.part_digests)


class Publication(Versioned):
    """`_rowmill/published.json`: what `output.publish` last did."""

    format: str
    table: str
    # The version or snapshot that holds the output's rows. None while there is none.
    version: int | None = None
    # False if the table had these rows already.
    committed: bool = False
    rows_inserted: int = 0
    rows_updated: int = 0
    rows_deleted: int = 0
    files_added: int = 0
    files_removed: int = 0
    # The table's data files afterwards.
    files: int = 0
    # The manifest's digest, and one of the output and the table together.
    output: str = ""
    state: str = ""

    @property
    def shown(self) -> dict[str, Any]:
        """The fields that a result and `status` give."""
        return self.model_dump(exclude={"format_version", "output", "state"})

    def unfinished(self) -> "Publication":
        """The record for an output that this table does not hold."""
        return Publication(format=self.format, table=self.table)


class Member(Record):
    """One step or combination, whose folder has the same name."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
    # A combination's values, by key.
    values: dict[str, Any] = {}
    # Why it failed in the last run.
    error: str | None = None


class Overview(Versioned):
    """`_rowmill/overview.json`: what the folder of a job with steps or a matrix holds."""

    kind: Literal["steps", "matrix"]
    members: Annotated[tuple[Member, ...], Field(min_length=1)]
    # The keys that a matrix's results average over.
    over: tuple[str, ...] = ()
    # False if it was begun while a CPU's default was float32. Members that begin later then keep to that.
    allows_int16: bool = False
    # A digest of the members' records, when the report was written. Empty before that.
    digest: str = ""
