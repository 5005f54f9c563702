"""Two runs in one folder at once. There are no locks."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem

from rowmill.runner import open_output, run_job, verify_output
from rowmill.runner.output.folder import OutputFolder
from rowmill.schemas import RunError, load_job
from tests.support.hashing import id_rows
from tests.support.marks import slow
from tests.support.storage_faults import Bucket, Killed, Store

ROWS = id_rows(range(8))
# Runs the job that each line names, and answers with the exit status.
RUNNER = """
import contextlib, sys
from rowmill.runner.cli import main
from rowmill.runner.execute import EXECUTORS
from tests.support import hashing, mill
EXECUTORS["local"], mill.open_backend = mill.InlineExecutor, lambda *_: hashing.HashingBackend()
print("ready", flush=True)
for line in sys.stdin:
    with contextlib.redirect_stdout(sys.stderr):
        status = main(["run", *line.split()])
    print(status, flush=True)
"""


@pytest.mark.slow
def test_two_runs_of_one_job_of_steps_both_end_well(hashing_mill):
    mill = hashing_mill
    mill.write("tidy.py", "def tidy(row): return {'id': row['id'], 'ids': row['first_token_ids']}")
    steps = {
        "first": {},
        "tidy": {"python": "tidy.py:tidy", "id_column": "id"},
        "kept": {"sql": "select id, ids from tidy order by id", "id_column": "id"},
        "last": {},
    }
    job = mill.job(ROWS, "alone", input={"id_column": "id"}, output={"rows_per_part": 3}, steps=steps)
    expected, log = run_job(job).steps, mill.folder / "log"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    options["env"] = os.environ | {"PYTHONPATH": f"{Path(__file__).parents[3]}:{os.environ.get('PYTHONPATH', '')}"}
    with (
        log.open("a") as errors,
        subprocess.Popen([sys.executable, "-P", "-c", RUNNER], stderr=errors, **options) as first,
        subprocess.Popen([sys.executable, "-P", "-c", RUNNER], stderr=errors, **options) as second,
    ):
        assert [process.stdout.readline() for process in (first, second)] == ["ready\n"] * 2, log.read_text()
        for pair in range(10):
            out = mill.folder / f"out-{pair}"
            for process in (first, second):
                process.stdin.write(f"{job} output.uri={out}\n")
            assert [process.stdout.readline() for process in (first, second)] == ["0\n"] * 2, log.read_text()[-3000:]
            output = open_output(out)
            assert output.status["complete"], log.read_text()[-3000:]
            assert all(output[name].table() == step.table() for name, step in expected.items())
            assert verify_output(out, rows=0)["problems"] == []


def kill(*_):
    raise Killed


def just_before(monkeypatch, is_the_write, action):
    """Calls `action` before the first write for which `is_the_write(path, data)` holds."""
    write, actions = OutputFolder.write, [action]

    def delayed_write(folder, name, data, *fence):
        if actions and is_the_write(f"{folder.name}/{name}", data):
            actions.pop()()
        write(folder, name, data, *fence)

    monkeypatch.setattr(OutputFolder, "write", delayed_write)


@pytest.mark.parametrize("shape", [{"steps": {"first": {}, "last": {}}}, {"matrix": {"sampling.seed": [1, 2]}}])
def test_the_record_that_lands_last_is_of_the_members_as_they_are(hashing_mill, monkeypatch, shape):
    job, out = hashing_mill.job(ROWS, "out", **shape), hashing_mill.folder / "out"

    def compute_the_parts_again():
        for part in out.glob("*/data/*"):
            part.unlink()
        run_job(job)

    def is_final(path, data):
        return path.endswith("overview.json") and json.loads(data).get("digest")

    just_before(monkeypatch, is_final, compute_the_parts_again)
    assert run_job(job).complete and open_output(out).status["complete"]


def test_overtaken_steps_leave_no_success_over_the_other_runs_tables(hashing_mill, monkeypatch):
    out, steps = hashing_mill.folder / "out", {"first": {}, "last": {}}
    old, new = (load_job(hashing_mill.job(ROWS, "out", steps=steps, sampling={"seed": seed})) for seed in (1, 2))

    def begin_the_other():
        monkeypatch.setattr(hashing_mill.backend, "run", kill)
        with pytest.raises(Killed):
            run_job(new, overwrite=True)

    just_before(monkeypatch, lambda path, _: path == f"{out}/_SUCCESS", begin_the_other)
    with pytest.raises(RunError, match="Another run has replaced the plan"):
        run_job(old)
    assert not list(out.rglob("_SUCCESS"))


@pytest.mark.parametrize("kind", [slow(LocalFileSystem), Bucket])
@pytest.mark.parametrize("stalls_at", ["data/part-00000.parquet", "_rowmill/manifest.json", "_SUCCESS"])
@pytest.mark.parametrize("resumes_at", ["data/part-00001.parquet", "_SUCCESS", "the end"])
def test_an_overtaken_run_that_is_killed_leaves_no_success_over_another_plans_files(
    hashing_mill, monkeypatch, kind, stalls_at, resumes_at
):
    """The old run stalls in a write, after its last look at the plan. It lands the file if it can, and dies."""
    store, write = Store(kind, hashing_mill.folder), OutputFolder.write
    stalled, go_on, died = threading.Event(), threading.Event(), threading.Event()
    settings = {"output": {"rows_per_part": 4}}
    old, new = (load_job(hashing_mill.job(ROWS, store.uri, sampling={"seed": seed}, **settings)) for seed in (1, 2))
    expected = hashing_mill.run(ROWS, sampling={"seed": 2}, **settings).table
    successes = []

    def run_old():
        with suppress(Killed):
            run_job(old)

    def let_it_die():
        go_on.set()
        assert died.wait(60)
        successes.append("_SUCCESS" in store.files())

    def interleaved_write(folder, name, data, fence=None):
        def stalling_fence():
            if go_on.is_set():
                raise Killed
            if fence:
                fence()
            stalled.set()
            go_on.wait()

        if name == stalls_at and not stalled.is_set():
            try:
                write(folder, name, data, stalling_fence if fence else stalling_fence())
            finally:
                for method in ("write", "remove", "read"):
                    setattr(folder, method, kill)
                died.set()
            raise Killed
        if name == resumes_at and stalled.is_set() and not go_on.is_set():
            let_it_die()
        write(folder, name, data, fence)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFolder, "write", interleaved_write)
        (old_run := threading.Thread(target=run_old, daemon=True)).start()
        assert stalled.wait(60)
        run_job(new, overwrite=True)
        let_it_die()
        old_run.join()
    assert successes == [False] * (resumes_at != "the end") + [True]
    assert open_output(store.uri).status["complete"] and open_output(store.uri).table() == expected
