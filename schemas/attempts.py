"""`errors.fallback`: from a job and its entries to the ordinary job of each attempt."""

from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from rowmill.schemas.errors import JobError
from rowmill.schemas.explain import explain
from rowmill.schemas.fields import as_list
from rowmill.schemas.job import Job
from rowmill.schemas.keys import FALLBACK, FALLBACK_SECTIONS, Key
from rowmill.schemas.layers import Layer, Origin
from rowmill.schemas.secrets import without_credentials

# The keys of `model` that mean nothing to a server, or something else.
_OF_ONE_BACKEND = ("revision", "dtype", "quantize", "trust_remote_code")


def attempt_jobs(job: Job, layer: Layer | None = None) -> list[Job]:
    """The job without its fallback, and then under each entry's settings. Raises JobError if an entry is wrong.

    `layer` tells where the job's keys were written, for messages.
    """
    layer = layer or Layer({}, {(): Origin("the job", "")})
    plain = job.model_copy(update={"errors": job.errors.model_copy(update={"fallback": ()})})
    entries = enumerate(job.errors.fallback)
    return [plain, *(_changed(plain, entry.changes, layer, (*FALLBACK, str(at))) for at, entry in entries)]


def _changed(job: Job, changes: dict[str, Any], layer: Layer, key: Key) -> Job:
    def wrong(inner: Key, reason: str) -> JobError:
        # An item of a list has no line of its own, but every entry has a `when`.
        label = layer.origin_of(key + (inner or ("when",))).label
        return JobError(f"{label}: {'.'.join(key + inner)}: {reason}.")

    merged = Layer(_inherited(job, changes))
    merged.update(Layer(changes).copy())
    try:
        checked = Job.model_validate(dict(job) | merged.values)
    except ValidationError as error:
        raise JobError(explain(error, layer, key)) from None
    sections = {name: getattr(checked, name) for name in FALLBACK_SECTIONS}
    if checked.sampling.n != job.sampling.n:
        raise wrong(("sampling", "n"), "it is the same for all attempts, since each replaces single samples. Remove it")
    if all(section.model_dump() == getattr(job, name).model_dump() for name, section in sections.items()):
        raise wrong((), "it changes no setting, so its rows would fail again. Change one, or remove the entry")
    old, new = job.hardware.server, checked.hardware.server
    is_other = old and new and (old.model or job.model.uri) != (new.model or checked.model.uri)
    if old and new and old.price and "price" not in _server_in(changes) and (is_other or _is_elsewhere(job, changes)):
        reason = "the job's price is that of another model or host. Give this one's, or null for none"
        raise wrong(("hardware", "server", "price"), reason)
    return job.model_copy(update=sections)


def _inherited(job: Job, changes: dict[str, Any]) -> dict[str, Any]:
    """The job's settings that an entry's `changes` are laid over: all but those that they make meaningless."""
    values = {name: getattr(job, name).model_dump(mode="json", exclude_unset=True) for name in FALLBACK_SECTIONS}
    server, backend = values["hardware"].get("server") or {}, changes.get("hardware", {}).get("backend", "")
    if changes.get("model", {}).get("uri", job.model.uri) != job.model.uri:
        values["model"] = {key: value for key, value in values["model"].items() if key not in ("revision", "subfolder")}
        server.pop("model", None)
    if "price" in _server_in(changes):
        server.pop("price", None)  # One model's price for cached tokens is not another's.
    if _is_elsewhere(job, changes):
        server.pop("api_key_env", None)  # A key goes only to the hosts that it was given for.
        if "extra_body" in server:
            server["extra_body"] = without_credentials(server["extra_body"], None)
    if _server_in(changes).get("api", api := server.get("api", "openai")) != api:
        server.pop("extra_body", None)
    if backend != "" and (backend == "server") != (job.hardware.backend == "server"):
        values["prompt"].pop("max_tokens", None)  # A server's tokens are not counted here.
        values["hardware"] = {}
        values["model"] = {key: value for key, value in values["model"].items() if key not in _OF_ONE_BACKEND}
    return values


def _server_in(changes: dict[str, Any]) -> dict[str, Any]:
    server = changes.get("hardware", {}).get("server")
    return server if isinstance(server, dict) else {}


def _is_elsewhere(job: Job, changes: dict[str, Any]) -> bool:
    """Whether an entry names a server that is at none of the job's own hosts and ports."""
    urls = _server_in(changes).get("urls") or []
    known = {_origin(url) for url in job.hardware.server.urls} if job.hardware.server else set()
    return not known.issuperset(
        _origin(str(url)) for url in (urls.values() if isinstance(urls, dict) else as_list(urls))
    )


def _origin(url: str) -> tuple[str, str]:
    try:
        return urlsplit(url)[:2]
    except ValueError:  # The section's own check refuses it.
        return "", url
