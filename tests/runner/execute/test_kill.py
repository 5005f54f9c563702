"""Real processes, really killed."""

import signal

import pytest

from rowmill.runner import run_job
from tests.support.mill import read_output
from tests.support.processes import has_ended, part_stamps, running, wait_until
from tests.support.texts import prompts

ROWS, PER_PART = prompts(144), 12
SETTINGS = {
    "sampling": {"max_new_tokens": 60, "temperature": 1, "ignore_eos": True},
    "hardware": {"max_batch_rows": 4},
    "output": {"rows_per_part": PER_PART},
}


@pytest.mark.slow
def test_kill_9_at_several_moments(mill):
    expected = mill.run(ROWS, **SETTINGS).table
    job, out = mill.job(ROWS, "out", **SETTINGS), mill.folder / "out"
    moments = [
        (1, lambda: (out / "_rowmill/plan.json").exists()),
        (2, lambda: len(part_stamps(out)) >= 1),
        (1, lambda: len(part_stamps(out)) >= 5),
    ]
    finished = {}
    for workers, moment in moments:
        with running(job, f"hardware.data_parallel={workers}") as process:
            wait_until(moment)
            children = process.children()
            process.kill()
        assert len(children) == workers
        wait_until(lambda children=children: all(map(has_ended, children)), seconds=20)
        assert not (out / "_SUCCESS").exists()
        assert finished.items() <= part_stamps(out).items()
        finished = part_stamps(out)
    assert len(read_output(out)) == len(finished) * PER_PART
    assert run_job(job).rows_computed == len(ROWS) - len(finished) * PER_PART
    assert finished.items() <= part_stamps(out).items()
    assert read_output(out) == expected


@pytest.mark.slow
def test_ctrl_c_keeps_the_work(mill):
    out = mill.folder / "out"
    with running(mill.job(ROWS, "out", **SETTINGS)) as process:
        wait_until(lambda: part_stamps(out))
        children = process.children()
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "the same command resumes" in errors and "Traceback" not in errors
    assert all(map(has_ended, children))
    resumed = mill.run(ROWS, "out", **SETTINGS)
    assert resumed.result.rows_reused >= PER_PART
    assert resumed.table == mill.run(ROWS, **SETTINGS).table
