"""The `hardware` section: where and how fast the job runs."""

from typing import Annotated, Any, Literal, Protocol, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from rowmill.schemas.fields import Auto, Count, Name, Names, Natural, NonNegative, Section, wrong

_KEYS_OF_SERVERS = ("backend", "server", "data_parallel", "prefix_sharing", "worker_timeout")
# A server's keys that are stored only where a job sets them, so that other jobs' stored settings stay as they are.
_KEYS_OF_PROVIDERS = ("api", "batch", "price", "requests_per_minute", "tokens_per_minute", "extra_body")
# What OpenAI and Anthropic charge: in a batch, of the list price; and for writing to the cache, of `input`.
_BATCH_FACTOR, _CACHE_WRITE_FACTOR = 0.5, 1.25

Devices = Annotated[Count, Field(le=65_536)]


class Billable(Protocol):
    """Token counts that a price applies to."""

    @property
    def billed_tokens(self) -> tuple[int, int, int, int]:
        """Prompt tokens that no cache touched, that were read from it, that were written to it; and new tokens."""

    @property
    def is_batch(self) -> bool: ...


class Price(Section):
    """The provider's list price for a million tokens, in any currency. Rows bought through `batch` count half."""

    input: NonNegative
    """For the prompt."""
    cached_input: NonNegative | None = None
    """For the part of a prompt that the provider has read from its cache. By default, as `input`."""
    cache_write: NonNegative | None = None
    """For the part of a prompt that the provider has written to its cache. By default 1.25 times `input`."""
    output: NonNegative | None = None
    """For new tokens, a thought's too. Only `embed` does without it."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if (self.cached_input or 0) > self.input:
            raise wrong("cached_input", "it is above input. Give the price of reading from the cache")
        if self.cache_write is not None and self.cache_write < self.input:
            raise wrong("cache_write", "it is below input. Give the whole price of such a token, not the surcharge")
        return self

    def cost(self, usage: Billable) -> float:
        """What the provider charges for `usage`."""
        plain, cached, written, new = usage.billed_tokens
        total = plain * self.input + new * (self.output or 0)
        total += cached * (self.input if self.cached_input is None else self.cached_input)
        total += written * (self.input * _CACHE_WRITE_FACTOR if self.cache_write is None else self.cache_write)
        return total * (_BATCH_FACTOR if usage.is_batch else 1) / 1e6


def _names_a_variable(text: str) -> str:
    if not text.isidentifier():
        raise ValueError("it should be the name of the variable that holds the key, such as OPENAI_API_KEY")
    return text


class Server(Section):
    """Servers that all serve the job's model: vLLM, SGLang, llama.cpp and their like, or a provider's paid API."""

    urls: Annotated[Names, Field(min_length=1)]
    """One or more base URLs, such as `http://gpu-1:8000/v1`. One without a path gets `/v1`."""
    model: Name | None = None
    """The model's name on the servers, if that is not `model.uri`."""
    api_key_env: Annotated[str, AfterValidator(_names_a_variable)] | None = None
    """The name of the environment variable that holds the key. Without it no key is sent."""
    concurrency: Count = 64
    """The maximum number of requests in flight at each URL, from each worker."""
    timeout: Annotated[NonNegative, Field(gt=0)] = 300.0
    """Seconds without any reply before a request is sent again, for each 4,096 tokens that it may generate."""
    retries: Natural = 5
    """How often a failed request is sent again. Waits double from half a second, or follow `Retry-After`."""
    api: Literal["openai", "anthropic"] = "openai"
    """The API that the servers speak. `anthropic` needs the extra of that name."""
    batch: bool = False
    """Send the rows through the provider's Batch API, at half the price. Needs the extra that `api` names."""
    price: Price | None = None
    """What a million tokens cost. Adds the column `out_cost`."""
    requests_per_minute: Annotated[NonNegative, Field(gt=0)] | None = None
    """The most requests in a minute, of all URLs, workers and `--shard` tasks together."""
    tokens_per_minute: Annotated[NonNegative, Field(gt=0)] | None = None
    """The most prompt and new tokens in a minute, of all URLs, workers and `--shard` tasks together."""
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    """Fields that are added to each request's body, such as `{service_tier: flex}`. Part of the fingerprint."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        defaults = {key: fields[key].get_default(call_default_factory=True) for key in _KEYS_OF_PROVIDERS}
        unused = {key for key, default in defaults.items() if getattr(self, key) == default}
        return {key: value for key, value in serialize(self).items() if key not in unused}

    @field_validator("urls")
    @classmethod
    def _check_urls(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        # A stored job has a reference to an environment variable in place of its value.
        for parts in (urlsplit(url) for url in urls if "${oc.env:" not in url):
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("each must start with http:// or https:// and a host, as in http://gpu-1:8000/v1")
        return urls


class Hardware(Section):
    """Where and how fast the job runs."""

    backend: Literal["torch", "jax", "server"] = "torch"
    """The back end that runs the model."""
    server: Server | None = None
    """The servers for `backend: server`."""
    accelerator: Literal["auto", "cpu", "cuda", "mps", "tpu"] = "auto"
    """`auto` takes an accelerator if there is one. `mps` needs torch, and `tpu` JAX."""
    batching: Literal["auto", "packed", "left_pad"] = "auto"
    """`auto` takes `packed` where the model and the device have fast kernels for it."""
    data_parallel: Auto | Devices = "auto"
    """Model replicas. `auto` is all accelerators, for torch on a CPU one per 8 cores if they fit, 1 for a server."""
    tensor_parallel: Devices = 1
    """Devices per replica, over which the model is split. Results differ in their last bits between counts."""
    threads: Auto | Devices = "auto"
    """Threads per replica. `auto` is its share of the cores; at reproducibility level `batch`, all cores up to 8."""
    max_batch_rows: Auto | Count = "auto"
    """The maximum number of sequences in flight per replica, like vLLM's `max_num_seqs`."""
    max_batch_tokens: Auto | Count = "auto"
    """The maximum number of tokens in one step; for `left_pad` on torch, in one batch with padding and new tokens."""
    cache_memory: Auto | Annotated[ByteSize, Field(gt=0)] = "auto"
    """The KV cache per replica, packed or on JAX, such as `2GiB`. It grows only where one row alone needs more."""
    prefix_sharing: bool = True
    """Compute a prefix that rows share only once, packed or on JAX. A server gets such rows together."""
    speculation: bool = True
    """Speculative decoding where a step has room, at reproducibility level `row`. It never changes a result."""
    cuda_graphs: bool = True
    """Launch each step of the packed engine on CUDA as one graph. `false` is slower, with equal results."""
    executor: Literal["local", "ray"] = "local"
    """Where the workers run. `ray` joins the cluster at `RAY_ADDRESS`, or starts one. Needs the `ray` extra."""
    worker_timeout: Annotated[NonNegative, Field(gt=0)] = 600.0
    """A worker that finishes no step for this many seconds is replaced."""

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if self.server and self.backend != "server":
            raise wrong("server", f"it needs hardware.backend: server, not {self.backend}. Set that, or remove it")
        if self.backend == "server":
            if self.server is None:
                raise wrong("server", "it is required for this back end. Add server: {urls: [...]}")
            for key in self.model_dump(exclude_defaults=True, exclude=set(_KEYS_OF_SERVERS)):
                raise wrong(key, "the server decides that. Remove it; hardware.server.concurrency sets the load")
        return self
