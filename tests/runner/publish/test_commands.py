"""When a job publishes, what it says, and what it refuses."""

import json
import sys

import pyarrow as pa
import pytest

from rowmill.runner import plan_job, run_job
from rowmill.runner.cli import main
from rowmill.runner.publish.publisher import TARGETS
from rowmill.schemas import load_job
from rowmill.schemas.errors import JobError
from tests.support.hashing import id_rows
from tests.support.lakes import LAKES, IcebergLake

SECRET = "s3cr3t-0f-the-lake"


@pytest.fixture
def job(hashing_mill):
    def job(lake, rows=None, **sections):
        sections = {"input": {"id_column": "id"}, "output": {}} | sections
        output = {"publish": lake and lake.settings} | sections["output"]
        return hashing_mill.job(rows or id_rows(range(4)), "out", **sections | {"output": output})

    return job


@pytest.fixture
def command(capsys, log):
    """Gives a command's status and all that it printed."""
    return lambda *arguments: (main(list(map(str, arguments))), "".join(capsys.readouterr()))


@pytest.fixture
def refused(hashing_mill):
    def refused(path, message):
        for call in (plan_job, run_job):
            with pytest.raises(JobError, match=message):
                call(path, overwrite=True)
        assert not hashing_mill.take_prompts()
        assert not (hashing_mill.folder / "out").exists()

    return refused


def test_only_run_publishes_and_a_finished_job_computes_nothing_for_it(hashing_mill, job, lake, command):
    out, name = hashing_mill.folder / "out", lake.settings.get("uri") or "support.tickets"
    run_job(job(None))
    path, stored = job(lake), (out / "_rowmill/manifest.json").read_bytes()
    assert (
        f"publish   to the new {lake.settings['format'].title()} table {name}, by id, out_sample_index"
        in (command("plan", path)[1])
    )
    assert (command("try", path)[0], command("verify", out)[0]) == (0, 0)
    assert not lake.path.exists()
    assert not (hashing_mill.folder / "catalog.db").exists()
    hashing_mill.take_prompts()
    status, printed = command("run", path)
    assert (status, hashing_mill.take_prompts(), (out / "_rowmill/manifest.json").read_bytes()) == (0, [], stored)
    assert f" of {name}: 4 inserted, 0 updated, 0 deleted" in printed
    assert f" of {name}: 4 inserted, 0 updated, 0 deleted" in command("status", out)[1]
    assert f" of {name}: no change" in command("run", path)[1]
    assert json.loads(command("plan", path, "--json")[1])["publish"]["exists"]


@pytest.mark.slow
def test_a_folders_own_job_file_publishes_nowhere(hashing_mill, job, delta, command):
    run_job(job(delta))
    hashing_mill.write_rows(id_rows(range(5)))
    assert run_job(hashing_mill.folder / "out/_rowmill/job.yaml").published is None
    assert len(delta.table()) == 4
    assert f"published not yet: {delta.path} stays as it was" in command("status", hashing_mill.folder / "out")[1]


def test_too_many_failed_rows_leave_the_table_as_it_was(job, delta, command):
    run_job(job(delta))
    path = job(delta, [*id_rows(range(4)), {"id": 4, "ids": None}])
    status, printed = command("run", path)
    assert (status, len(delta.table())) == (3, 4)
    assert f"published not yet: {delta.path} stays as it was" in printed
    assert command("run", path, "errors.max_fraction=0.2")[0] == 0
    assert delta.table()["out_error"].null_count == 4 < len(delta.table())


def test_the_shard_that_completes_the_output_publishes(job, delta):
    path = job(delta, output={"rows_per_part": 2})
    assert (run_job(path, shard=(1, 2)).published, delta.exists()) == (None, False)
    assert run_job(path, shard=(0, 2)).published["rows_inserted"] == 4


@pytest.mark.slow
def test_paths_start_from_the_job_file(hashing_mill, job):
    catalog = {"uri": "sqlite:///catalog.db", "warehouse": "lake"}
    for settings in ({"format": "delta", "uri": "lake/tickets"}, {"format": "iceberg", "catalog": catalog}):
        lake = LAKES[settings["format"]](hashing_mill.folder)
        run_job(job(None, output={"publish": lake.settings | settings}))
        assert len(lake.table()) == 4


@pytest.mark.slow
def test_a_folders_name_may_have_any_characters(hashing_mill, job):
    lake = LAKES["delta"](hashing_mill.folder / "a b#é?")
    run_job(job(lake))
    assert run_job(job(lake, id_rows(range(5)))).published["rows_inserted"] == 1
    assert len(list(lake.path.glob("*.parquet"))) == len(list(lake.path.glob("_delta_log/*.json"))) == 2


def test_a_catalogue_without_a_warehouse_is_refused_before_any_row(job, tmp_path, refused):
    del (lake := IcebergLake(tmp_path)).properties["warehouse"]
    refused(job(lake), "Add warehouse")
    lake.catalog().create_namespace("support")
    refused(job(lake), "Add warehouse")


def test_a_strangers_table_is_never_touched(job, lake, refused):
    lake.create(pa.table({"id": [1]}))
    refused(job(lake), "rowmill did not make .*tickets, and will not touch it")


@pytest.mark.parametrize("file", ["lake/tickets/2024/a.parquet", "lake/tickets"])
def test_a_strangers_files_are_no_place_for_a_table(hashing_mill, job, delta, refused, file):
    hashing_mill.write(file, "")
    refused(job(delta), "rowmill did not make")


@pytest.mark.slow
def test_a_table_with_another_identity_is_not_ours(job, publish, lake, refused):
    publish(lake, [{"id": 1}], "other")
    refused(job(lake), "identifies a row by id, out_sample_index, and the one that made .* by other columns")


@pytest.mark.slow
def test_a_table_that_has_been_given_rules_for_its_files_is_refused(copy_job, publish, lake, refused):
    publish(lake, [{"id": 1}], "other")
    if lake.settings["format"] == "delta":
        lake.open().alter.add_constraint({"positive": "id > 0"})
    else:
        lake.open().update_spec().add_identity("id").commit()
    refused(copy_job(lake, [{"id": 0}]), "has been given (constraints|partitions)")


def test_a_missing_extra_is_named(job, lake, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    monkeypatch.setitem(sys.modules, "pyiceberg", None)
    refused(job(lake), f"Install rowmill with its `{lake.settings['format']}` extra")


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"input": {}}, "needs an identity other than its position. Set input.id_column"),
        ({"input": {"id_column": "id", "keep_columns": ["ids"]}}, "keep those columns in input.keep_columns"),
        ({"input": {}, "steps": {"first": {}, "second": {}}}, "needs an identity other than its position"),
        ({"steps": {"first": {}, "last": {"sql": "from first"}}}, "in steps.last.id_column"),
        ({"steps": {"first": {"output": {"publish": {"uri": "x"}}}, "last": {}}}, "only the last step publishes"),
        ({"matrix": {"sampling.seed": [1, 2]}}, "each combination of the matrix would replace"),
        ({"output": {"publish": {"format": "delta", "uri": "out/data"}}}, "it overlaps with output.uri"),
        ({"output": {"publish": {"format": "delta", "uri": "rows.jsonl"}}}, "it is in input.uri"),
    ],
)
def test_a_job_that_cannot_publish_is_refused_at_once(job, delta, refused, sections, message):
    refused(job(delta, **sections), message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"uri": "lake"}, "output.publish.format: it is required"),
        ({"format": "delta"}, "output.publish.uri: delta needs it"),
        ({"format": "delta", "uri": "lake", "table": "a.b"}, "output.publish.table: it does not apply to delta"),
        ({"format": "delta", "uri": "memory://lake"}, "would be gone at once"),
        ({"format": "iceberg", "table": "a.b"}, "output.publish.catalog: iceberg needs it"),
        ({"format": "iceberg", "catalog": "prod", "table": "tickets"}, "it needs a namespace"),
    ],
)
def test_the_keys_must_fit_the_format(job, settings, message):
    with pytest.raises(JobError, match=message):
        load_job(job(None, output={"publish": settings}))


def test_secrets_reach_no_log_or_file(hashing_mill, job, lake, command, log, monkeypatch):
    def fail(*_):
        raise PermissionError(f"the key {SECRET} is wrong")

    key = "storage_options" if lake.settings["format"] == "delta" else "catalog"
    lake.settings[key] = lake.settings.get(key, {}) | {"token": SECRET}
    path = job(lake)
    printed = [command(name, path, "--json") for name in ("plan", "run")]
    monkeypatch.setattr(TARGETS[lake.settings["format"]], "_open", fail)
    printed.append(command("run", path))
    assert [status for status, _ in printed] == [0, 0, 2]
    assert "the key *** is wrong" in printed[2][1]
    with pytest.raises(JobError) as raised:
        run_job(path)
    files = [file.read_bytes() for file in hashing_mill.folder.rglob("*") if file.is_file() and file != path]
    assert SECRET not in repr([printed, log, files, raised.value, load_job(path)])
