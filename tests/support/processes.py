"""Starts `rowmill run` in the background, to be stopped at a chosen moment."""

import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support.mill import ROWMILL


def wait_until(condition, seconds=600, pause=0.005):
    """The first job of a test run compiles the kernels, which takes minutes on a busy machine."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def running(job, *arguments):
    command = [*ROWMILL, "run", str(job), *arguments]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def part_stamps(folder):
    """Changes for a part that is written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("data/*")}
