"""The `hardware` section: where and how fast the job runs."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import ByteSize, Field, field_validator, model_validator

from rowmill.schemas.fields import Auto, Count, Name, Names, Natural, NonNegative, Section, wrong

_KEYS_OF_SERVERS = ("backend", "server", "prefix_sharing", "worker_timeout")

Devices = Annotated[Count, Field(le=65_536)]


class Server(Section):
    """OpenAI-compatible servers, such as vLLM, SGLang or llama.cpp, that all serve the job's model."""

    urls: Annotated[Names, Field(min_length=1)]
    """One or more base URLs, such as `http://gpu-1:8000/v1`. One without a path gets `/v1`."""
    model: Name | None = None
    """The model's name on the servers, if that is not `model.uri`."""
    api_key_env: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")] | None = None
    """The name of the environment variable that holds the key. Without it no key is sent."""
    concurrency: Count = 64
    """The maximum number of requests in flight at each URL."""
    timeout: Annotated[NonNegative, Field(gt=0)] = 300.0
    """Seconds without any reply before a request is sent again, for each 4,096 tokens that it may generate."""
    retries: Natural = 5
    """How often a failed request is sent again. Waits double from half a second, or follow `Retry-After`."""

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
    """Model replicas. `auto` uses all accelerators; for torch on a CPU, one per 8 cores as far as memory allows."""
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
