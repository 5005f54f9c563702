"""Checks and configures a job for a server. No file of the model is read: the server has the weights and tokenizer."""

import os
from importlib.metadata import version
from importlib.util import find_spec
from urllib.parse import urlsplit

from rowmill.backends.server.provider_checks import check_provider
from rowmill.backends.types.execution import Capabilities, ExecutionConfig
from rowmill.schemas.errors import JobError
from rowmill.schemas.fields import unless_auto
from rowmill.schemas.hardware import Server
from rowmill.schemas.job import Job
from rowmill.schemas.keys import leaves
from rowmill.schemas.stored import BatchLimits, Environment

CAPABILITIES = Capabilities(loads_model=False, takes_tokens=False, scores_tokens=False)
_LOCAL_MODEL_KEYS = {
    "model": {"subfolder", "tokenizer", "adapter", "dtype", "trust_remote_code"},
    "prompt": {"add_special_tokens", "max_tokens"},
    "task": {"pooling", "normalize", "image_column", "image_roots"},
    "sampling": {"filter_before_temperature"},
}


def check_settings(job: Job) -> None:
    if job.task.kind not in ("generate", "choose", "embed"):
        raise JobError(
            f"hardware.backend: a server can generate, choose and embed, but not {job.task.kind}. Use backend torch."
        )
    server = job.hardware.server
    assert server is not None
    changed = job.model_dump(include=_LOCAL_MODEL_KEYS, exclude_defaults=True)
    keys = [f"{section}.{key}" for section, section_keys in changed.items() for key in section_keys]
    keys += [key for key in ("xl_memory", "conditioning") if getattr(job, key)]
    keys += ["prompt.overflow"] if job.prompt.overflow.startswith("truncate") else []
    has_budget = getattr(job.sampling.reasoning, "budget", None) is not None
    keys += ["sampling.reasoning.budget"] * (has_budget and server.api != "anthropic")
    if keys:
        raise JobError(f"{keys[0]}: a server cannot be told that. Remove the key, or use backend torch.")
    check_provider(job, server)


def api_key(server: Server) -> str | None:
    """The key in the environment variable that `api_key_env` names, or None if the job names none."""
    if server.api_key_env is None:
        return None
    key = os.environ.get(server.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        # The setting may hold the key itself, by mistake, so it is not repeated.
        raise JobError(
            "hardware.server.api_key_env: no variable of that name holds a key. Export it, and give its name."
        )
    return key


def missing_sdk(api: str) -> JobError:
    return JobError(f"hardware.server.api: the package {api} is missing. Run: pip install 'rowmill[{api}]'")


def configure_execution(job: Job) -> ExecutionConfig:
    server = job.hardware.server
    assert server is not None
    api_key(server)
    if any("${oc.env:" in url or "***" in url for url in server.urls):
        raise JobError("hardware.server.urls: they held secrets, and were not stored. Add hardware.server.urls=URL.")
    if server.api_key_env and any("@" in urlsplit(url).netloc for url in server.urls):
        raise JobError("hardware.server.urls: a login there and api_key_env need the same header. Remove one of them.")
    for container, name, key in leaves(server.extra_body):
        if isinstance(container[name], str) and ("${oc.env:" in container[name] or container[name] == "***"):
            setting = ".".join(["hardware.server.extra_body", *key])
            raise JobError(f"{setting}: it held a secret, and was not stored. Add {setting}=VALUE.")
    if (server.batch or server.api == "anthropic") and not find_spec(server.api):
        raise missing_sdk(server.api)
    replicas = unless_auto(job.hardware.data_parallel, 1)
    return ExecutionConfig(
        task=job.task,
        backend="server",
        engine="server",
        kernels=None,
        window=None,
        level="none",
        dtype="float32",
        devices=("server",) * replicas,
        limits=BatchLimits(
            max_batch_rows=server.concurrency * len(server.urls),
            max_batch_tokens=0,
            threads=1,
            prefix_sharing=job.hardware.prefix_sharing,
        ),
        environment=Environment(processor="a server", versions={"rowmill": version("rowmill")}),
        server=server,
        sampling=job.sampling,
        chat_options=job.prompt.chat_options,
        share=replicas,
    )
