import json
import pickle
import subprocess
import sys
import tempfile
from dataclasses import asdict

import datasets
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pytest
from jupyter_client.manager import start_new_kernel

from rowmill.runner import Engine, open_output, plan_job, run_job
from rowmill.runner.execute.local import LocalExecutor
from rowmill.schemas import JobError
from tests.support.marks import slow

ROWS = [{"q": "the mill", "n": 1}, {"q": "a wheel", "n": 2}]
FRAMES = {
    "pandas": lambda: pd.DataFrame([{"q": "", "n": 0}, *ROWS]).iloc[[1, 2]],
    "polars": lambda: pl.DataFrame(ROWS),
    "dataset": lambda: datasets.Dataset.from_list(ROWS[::-1]).select([1, 0]),
    "arrow": lambda: pa.Table.from_pylist(ROWS),
    "columns": lambda: pa.Table.from_pylist(ROWS).to_pydict(),
    "dicts": lambda: iter(ROWS),
}


def job_of(mill, **sections):
    job = {"model": {"uri": mill.model}, "prompt": {"column": "q"}, "hardware": {"threads": 1, "accelerator": "cpu"}}
    return job | ({} if "task" in sections else {"sampling": {"max_new_tokens": 8}}) | sections


@pytest.mark.parametrize("frame", FRAMES)
def test_a_frame_gives_what_its_file_gives_and_leaves_nothing_on_disk(mill, monkeypatch, frame):
    expected = mill.run(ROWS, prompt={"column": "q"}).table.to_pylist()
    (scratch := mill.folder / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(scratch)
    result = run_job(job_of(mill), data=FRAMES[frame]())
    assert result.table().to_pylist() == expected and not any(scratch.iterdir())
    assert json.dumps(asdict(result)) and pickle.loads(pickle.dumps(result)) == result


def test_data_with_an_output_is_reused_and_steps_stay_in_memory(mill):
    job = job_of(mill, output={"uri": mill.folder / "out"}, metrics=[{"kind": "mean", "column": "n"}])
    assert plan_job(job, data=ROWS)["input_rows"] == 2
    assert [run_job(job, data=rows).rows_computed for rows in (ROWS[:1], ROWS)] == [1, 1]
    output = open_output(mill.folder / "out")
    assert (output.status["complete"], output.metrics[0]["value"], len(output.table())) == (True, 1.5, 2)
    first = run_job(job_of(mill, steps={"a": {}, "b": {"sql": "select n from a"}}), data=ROWS).steps["a"]
    assert first.table()["a_text"] == output.table()["out_text"]


@pytest.mark.parametrize(
    ("sections", "data", "message"),
    [
        ({}, None, "input.uri: it is required"),
        ({}, "rows.csv", "Give a file as input.uri"),
        ({}, 5, "Arrow cannot read it"),
        ({"sampling": {"temprature": 1}}, ROWS, "Did you mean 'temperature'"),
        ({"params": {"measure": len}}, ROWS, "params.measure: only a step's `python`"),
    ],
)
def test_mistakes(mill, sections, data, message):
    with pytest.raises(JobError, match=message):
        run_job(job_of(mill, **sections), data=data)


@pytest.mark.parametrize(
    ("fewest", "is_lost"), [(20_000, False), slow(20_000, True), slow(0, True)], ids=["kept", "replica", "worker"]
)
def test_an_engine_keeps_its_model_across_tasks_and_outlives_a_lost_one(
    spawning_mill, monkeypatch, log, fewest, is_lost
):
    def processes():
        return set(psutil.Process().children()) - before

    monkeypatch.setattr(LocalExecutor, "min_rows_for_workers", fewest)
    before, generate = set(psutil.Process().children()), job_of(spawning_mill)
    choose = job_of(spawning_mill, task={"kind": "choose", "choices": ["a", "b"]})
    with Engine() as engine:
        tables = [engine.run(job, data=ROWS).table() for job in (generate, choose, generate)]
        assert tables[0] == tables[2] and sum(line.startswith("Loaded the model") for line in log) == 1
        (kept,) = processes()
        if is_lost:
            kept.kill()
        assert engine.run(choose, data=ROWS).table() == tables[1]
    assert not processes()


def script_of(mill):
    job = json.dumps(job_of(mill), default=str)
    return f"from rowmill.runner import run_job\nprint(run_job({job}, data={ROWS}).table().num_rows)"


@pytest.mark.slow
def test_a_script_needs_no_main_guard(spawning_mill):
    script = spawning_mill.write("script.py", script_of(spawning_mill))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout) == (0, "2\n") and "2/2 rows" in done.stderr


@pytest.mark.slow
def test_a_notebook_shows_a_bar(spawning_mill):
    manager, client = start_new_kernel(cwd=spawning_mill.folder)
    messages = []
    try:
        reply = client.execute_interactive(script_of(spawning_mill), timeout=600, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    bars = [each["content"]["data"]["text/html"] for each in messages if each["msg_type"] == "update_display_data"]
    assert reply["content"]["status"] == "ok" and bars[-1].startswith('<progress value="2" max="2">')
