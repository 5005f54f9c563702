"""Readers, rivals and failures: the table is always one whole output."""

import itertools
import json
import subprocess
import sys
import threading

import pytest

from rowmill.runner import open_output, run_job
from rowmill.runner.publish.publisher import TARGETS
from rowmill.schemas.errors import RunError
from tests.support.lakes import by_id, data_files, slow_on_iceberg

# Runs a job, and ends the process as SIGKILL would, at a given number among the calls and returns of a table's writes.
KILLED = """
import itertools, json, os, sys
from rowmill.runner import run_job
from rowmill.runner.publish import publisher
job, last, points = json.loads(sys.argv[1]), int(sys.argv[2]), itertools.count()
publisher._MIN_FILE_ROWS = 10
def dying(method):
    def call(*arguments):
        next(points) == last and os._exit(9)
        method(*arguments)
        next(points) == last and os._exit(9)
    return call
target = publisher.TARGETS[job["output"]["publish"]["format"]]
target._write, target._commit = dying(target._write), dying(target._commit)
run_job(job)
"""


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def night(number, size=30):
    """Each night changes every row, drops one and adds one."""
    return [{"id": at, "night": number} for at in range(number, number + size)]


def before(monkeypatch, lake, method, action, times=1):
    """Do `action` before the first calls of a method of the lake's target."""
    target, calls = TARGETS[lake.settings["format"]], itertools.count()
    original = getattr(target, method)

    def call(*arguments):
        if next(calls) < times:
            action()
        return original(*arguments)

    monkeypatch.setattr(target, method, call)


@slow_on_iceberg
def test_a_reader_in_a_loop_sees_one_night_and_never_a_mix(publish, lake, small_files, monkeypatch):
    publish(lake, night(0))
    seen, has_read, is_over = [], threading.Event(), threading.Event()

    def read():
        while not is_over.is_set():
            try:
                seen.append(by_id(lake.frame().select("id", "night").collect().to_dicts()))
            except Exception as error:
                seen.append(error)
            has_read.set()

    def wait_for_a_read():
        has_read.clear()
        assert has_read.wait(60)

    for method in ("_write", "_commit"):
        before(monkeypatch, lake, method, wait_for_a_read, times=100)
    (reader := threading.Thread(target=read)).start()
    try:
        publish(lake, night(1))
        publish(lake, [row | {"new": 1} for row in night(2)])
        wait_for_a_read()
        wait_for_a_read()
    finally:
        is_over.set()
        reader.join()
    assert [rows for rows, _ in itertools.groupby(seen)] == [night(0), night(1), night(2)]


@pytest.mark.parametrize("rival", ["creates", *map(slow, ["removes a file", "adds a file", "adds a column"])])
@slow_on_iceberg
def test_a_publisher_that_is_overtaken_compares_again(publish, lake, small_files, monkeypatch, rival):
    """The two commits share no file, so the format itself would let both stand."""
    ours, theirs = (
        night(0, 31),
        {
            "creates": night(0),
            "removes a file": night(0)[10:],
            "adds a file": [*night(0), {"id": 99, "night": 0}],
            "adds a column": [row | {"new": 1} for row in night(0)],
        }[rival],
    )
    if rival != "creates":
        publish(lake, night(0))
    listed = set()

    def overtake():
        listed.update(lake.files() if lake.exists() else ())
        publish(lake, theirs, "rival", overwrite=True)
        listed.update(lake.files())

    before(monkeypatch, lake, "_commit", overtake)
    assert publish(lake, ours, overwrite=True)["committed"]
    assert by_id(lake.table().to_pylist()) == ours
    assert data_files(lake) == listed | lake.files()


@pytest.mark.slow
def test_an_output_that_a_newer_run_replaces_is_not_published_over_it(publish, delta, monkeypatch):
    publish(delta, night(0))
    before(monkeypatch, delta, "_commit", lambda: publish(delta, night(2)))
    with pytest.raises(RunError, match="Another run has replaced"):
        publish(delta, night(1))
    assert by_id(delta.table().to_pylist()) == night(2)


@pytest.mark.parametrize("method", ["_commit", slow("_write")])
@slow_on_iceberg
def test_a_failed_publication_is_retried_by_the_same_command(copy_job, lake, monkeypatch, method):
    def fail():
        raise ConnectionResetError("the connection broke")

    def status():
        return open_output(job["output"]["uri"])["copy"].status["published"]

    run_job(copy_job(lake, night(0)))
    job = copy_job(lake, night(1))
    before(monkeypatch, lake, method, fail)
    with pytest.raises(RunError, match=r"output.publish: cannot write to .*tickets: the connection broke"):
        run_job(job)
    assert (by_id(lake.table().to_pylist()), status()["version"]) == (night(0), None)
    result = run_job(job)
    assert (result.rows_computed, by_id(lake.table().to_pylist()), lake.commits()) == (0, night(1), 2)
    assert status() == result.published


@pytest.mark.slow
@pytest.mark.parametrize("is_first", [True, False], ids=["first night", "second night"])
@pytest.mark.parametrize("point", [1, 4, 5], ids=["between files", "before the commit", "after the commit"])
def test_a_kill_leaves_one_night_and_the_same_command_ends_the_work(copy_job, lake, is_first, point):
    if not is_first:
        run_job(copy_job(lake, night(0, 20)))
    job = copy_job(lake, night(1, 20))
    assert subprocess.run([sys.executable, "-P", "-c", KILLED, json.dumps(job), str(point)]).returncode == 9
    left = by_id(lake.table().to_pylist()) if lake.exists() else None
    assert left == (night(1, 20) if point == 5 else None if is_first else night(0, 20))
    assert run_job(job).published["committed"] == (point != 5)
    assert (by_id(lake.table().to_pylist()), lake.commits()) == (night(1, 20), 2 - is_first)
