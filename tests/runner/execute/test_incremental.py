"""Changed input, other folders, shares of one job, and runs that overlap."""

import gc
import json
import random
import threading
import weakref

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import run_job
from rowmill.runner.audit.verify import verify
from rowmill.runner.execute import worker
from rowmill.runner.execute.part_builder import PartBuilder
from rowmill.runner.inputs.splits import SplitReader
from rowmill.runner.output.folder import OutputFolder
from rowmill.schemas import JobError, RunError
from tests.support.marks import slow
from tests.support.mill import read_output
from tests.support.processes import part_stamps
from tests.support.texts import prompts

ROWS = [{"id": index, "prompt": f"{index} {text}"} for index, text in enumerate(prompts(20, longest=5))]
PARTS = {"output": {"rows_per_part": 4}}
SAMPLED = PARTS | {"input": {"id_column": "id"}, "sampling": {"temperature": 1, "n": 2}}
FRESH = {"id": 99, "prompt": "fresh bread"}


@pytest.mark.parametrize(
    ("changed", "new"),
    [
        slow([FRESH, *ROWS], 1),
        slow([*ROWS, FRESH], 1),
        ([*ROWS[:7], FRESH, *ROWS[8:]], 1),
        slow(ROWS[2:], 0),
        (random.Random(0).sample(ROWS, 20), 0),
    ],
    ids=["inserted", "appended", "edited", "removed", "reordered"],
)
@pytest.mark.parametrize("settings", [pytest.param(PARTS, marks=pytest.mark.slow), SAMPLED], ids=["greedy", "sampled"])
def test_only_new_rows_are_computed(mill, settings, changed, new):
    mill.run(ROWS, "out", **settings)
    again = mill.run(changed, "out", **settings)
    assert again.result.rows_computed == new * (2 if settings is SAMPLED else 1)
    assert again.table == mill.run(changed, **settings).table
    assert not list(again.folder.glob("_rowmill/saved/*"))


def test_a_rerun_that_would_shrink_the_table_is_refused(mill):
    first = mill.run(ROWS, "out", **PARTS)
    with pytest.raises(JobError, match="max_removed_fraction"):
        mill.run(ROWS, "out", input={"limit": 5}, **PARTS)
    assert mill.run(ROWS, "out", **PARTS).table == first.table
    assert mill.run(ROWS, "out", input={"limit": 5}, overwrite=True, **PARTS).table == first.table[:5]


def test_reuse_from(mill, log):
    monday = mill.run(ROWS, "monday")
    mill.run(ROWS, "other", sampling={"ignore_eos": True})
    before = part_stamps(monday.folder)
    tuesday = mill.run([FRESH, *ROWS], "tuesday", output={"reuse_from": ["sunday", "other", "monday"], "prefix": "x_"})
    assert (tuesday.result.rows_computed, tuesday["x_text"][1:]) == (1, monday["out_text"])
    assert part_stamps(monday.folder) == before
    assert any("holds no results" in line for line in log) and any("ignore_eos was true" in line for line in log)


def after_the_first_part(monkeypatch, action):
    publish, done = worker.publish, []

    def publish_and_act(*arguments):
        publish(*arguments)
        if not done:
            done.append(True)
            action()

    monkeypatch.setattr(worker, "publish", publish_and_act)


def test_an_input_that_changes_during_a_run(mill, monkeypatch):
    changed = [*ROWS[:-1], FRESH]
    after_the_first_part(monkeypatch, lambda: mill.write_rows(changed))
    with pytest.raises(RunError, match="changed while the job was reading it"):
        mill.run(ROWS, "out", **PARTS)
    assert not (mill.folder / "out/_SUCCESS").exists()
    assert mill.run(changed, "out", **PARTS).table == mill.run(changed).table


@pytest.mark.parametrize("name", ["empty.csv", "empty.parquet", "empty.jsonl"])
def test_an_input_without_rows_gives_an_empty_typed_table(mill, name):
    (mill.folder / "empty.csv").write_text("prompt\n")
    (mill.folder / "empty.jsonl").touch()
    pq.write_table(pa.schema({"prompt": pa.string()}).empty_table(), mill.folder / "empty.parquet")
    run, full = mill.run(input={"uri": name}, metrics=[{"kind": "mean", "column": "out_logprob"}]), mill.run(["a"])
    assert (len(run.table), run.result.ok, run.result.workers) == (0, True, 0)
    assert run.table.schema == (full.table.drop_columns("prompt") if "jsonl" in name else full.table).schema
    assert verify(str(run.folder), 5, 0, [])["ok"]


def test_one_jobs_output_is_the_next_jobs_input(mill):
    first = mill.run(ROWS, "first", **PARTS)
    settings = {"input": {"uri": "first"}, "prompt": {"template": "{{ out_text }}?"}, "output": {"prefix": "next_"}}
    assert mill.run(**settings)["out_text"] == first["out_text"]
    (first.folder / "_SUCCESS").unlink()
    with pytest.raises(JobError, match="has not finished"):
        mill.run(**settings)


@pytest.mark.parametrize("batching", ["packed", "left_pad"])
def test_the_last_share_completes_the_table(mill, batching):
    settings = SAMPLED | {"hardware": {"batching": batching}}
    shares = [mill.run(ROWS, "out", shard=(index, 3), **settings) for index in (2, 0)]
    assert [(run.result.complete, run.result.ok, run.result.rows) for run in shares] == [
        (False, True, 8),
        (False, True, 16),
    ]
    assert not (mill.folder / "out/_SUCCESS").exists()
    last = mill.run(ROWS, "out", shard=(1, 3), **settings)
    assert (last.result.complete, last.result.rows_computed) == (True, 16)
    assert last.table == mill.run(ROWS, **settings).table
    assert mill.run(ROWS, "out", shard=(8, 9), **settings).result.complete


@pytest.mark.slow
def test_shares_reuse_each_others_rows_after_an_insertion(mill):
    mill.run(ROWS, "out", **PARTS)
    runs = [mill.run([FRESH, *ROWS], "out", shard=(index, 2), **PARTS) for index in (0, 1)]
    assert [run.result.rows_computed for run in runs] == [1, 0]
    assert runs[1].table == mill.run([FRESH, *ROWS]).table


@pytest.mark.slow
def test_a_share_never_replaces_an_unfinished_plan_or_reads_the_clock(mill):
    mill.run(ROWS, "out", shard=(0, 2), **PARTS)
    with pytest.raises(JobError, match="never replaces"):
        mill.run([*ROWS, FRESH], "out", shard=(1, 2), overwrite=True, **PARTS)
    with pytest.raises(JobError, match=r"its own \$\{now\}"):
        mill.run(ROWS, "out-${now:%Y}", shard=(0, 2))
    assert mill.command("run", mill.job(ROWS), "--shard", "2/2").returncode == 2


@pytest.mark.parametrize("moment", ["between parts", "during an upload"])
def test_an_overtaken_run_leaves_no_wrong_table_under_success(mill, monkeypatch, moment):
    newer = {"sampling": {"max_new_tokens": 2}, **PARTS}
    expected, write, started = mill.run(ROWS, **newer).table, OutputFolder._write_and_move, []

    def overtake():
        started.append(True)
        run_job(mill.job(ROWS, "out", **newer), overwrite=True)

    def slow_write(self, path, data, fence):
        if "/out/data/" in path and not started:
            overtake()
        write(self, path, data, fence)

    if moment == "between parts":
        after_the_first_part(monkeypatch, overtake)
    else:
        monkeypatch.setattr(OutputFolder, "_write_and_move", slow_write)
    with pytest.raises(RunError, match="Another run has replaced the plan"):
        mill.run(ROWS, "out", **PARTS)
    assert (mill.folder / "out/_SUCCESS").exists() and read_output(mill.folder / "out") == expected
    assert mill.run(ROWS, "out", **newer).table == expected


def test_a_part_that_lands_during_the_commit_withdraws_success(mill, monkeypatch):
    stale = (mill.run(ROWS, sampling={"max_new_tokens": 2}, **PARTS).folder / "data/part-00001.parquet").read_bytes()
    write = OutputFolder.write

    def write_late(self, name, *arguments):
        if name == "_SUCCESS":
            (mill.folder / "out/data/part-00001.parquet").write_bytes(stale)
        write(self, name, *arguments)

    monkeypatch.setattr(OutputFolder, "write", write_late)
    with pytest.raises(RunError, match="replaced during the run"):
        mill.run(ROWS, "out", **PARTS)
    assert not (mill.folder / "out/_SUCCESS").exists()


def test_two_runs_of_one_plan_both_succeed(mill, monkeypatch):
    after_the_first_part(monkeypatch, lambda: run_job(mill.folder / "job.yaml"))
    assert mill.run(ROWS, "out", **PARTS).table == mill.run(ROWS).table
    assert json.loads((mill.folder / "out/_rowmill/manifest.json").read_text())["rows"] == 20


def test_other_libraries_read_the_table(mill, tmp_path):
    import datasets
    import duckdb
    import pandas
    import polars

    data = str(mill.run([*ROWS, {"id": 50}], **SAMPLED).folder / "data")
    counts = [
        len(pandas.read_parquet(data)),
        len(polars.read_parquet(data)),
        len(duckdb.read_parquet(f"{data}/*").fetchall()),
        len(datasets.Dataset.from_parquet(f"{data}/*", cache_dir=str(tmp_path / "cache"))),
    ]
    assert counts == [42] * 4


def test_reading_and_uploading_overlap_with_computing(mill, monkeypatch):
    publish, accept, read = worker.publish, worker.Worker._accept, SplitReader.batches
    second_read, later_result, overlaps = threading.Event(), threading.Event(), []

    def noted_batches(self, split):
        if split.index == 1:
            second_read.set()
        return read(self, split)

    def noted_accept(self, output):
        if not overlaps:  # The first report comes before the engine has asked for a second shard.
            overlaps.append(second_read.wait(20))
        if any(shard == 2 for shard, _ in output.results):
            later_result.set()
        accept(self, output)

    def slow_publish(*arguments):
        overlaps.append(later_result.wait(20))
        publish(*arguments)

    monkeypatch.setattr(SplitReader, "batches", noted_batches)
    monkeypatch.setattr(worker.Worker, "_accept", noted_accept)
    monkeypatch.setattr(worker, "publish", slow_publish)
    mill.run(ROWS, hardware={"max_batch_rows": 1}, **PARTS)
    assert overlaps == [True] * 6


def test_a_published_part_frees_its_rows_without_a_collection(hashing_mill, monkeypatch):
    pieces, add, alive = weakref.WeakSet(), PartBuilder.add, []

    def noted_add(self, piece):
        pieces.add(piece)
        alive.append(len(pieces))
        add(self, piece)

    monkeypatch.setattr(PartBuilder, "add", noted_add)
    gc.disable()
    try:
        rows = [{"ids": [3, row]} for row in range(40)]
        hashing_mill.run(rows, prompt={"tokens_column": "ids"}, output={"rows_per_part": 1})
    finally:
        gc.enable()
    assert len(alive) == 40 and max(alive) < 12
