"""Turns requests into the lines of a batch, and stored replies into their results."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from rowmill.backends.model.sources import served_name
from rowmill.backends.server.apis import api_of
from rowmill.backends.server.batch_apis import BATCH_APIS
from rowmill.backends.server.protocol import SingleRequest
from rowmill.backends.types.requests import Bundle, Request
from rowmill.backends.types.results import Bundled, Failure, Result, Usage, usage_of
from rowmill.backends.wrappers.bundles import unbundle
from rowmill.runner.execute.assignment import Assignment
from rowmill.runner.output.batch_store import OutcomeIndex, StoredOutcome
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import RowError, RunError, describe


class BatchLine(NamedTuple):
    """One request as a batch holds it."""

    data: bytes
    max_usage: Usage


def single_requests(request: Request) -> Iterator[tuple[str, SingleRequest]]:
    """The requests of one result each that a request is sent as, with the key under which each reply is stored."""
    for member in unbundle(request):
        for key in member.keys:
            yield digest(request.key, key) if isinstance(request, Bundle) else key, member.only({key})  # type: ignore[misc]


class BatchAnswers:
    """What the batches of a job's fingerprint have come to, as of when this was made."""

    def __init__(self, assignment: Assignment) -> None:
        folder, server = assignment.batches, assignment.execution.server
        assert folder is not None and server is not None
        self._execution, self._server, self._api = assignment.execution, server, api_of(server)
        self._model, self._batch_api = served_name(assignment.builder.binding.job), BATCH_APIS[server.api]
        self._replies = OutcomeIndex(folder, assignment.plan.fingerprint.id, "replies")
        self._failures = OutcomeIndex(folder, assignment.plan.fingerprint.id, "failures")

    def unsettled(self, requests: dict[str, SingleRequest]) -> dict[str, SingleRequest]:
        """Those that have no reply, and have not failed too often."""
        keys = list(requests)
        is_open = (self._replies.counts(keys) == 0) & (self._failures.counts(keys) <= self._server.retries)
        return {key: requests[key] for key, wanted in zip(keys, is_open, strict=True) if wanted}

    def path(self, request: SingleRequest) -> str:
        return self._api.path(request)

    def line(self, request: SingleRequest, custom_id: str) -> BatchLine:
        """Raises RowError for a request that no batch can hold."""
        path, body = self._api.path(request), self._api.body(request, self._model, self._execution)
        data = json.dumps(self._batch_api.entry(custom_id, path, body), separators=(",", ":")).encode() + b"\n"
        if len(data) > self._batch_api.max_bytes:
            raise RowError("server_refused", f"its request has {len(data):,} bytes, too many for a batch. Shorten it.")
        return BatchLine(data, replace(self._api.max_usage(body), is_batch=True))

    def answer(self, requests: list[Request]) -> tuple[list[tuple[Result, int]], list[Request]]:
        """The results that batches give, with their replies' ids, and the requests that are left: none with `batch`."""
        singles = {key: single for request in requests for key, single in single_requests(request)}
        found: dict[str, Result] = {}
        digests: dict[str, str] = {}
        for one in self._replies.find(list(singles)):
            found[one.key], digests[one.key] = self._result(singles[one.key], one), digest(one.key, one.text)
        if self._server.batch:
            found |= self._failed({key: single for key, single in singles.items() if key not in found})
        results: list[Result] = []
        left: list[Request] = []
        for request in requests:
            members = [found.get(key) for key, _ in single_requests(request)]
            known = {member.key: member for member in members if member}
            if not isinstance(request, Bundle):
                results += known.values()
                left += [] if all(members) else [request.only(set(request.keys) - known.keys())]
            elif not all(members):
                left.append(request)
            elif failures := [member for member in known.values() if isinstance(member, Failure)]:
                results.append(replace(failures[0], key=request.key, usage=usage_of(Bundled(request.key, known))))
            else:
                results.append(Bundled(request.key, known))
            if isinstance(request, Bundle):
                digests[request.key] = digest([digests.get(key) for key, _ in single_requests(request)])
        # Every worker that reads a stored reply gives it the same id. A request that no batch answered has no cost.
        return [(result, int(digests.get(result.key, "0")[:15], 16)) for result in results], left

    def close(self) -> None:
        self._replies.close()
        self._failures.close()

    def _result(self, request: SingleRequest, outcome: StoredOutcome) -> Result:
        (key,) = request.keys
        if not outcome.is_reply:
            return Failure(key, f"server_refused: {outcome.text}.")
        reply = json.loads(outcome.text)
        try:
            result = self._api.result(request, reply)
        except ValueError as error:
            text = f"server_error: the server's reply cannot be read ({describe(error)}). Change the prompt."
            result = Failure(key, text, usage=self._api.usage(reply))
        return replace(result, usage=result.usage and replace(result.usage, is_batch=True))

    def _failed(self, requests: dict[str, SingleRequest]) -> dict[str, Result]:
        reasons, results = {one.key: one.text for one in self._failures.find(list(requests))}, dict[str, Result]()
        for key, request in requests.items():
            if key in reasons:
                error = f"server_error: no batch answered this row: {reasons[key]}. --retry-errors tries again."
                results[key] = Failure(request.keys[0], error, retryable=True)
                continue
            try:
                self.line(request, "x" * 64)
            except RowError as refusal:
                results[key] = Failure(request.keys[0], str(refusal))
            else:
                raise RunError("A row has changed since the batches were submitted. Run the command again.")
        return results
