"""`dedupe` and `nearest` after a real kill."""

import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import run_job
from tests.support.mill import read_output
from tests.support.processes import has_ended, running, wait_until

ROWS = 20_000
STEPS = {"unique": {"dedupe": {}}, "top": {"nearest": {"queries": "unique", "corpus": "input", "k": 2}}}


@pytest.mark.slow
def test_a_kill_while_computing_or_writing_changes_no_table(mill, monkeypatch):
    generator = np.random.default_rng(0)
    texts = [" ".join(map(str, words)) for words in generator.integers(0, 5000, (ROWS // 2, 30))]
    columns = {"text": generator.choice(texts, ROWS), "vector": list(generator.normal(size=(ROWS, 32)))}
    pq.write_table(pa.table(columns), mill.folder / "rows.parquet")
    settings = {"steps": STEPS, "input": {"uri": "rows.parquet"}, "output": {"rows_per_part": 100}}
    calm, out = mill.folder / "calm", mill.folder / "out"
    run_job(mill.job(out="calm", **settings))
    job = mill.job(out="out", **settings)

    def kill_when(step, condition):
        with running(job) as process:
            wait_until(lambda: condition() or has_ended(process))
            process.kill()
            assert process.wait() == -signal.SIGKILL
        assert not (out / step / "_SUCCESS").exists() and not (out / "_SUCCESS").exists()

    def kill_twice(step, is_its_turn):
        # A step has a scratch folder from when it begins to compute.
        (scratch := mill.folder / f"tmp-{step}").mkdir()
        monkeypatch.setenv("TMPDIR", str(scratch))
        kill_when(step, lambda: is_its_turn() and any(scratch.glob("rowmill-scratch-*/locked")))
        kill_when(step, lambda: any(out.glob(f"{step}/data/part-*")))

    kill_twice("unique", lambda: True)
    kill_twice("top", (out / "unique/_SUCCESS").exists)
    assert mill.command("run", job).returncode == 0
    assert all(read_output(out / step) == read_output(calm / step) for step in STEPS)
    dropped, expected = (pq.read_table(folder / "unique/_rowmill/dropped.parquet") for folder in (out, calm))
    assert dropped == expected and len(dropped) == ROWS - len(set(columns["text"]))
