"""A kill or an error at every storage call in turn, the parent's and the workers'."""

import io
import random
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

from rowmill.backends.types.results import EngineOutput
from rowmill.runner import run_job
from rowmill.runner.execute import EXECUTORS, worker
from rowmill.schemas import RunError, load_job
from tests.support.hashing import id_rows
from tests.support.processes import wait_until
from tests.support.storage_faults import (
    CALLS,
    WRITES,
    Bucket,
    Killed,
    RepeatingSaboteur,
    Saboteur,
    Store,
    UnavailableError,
    WorkerKilled,
    full_disk,
)
from tests.support.thread_workers import ThreadExecutor

OLD, NEW = id_rows(range(1, 7)), id_rows(range(7))
TIDY = "def tidy(row): return {'id': row['id'], 'ids': row['first_token_ids']}"
SQL = {"sql": "select id, ids from tidy order by id", "id_column": "id"}
# Each with the number of tables that a model writes.
SHAPES = {
    "a job": ({"output": {"rows_per_part": 3}}, 1),
    "steps": (
        {"steps": {"first": {}, "tidy": {"python": "tidy.py:tidy", "id_column": "id"}, "kept": SQL, "last": {}}},
        2,
    ),
    "a matrix": ({"matrix": {"sampling.seed": [1, 2]}, "metrics": [{"kind": "mean", "column": "out_logprob"}]}, 2),
}
# By shape, storage, workers, what the folder holds, and fault. `make test` samples the calls of the first list.
SAMPLED = [
    ("a job", LocalFileSystem, 0, "a table", "error"),
    ("a job", Bucket, 0, "nothing", "kill"),
    ("a job", Bucket, 2, "a table", "error"),
    ("a job", LocalFileSystem, 2, "a table", "lost worker"),
    ("steps", Bucket, 0, "a table", "passing errors"),
    ("a matrix", Bucket, 0, "a table", "kill"),
    ("a matrix", LocalFileSystem, 0, "a table", "passing errors"),
]
OTHERS = [
    ("steps", LocalFileSystem, 0, "a table", "kill"),
    ("a job", LocalFileSystem, 0, "nothing", "kill"),
    ("a job", LocalFileSystem, 0, "a table", "kill"),
    ("a job", Bucket, 0, "a table", "kill"),
    ("a job", Bucket, 0, "a table", "error"),
    ("steps", Bucket, 0, "nothing", "kill"),
    ("steps", LocalFileSystem, 0, "a table", "full disk"),
    ("a matrix", LocalFileSystem, 0, "nothing", "kill"),
    ("a matrix", LocalFileSystem, 0, "a table", "full disk"),
]
# More than the calls of one write, which would otherwise fail again and again.
PERIOD = 20


def tables_in(files):
    """What a reader meets, by folder. It fails on a partial file."""
    parts = {}
    for name in sorted(name for name in files if "/data/" in f"/{name}"):
        parts.setdefault(name.rpartition("data/")[0], []).append(pq.read_table(io.BytesIO(files[name])))
    return {folder: pa.concat_tables(tables) for folder, tables in parts.items()}


def sweep(mill, monkeypatch, shape, kind, workers, before, fault, stride):
    """Runs the job with a fault at every `stride`-th call, and then again without. Returns the number of calls."""
    if workers:
        monkeypatch.setitem(EXECUTORS, "local", ThreadExecutor)
    store, generator, (sections, model_tables) = Store(kind, mill.folder), random.Random(0), SHAPES[shape]
    mill.write("tidy.py", TIDY)
    settings = {"input": {"id_column": "id"}, "hardware": {"data_parallel": workers or 1}, **sections}
    if before != "nothing":
        run_job(mill.job(OLD, store.uri, **settings))
    start, job = store.files(), load_job(mill.job(NEW, store.uri, **settings))
    store.restore({})
    run_job(job)
    old, new = tables_in(start), tables_in(store.files())
    # A graph makes hundreds of calls, and a kill at a read leaves what a kill before the next write does.
    counted = CALLS if shape == "a job" else ["pipe_file"] if fault == "full disk" else WRITES
    for at in count(generator.randrange(stride), stride):
        store.restore(start)
        passing, after = [UnavailableError(), ConnectionResetError()], generator.random() < 0.5
        errors = {"kill": [Killed()], "lost worker": [WorkerKilled()], "full disk": [full_disk()]}
        error = generator.choice((errors | {"passing errors": passing, "error": [*passing, full_disk()]})[fault])
        saboteur = Saboteur(at, error, after, counted)
        if fault == "passing errors":
            saboteur = RepeatingSaboteur(at, error, after, PERIOD)
        with saboteur.attacking(kind):
            try:
                has_ended = run_job(job).complete
            except (Killed, RunError):
                has_ended = False
        if not saboteur.fired:
            return at
        assert has_ended or error not in passing, "a passing fault must be retried"
        assert has_ended or fault != "lost worker", "another must take over"
        tables = tables_in(files := store.files())
        for whole in (name.removesuffix("_SUCCESS") for name in files if name.endswith("_SUCCESS")):
            inside = [folder for folder in new if folder.startswith(whole)]
            assert any(all(tables[name] == right.get(name) for name in inside) for right in (old, new)), (at, whole)
        mill.take_prompts()
        assert run_job(job).complete and tables_in(store.files()) == new, at
        kept = sum(len(table) for table in tables.values() if any("logprob" in name for name in table.column_names))
        assert len(mill.take_prompts()) <= (model_tables * len(NEW) - kept if before == "nothing" else model_tables), at
    return None


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "kind", "workers", "before", "fault"), SAMPLED + OTHERS)
def test_no_row_is_lost_or_doubled_at_any_call(hashing_mill, monkeypatch, shape, kind, workers, before, fault):
    least = {"passing errors": PERIOD, "full disk": 15}.get(fault, 31)
    assert sweep(hashing_mill, monkeypatch, shape, kind, workers, before, fault, stride=1) >= least


@pytest.mark.parametrize(("shape", "kind", "workers", "before", "fault"), SAMPLED)
def test_no_row_is_lost_or_doubled_at_some_calls(hashing_mill, monkeypatch, shape, kind, workers, before, fault):
    stride = PERIOD if fault == "passing errors" else 37 if shape == "steps" else 19
    assert sweep(hashing_mill, monkeypatch, shape, kind, workers, before, fault, stride) >= stride


def test_finished_rows_are_saved_while_their_part_is_under_way(hashing_mill, monkeypatch):
    saved, run = hashing_mill.folder / "out/_rowmill/saved", hashing_mill.backend.run

    def pausing_run(groups):
        (output,) = run(groups)
        yield EngineOutput(output.results[:3])
        wait_until(lambda: sum(pq.read_metadata(file).num_rows for file in saved.glob("*")) == 3, seconds=20)
        yield EngineOutput(output.results[3:])

    monkeypatch.setattr(worker, "SAVE_SECONDS", 0)
    monkeypatch.setattr(hashing_mill.backend, "run", pausing_run)
    assert hashing_mill.run(NEW, "out").result.rows_computed == len(NEW) and not list(saved.glob("*"))


def test_a_full_disk_is_named(hashing_mill, monkeypatch, log):
    def full(*_):
        raise full_disk()

    monkeypatch.setattr(LocalFileSystem, "pipe_file", full)
    with pytest.raises(RunError, match=r"No space left on device.*make room"):
        hashing_mill.run(NEW)
    assert any('failed with "No space left on device"' in line for line in log)
