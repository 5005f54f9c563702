"""The recipes of docs/scheduling.md, under the real schedulers."""

import json
import os
import re
import shutil
import site
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from rowmill.runner import run_job
from tests.support.mill import read_output
from tests.support.models import SMOLLM2
from tests.support.processes import wait_until
from tests.support.schedulers import recipe, replaced, slurm, write_rowmill

pytestmark = pytest.mark.skipif(not os.environ.get("ROWMILL_TEST_SERVICES"), reason="part of make test-services")


def prompts(count):
    return [
        {"id": number, "prompt": f"the mill by the river {'and a stone ' * (number % 7)}"} for number in range(count)
    ]


def test_an_array_job_that_is_cancelled_requeued_and_resubmitted(mill):
    sections = {"sampling": {"max_new_tokens": 24, "temperature": 1}, "output": {"rows_per_part": 2}}
    plain = mill.run(prompts(400), **sections)
    mill.job(out="out", hardware={"threads": "auto"}, **sections)
    out, script = mill.folder / "out", mill.write("job.sh", recipe("Slurm", "sh"))
    write_rowmill(mill.folder / "bin", before='echo "array of $SLURM_ARRAY_TASK_COUNT"')

    def parts_of(task):
        return [path for path in out.glob("data/part-*") if int(path.stem[5:]) % 4 == task]

    def log_of(job, task):
        return (mill.folder / f"slurm-{job}_{task}.out").read_text()

    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as scratch, slurm(Path(scratch), mill.folder, mill.folder / "bin") as cluster:
        job = cluster.submit("--cpus-per-task=1", script)
        stops = {3: ("scancel",), 2: ("scontrol", "requeue")}

        def stop_those_at_work():
            for task in [task for task in stops if parts_of(task)]:
                cluster(*stops.pop(task), f"{job}_{task}")
            return not stops

        wait_until(stop_those_at_work, 300)
        cluster.wait()
        assert [cluster.outcome(f"{job}_{task}") for task in range(3)] == [("COMPLETED", 0)] * 3
        assert cluster.outcome(f"{job}_3") == ("CANCELLED", 143), log_of(job, 3)
        assert "Interrupted" in log_of(job, 2) and log_of(job, 2).count("array of 4") == 2
        assert 0 < len(parts_of(3)) < 50 and not (out / "_SUCCESS").exists()
        again = cluster.submit("--cpus-per-task=1", "--array=3", script)
        cluster.wait()
        assert cluster.outcome(f"{again}_3") == ("COMPLETED", 0) and "array of 1" in log_of(again, 3)
    assert (out / "_SUCCESS").exists() and read_output(out) == plain.table
    assert "1 x 1 threads" in log_of(job, 0), log_of(job, 0)


@pytest.fixture(scope="module")
def airflow_database(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    assert airflow(home, "db", "migrate").returncode == 0
    return home / "airflow.db"


def airflow(home, *arguments):
    """`dags test` calls Airflow's API within its own process, and listens nowhere. Metrics are off by default."""
    settings = {"CORE__LOAD_EXAMPLES": "false", "CORE__DEFAULT_TASK_RETRY_DELAY": "0", "API__HOST": "127.0.0.1"}
    environment = os.environ | {f"AIRFLOW__{name}": value for name, value in settings.items()}
    environment |= {"AIRFLOW_HOME": str(home), "PATH": f"{home}/bin:{os.environ['PATH']}"}
    return subprocess.run(["airflow", *arguments], env=environment, capture_output=True, text=True, timeout=600)


def run_dag(mill, database, statuses=()):
    """The task's state, its XCom and how often it called rowmill, whose first calls only end with `statuses`."""
    home = mill.folder
    shutil.copy(database, home)
    job = replaced(recipe("Scheduling", "yaml"), {SMOLLM2: mill.model}) + "sampling: {max_new_tokens: 4}\n"
    mill.write("daily.yaml", job)
    changes = {"/opt/jobs": home, "poke_interval=900": "poke_interval=0"}
    mill.write("dags/tickets.py", replaced(recipe("Airflow", "python"), changes))
    cases = " ".join(f"{call}) exit {status};;" for call, status in enumerate(statuses, 1))
    write_rowmill(home / "bin", before=f"echo >>{home}/calls\ncase $(wc -l <{home}/calls) in {cases} esac")
    done = airflow(home, "dags", "test", "tickets", "2026-03-01")
    print(done.stdout, done.stderr)
    with closing(sqlite3.connect(home / "airflow.db")) as connection:
        ((state,),) = connection.execute("select state from task_instance")
        xcoms = [json.loads(value) for (value,) in connection.execute("select value from xcom")]
    return state, xcoms, len((home / "calls").read_text())


def test_airflow_waits_retries_and_passes_its_dates(mill, airflow_database):
    (mill.folder / "tickets").mkdir()
    rows = [{"id": row["id"], "text": row["prompt"]} for row in prompts(5)]
    sections = {"input": {"uri": "tickets", "id_column": "id"}, "prompt": {"template": "Summarise: {{ text }}"}}
    mill.write_rows(rows[:3], "tickets/a.jsonl")
    run_job(mill.job(out="summaries/2026-02-28", sampling={"max_new_tokens": 4}, **sections))
    mill.write_rows(rows[3:], "tickets/b.jsonl")
    # More waits than the task has retries.
    state, (result,), calls = run_dag(mill, airflow_database, [5, 5, 5, 5, 1])
    assert (state, calls) == ("success", 6)
    assert (result["output"], result["rows"]) == (f"{mill.folder}/summaries/2026-03-01", 5)
    assert (result["rows_computed"], result["rows_reused"]) == (2, 3)


@pytest.mark.parametrize("statuses", [[], [3], [4]], ids=["no input", "3", "4"])
def test_airflow_does_not_retry_what_needs_a_person(mill, airflow_database, statuses, capsys):
    assert run_dag(mill, airflow_database, statuses) == ("failed", [], 1)
    assert statuses or "matches no input file" in capsys.readouterr().out


def test_the_kubernetes_manifest_fits_its_schema(tmp_path):
    def is_valid(text):
        (tmp_path / "job.yaml").write_text(text)
        command = ["kubernetes-validate", "--strict", "--kubernetes-version", "1.37", tmp_path / "job.yaml"]
        done = subprocess.run(command, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        return done.returncode == 0

    assert is_valid(manifest := recipe("Kubernetes", "yaml"))
    assert not is_valid(replaced(manifest, {"onExitCodes": "onExitCode"}))


def test_a_warmed_image_compiles_nothing(mill):
    """The image's venv is a fresh one, which sees the packages of this one."""
    opt = mill.folder / "opt"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", opt / "mill"], check=True)
    (packages,) = opt.glob("mill/lib/*/site-packages")
    (packages / "tests.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    write_rowmill(opt / "mill/bin", python=opt / "mill/bin/python")
    (opt / "jobs").mkdir()
    mill.write_rows(prompts(32), "opt/jobs/sample.jsonl")
    job = mill.job(prompts(300), input={"uri": str(mill.folder / "rows.jsonl")}, hardware={"threads": "auto"})
    shutil.copy(job, opt / "jobs")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}

    def shell(command, home, *prefix, **variables):
        (mill.folder / home).mkdir()
        variables |= {"HOME": str(mill.folder / home), "PATH": f"{opt}/mill/bin:{os.environ['PATH']}"}
        done = subprocess.run([*prefix, "sh", "-c", command], env=inherited | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    (step,) = re.findall(r"(?m)^RUN (rowmill .*)", recipe("A container image", "dockerfile"))
    assert "Compiling" in shell(replaced(step, {"/opt/": f"{opt}/"}), "builder")
    warmed = {path.name for path in opt.rglob("*.nbc")}
    # Root, too, obeys the permissions once it has given up this capability.
    user = ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-all") if os.geteuid() == 0 else ()
    run = f"rowmill run {opt}/jobs/job.yaml output.uri={mill.folder}"
    subprocess.run(["chmod", "-R", "a-w", opt], check=True)
    try:
        assert "Compiling" not in shell(f"{run}/same", "user", *user)
        assert warmed and {path.name for path in mill.folder.glob("user/**/*.nbc")} == warmed
        other = {
            "NUMBA_CPU_NAME": "generic",
            "NUMBA_CPU_FEATURES": "+sse2" if os.uname().machine == "x86_64" else "+neon",
        }
        assert "Compiling" in shell(f"{run}/other", "elsewhere", *user, **other)
    finally:
        subprocess.run(["chmod", "-R", "u+w", opt], check=True)
    assert read_output(mill.folder / "other") == read_output(mill.folder / "same")
