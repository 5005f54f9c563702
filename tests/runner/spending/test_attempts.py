"""A fallback at a paid provider: each attempt is bought once, within the budget."""

from collections import Counter
from itertools import count

import pytest

from rowmill.runner import plan_job
from rowmill.runner.cli import main
from rowmill.schemas import BudgetError, JobError, PendingError
from tests.support.buying import prompts

ROWS = prompts(8, 10)
REFUSED = ROWS[1::3]
FALLBACK = {"errors": {"fallback": [{"when": "server_refused", "prompt": {"system": "Please."}}]}}


@pytest.fixture(autouse=True)
def refuses_at_first(provider):
    provider.outcome = lambda prompt, attempt: 400 if prompt in REFUSED and attempt == 1 else 200


def test_each_attempts_batch_is_bought_once_across_runs_that_do_not_wait(buyer, provider):
    for batches in (1, 2):
        provider.batch_seconds = float("inf")
        for _ in range(2):
            with pytest.raises(PendingError):
                buyer.run(ROWS, FALLBACK, wait=False, batch=True)
        assert (len(provider.batches), buyer.status["complete"]) == (batches, False)
        provider.finish()
    result = buyer.run(ROWS, FALLBACK, wait=False, batch=True)
    buyer.check(ROWS)
    assert result.table()["out_attempt"].to_pylist() == [int(row in REFUSED) for row in ROWS]
    assert provider.tries == Counter(ROWS + REFUSED)


@pytest.mark.slow
def test_shards_keep_one_budget_over_all_attempts(buyer, provider):
    for index in range(2):
        with pytest.raises(BudgetError):
            buyer.run(ROWS, FALLBACK, shard=(index, 2), max_cost=0.9)
    assert 0 < provider.total <= 0.9
    for index in range(2):
        buyer.run(ROWS, FALLBACK, shard=(index, 2), max_cost=5)
    buyer.check_table(ROWS)
    # After a refusal, a trivial prompt shows that the server works. That is billed too.
    assert {row: provider.billed[row] for row in ROWS} == dict.fromkeys(ROWS, 1)
    assert buyer.status["spending"]["cost"] == pytest.approx(provider.total)


def test_an_entry_that_would_get_a_batchs_stored_refusal_is_refused(buyer):
    entry = {"when": "server_refused", "hardware": {"server": {"batch": False}}}
    with pytest.raises(JobError, match=r"errors\.fallback\.0: it asks what an earlier attempt's batch has asked"):
        plan_job(buyer.job(ROWS, {"errors": {"fallback": [entry]}}, batch=True))


def test_a_rows_cost_adds_up_over_its_attempts(buyer, provider):
    rows, entry = prompts(3, 30), {"when": "bad_output", "sampling": {"json_schema": None}}
    # The provider's answers are no JSON, so each row is billed under the schema and then without it.
    sections = {"sampling": {"json_schema": {"type": "object"}}, "errors": {"fallback": [entry]}}
    table = buyer.run(rows, sections).table()
    assert (table["out_attempt"].to_pylist(), provider.billed) == ([1] * 3, Counter(rows * 2))
    bills = [sum(cost for prompt, cost in provider.bill if prompt == row) for row in rows]
    assert table["out_cost"].to_pylist() == pytest.approx(bills)


def test_plan_and_status_follow_a_later_attempt(buyer, provider, capsys):
    def planned(**options):
        return plan_job(buyer.job(ROWS, FALLBACK, batch=True, **options))

    fresh = planned()
    provider.batch_seconds = float("inf")
    with pytest.raises(PendingError):
        buyer.run(ROWS, FALLBACK, wait=False, batch=True)
    out = planned()
    assert (out["requests_in_batches"], out["most_new_tokens_left"], out["cost"]["low"]) == (len(ROWS), 0, 0)
    assert 0 < out["cost"]["high"] < fresh["cost"]["high"] and out["fallback"][0]["rows_undecided"] == len(ROWS)
    provider.finish()
    # The first attempt is collected, and the money ends before the second is submitted.
    with pytest.raises(BudgetError):
        buyer.run(ROWS, FALLBACK, batch=True, max_cost=provider.total + 0.01)
    counts = [(attempt["rows_tried"], attempt["rows_waiting"]) for attempt in buyer.status["attempts"]]
    stopped, spent = planned(), provider.total
    assert counts == [(len(ROWS), 0), (0, len(REFUSED))] and main(["status", buyer.out]) == 0
    assert (stopped["rows_reused"], stopped["fallback"][0]["rows_left"]) == (len(ROWS) - len(REFUSED), len(REFUSED))
    assert (stopped["most_new_tokens_left"], stopped["cost"]["assumptions"]) == (8 * len(REFUSED), [])
    provider.batch_seconds = float("inf")
    with pytest.raises(PendingError):
        buyer.run(ROWS, FALLBACK, wait=False, batch=True)
    assert planned()["cost"]["high"] == 0 and main(["plan", str(buyer.mill.folder / "job.yaml")]) == 0
    printed = capsys.readouterr().out
    assert "3 more wait for it" in printed and "3 requests have been submitted already" in printed
    provider.finish()
    assert 0 < stopped["cost"]["low"] < provider.total - spent < stopped["cost"]["high"]


@pytest.mark.slow
def test_plan_leaves_out_the_rows_that_a_later_attempt_has_bought(buyer, provider):
    entries = [*FALLBACK["errors"]["fallback"], {"when": "server_refused", "prompt": {"system": "I insist."}}]
    provider.outcome = lambda prompt, attempt: 400 if prompt in ROWS and attempt == 1 else 200
    budgets = count(0.5, 0.04)  # Each has the money for about one more row.
    while (bought := sum(provider.billed[row] for row in ROWS)) <= 4:
        with pytest.raises(BudgetError):
            buyer.run(ROWS, {"errors": {"fallback": entries}}, max_cost=next(budgets), concurrency=1)
    second, third = plan_job(buyer.job(ROWS, {"errors": {"fallback": entries}}, concurrency=1))["fallback"]
    assert bought < len(ROWS) and (second["rows_left"], third["rows_left"]) == (len(ROWS) - bought, 0)
    assert [attempt["rows_tried"] for attempt in buyer.status["attempts"]] == [len(ROWS), 4, 0]
    assert (second["rows_undecided"], third["rows_undecided"]) == (0, 4)
