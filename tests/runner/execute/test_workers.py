"""Workers that die, hang or are interrupted, as real processes around an echoing back end."""

import os
import signal
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest

from rowmill.runner.execute.local import MODULES, LocalExecutor
from rowmill.schemas import RunError
from tests.support.faulty_worker import HANGS, KILLS, KILLS_ONCE, RAISES
from tests.support.processes import wait_until

slow = pytest.mark.slow
# Values of `min_rows_for_workers`.
UNDER_THE_PARENT, UNDER_A_WORKER = 20_000, 0
SETTINGS = {"out": "out", "prompt": {"tokens_column": "ids"}, "output": {"rows_per_part": 20}}


@pytest.fixture(params=[UNDER_THE_PARENT, pytest.param(UNDER_A_WORKER, marks=slow)], ids=["parent", "worker"])
def mill(request, faulty_mill, monkeypatch):
    monkeypatch.setattr(LocalExecutor, "min_rows_for_workers", request.param)
    return faulty_mill


def rows(count, token=5, at=None):
    return [{"ids": [token if at in (None, index) else 5, index]} for index in range(count)]


def computed(mill):
    return (mill.folder / "computed").stat().st_size if (mill.folder / "computed").exists() else 0


@pytest.mark.parametrize(("batching", "level"), [("packed", "row"), ("left_pad", "batch")])
def test_a_dead_worker_is_replaced_at_no_cost_to_the_level(mill, batching, level):
    run = mill.run(rows(60, KILLS_ONCE, at=27), hardware={"batching": batching, "data_parallel": 1}, **SETTINGS)
    assert run["out_token_ids"] == run["ids"]
    assert (run.result.counters["workers_lost"], run.result.reproducibility) == (1, level)
    assert computed(mill) == (60 if level == "row" else 67)


@pytest.mark.parametrize(
    ("mill", "token", "workers", "message"),
    [
        pytest.param(UNDER_A_WORKER, KILLS, 2, "worker_crashed: the worker was ended by SIGKILL", marks=slow),
        pytest.param(UNDER_A_WORKER, HANGS, 1, "worker_timeout", marks=slow),
        pytest.param(UNDER_THE_PARENT, RAISES, 1, "IndexError", marks=slow),
        (UNDER_THE_PARENT, HANGS, 1, "worker_timeout"),
    ],
    indirect=["mill"],
)
def test_a_row_that_always_stops_its_worker_becomes_a_row_error(mill, token, workers, message):
    settings = SETTINGS | {"hardware": {"data_parallel": workers, "worker_timeout": 1 if token == HANGS else 600}}
    run = mill.run(rows(60, token, at=27), **settings)
    assert [index for index, error in enumerate(run["out_error"]) if error] == [27]
    assert message in run["out_error"][27]
    assert mill.run(**settings).result.workers == 0
    (mill.folder / "mended").touch()
    again = mill.run(retry_errors=True, **settings)
    assert (again.result.rows_computed, again["out_token_ids"]) == (1, again["ids"])


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["every row", "loading"])
def test_a_job_whose_workers_keep_crashing_stops_early(mill, cause, log):
    if cause == "loading":
        (mill.folder / "cannot-load").touch()
    with pytest.raises(RunError, match="Workers keep failing"):
        mill.run(rows(300, KILLS), hardware={"data_parallel": 1}, **SETTINGS)
    assert sum("another takes over" in line for line in log) < 10
    assert not (mill.folder / "out/_SUCCESS").exists()


def start(job, seconds):
    script = (
        "import sys; from rowmill.runner import cli; from rowmill.runner.execute import local;"
        f"local.MODULES.update({MODULES!r});"
        f"local.LocalExecutor.min_rows_for_workers = {LocalExecutor.min_rows_for_workers};"
        "import tests.support.saving_worker; sys.exit(cli.main())"
    )
    return subprocess.Popen([sys.executable, "-c", script, "run", job], env=os.environ | {"SAVE_SECONDS": str(seconds)})


@pytest.mark.parametrize(
    ("mill", "sent", "batching", "kept"),
    [
        pytest.param(UNDER_A_WORKER, signal.SIGTERM, "left_pad", 30, marks=slow),
        pytest.param(UNDER_THE_PARENT, signal.SIGKILL, "packed", 33, marks=slow),
        (UNDER_THE_PARENT, signal.SIGINT, "packed", 33),
        pytest.param(UNDER_A_WORKER, signal.SIGTERM, "packed", 33, marks=slow),
        pytest.param(UNDER_A_WORKER, signal.SIGKILL, "packed", 33, marks=slow),
        pytest.param(UNDER_THE_PARENT, signal.SIGTERM, "packed", 33, marks=slow),
        pytest.param(UNDER_THE_PARENT, signal.SIGTERM, "left_pad", 30, marks=slow),
    ],
    indirect=["mill"],
)
def test_the_finished_rows_of_an_unfinished_shard_are_kept(mill, sent, batching, kept):
    hardware = {"batching": batching, "max_batch_rows": 5, "data_parallel": 1}
    settings = SETTINGS | {"output": {"rows_per_part": 200}, "hardware": hardware}
    save_seconds = 0.1 if sent == signal.SIGKILL else 600
    with start(mill.job(rows(200, HANGS, at=33), **settings), save_seconds) as process:
        try:
            wait_until(lambda: computed(mill) == 33)
            if sent == signal.SIGKILL:
                saved = mill.folder / "out/_rowmill/saved"
                wait_until(lambda: sum(pq.read_metadata(file).num_rows for file in saved.glob("*")) == 33)
            else:
                time.sleep(2)  # Nothing shows when the parent has taken the last result from its pipe.
        finally:
            process.send_signal(sent)
    assert process.returncode == {signal.SIGINT: 130, signal.SIGTERM: 143, signal.SIGKILL: -9}[sent]
    assert not list(mill.folder.glob("out/data/*"))
    (mill.folder / "mended").touch()
    run = mill.run(**settings)
    assert (run.result.rows_reused, run["out_token_ids"]) == (kept, run["ids"])
    assert run.result.reproducibility == {"packed": "row", "left_pad": "batch"}[batching]
