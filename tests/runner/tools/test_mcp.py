import importlib.util
import json
import os
import pickle

import psutil
import pytest
from loguru import logger

from rowmill.runner.tools import Toolbox, ToolFailure, inspect_tools
from rowmill.runner.tools.programs import mcp_program
from rowmill.schemas import JobError
from tests.support.processes import wait_until
from tests.support.tools import PATIENCE, call, call_once, is_gone, job_in, toolbox_of

slow = pytest.mark.slow

SERVER = '''
import os, subprocess, sys, time
import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError
from start import START

server, total = MCPServer("test"), START
print("a banner that is no JSON", flush=True)

@server.tool()
def add(step: int) -> int:
    """Adds to the total."""
    global total
    total += step
    return total

@server.tool()
def run(code: str):
    return eval(code)

@server.tool()
def fail():
    raise ToolError("refused " + os.environ["API_KEY"])

@server.tool()
async def meet(folder: str, name: str, count: int):
    open(f"{folder}/{name}", "w").close()
    while len(os.listdir(folder)) < count:
        await anyio.sleep(0.05)
    return os.getpid()

server.run()
'''
SPAWN = "subprocess.Popen(['sleep', '1000']).pid"
PAGED = """
import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

async def list_tools(context, params):
    page = int(params.cursor or 0) if params else 0
    tool = types.Tool(name="cba"[page], input_schema={"type": "object"})
    return types.ListToolsResult(tools=[tool], next_cursor=str(page + 1) if page < 2 else None)

async def call_tool(context, params):
    if params.name == "b":
        raise ValueError("broken")
    return types.CallToolResult(content=[], structured_content={"name": params.name, "é": None})

async def main():
    server = Server("paged", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

anyio.run(main)
"""


def job_with(folder, timeout=60, **server):
    server = {"command": ["python", "server.py"], "env": {"API_KEY": "open-sesame"}} | server
    return job_in(folder, {"mcp": [server], "timeout": timeout}, server=SERVER, start="START = 10")


def failure_of(session, code):
    with pytest.raises(ToolFailure) as failure:
        call(session, "run", code=code)
    return failure.value


def test_each_episode_has_a_server_of_its_own(tmp_path):
    job = job_with(tmp_path, env={"API_KEY": "open-sesame", "DB": "postgres://miller:hunter2pw@db/x"})
    toolset = inspect_tools(job)
    assert [tool["function"]["name"] for tool in toolset.tools] == ["add", "fail", "meet", "run"]
    assert toolset.tools[0]["function"]["description"] == "Adds to the total."
    toolbox = pickle.loads(pickle.dumps(Toolbox(job, toolset)))
    try:
        first, second = toolbox.session(0), toolbox.session(1)
        assert [call(one, "add", step=2).text for one in (first, second, first)] == ["12", "12", "14"]
        assert "step: '2' is not of type 'integer'" in call(first, "add", step="2").text
        assert "by: no such argument" in call(first, "add", step=1, by=1).text
        assert call(first, "run", code="os.environ['DB']").text == "postgres://miller:***@db/x"
        reply = call(first, "fail")
        assert reply.failed and reply.text.endswith("refused ***")
        failure = failure_of(second, "print('bye', os.environ['API_KEY'], file=sys.stderr, flush=True), os._exit(5)")
        assert "the server exited with status 5 in run: bye ***." in str(failure) and failure.retryable
        assert call(first, "add", step=1).text == "15"
        pids = [int(call(first, "run", code=code).text) for code in ("os.getpid()", SPAWN)]
    finally:
        toolbox.close()
    wait_until(lambda: all(map(is_gone, pids)), PATIENCE)


@slow
def test_faults_of_a_server(tmp_path):
    handler = logger.add((lines := []).append, format="{message}")
    with toolbox_of(job_with(tmp_path, timeout=8, env={"API_KEY": "k", "MODE": "a-private-mode"})) as toolbox:
        for code, message in [
            ("'x' * 2_000_000", "reply_too_long"),
            ("'x' * 100_000_000", "reply_too_long"),
            ("Image(data=b'x', format='png')", "reply_not_text"),
            ("print(os.environ['MODE'], file=sys.stderr, flush=True), time.sleep(1000)", "tool_timeout"),
            (f"{SPAWN}, os.kill(os.getpid(), 9)", "tool_crashed: episode.mcp.0: the server was ended by SIGKILL"),
            ("os.killpg(0, 9)", "tool_crashed"),
        ]:
            assert str(failure_of(toolbox.session(0), code)).startswith(message)
        (tmp_path / "start.py").write_text("START = 11")
        with pytest.raises(JobError, match=r"start\.py was edited"):
            call_once(toolbox, "add", step=1)
    logger.remove(handler)
    assert "episode.mcp.0: ***\n" in lines and "a-private-mode" not in "".join(lines)


@slow
def test_a_shared_server_takes_calls_at_once_and_is_started_again(tmp_path):
    (folder := tmp_path / "met").mkdir()
    with toolbox_of(job_with(tmp_path, timeout=8, shared=True)) as toolbox:
        calls = [("meet", json.dumps({"folder": str(folder), "name": str(at), "count": 20})) for at in range(20)]
        futures = [toolbox.session(0).call([one]) for one in calls]
        (pid,) = {future.result(PATIENCE)[0].text for future in futures}
        assert str(failure_of(toolbox.session(0), "'x' * 20_000_000")).startswith("reply_too_long")
        assert call_once(toolbox, "run", code="os.getpid()").text == pid
        for fault in ("os._exit(1)", "time.sleep(1000)"):
            assert failure_of(toolbox.session(0), fault).retryable
            wait_until(lambda pid=pid: is_gone(int(pid)), PATIENCE)
            pid = call_once(toolbox, "run", code="os.getpid()").text
        client = psutil.Process(int(pid)).ppid()
        os.kill(int(pid), 9)
        wait_until(lambda: not psutil.pid_exists(client), PATIENCE)
        assert call_once(toolbox, "add", step=1).text == "11"


@slow
def test_pages_and_structured_results_beside_python_tools(tmp_path):
    episode = {"tools": "tools.py", "mcp": [{"command": "python -m paged"}]}
    job = job_in(tmp_path, episode, paged=PAGED, tools="def z(): return 1")
    assert [tool["function"]["name"] for tool in inspect_tools(job).tools] == ["z", "a", "b", "c"]
    with toolbox_of(job) as toolbox:
        replies = toolbox.session(0).call([("c", "{}"), ("z", ""), ("b", "{}")]).result(PATIENCE)
    assert replies[:2] == [('{"name": "c", "é": null}', False), ("1", False)] and replies[2].failed
    with pytest.raises(JobError, match=r"episode\.mcp\.0: episode\.tools also has a tool a"):
        inspect_tools(job_in(tmp_path, episode, tools="def a(): ..."))


@slow
@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "cannot start no-such-program"),
        (["python", "absent.py"], "the server exited with status 2 at its start: .*can't open file"),
    ],
)
def test_a_server_that_does_not_start(tmp_path, command, message):
    with pytest.raises(JobError, match=message):
        inspect_tools(job_with(tmp_path, command=command))


def test_the_version_follows_files_and_variables_but_not_credentials(tmp_path):
    def version(folder="a", command="python server.py --rules=rules.json", **env):
        job = job_with(tmp_path / folder, command=command, env=env)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)
        return mcp_program(job, 0)[1]

    files = {"rules.json": "1"}
    first, as_module = version(), version(command="python -m server")
    assert first == version("b") == version(GITHUB_TOKEN="t", OPENAI_API_KEY="k")
    assert first != version(MAX_TOKENS="5")
    files["rules.json"] = "2"
    assert first != (second := version())
    files["start.py"] = "START = 11"
    assert second != version() and as_module != version(command="python -m server")


def test_the_extra_is_named_if_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(JobError, match=r"rowmill\[mcp\]"):
        inspect_tools(job_with(tmp_path))
