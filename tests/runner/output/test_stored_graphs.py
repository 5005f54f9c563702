"""A job, steps, a matrix and a batch file as the release before 0.3.0 left them. Never write them anew.

The half-finished ones are copies of the finished ones' folders, taken just after a part had landed.
"""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from rowmill.runner import open_output, run_job, verify_output
from rowmill.runner.cli import main
from rowmill.runner.inputs import listing
from rowmill.schemas import load_job

STORED, OLD = Path(__file__).parents[2] / "stored/format-1-graphs", "memory://old"


@pytest.fixture
def restore(mill, monkeypatch, log):
    """`restore(state)` puts the files back at the addresses where they were written. The inputs keep their times."""
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    plans = [json.loads(path.read_text()) for path in STORED.rglob("plan.json")]
    versions = {stamp["path"]: stamp["version"] for plan in plans for stamp in plan["inputs"]}
    version_of, restored = listing.file_version, {}

    def stored_version(filesystem, info):
        is_untouched = restored.get(info["name"]) is MemoryFileSystem.store[info["name"]]
        return (is_untouched and versions.get(f"memory://{info['name']}")) or version_of(filesystem, info)

    def restore(state):
        roots = {"/old/model": STORED.with_name("format-1-old-defaults") / "model", "/old": STORED / state}
        files = {f"{to}/{path.relative_to(root)}": path for to, root in roots.items() for path in root.rglob("*")}
        files |= {f"/old/{path.name}": path for path in STORED.iterdir()}
        MemoryFileSystem().pipe({name: path.read_bytes() for name, path in files.items() if path.is_file()})
        restored.update(MemoryFileSystem.store)

    monkeypatch.setattr(listing, "file_version", stored_version)
    return restore


def assert_equals_the_finished_one(name):
    for data in (folders := list((STORED / "finished" / name).rglob("data"))):
        uri = f"{OLD}/{data.parent.relative_to(STORED / 'finished')}"
        assert open_output(uri).table().to_pylist() == pq.read_table(data).to_pylist()
        manifest = json.loads((data.parent / "_rowmill/manifest.json").read_text())
        assert [metric["value"] for metric in open_output(uri).metrics] == [m["value"] for m in manifest["metrics"]]
    assert folders and open_output(f"{OLD}/{name}").status["complete"]


def rows_from_models(result):
    """The rows that were computed, but for those of the steps `tidy` and `kept`."""
    return result.rows_computed - sum(result.steps[name].rows_computed for name in ("tidy", "kept") if result.steps)


@pytest.mark.parametrize("name", ["job", "steps", "matrix"])
def test_a_finished_one_opens_verifies_and_computes_nothing(restore, name, capsys, tmp_path):
    restore("finished")
    assert_equals_the_finished_one(name)
    assert [main([command, f"{OLD}/{name}"]) for command in ("status", "show")] == [0, 0]
    assert main(["export", f"{OLD}/{name}", str(tmp_path / "all.csv")]) == 0
    assert verify_output(f"{OLD}/{name}")["problems"] == []
    assert rows_from_models(run_job(f"{OLD}/{name}.yaml")) == 0 and "tidying" not in capsys.readouterr().err
    assert_equals_the_finished_one(name)
    assert run_job(f"{OLD}/{name}.yaml").rows_computed == 0


@pytest.mark.parametrize(("name", "rows_left"), [("job", 4), ("steps", 1), ("matrix", 2)])
def test_a_half_finished_one_opens_and_computes_only_the_rest(restore, name, rows_left, capsys):
    restore("half-finished")
    # A matrix has no table of results before its end.
    assert [main([command, f"{OLD}/{name}"]) for command in ("status", "show")] == [0, 2 if name == "matrix" else 0]
    assert not open_output(f"{OLD}/{name}").status["complete"]
    assert rows_from_models(run_job(f"{OLD}/{name}.yaml")) == rows_left and "tidying" not in capsys.readouterr().err
    assert_equals_the_finished_one(name)
    assert verify_output(f"{OLD}/{name}")["problems"] == []


def test_a_new_row_is_the_only_one_that_a_python_step_is_called_for(restore, capsys):
    restore("finished")
    rows = (STORED / "rows.jsonl").read_bytes() + b'{"id": "e", "prompt": "a sack", "gold": 0}\n'
    MemoryFileSystem().pipe_file("/old/rows.jsonl", rows)
    assert rows_from_models(run_job(f"{OLD}/steps.yaml")) == 2
    assert [line for line in capsys.readouterr().err.splitlines() if "tidying" in line] == ["tidying e"]


def test_a_batch_files_lines_with_several_choices_or_logprobs_are_reused(restore):
    restore("finished")
    result = run_job(f"{OLD}/batch.yaml")
    assert (result.rows_reused, result.rows_computed) == (4, 0)
    assert_equals_the_finished_one("batch")
    fresh = run_job(load_job(f"{OLD}/batch.yaml", [f"output.uri={OLD}/new", "model.dtype=float32"]))
    assert fresh.table() == result.table()
