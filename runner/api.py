"""rowmill for programs and notebooks."""

import os
import threading
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import fsspec

from rowmill.runner.audit.compare import compare
from rowmill.runner.audit.dry_run import dry_run
from rowmill.runner.audit.verify import verify
from rowmill.runner.execute.pool import WarmPool
from rowmill.runner.execute.spool import scratch_folder
from rowmill.runner.graph import run_work
from rowmill.runner.graph.result import RunResult, indexed, located
from rowmill.runner.graph.stage import RunOptions
from rowmill.runner.graph.summary import relocate_results
from rowmill.runner.inputs.frames import index_of, write_frame
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.reader import OutputReader
from rowmill.runner.prompts.images import may_read_images, with_image_roots
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.layers import dict_layer
from rowmill.schemas.loader import Work, jobs_of, layer_of, with_each_job, work_of

AnyJob = Work | Mapping[str, Any] | str | os.PathLike[str]
InputSplit = str | os.PathLike[str]


def run_job(
    job: AnyJob,
    *,
    data: Any = None,
    overwrite: bool | Sequence[str] = False,
    retry_errors: bool = False,
    shard: tuple[int, int] | None = None,
    wait: bool = True,
) -> RunResult:
    """Run a job, a dict of its settings or the job file at a path. Work that an earlier run finished is kept.

    `data` takes the place of `input.uri`: a frame or a Series, an Arrow table, a Dataset, or a list of dicts, texts,
    chats or images. With it or with a dict, `output.uri` may be left out, and the results then stay in memory.
    `overwrite` allows replacing the results of other settings: everywhere, or in the steps that it lists and those
    that follow from them. `retry_errors` computes again the rows that failed for a reason other than their data.
    `shard=(i, n)` does only shard i of n, from 0. Raises `JobError` if the job or its input is wrong, and `RunError`
    if another try may help. Raises `BudgetError` when `budget.max_cost` is used up, and with `wait=False`,
    `PendingError` while a provider is at work on the job's batches.
    """
    return _run(job, data, _options(overwrite, retry_errors=retry_errors, shard=shard, wait=wait))


class Engine:
    """Keeps a model loaded from one job to the next, until it is closed. It runs one job at a time."""

    def __init__(self) -> None:
        self._warm_pool, self._lock = WarmPool(), threading.Lock()
        weakref.finalize(self, self._warm_pool.close)

    def run(
        self, job: AnyJob, *, data: Any = None, overwrite: bool | Sequence[str] = False, retry_errors: bool = False
    ) -> RunResult:
        """Run a job as `run_job` does, on the replicas that are loaded."""
        with self._lock:
            return _run(job, data, _options(overwrite, retry_errors=retry_errors, warm_pool=self._warm_pool))

    def close(self) -> None:
        """Free the model's memory. A later job loads it again."""
        with self._lock:
            self._warm_pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def plan_job(
    job: AnyJob, *, data: Any = None, overwrite: bool | Sequence[str] = False, measure: bool = False
) -> dict[str, Any]:
    """Check a job and write nothing. Returns what `rowmill plan --json` prints."""
    with _completed(job, data) as (work, _):
        return dry_run(work, _options(overwrite), measure)


def open_output(uri: InputSplit, storage_options: dict[str, Any] | None = None) -> OutputReader:
    """An output folder: `.table()`, `.grades()`, `.status` and `.metrics`. Raises `JobError` if it is none."""
    folder = OutputFolder(os.fspath(uri), storage_options)
    if not folder.overview():
        folder.require_plan()
    return OutputReader(folder)


def verify_output(
    uri: InputSplit,
    overrides: Sequence[str] = (),
    *,
    rows: int = 32,
    seed: int | None = None,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Check every part, and compute `rows` rows again. Returns what `rowmill verify --json` prints; see its `ok`."""
    return verify(OutputFolder(os.fspath(uri), storage_options), rows, seed, overrides)


def compare_outputs(
    first: InputSplit | Sequence[InputSplit], *others: InputSplit, storage_options: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Compare each of the others with the first. Returns what `rowmill compare --json` prints."""
    uris = [first, *others] if isinstance(first, str | os.PathLike) else [*first, *others]
    if len(uris) < 2:
        raise JobError("compare_outputs: it needs two outputs or more. Name another.")
    return compare([OutputFolder(os.fspath(uri), storage_options) for uri in uris])


def _options(overwrite: bool | Sequence[str], **more: Any) -> RunOptions:
    if isinstance(overwrite, Sequence):
        return RunOptions(overwrite_only=(overwrite,) if isinstance(overwrite, str) else tuple(overwrite), **more)
    return RunOptions(overwrite=bool(overwrite), **more)


def _run(job: AnyJob, data: Any, options: RunOptions) -> RunResult:
    with _completed(job, data) as (work, temporary):
        if temporary:
            _refuse_batches(work)
        result = run_work(work, options)
        return indexed(_in_memory(result, temporary) if temporary else result, work, index_of(data))


def _refuse_batches(work: Work) -> None:
    if any(job.hardware.server and job.hardware.server.batch for job in jobs_of(work)):
        raise JobError("output.uri: hardware.server.batch needs a folder, to find its batches again. Give one.")


@contextmanager
def _completed(job: AnyJob, data: Any) -> Iterator[tuple[Work, Path | None]]:
    """The job with its data as its input, and its output folder if that is a temporary one."""
    if data is None and not isinstance(job, Mapping):
        yield (job if isinstance(job, Work) else work_of(layer_of(job))), None
        return
    with scratch_folder() as scratch:
        given = {} if data is None else {"uri": (str(write_frame(data, scratch)),), "storage_options": {}}
        if isinstance(job, Job):
            yield _reading_images_here(job.model_copy(update={"input": job.input.model_copy(update=given)})), None
            return
        if isinstance(job, Work):
            raise JobError("data: these steps or combinations have their input already. Give the job's path or dict.")
        layer = layer_of(job)
        output = layer.values.get("output", {})
        temporary = scratch / "out" if isinstance(output, dict) and "uri" not in output else None
        layer.update(dict_layer({"input": given} | ({"output": {"uri": temporary}} if temporary else {})))
        yield work_of(layer) if data is None else with_each_job(work_of(layer), _reading_images_here), temporary


def _reading_images_here(job: Job) -> Job:
    """Allow images under the current folder: a frame has no folder for the paths in its cells to start from."""
    return with_image_roots(job, [str(Path.cwd())]) if may_read_images(job) else job


def _in_memory(result: RunResult, temporary: Path) -> RunResult:
    """Move a temporary output into memory, where its files stay for as long as a result points to them."""
    memory, root = fsspec.filesystem("memory"), f"memory://rowmill-{uuid.uuid4().hex}"
    memory.pipe(
        {f"{root}/{path.relative_to(temporary)}": path.read_bytes() for path in temporary.rglob("*") if path.is_file()}
    )
    outer = OutputFolder(root)
    weakref.finalize(outer, memory.rm, root, recursive=True)
    if result.combinations:
        relocate_results(outer)

    def moved(original: RunResult, folder: OutputFolder) -> RunResult:
        steps, combinations = (
            {name: moved(member, folder.member(name)) for name, member in members.items()}
            for members in (original.steps, original.combinations)
        )
        return located(replace(original, output=folder.name, steps=steps, combinations=combinations), folder)

    return moved(result, outer)
