"""The rate limits, under a clock that jumps to whatever is due next."""

import asyncio
import random
import selectors
from bisect import bisect_left
from itertools import accumulate, pairwise

import pytest

from rowmill.backends.server import backend
from rowmill.backends.server.gates import Gates, Ticket
from rowmill.backends.server.rate_limits import RateLimits
from rowmill.backends.types.results import Usage
from rowmill.schemas.hardware import Server
from tests.support.inference_servers import mock_server, served

BOUND = Usage(1000, 4096)


class FakeTime(asyncio.SelectorEventLoop):
    """Each wait ends 2 ms late, as on a real machine."""

    now = 0.0

    def __init__(self):
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                loop.now += timeout and timeout + 0.002
                return []

        super().__init__(Selector())

    def time(self):
        return self.now


def sent(requests, senders=1, bound=BOUND, usage=lambda: Usage(200, 100), seconds=lambda: 2, lanes=16, **limits):
    """(time, tokens) of each request, in order. Each of the `senders` has `requests` of them."""
    log = []

    async def lane(gate, left):
        while left and left.pop():
            async with gate.admit(bound) as ticket:
                used = usage()
                log.append((asyncio.get_running_loop().time(), sum(used.billed_tokens) if used else 0))
                await asyncio.sleep(seconds())
                ticket.settle(used) if used else ticket.refund()

    async def run():
        server = Server(urls="http://127.0.0.1", **limits)
        work = [(Gates(RateLimits(server, senders)), [True] * requests) for _ in range(senders)]
        await asyncio.gather(*(lane(*sender) for sender in work for _ in range(lanes)))

    with asyncio.Runner(loop_factory=FakeTime) as runner:
        runner.run(run())
    return sorted(log)


def busiest(log, seconds=60):
    """The most requests, and the most tokens, in any span of that length."""
    times, totals = [time for time, _ in log], [0, *accumulate(tokens for _, tokens in log)]
    spans = [(start, bisect_left(times, time + seconds)) for start, time in enumerate(times)]
    return max(end - start for start, end in spans), max(totals[end] - totals[start] for start, end in spans)


def per_minute(log):
    return [60 * amount / (log[-1][0] - log[0][0]) for amount in (len(log) - 1, sum(n for _, n in log[:-1]))]


def test_four_senders_keep_600_a_minute_evenly():
    draw = random.Random(0)
    log = sent(200, senders=4, seconds=lambda: draw.uniform(0.1, 3), requests_per_minute=600)
    assert busiest(log)[0] <= 600 and busiest(log, 1)[0] <= 12 and per_minute(log)[0] > 585


def test_late_waits_do_not_add_up_at_a_high_rate():
    assert 11_700 < per_minute(sent(600, seconds=lambda: 0.01, requests_per_minute=12_000))[0] <= 12_000


def test_shares_that_are_no_whole_number_pass_no_window():
    assert busiest(sent(4, senders=4, lanes=2, requests_per_minute=10))[0] <= 10


def test_an_idle_time_earns_no_burst():
    delays = iter([30] * 4 + [0] * 8)
    log = sent(12, seconds=lambda: next(delays), lanes=4, requests_per_minute=60)
    assert min(later - earlier for (earlier, _), (later, _) in pairwise(log)) > 1


def test_tokens_are_paced_by_what_replies_report():
    draw = random.Random(0)
    log = sent(400, usage=lambda: Usage(draw.randint(100, 300), draw.randint(1, 200)), tokens_per_minute=60_000)
    assert busiest(log)[1] <= 60_000 * 1.01 and per_minute(log[20:])[1] > 57_000


def test_the_stricter_limit_holds_and_a_refusal_uses_no_tokens():
    limits = {"tokens_per_minute": 60_000, "requests_per_minute": 120}
    assert per_minute(sent(40, **limits)[5:])[0] == pytest.approx(119, abs=1)
    assert sent(5, usage=lambda: None, tokens_per_minute=100)[-1][0] < 10


def test_a_request_above_the_limit_goes_alone():
    log = sent(3, usage=lambda: Usage(900, 300), lanes=3, tokens_per_minute=1000)
    assert [round(time / 72.6) for time, _ in log] == [0, 1, 2]


def test_a_later_gate_that_refuses_refunds_the_earlier_ones():
    seen = Ticket(BOUND)

    class Gate:
        def __init__(self, ticket):
            self.ticket = ticket

        def admit(self, max_usage):
            return self

        async def __aenter__(self):
            return self.ticket or 1 / 0

        async def __aexit__(self, *_):
            pass

    async def pass_through(*gates):
        async with Gates(*gates).admit(BOUND):
            pass

    asyncio.run(pass_through(Gate(seen)))
    assert (seen.is_lost, seen.usage) == (True, BOUND)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(pass_through(Gate(seen), Gate(None)))
    assert (seen.is_lost, seen.usage) == (False, None)


def test_shards_and_replicas_divide_the_limits(mill, monkeypatch):
    shares = []
    monkeypatch.setattr(backend, "RateLimits", lambda server, share: shares.append(share) or RateLimits(server, share))
    with mock_server() as mock:
        sections = served(mock.url, requests_per_minute=1e6) | {"output": {"rows_per_part": 1}}
        mill.run(list("abcdefgh"), shard=(1, 4), **sections)
        sections["hardware"]["data_parallel"] = 2
        mill.run(list("abcdefgh"), shard=(1, 3), **sections)
        # Only as many as have work.
        mill.run(["a"], shard=(0, 4), **sections)
    assert shares == [4, 6, 1]


def test_waiting_for_a_turn_is_no_timeout_and_keeps_to_a_pause(mill):
    with mock_server(fault=lambda number, _: None if number else 429, retry_after="0.6") as mock:
        run = mill.run(list("abcd"), **served(mock.url, requests_per_minute=240, timeout=0.7, retries=1))
    assert (run["out_text"], run.result.counters["retries"], len(mock.seen)) == (list("ABCD"), 1, 5)
    assert mock.seen[1][0] - mock.seen[0][0] >= 0.6
