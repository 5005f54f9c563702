import json
import os
import pickle
import random
import signal
import subprocess
import sys

import psutil
import pytest
from loguru import logger

from rowmill.runner.tools import ToolFailure
from tests.support.processes import wait_until
from tests.support.tools import PATIENCE, call, call_once, is_gone, job_in, toolbox_of

slow = pytest.mark.slow

SOURCE = '''
import asyncio, ctypes, os, random, re, signal, subprocess, sys, time
from pathlib import Path

AT_THE_TOP = random.random()
seen = []

def run(code: str):
    """Evaluates the test's expression."""
    return eval(code)

def throw(error: str):
    raise eval(error)

def remember(text: str):
    seen.append(text)
    return seen

async def loop_number():
    loop = asyncio.get_running_loop()
    seen.append(loop)
    return seen.index(loop)

def meet(folder: str, count: int):
    """Returns once that many calls are under way."""
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.1)

def hang(file: str):
    child = subprocess.Popen(["sleep", "1000"])
    Path(file + "~").write_text(f"{os.getpid()} {os.getppid()} {child.pid}")
    os.rename(file + "~", file)
    ctypes.PyDLL(None).sleep(1000)  # It holds the GIL.

class Game:
    def reset(self, start="None", reward="1", log=None):
        self._reward, self._log = reward, log and open(log, "w")
        if log:
            self._log.write("unflushed")
        return eval(start)

    async def get_reward(self):
        return eval(self._reward)

    def _secret(self): ...
'''
EPISODE = {"tools": "tools.py", "environment": "tools.py:Game"}


@pytest.fixture(scope="module")
def toolbox(tmp_path_factory):
    with toolbox_of(job_in(tmp_path_factory.mktemp("tools"), EPISODE, tools=SOURCE)) as toolbox:
        yield toolbox


@pytest.fixture
def session(toolbox):
    yield (session := toolbox.session(0))
    session.close()


def failure_of(future):
    with pytest.raises(ToolFailure) as failure:
        future.result(PATIENCE)
    return failure.value


def running(session, code):
    return session.call([("run", json.dumps({"code": code}))])


def hanging(session, file):
    """The future of a call that never returns, and the ids of its process, the fork server and its child."""
    future = session.call([("hang", json.dumps({"file": str(file)}))])
    wait_until(file.exists)
    return future, list(map(int, file.read_text().split()))


def test_calls_run_in_order_and_episodes_share_no_globals(toolbox, session):
    replies = session.call([("remember", '{"text": "a"}'), ("remember", '{"text": "b"}')]).result(PATIENCE)
    assert replies == [("['a']", False), ("['a', 'b']", False)]
    assert call_once(toolbox, "remember", text="c").text == "['c']"


def test_async_tools_share_a_loop_and_sync_ones_may_start_their_own(session):
    assert call(session, "loop_number").text == "0"
    assert call(session, "run", code="asyncio.run(asyncio.sleep(0, 'own'))").text == "own"
    assert call(session, "loop_number").text == "0"


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("{'a': None}", "{'a': None}"),
        ("[]", "[]"),
        ("[{'type': 'text', 'text': 'a'}, {'type': 'text', 'text': 'b'}]", "ab"),
        ("[{'type': 'image', 'id': 3}]", "[{'type': 'image', 'id': 3}]"),
        ("[Game(), run]", "[<tools.Game object>, <function run>]"),
        ("'<kept at 0x12345678>'", "<kept at 0x12345678>"),
        ("chr(0xD800) + 'é'", "\\ud800é"),
        ("os.fork() and 'parent'", "parent"),
        ("sys.stdin.read()", ""),
        pytest.param("chr(0) * (1 << 20)", "\0" * (1 << 20), id="longest"),
    ],
)
def test_replies(session, code, text):
    assert call(session, "run", code=code) == (text, False)


@pytest.mark.parametrize(
    ("error", "text"),
    [
        ("ValueError('no stock')", "no stock"),
        ("KeyError(Game())", "<tools.Game object>"),
        ("ValueError()", "ValueError"),
        ("SystemExit(3)", "SystemExit: 3"),
        ("KeyboardInterrupt()", "KeyboardInterrupt"),
    ],
)
def test_an_exception_is_a_reply_and_the_episode_goes_on(session, error, text):
    assert call(session, "throw", error=error) == (str({"error": text}), True)
    assert call(session, "run", code="1").text == "1"


def test_only_tools_can_be_called(session):
    session.reset({}).result(PATIENCE)
    for name in ("reset", "get_reward", "_secret", "__init__", "Game", "Path", "start", "describe"):
        assert call(session, name) == (str({"error": f"Tool {name} not found."}), True)
    assert call(session, "remember", text=1).failed
    assert call(session, "run", code="seen").text == "[]"


@pytest.mark.parametrize(
    ("code", "message", "retryable"),
    [
        ("os._exit(3)", "tool_crashed: the process that ran run exited with status 3.", True),
        ("os.kill(os.getpid(), 9)", "tool_crashed: the process that ran run was ended by SIGKILL.", True),
        ("os.killpg(0, 15)", "tool_crashed: the process that ran run was ended by SIGTERM.", True),
        ("ctypes.string_at(0)", "tool_crashed: the process that ran run was ended by SIGSEGV.", True),
        ("os._exit(4) if os.fork() else time.sleep(1000)", "exited with status 4", True),
        ("'x' * 100_000_000", "reply_too_long: run returned over 1 MiB.", False),
        ("'é' * (1 << 20)", "reply_too_long", False),
        ("[{'type': 'image', 'image': 0}]", "reply_not_text", False),
    ],
)
def test_a_fault_costs_only_its_own_episode(toolbox, session, code, message, retryable):
    call(session, "remember", text="kept")
    faulty = toolbox.session(0)
    failure = failure_of(running(faulty, code))
    assert message in str(failure) and failure.retryable == retryable
    assert str(failure_of(running(faulty, "1"))) == str(failure) == str(pickle.loads(pickle.dumps(failure)))
    assert call(session, "run", code="seen").text == "['kept']"


@pytest.mark.slow
def test_the_deadline_ends_a_call_that_holds_the_gil_with_all_that_it_started(tmp_path):
    # The file's top takes longer than a call may, and that is not held against the call.
    job = job_in(tmp_path, EPISODE | {"timeout": 0.5}, tools=SOURCE + "time.sleep(0.6)")
    with toolbox_of(job) as toolbox:
        future, (fork, server, child) = hanging(toolbox.session(0), tmp_path / "pids")
        failure = failure_of(future)
        assert str(failure).startswith("tool_timeout: hang took over 0.5 s.") and failure.retryable
        wait_until(lambda: is_gone(fork) and is_gone(child))
        assert not is_gone(server)
    assert is_gone(server)


def test_the_fork_server_is_started_again(toolbox, session):
    call(session, "remember", text="kept")
    os.kill(int(call_once(toolbox, "run", code="os.getppid()").text), signal.SIGKILL)
    assert call_once(toolbox, "run", code="seen").text == "[]"
    assert call(session, "run", code="seen").text == "['kept']"


def test_closing_ends_work_under_way_and_the_toolbox_can_be_used_again(toolbox, tmp_path):
    first, second = toolbox.session(0), toolbox.session(0)
    (one, (fork, _, child)), (other, pids) = hanging(first, tmp_path / "a"), hanging(second, tmp_path / "b")
    first.close()
    assert failure_of(one).retryable
    wait_until(lambda: is_gone(fork) and is_gone(child))
    assert not other.done()
    toolbox.close()
    assert failure_of(other).retryable and failure_of(running(second, "1")).retryable
    wait_until(lambda: all(map(is_gone, pids)))
    second.close()
    assert call_once(toolbox, "run", code="2").text == "2"


@pytest.mark.parametrize("count", [16, pytest.param(256, marks=slow)])
def test_waiting_tools_all_overlap_and_leave_nothing_open(toolbox, tmp_path, count):
    server = psutil.Process(int(call_once(toolbox, "run", code="os.getppid()").text))
    descriptors, sessions = psutil.Process().num_fds(), [toolbox.session(seed) for seed in range(count)]
    futures = [one.call([("meet", json.dumps({"folder": str(tmp_path), "count": count}))]) for one in sessions]
    assert [future.result(PATIENCE) for future in futures] == [[("None", False)]] * count
    for one in sessions:
        one.close()
    wait_until(lambda: not server.children() and psutil.Process().num_fds() <= descriptors, PATIENCE)


def test_draws_follow_the_seed(toolbox):
    import numpy as np

    session = toolbox.session(seed := (1 << 40) + 5)
    code = "AT_THE_TOP, random.random(), __import__('numpy').random.rand(), os.environ['PYTHONHASHSEED']"
    expected = random.Random(0).random(), random.Random(seed).random(), np.random.RandomState(5).rand(), "0"
    assert call(session, "run", code=code).text == str(expected)
    session.close()


@slow
def test_libraries_that_the_file_imports_are_seeded(tmp_path):
    import numpy as np
    import torch

    source = "import numpy, torch\nbig = torch.ones(512, 512) @ torch.ones(512, 512)\ndef draw(): return numpy.random.rand(), torch.rand(1).item(), (big @ big).sum().item()"  # fmt: skip  # noqa: E501
    with toolbox_of(job_in(tmp_path, {"tools": "a.py"}, a=source)) as toolbox:
        drawn = torch.rand(1, generator=torch.Generator().manual_seed(7)).item()
        assert call(toolbox.session(7), "draw").text == str((np.random.RandomState(7).rand(), drawn, 512.0**5))


def test_an_environment_gives_an_observation_and_a_reward_and_is_let_go(toolbox, tmp_path):
    session = toolbox.session(0)
    row = {"start": "'Go.'", "reward": "True", "log": str(tmp_path / "log")}
    observation, reward = session.reset(row), session.reward()
    assert (observation.result(PATIENCE), repr(reward.result(PATIENCE))) == ("Go.", "1.0")
    session.close()
    wait_until(lambda: (tmp_path / "log").read_text() == "unflushed", PATIENCE)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"start": "1 / 0"}, "environment_failed: reset failed: in tools.py, line 40: ZeroDivisionError"),
        ({"start": "sys.exit()"}, "SystemExit"),
        ({"reward": "{}['k']"}, "environment_failed: get_reward failed: in tools.py, line 43: KeyError: 'k'."),
        ({"reward": "None"}, "environment_failed: get_reward returned None."),
        ({"reward": "'1'"}, "environment_failed: get_reward returned '1'."),
        ({"reward": "float('nan')"}, "environment_failed: get_reward returned nan."),
    ],
)
def test_an_environments_failure_is_the_rows(session, row, message):
    session.reset(row)
    failure = failure_of(session.reward())
    assert message in str(failure) and failure.retryable


def test_prints_go_to_the_log_within_bounds(toolbox, capfd):
    toolbox.close()
    handler = logger.add((lines := []).append, format="{message}")
    try:
        code = "print(chr(27) + 'first'), os.write(1, b'line\\n' * 10**6), os.write(2, b'x' * 10**7), 'done'"
        assert call_once(toolbox, "run", code=code).text.endswith("'done')")
        toolbox.close()
    finally:
        logger.remove(handler)
    assert lines[0] == "episode.tools: \\x1bfirst\n" and len(lines) == 201
    assert not capfd.readouterr().out


@pytest.mark.parametrize(
    "source",
    [
        "FILE = open(__file__, 'rb', buffering=0)\ndef first(): return FILE.read(4).decode()",
        pytest.param(
            "import concurrent.futures as c\nPOOL = c.ThreadPoolExecutor(1)\nPOOL.submit(int).result()\n"
            "def first(): return POOL.submit(str, 'FILE').result()",
            marks=slow,
        ),
    ],
    ids=["file", "thread"],
)
def test_what_a_fork_cannot_copy_is_made_for_each_episode(tmp_path, source):
    with toolbox_of(job_in(tmp_path, {"tools": "a.py", "timeout": 20}, a=source)) as toolbox:
        assert [call_once(toolbox, "first").text for _ in range(3)] == ["FILE"] * 3


WORKER = """
import json, sys
from rowmill.runner.tools import Toolbox, inspect_tools
from rowmill.schemas import load_job
job = load_job(sys.argv[1])
Toolbox(job, inspect_tools(job)).session(0).call([("hang", json.dumps({"file": sys.argv[2]}))]).result()
"""


@pytest.mark.parametrize("when", ["in a call", *(pytest.param(when, marks=slow) for when in ("orphaned", "loading"))])
def test_nothing_survives_a_killed_worker(tmp_path, when):
    file = tmp_path / "pids"
    job_in(tmp_path, EPISODE, tools=SOURCE + (f"hang({str(file)!r})" if when == "loading" else ""))
    with subprocess.Popen([sys.executable, "-P", "-c", WORKER, tmp_path / "job.yaml", file]) as worker:
        try:
            wait_until(file.exists, PATIENCE)
            pids = list(map(int, file.read_text().split()))
            if when == "orphaned":
                os.kill(pids[1], signal.SIGKILL)
                wait_until(lambda: is_gone(pids[1]))
        finally:
            worker.kill()
    try:
        wait_until(lambda: all(map(is_gone, pids)), 20)
    finally:
        for pid in (pid for pid in pids if not is_gone(pid)):
            os.kill(pid, signal.SIGKILL)
