"""Functions in a job that is given as a dict."""

import pickle
import subprocess
import sys
import threading
from textwrap import dedent
from types import ModuleType

import pytest

from rowmill.runner import open_output, run_job, verify_output
from rowmill.runner.user_code.callables import callable_version
from rowmill.schemas import JobError, load_job

ROWS = [{"n": 1}, {"n": 2}]
# Each defines `f`, and depends on EDIT.
DEFINITIONS = {
    "lambda": "f = lambda row: {'n': row['n'] + EDIT}",
    "closure": "def make(k):\n    return lambda row: {'n': row['n'] + k}\nf = make(EDIT)",
    "default": "def f(row, k=EDIT): return {'n': row['n'] + k}",
    "global": "K = {'k': [EDIT], 'words': {'a', 'b', 'c', 'd'}}\nf = lambda row: {'n': row['n'] + K['k'][0]}",
    "inner function": "K = EDIT\nf = lambda row: {'n': sum(n + K for n in [row['n']])}",
    "recursion": "def up(n): return up(n - 1) + 1 if n else EDIT\nf = lambda row: {'n': up(row['n'])}",
    "partial": "import functools\nf = functools.partial(lambda k, row: {'n': row['n'] + k}, EDIT)",
    "cached": "import functools\nk = functools.cache(lambda: EDIT)\nf = lambda row: {'n': row['n'] + k()}",
    "decorated": "import contextlib\n@contextlib.contextmanager\ndef k(): yield EDIT\n"
    "def f(row):\n    with k() as value: return {'n': row['n'] + value}",
    "wraps": "import functools, json\nf = functools.wraps(json.loads)(lambda row: {'n': row['n'] + EDIT})",
    "object": "import dataclasses\n@dataclasses.dataclass\nclass Add:\n    k: int\n"
    "    def __call__(self, row): return {'n': row['n'] + self.k}\nf = Add(EDIT)",
    "method": "class Base:\n    @property\n    def k(self): return EDIT\nclass Add(Base):\n"
    "    def add(self, row): return {'n': row['n'] + self.k}\nf = Add().add",
    "libraries": "import numpy, pandas, re\nK, P = pandas.DataFrame({'k': [EDIT], 't': ['a']}), re.compile('a')\n"
    "f = lambda row: {'n': row['n'] + numpy.sum(K['k']) * len(P.pattern)}",
    "query": "import pandas\nK, Q = EDIT, pandas.DataFrame({'k': range(9)})\n"
    "f = lambda row: {'n': row['n'] + len(Q.query('k < @K', engine='python'))}",
    "eval": "import pandas\nK = EDIT\nf = lambda row: {'n': row['n'] + pandas.eval('K')}",
    "module": "import types\nmine = types.ModuleType('mine')\nexec('def k(): return EDIT', vars(mine))\n"
    "f = lambda row: {'n': row['n'] + mine.k()}",
}


def defined(source, edit, cell="<cell>"):
    """As a notebook would."""
    namespace = {"__name__": "__main__"}
    exec(compile(source.replace("EDIT", str(edit)), cell, "exec"), namespace)
    return namespace["f"]


def job_of(mill, function, **step):
    return {
        "input": {"uri": mill.write_rows(ROWS)},
        "output": {"uri": mill.folder / "out"},
        "steps": {"add": {"python": function} | step},
    }


@pytest.mark.parametrize("source", DEFINITIONS.values(), ids=DEFINITIONS)
def test_only_an_edit_computes_the_rows_again(mill, source):
    runs = [(source, 1, "<cell 1>"), (f"\n\n{source}", 1, "<cell 2>"), (source, 2, "<cell 3>")]
    for arguments, computed in zip(runs, [2, 0, 2], strict=True):
        result = run_job(job_of(mill, defined(*arguments)))
        assert (result.table()["n"].to_pylist(), result.rows_computed) == (
            [1 + arguments[1], 2 + arguments[1]],
            computed,
        )


@pytest.mark.slow
def test_a_new_process_finds_the_same_versions(mill):
    script = """
        import sys
        from rowmill.runner.user_code.callables import callable_version
        for source in sys.argv[1:]:
            exec(source.replace("EDIT", "1"), namespace := {"__name__": "__main__"})
            print(callable_version(namespace["f"], "python"))
    """
    printed = subprocess.check_output([sys.executable, "-Pc", dedent(script), *DEFINITIONS.values()], text=True)
    assert printed.split() == [callable_version(defined(source, 1), "python") for source in DEFINITIONS.values()]


def test_a_module_that_the_function_imports_counts_as_it_is_in_memory(mill, monkeypatch):
    def add(row):
        from settings_of_mine import K

        return {"n": row["n"] + K}

    monkeypatch.setitem(sys.modules, "settings_of_mine", module := ModuleType("settings_of_mine"))
    for module.K, computed in [(1, 2), (1, 0), (2, 2)]:
        assert run_job(job_of(mill, add)).rows_computed == computed


def test_nothing_is_reused_where_a_change_could_not_be_seen(mill):
    lock = threading.Lock()
    job = job_of(mill, lambda row: {"n": lock.locked()})
    assert [run_job(job).rows_computed for _ in range(2)] == [2, 2]


def test_nothing_is_reused_after_a_query_that_is_no_literal():
    function = defined("f = lambda row: {'n': len(Q.query('k < @' + row['name']))}", 0)
    assert callable_version(function, "python") != callable_version(function, "python")


@pytest.mark.parametrize(
    ("read", "is_named"),
    [
        ("os.environ['MY_KEY']", True),
        ("os.environ.get('MY_KEY', '')", True),
        ("os.getenv('MY_KEY')", True),
        ("os.environ['MY_' + NAME]", False),
        ("environ['MY_KEY']", False),
        ("variable('MY_KEY')", False),
        ("os.path.expandvars('$MY_KEY')", False),
    ],
)
def test_the_environment_counts_and_is_not_stored(mill, monkeypatch, read, is_named):
    source = "import os\nfrom os import environ, getenv as variable\nNAME = 'KEY'\nf = lambda row: {'n': len(EDIT)}"
    job = job_of(mill, defined(source, read))
    for secret, other, computed in [
        ("hunter2", "a", 2),
        ("hunter2", "a", 0),
        ("hunter22", "a", 2),
        ("hunter22", "b", 2 * (not is_named)),
    ]:
        monkeypatch.setenv("MY_KEY", secret)
        monkeypatch.setenv("MY_OTHER", other)
        result = run_job(job)
        assert (result.table()["n"].to_pylist(), result.rows_computed) == ([len(secret)] * 2, computed)
    assert not any(b"hunter2" in file.read_bytes() for file in (mill.folder / "out").rglob("*") if file.is_file())


def test_metrics_and_the_stored_job(mill):
    def metrics(limit):
        functions = {"large": lambda row: row["n"] > limit, "small": lambda row: row["n"] < limit}
        return [{"kind": "python", "name": name, "function": function} for name, function in functions.items()]

    for limit, values in [(1, [0.5, 0]), (3, [0, 1])]:
        result = run_job(job_of(mill, dict, metrics=metrics(limit)))
        assert [metric["value"] for metric in result.metrics] == values
    assert result.rows_computed == 0
    assert open_output(result.output).grades()["small_verdict"].to_pylist() == [True, True]
    verdict = verify_output(result.output)
    assert verdict["ok"] and len(verdict["unchecked"]) == 3
    file = mill.write("mine.py", "def same(row): return row")
    assert verify_output(result.output, [f"steps.add.python={file}:same"])["rows_recomputed"] == 2


def test_an_error_names_the_line(mill):
    result = run_job(job_of(mill, defined("import json\n\ndef f(row): return json.loads('')", 0)))
    assert result.table()["add_error"][0].as_py().startswith("python_error: in <cell>, line 3: JSONDecodeError")


def test_a_matrix_over_functions_beside_a_model(mill):
    job = job_of(mill, None) | {
        "matrix": {"steps.add.python": [lambda row: {"prompt": "a"}, lambda row: {"prompt": "b"}]}
    }
    job |= {"model": {"uri": mill.model}, "hardware": {"accelerator": "cpu"}, "sampling": {"max_new_tokens": 1}}
    job["steps"]["ask"] = {"metrics": [{"kind": "python", "function": lambda row: row["prompt"] == "a"}]}
    result = run_job(job)
    assert [(metric["name"], metric["value"]) for run in result.combinations.values() for metric in run.metrics] == [
        ("ask.lambda", 1),
        ("ask.lambda", 0),
    ]
    # Workers are sent the job, and a lambda cannot be pickled.
    step = load_job(job).combinations[0].work.steps[1].job
    assert pickle.loads(pickle.dumps(step)).metrics == step.metrics
    with pytest.raises(JobError, match=r"name it again: add metrics\.0\.function=FILE\.py:lambda"):
        run_job(f"{next(iter(result.combinations.values())).output}/ask/_rowmill/job.yaml")
