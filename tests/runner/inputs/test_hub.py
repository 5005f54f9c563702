"""`hf://` inputs are read at one commit, through huggingface_hub's own file system."""

import io
import json
import os

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem, constants
from PIL import Image

from rowmill.runner import run_job, verify_output
from rowmill.runner.plan.pins import pinned_inputs
from rowmill.runner.prompts.images import input_folders
from rowmill.schemas import load_job
from rowmill.schemas.errors import JobError, RunError
from tests.support.files import read
from tests.support.hashing import id_rows
from tests.support.hub import serving_hub

REPOSITORY = "hf://datasets/org/tickets"
INPUT = {"uri": f"{REPOSITORY}/data/test-*.parquet", "id_column": "id"}
TOKEN = "hf_notARealToken0123456789"


def parquet(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO(), **options)
    return sink.getvalue()


@pytest.fixture
def hub(monkeypatch):
    """`first` is its commit, with six rows to test on."""
    with serving_hub() as hub:
        # huggingface_hub reads the variable when it is imported, so only new processes see it.
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": hub.endpoint})
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        numbers = {"test-0": range(3), "test-1": range(3, 6), "train-0": [9]}
        hub.first = hub.commit({f"data/{name}.parquet": parquet(id_rows(ids)) for name, ids in numbers.items()})
        yield hub
    HfFileSystem.clear_instance_cache()


def move_on(hub, ref="main"):
    """Replace a row and add one. A new process would know nothing of the earlier listings."""
    HfFileSystem.clear_instance_cache()
    return hub.commit({"data/test-1.parquet": parquet(id_rows([3, 4, 7, 8]))}, ref)


def test_the_commit_is_pinned_until_the_job_names_another(hashing_mill, hub):
    run = hashing_mill.run(out="out", input=INPUT)
    assert run["id"] == list(range(6))
    assert [(pin["uri"], pin["id"]) for pin in run.manifest["snapshots"]] == [(f"{REPOSITORY}@main", hub.first)]
    second = move_on(hub)
    (run.folder / "data/part-00000.parquet").unlink()
    assert hashing_mill.run(out="out", input=INPUT, overwrite=True).table == run.table
    # The stored job names the commit. Running it leaves `main` pinned too.
    assert f"@{hub.first}/data" in (run.folder / "_rowmill/job.yaml").read_text()
    assert run_job(run.folder / "_rowmill/job.yaml").rows_computed == 0
    assert hashing_mill.run(out="out", input=INPUT).table == run.table
    moved = hashing_mill.run(out="out", input=INPUT | {"uri": f"{REPOSITORY}@{second}/data/test-*.parquet"})
    assert (moved["id"], moved.result.rows_computed) == ([0, 1, 2, 3, 4, 7, 8], 2)
    assert moved.table == hashing_mill.run(input=INPUT).table


@pytest.mark.parametrize("written", ["v2", "refs/convert/parquet", "feature%2Fclean"])
def test_a_revision(hub, written):
    move_on(hub, written.replace("%2F", "/"))
    assert [row["id"] for row in read(f"{REPOSITORY}@{written}/data/test-1.parquet")[0]] == [3, 4, 7, 8]
    assert [row["id"] for row in read(f"{REPOSITORY}/data")[0]] == [0, 1, 2, 3, 4, 5, 9]


def test_shards_and_verify_read_the_pinned_commit(hashing_mill, hub):
    sections = {"input": INPUT | {"keep_columns": ["id"]}, "output": {"rows_per_part": 2}}
    whole = hashing_mill.run(**sections)
    assert not run_job(hashing_mill.job(out="out", **sections), shard=(0, 2)).complete
    move_on(hub)
    last = hashing_mill.run(out="out", shard=(1, 2), **sections)
    assert last.result.complete and last.table == whole.table
    verdict = verify_output(last.folder)
    assert (verdict["ok"], verdict["rows_recomputed"]) == (True, 6)


@pytest.mark.parametrize("entry", [None, pytest.param({"sampling": {"max_new_tokens": 9}}, marks=pytest.mark.slow)])
def test_a_finished_job_asks_the_hub_nothing_and_examples_keep_their_commit(mill, hub, entry):
    rows = [{"prompt": word} for word in ("mill", "river", "stone")]
    hub.commit({"test.parquet": parquet(rows[:1]), "dev.parquet": parquet(rows[1:])})
    examples = {"uri": f"{REPOSITORY}/dev.parquet", "count": 1, "template": "Say {{ prompt }}"}
    sections = {"out": "out", "input": {"uri": f"{REPOSITORY}/test.parquet"}}
    sections |= {"errors": {"fallback": [{"when": "cut_short", **entry}]}} if entry else {}
    first = mill.run(prompt={"examples": examples}, **sections)
    hub.commit({"dev.parquet": parquet([{"prompt": "bread"}, {"prompt": "flour"}])})
    HfFileSystem.clear_instance_cache()
    hub.requests.clear()
    again = mill.run(prompt={"examples": examples}, **sections)
    assert (again.table, again.result.rows_computed, hub.requests) == (first.table, 0, [])
    mill.run(prompt={"examples": examples | {"count": 2}}, overwrite=True, **sections)
    assert (first.folder / "_rowmill/examples.jsonl").read_text().split('"')[3::4] == ["river", "stone"]


@pytest.mark.slow
def test_steps_and_later_combinations_share_the_commit(hashing_mill, hub):
    steps = {"some": {"sql": "from input where id > 1"}, "model": {}}
    first = hashing_mill.steps(None, steps, input=INPUT, matrix={"sampling.seed": [1]})
    move_on(hub)
    hub.requests.clear()
    assert hashing_mill.steps(None, steps, input=INPUT, matrix={"sampling.seed": [1]}).rows_computed == 0
    assert (len(first.combinations), hub.requests) == (1, [])
    more = hashing_mill.steps(None, steps, input=INPUT, matrix={"sampling.seed": [2, 1]})
    assert [one.table()["id"].to_pylist() for one in more.combinations.values()] == [[2, 3, 4, 5]] * 2


def test_relative_images_lie_at_the_pinned_commit(hashing_mill, hub):
    Image.new("RGB", (2, 2)).save(picture := io.BytesIO(), "png")
    commit = hub.commit({"data/a.png": picture.getvalue()})
    job = load_job(hashing_mill.job(input={"uri": [INPUT["uri"], f"{REPOSITORY}/data/train-0.parquet"]}))
    with pinned_inputs([job], joins=False):
        assert input_folders(job) == [f"{REPOSITORY}@{commit}/data"] * 2


def test_only_the_columns_in_use_are_fetched(hashing_mill, hub):
    rows = [row | {"unused": os.urandom(1 << 20)} for row in id_rows(range(4))]
    hub.commit({"wide.parquet": parquet(rows, row_group_size=1)})
    hashing_mill.run(input={"uri": f"{REPOSITORY}/wide.parquet", "keep_columns": ["id"]})
    assert 0 < hub.bytes_sent < 1 << 20


@pytest.mark.parametrize("through", ["storage_options", "HF_TOKEN"])
def test_a_token_is_never_stored(hashing_mill, hub, log, monkeypatch, through):
    hub.token = TOKEN
    with pytest.raises(JobError, match="hf auth login"):
        hashing_mill.run(input=INPUT)
    monkeypatch.setenv("HF_TOKEN", TOKEN if through == "HF_TOKEN" else "")
    run = hashing_mill.run(input=INPUT | ({"storage_options": {"token": TOKEN}} if through != "HF_TOKEN" else {}))
    stored = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert run.result.rows == 6 and TOKEN.encode() not in stored and TOKEN not in "".join(log)


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("hf://datasets/org/other/data", "has no dataset 'org/other'"),
        (f"{REPOSITORY}@v9/data", "has no revision 'v9'"),
        (f"{REPOSITORY}/no/such/*.parquet", "matches no input file"),
        ("hf://datasets/tickets", "names no repository"),
    ],
)
def test_wrong_names(hub, uri, message):
    with pytest.raises(JobError, match=message):
        read(uri)


def test_a_gated_data_set_needs_a_person_and_an_outage_does_not(hub):
    hub.is_gated = True
    with pytest.raises(JobError, match="403"):
        read(INPUT["uri"])
    assert "/resolve/" in hub.requests[-1]
    hub.is_down = True
    with pytest.raises(RunError, match="cannot reach org/tickets"):
        read(INPUT["uri"])


@pytest.mark.slow
def test_worker_processes_read_the_pinned_commit(spawning_mill, hub):
    sections = {"input": INPUT, "prompt": {"tokens_column": "ids"}, "output": {"rows_per_part": 1}}
    assert not run_job(spawning_mill.job(out="out", **sections), shard=(0, 6)).complete
    move_on(hub)
    hub.requests.clear()
    done = spawning_mill.command("run", "job.yaml", "hardware.data_parallel=2", "--json")
    assert json.loads(done.stdout)["rows"] == 6, done.stderr
    assert hub.requests and all(hub.first in request for request in hub.requests)
    assert pq.read_table(spawning_mill.folder / "out/data")["id"].to_pylist() == list(range(6))
