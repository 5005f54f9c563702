"""rowmill as a stranger gets it: installed in a fresh venv, and run far from the checkout. `make test-install`."""

import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.skipif(not os.environ.get("ROWMILL_TEST_INSTALL"), reason="run `make test-install`")

CHECKOUT = Path(__file__).parents[1]
FOLDERS = ("backends", "jobs", "runner", "schemas")


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "NUMBA_NUM_THREADS")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy of the tracked files, since setuptools would add whatever an earlier build left behind."""
    folder = tmp_path_factory.mktemp("wheel")
    for name in call("git", "ls-files", cwd=CHECKOUT).splitlines():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "source" / name).write_bytes((CHECKOUT / name).read_bytes())
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", cwd=folder)
    return next(folder.glob("rowmill-*.whl"))


def test_the_wheel_holds_every_source_file_under_one_name(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == {f"rowmill/{name}" for name in call("git", "ls-files", *FOLDERS, cwd=CHECKOUT).splitlines()}


def test_examples_run_with_every_dependency_at_its_lower_bound(wheel, tmp_path):
    declared = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    call(
        "venv/bin/pip", "install", "--no-compile", wheel, *(each.replace(">=", "==") for each in declared), cwd=tmp_path
    )
    for name in ("quickstart", "structured", "multiple-choice", "embed", "pythia-mesh"):
        job, out = CHECKOUT / f"jobs/{name}.yaml", f"output.uri={name}"
        call("venv/bin/rowmill", "run", job, out, "input.limit=2", cwd=tmp_path)
        call("venv/bin/rowmill", "export", name, f"{name}.xlsx", "--where", "out_row < 1", cwd=tmp_path)
        assert pq.read_table(tmp_path / name / "data")["out_error"].null_count == 2

    # Old versions of pyarrow and DuckDB fail on a null embedding, a table without rows, or a zone that is an offset.
    times = pa.array([0, 0], pa.timestamp("ms", "+05:30"))
    pq.write_table(pa.table({"question": ["Why?", None], "asked": times}), tmp_path / "rows.parquet")
    for hour, are_null in ((5, [False, True]), (0, [])):
        settings = ["input.uri=rows.parquet", f"input.where=hour(asked) = {hour}", "errors.max_fraction=1"]
        call("venv/bin/rowmill", "run", CHECKOUT / "jobs/embed.yaml", *settings, f"output.uri=at-{hour}", cwd=tmp_path)
        call("venv/bin/rowmill", "export", f"at-{hour}", "rows-out.parquet", cwd=tmp_path)
        assert pq.read_table(tmp_path / "rows-out.parquet")["out_embedding"].is_null().to_pylist() == are_null


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_init_and_run_beside_a_users_own_modules(request, tmp_path, origin):
    package = request.getfixturevalue("wheel") if origin == "wheel" else f"git+{CHECKOUT.as_uri()}"
    programs, project = tmp_path / "venv/bin", tmp_path / "project"
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    call(programs / "pip", "install", "--constraint", CHECKOUT / "constraints-dev.txt", package, cwd=tmp_path)
    project.mkdir()
    for name in FOLDERS:
        (project / f"{name}.py").write_text("OWNER = 'the user'\n")

    call(programs / "rowmill", "init", cwd=project)
    short = ["input.limit=4", "sampling.max_new_tokens=8"]
    result = json.loads(call(programs / "rowmill", "run", "job.yaml", *short, "--json", cwd=project))
    assert (result["rows_computed"], result["rows_failed"]) == (4, 0)

    (project / "main.py").write_text(
        "import schemas\n"
        "from rowmill.runner import run_job\n"
        "from rowmill.schemas import load_job\n"
        f"print(schemas.OWNER, run_job(load_job('job.yaml', {[*short, 'output.uri=again']})).rows_computed)\n"
    )
    assert call(programs / "python", "main.py", cwd=project) == "the user 4\n"
    table = pq.read_table(project / "out/quickstart/data")
    assert all(table["out_text"].to_pylist())
    assert table == pq.read_table(project / "again/data")
