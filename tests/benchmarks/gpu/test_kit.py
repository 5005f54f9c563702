"""The kit's script: a stage that hangs or fails loses nothing that it has printed."""

import os
import sys

import psutil
import pytest

from benchmarks.gpu.kit import run
from tests.support.processes import has_ended, wait_until

HANGS = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid, flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize(("status", "result"), [(0, "passed"), (3, "failed")])
def test_a_stage_that_ends(tmp_path, status, result):
    command = [sys.executable, "-c", f"print('so far'); raise SystemExit({status})"]
    assert run.run_stage(command, 60, tmp_path / "log", dict(os.environ))["result"] == result
    assert (tmp_path / "log").read_text() == "so far\n"


def test_a_stage_that_hangs_is_ended_with_what_it_started(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_GRACE_SECONDS", 0.2)
    found = run.run_stage([sys.executable, "-S", "-c", HANGS], 2, tmp_path / "log", dict(os.environ))
    child = int((tmp_path / "log").read_text())
    assert found["result"] == "out of time"
    wait_until(lambda: not psutil.pid_exists(child) or has_ended(psutil.Process(child)), seconds=20)
