"""Live requests: the ledger equals the provider's bill, and that never passes the budget."""

import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import psutil
import pytest

from rowmill.runner import plan_job, run_job, verify_output
from rowmill.runner.cli import main
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.ledger import Ledger
from rowmill.schemas import BudgetError, JobError
from tests.support.agents import TOOLS
from tests.support.billing_servers import CACHED_TOKENS, KEY_VARIABLE, THOUGHT_TOKENS
from tests.support.buying import prompts
from tests.support.mill import ROWMILL
from tests.support.processes import has_ended, wait_until

ROWS = prompts(12, 10)
# What the provider charges for one of these rows, and a little more than is reserved for it.
ROW_COST, MAX_ROW_COST = 0.0412, 0.4
slow = pytest.mark.slow
with_each_api = pytest.mark.parametrize("api", ["openai", pytest.param("anthropic", marks=slow)])


def is_request(method, path):
    return method == "POST"


@with_each_api
def test_run_status_and_the_report_give_the_bill_and_a_second_night_adds_only_its_new_rows(buyer, provider, capsys):
    first = buyer.run(ROWS)
    buyer.check(ROWS)
    assert first.spending["this_run"] == pytest.approx(12 * ROW_COST)
    rows = ROWS[1:] + prompts(2, 50)
    assert main(["run", str(buyer.job(rows))]) == 0
    buyer.check(rows, [*ROWS, *rows])
    assert main(["status", buyer.out]) == 0
    printed, tokens = (
        capsys.readouterr().out,
        f"({14 * CACHED_TOKENS} cached), 112 new tokens ({14 * THOUGHT_TOKENS} th",
    )
    assert "spent: 0.577, 0.0824 of it in this run; 14 requests" in printed
    assert "spent     0.577; 14 requests" in printed
    assert printed.count(tokens) == 2
    assert "<dd>0.577</dd>" in (buyer.mill.folder / "out/_rowmill/report.html").read_text()


@with_each_api
def test_a_budget_ends_the_run_with_status_4_and_raising_it_buys_nothing_twice(buyer, provider, capsys):
    assert main(["run", str(buyer.job(ROWS, max_cost=0.6))]) == 4
    # Only one request fits at a time, so the run has waited for each.
    assert 0.6 - MAX_ROW_COST < provider.total <= 0.6
    assert f"budget.max_cost: {provider.total:.3f} of 0.60 is spent" in capsys.readouterr().err
    spent = provider.total
    with pytest.raises(BudgetError, match=r"Raise budget\.max_cost"):
        buyer.run(ROWS, max_cost=0.6)
    assert provider.total == spent
    buyer.run(ROWS, max_cost=1.0)
    buyer.check(ROWS)


@slow
def test_overwrite_does_not_renew_the_budget(buyer, provider):
    buyer.run(ROWS, max_cost=1.0)
    with pytest.raises(BudgetError):
        buyer.run(ROWS, {"prompt": {"system": "Be brief."}}, overwrite=True, max_cost=1.0)
    assert 12 * ROW_COST < provider.total == pytest.approx(buyer.status["spending"]["cost"])
    assert provider.total <= 1.0


def test_a_lost_reply_counts_at_its_most_and_a_refused_request_at_nothing(buyer, provider):
    posts = count()
    provider.fault = lambda _, *call: {2: "lose", 4: 429, 5: 500}.get(next(posts)) if is_request(*call) else None
    spending = buyer.run(ROWS, concurrency=1).spending
    assert ROW_COST < spending["unconfirmed"] < MAX_ROW_COST
    assert spending["cost"] - spending["unconfirmed"] == pytest.approx(provider.total - ROW_COST)


def test_steps_and_combinations_share_one_budget(buyer, provider):
    steps = {"draft": {}, "judge": {"prompt": {"template": "judge {{ params.n }} {{ prompt }}"}}}
    sections = {"steps": steps, "params": {"n": 0}, "matrix": {"params.n": [1, 2]}}
    result = buyer.run(ROWS[:4], sections, max_cost=0.8)
    assert [failure["exit_status"] for failure in result.failures.values()] == [4]
    assert provider.total <= 0.8
    result = buyer.run(ROWS[:4], sections, max_cost=2.0)
    assert set(provider.billed.values()) == {1}
    first, second = result.combinations.values()
    assert first.spending["cost"] + second.spending["cost"] == pytest.approx(provider.total)
    assert first.steps["draft"].spending["cost"] == pytest.approx(4 * ROW_COST)
    assert f"<dd>{provider.total:.3f}</dd>" in (buyer.mill.folder / "out/_rowmill/report.html").read_text()
    # A step that is run by itself, from its stored job, is still within the outermost budget.
    stored = f"{first.steps['draft'].output}/_rowmill/job.yaml"
    assert main(["run", stored, "prompt.system=Other", "budget.max_cost=0.6", "--overwrite"]) == 4
    assert provider.total == pytest.approx(result.spending["cost"])


@pytest.mark.parametrize("tools", [None, pytest.param("tools.py", marks=slow)])
def test_episodes_keep_to_the_budget_and_no_turn_is_bought_twice(buyer, provider, tools):
    buyer.mill.write("tools.py", TOOLS)
    rows = [{"prompt": row, "later": [f"more on {row}", f"last on {row}"]} for row in ROWS[:6]]
    episode = {"episode": {"user_turns_column": "later", "tools": tools}}
    for max_cost in (2.3, 2.5) if tools else (0.7, 0.9):
        with pytest.raises(BudgetError):
            buyer.run(rows, episode, max_cost=max_cost)
        assert 0 < provider.total <= max_cost
    result = buyer.run(rows, episode, max_cost=9.0)
    assert result.spending["cost"] == pytest.approx(provider.total)
    assert (len(provider.bill), len(provider.billed), result.rows_failed) == (18, 18, 0)
    assert not list(buyer.mill.folder.glob("out/_rowmill/turns/*"))


def test_each_shard_has_its_share_however_late_it_starts_and_however_often(buyer, provider):
    rows, spent = prompts(48, 10), []
    for index in (0, 0, 1, 0):
        before = provider.total
        with pytest.raises(BudgetError, match="only its share"):
            buyer.run(rows, shard=(index, 2), max_cost=1.6)
        spent.append(provider.total - before)
    assert spent == pytest.approx([spent[0], 0, spent[0], 0])
    assert 0.8 - MAX_ROW_COST < spent[0] <= 0.8
    for index in (1, 0):
        buyer.run(rows, shard=(index, 2), max_cost=4.0)
    buyer.check(rows)


def test_verify_pays_for_every_attempt_out_of_the_one_budget(buyer, provider):
    provider.outcome = lambda prompt, _: 400 if prompt == ROWS[0] else 200
    entry = {"prompt": {"template": "kindly {{ prompt }}"}, "hardware": {"server": {"concurrency": 1}}}
    buyer.run(ROWS, {"errors": {"fallback": [{"when": ["server_refused"]} | entry]}}, max_cost=5)
    before, verdict = provider.total, verify_output(buyer.out, [f"hardware.server.api_key_env={KEY_VARIABLE}"])
    assert (verdict["problems"], verdict["rows_recomputed"]) == ([], len(ROWS))
    assert before < provider.total == pytest.approx(buyer.status["spending"]["cost"])


def test_a_key_in_place_of_its_variables_name_is_not_repeated(buyer):
    with pytest.raises(JobError, match="the name of the variable") as error:
        plan_job(buyer.job(ROWS, api_key_env="sk-made-up-123"))
    assert "made-up" not in str(error.value)


def test_try_verify_measure_and_the_probe_are_in_the_ledger_and_the_budget(buyer, provider):
    job = str(buyer.job(ROWS, batch=True))
    assert main(["try", job, "--rows", "2"]) == 0
    plan_job(job, measure=True)
    assert provider.total == pytest.approx(14 * ROW_COST)
    assert main(["try", job, f"budget.max_cost={provider.total}"]) == 4
    run_job(job)
    key = f"hardware.server.api_key_env={KEY_VARIABLE}"
    before = provider.total
    assert verify_output(buyer.out, [key], rows=2)["ok"]
    assert before < provider.total == pytest.approx(buyer.status["spending"]["cost"])
    with pytest.raises(BudgetError):
        verify_output(buyer.out, [key, f"budget.max_cost={provider.total}"])
    provider.reset()
    buyer.out += "-vectors"
    with pytest.raises(BudgetError):
        buyer.run(ROWS, {"task": {"kind": "embed"}}, max_cost=0.001)
    assert provider.total == 0


@pytest.mark.parametrize(
    ("sections", "options", "message"),
    [
        ({}, {"max_cost": 1, "price": None}, r"hardware\.server\.price: budget\.max_cost needs it"),
        ({"steps": {"a": {}, "b": {"hardware": {"server": {"price": None}}}}}, {"max_cost": 1}, r"step b: .*price"),
        ({"steps": {"a": {"budget": {"max_cost": 1}}}}, {}, "belongs at the top"),
        ({"matrix": {"budget.max_cost": [1, 2]}}, {}, "the same for all combinations"),
        ({"episode": {"user_turns_column": "later"}}, {"batch": True}, r"hardware\.server\.batch: an episode"),
        ({}, {"batch": True, "urls": ["http://127.0.0.1:1", "http://127.0.0.1:2"]}, "Keep one URL"),
    ],
)
def test_what_cannot_be_kept_is_refused_at_plan(buyer, sections, options, message):
    with pytest.raises(JobError, match=message):
        plan_job(buyer.job(ROWS, sections, **options))


@slow
def test_many_requests_share_one_write_to_the_ledger(buyer):
    buyer.run(prompts(200), {"output": {"rows_per_part": 200}}, max_cost=100)
    (entry,) = Ledger(OutputFolder(buyer.out)).read().entries.values()
    assert entry.spent.requests == 200
    assert entry.number < 20


def finish_after_a_kill(buyer, rows, max_cost):
    """The ledger must cover the bill at once, and the budget must hold however often the job is run again."""
    spending = Ledger(OutputFolder(buyer.out)).read().summary() or {"cost": 0}
    assert buyer.provider.total <= spending["cost"] + 1e-9
    with suppress(BudgetError):
        buyer.run(rows, max_cost=max_cost, concurrency=2)
    assert buyer.provider.total <= max_cost
    buyer.run(rows, max_cost=100)
    buyer.check_table(rows)


@pytest.mark.parametrize("numbers", [[4], pytest.param(count(), marks=slow)], ids=["one", "every"])
def test_a_kill_at_a_call(buyer, provider, bucket, numbers):
    for number in numbers:
        if not buyer.killed_at_call(bucket, number, "lose", ROWS[:8], max_cost=1.0, concurrency=2):
            assert number > 8
            break
        finish_after_a_kill(buyer, ROWS[:8], 1.0)
        bucket.restore({}), provider.reset()


@slow
@pytest.mark.parametrize("after", [False, True])
def test_a_kill_at_every_write(buyer, provider, bucket, after):
    for number in count():
        if not buyer.killed_at_write(bucket, number, after, ROWS[:6], max_cost=0.8, concurrency=2):
            break
        finish_after_a_kill(buyer, ROWS[:6], 0.8)
        bucket.restore({}), provider.reset()
    assert number > 20


@slow
@with_each_api
def test_a_lost_reply_at_every_call(buyer, provider, bucket):
    for number in range(1, 7):
        provider.fault = lambda call, *_, number=number: "lose" if call == number else None
        finish_after_a_kill(buyer, ROWS[:6], 0.8)
        bucket.restore({}), provider.reset()


@slow
def test_shards_that_run_at_once_keep_to_the_budget(buyer, provider):
    job = buyer.job(rows := prompts(60, 10), max_cost=2.0)

    def run(index):
        with pytest.raises(BudgetError):
            run_job(job, shard=(index, 3))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run, range(3)))
    assert 2.0 - 3 * MAX_ROW_COST < provider.total <= 2.0
    buyer.run(rows, max_cost=4.0)
    buyer.check(rows)


@slow
@pytest.mark.parametrize("rows_per_part", [4, 40], ids=["workers", "replicas"])
def test_several_processes_keep_to_the_budget_and_buy_nothing_twice(spawning_buyer, provider, rows_per_part):
    buyer, rows, sections = spawning_buyer, prompts(40, 10), {"output": {"rows_per_part": rows_per_part}}
    with pytest.raises(BudgetError):
        buyer.run(rows, sections, max_cost=1.5, hardware={"data_parallel": 3})
    assert 1.5 - MAX_ROW_COST < provider.total <= 1.5
    buyer.run(rows, sections, max_cost=2.5, hardware={"data_parallel": 3})
    buyer.check(rows)


@slow
@pytest.mark.parametrize("victim", ["run", "replica", "worker"])
def test_kill_9_forfeits_little_more_than_was_in_flight(spawning_buyer, provider, victim):
    buyer, rows, workers = spawning_buyer, prompts(40, 10), 2 if victim == "worker" else 1
    job = buyer.job(rows, max_cost=20, concurrency=4, hardware={"data_parallel": workers})
    killed, held = threading.Event(), []

    def hold(number, *call):
        if is_request(*call) and len(provider.bill) >= 16 and not killed.is_set():
            held.append(number)
            killed.wait(60)

    def stored_rows():
        return (status := buyer.status)["rows_finished"] + status.get("rows_saved", 0)

    provider.fault = hold
    with subprocess.Popen([*ROWMILL, "run", job, "--json"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        wait_until(lambda: len(held) == 4 * workers and stored_rows() == len(provider.bill))
        process = psutil.Process(run.pid)
        process = process if victim == "run" else process.children()[0]
        ending = [process, *process.children(recursive=True)]
        process.send_signal(signal.SIGKILL)
        # A replica outlives its parent by a moment, in which a reply would let it send another request.
        wait_until(lambda: all(map(has_ended, ending)))
        killed.set()
        output = run.communicate()[0]
    # The rerun waits for no claim to expire.
    spending = buyer.run(rows, max_cost=20).spending if victim == "run" else json.loads(output)["spending"]
    buyer.check_table(rows)
    assert provider.total <= spending["cost"] <= provider.total + 1.25 * 4 * MAX_ROW_COST + 16 * ROW_COST
    assert len(provider.bill) <= 40 + 4
