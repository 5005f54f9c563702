"""What a second run keeps, recomputes and refuses."""

import json
import os
import shutil

import pytest

from rowmill.runner.output.status import read_status
from rowmill.schemas import JobError
from tests.support.texts import prompts

ROWS = prompts(10)
SMALL_PARTS = {"out": "out", "output": {"rows_per_part": 3}}


def files_of(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_the_output_folder(mill):
    run = mill.run(ROWS, **SMALL_PARTS)
    parts = [f"data/part-0000{index}.parquet" for index in range(4)]
    assert files_of(run.folder) == [
        "_SUCCESS",
        "_rowmill/job.yaml",
        "_rowmill/manifest.json",
        "_rowmill/plan.json",
        "_rowmill/report.html",
        *parts,
    ]
    manifest = run.manifest
    assert (manifest["format_version"], manifest["rows"], manifest["reproducibility"]) == (1, 10, "row")
    assert manifest["generated_tokens"] == sum(map(len, run["out_token_ids"]))
    assert 0 < manifest["run"]["loading_seconds"] < manifest["run"]["seconds"] - manifest["run"]["inference_seconds"]
    assert manifest["job"]["sampling"]["max_new_tokens"] == 8
    assert "model.safetensors" in manifest["model"]["weights"]["digests"]
    assert "torch" in manifest["environments"][0]["versions"]


def test_the_same_command_loads_no_model_and_judges_errors_anew(mill):
    first = mill.run([*ROWS, ""], **SMALL_PARTS)
    again = mill.run([*ROWS, ""], **SMALL_PARTS, errors={"max_fraction": 0.1})
    assert (first.result.ok, again.result.ok) == (False, True)
    assert (again.result.workers, again.result.rows_computed, again.result.rows_reused) == (0, 0, 11)


@pytest.mark.parametrize("batching", ["packed", "left_pad"])
def test_other_kept_columns_recompute_nothing(mill, batching):
    first = mill.run(ROWS, **SMALL_PARTS, hardware={"batching": batching})
    again = mill.run(ROWS, **SMALL_PARTS, hardware={"batching": batching}, input={"keep_columns": []})
    assert (again.result.workers, again.result.reproducibility) == (0, first.result.reproducibility)
    assert again.table == first.table.drop_columns("prompt")


def test_only_an_edited_row_is_computed(mill):
    mill.run(ROWS, **SMALL_PARTS)
    edited = [*ROWS[:4], "fresh bread", *ROWS[5:]]
    again = mill.run(edited, **SMALL_PARTS)
    assert again.result.rows_computed == 1
    assert again.table == mill.run(edited).table


def test_weights_replaced_in_place_are_noticed(mill, zoo):
    weights = shutil.copytree(mill.model, mill.folder / "model") / "model.safetensors"
    first, before = mill.run(ROWS, out="out", model={"uri": "model"}), weights.stat()
    weights.write_bytes((zoo.folder("llama", seed=1) / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(JobError, match="weights was"):
        mill.run(ROWS, out="out", model={"uri": "model"})
    assert mill.run(ROWS, out="out", model={"uri": "model"}, overwrite=True)["out_text"] != first["out_text"]


def test_an_edited_template_file_is_noticed(mill):
    (mill.folder / "t.j2").write_text("Q: {{ prompt }}")
    mill.run(ROWS, out="out", prompt={"template_file": "t.j2"})
    (mill.folder / "t.j2").write_text("A: {{ prompt }}")
    with pytest.raises(JobError, match=r'prompt\.template was "Q: '):
        mill.run(ROWS, out="out", prompt={"template_file": "t.j2"})


def test_overwrite_touches_only_rowmills_files(mill):
    mill.run(ROWS, **SMALL_PARTS)
    (mill.folder / "out/notes.txt").write_text("mine")
    with pytest.raises(JobError, match=r"sampling\.max_new_tokens was 8, is now 2"):
        mill.run(ROWS, out="out", sampling={"max_new_tokens": 2})
    assert (mill.folder / "out/_SUCCESS").exists()
    run = mill.run(ROWS, out="out", sampling={"max_new_tokens": 2}, output={"rows_per_part": 9}, overwrite=True)
    assert run.table == mill.run(ROWS, sampling={"max_new_tokens": 2}).table
    assert (mill.folder / "out/notes.txt").read_text() == "mine"


def test_a_folder_with_someone_elses_data_is_refused(mill):
    (mill.folder / "out/data").mkdir(parents=True)
    (mill.folder / "out/data/mine.csv").write_text("a")
    with pytest.raises(JobError, match="rowmill did not write"):
        mill.run(ROWS, out="out", overwrite=True)
    assert files_of(mill.folder / "out") == ["data/mine.csv"]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 500)], ids=["missing", "truncated"])
def test_a_lost_part_is_computed_again(mill, damage):
    first = mill.run(ROWS, **SMALL_PARTS)
    damage(mill.folder / "out/data/part-00001.parquet")
    assert not read_status(str(first.folder))["complete"]
    again = mill.run(ROWS, **SMALL_PARTS)
    assert (again.result.rows_computed, again.table) == (3, first.table)


def test_batch_limits_are_frozen_at_level_batch(mill, log):
    first = mill.run(ROWS, **SMALL_PARTS, hardware={"batching": "left_pad", "max_batch_rows": 3})
    (mill.folder / "out/data/part-00001.parquet").unlink()
    again = mill.run(ROWS, **SMALL_PARTS, hardware={"batching": "left_pad", "max_batch_rows": 1})
    assert (again.result.reproducibility, again.table) == ("batch", first.table)
    assert any("hardware.max_batch_rows stays 3" in line for line in log)


def test_single_rows_reused_at_level_batch_lose_the_level(mill):
    mill.run(ROWS, out="out", hardware={"batching": "left_pad"})
    assert mill.run([*ROWS, "more"], out="out", hardware={"batching": "left_pad"}).result.reproducibility == "none"


@pytest.mark.usefixtures("in_float32")
def test_a_run_resumed_on_another_processor_warns_and_records_both(mill, monkeypatch, log):
    mill.run(ROWS, **SMALL_PARTS)
    (mill.folder / "out/data/part-00001.parquet").unlink()
    monkeypatch.setattr("rowmill.backends.devices._cpu_name", lambda: "Another CPU")
    assert len(mill.run(ROWS, **SMALL_PARTS).manifest["environments"]) == 2
    assert any("computed elsewhere" in line for line in log)


def test_a_newer_format_is_refused(mill):
    plan = mill.run(ROWS, out="out").folder / "_rowmill/plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"format_version": 99}))
    with pytest.raises(JobError, match="Upgrade rowmill"):
        mill.run(ROWS, out="out")
