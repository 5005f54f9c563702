"""Batches: whatever is killed, lost or edited, each row is billed once, and none is lost."""

import signal
import subprocess
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from rowmill.backends.server import configure
from rowmill.backends.server.batch_apis import BATCH_APIS
from rowmill.runner import open_output, plan_job, run_job
from rowmill.runner.cli import main
from rowmill.runner.output import batch_store
from rowmill.schemas import BudgetError, JobError, PendingError, RunError
from tests.support.billing_servers import KEY, answer_to
from tests.support.buying import prompts
from tests.support.mill import ROWMILL

ROWS = prompts(6, 10)
NEVER = float("inf")
with_each_api = pytest.mark.parametrize("api", ["openai", "anthropic"])
anthropic = pytest.mark.parametrize("api", ["anthropic"])
slow = pytest.mark.slow


@pytest.fixture
def small_batches(api, monkeypatch):
    monkeypatch.setattr(BATCH_APIS[api], "max_requests", 3)


def is_create(method, path):
    return method == "POST" and path.endswith("/batches")


def first_create(fault):
    creates = count()
    return lambda _, *call: fault if is_create(*call) and next(creates) == 0 else None


def sizes(provider):
    return [len(batch.requests) for batch in provider.batches.values()]


def submit(buyer, rows, sections=None, **options):
    buyer.provider.batch_seconds = NEVER
    with pytest.raises(PendingError):
        buyer.run(rows, sections, **{"batch": True, "wait": False} | options)


@with_each_api
def test_no_wait_submits_then_collects_and_a_second_night_bills_only_its_new_rows(buyer, provider, capsys):
    command, provider.batch_seconds = ["run", str(buyer.job([*ROWS, ROWS[0]], batch=True)), "--no-wait"], NEVER
    assert [main(command), main(command), main(["status", buyer.out])] == [5, 5, 0]
    printed = capsys.readouterr()
    assert "at work on 1 batch of 6 requests" in printed.err
    assert "error" not in printed.err
    assert "with 6 requests, is not collected" in printed.out
    provider.finish()
    assert main(command) == 0
    buyer.check([*ROWS, ROWS[0]])
    assert provider.total == pytest.approx(6 * 0.0412 / 2)
    second = buyer.run(rows := prompts(2, 50) + ROWS, batch=True)
    buyer.check(rows)
    assert (sizes(provider), second.rows_computed) == ([6, 2], 2)


def test_embeddings_samples_and_lines_of_a_batch_file(buyer, provider):
    submit(buyer, ROWS[:4], embed := {"task": {"kind": "embed"}})
    provider.finish()
    table = buyer.run(ROWS, embed, batch=True).table()
    assert provider.billed == Counter([*ROWS, "Hello"])
    assert table["out_embedding"].to_pylist() == [[len(row), ord(row[-1])] for row in ROWS]
    assert buyer.status["spending"]["cost"] == pytest.approx(provider.total)
    buyer.out += "-samples"
    assert buyer.run(ROWS, {"sampling": {"n": 2, "temperature": 1}}, batch=True).rows_failed == 0
    buyer.out += "-lines"
    bodies = (
        {"model": "paid", "messages": [{"role": "user", "content": row}], "n": 2, "temperature": 1} for row in ROWS
    )
    lines = [
        {"custom_id": str(at), "method": "POST", "url": "/v1/chat/completions", "body": body}
        for at, body in enumerate(bodies)
    ]
    assert buyer.run(lines, {"input": {"format": "openai_batch"}}, batch=True).rows_failed == 0
    assert sizes(provider) == [4, 2, 12, 12]


@with_each_api
def test_only_expired_cancelled_and_failed_requests_are_sent_again_and_not_for_ever(buyer, provider, log):
    once = dict(zip(ROWS, ["expired", "canceled", 500], strict=False))
    always = {ROWS[3]: 400, ROWS[4]: "expired"}
    provider.outcome = lambda prompt, attempt: always.get(prompt) or (attempt == 1 and once.get(prompt)) or 200
    result = buyer.run(ROWS, batch=True, retries=2)
    assert (sizes(provider), result.errors) == ([6, 4, 1], {"server_refused": 1, "server_error": 1})
    assert KEY not in str(result.table()["out_error"].to_pylist()) + str(log)
    del always[ROWS[4]]
    assert buyer.run(ROWS, batch=True, retries=2, retry_errors=True).errors == {"server_refused": 1}
    assert (sizes(provider)[3:], set(provider.billed.values())) == ([1], {1})


@slow
def test_a_batch_that_fails_as_a_whole_is_explained_and_a_malformed_line_is_its_rows_error(buyer, provider):
    provider.outcome = lambda *_: "malformed"
    with pytest.raises(JobError, match="failed as a whole, and cost nothing: This line is malformed"):
        buyer.run(ROWS, batch=True)
    provider.outcome = lambda prompt, _: "malformed" if prompt == ROWS[2] else 200
    errors = buyer.run(ROWS, batch=True).table()["out_error"].to_pylist()
    assert errors == [None, None, "server_refused: the server says: This line is malformed.", None, None, None]
    assert buyer.status["spending"]["cost"] == pytest.approx(provider.total)


@slow
@with_each_api
def test_only_the_providers_own_words_for_a_spent_account_end_the_run(buyer, provider, monkeypatch):
    error, said = provider.error, ["You have reached your specified API usage limits."]
    monkeypatch.setattr(provider, "error", lambda status, *_: error(status, said[0]))
    provider.outcome = lambda prompt, attempt: 400 if prompt == ROWS[0] and attempt else 200
    with pytest.raises(JobError, match="account's credit"):
        buyer.run(ROWS, batch=True)
    said[0] = "This prompt is invalid: what is my credit balance, and my spend limit?"
    assert (buyer.run(ROWS, batch=True).errors, provider.tries[ROWS[0]]) == ({"server_refused": 1}, 2)


@slow
@with_each_api
def test_a_missing_model_is_the_jobs_error_and_no_rows(buyer, provider):
    provider.outcome = lambda *_: 404
    with pytest.raises(JobError, match="Check the model's name"):
        buyer.run(ROWS, batch=True, retries=0)
    provider.outcome = lambda *_: 200
    buyer.run(ROWS, batch=True, retries=0)
    buyer.check(ROWS)


@pytest.mark.parametrize("api", ["openai", pytest.param("anthropic", marks=slow)])
def test_the_limits_of_size_and_a_full_queue_are_kept(buyer, provider, api, monkeypatch):
    monkeypatch.setattr(BATCH_APIS[api], "max_bytes", 1500)
    provider.queue_size = 0
    with pytest.raises(RunError, match="queue is full of other work"):
        buyer.run(ROWS, batch=True)
    provider.queue_size = 4
    result = buyer.run([*ROWS, *prompts(6, 20), "long " * 400], batch=True)
    assert (result.errors, provider.billed) == ({"server_refused": 1}, Counter(ROWS + prompts(6, 20)))
    assert all(len(data) <= 1500 for name, data in provider.files.items() if name.startswith("file"))


def test_a_tight_budget_is_spent_in_rounds_and_never_passed(buyer, provider):
    rows = prompts(30, 10)
    with pytest.raises(BudgetError):
        buyer.run(rows, batch=True, max_cost=0.5)
    assert 0.3 < provider.total <= 0.5
    assert len(provider.batches) > 2
    buyer.run(rows, batch=True, max_cost=5)
    buyer.check(rows)


def test_input_that_changes_while_a_batch_is_out(buyer, provider):
    submit(buyer, ROWS)
    submit(buyer, edited := [*prompts(2, 50), *reversed(ROWS[1:])])
    provider.finish()
    buyer.run(edited, batch=True)
    buyer.check(edited, ROWS + edited)
    buyer.run(ROWS, batch=True, overwrite=True)
    buyer.check(ROWS, ROWS + edited)
    assert sizes(provider) == [6, 2]


@slow
def test_other_settings_while_a_batch_is_out_and_back_again(buyer, provider):
    submit(buyer, ROWS)
    buyer.run(ROWS, {"prompt": {"template": "other {{ prompt }}"}}, overwrite=True)
    assert buyer.status["spending"]["reserved"] > 0
    provider.finish()
    # With nothing to do, a run still collects what has been paid for.
    buyer.run(ROWS, {"prompt": {"template": "other {{ prompt }}"}})
    provider.batches.clear()
    buyer.run(ROWS, batch=True, overwrite=True)
    buyer.check(ROWS, ROWS + [f"other {row}" for row in ROWS])


@slow
def test_turning_batch_off_waits_for_the_one_that_is_out(buyer, provider):
    submit(buyer, ROWS)
    submit(buyer, rows := ROWS + prompts(2, 50), batch=False)
    provider.finish()
    buyer.run(rows)
    buyer.check(rows)
    assert provider.total == pytest.approx((6 / 2 + 2) * 0.0412)


@slow
def test_old_replies_go_at_a_later_commit(buyer, monkeypatch):
    buyer.run(ROWS, batch=True)
    assert [path.suffix for path in buyer.mill.folder.glob("out/_rowmill/batches/*/*")] == [".replies"]
    monkeypatch.setattr(batch_store, "KEPT_SECONDS", -1)
    buyer.run(ROWS[::-1], batch=True)
    assert not list(buyer.mill.folder.glob("out/_rowmill/batches/*/*"))
    buyer.check(ROWS[::-1])


@slow
def test_a_batch_that_the_key_cannot_reach_is_not_bought_again(buyer, provider):
    submit(buyer, ROWS)
    hidden, provider.batches = provider.batches, {}
    with pytest.raises(JobError, match="another URL or key"):
        buyer.run(ROWS, batch=True)
    provider.batches = hidden
    provider.finish()
    buyer.run(ROWS, batch=True)
    buyer.check(ROWS)


@slow
@with_each_api
def test_results_that_the_provider_has_dropped_count_as_spent(buyer, provider):
    submit(buyer, ROWS)
    provider.finish()
    provider.files.clear()
    next(iter(provider.batches.values())).is_archived = True
    spending = buyer.run(ROWS, batch=True).spending
    buyer.check_table(ROWS)
    assert spending["cost"] > provider.total > spending["cost"] - spending["unconfirmed"]


def test_a_matrix_submits_all_its_combinations_first_and_steps_go_on_as_each_ends(buyer, provider):
    steps = {"draft": {}, "judge": {"prompt": {"template": "judge {{ params.n }} {{ draft_text }}"}}}
    sections = {"steps": steps, "params": {"n": 0}, "matrix": {"params.n": [1, 2]}}
    for expected in ([6], [6, 6, 6]):  # The combinations agree on their first step.
        submit(buyer, ROWS, sections)
        assert sizes(provider) == expected
        provider.batch_seconds = provider.now - min(one.created for one in provider.batches.values())
        provider.finish()
        provider.tick = 0
    provider.tick, provider.batch_seconds = 100, 1000
    result = buyer.run(rows := ROWS + prompts(1, 50), sections, batch=True)
    assert (result.ok, sizes(provider)[3:], set(provider.billed.values())) == (True, [1, 1, 1], {1})
    for number, combination in enumerate(result.combinations.values(), 1):
        expected = [answer_to(f"judge {number} {answer_to(row)}") for row in rows]
        assert combination.table()["judge_text"].to_pylist() == expected


@with_each_api
@pytest.mark.parametrize("fault", ["lose", *(pytest.param(fault, marks=slow) for fault in ("drop", "500"))])
def test_a_lost_reply_to_create_with_a_lagging_list_and_strangers_batches(buyer, provider, fault):
    provider.tick, provider.list_seconds, provider.batch_seconds = 50, 500, 1500
    lose = first_create(fault)

    def with_strangers(number, *call):
        if number < 12:
            provider.add_strangers_batch(len(ROWS) - number % 2)
        return lose(number, *call)

    provider.fault = with_strangers
    buyer.run(ROWS, batch=True, max_cost=5)
    buyer.check(ROWS)
    assert sum(is_create(*call) for call in provider.calls) == 1 + (fault == "drop")


@slow
@anthropic
def test_shards_with_equal_batches_each_adopt_their_own_within_their_shares(buyer, provider):
    rows = prompts(16, 10)
    for index in range(2):
        provider.fault = first_create("lose")
        submit(buyer, rows, shard=(index, 2), max_cost=1.4)
    assert sizes(provider)[0] == sizes(provider)[1] < 8
    assert buyer.status["spending"]["reserved"] <= 1.4
    provider.finish()
    for index in (1, 0):
        buyer.run(rows, batch=True, shard=(index, 2), max_cost=1.4)
    buyer.check(rows)


@slow
def test_a_fallback_is_a_second_batch_within_the_same_budget(buyer, provider):
    provider.outcome = lambda prompt, _: 400 if prompt == ROWS[0] else 200
    sections = {"errors": {"fallback": [{"when": ["server_refused"], "prompt": {"template": "kindly {{ prompt }}"}}]}}
    for _ in range(2):
        submit(buyer, ROWS, sections, max_cost=5)
        provider.finish()
    buyer.run(ROWS, sections, batch=True, max_cost=5)
    buyer.check([f"kindly {ROWS[0]}", *ROWS[1:]])
    assert sizes(provider) == [6, 1]


def test_plan_asks_for_the_sdk(buyer, monkeypatch):
    monkeypatch.setattr(configure, "find_spec", lambda _: None)
    with pytest.raises(JobError, match=r"rowmill\[openai\]"):
        plan_job(buyer.job(ROWS, batch=True))


def test_batches_need_an_output_folder(provider):
    with pytest.raises(JobError, match=r"output\.uri: hardware\.server\.batch needs a folder"):
        run_job(provider.settings(batch=True), data=ROWS)


def prepare_sweep(buyer, store):
    """Two batches and a third for an expired request, under a budget that takes only those two at once."""
    store.restore({})
    buyer.provider.reset()
    buyer.provider.list_seconds = 300
    buyer.provider.outcome = lambda prompt, attempt: "expired" if (prompt, attempt) == (ROWS[1], 1) else 200
    return {"batch": True, "max_cost": 1.1}


@slow
@with_each_api
@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("fault", ["lose", "drop"])
def test_a_kill_at_every_call(buyer, bucket, fault):
    for number in count():
        if not buyer.killed_at_call(bucket, number, fault, ROWS, **(options := prepare_sweep(buyer, bucket))):
            break
        buyer.run(ROWS, **options)
        buyer.check(ROWS)
    assert number > 12


@slow
@with_each_api
@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("fault", ["lose", "cut", "502"])
def test_a_lost_reply_at_every_call(buyer, provider, bucket, fault):
    for number in count():
        options = prepare_sweep(buyer, bucket)
        provider.fault = lambda call, *_, number=number: fault if call == number else None
        buyer.run(ROWS, **options)
        buyer.check(ROWS)
        if len(provider.calls) <= number:
            break
    assert number > 12


@slow
@with_each_api
@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("loses_a_reply", [False, True])
def test_a_kill_at_every_write(buyer, provider, bucket, loses_a_reply):
    """A kill before each write covers one after the last, unless the provider is called between them."""
    for number in count():
        options = prepare_sweep(buyer, bucket)
        provider.fault = first_create("lose" if loses_a_reply else None)
        if not buyer.killed_at_write(bucket, number, False, ROWS, **options):
            break
        buyer.run(ROWS, **options)
        buyer.check(ROWS)
    assert number > 40


@slow
@with_each_api
def test_kill_9_as_the_provider_creates_and_as_it_sends_the_results(spawning_buyer, provider):
    buyer, job = spawning_buyer, spawning_buyer.job(ROWS, batch=True)
    provider.tick = 300
    for is_fatal in (is_create, lambda _, path: path.endswith(("/content", "/results"))):
        with subprocess.Popen([*ROWMILL, "run", job], stderr=subprocess.DEVNULL) as run:
            provider.fault = lambda _, *call, run=run, is_fatal=is_fatal: run.kill() if is_fatal(*call) else None
            assert run.wait(120) == -signal.SIGKILL
    provider.fault = lambda *_: None
    with suppress(PendingError):
        buyer.run(ROWS, batch=True)
    buyer.check(ROWS)


@slow
def test_several_workers_answer_from_the_replies(spawning_buyer):
    result = spawning_buyer.run(rows := prompts(20), batch=True, hardware={"data_parallel": 2})
    spawning_buyer.check(rows)
    assert result.rows_computed == len(open_output(spawning_buyer.out).table()) == 20
