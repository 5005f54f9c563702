"""A table claims a level only if `verify` can hold it to that, however its runs differed."""

import pytest

from rowmill.backends.devices import KERNEL_VERSIONS
from rowmill.runner.audit.verify import verify
from tests.support.marks import slow
from tests.support.texts import prompts

ROWS = [f"{prompts(1)[0]} {text}" for text in prompts(9)]
JOB = {"out": "out", "output": {"rows_per_part": 3}, "sampling": {"logprobs": True}}
# Packed in a half type, a CPU job has a paged cache at level `batch`.
PAGED = JOB | {"model": {"dtype": "bfloat16"}}


def lose_a_part(run):
    (run.folder / "data/part-00001.parquet").unlink()


def verified(run):
    found = verify(str(run.folder), 99, 0, ())
    assert found["problems"] == []
    return found["comparison"]


@pytest.mark.parametrize(
    ("first", "later", "warning"),
    [
        ({"prefix_sharing": False}, {}, "prefix_sharing stays false"),
        pytest.param({}, {"prefix_sharing": False}, "prefix_sharing stays true", marks=pytest.mark.slow),
        slow({"cache_memory": "40KiB"}, {"cache_memory": "1GiB"}, "cache_memory stays 40960"),
        pytest.param({}, {"cache_memory": "40KiB"}, "cache_memory stays auto", marks=pytest.mark.slow),
        slow({"cache_memory": "40KiB"}, {}, None),
    ],
)
@pytest.mark.usefixtures("half_types_stay")
def test_sharing_and_the_caches_size_are_frozen_at_level_batch(mill, log, first, later, warning):
    def steps_for_one_part(hardware):
        lose_a_part(whole)
        run = mill.run(ROWS, hardware={"batching": "packed"} | hardware, **PAGED)
        assert (run.result.reproducibility, run.table) == ("batch", whole.table)
        return run.result.counters

    other = mill.run(ROWS, hardware={"batching": "packed"} | later, **PAGED | {"out": None})
    whole = mill.run(ROWS, hardware={"batching": "packed"} | first, **PAGED)
    assert whole.result.counters != other.result.counters
    assert steps_for_one_part(first) == steps_for_one_part(later)
    assert [warning in line for line in log if " stays " in line] == [True] * bool(warning)
    assert verified(whole) == "bit for bit"


def test_a_table_begun_left_padded_finishes_so(mill, log):
    first = mill.run(ROWS, hardware={"batching": "left_pad"}, **JOB)
    lose_a_part(first)
    again = mill.run(ROWS, hardware={"batching": "packed"}, **JOB)
    assert (again.manifest["engines"], again.result.reproducibility, again.table) == (
        ["left_pad"],
        "batch",
        first.table,
    )
    assert any("hardware.batching stays left_pad" in line for line in log)
    assert verified(again) == "bit for bit"


@pytest.mark.parametrize(("first", "later", "overwrite"), [("left_pad", "packed", True), ("packed", "left_pad", False)])
def test_a_table_of_two_engines_claims_nothing(mill, first, later, overwrite):
    job = JOB | {"model": {"dtype": "float32"}}
    lose_a_part(mill.run(ROWS, hardware={"batching": first}, **job))
    mixed = mill.run(ROWS, hardware={"batching": later}, overwrite=overwrite, **job)
    assert (mixed.manifest["engines"], mixed.result.reproducibility) == (["left_pad", "packed"], "none")
    assert verified(mixed).startswith("within")


def test_another_version_of_the_kernels_is_not_compared_bit_for_bit(mill, monkeypatch):
    run = mill.run(ROWS, **JOB)
    assert (run.manifest["environments"][0]["kernels"], verified(run)) == ("cpu 1", "bit for bit")
    monkeypatch.setitem(KERNEL_VERSIONS, "cpu", 2)
    assert verified(run).startswith("within")
