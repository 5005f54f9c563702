import pytest

from rowmill.runner import open_output
from rowmill.runner.cli import main


@pytest.mark.parametrize(
    ("name", "overrides", "columns"),
    [
        ("synthetic", ["input.limit=2"], ["id", "question", "answer"]),
        pytest.param(
            "grid", ["input.limit=4"], ["model.uri", "params.lead", "metric", "value"], marks=pytest.mark.slow
        ),
        pytest.param("documents", [], ["path", "text", "chunk_index", "out_embedding"], marks=pytest.mark.slow),
    ],
)
def test_each_starter_runs_as_it_is_written(mill, name, overrides, columns):
    assert main(["init", str(mill.folder / "new"), "--starter", name]) == 0
    assert main(["run", str(mill.folder / "new/job.yaml"), *overrides]) == 0
    table = open_output(mill.folder / "new/out" / name).table(columns)
    assert len(table) and not any(column.null_count for column in table.columns)
