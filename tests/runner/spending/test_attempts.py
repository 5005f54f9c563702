"""A fallback at a paid provider: each attempt is bought once, within the budget."""

from collections import Counter

import pytest

from rowmill.runner import plan_job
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
