"""Two runs never pay for the same rows, and the ledger loses nothing to its compaction."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import product

import pytest

from rowmill.backends.types.funds import Statement
from rowmill.runner import run_job
from rowmill.runner.cli import main
from rowmill.runner.output import claims
from rowmill.runner.output.accounts import Payer
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.output.ledger import LEDGER, Ledger
from rowmill.schemas import BudgetError, JobError, RunError, load_job
from rowmill.schemas.spending import ClaimRecord, Owner, PayingShard, Spending
from tests.support.buying import prompts

ROWS = prompts(12, 10)


def claim_from_afar(folder, age=0.0):
    owner = Owner(id="afar", machine="another", pid=1, started=0)
    folder.write_record(f"{claims.CLAIMS}/afar.json", ClaimRecord(owner=owner, shard=None, written=time.time() - age))


@pytest.mark.parametrize(
    "sections",
    [{}, pytest.param({"matrix": {"prompt.system": ["Be brief."]}}, marks=pytest.mark.slow)],
    ids=["job", "matrix"],
)
def test_the_second_of_two_runs_ends_with_status_1_and_pays_nothing(buyer, provider, sections, capsys):
    job, has_begun, may_go_on = buyer.job(ROWS, sections), threading.Event(), threading.Event()
    provider.fault = lambda *_: has_begun.set() or (may_go_on.wait(60) and None)
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(run_job, job)
        assert has_begun.wait(60)
        status = main(["run", str(job)])
        may_go_on.set()
        assert (status, first.result().ok) == (1, True)
    assert "is paying for the rows of" in capsys.readouterr().err
    assert set(provider.billed.values()) == {1}


def test_another_machines_claim_holds_until_it_expires(buyer):
    claim_from_afar(OutputFolder(buyer.out))
    with pytest.raises(RunError, match="another machine"):
        buyer.run(ROWS, batch=True, price=None)
    claim_from_afar(OutputFolder(buyer.out), claims.EXPIRY_SECONDS + 1)
    buyer.run(ROWS)
    buyer.check(ROWS)
    assert not OutputFolder(buyer.out).listing(claims.CLAIMS)


def test_a_run_that_has_lost_its_claim_stops_paying(buyer, provider, monkeypatch):
    folder = OutputFolder(buyer.out)

    def take_over(*_):
        if len(provider.bill) == 3:
            for stamp in folder.listing(claims.CLAIMS):
                folder.remove(stamp.path)
            claim_from_afar(folder)
            monkeypatch.setattr(claims, "RENEWAL_SECONDS", 0)

    provider.fault = take_over
    with pytest.raises(RunError, match="another run has taken it over"):
        buyer.run(prompts(200), concurrency=1)
    assert len(provider.bill) < 30


@pytest.mark.slow
def test_shards_may_claim_together_unless_they_share_a_part(tmp_path):
    shards = [PayingShard(plan_id="plan", index=index, count=count) for count in (2, 3, 4) for index in range(2)]
    for first, second in product(shards, repeat=2):
        with closing(Payer(OutputFolder(str(tmp_path)))) as one, closing(Payer(OutputFolder(str(tmp_path)))) as other:
            one.claim(first)
            is_refused = True
            with suppress(RunError):
                other.claim(second)
                is_refused = False
        parts = [set(range(shard.index, 24, shard.count)) for shard in (first, second)]
        assert is_refused == bool(parts[0] & parts[1])


@pytest.mark.slow
def test_runs_that_reserve_spend_and_compact_at_once_lose_nothing_and_pass_no_budget(buyer):
    job = load_job(buyer.job(ROWS, max_cost=60))

    def spend(_):
        """Each unit has an account of its own, so that there is much to compact."""
        spent = 0
        with closing(Payer.of(job, is_sample=True)) as payer, suppress(BudgetError):
            while True:
                with payer.account(job) as account:
                    if account(Statement(needed=1.0, wanted=2.0, is_idle=True)):
                        spent += 1
                        account(Statement(Spending(cost=1.0), is_idle=True))
        return spent

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(spend, range(4))) == 60
    folder = OutputFolder(buyer.out)
    assert Ledger(folder).read().summary()["cost"] == 60
    assert len(folder.listing(LEDGER)) < 45


def test_a_damaged_ledger_stops_the_spending(buyer, provider):
    buyer.run(ROWS)
    path = max(buyer.mill.folder.glob("out/_rowmill/ledger/*"))
    stored = json.loads(path.read_text())
    stored["entries"][0]["spent"]["cost"] = 0
    path.write_text(json.dumps(stored))
    with pytest.raises(JobError, match="what has been spent is not known"):
        buyer.run(ROWS + prompts(1), max_cost=10)
    assert len(provider.bill) == 12
