from __future__ import annotations

import dataclasses
import functools
import json
import pickle
import re
import runpy
import shutil
import subprocess
import sys
import threading
from enum import Enum
from pathlib import Path

import pytest
from transformers.utils import get_json_schema

from rowmill.runner.tools import Toolbox, inspect_tools, processes
from rowmill.schemas import JobError, load_job
from rowmill.schemas.job import for_one_run
from rowmill.schemas.loader import stored_job
from rowmill.schemas.public import public_settings
from tests.support.tools import BASE, PATIENCE, call, call_once, job_in, toolbox_of

slow = pytest.mark.slow

TOOLS = '''
import functools
from os.path import basename
from lib.rates import rate

def price(amount: float):
    """Converts."""
    return amount * rate()

@functools.cache
def cached(): ...

def _private(): ...

class Helper: ...
'''
# An environment in the form that TRL documents.
COUNTER = '''
import random

class Base:
    @staticmethod
    def abort(reason: str) -> None:
        """
        Gives up.

        Args:
            reason: Why.
        """

class Counter(Base):
    def reset(self, **kwargs) -> str | None:
        self.counter, self.target = 0, random.randint(1, 6)
        return f"Increment the counter by {self.target}."

    def get_reward(self) -> float:
        return float(self.counter == self.target)

    def increment(self, step: int) -> int:
        """
        Increment the internal counter.

        Args:
            step: Value to add to the counter.

        Returns:
            The updated counter value.
        """
        self.counter += step
        return self.counter

    @property
    def value(self):
        raise AssertionError

    @classmethod
    def make(cls): ...
'''


def names(toolset):
    return [tool["function"]["name"] for tool in toolset.tools]


def test_tools_come_in_trls_order_with_its_schemas(tmp_path):
    episode = {"tools": "tools.py", "environment": "counter.py:Counter"}
    toolset = inspect_tools(job_in(tmp_path, episode, tools=TOOLS, counter=COUNTER, lib__rates="def rate(): return 2"))
    assert names(toolset) == ["price", "cached", "abort", "increment"]
    counter = runpy.run_path(tmp_path / "counter.py")["Counter"]()
    assert json.dumps(toolset.tools[2:]) == json.dumps(list(map(get_json_schema, (counter.abort, counter.increment))))
    assert (toolset.has_reward, toolset.reset_columns, toolset.required_columns) == (True, None, [])
    assert json.loads(json.dumps(dataclasses.asdict(toolset)))["version"] == toolset.version
    assert "lib.rates" not in sys.modules


def test_the_version_follows_the_text_and_the_toolbox_runs_that_text(tmp_path, monkeypatch):
    job = job_in(tmp_path / "a", {"tools": "tools.py"}, tools=TOOLS, lib__rates="def rate(): return 2")
    run = for_one_run(job)
    first = inspect_tools(run)
    (tmp_path / "a/lib/rates.py").write_text("def rate(): return 3")
    second = inspect_tools(job)
    assert second.version != first.version
    with monkeypatch.context() as patch:
        patch.setattr(processes.subprocess, "Popen", None)
        assert inspect_tools(job) is second and inspect_tools(run) is first
        travelling = pickle.dumps(Toolbox(run, first))
        with pytest.raises(JobError, match="its tools have changed"):
            Toolbox(job, first)
    shutil.move(tmp_path / "a", tmp_path / "b")
    toolbox = pickle.loads(travelling)
    try:
        assert call_once(toolbox, "price", amount=5).text == "10"
    finally:
        toolbox.close()
    assert inspect_tools(load_job(tmp_path / "b/job.yaml")).version == second.version


@slow
def test_the_manuals_examples(tmp_path):
    page = (Path(__file__).parents[3] / "docs/tools.md").read_text()
    sources = dict(re.findall(r"(?s)`(\w+)\.py`:\n\n```python\n(.*?)```", page))
    with toolbox_of(job_in(tmp_path, {"tools": "tools.py", "environment": "shop.py:Shop"}, **sources)) as toolbox:
        session = toolbox.session(0)
        session.reset({"goal": "tea", "prompt": "Buy tea."})
        assert call(session, "convert", amount=2, currency="GBP").text == "3.0"
        assert call(session, "convert", amount="ten", currency="GBP").text in page
        assert call(session, "pay").text in page
        assert call(session, "buy", item="tea").text == "The cart holds tea."
        assert session.reward().result(PATIENCE) == 1


@slow
def test_modules_on_a_path_that_the_file_adds_are_versioned(tmp_path):
    source = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/far')\nfrom away import f as _f\n"
    job = job_in(tmp_path, {"tools": "tools.py"}, tools=source + "def f(): return _f()", far__away="def f(): return 1")
    with toolbox_of(job) as toolbox:
        before = inspect_tools(job).version
        (tmp_path / "far/away.py").write_text("def f(): return 2")
        assert call_once(toolbox, "f").text == "1"
    assert inspect_tools(job).version != before


@slow
def test_all_and_single_names_and_a_file_named_like_a_library(tmp_path):
    sources = {
        "random": "import random\nfrom other import b\n__all__ = ['b', 'a']\ndef a(): random.random()\ndef x(): ..."
    }
    job = job_in(tmp_path, {"tools": ["other.py:c", "random.py"]}, **sources, other="def b(): ...\ndef c(): ...")
    assert names(inspect_tools(job)) == ["c", "b", "a"]
    with toolbox_of(job) as toolbox:
        assert call_once(toolbox, "a") == ("None", False)


@slow
def test_a_factory_and_the_columns_of_reset(tmp_path):
    source = """
    import tools
    class Shop:
        def reset(self, goal, budget=3): tools.seen.append(goal)
        def buy(self, item: str): return item
    def make(): return Shop()
    """
    episode = {"tools": "tools.py", "environment": "shop.py:make"}
    job = job_in(tmp_path, episode, shop=source, tools="seen = []\ndef look(): return seen")
    toolset = inspect_tools(job)
    assert (toolset.has_reward, toolset.reset_columns, toolset.required_columns) == (
        False,
        ["goal", "budget"],
        ["goal"],
    )
    with toolbox_of(job) as toolbox:
        session = toolbox.session(0)
        assert session.reset({"goal": "tea"}).result(PATIENCE) is None
        assert [call(session, "look").text, call(session, "buy", item="x").text] == ["['tea']", "x"]
        assert session.reward().result(PATIENCE) is None


class Colour(Enum):
    RED = "red"


RATE = 2


def paint(colour: Colour, coats: int):
    return f"{colour.name} x{coats * RATE}"


def test_functions_and_classes_in_a_dict(monkeypatch):
    class Game:
        def reset(self, word):
            return [{"type": "text", "text": "Guess "}, {"type": "text", "text": word}]

    job = load_job(BASE | {"episode": {"tools": functools.partial(paint, coats=2), "environment": Game}})
    monkeypatch.setitem(globals(), "RATE", 3)
    with toolbox_of(job) as toolbox:
        session = toolbox.session(0)
        assert session.reset({"word": "it"}).result(PATIENCE) == "Guess it"
        assert call(session, "paint", colour="red").text == "RED x6"
    before = inspect_tools(job)
    assert inspect_tools(job) is before
    monkeypatch.setitem(globals(), "RATE", 4)
    assert inspect_tools(job).version != before.version


SCRIPT = """
import dataclasses, enum, sys
from pydantic import BaseModel, Field, field_validator
from rowmill.runner.tools import inspect_tools
from rowmill.schemas import load_job

class Size(enum.Enum):
    BIG = "big"

@dataclasses.dataclass
class Box:
    size: Size

class Order(BaseModel):
    boxes: list[Box] = Field(default_factory=list, max_length=3)

    @field_validator("boxes", mode=sys.argv[1])
    @classmethod
    def check(cls, boxes):
        return boxes[:1]

def send(order: Order): ...

print(inspect_tools(load_job(BASE | {"episode": {"tools": send}})).version)
"""


@slow
def test_a_function_with_a_model_has_one_version_in_every_process():
    def version(script, mode):
        return subprocess.check_output([sys.executable, "-P", "-c", f"BASE = {BASE}{script}", mode])

    first = version(SCRIPT, "after")
    assert first == version(SCRIPT, "after")
    assert first not in (version(SCRIPT, "before"), version(SCRIPT.replace("[:1]", "[:2]"), "after"))


def test_a_function_that_cannot_be_copied():
    lock = threading.Lock()
    with pytest.raises(JobError, match=r"episode\.tools: .* cannot pickle '_thread.lock'.* FILE:NAME"):
        inspect_tools(load_job(BASE | {"episode": {"tools": lambda: lock}}))


RESET = "class E:\n    def reset(self): ...\n"
AS_TOOLS, AS_ENVIRONMENT = {"tools": "a.py"}, {"environment": "a.py:E"}


@pytest.mark.parametrize(
    ("episode", "source", "message"),
    [
        (AS_TOOLS, "\nx = 1\nx / 0", "episode.tools: in a.py, line 2: ZeroDivisionError: division by zero. Mend"),
        ({"tools": "b.py"}, "", "b.py: no such file"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (AS_TOOLS, "x = 1\ndef f(:", "in a.py, line 2: SyntaxError"),
                (AS_TOOLS, "import absent_module", "line 1: ModuleNotFoundError"),
                (AS_TOOLS, "raise SystemExit(2)", "line 1: SystemExit: 2"),
                (AS_TOOLS, "import os; os._exit(7)", "its process exited with status 7 while loading"),
                (AS_TOOLS, "from os.path import join", "a.py defines no public function"),
                (AS_TOOLS, "__all__ = ['g']", "__all__ lists 'g'"),
                (AS_TOOLS, "x = 1\ndef f(x): ...", "in a.py, line 2: f: its argument x has no type hint"),
                ({"tools": "a.py:g"}, "def f(): ...", "a.py has no function or class 'g'. Choose from f"),
                ({"tools": "a.py:E"}, RESET, "E is a class"),
                (AS_ENVIRONMENT, "class E: ...", "episode.environment: E has no method reset"),
                (AS_ENVIRONMENT, RESET + "    def __init__(self, x): ...", "called without arguments"),
                (AS_ENVIRONMENT, RESET + "    def get_reward(self, x): ...", "line 3: get_reward is given no"),
                (AS_TOOLS | AS_ENVIRONMENT, RESET + "    def f(self): ...\ndef f(): ...", "another tool has that name"),
            ]
        ),
    ],
)
def test_a_wrong_file_is_the_jobs_error(tmp_path, episode, source, message):
    with pytest.raises(JobError) as error:
        inspect_tools(job_in(tmp_path, episode, a=source))
    assert message in str(error.value)


@slow
def test_a_file_that_hangs_at_its_top(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "START_SECONDS", 3)
    with pytest.raises(JobError, match="did not start in 3 s"):
        inspect_tools(job_in(tmp_path, {"tools": "a.py", "timeout": 1}, a="while True: pass"))


def test_two_modules_of_one_name_are_refused(tmp_path):
    sources = {"a__f": "import util", "a__util": "", "b__g": "import util", "b__util": ""}
    with pytest.raises(JobError, match="are imported as util"):
        inspect_tools(job_in(tmp_path, {"tools": ["a/f.py", "b/g.py"]}, **sources))


@pytest.mark.parametrize("episode", [AS_TOOLS, AS_ENVIRONMENT, {"mcp": [{"command": ["python", "a.py"]}]}])
def test_a_stored_job_runs_nothing(tmp_path, episode):
    job = job_in(tmp_path, episode, a=f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(JobError, match="an output folder names this"):
        inspect_tools(stored_job(public_settings(job), []))
    assert not (tmp_path / "ran").exists()


def test_an_episode_of_users_turns_has_no_tools(tmp_path):
    job = job_in(tmp_path, {"user_turns_column": "turns"})
    toolset = inspect_tools(job)
    assert (toolset.tools, toolset.has_reward, toolset.reset_columns) == ([], False, [])
    with toolbox_of(job) as toolbox:
        assert call_once(toolbox, "f").failed
