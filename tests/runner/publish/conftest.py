import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import run_job
from rowmill.runner.publish import publisher
from tests.support.lakes import LAKES


@pytest.fixture(params=list(LAKES))
def lake(request, tmp_path):
    return LAKES[request.param](tmp_path)


@pytest.fixture
def delta(tmp_path):
    """For what does not depend on the format."""
    return LAKES["delta"](tmp_path)


@pytest.fixture
def small_files(monkeypatch):
    """Files of ten rows."""
    monkeypatch.setattr(publisher, "_MIN_FILE_ROWS", 10)


@pytest.fixture
def copy_job(tmp_path):
    """Gives the job that publishes these rows, as they are, to a lake."""

    def job(lake, rows, out="out", sql="select * from input", **output):
        pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), tmp_path / f"{out}.parquet")
        return {
            "input": {"uri": str(tmp_path / f"{out}.parquet")},
            "steps": {"copy": {"sql": sql, "id_column": "id"}},
            "output": {"uri": str(tmp_path / out), "publish": lake.settings, **output},
        }

    return job


@pytest.fixture
def publish(copy_job):
    """Runs that job, and gives the result's `published`."""
    return lambda *arguments, overwrite=False, **options: (
        run_job(copy_job(*arguments, **options), overwrite=overwrite).published
    )
