"""Folders that the release before 0.3.0 wrote, under defaults that have changed since. Never write them anew."""

import json
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from rowmill.runner import open_output, run_job, verify_output
from rowmill.runner.cli import main
from rowmill.runner.inputs import listing
from rowmill.schemas import JobError, load_job
from tests.support.inference_servers import mock_server
from tests.support.marks import slow

STORED, OLD = Path(__file__).parents[2] / "stored/format-1-old-defaults", "memory://old"
NAMES = sorted(path.stem for path in STORED.glob("*.yaml"))


@pytest.fixture(autouse=True)
def server(mill, monkeypatch, log):
    """Puts every file back at the address where it was written, and has the input keep its time."""
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    for path in filter(Path.is_file, STORED.rglob("*")):
        MemoryFileSystem().pipe_file(f"/old/{path.relative_to(STORED)}", path.read_bytes())
    plans = (json.loads(path.read_text()) for path in STORED.glob("*/_rowmill/plan.json"))
    versions, version_of = (
        {each["path"]: each["version"] for plan in plans for each in plan["inputs"]},
        listing.file_version,
    )

    def stored_version(filesystem, info):
        return versions.get(f"memory://{info['name']}") or version_of(filesystem, info)

    monkeypatch.setattr(listing, "file_version", stored_version)
    with mock_server(owner="vllm") as mock:
        monkeypatch.setenv("SERVER", mock.url)
        yield mock


def own_dtype(name):
    """The override that gives a new folder the type which that one keeps."""
    return [] if name == "server" else ["model.dtype=float32"]


def upgraded(name, *fresh_settings):
    """The table before, and the result of the same command. It must equal that of a new folder."""
    before, result = open_output(f"{OLD}/{name}").table().to_pylist(), run_job(f"{OLD}/{name}.yaml")
    fresh = run_job(load_job(f"{OLD}/{name}.yaml", [f"output.uri={OLD}/new", *own_dtype(name), *fresh_settings]))
    assert result.table().to_pylist() == fresh.table().to_pylist() and result.metrics == fresh.metrics
    assert run_job(f"{OLD}/{name}.yaml").rows_computed == 0 and verify_output(f"{OLD}/{name}")["ok"]
    return before, result


@pytest.mark.parametrize("name", NAMES)
def test_each_opens(name):
    for command in (["verify", "--rows", "0"], ["status"], ["show"]):
        assert main([*command, f"{OLD}/{name}"]) == 0


@pytest.mark.slow
def test_a_plain_continuation_stays_as_it_is():
    before, result = upgraded("plain")
    assert (result.rows_computed, result.table().to_pylist()) == (0, before)


@pytest.mark.parametrize("unfinished", [slow(False), True])
def test_only_the_replies_that_were_cut_go_on(unfinished):
    if unfinished:
        MemoryFileSystem().rm(["/old/limit/_SUCCESS", "/old/limit/_rowmill/manifest.json"])
    cut = open_output(STORED / "limit").table(where="out_finish_reason = 'length'")
    result = run_job(f"{OLD}/limit.yaml")
    assert 0 < result.rows_computed == len(cut) < 8 and 0 < result.errors["cut_short"] < len(cut)
    assert (
        result.table() == run_job(load_job(f"{OLD}/limit.yaml", [f"output.uri={OLD}/new", *own_dtype("limit")])).table()
    )


def test_thoughts_are_taken_out_of_the_text_and_the_folder_stays_greedy():
    before, result = upgraded("thoughts", "sampling.temperature=0")
    assert 0 < result.rows_reused == sum(row["out_finish_reason"] == "eos" for row in before)
    assert any("</think>" in row["out_text"] for row in before) and any(result.table()["out_reasoning"].to_pylist())


def test_a_chats_choices_are_scored_again_without_the_space():
    assert upgraded("delimiter")[1].rows_computed == 8


def test_boolean_targets_are_graded_again():
    old_figure = open_output(f"{OLD}/targets").metrics[0]["value"]
    _, result = upgraded("targets")
    assert (result.rows_computed, result.metrics[0]["value"]) == (0, 1 - old_figure)


@pytest.mark.slow
def test_pieces_that_were_too_long_are_cut_again():
    before, result = upgraded("chunks")
    assert (sum(row["out_truncated_tokens"] for row in before), result.notices) == (2, {})
    assert (result.rows_reused, result.rows_computed) == (2, 1)  # One piece has the tokens that were left of the old.


def test_skipped_pdfs_come_in_on_request():
    with pytest.raises(JobError, match=r"(?s)PDF.*--overwrite"):
        run_job(f"{OLD}/pdfs.yaml")
    result = run_job(f"{OLD}/pdfs.yaml", overwrite=True)
    assert result.table()["text"].to_pylist() == ["The river runs.", "The wheel turns.\n"]


def test_a_servers_replies_are_read_again_and_only_lost_ones_are_paid_for(server):
    table = run_job(f"{OLD}/server.yaml").table().to_pydict()
    assert (server.texts, table["out_text"][:4]) == (["cut"], ["4", "4", "4", "CUT"])
    assert table["out_reasoning"][1] == "2 + 2" and table["out_error"][4].startswith("server_refused")


@pytest.mark.parametrize("name", ["int8", "bfloat16"])
def test_a_finished_folder_keeps_its_arithmetic(name):
    before, result = open_output(f"{OLD}/{name}").table(), run_job(f"{OLD}/{name}.yaml")
    assert (result.rows_computed, result.table()) == (0, before) and verify_output(f"{OLD}/{name}")["ok"]


@pytest.mark.parametrize("change", ["a new row", "a lost part", "unfinished"])
def test_old_int8_is_computed_again_whole_once_it_needs_a_row(change):
    before, overrides = open_output(f"{OLD}/int8").table(), ["input.limit=5"] * (change == "a new row")
    lost = {"a lost part": ["data/part-*1.parquet"], "unfinished": ["data/part-*1.parquet", "_SUCCESS"]}
    for name in lost.get(change, []):
        MemoryFileSystem().rm(f"/old/int8/{name}")
    result = run_job(load_job(f"{OLD}/int8.yaml", overrides))
    fresh = run_job(load_job(f"{OLD}/int8.yaml", [*overrides, f"output.uri={OLD}/new"]))
    assert result.rows_computed == len(fresh.table()) and result.table() == fresh.table()
    assert result.table()["out_logprob"][0] != before["out_logprob"][0]


def test_old_int8_lends_no_row():
    job = load_job(f"{OLD}/int8.yaml", [f"output.uri={OLD}/new", f"output.reuse_from={OLD}/int8"])
    assert run_job(job).rows_computed == 4


@pytest.mark.parametrize(("name", "dtype"), [("plain", "float32"), ("bfloat16", "bfloat16")])
def test_a_folder_grows_in_its_own_type(name, dtype):
    before = open_output(f"{OLD}/{name}").table()
    result = run_job(load_job(f"{OLD}/{name}.yaml", ["input.limit=5"]))
    assert result.rows_computed == 5 - len(before) and result.table().slice(0, len(before)) == before
    assert json.loads(MemoryFileSystem().cat_file(f"/old/{name}/_rowmill/plan.json"))["model"]["dtype"] == dtype
