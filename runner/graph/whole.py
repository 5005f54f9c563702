"""The folder around the steps or combinations of a job: its record, its report and its `_SUCCESS`."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal

from rowmill.runner.graph.result import RunResult, located
from rowmill.runner.notices import as_data, merge_notices
from rowmill.runner.output.folder import MANIFEST, OVERVIEW, PLAN, REPORT, SUCCESS, OutputFolder
from rowmill.runner.output.local_paths import LocalPaths
from rowmill.runner.output.report import page
from rowmill.runner.output.status import label_of, members_of, named_metrics, read_status
from rowmill.schemas.digests import digest, file_digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job, redact
from rowmill.schemas.public import public_settings
from rowmill.schemas.stored import Member, Notice, Overview


def members_digest(folder: OutputFolder, members: Sequence[Member]) -> str:
    own = (folder.member(member.name) for member in members)
    return digest([file_digest(each.read(MANIFEST) or each.read(OVERVIEW) or b"") for each in own])


class Whole:
    def __init__(self, job: Job, kind: Literal["steps", "matrix"], members: Sequence[Member]) -> None:
        self.job, self.folder = job, OutputFolder(job.output.uri, job.output.storage_options)
        self._earlier, self._begun, self._clock = self.folder.overview(), False, time.monotonic()
        allows_int16 = not self._earlier or self._earlier.allows_int16
        self._overview = Overview(kind=kind, members=tuple(members), allows_int16=allows_int16)
        if self.folder.exists(PLAN) or (self._earlier and self._earlier.kind != kind):
            raise JobError(f"output.uri: {self.folder.name} holds another kind of job. Choose another folder.")
        if not self._earlier and self.folder.exists(SUCCESS):
            self.folder.check_unplanned()

    def begin(self) -> None:
        """Before any member changes."""
        if not self._begun:
            self._mark_unfinished()
        self._begun = True

    def _mark_unfinished(self) -> None:
        self.folder.remove(SUCCESS)
        self.folder.write_record(OVERVIEW, self._overview)

    def finish(self, errors: dict[str, str], files: Callable[[], dict[str, bytes]]) -> None:
        """`errors` are those of members that failed. `files` is not called if nothing has changed."""
        members = tuple(each.model_copy(update={"error": errors.get(each.name)}) for each in self._overview.members)
        self._overview = self._overview.model_copy(update={"members": members})
        final = self._overview.model_copy(update={"digest": members_digest(self.folder, members)})
        if not self._begun and final == self._earlier and self.folder.exists(SUCCESS) and self.folder.exists(REPORT):
            return
        self._mark_unfinished()
        for name, data in files().items():
            self.folder.write(name, data)
        self.folder.write_record(OVERVIEW, final)
        if not errors:
            self.folder.write(SUCCESS, b"")

    def report(self, jobs: Sequence[Job], title: str, **more: Any) -> dict[str, bytes]:
        """`jobs` are all that it holds."""
        members = []
        for name, found in members_of(read_status(self.folder)).items():
            inner = [each for each in members_of(found).values() if "rows" in each] or [found]
            own = {
                "name": name,
                "label": label_of(name, found["values"]),
                "error": found["error"],
                "notices": {},
                "metrics": [],
            }
            if not found["error"]:
                own |= inner[-1] | {
                    "metrics": found["metrics"],
                    "model": ", ".join(dict.fromkeys(each["model"] for each in inner)),
                }
                own |= {"rows_failed": sum(each["rows_failed"] for each in inner)}
            members.append(own)
        paths = LocalPaths({str(at): public_settings(job) for at, job in enumerate(jobs)})
        context = {
            "kind": self._overview.kind,
            "title": title,
            "members": members,
            "rows": [],
            "differences": [],
        } | more
        return {REPORT: paths.shorten(page("overview.html").render(context)).encode(errors="replace")}

    def result(self, results: dict[str, RunResult], unrated: Sequence[str] = (), **own: Any) -> RunResult:
        """The level is the lowest, but for those of `unrated`."""
        every = list(results.values())
        levels = [each.reproducibility for name, each in results.items() if name not in unrated]
        notices = ({code: Notice(**found) for code, found in each.notices.items()} for each in every)
        summed = ("rows", "rows_computed", "rows_reused", "rows_failed", "inference_seconds", "reasoning_tokens")
        fields: dict[str, Any] = {name: sum(getattr(each, name) for each in every) for name in summed} | {
            "output": redact(self.job, self.job.output.uri),
            "complete": not own.get("failures"),
            "ok": all(each.ok for each in every) and not own.get("failures"),
            "errors": dict(sum((Counter(each.errors) for each in every), Counter())),
            "seconds": time.monotonic() - self._clock,
            "reproducibility": min(levels or ["none"], key=["none", "batch", "row"].index),
            "fingerprint": digest([each.fingerprint for each in every]),
            "metrics": named_metrics({name: each.metrics for name, each in results.items()}),
            "workers": max((each.workers for each in every), default=0),
            "counters": dict(sum((Counter(each.counters) for each in every), Counter())),
            "notices": as_data(merge_notices(notices)),
        }
        return located(RunResult(**fields | own), self.folder)
