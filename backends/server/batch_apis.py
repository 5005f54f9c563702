"""The providers' Batch APIs behind one interface, through their own SDKs."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from itertools import count
from typing import IO, Any, ClassVar, Literal, NamedTuple, TypeVar

from loguru import logger

from rowmill.backends.server.configure import api_key
from rowmill.backends.server.endpoint import backoff, lacks_credit
from rowmill.backends.server.sdks import import_sdk, sdk_client
from rowmill.schemas.errors import JobError, RowmillError, RunError, describe
from rowmill.schemas.hardware import Server
from rowmill.schemas.secrets import hide_uri_secrets

Value = TypeVar("Value")
_PAGE = 100
# A batch's requests are read within its 24 hours.
_INPUT_SECONDS = 3 * 24 * 3600


class MissingError(JobError):
    """The provider has no such batch or file, or has it no longer."""


class QueueFullError(RunError):
    """The provider takes no further batch for now. Nothing was created."""


class LostReplyError(Exception):
    """The batch may have been created, or not."""


class LineOutcome(NamedTuple):
    """What became of one request. Only a `reply` was billed.

    `refused` is the request's own fault, `denied` the job's or the account's, and `failed` may not happen again.
    """

    custom_id: str
    kind: Literal["reply", "refused", "denied", "failed"]
    # The decoded reply, or else the reason as text.
    value: Any


class RemoteBatch(NamedTuple):
    """A batch as its provider shows it."""

    id: str
    created: float
    requests: int
    has_ended: bool
    # How many of its requests have a reply.
    replies: int
    # None where the provider keeps none.
    label: str | None = None
    # The ids of the files that hold its outcomes, where the provider uses files.
    files: tuple[str, ...] = ()
    # If it failed as a whole, and so cost nothing: each reason, with its request's position if it has one.
    faults: tuple[tuple[int | None, str], ...] = ()
    found_queue_full: bool = False


class BatchApi(ABC):
    """One provider's batches. Every call but `create` is safe to repeat, and is retried."""

    max_requests: ClassVar[int]
    max_bytes: ClassVar[int]

    def __init__(self, server: Server) -> None:
        self._server, self._sdk, self._key = server, import_sdk(server.api), api_key(server)
        self._client, self.name = sdk_client(server, server.urls[0]), hide_uri_secrets(server.urls[0])

    @staticmethod
    @abstractmethod
    def entry(custom_id: str, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """One request of a batch."""

    @abstractmethod
    def upload(self, lines: IO[bytes], label: str) -> Any:
        """Turn a file with an entry on each line into what `create` takes. It costs nothing."""

    def create(self, uploaded: Any, path: str, label: str) -> str:
        """Buy the batch, with one call, and return its id. After a RowmillError, it surely does not exist."""
        try:
            if not isinstance(batch_id := self._create(uploaded, path, label), str) or not batch_id:
                raise ValueError("the reply has no id")
            return batch_id
        except Exception as error:
            if _status(error) == 429 and not lacks_credit(429, str(error)):
                raise QueueFullError(self._describe(error)) from None
            if type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout"):
                raise self._unavailable(error) from None
            raise self._refusal(error) or LostReplyError(self._describe(error)) from None

    def get(self, batch_id: str) -> RemoteBatch:
        return self.retried(lambda: self._shown(self._batches.retrieve(batch_id)))

    def newest(self) -> list[RemoteBatch]:
        """The first page of the account's batches."""
        return self.retried(lambda: list(map(self._shown, self._batches.list(limit=_PAGE).data)))

    def since(self, created: float) -> tuple[list[RemoteBatch], float]:
        """The account's batches from that time on, and the time by the provider's clock before it listed them."""

        def listed() -> tuple[list[RemoteBatch], float]:
            now, reply = time.time(), self._batches.with_raw_response.list(limit=_PAGE)
            with suppress(KeyError, ValueError):
                now = parsedate_to_datetime(reply.headers["date"]).timestamp()
            batches, latest = [], 0.0
            for batch in map(self._shown, reply.parse()):
                if batch.created >= created:
                    batches.append(batch)
                elif batch.created < latest:  # The newest come first.
                    break
                latest = max(latest, batch.created)
            return batches, now

        return self.retried(listed)

    @abstractmethod
    def outcomes(self, batch: RemoteBatch) -> Generator[LineOutcome, None, None]:
        """An ended batch's outcomes, in any order. Read them within `retried`."""

    def first_id(self, batch: RemoteBatch) -> str:
        """The id of one of an ended batch's requests. No more of it is read, since it may be someone else's."""

        def first() -> str:
            with closing(self.outcomes(batch)) as outcomes:
                return next((outcome.custom_id for outcome in outcomes), None) or _raise(ValueError("it is empty"))

        return self.retried(first)

    def retried(self, call: Callable[[], Value]) -> Value:
        """Repeat a call while the provider fails, or its reply is cut short."""
        for failures in count(1):
            try:
                return call()
            except (RowmillError, OSError):
                raise
            except Exception as error:
                if refusal := self._refusal(error):
                    raise refusal from None
                if failures > self._server.retries:
                    raise self._unavailable(error) from None
                logger.warning("{}; trying again in {:.1f} s", self._describe(error), backoff(failures))
                time.sleep(backoff(failures))
        raise AssertionError

    def clean(self, text: Any) -> str:
        """A provider's words as one short line, without the key."""
        text = str(text).replace(self._key, "***") if self._key else str(text)
        return " ".join(text.encode(errors="replace").decode().split())[:300].rstrip(".")

    def close(self) -> None:
        self._client.close()

    @property
    @abstractmethod
    def _batches(self) -> Any: ...

    @abstractmethod
    def _create(self, uploaded: Any, path: str, label: str) -> Any: ...

    @abstractmethod
    def _shown(self, batch: Any) -> RemoteBatch: ...

    def _refusal(self, error: Exception) -> JobError | None:
        """The error to report, unless another try may help."""
        status, said = _status(error), self._describe(error)
        if isinstance(cause := error if isinstance(error, JobError) else error.__cause__, JobError):
            return cause
        if lacks_credit(status, str(error)):
            return JobError(
                f"hardware.server: {said}. The account has no credit or quota left. Add some, and run the command "
                "again: finished work is kept."
            )
        if status in (401, 403):
            return JobError(f"hardware.server.api_key_env: {said}. Name the variable that holds a valid key.")
        if status in (404, 405, 410):
            return MissingError(f"hardware.server.batch: {said}. Check the URL, and that it has a Batch API.")
        if 300 <= status < 500 and status not in (408, 409, 429, 499):
            return JobError(f"hardware.server.batch: {said}. Check the URL, the model's name and the job's settings.")
        return None

    def _unavailable(self, error: Exception) -> RunError:
        return RunError(f"{self._describe(error)}. Submitted batches are kept, and the same command resumes.")

    def _describe(self, error: Exception) -> str:
        if not (status := _status(error)):
            return f"{self.name} gave no whole reply ({self.clean(describe(error))})"
        return f"{self.name} answered {status}: {self.clean(_message_in(getattr(error, 'body', None)))}"


class OpenAiBatches(BatchApi):
    max_requests, max_bytes = 50_000, 190_000_000

    @staticmethod
    def entry(custom_id: str, path: str, body: dict[str, Any]) -> dict[str, Any]:
        return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{path}", "body": body}

    def upload(self, lines: IO[bytes], label: str) -> str:
        def send() -> str:
            lines.seek(0)
            expiry = {"anchor": "created_at", "seconds": _INPUT_SECONDS}
            file = self._client.files.create(
                file=(f"rowmill-{label}.jsonl", lines), purpose="batch", expires_after=expiry
            )
            return "" + file.id

        return self.retried(send)

    def outcomes(self, batch: RemoteBatch) -> Generator[LineOutcome, None, None]:
        for file in batch.files:
            with self._client.files.with_streaming_response.content(file) as reply:
                yield from map(self._outcome, _decoded_lines(reply.iter_bytes()))

    @property
    def _batches(self) -> Any:
        return self._client.batches

    def _create(self, uploaded: Any, path: str, label: str) -> Any:
        return self._batches.create(
            input_file_id=uploaded, endpoint=f"/v1/{path}", completion_window="24h", metadata={"rowmill": label}
        ).id

    def _shown(self, batch: Any) -> RemoteBatch:
        counts, files = batch.request_counts, tuple(filter(None, (batch.output_file_id, batch.error_file_id)))
        has_failed = batch.status == "failed" and not files
        errors = (batch.errors and batch.errors.data) or [] if has_failed else []
        faults = [(one.line - 1 if one.line else None, self.clean(one.message or one.code)) for one in errors]
        return RemoteBatch(
            id="" + batch.id,
            created=float(batch.created_at),
            requests=counts.total if counts else 0,
            has_ended=batch.status in ("completed", "failed", "expired", "cancelled"),
            replies=counts.completed if counts else 0,
            label=(batch.metadata or {}).get("rowmill", ""),
            files=files,
            faults=tuple(faults or [(None, "it gives no reason")] * has_failed),
            found_queue_full=any(one.code == "token_limit_exceeded" for one in errors),
        )

    def _outcome(self, line: dict[str, Any]) -> LineOutcome:
        custom_id, response = "" + line["custom_id"], line.get("response") or {}
        status, body = response.get("status_code"), response.get("body")
        if status == 200:
            return LineOutcome(custom_id, "reply", body)
        if status is None:
            return LineOutcome(custom_id, "failed", self.clean(_message_in(line.get("error"))))
        reason = f"the server answered {status}: {self.clean(_message_in(body))}"
        if status in (401, 403, 404) or lacks_credit(status, str(body)):
            return LineOutcome(custom_id, "denied", reason)
        return LineOutcome(custom_id, "failed" if status in (408, 409, 429) or status >= 500 else "refused", reason)


class AnthropicBatches(BatchApi):
    # A quarter of the provider's limit, since the SDK holds the whole batch in memory several times over.
    max_requests, max_bytes = 100_000, 64_000_000
    _KINDS: ClassVar[dict[str, Any]] = {"invalid_request_error": "refused", "request_too_large": "refused"}
    _KINDS |= dict.fromkeys(["authentication_error", "billing_error", "permission_error", "not_found_error"], "denied")

    @staticmethod
    def entry(custom_id: str, path: str, body: dict[str, Any]) -> dict[str, Any]:
        return {"custom_id": custom_id, "params": body}

    def upload(self, lines: IO[bytes], label: str) -> list[Any]:
        lines.seek(0)
        return list(map(json.loads, lines))

    def outcomes(self, batch: RemoteBatch) -> Generator[LineOutcome, None, None]:
        with closing(self._batches.results(batch.id)) as results:
            yield from map(self._outcome, _decoded_lines(results.http_response.iter_bytes()))

    @property
    def _batches(self) -> Any:
        return self._client.messages.batches

    def _create(self, uploaded: Any, path: str, label: str) -> Any:
        return self._batches.create(requests=uploaded).id

    def _shown(self, batch: Any) -> RemoteBatch:
        counts = batch.request_counts
        requests = counts.processing + counts.succeeded + counts.errored + counts.canceled + counts.expired
        has_ended = batch.processing_status == "ended"
        return RemoteBatch("" + batch.id, batch.created_at.timestamp(), requests, has_ended, counts.succeeded)

    def _refusal(self, error: Exception) -> JobError | None:
        # The SDK raises its base class, without a status, for a batch whose results have been archived.
        if type(error) is self._sdk.AnthropicError and "results_url" in str(error):
            return MissingError(f"hardware.server.batch: {self.name} no longer has the batch's results.")
        return super()._refusal(error)

    def _outcome(self, line: dict[str, Any]) -> LineOutcome:
        custom_id, result = "" + line["custom_id"], line["result"]
        if result["type"] == "succeeded":
            return LineOutcome(custom_id, "reply", result["message"])
        if result["type"] != "errored":
            return LineOutcome(custom_id, "failed", f"its batch was {self.clean(result['type'])}")
        error = result["error"].get("error") or result["error"]
        kind: Any = "denied" if lacks_credit(400, str(error)) else self._KINDS.get(error.get("type"), "failed")
        return LineOutcome(custom_id, kind, f"the server answered: {self.clean(_message_in(error))}")


BATCH_APIS: dict[str, type[BatchApi]] = {"openai": OpenAiBatches, "anthropic": AnthropicBatches}


def _decoded_lines(chunks: Iterator[bytes]) -> Iterator[Any]:
    """JSON Lines. The SDKs' readers also end a line at U+2028, which a reply may hold."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (json.loads(line) for line in lines if line.strip())
    if rest.strip():
        yield json.loads(rest)


def _status(error: Exception) -> int:
    return getattr(error, "status_code", None) or 0


def _message_in(said: Any) -> Any:
    for name in ("error", "message"):
        said = said.get(name, said) if isinstance(said, dict) else said
    return said or "it gives no reason"


def _raise(error: Exception) -> Any:
    raise error
