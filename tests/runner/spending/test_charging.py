"""`sum(out_cost)` is what a table's replies cost: each is charged once, to the first row that holds it."""

from collections import Counter
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import open_output, verify_output
from rowmill.schemas import BudgetError, PendingError
from tests.support.buying import prompts
from tests.support.lakes import LAKES

slow = pytest.mark.slow
# In parts of four rows. Each prompt has a price of its own, and `a` and `bb` are in several parts.
ROWS = ["a", "bb", "a", "ccc", "bb", "dddd", "a", "a", "eeeee", "bb"]
FIRSTS = [row not in ROWS[:at] for at, row in enumerate(ROWS)]


def costs(result, column="out_cost"):
    return result.table()[column].to_pylist()


def price_of(provider, *rows):
    return sum(dict(provider.bill)[row] for row in rows)


def check_sum(result, provider, column="out_cost"):
    """The sum over the table, or over all combinations' rows, is the bill."""
    assert sum(result.grades()[column].to_pylist()) == pytest.approx(provider.total)


def test_a_batchs_reply_is_charged_to_the_first_row_that_is_left(buyer, provider):
    result = buyer.run(ROWS, batch=True)
    assert costs(result) == pytest.approx(
        [price_of(provider, row) * first for row, first in zip(ROWS, FIRSTS, strict=True)]
    )
    written = {path: path.stat().st_mtime_ns for path in buyer.mill.folder.glob("out/data/*")}
    buyer.run(ROWS, batch=True)
    assert written == {path: path.stat().st_mtime_ns for path in written}
    # The rows that were charged for `a` and `bb` go, and the later parts stay as they are.
    rows = ["new", "ccc", "new", "new", *ROWS[4:]]
    check_sum(result := buyer.run(rows, batch=True), provider)
    assert [bool(cost) for cost in costs(result)] == [row not in rows[:at] for at, row in enumerate(rows)]
    buyer.check(rows)


def test_live_replies_are_each_charged_and_their_copies_are_not(buyer, provider):
    check_sum(buyer.run(ROWS), provider)
    assert (provider.billed["a"], provider.billed["bb"]) == (2, 3)
    # A new folder takes one stored reply for all equal rows.
    buyer.out, earlier = f"{buyer.out}-2", {"output": {"reuse_from": [buyer.out]}}
    result = buyer.run(["ccc", *ROWS, "dddd"], earlier)
    assert (result.rows_computed, sum(costs(result))) == (0, pytest.approx(price_of(provider, *set(ROWS))))


@slow
def test_combinations_that_share_a_step_are_charged_for_it_once(buyer, provider):
    def run(words):
        steps = {"draft": {}, "marked": {"sql": "from draft"}}
        queries = [f"select draft_cost, '{word}' as word from draft order by draft_row" for word in words]
        return buyer.run(prompts(6), {"steps": steps, "matrix": {"steps.marked.sql": queries}})

    for words in ("ab", "b", "cab", "ba"):
        check_sum(result := run(words), provider, "draft_cost")
        first, *others = (costs(one, "draft_cost") for one in result.combinations.values())
        assert all(first) and not any(map(any, others))
    assert len(provider.bill) == 6


@slow
def test_a_combination_whose_batch_ends_late_takes_the_charge_over(buyer, provider):
    """The second needs only replies that are stored, and ends while the first waits."""
    sections = {"matrix": {"input.limit": [10, 3]}, "metrics": [{"kind": "mean", "column": "out_cost"}]}
    buyer.run(ROWS, sections | {"matrix": {"input.limit": [2, 4]}}, batch=True)
    result = buyer.run(ROWS, sections, batch=True)
    check_sum(result, provider)
    assert result.table()["value"].to_pylist() == pytest.approx([provider.total / 10, 0])
    assert [one.rows_computed for one in result.combinations.values()] == [10, 3]


@slow
def test_steps_that_ask_the_same_share_a_batchs_replies(buyer, provider):
    table = buyer.run(ROWS, {"steps": {"one": {}, "two": {}}}, batch=True).table()
    assert sum(table["one_cost"].to_pylist() + table["two_cost"].to_pylist()) == pytest.approx(provider.total)
    assert len(provider.bill) == len(set(ROWS))


@slow
@pytest.mark.parametrize("batch", [False, True])
def test_shards_in_any_order(buyer, provider, batch):
    assert [buyer.run(ROWS, shard=(index, 3), batch=batch).complete for index in (2, 0, 1)] == [False, False, True]
    check_sum(open_output(buyer.out), provider)


@slow
@pytest.mark.parametrize("batch", [False, True])
def test_several_workers(spawning_buyer, provider, batch):
    result = spawning_buyer.run(ROWS * 4, batch=batch, hardware={"data_parallel": 2})
    check_sum(result, provider)


@slow
def test_a_kill_at_any_write(buyer, provider, bucket):
    for number in range(1000):
        provider.reset()
        buyer.out = f"{bucket.uri}/{number}"
        was_killed = buyer.killed_at_write(bucket, number, number % 2, ROWS, batch=True)
        check_sum(result := buyer.run(ROWS, batch=True), provider)
        assert list(map(bool, costs(result))) == FIRSTS
        if not was_killed:
            break
    assert number > 20


@slow
@pytest.mark.parametrize("later", [[], ["and then"]], ids=["rows", "episodes"])
def test_replies_that_were_saved_when_the_budget_ended(buyer, provider, later):
    rows = [{"prompt": row, "later": later} for row in ROWS * 2]
    sections = {"episode": {"user_turns_column": "later"}} if later else {}
    for max_cost in (0.45, 0.6, 0.75):
        with pytest.raises(BudgetError):
            buyer.run(rows, sections, max_cost=max_cost)
    result = buyer.run(rows, sections, max_cost=20.0)
    charged = Counter(row for row, cost in zip(ROWS * 2, costs(result), strict=True) if cost)
    assert charged.keys() == set(ROWS) and charged <= provider.billed
    if not later:  # An unfinished episode's turns go unused once an equal episode has ended.
        check_sum(result, provider)


@slow
@pytest.mark.parametrize("name", list(LAKES))
def test_attempts_and_the_published_table(buyer, provider, name):
    lake, entry = LAKES[name](buyer.mill.folder), {"when": "bad_output", "sampling": {"json_schema": None}}
    sections = {"sampling": {"json_schema": {"type": "object"}}, "errors": {"fallback": [entry]}}
    sections |= {"input": {"id_column": "id"}, "output": {"publish": lake.settings}}
    rows = [{"id": number, "prompt": row} for number, row in enumerate(ROWS)]
    with pytest.raises(PendingError):
        buyer.run(rows, sections, wait=False, batch=True)
    for night in (rows, rows[1:]):
        check_sum(buyer.run(night, sections, batch=True), provider)
        assert sum(lake.table()["out_cost"].to_pylist()) == pytest.approx(provider.total)
    assert (len(provider.bill), verify_output(buyer.out, rows=0)["problems"]) == (2 * len(set(ROWS)), [])


@slow
def test_a_part_that_is_written_again_keeps_its_other_columns(buyer):
    columns = {
        "prompt": [*ROWS[:9], "last"],
        "when": pa.array([datetime(2026, 1, 2)] * 10, pa.timestamp("s", "Asia/Tokyo")),
        "size": pa.DictionaryArray.from_arrays(
            pa.array([1, 0] * 5, pa.int8()), ["small", "large", "huge"], ordered=True
        ),
        "pair": pa.array([[1.0, 2.0]] * 10, pa.list_(pa.float32(), 2)),
    }
    pq.write_table(pa.table(columns), path := buyer.mill.folder / "typed.parquet")
    buyer.run(None, {"input": {"uri": str(path)}}, batch=True)
    # Only the first two parts hold a reply twice, or one that an earlier part has.
    parts = [pq.read_table(part) for part in sorted(path.parent.glob("out/data/*"))]
    assert [0 in part["out_cost"].to_pylist() for part in parts] == [True, True, False]
    assert all(part.schema.equals(parts[-1].schema, check_metadata=True) for part in parts)
    assert pa.concat_tables(parts).select(list(columns)).to_pylist() == pq.read_table(path).to_pylist()
    assert parts[0]["size"].chunk(0).dictionary.to_pylist() == ["small", "large", "huge"]
