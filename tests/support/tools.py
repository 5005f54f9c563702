"""Jobs with tools, and short ways to call them."""

import json
import textwrap
from contextlib import contextmanager

import psutil

from rowmill.runner.tools import Toolbox, inspect_tools
from rowmill.schemas import load_job

# Only so that a fault fails its test, and does not hang it.
PATIENCE = 120
BASE = {"input": {"uri": "in.jsonl"}, "model": {"uri": "org/name"}, "output": {"uri": "out"}}


def job_in(folder, episode, **sources):
    """A job file in `folder`. Each keyword is a module to write beside it, with `__` for a slash."""
    for name, source in sources.items():
        file = folder / f"{name.replace('__', '/')}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source).lstrip("\n"))
    (folder / "job.yaml").write_text(json.dumps(BASE | {"episode": episode}))
    return load_job(folder / "job.yaml")


@contextmanager
def toolbox_of(job):
    toolbox = Toolbox(job, inspect_tools(job))
    try:
        yield toolbox
    finally:
        toolbox.close()


def call(session, tool, /, **arguments):
    (reply,) = session.call([(tool, json.dumps(arguments))]).result(PATIENCE)
    return reply


def call_once(toolbox, tool, /, **arguments):
    session = toolbox.session(0)
    try:
        return call(session, tool, **arguments)
    finally:
        session.close()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
