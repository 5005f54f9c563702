"""The folder around a job's steps or combinations: its record, its report and its `_SUCCESS`."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

from rowmill.runner.graph.removed import StoredInput, inputs_of, withdraw_after_new_input
from rowmill.runner.graph.result import RunResult, located
from rowmill.runner.notices import as_data, merge_notices
from rowmill.runner.output.folder import MATRIX_RESULTS, OVERVIEW, PLAN, REPORT, SUCCESS, OutputFolder
from rowmill.runner.output.head import Row
from rowmill.runner.output.matrix_report import MatrixSummary, ValueLabels, matrix_sections
from rowmill.runner.output.report import LocalPaths, page
from rowmill.runner.output.status import members_of, named_metrics, read_status
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError, RowmillError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.public import public_settings
from rowmill.schemas.stored import LEVELS, Member, Notice, Overview


class OverviewFolder:
    """The outer folder of steps or a matrix, during one run. `job` has the input and output of the whole file."""

    def __init__(
        self, job: Job, kind: Literal["steps", "matrix"], members: Sequence[Member], over: tuple[str, ...] = ()
    ) -> None:
        self.job, self.folder = job, OutputFolder(job.output.uri, job.output.storage_options)
        earlier, self.has_begun, self._clock = self.folder.overview(), False, time.monotonic()
        self._record = Overview(
            kind=kind, members=tuple(members), over=over, allows_int16=not earlier or earlier.allows_int16
        )
        self._inputs_before: set[StoredInput] = set()
        if self.folder.exists(PLAN) or (earlier and earlier.kind != kind):
            raise JobError(f"output.uri: {self.folder.name} holds another kind of job. Choose another folder.")
        if not earlier and self.folder.exists(SUCCESS):
            self.folder.check_unplanned()

    def begin(self) -> None:
        """Withdraw `_SUCCESS` and the summaries of the members. Call it before any member changes."""
        if not self.has_begun:
            self._inputs_before |= inputs_of(self.folder, [member.name for member in self._record.members])
        for name in (SUCCESS, REPORT, *[MATRIX_RESULTS] * (self._record.kind == "matrix")):
            self.folder.remove(name)
        self.folder.write_record(OVERVIEW, self._record)
        self.has_begun = True

    def note_failure(self, name: str, error: str) -> None:
        """Record the error of a member that ends the run, for `status`. A failure to write must not hide that error."""
        with suppress(RowmillError):
            self.folder.write_record(OVERVIEW, self._with_errors({name: error}))

    def finish(self, errors: dict[str, str], files: Callable[[], dict[str, bytes]]) -> None:
        """Write `files()` and the record, unless nothing has changed. `errors` are those of the members that failed."""
        folder, self._record = self.folder, self._with_errors(errors)
        written = None
        # Another run of the job may commit a member, and write its own record, before this one's lands.
        while (final := self._record.model_copy(update={"digest": folder.members_digest(self._record)})) != written:
            if final == folder.overview() and folder.exists(SUCCESS) and folder.exists(REPORT):
                return
            self.begin()
            finished = [member.name for member in final.members if not member.error]
            withdraw_after_new_input(folder, finished, self._inputs_before)
            for name, data in files().items():
                folder.write(name, data)
            folder.write_record(OVERVIEW, written := final)
        if not errors:
            folder.write(SUCCESS, b"")

    def _with_errors(self, errors: dict[str, str]) -> Overview:
        members = tuple(member.model_copy(update={"error": errors.get(member.name)}) for member in self._record.members)
        return self._record.model_copy(update={"members": members})

    def report(
        self, jobs: Sequence[Job], title: str, rows: Sequence[Row] = (), summary: MatrixSummary | None = None
    ) -> dict[str, bytes]:
        """The report, by its file name. `jobs` are all that the folder holds. `rows` are the last step's."""
        paths = LocalPaths({str(at): public_settings(job) for at, job in enumerate(jobs)})
        values = {member.name: member.values for member in self._record.members}
        labels = ValueLabels(list(values.values()), paths.shorten)
        members = []
        whole = read_status(self.folder)
        for name, status in members_of(whole).items():
            tables = [step for step in members_of(status).values() if "rows" in step] or [status]
            member: dict[str, Any] = {
                "name": name,
                "label": labels.of(values.get(name, {})) or name,
                "notices": {},
                "metrics": [],
            }
            if not status["error"]:
                member |= tables[-1] | {
                    "metrics": status["metrics"],
                    "model": ", ".join(dict.fromkeys(table["model"] for table in tables)),
                    "rows_failed": sum(table["rows_failed"] for table in tables),
                }
            members.append(member | {"error": status["error"]})
        matrix = summary and matrix_sections(summary, labels)
        context = {"kind": self._record.kind, "title": title, "members": members, "rows": rows, "matrix": matrix}
        context["spending"] = whole.get("spending")
        return {
            REPORT: paths.shorten(page("overview.html").render(context, short=paths.shorten)).encode(errors="replace")
        }

    def result(self, results: dict[str, RunResult], unrated: Sequence[str] = (), **overrides: Any) -> RunResult:
        """The sum of the members' results. Its level is the lowest of those that are not `unrated`."""
        members, has_failures = list(results.values()), bool(overrides.get("failures"))
        levels = [result.reproducibility for name, result in results.items() if name not in unrated]
        notices = ({code: Notice(**fields) for code, fields in member.notices.items()} for member in members)
        summed = ("rows", "rows_computed", "rows_reused", "rows_failed", "inference_seconds", "reasoning_tokens")
        fields: dict[str, Any] = {name: sum(getattr(member, name) for member in members) for name in summed} | {
            "output": redact(self.job, self.job.output.uri),
            "complete": not has_failures,
            "ok": all(member.ok for member in members) and not has_failures,
            "errors": dict(sum((Counter(member.errors) for member in members), Counter())),
            "seconds": time.monotonic() - self._clock,
            "reproducibility": next((level for level in LEVELS if level in levels), "none"),
            "fingerprint": digest([member.fingerprint for member in members]),
            "metrics": named_metrics({name: result.metrics for name, result in results.items()}),
            "workers": max((member.workers for member in members), default=0),
            "counters": dict(sum((Counter(member.counters) for member in members), Counter())),
            "notices": as_data(merge_notices(notices)),
        }
        return located(RunResult(**fields | overrides), self.folder)
