"""Runs jobs against a provider that keeps a bill, and holds the outcome against that bill."""

from collections import Counter
from contextlib import suppress

import pytest

from rowmill.runner import open_output, run_job
from rowmill.schemas import RowmillError
from tests.support.billing_servers import answer_to
from tests.support.mill import merged
from tests.support.storage_faults import WRITES, Killed, Saboteur


def prompts(count, start=0):
    return [f"ticket {number}" for number in range(start, start + count)]


class Buyer:
    """One job, whose output is `out`."""

    def __init__(self, mill, provider):
        self.mill, self.provider, self.out = mill, provider, str(mill.folder / "out")

    def job(self, rows, sections=None, **options):
        """`options` are those of `Provider.settings`."""
        settings = self.provider.settings(**options) | {"output": {"rows_per_part": 4}}
        return self.mill.job(rows, self.out, **merged(settings, sections or {}))

    def run(self, rows, sections=None, wait=True, overwrite=False, retry_errors=False, shard=None, **options):
        job = self.job(rows, sections, **options)
        return run_job(job, wait=wait, overwrite=overwrite, retry_errors=retry_errors, shard=shard)

    @property
    def status(self):
        return open_output(self.out).status

    def check(self, rows, billed=None):
        """The table has every row's answer, each prompt was billed once, and the ledger equals the bill."""
        self.check_table(rows)
        assert self.provider.billed == Counter(set(rows if billed is None else billed))
        spending = self.status["spending"]
        assert (spending["cost"], spending["reserved"]) == (pytest.approx(self.provider.total), 0)
        assert "batches" not in self.status

    def check_table(self, rows):
        assert open_output(self.out).table()["out_text"].to_pylist() == list(map(answer_to, rows))

    def killed_at_write(self, store, number, after, rows, **options):
        """Run until that write to storage. Returns whether there was one."""
        saboteur = Saboteur(number, Killed(), after, WRITES)
        with saboteur.attacking(store.kind), suppress(Killed, RowmillError):
            self.run(rows, **options)
        return saboteur.fired

    def killed_at_call(self, store, number, fault, rows, **options):
        """Run until that call of the provider. From then on, nothing reaches it or storage."""
        saboteur = Saboteur(-1, Killed(), False)

        def kill(call, *_):
            saboteur.fired |= call >= number
            return fault if call == number else "drop" if call > number else None

        self.provider.fault = kill
        with saboteur.attacking(store.kind), suppress(Killed, RowmillError):
            self.run(rows, **options)
        self.provider.fault = lambda *_: None
        return saboteur.fired
