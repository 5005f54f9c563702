"""The job: every setting, documented at its field."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, PrivateAttr, model_validator

from rowmill.schemas.catalogs import catalogs_of, secret_properties
from rowmill.schemas.episodes import Episode
from rowmill.schemas.fallback import Fallback
from rowmill.schemas.fields import (
    Auto,
    Count,
    Fraction,
    Name,
    Names,
    Natural,
    NonNegative,
    Section,
    StorageSection,
    wrong,
)
from rowmill.schemas.hardware import Hardware
from rowmill.schemas.inputs import Input
from rowmill.schemas.metrics import Metric
from rowmill.schemas.publish import Publish
from rowmill.schemas.sampling import Sampling
from rowmill.schemas.secrets import Redactor, body_credentials
from rowmill.schemas.tasks import TaskSettings

PROMPT_SOURCES = ("column", "template", "template_file", "messages_column", "tokens_column")
Dtype = Literal["float32", "bfloat16", "float16", "int16"]
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int16": 2}
Value = TypeVar("Value")


class FewShot(Section):
    """Solved examples that go before each prompt, or where its template says `{{ examples }}`."""

    uri: Annotated[Names, Field(min_length=1)]
    """The files with the examples, read with `input.storage_options`."""
    count: Natural
    """The number of examples for each row. A row is never its own example."""
    template: Name
    """Renders one example, with its answer."""
    seed: int | None = None
    """Draws the examples at random, the same ones for every row. Without a seed, the first ones are taken."""
    match_column: Name | None = None
    """A column in which examples must equal the row, such as its subject."""
    separator: str = "\n\n"
    """The text after each example."""


class Prompt(Section):
    """What the model sees. Give one source; with none, the column `prompt`, else the chats, else the only text one."""

    column: Name | None = None
    """A column of text."""
    template: Name | None = None
    """Sandboxed Jinja over the row: `{{ question }}`, `{{ row['Any Name'] }}`, `{{ params.day }}`."""
    template_file: Name | None = None
    """A file that holds the template. One final line break is dropped."""
    messages_column: Name | None = None
    """A column of chats: `[{role, content}, ...]`, or ShareGPT's `[{from, value}, ...]`."""
    tokens_column: Name | None = None
    """A column of token ids, used as they are."""
    image_column: Name | None = None
    """A column with an image or a list of them, which go before the text: URIs, bytes or `{bytes, path}`."""
    chat: Auto | bool = "auto"
    """Whether text becomes a user turn of the chat template. `auto`: for `generate`, images and given tokens."""
    system: str | None = None
    """A system message, put first in every chat that has none."""
    tools: tuple[dict[str, Any], ...] | Name | None = None
    """The tools that every chat offers, in OpenAI's form: a list, or a JSON or YAML file."""
    tools_column: Literal[False] | Name | None = None
    """A column with each row's own tools. By default `tools`, if it stands beside the messages; `false` for none."""
    chat_options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`. Its clock is frozen in the plan."""
    add_special_tokens: Auto | bool = "auto"
    """Whether the tokenizer adds its own tokens, such as BOS. `auto`: to plain text only. BOS never doubles."""
    examples: FewShot | None = None
    """Few-shot examples."""
    overflow: Literal["auto", "error", "truncate_left", "truncate_right"] = "auto"
    """What becomes of a prompt that does not fit. `auto` truncates only for `classify` and `embed`."""
    max_tokens: Count | None = None
    """A limit on a prompt's tokens, below the model's context length. `overflow` applies past it."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        sources = [source for source in PROMPT_SOURCES if getattr(self, source) is not None]
        if len(sources) > 1:
            raise wrong(sources[1], f"the prompt already comes from prompt.{sources[0]}. Keep one of them")
        return self


class Model(StorageSection):
    """The model to run."""

    uri: Name
    """A hub name, or the path or fsspec URI of a folder or a GGUF file. With a server, the name of the model there."""
    revision: Name | None = None
    """A hub branch, tag or commit, resolved once and pinned for the output folder. With a server, any label."""
    subfolder: Name | None = None
    """The folder under `uri` that holds the model."""
    tokenizer: Name | None = None
    """A hub name, folder or URI of another tokenizer than the model's own."""
    adapter: Name | None = None
    """A hub name, folder or URI of a PEFT LoRA adapter, merged at load. Needs the `lora` extra."""
    dtype: Auto | Dtype = "auto"
    """`auto`: on a CPU `int16` with `packed` batching, else float32; elsewhere the checkpoint's. Reruns keep it."""
    quantize: Literal["int8", "fp8"] | None = None
    """Quantise the weights at load: `int8` on a CPU, or `fp8` on a GPU of compute capability 8.9 or later."""
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""


class XlMemory(Section):
    """Reads a row in segments that each see a fixed memory of earlier tokens, so it may have any length."""

    segment_length: Count | None = None
    """Tokens per segment. Required, except that an x-transformers model has its own."""
    memory_length: Natural | None = None
    """How many earlier tokens a segment sees. Required, except that an x-transformers model has its own."""
    sinks: Natural = 0
    """How many of a row's first tokens every segment also sees. A few help most pretrained models."""


class Conditioning(Section):
    """A vector in place of a token, and a prompt of codes after the text, as ChatTTS takes them."""

    placeholder: Natural | Name | None = None
    """The token, or its id, whose embedding the vector replaces."""
    vector: tuple[float, ...] | Name | None = None
    """One vector for all rows, as numbers or a packed string. It is scaled to length 1."""
    vector_column: Name | None = None
    """A column with each row's vector."""
    codes: tuple[tuple[Natural, ...], ...] | Name | None = None
    """The codes for all rows, as a `[codebooks, frames]` matrix or a packed string."""
    codes_column: Name | None = None
    """A column with each row's codes. A null is no codes."""
    codebooks: Name | None = None
    """A safetensors file with a `[codes, width]` table for each codebook, in the order of their names."""

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        for value, needs in (("vector", "placeholder"), ("codes", "codebooks")):
            count = sum(getattr(self, key) is not None for key in (value, f"{value}_column"))
            if count == 2:
                raise wrong(value, f"give either it or {value}_column")
            if bool(count) != (getattr(self, needs) is not None):
                raise wrong(needs, f"it goes with {value} or {value}_column. Give both, or neither")
        if self.placeholder is None and self.codebooks is None:
            raise wrong("vector", "give a vector or codes, or remove the section")
        return self


class Errors(Section):
    """What is done about failed rows, and how many are acceptable."""

    max_fraction: Fraction = 0.0
    """The share of rows that may fail. Above it the exit status is 3, though every row is still written."""
    # Only a job that has a fallback stores the key.
    fallback: tuple[Fallback, ...] = Field((), exclude_if=lambda entries: not entries)
    """Entries that are tried in order, each for the rows whose latest error it names. Adds `out_attempt`, from 0."""


class Budget(Section):
    """A limit on what paid servers may charge."""

    max_cost: NonNegative | None = None
    """For the whole output folder, over all steps, combinations and runs. Each server needs its `price`."""


class Output(StorageSection):
    """Where the results go."""

    uri: Name
    """A folder on any fsspec file system."""
    rows_per_part: Auto | Count = "auto"
    """Input rows per Parquet file. `auto` goes by the number and size of the rows."""
    prefix: str = "out_"
    """The prefix of the result columns' names."""
    reuse_from: Names = ()
    """Earlier output folders. Matching rows are copied, and others serve as drafts. A missing one is skipped."""
    max_removed_fraction: Fraction = 0.1
    """A rerun that would shrink the table by more than this needs `--overwrite`."""
    # Never stored, so that a folder's own job file publishes nowhere.
    publish: Publish | None = Field(None, exclude=True)
    """A table that one commit makes equal to the finished output. It needs `id_column`, and the format's extra."""


class Job(Section):
    """One batch job. Only `input.uri`, `model.uri` and `output.uri` are required."""

    params: dict[str, Any] = Field(default_factory=dict)
    """Free values for `${params.day}` and `{{ params.day }}`. One set to `???` must be given."""
    input: Input
    """The rows to process."""
    prompt: Prompt = Field(default_factory=Prompt)
    """What the model sees of each row."""
    model: Model
    """The model to run."""
    task: TaskSettings = Field(default_factory=TaskSettings)
    """What is computed for each row."""
    sampling: Sampling = Field(default_factory=Sampling)
    """How tokens are chosen."""
    # Only a job that has an episode stores the section.
    episode: Episode = Field(default_factory=Episode, exclude_if=lambda episode: not episode.is_set)
    """Tools, an environment or a user. With any of them, `generate` takes several turns."""
    xl_memory: XlMemory | None = None
    """Reads a row in segments that each see a fixed memory of earlier tokens, so it may have any length."""
    conditioning: Conditioning | None = None
    """A vector in place of a token, and a prompt of codes after the text, as ChatTTS takes them."""
    hardware: Hardware = Field(default_factory=Hardware)
    """Where and how fast the job runs."""
    budget: Budget = Field(default_factory=Budget, exclude_if=lambda budget: budget.max_cost is None)
    """A limit on what paid servers may charge."""
    metrics: tuple[Metric, ...] = ()
    """The metrics to compute from the finished table. Changing them recomputes no row."""
    errors: Errors = Field(default_factory=Errors)
    """What is done about failed rows, and how many are acceptable."""
    output: Output
    """Where the results go."""

    # The environment variables that the job file read, which may be secrets.
    _environment: dict[str, str] = PrivateAttr(default_factory=dict)
    # The dotted keys whose values had a ${...}, and so may hold one of those variables.
    _interpolated: frozenset[str] = PrivateAttr(default=frozenset())
    # Whether the job file read ${now}.
    _reads_clock: bool = PrivateAttr(default=False)
    # Functions and commands that only an output folder names. It may be a stranger's, so they are never run.
    _stored_python: frozenset[str] = PrivateAttr(default=frozenset())
    # The functions that the job's dict holds, by the text that stands for each.
    _callables: dict[str, Any] = PrivateAttr(default_factory=dict)
    # The output folders of the enclosing job of steps or matrix.
    _enclosing: tuple[str, ...] = PrivateAttr(default=())
    # The formats, of `documents`, `audio` and `images`, in which the other steps of its job read the same `input.uri`.
    _sibling_formats: frozenset[str] = PrivateAttr(default=frozenset())
    # Whether this is one attempt of a job with a fallback. Its table then keeps no input columns but the ids.
    _is_attempt: bool = PrivateAttr(default=False)
    # During a run: the contents of the small files that the job names, by key. Copies of the job share it.
    _files: dict[str, Any] | None = PrivateAttr(default=None)
    # During a run: the `Snapshots` of its inputs. Copies of the job share it.
    _snapshots: Any = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        kind = self.task.kind
        if self.prompt.image_column and kind not in ("generate", "score", "choose"):
            raise wrong(
                "prompt.image_column", f"it is for generate, score and choose. For {kind}, see task.image_column"
            )
        for key in self.sampling.departures():
            is_limit = (kind, key, self.hardware.backend) == ("choose", "max_new_tokens", "server")
            if kind != "generate" and not is_limit and not (kind == "score" and key in ("logprobs", "top_logprobs")):
                raise wrong(f"sampling.{key}", f"the task {kind} samples nothing. Remove it, or set it to null")
        return self

    @model_validator(mode="after")
    def _check_payment(self) -> Self:
        if not (server := self.hardware.server):
            return self
        if self.budget.max_cost is not None and not server.price:
            raise wrong(
                "hardware.server.price", "budget.max_cost needs it. Give it, with zeros for a server that is free"
            )
        if server.batch and self.episode.is_set:
            raise wrong("hardware.server.batch", "an episode needs each reply for its next request. Set it to false")
        if server.batch and len(server.urls) > 1:
            raise wrong("hardware.server.urls", "batches go to one provider. Keep one URL")
        return self

    @model_validator(mode="after")
    def _check_episode(self) -> Self:
        if not self.episode.is_set:
            return self
        if self.task.kind != "generate":
            raise wrong("episode", f"it is for the task generate, not {self.task.kind}. Remove it, or set task.kind")
        if self.input.format == "openai_batch":
            raise wrong("episode", "each line of a batch file is one request. Remove the section")
        if self.prompt.chat is False:
            raise wrong("prompt.chat", "an episode is a chat. Remove the key")
        if self.prompt.tokens_column:
            raise wrong("prompt.tokens_column", "an episode is a chat. Give text or messages")
        for key in ("tools", "tools_column"):
            if self.episode.has_tools and getattr(self.prompt, key):
                raise wrong(f"prompt.{key}", "the episode brings its own tools, and could not run these. Remove it")
        return self


def for_one_run(job: Job) -> Job:
    """A copy that reads its template, schema, examples and codebooks once, and takes them along to the workers."""
    job = job.model_copy()
    job._files = {}
    return job


def read_once(job: Job, key: str, read: Callable[[], Value]) -> Value:
    """The result of `read`, cached for the run under the setting `key` that names the file."""
    files = {} if job._files is None else job._files
    if key not in files:
        files[key] = read()
    return files[key]


def redactor_of(job: Job, environment: dict[str, str]) -> Redactor:
    servers = [(entry.hardware or {}).get("server") for entry in job.errors.fallback]
    names = [server.get("api_key_env") for server in servers if isinstance(server, dict)]
    names.append(job.hardware.server and job.hardware.server.api_key_env)
    keys = [os.environ.get(str(name), "").strip() for name in names if name]
    return Redactor(environment, [*keys, *credentials_of(job)])


def credentials_of(job: Job) -> list[dict[str, Any]]:
    """The job's storage options, and the like of its Iceberg catalogues."""
    options = [part.storage_options for part in (job.input, job.model, job.output, job.output.publish) if part]
    options += [(entry.model or {}).get("storage_options") or {} for entry in job.errors.fallback]
    bodies = [job.hardware.server and job.hardware.server.extra_body, *(one.hardware for one in job.errors.fallback)]
    options += [{"extra_body": body_credentials(bodies)}]
    return [*options, *map(secret_properties, catalogs_of(job).values())]


def redact(job: Job, value: Any) -> Any:
    """A string or JSON-like data without anything that may be a secret. Only for what is never read back."""
    return redactor_of(job, job._environment).clean(value)


def restore_environment(job: Job, text: str) -> str:
    """Undo what `redact` did to the environment's values in a path."""
    for name, value in job._environment.items():
        text = text.replace(f"${{oc.env:{name}}}", value)
    return text
