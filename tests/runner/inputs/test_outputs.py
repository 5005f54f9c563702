"""Output folders that lie among the input files."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.schemas import JobError
from tests.support.files import read
from tests.support.marks import slow


@pytest.fixture
def data(mill):
    (mill.folder / "d/raw").mkdir(parents=True)
    pq.write_table(pa.table({"prompt": ["a mill", "a sack"]}), mill.folder / "d/raw/rows.parquet")
    (mill.folder / "link").symlink_to("d")
    return mill.folder / "d"


@pytest.mark.parametrize("uri", ["d/**/*.parquet", slow("link/**/*.parquet"), slow("d"), "link"])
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


def test_a_job_of_steps_is_read_as_its_last_table_once_it_has_finished(mill):
    mill.steps(["a", "b"], {"one": {"sql": "from input"}, "last": {"sql": "select upper(prompt) as big from one"}})
    assert read(mill.folder / "out")[0] == [{"big": "A"}, {"big": "B"}]
    (mill.folder / "out/_SUCCESS").unlink()
    with pytest.raises(JobError, match="has not finished"):
        read(mill.folder / "out")


def test_a_matrix_is_refused_with_the_combination_to_name(mill):
    mill.steps(["a"], {"one": {"sql": "select ${params.n} as n"}}, matrix={"params.n": [1, 2]})
    with pytest.raises(JobError, match="output of a matrix") as refusal:
        read(mill.folder / "out")
    assert read(str(refusal.value).partition("such as ")[2].removesuffix("."))[0] == [{"n": 1}]
