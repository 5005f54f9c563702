"""Output folders as each format version wrote them. Never write them anew: add a folder for a new version."""

import json
import shutil
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from rowmill.runner import run_job
from rowmill.runner.cli import main
from rowmill.runner.inputs import listing
from rowmill.schemas import JobError, load_job
from rowmill.schemas.stored import FORMAT_VERSION, Plan
from tests.support.encodings import OTHER_CODE_PAGES
from tests.support.mill import read_output

STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def old(request, mill):
    return shutil.copytree(STORED / f"format-{request.param}", mill.folder / "old")


def test_it_still_opens(old, capsys, log):
    assert main(["verify", str(old / "table"), "--rows", "0"]) == 0
    assert main(["status", str(old / "table")]) == 0
    assert main(["show", str(old / "table")]) == 0
    assert "Flour" in capsys.readouterr().out
    assert main(["export", str(old / "table"), str(old / "all.jsonl")]) == 0
    exported = [json.loads(line) for line in (old / "all.jsonl").read_text().splitlines()]
    assert [row["out_text"] for row in exported] == read_output(old / "table")["out_text"].to_pylist()


@pytest.mark.slow
def test_its_rows_are_reused(old):
    before = read_output(old / "table")
    with (old / "rows.jsonl").open("a") as rows:
        rows.write('{"id": "d", "start": "Bread is"}\n')
    assert run_job(old / "job.yaml").rows_reused == 4
    assert read_output(old / "table").slice(0, len(before)) == before


def test_a_half_finished_one_resumes(old):
    before = read_output(old / "table")
    for name in ("_SUCCESS", "_rowmill/manifest.json", "data/part-00001.parquet"):
        (old / "table" / name).unlink()
    assert run_job(old / "job.yaml").rows_reused == 2  # Two more of the finished rows are errors.
    assert read_output(old / "table").slice(0, 4) == before.slice(0, 4)


@pytest.mark.parametrize(("n", "reused"), [(2, 4), (1, 2)])
def test_it_serves_another_folder(old, n, reused):
    job = load_job(old / "job.yaml", [f"output.reuse_from={old}/table", f"output.uri={old}/new", f"sampling.n={n}"])
    result = run_job(job)
    assert (result.rows_reused, result.workers) == (reused, 0)
    assert (
        read_output(old / "new")["out_text"].to_pylist() == read_output(old / "table")["out_text"].to_pylist()[:: 3 - n]
    )


@pytest.mark.slow
def test_an_unfinished_jax_table_resumes_under_the_limits_that_it_began_with(mill, log):
    old = shutil.copytree(STORED / "format-1-unfinished-jax", mill.folder / "old")
    before = read_output(old / "table")
    result = run_job(load_job(old / "job.yaml", ["hardware.prefix_sharing=true"]))
    assert (result.rows_reused, result.rows_computed, result.reproducibility) == (2, 1, "batch")
    assert any("hardware.prefix_sharing stays false" in line for line in log)
    assert read_output(old / "table").slice(0, 2) == before
    assert json.loads((old / "table/_rowmill/manifest.json").read_text())["engines"] == ["paged"]


@pytest.mark.slow
def test_a_table_of_two_engines_no_longer_claims_level_batch(capsys, log):
    table = STORED / "format-1-two-engines/table"
    assert json.loads((table / "_rowmill/manifest.json").read_text())["reproducibility"] == "batch"
    assert main(["verify", str(table), "--json"]) == 0
    assert "the level is `none`" in json.loads(capsys.readouterr().out)["comparison"]


@pytest.fixture
def misread(mill, monkeypatch):
    """The first release let its last two chats through unfitted, and did not end a row at its tokenizer's end token."""
    old = shutil.copytree(STORED / "format-1-misread", mill.folder / "old")
    # At another address or time, its input would count as new.
    (stamp,) = Plan.model_validate_json((old / "table/_rowmill/plan.json").read_text()).inputs
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    MemoryFileSystem().put_file(str(old / "rows.jsonl"), stamp.path)
    monkeypatch.setattr(listing, "file_version", lambda *_: stamp.version)
    return old


def test_status_says_that_old_rows_are_unchecked(misread, capsys, log):
    assert main(["status", str(misread / "table"), "--json"]) == 0
    assert "unchecked" in json.loads(capsys.readouterr().out)["notices"]


@pytest.mark.slow
def test_chats_that_were_misread_are_computed_again(misread, log):
    before = read_output(misread / "table")
    result, after = run_job(misread / "job.yaml"), read_output(misread / "table")
    assert (result.rows_reused, result.rows_computed, result.notices) == (2, 2, {})
    assert after.slice(0, 2) == before.slice(0, 2)
    fresh = read_output(
        run_job(load_job(misread / "job.yaml", [f"output.uri={misread}/new", "model.dtype=float32"])).output
    )
    assert after["out_logprob"][2:] == fresh["out_logprob"][2:] != before["out_logprob"][2:]


def test_results_of_a_model_that_was_misread_are_not_served(misread):
    settings = ["sampling.ignore_eos=false", "input.limit=2"]
    elsewhere = [f"output.uri={misread}/new", f"output.reuse_from={misread}/ending"]
    assert run_job(load_job(misread / "job.yaml", settings + elsewhere)).rows_reused == 0
    assert run_job(load_job(misread / "job.yaml", [*settings, f"output.uri={misread}/ending"])).rows_computed == 2
    assert read_output(misread / "ending") == read_output(misread / "new")


@pytest.fixture
def grid(mill):
    """Three steps, in float32 and in int8. They were written to memory://, and here they are moved to a disk."""
    old = shutil.copytree(STORED / "format-1-matrix-of-steps", mill.folder / "old")
    return load_job(old / "job.yaml", [f"input.uri={old}/rows.jsonl", f"output.uri={old}/table"])


def tables_of(grid):
    steps = sorted(data.parent for data in Path(grid.whole.output.uri).glob("*/*/data"))
    assert len(steps) == 6
    return [read_output(step) for step in steps]


def test_a_matrix_of_steps_opens_and_is_reused(grid, log):
    before = tables_of(grid)
    for command in (["verify", "--rows", "0"], ["status"], ["show"]):
        assert main([*command, grid.whole.output.uri]) == 0
    assert run_job(grid).workers == 0
    assert tables_of(grid) == before


def half_finished(grid, pattern):
    table = Path(grid.whole.output.uri)
    (own,) = table.glob(pattern)
    for step in ("kept", "judge"):
        shutil.rmtree(own / step)
    for name in ("_SUCCESS", "draft/_SUCCESS", "draft/_rowmill/manifest.json", "draft/data/part-00001.parquet"):
        (own / name).unlink()
    (table / "_SUCCESS").unlink()
    return own


@pytest.mark.slow
def test_a_half_finished_combination_in_old_int8_is_computed_again_whole(grid):
    name = half_finished(grid, "int8-*").name
    assert [step.rows_computed for step in run_job(grid).combinations[name].steps.values()] == [3, 3, 3]


@pytest.mark.slow
def test_a_combination_that_was_not_begun_is_in_float32_too(grid):
    before = tables_of(grid)
    shutil.rmtree(own := half_finished(grid, "None-*"))
    assert run_job(grid).combinations[own.name].rows_computed == 9 and tables_of(grid) == before


@pytest.mark.slow
def test_a_half_finished_matrix_of_steps_resumes_to_the_same_bits(grid):
    before, own = tables_of(grid), half_finished(grid, "None-*")
    steps = run_job(grid).combinations[own.name].steps
    assert [step.rows_computed for step in steps.values()] == [1, 3, 3]
    assert tables_of(grid) == before


@pytest.mark.parametrize("steps", [None, {"all": {"sql": "select * from input"}, "ask": {}}], ids=["job", "steps"])
@pytest.mark.parametrize(
    ("text", "encoding", "misread"), [(*OTHER_CODE_PAGES[0], 1), ("café", "cp1252", 0)], ids=["pl", "fr"]
)
def test_rows_that_were_misread_as_windows_1252_are_computed_again(mill, monkeypatch, steps, text, encoding, misread):
    (mill.folder / "a.tsv").write_text(f"prompt\nplain\n{text}\nmore\n", encoding)
    job = mill.job(out="out", input={"uri": "a.tsv"}, **{"steps": steps} if steps else {})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("rowmill.runner.inputs.readers.text.detect_encoding", lambda _: "cp1252")
        run_job(job)
    for path in (mill.folder / "out").rglob("plan.json"):
        fields = json.loads(path.read_text())
        path.write_text(json.dumps({key: fields[key] for key in fields.keys() - {"encodings", "checksum"}}))
    result = run_job(job)
    last = result.steps["ask"] if steps else result
    assert (read_output(last.output)["prompt"].to_pylist(), last.rows_computed) == (["plain", text, "more"], misread)
    monkeypatch.setattr("rowmill.runner.inputs.readers.text.detect_encoding", None)  # Nothing is read again.
    assert run_job(job).rows_computed == 0


def test_a_file_that_the_first_release_did_not_pin_counts_once_it_changes(mill):
    mill.model = shutil.copytree(mill.model, mill.folder / "model")
    path = mill.run(["a"], "out").folder / "_rowmill/plan.json"
    fields = json.loads(path.read_text())
    del fields["checksum"], fields["model"]["weights"]["holds"], fields["model"]["tokenizer"]["holds"]
    path.write_text(json.dumps(fields))
    (mill.model / "dict.txt").write_text("a")
    assert mill.run(["a", "b"], "out").result.rows_computed == 1
    (mill.model / "dict.txt").write_text("changed")
    with pytest.raises(JobError, match="tokenizer was"):
        mill.run(["a", "b"], "out")
