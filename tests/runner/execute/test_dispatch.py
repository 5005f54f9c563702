"""Workers that own their shards, as real processes around an echoing back end."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import fsspec
import psutil
import pytest

from rowmill.runner import run_job
from rowmill.runner.audit.dry_run import dry_run
from rowmill.runner.execute import shard_scheduler
from rowmill.runner.execute.local import MODULES, LocalExecutor
from rowmill.runner.inputs.splits import SplitReader
from rowmill.runner.output.folder import OutputFolder
from rowmill.schemas import load_job
from tests.support.faulty_worker import HANGS
from tests.support.processes import has_ended, wait_until

SETTINGS = {"out": "out", "prompt": {"tokens_column": "ids"}, "output": {"rows_per_part": 10}}
ROWS = [{"ids": [5, index]} for index in range(40)]


@pytest.fixture
def mill(spawning_mill, monkeypatch):
    monkeypatch.setattr(LocalExecutor, "min_rows_for_workers", 0)
    monkeypatch.setitem(MODULES, "replica", "tests.support.faulty_worker")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    monkeypatch.setenv("FAULTY_WORKER_FOLDER", str(spawning_mill.folder))
    return spawning_mill


def test_the_parent_neither_reads_a_shard_nor_writes_a_part(mill, monkeypatch):
    written, write = [], OutputFolder.write
    monkeypatch.setattr(OutputFolder, "write", lambda *given: written.append(given[1]) or write(*given))
    job = load_job(mill.job(ROWS, hardware={"data_parallel": 2}, **SETTINGS))
    planned = dry_run(job)["workers"]
    monkeypatch.delattr(SplitReader, "batches")
    result = run_job(job)
    assert (result.rows_computed, result.workers, planned) == (40, 2, 2)
    assert "_SUCCESS" in written and not [name for name in written if name.startswith("data/")]


def test_the_plan_names_no_worker_that_would_have_no_work(mill):
    job = load_job(mill.job(ROWS[:5], hardware={"data_parallel": 2}, **SETTINGS))
    found = dry_run(job)
    assert "1 x 1 threads" in found["route"]
    assert found["workers"] == run_job(job).workers == 1


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_worker_is_replaced_and_its_replica_ends(mill, monkeypatch, sent):
    monkeypatch.setattr(shard_scheduler, "MIN_SILENCE_SECONDS", 0)
    timeout, before, family = 8 if sent == signal.SIGSTOP else 600, set(psutil.Process().children()), []

    def lose():
        wait_until(lambda: len(list(mill.folder.glob("out/data/*"))) == 2)
        (worker,) = set(psutil.Process().children()) - before
        family.extend([worker, *worker.children()])
        (mill.folder / "mended").touch()
        with suppress(psutil.NoSuchProcess):
            os.kill(worker.pid, sent)

    threading.Thread(target=lose, daemon=True).start()
    rows = [*ROWS[:25], {"ids": [HANGS]}, *ROWS[26:]]
    run = mill.run(rows, hardware={"data_parallel": 1, "worker_timeout": timeout}, **SETTINGS)
    assert (run["out_token_ids"], run.result.counters["workers_lost"]) == (run["ids"], 1)
    assert len(family) == 2
    wait_until(lambda: all(map(has_ended, family)), 10)


def test_storage_that_only_the_parent_sees_is_read_there(mill, log):
    uri = f"memory://{mill.folder.name}/rows.jsonl"
    fsspec.filesystem("memory").pipe_file(uri, mill.write_rows(ROWS).read_bytes())
    run = mill.run(input={"uri": uri}, **SETTINGS)
    assert run["out_token_ids"] == [row["ids"] for row in ROWS]
    assert any("This process reads and writes all rows" in line for line in log)
