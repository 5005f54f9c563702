"""Workers that own their shards, as real processes around an echoing back end."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import fsspec
import psutil
import pytest

from rowmill.runner import run_job
from rowmill.runner.audit.dry_run import dry_run
from rowmill.runner.execute import shard_scheduler
from rowmill.runner.execute.local import LocalExecutor
from rowmill.runner.inputs.splits import SplitReader
from rowmill.runner.output.folder import OutputFolder
from rowmill.schemas import load_job
from tests.support.faulty_worker import HANGS
from tests.support.processes import has_ended, wait_until

SETTINGS = {"out": "out", "prompt": {"tokens_column": "ids"}, "output": {"rows_per_part": 10}}
ROWS = [{"ids": [5, index]} for index in range(40)]


@pytest.fixture
def mill(faulty_mill, monkeypatch):
    monkeypatch.setattr(LocalExecutor, "min_rows_for_workers", 0)
    return faulty_mill


def test_the_parent_neither_reads_a_shard_nor_writes_a_part(mill, monkeypatch):
    written, write = [], OutputFolder.write
    monkeypatch.setattr(OutputFolder, "write", lambda *call: written.append(call[1]) or write(*call))
    job = load_job(mill.job(ROWS, hardware={"data_parallel": 2}, **SETTINGS))
    planned = dry_run(job)["workers"]
    monkeypatch.delattr(SplitReader, "batches")
    result = run_job(job)
    assert (result.rows_computed, result.workers, planned) == (40, 2, 2)
    assert "_SUCCESS" in written and not [name for name in written if name.startswith("data/")]


@pytest.mark.slow
def test_the_plan_names_no_worker_that_would_have_no_work(mill):
    job = load_job(mill.job(ROWS[:5], hardware={"data_parallel": 2}, **SETTINGS))
    planned = dry_run(job)
    assert "1 x 1 threads" in planned["route"]
    assert planned["workers"] == run_job(job).workers == 1


@pytest.mark.parametrize("sent", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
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


def test_a_replica_does_not_wait_for_the_planners_libraries():
    script = "import sys, rowmill.runner.execute.replica; print(*{'pyarrow', 'jinja2'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split() == []


@pytest.mark.slow
def test_storage_that_only_the_parent_sees_is_read_there(mill, log):
    uri = f"memory://{mill.folder.name}/rows.jsonl"
    fsspec.filesystem("memory").pipe_file(uri, mill.write_rows(ROWS).read_bytes())
    run = mill.run(input={"uri": uri}, **SETTINGS)
    assert run["out_token_ids"] == [row["ids"] for row in ROWS]
    assert any("This process reads and writes all rows" in line for line in log)
