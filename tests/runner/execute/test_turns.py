"""Rows of several turns advance by themselves, and keep their bits whatever else happens."""

from collections import Counter

import pyarrow.parquet as pq
import pytest

from rowmill.runner import run_job, verify_output
from rowmill.runner.execute import turns
from rowmill.runner.output.status import read_status
from tests.support import agents
from tests.support.mill import read_output
from tests.support.processes import has_ended, running, wait_until
from tests.support.texts import prompts

pytestmark = pytest.mark.usefixtures("agent")
ROWS = [{"prompt": text, "goal": 10 + at} for at, text in enumerate(prompts(16, longest=6))]
SETTINGS = {"episode": {"environment": "pile.py:Pile"}, "sampling": {"temperature": 1, "logprobs": True}}
# The environment logs what it does, and before a call runs whatever a test has put into `before_call`.
LOGGING = """
import os, pathlib, time
HERE = pathlib.Path(__file__).parent

def log(*words):
    with open(HERE / "log", "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

def logged():
    return (HERE / "log").read_text().splitlines()
"""


def write_pile(mill, before_call="pass"):
    source = agents.ENVIRONMENT.replace(
        "        self.goal,", "        log('reset', goal)\n        self.calls = 0\n        self.goal,"
    )
    hook = "        self.calls += 1\n        exec((HERE / 'before_call').read_text())\n        self.sacks +="
    source = source.replace("        self.sacks +=", hook).replace("(self):", "(self):\n        log('end', self.goal)")
    mill.write("pile.py", LOGGING + source)
    mill.write("before_call", before_call)
    (mill.folder / "log").write_text("")


def logged(mill):
    return [tuple(line.split()) for line in (mill.folder / "log").read_text().splitlines()]


def test_the_bits_follow_neither_the_batch_nor_the_parts_nor_the_tools_delays(mill, agent):
    agent(eagerness=2)
    write_pile(mill)
    expected = mill.run(ROWS, **SETTINGS)
    assert (expected.result.reproducibility, len(set(expected["out_turns"])) > 3) == ("row", True)
    write_pile(mill, "time.sleep(os.urandom(1)[0] / 10_000)")
    for hardware, size in (
        ({"max_batch_rows": 1, "prefix_sharing": False}, 16),
        ({"max_batch_rows": 5, "threads": 2}, 3),
    ):
        assert mill.run(ROWS, **SETTINGS, hardware=hardware, output={"rows_per_part": size}).table == expected.table


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_a_turn_computes_only_its_new_tokens(mill, agent, family):
    agent(answers=[], family=family)
    run = mill.run(ROWS[:1], episode={"tools": "tools.py"}, hardware={"speculation": False})
    assert run["out_turns"] == [8]
    assert run.result.counters["tokens_computed"] == run["out_prompt_tokens"][0] + len(run["out_token_ids"][0]) - 1


@pytest.mark.slow
@pytest.mark.parametrize("where", ["mill", pytest.param("spawning_mill", marks=pytest.mark.slow)])
def test_a_slow_tool_holds_up_no_other_row(request, agent, where):
    mill = request.getfixturevalue(where)
    agent(answers=[])
    write_pile(
        mill, "while self.goal == 10 and sum(line.startswith('end') for line in logged()) < 15: time.sleep(0.01)"
    )
    run = mill.run(ROWS, **SETTINGS, hardware={"max_batch_rows": 2}, output={"rows_per_part": 4})
    assert (run.result.rows_failed, logged(mill)[-1]) == (0, ("end", "10"))


@pytest.mark.slow
def test_only_so_many_episodes_are_open(mill, agent, monkeypatch):
    monkeypatch.setattr(turns, "MAX_OPEN_ROWS", 5)
    agent(answers=[])
    write_pile(mill, "while len(logged()) < 5: time.sleep(0.01)")
    mill.run(ROWS, **SETTINGS, hardware={"max_batch_rows": 1})
    kinds = [kind for kind, _ in logged(mill)]
    assert max(2 * kinds[:at].count("reset") - at for at in range(len(kinds))) == 5


@pytest.mark.parametrize(
    "hardware", [{"batching": "left_pad"}, pytest.param({"backend": "jax", "threads": None}, marks=pytest.mark.slow)]
)
def test_at_level_batch_episodes_go_in_lockstep(mill, in_float32, hardware):
    write_pile(mill, "time.sleep(os.urandom(1)[0] / 10_000)")
    first, second = (mill.run(ROWS, **SETTINGS, hardware=hardware | {"max_batch_rows": 6}) for _ in range(2))
    assert (first.result.reproducibility, first.table) == ("batch", second.table)
    assert first["out_messages"] == mill.run(ROWS, **SETTINGS)["out_messages"]
    verdict = verify_output(first.folder)
    assert (verdict["problems"], verdict["comparison"]) == ([], "bit for bit")


def test_a_failure_that_may_not_recur_costs_its_batch_the_level(mill, agent):
    agent(answers=[])
    write_pile(mill, "self.goal == 10 and os._exit(1)")
    run = mill.run(ROWS[:3], **SETTINGS, hardware={"batching": "left_pad"})
    assert (run.error_codes, run.result.reproducibility) == (["tool_crashed", None, None], "none")


def test_a_tool_that_misbehaves_costs_only_its_own_row(mill, agent, capfd):
    agent(answers=[])
    write_pile(mill)
    episode = SETTINGS["episode"] | {"max_turns": 3, "timeout": 3}
    expected = mill.run(ROWS[:6], **SETTINGS | {"episode": episode})
    faults = ["time.sleep(1000)", "os.kill(os.getpid(), 9)", "raise ValueError('x' * 10**8)", "print('{' * 10**5)"]
    write_pile(mill, f"self.calls == 2 and exec({[*faults, '', '']}[self.goal - 10])")
    table = mill.run(ROWS[:6], "out", **SETTINGS | {"episode": episode}).table
    assert (table[3:], "{{" in capfd.readouterr().out) == (expected.table[3:], False)
    codes = [error.partition(":")[0] for error in table["out_error"].to_pylist()[:3]]
    assert codes == ["tool_timeout", "tool_crashed", "reply_too_long"]
    assert table["out_messages"].to_pylist()[:3] == [chat[:4] for chat in expected["out_messages"][:3]]
    assert verify_output(mill.folder / "out")["problems"] == []
    write_pile(mill)
    again = mill.run(ROWS[:6], "out", retry_errors=True, **SETTINGS | {"episode": episode})
    assert (again.table[:2], {goal for _, goal in logged(mill)}) == (expected.table[:2], {"10", "11"})


@pytest.mark.slow
def test_a_job_whose_every_reset_fails_ends_without_the_model(spawning_mill):
    spawning_mill.write("pile.py", agents.ENVIRONMENT.replace("random.randrange(100)", "1 / 0"))
    run = spawning_mill.run(ROWS, **SETTINGS, output={"rows_per_part": 4})
    assert set(run.error_codes) == {"environment_failed"}


@pytest.mark.parametrize(
    ("turns", "workers"),
    [([2], 1), pytest.param([1, 2, 3, 4, 5, 6, 7], 2, marks=pytest.mark.slow)],
    ids=["one", "every"],
)
def test_a_kill_at_a_turn_changes_no_bit_and_repeats_no_finished_episode(mill, agent, turns, workers):
    agent(eagerness=3)
    write_pile(mill)
    expected = mill.run(ROWS, **SETTINGS)
    calls = {str(row["goal"]): len(row["out_messages"]) // 2 - 1 for row in expected.table.to_pylist()}
    assert max(calls.values()) >= max(turns)
    job = mill.job(
        ROWS, "out", **SETTINGS, output={"rows_per_part": 16 // workers}, hardware={"data_parallel": workers}
    )
    write_pile(mill)
    for turn in turns:
        mill.write("before_call", f"self.calls == {turn} and (log('stuck', self.goal), time.sleep(1000))")
        with running(job) as run:
            ended = sum(count < turn for count in calls.values())
            stuck = len(logged(mill))
            wait_until(lambda: run.poll() is not None or _has_settled(mill, stuck, ended))  # noqa: B023
            assert run.poll() is None, run.stderr.read()
            started = run.children(recursive=True)
        wait_until(lambda: all(map(has_ended, started)), 30)  # noqa: B023
    status = read_status(str(mill.folder / "out"))
    assert status["rows_finished"] + status.get("rows_saved", 0) == ended > 0
    mill.write("before_call", "pass")
    run_job(job)
    assert read_output(mill.folder / "out") == expected.table
    assert Counter(goal for kind, goal in logged(mill) if kind == "end") == dict.fromkeys(calls, 1)
    assert not list((mill.folder / "out/_rowmill/saved").glob("*"))


def _has_settled(mill, since, ended):
    """Whether `ended` episodes are stored, and all the others are stuck in a call."""
    stuck = sum(kind == "stuck" for kind, _ in logged(mill)[since:])
    if stuck < len(ROWS) - ended:
        return False
    try:
        files = [*mill.folder.glob("out/_rowmill/saved/*"), *mill.folder.glob("out/data/*")]
        return len({key for file in files for key in pq.read_table(file)["out_key"].to_pylist()}) == ended
    except FileNotFoundError:
        return False
