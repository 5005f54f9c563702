"""Ray, on a cluster of this machine."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import fsspec
import psutil
import pyarrow.parquet as pq
import pytest

from tests.support import servers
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
import os, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
place = {"gcs_address": os.environ["RAY_ADDRESS"], "node_ip_address": "127.0.0.1"}
node = Node(RayParams(num_cpus=int(sys.argv[1]), object_store_memory=10**8, **place), head=False)
print("Ray runtime started")
signal.pause()
"""


def kill_tree(process):
    for member in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


@pytest.fixture
def cluster(monkeypatch):
    """Starts a node with each call; the first is the head."""
    with ExitStack() as stack:
        # Short, because it holds sockets. The file in it keeps Ray from asking cloud metadata addresses where it runs.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        port, nodes = free_port(), []
        settings = {
            "HOME": home,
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
        def node(cores):
            head = [
                Path(sys.executable).with_name("ray"),
                "start",
                "--block",
                "--head",
                f"--port={port}",
                f"--num-cpus={cores}",
            ]
            head += ["--include-dashboard=false", "--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
            command = [sys.executable, "-c", SECOND_NODE, str(cores)] if nodes else head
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

        yield lambda cores: stack.enter_context(node(cores))


def actors_on(node):
    found = []
    for process in node.children(recursive=True):
        with suppress(psutil.Error):
            found += [process] if "ray::_Actor" in "".join(process.cmdline()) else []
    return found


@pytest.mark.skipif(not os.environ.get("ROWMILL_TEST_SERVICES"), reason="part of make test-services")
def test_ray_gives_the_local_bits_and_survives_lost_actors(mill, cluster):
    head, expected, out = cluster(2), mill.run(ROWS, **SETTINGS).table, mill.folder / "out"
    with running(
        mill.job(ROWS, "out", **SETTINGS), "hardware.executor=ray", "hardware.data_parallel=2", "--json"
    ) as run:
        wait_until(lambda: len(part_stamps(out)) >= 2 or run.poll() is not None)
        assert run.poll() is None, run.stderr.read()
        for actor in actors_on(head):
            actor.kill()
        output, log = run.communicate(timeout=240)
    assert run.returncode == 0, log
    assert "another takes over" in log
    assert (json.loads(output)["rows_computed"], read_output(out)) == (len(ROWS), expected)


def test_steps_keep_their_actors(mill, cluster):
    cluster(2)
    judge = {"input": {"where": "draft_row > 1"}, "task": {"kind": "choose", "choices": ["a", "b"]}}
    steps = {"draft": {}, "judge": judge, "picked": {"sql": "select judge_choice_logprobs from judge"}}
    expected = mill.steps(ROWS[:8], steps).table()
    job = mill.job(ROWS[:8], "on-ray", steps=steps)
    done = mill.command("run", job, "hardware.executor=ray", "hardware.data_parallel=1", "--verbose")
    assert (done.returncode, done.stderr.count("Loaded the model")) == (0, 1), done.stderr
    assert read_output(mill.folder / "on-ray/picked") == expected


def test_no_row_passes_the_driver_and_a_lost_node_loses_none(mill, cluster, monkeypatch):
    """Each process finds its endpoint in its own environment, so a proxy sees all that the driver asks for."""
    expected, asked = mill.run(ROWS, **SETTINGS).table, []
    with servers.moto(mill.folder) as (bucket, options):
        store = fsspec.filesystem("s3", use_listings_cache=False, **options)
        store.pipe_file(f"{bucket}/rows.jsonl", mill.write_rows(ROWS).read_bytes())
        monkeypatch.setenv("AWS_ENDPOINT_URL", options["endpoint_url"])
        cluster(1)
        other = cluster(1)
        own = {"storage_options": {key: value for key, value in options.items() if key != "endpoint_url"}}
        places = {"input": {"uri": f"{bucket}/rows.jsonl", **own}, "output": {"uri": f"{bucket}/out", **own}}
        with servers.web_server(servers.proxy_to(options["endpoint_url"], lambda *call: asked.append(call))) as port:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            job = mill.job(**merged(SETTINGS, places))
            with running(job, "hardware.executor=ray", "hardware.data_parallel=2") as run:
                wait_until(
                    lambda: time.sleep(0.2) or len(store.find(f"{bucket}/out/data")) > 1 or run.poll() is not None
                )
                assert actors_on(other)
                kill_tree(other)
                _, log = run.communicate(timeout=240)
        assert (run.returncode, "another takes over" in log) == (0, True), log
        assert pq.read_table("mill/out/data", filesystem=store) == expected
    transfers = {path for method, path in asked if method in ("GET", "PUT") and "?" not in path}
    assert "/mill/out/_rowmill/plan.json" in transfers
    assert not [path for path in transfers if path.endswith((".jsonl", ".parquet"))]


def test_a_missing_cluster_library_is_named(mill):
    script = "import sys; sys.modules['ray'] = None; from rowmill.runner.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", script, "run", mill.job(["a"]), "hardware.executor=ray"], capture_output=True
    )
    assert (done.returncode, b"`ray` extra" in done.stderr) == (2, True)
