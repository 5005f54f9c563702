"""A matrix: one graph for each combination, and the steps that they share."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from loguru import logger

from rowmill.runner.execute import executor_of
from rowmill.runner.graph.graph import JobGraph
from rowmill.runner.graph.overview import OverviewFolder
from rowmill.runner.graph.purchase import await_change
from rowmill.runner.graph.result import RunResult
from rowmill.runner.graph.stage import RunOptions, redacted
from rowmill.runner.graph.summary import results_table, summarise
from rowmill.runner.output.folder import MATRIX_RESULTS, OutputFolder
from rowmill.runner.output.rows import matrix_results
from rowmill.runner.output.status import label_of
from rowmill.runner.plan.binding import bind
from rowmill.runner.plan.model import resolve_model
from rowmill.runner.tasks.defaults import is_for_anthropic
from rowmill.schemas.attempts import attempt_jobs
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import BudgetError, ClaimError, JobError, PendingError, RowmillError
from rowmill.schemas.job import Job
from rowmill.schemas.loader import jobs_of
from rowmill.schemas.matrix import Combination, Matrix
from rowmill.schemas.public import public_settings
from rowmill.schemas.retries import pauses
from rowmill.schemas.steps import Step, TableJob
from rowmill.schemas.stored import Member


def run_matrix(matrix: Matrix, options: RunOptions) -> RunResult:
    """Run every combination. One that fails stops no other; the last error is raised only if all fail."""
    combinations = matrix.combinations
    overview = matrix_overview(matrix, options)
    graphs: dict[str, JobGraph] = {}
    done: dict[str, RunResult] = {}
    failed: dict[str, RowmillError] = {}

    def begin_matrix(running: str = "") -> None:
        """Before the first write, withdraw every table that this run will change or has failed to."""
        if not overview.has_begun:
            overview.begin()
            for graph in (graph for name, graph in graphs.items() if name not in done and name != running):
                if outdated := graph.outdated(graph.steps.values()):
                    graph.withdraw(outdated)
            for folder in (overview.folder.member(name) for name in failed if name not in graphs):
                for step in folder.subfolders():
                    folder.member(step).mark_stale()

    for combination in combinations:
        before_write = partial(lambda name, _: begin_matrix(name), combination.name)
        try:
            graphs[combination.name] = JobGraph.of(
                combination.work, replace(options, before_write=before_write, wait=False)
            )
        except RowmillError as error:
            failed[combination.name] = error
    shared = share_steps(overview.folder, graphs)
    numbered, pause = list(enumerate(_by_model(combinations), 1)), pauses()
    first_with_error: dict[str, int] = {}
    # Each round submits or collects the batches of all combinations, so that the provider works on them together.
    while numbered:
        for number, combination in numbered:
            name = combination.name
            logger.info("Combination {} of {}: {}", number, len(combinations), label_of(name, combination.values))
            try:
                if name in graphs:
                    failed.pop(name, None)
                    done[name] = graphs[name].run()
            except ClaimError:
                raise
            except RowmillError as error:
                failed[name] = error
            if name in failed and not isinstance(failed[name], PendingError):
                first = first_with_error.setdefault(str(failed[name]), number)
                if done or number < len(combinations):  # Or else it is raised below.
                    logger.error("{}", failed[name] if first == number else f"It fails as combination {first} did")
            shared.forget(name)
        if not (pending := sum(isinstance(error, PendingError) for error in failed.values())):
            break
        message = f"The provider is at work on the batches of {pending:,} of {len(combinations):,} combinations"
        if not options.wait:
            raise PendingError(f"{message}. Run the command again to collect the results.")
        logger.info("{}. They go on if this is interrupted, and the same command resumes", message)
        assert options.payer is not None
        await_change(options.payer, [step.job for graph in graphs.values() for step in graph.steps.values()], pause)
        # A batch that ends may free the money that another combination lacked.
        numbered = [one for one in numbered if isinstance(failed.get(one[1].name), PendingError | BudgetError)]
    if not done:
        last, label = failed[combination.name], label_of(combination.name, combination.values)
        raise last if len(first_with_error) == 1 else type(last)(f"Every combination failed. With {label}: {last}")
    finished = [combination for combination in combinations if combination.name in done]
    # A combination that ended before an earlier one may be charged for replies that this one now holds too.
    for name in (combination.name for combination in finished if graphs[combination.name].is_mischarged()):
        done[name] = graphs[name].run()

    def files() -> dict[str, bytes]:
        summary = summarise(matrix, graphs, done)
        pq.write_table(results_table(matrix, summary.entries), sink := pa.BufferOutputStream())
        title = "Matrix of " + ", ".join(combinations[0].values)
        report = overview.report(jobs_of(matrix), title, summary=summary)
        return {MATRIX_RESULTS: sink.getvalue().to_pybytes()} | report

    if failed:
        begin_matrix()
    overview.finish({name: str(error) for name, error in failed.items()}, files)
    results = {combination.name: done[combination.name] for combination in finished}
    failures = {name: {"error": str(error), "exit_status": error.exit_status} for name, error in failed.items()}
    averages = matrix_results(overview.folder) if matrix.over else None
    return overview.result(
        results, combinations=results, failures=failures, averages=averages.to_pylist() if averages else []
    )


def matrix_overview(matrix: Matrix, options: RunOptions) -> OverviewFolder:
    """The matrix's folder. Refuses a matrix over seeds in which nothing samples: its runs would seem to agree."""
    for key in (key for key in matrix.combinations[0].values if key.endswith("sampling.seed")):
        seeds = {combination.values[key] for combination in matrix.combinations}
        attempts = (attempt for job in jobs_of(matrix) for attempt in attempt_jobs(job))
        if len(seeds) > 1 and not any(_may_sample(job, options) for job in attempts):
            raise JobError(
                f"matrix.{key}: nothing samples, so every seed would give the same rows. "
                "Set sampling.temperature above 0, or take the seeds out of the matrix."
            )
    members = [Member(name=combination.name, values=combination.values) for combination in matrix.combinations]
    return OverviewFolder(matrix.whole, "matrix", members, matrix.over)


def combination_graphs(matrix: Matrix, folder: OutputFolder, options: RunOptions) -> dict[str, JobGraph]:
    """Each combination's graph, by name, able to reuse the steps of the others in the matrix's `folder`."""
    graphs = {combination.name: JobGraph.of(combination.work, options) for combination in matrix.combinations}
    share_steps(folder, graphs)
    return graphs


def share_steps(folder: OutputFolder, graphs: dict[str, JobGraph]) -> "SharedSteps":
    """Let combinations that agree up to a step reuse one another's rows of that step.

    `folder` is the matrix's. Combinations that the matrix no longer lists count too.
    """
    shared = SharedSteps(folder, list(dict.fromkeys([*graphs, *folder.subfolders()])))
    for at, (name, graph) in enumerate(graphs.items()):
        graph.shared_folders, graph.earlier = partial(shared.folders, name, graph), [*graphs.values()][:at]
    return shared


class SharedSteps:
    """An index of the finished steps of the `combinations` in a matrix's `folder`, read as they are asked for."""

    def __init__(self, folder: OutputFolder, combinations: list[str]) -> None:
        self._folder, self._combinations = folder, combinations
        self._signatures: defaultdict[str, dict[str, str | None]] = defaultdict(dict)

    def forget(self, combination: str) -> None:
        """Call it when a combination's folders may have changed."""
        self._signatures.pop(combination, None)

    def folders(self, combination: str, graph: JobGraph, step: Step, fingerprint: str) -> list[OutputFolder]:
        """The folder of `step` in one other combination, where it is finished and all that leads to it is the same."""
        self.forget(combination)
        earlier = [(source, self._stored(combination, source)) for source in graph.lineage(step)[:-1]]
        wanted = [(step, step_signature(step, fingerprint, public_settings(step.job))), *earlier]
        for other in self._combinations:
            if other != combination and all(self._stored(other, one) == signature for one, signature in wanted):
                return [self._folder.member(f"{other}/{step.name}")]
        return []

    def _stored(self, combination: str, step: Step) -> str | None:
        """The signature of a combination's finished step."""
        if step.name not in (known := self._signatures[combination]):
            folder = self._folder.member(f"{combination}/{step.name}")
            manifest = folder.readable_manifest()
            known[step.name] = step_signature(step, manifest.fingerprint.id, manifest.job) if manifest else None
        return known[step.name]


def step_signature(step: Step, fingerprint: str, settings: dict[str, Any]) -> str:
    """A digest that is equal for steps that do the same work, if their sources do. `settings` are as stored."""
    # The rest of a step's input follows from its source, or is filled in when it runs.
    selection = {key: settings["input"].get(key) for key in ("where", "limit", "chunk", *["uri"] * (not step.source))}
    return digest(fingerprint, settings["hardware"], selection)


def _may_sample(job: Job, options: RunOptions) -> bool:
    if isinstance(job, TableJob) or job.task.kind != "generate":
        return False
    if is_for_anthropic(job):
        return True
    if job.input.format == "openai_batch" or not job.sampling.is_left_to_model:
        return job.input.format == "openai_batch" or not job.sampling.is_greedy
    earlier = OutputFolder(job.output.uri, job.output.storage_options).plan()
    if earlier and earlier.model.chat and earlier.model.chat.sampling:
        return True
    with closing(executor_of(job, options.warm_pool)) as executor, redacted(job):
        chat = resolve_model(bind(job, pa.schema([]), has_rows=False), executor, None).pin.chat
        return bool(chat and chat.sampling)


def _by_model(combinations: tuple[Combination, ...]) -> list[Combination]:
    """The combinations, with those of the same models next to one another, so that each model is loaded once."""
    groups: dict[str, list[Combination]] = {}
    for combination in combinations:
        loaded = [job.model_dump_json(include={"model", "hardware", "xl_memory"}) for job in jobs_of(combination.work)]
        groups.setdefault("".join(loaded), []).append(combination)
    return [combination for group in groups.values() for combination in group]
