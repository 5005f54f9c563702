"""Object stores and the web. `make test` uses moto; `make test-services` also uses real servers."""

import gzip
import http.server
import io
import json
import os
import random
import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.runner import run_job, verify_output
from rowmill.runner.cli import main
from rowmill.schemas import BudgetError, JobError, load_job
from tests.support import encoders, servers
from tests.support.billing_servers import KEY, KEY_VARIABLE, answer_to, billing_server
from tests.support.buying import Buyer
from tests.support.lakes import LAKES
from tests.support.mill import merged
from tests.support.texts import prompts

ROWS = prompts(10, longest=5)
SERVERS = ["moto", *(["seaweedfs", "azurite", "gcs_emulator"] if os.environ.get("ROWMILL_TEST_SERVICES") else [])]


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory):
    with getattr(servers, request.param)(tmp_path_factory.mktemp("server")) as (bucket, options):
        yield request.param, bucket, options


@pytest.fixture
def store(server, mill):
    name, bucket, options = server
    root = f"{bucket}/{mill.folder.name}"
    filesystem, _ = fsspec.url_to_fs(root, use_listings_cache=False, **options)

    def put(path, rows):
        filesystem.pipe_file(f"{root}/in/{path}", mill.write_rows(rows).read_bytes())

    def job(own=options, **sections):
        stored = {"input": {"uri": f"{root}/in", "storage_options": own}}
        stored["output"] = {"uri": f"{root}/out", "storage_options": own, "rows_per_part": 4}
        return mill.job(**merged(stored, sections))

    def table(out="out"):
        parts = sorted(filesystem.find(f"{root}/{out}/data"))
        return pa.concat_tables(pq.read_table(io.BytesIO(filesystem.cat_file(part))) for part in parts)

    return SimpleNamespace(name=name, root=root, options=options, filesystem=filesystem, put=put, job=job, table=table)


def test_input_model_and_output_in_a_bucket(mill, store):
    store.put("a.jsonl", ROWS[:6])
    store.put("b.jsonl", ROWS[6:])
    for file in mill.model.iterdir():
        store.filesystem.pipe_file(f"{store.root}/model/{file.name}", file.read_bytes())
    model = {"uri": f"{store.root}/model", "storage_options": store.options}
    assert [run_job(store.job(model=model)).rows_computed for _ in range(2)] == [10, 0]
    assert store.table() == mill.run(ROWS).table
    store.put("a.jsonl", ["fresh bread", *ROWS[:6]])
    assert run_job(store.job(model=model)).rows_computed == 1
    assert store.table() == mill.run(["fresh bread", *ROWS]).table


@pytest.mark.slow
def test_steps_in_a_matrix(mill, store):
    store.put("a.jsonl", ROWS)
    mill.write("mine.py", "def tidy(row): return {'prompt': row['prompt'] + '!'}")
    steps = {"first": {}, "some": {"sql": "from first limit 6"}, "tidy": {"python": "mine.py:tidy"}, "last": {}}
    sections = {"steps": steps, "matrix": {"sampling.max_new_tokens": [2, 3]}}
    remote, again, local = run_job(store.job(**sections)), run_job(store.job(**sections)), run_job(mill.job(**sections))
    assert (remote.rows_computed, again.rows_computed) == (2 * (10 + 3 * 6), 0)
    assert all(own.table() == remote.combinations[name].table() for name, own in local.combinations.items())
    found = verify_output(f"{store.root}/out", storage_options=store.options)
    assert (found["problems"], len(found["unchecked"])) == ([], 2), found["unchecked"]


@pytest.mark.slow
def test_shares_reuse_and_a_second_job(mill, store):
    store.put("a.jsonl", ROWS)
    assert [run_job(store.job(), shard=(index, 2)).complete for index in (1, 0)] == [False, True]
    dated = {"uri": f"{store.root}/later", "reuse_from": [f"{store.root}/out"]}
    assert run_job(store.job(output=dated, input={"uri": f"{store.root}/in/*.jsonl"})).rows_computed == 0
    assert store.table("later") == store.table() == mill.run(ROWS).table
    chained = {"uri": f"{store.root}/next", "prefix": "next_"}
    assert run_job(store.job(input={"uri": f"{store.root}/out"}, output=chained)).rows == 10


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "name"), [(False, "delta"), (True, "iceberg")], ids=["live", "batch"])
def test_a_paid_job_with_a_fallback_is_billed_once_and_published(mill, store, monkeypatch, batch, name):
    """The ledger, the claims, the batches and the attempts are in the bucket. The published table is local."""
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    lake, texts = LAKES[name](mill.folder), [f"ticket {number}" for number in range(10)]
    # The provider's answers are no JSON, so each row takes both attempts.
    entry = {"when": "bad_output", "sampling": {"json_schema": None}}
    sections = {"sampling": {"json_schema": {"type": "object"}}, "errors": {"fallback": [entry]}}
    sections |= {"input": {"id_column": "id"}, "output": {"publish": lake.settings, "storage_options": store.options}}
    with billing_server("openai") as provider:
        (buyer := Buyer(mill, provider)).out = f"{store.root}/out"

        def run(texts, **options):
            rows = [{"id": number, "prompt": text} for number, text in enumerate(texts)]
            return buyer.run(rows, sections, batch=batch, **options)

        with pytest.raises(BudgetError):
            run(texts, max_cost=(max_cost := 0.95 if batch else 1.9))
        assert 0 < provider.total <= max_cost
        assert [run(texts, max_cost=9, shard=(index, 2)).complete for index in (1, 0)] == [False, True]
        result = run(tonight := [*texts, "a new ticket", texts[0]], max_cost=9)
    table = lake.frame().sort("id").collect()
    assert (table["out_text"].to_list(), result.published["rows_inserted"]) == (list(map(answer_to, tonight)), 2)
    assert provider.billed == Counter(tonight[:-1] * 2)
    assert [table["out_cost"].sum(), result.spending["cost"]] == pytest.approx([provider.total] * 2)


@pytest.mark.slow
def test_a_job_file_in_a_bucket_and_the_commands_that_read_one(mill, store, monkeypatch, capsys, log):
    monkeypatch.setitem(
        fsspec.config.conf, type(store.filesystem).protocol[0] if store.name != "azurite" else "abfs", store.options
    )
    store.put("a.jsonl", ROWS)
    job = {"input": {"uri": "in"}, "model": {"uri": str(mill.model)}, "output": {"uri": "out"}}
    store.filesystem.pipe_file(f"{store.root}/job.yaml", json.dumps(job | {"sampling": {"max_new_tokens": 2}}).encode())
    assert main(["run", f"{store.root}/job.yaml"]) == 0
    assert [main([command, f"{store.root}/out"]) for command in ("status", "show", "verify")] == [0, 0, 0]
    assert "10 of 10 rows recomputed" in capsys.readouterr().out


@pytest.mark.parametrize("section", ["input", "model", "output"])
def test_a_missing_bucket_is_reported_and_not_made(mill, store, section, log):
    store.put("a.jsonl", ROWS)
    uri = store.root.replace("://mill", "://no-such-bucket")
    with pytest.raises(JobError, match=rf"{section}\.uri"):
        run_job(store.job(**{section: {"uri": uri, "storage_options": store.options}}))
    assert not any("Loading" in line for line in log)
    assert not store.filesystem.exists("no-such-bucket")


def through_proxy(store, fault):
    if store.name != "moto":
        pytest.skip("signed requests do not pass a proxy")
    return servers.web_server(servers.proxy_to(store.options["endpoint_url"], fault))


@pytest.mark.slow
def test_passing_faults_on_the_wire_are_retried(mill, store, log, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)  # Its own retries would hide ours.
    generator, faults = random.Random(0), []
    store.put("a.jsonl", ROWS)

    def fault(method, path):
        faults.append(generator.choice([503, "cut", *[None] * 10]))
        return faults[-1]

    with through_proxy(store, fault) as port:
        options = servers.s3_options(port) | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
        assert run_job(store.job(options)).rows_computed == 10
    assert {503, "cut"} <= set(faults) and any("trying again" in line for line in log)
    assert store.table() == mill.run(ROWS).table


def test_a_missing_permission_is_reported_before_the_model_loads(store, log):
    store.put("a.jsonl", ROWS)
    with (
        through_proxy(store, lambda method, _: 403 if method == "PUT" else None) as port,
        pytest.raises(JobError, match=r"output\.uri: cannot write"),
    ):
        run_job(store.job(servers.s3_options(port)))
    assert not any("Loading" in line or "trying again" in line for line in log)


def test_a_missing_extra_is_named(mill, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "gcs", raising=False)
    with pytest.raises(JobError, match="its `gcs` extra"):
        mill.run(input={"uri": "gcs://bucket/rows.jsonl"})


def test_secrets_reach_no_stored_file_and_no_log(mill, store, monkeypatch, capsys, log):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    monkeypatch.setenv("TOKEN", "hunter2-from-env")
    mill.write_rows(ROWS)
    with servers.web_server(partial(Quiet, directory=mill.folder)) as port:
        for name, status in (("rows.jsonl", 0), ("missing.jsonl", 2)):
            uri = f"http://me:hunter2-login@127.0.0.1:{port}/{name}?sig=hunter2-query&t=${{oc.env:TOKEN}}"
            job = store.job(input={"uri": uri})
            assert main(["run", str(job), "input.storage_options=null", "--verbose", "--log-format", "json"]) == status
    printed = capsys.readouterr()
    assert {json.loads(line)["level"] for line in printed.err.splitlines()} == {"INFO", "ERROR"}
    assert "hunter2" not in printed.out + printed.err
    assert not any(b"hunter2" in store.filesystem.cat_file(path) for path in store.filesystem.find(f"{store.root}/out"))


@pytest.mark.parametrize("name", ["rows.jsonl.gz", "rows.parquet"])
def test_input_from_a_plain_web_server(mill, name):
    def publish(rows):
        (mill.folder / "rows.jsonl.gz").write_bytes(gzip.compress(mill.write_rows(rows).read_bytes()))
        pq.write_table(pa.table({"prompt": rows}), mill.folder / "rows.parquet")

    with servers.web_server(partial(http.server.SimpleHTTPRequestHandler, directory=mill.folder)) as port:
        job = load_job(mill.job(out="out", input={"uri": f"http://127.0.0.1:{port}/{name}?download=1"}))
        publish(["a mill", "a sack"])
        assert [run_job(job).rows_computed for _ in range(2)] == [2, 0]
        publish(["a mill", "a Sack"])
        assert run_job(job).rows_computed == 1


@pytest.mark.parametrize(("status", "expected"), [(503, 1), (403, 2)])
def test_a_job_file_that_cannot_be_fetched_just_now_may_be_tried_again(status, expected, log):
    with servers.web_server(servers.proxy_to("", lambda *_: status)) as port:
        assert main(["run", f"http://127.0.0.1:{port}/job.yaml"]) == expected


def test_images_keep_their_options_under_any_name_of_the_protocol(mill, store):
    for index in range(2):
        store.filesystem.pipe_file(f"{store.root}/in/{index}.png", encoders.file_of(encoders.picture(index)))
    protocol, _, path = store.root.partition("://")
    source = {"uri": f"{ {'s3': 's3a', 'gs': 'gcs'}.get(protocol, protocol) }://{path}/in"}
    encoders.saved(mill.folder / "model", "ViTForImageClassification")
    run = mill.run(input=source | {"storage_options": store.options}, model={"uri": "model"}, task={"kind": "classify"})
    assert run.error_codes == [None, None]
