"""Output folders that lie among the input files."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.schemas import JobError


@pytest.fixture
def data(mill):
    (mill.folder / "d/raw").mkdir(parents=True)
    pq.write_table(pa.table({"prompt": ["a mill", "a sack"]}), mill.folder / "d/raw/rows.parquet")
    (mill.folder / "link").symlink_to("d")
    return mill.folder / "d"


@pytest.mark.parametrize("uri", ["d/**/*.parquet", "link/**/*.parquet", "d", "link"])
@pytest.mark.parametrize("under", ["d", "link"])
def test_they_are_skipped_and_counted(mill, data, uri, under):
    for name in ("monday", "tuesday", "tuesday"):
        run = mill.run(out=f"{under}/{name}", input={"uri": uri})
        assert run.result.rows == 2
    assert run.notices == {"skipped_outputs": 1}


def test_a_link_to_a_part_of_the_jobs_own_is_skipped_too(mill, data):
    (data / "latest.parquet").symlink_to(mill.run(out="out", input={"uri": "d"}).folder / "data/part-00000.parquet")
    assert mill.run(out="out", input={"uri": "d"}).result.rows == 2


def test_a_pattern_that_finds_nothing_else_says_why(mill, data):
    mill.run(out="runs/a", input={"uri": "d"})
    with pytest.raises(JobError, match="To read another job's, name its folder"):
        mill.run(input={"uri": "runs/**/*.parquet"})


@pytest.mark.parametrize(("uri", "rows"), [("runs/*/data/*.parquet", 4), ("runs/a/**/*.parquet", 2), ("runs/a", 2)])
def test_one_that_is_asked_for_is_read(mill, data, uri, rows):
    for name in "ab":
        mill.run(out=f"runs/{name}", input={"uri": "d"})
    assert mill.run(input={"uri": uri}, output={"prefix": "next_"}).result.rows == rows
