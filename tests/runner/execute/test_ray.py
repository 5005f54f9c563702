"""Ray, on a cluster of this machine."""

import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import fsspec
import psutil
import pyarrow.parquet as pq
import pytest

from rowmill.schemas import JobError
from tests.support import servers
from tests.support.billing_servers import KEY, KEY_VARIABLE, answer_to, billing_server
from tests.support.files import write_pdf
from tests.support.lakes import DeltaLake
from tests.support.mill import merged, read_output
from tests.support.processes import part_stamps, running, wait_until
from tests.support.servers import free_port
from tests.support.texts import prompts

ROWS = prompts(144)
SETTINGS = {
    "sampling": {"max_new_tokens": 60, "temperature": 1, "ignore_eos": True},
    "hardware": {"max_batch_rows": 4},
    "output": {"rows_per_part": 12},
}
# `ray start --address` works only in the mode that looks for the machine's outward address.
SECOND_NODE = """
import os, signal
from ray._private.node import Node
from ray._private.parameter import RayParams
addresses = {"gcs_address": os.environ["RAY_ADDRESS"], "node_ip_address": "127.0.0.1"}
node = Node(RayParams(num_cpus=1, object_store_memory=10**8, **addresses), head=False)
print("Ray runtime started")
signal.pause()
"""


def kill_tree(process):
    for member in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


@pytest.fixture(scope="module")
def cluster():
    """A head node with one core, and `node()` for another. Their processes look for S3 at `s3_port`."""
    with ExitStack() as stack:
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
        # Short, because it holds sockets. The file in it keeps Ray from asking cloud metadata addresses where it runs.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        port, s3_port, nodes = free_port(), free_port(), []
        settings = {
            "HOME": home,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_port}",
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))

        @contextmanager
        def node():
            head = [
                Path(sys.executable).with_name("ray"),
                "start",
                "--block",
                "--head",
                f"--port={port}",
                "--num-cpus=1",
            ]
            head += ["--include-dashboard=false", "--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
            command = [sys.executable, "-c", SECOND_NODE] if nodes else head
            log = home / f"node-{len(nodes)}.log"
            with (
                log.open("w") as output,
                psutil.Popen(
                    command, stdout=output, stderr=output, env=os.environ | {"PYTHONUNBUFFERED": "1"}
                ) as process,
            ):
                try:
                    wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
                    assert process.poll() is None, log.read_text()
                    nodes.append(process)
                    yield process
                finally:
                    with suppress(psutil.NoSuchProcess):
                        kill_tree(process)

        yield SimpleNamespace(head=stack.enter_context(node()), node=node, s3_port=s3_port)


@pytest.fixture
def other_node(cluster):
    with cluster.node() as node:
        yield node


def actors_on(node):
    actors = []
    for process in node.children(recursive=True):
        with suppress(psutil.Error):
            actors += [process] if "ray::_Actor" in "".join(process.cmdline()) else []
    return actors


def test_steps_keep_their_actors(mill, cluster):
    judge = {"input": {"where": "draft_row > 1"}, "task": {"kind": "choose", "choices": ["a", "b"]}}
    steps = {"draft": {}, "judge": judge, "picked": {"sql": "select judge_choice_logprobs from judge"}}
    expected = mill.steps(ROWS[:8], steps).table()
    job = mill.job(ROWS[:8], "on-ray", steps=steps)
    done = mill.command("run", job, "hardware.executor=ray", "hardware.data_parallel=1", "--verbose")
    assert (done.returncode, done.stderr.count("Loaded the model")) == (0, 1), done.stderr
    assert read_output(mill.folder / "on-ray/picked") == expected


@pytest.mark.slow
def test_episodes_have_the_local_bits(mill, agent, cluster):
    rows = [{"prompt": text, "goal": 5} for text in prompts(8, longest=4)]
    settings = {"episode": {"environment": "pile.py:Pile"}, "sampling": {"temperature": 1}}
    expected = mill.run(rows, **settings).table
    done = mill.command(
        "run", mill.job(rows, "on-ray", **settings), "hardware.executor=ray", "hardware.data_parallel=1"
    )
    assert (done.returncode, "the workers cannot" in done.stderr) == (0, False), done.stderr
    assert read_output(mill.folder / "on-ray") == expected


@pytest.mark.slow
def test_pdfs_in_a_bucket_give_the_local_pages_and_pictures(mill, cluster):
    (docs := mill.folder / "docs").mkdir()
    write_pdf(docs / "a.pdf", [f"page {number}" for number in range(20)])
    (docs / "b.pdf").write_text("damaged")
    source = {"uri": "docs", "format": "documents", "page_images": True}
    settings = {"input": source, "output": {"rows_per_part": 18}, "errors": {"max_fraction": 0.1}}
    expected = mill.run(**settings).table
    with servers.moto(mill.folder, cluster.s3_port) as (bucket, options):
        store = fsspec.filesystem("s3", use_listings_cache=False, **options)
        store.put(str(docs), f"{bucket}/docs", recursive=True)
        stored = {
            key: {"uri": f"{bucket}/{name}", "storage_options": options}
            for key, name in [("input", "docs"), ("output", "out")]
        }
        done = mill.command(
            "run", mill.job(**merged(settings, stored)), "hardware.executor=ray", "hardware.data_parallel=1"
        )
        assert (done.returncode, "the workers cannot" in done.stderr) == (0, False), done.stderr
        assert pq.read_table("mill/out/data", filesystem=store) == expected


@pytest.mark.skipif(not os.environ.get("ROWMILL_TEST_SERVICES"), reason="part of make test-services")
def test_ray_gives_the_local_bits_and_survives_lost_actors(mill, cluster, other_node):
    expected, out = mill.run(ROWS, **SETTINGS).table, mill.folder / "out"
    with running(
        mill.job(ROWS, "out", **SETTINGS), "hardware.executor=ray", "hardware.data_parallel=2", "--json"
    ) as run:
        wait_until(lambda: len(part_stamps(out)) >= 2 or run.poll() is not None)
        assert run.poll() is None, run.stderr.read()
        for actor in actors_on(cluster.head) + actors_on(other_node):
            actor.kill()
        output, log = run.communicate(timeout=240)
    assert run.returncode == 0, log
    assert "another takes over" in log
    assert (json.loads(output)["rows_computed"], read_output(out)) == (len(ROWS), expected)


@pytest.mark.slow
def test_no_row_passes_the_driver_and_a_lost_node_loses_none(mill, cluster, other_node, monkeypatch):
    """Each process finds its endpoint in its own environment, so a proxy sees all that the driver asks for."""
    expected, asked = mill.run(ROWS, **SETTINGS).table, []
    with servers.moto(mill.folder, cluster.s3_port) as (bucket, options):
        store = fsspec.filesystem("s3", use_listings_cache=False, **options)
        store.pipe_file(f"{bucket}/rows.jsonl", mill.write_rows(ROWS).read_bytes())
        keys = {"storage_options": {key: value for key, value in options.items() if key != "endpoint_url"}}
        stored = {"input": {"uri": f"{bucket}/rows.jsonl", **keys}, "output": {"uri": f"{bucket}/out", **keys}}
        with servers.web_server(servers.proxy_to(options["endpoint_url"], lambda *call: asked.append(call))) as port:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            job = mill.job(**merged(SETTINGS, stored))
            with running(job, "hardware.executor=ray", "hardware.data_parallel=2") as run:
                wait_until(
                    lambda: time.sleep(0.2) or len(store.find(f"{bucket}/out/data")) > 1 or run.poll() is not None
                )
                assert actors_on(other_node)
                kill_tree(other_node)
                _, log = run.communicate(timeout=240)
        assert (run.returncode, "another takes over" in log) == (0, True), log
        assert pq.read_table("mill/out/data", filesystem=store) == expected
    transfers = {path for method, path in asked if method in ("GET", "PUT") and "?" not in path}
    assert "/mill/out/_rowmill/plan.json" in transfers
    assert not [path for path in transfers if path.endswith((".jsonl", ".parquet"))]


@pytest.mark.slow
def test_rows_that_fail_on_ray_go_to_a_paid_batch_and_are_published(mill, cluster, monkeypatch):
    """A server's rows are bought by the driver, which alone has the key. A node charges and commits the table."""
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    lake, texts = DeltaLake(mill.folder), ["the mill", "a stone " * 9, "the river", "bread " * 20] * 2
    with servers.moto(mill.folder, cluster.s3_port) as (bucket, options), billing_server("openai") as provider:
        paid = provider.settings(batch=True)
        entry = {"when": "prompt_too_long", "model": paid["model"], "hardware": paid["hardware"]}
        job = mill.job(
            [{"id": number, "prompt": text} for number, text in enumerate(texts)],
            f"{bucket}/paid",
            input={"id_column": "id"},
            prompt={"max_tokens": 8, "chat": False},
            errors={"fallback": [entry | {"prompt": {"chat": True}}]},
            output={"storage_options": options, "rows_per_part": 4, "publish": lake.settings},
        )
        done = mill.command("run", job, "hardware.executor=ray", "hardware.data_parallel=1", "budget.max_cost=1")
    assert (done.returncode, "the workers cannot" in done.stderr) == (0, False), done.stderr
    table = lake.frame().sort("id").collect()
    assert table["out_attempt"].to_list() == [0, 1] * 4
    assert table["out_text"].to_list()[1::2] == list(map(answer_to, texts[1::2]))
    first, second = (dict(provider.bill)[text] for text in texts[1:4:2])
    assert table["out_cost"].to_list() == pytest.approx([None, first, None, second, None, 0, None, 0])
    assert len(provider.bill) == 2


def test_a_missing_cluster_library_is_named(mill, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(JobError, match="`ray` extra"):
        mill.run(["a"], hardware={"executor": "ray"})
