import json
import os
import pty
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from rowmill.runner.cli import main
from rowmill.schemas import load_job
from tests.support.inference_servers import mock_server, served
from tests.support.marks import slow_except
from tests.support.mill import ROWMILL
from tests.support.texts import prompts


@pytest.fixture
def cli(mill, capsys, monkeypatch, log):
    monkeypatch.chdir(mill.folder)

    def call(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call


def test_run_prints_one_json_object_and_logs_elsewhere(mill, cli):
    status, out, err = cli("run", mill.job(prompts(3)), "--json", "sampling.n=2")
    result = json.loads(out)
    assert (status, result["rows"], result["rows_computed"], result["rows_reused"]) == (0, 6, 6, 0)
    assert (result["rows_failed"], result["reproducibility"]) == (0, "row")
    assert 0 < result["inference_seconds"] < result["seconds"]
    assert "packed engine" in err and "\x1b" not in err


def test_too_many_failed_rows_is_status_3_with_every_row_written(mill, cli):
    job = mill.job(["a", ""], "out")
    assert cli("run", job)[0] == 3
    assert cli("run", job, "errors.max_fraction=0.5")[0] == 0
    found = json.loads(cli("status", "out", "--json")[1])
    assert (found["complete"], found["rows_finished"], found["errors"]["empty_prompt"]["row"]) == (True, 2, 1)
    assert "1 x empty_prompt" in cli("status", "out")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.yaml"], "no such file"),
        (["run", "job.yaml", "sampling.sed=1"], "Did you mean 'seed'?"),
        (["run", "job.yaml", "model.uri=./nowhere"], "there is no folder"),
        (["plan", "job.yaml", "hardware.tensor_parallel=7"], "hardware.tensor_parallel"),
        (["status", "nowhere"], "not the output folder of a job"),
        (["show", "nowhere"], "not the output folder of a job"),
    ],
)
def test_a_wrong_job_is_status_2(mill, cli, arguments, message):
    mill.job(["a"])
    status, out, err = cli(*arguments)
    assert (status, out) == (2, "")
    assert message in err and "Traceback" not in err


def test_plan_writes_nothing(mill, cli):
    status, out, _ = cli("plan", mill.job(["the mill", ""], "out"))
    assert status == 0 and "| the mill" in out and "1 x empty_prompt" in out
    assert not (mill.folder / "out").exists()


def test_show_keeps_text_as_text(mill, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    mill.run(["[red]x[/red] \x1b[2J"], "out")
    _, out, _ = cli("show", "out")
    assert "[red]x[/red] \\x1b[2J" in out and "\x1b" not in out


@pytest.mark.slow
def test_show_in_an_ascii_locale(mill):
    mill.run(["Zoë"], "out")
    assert "Zo\\xeb" in mill.command("show", "out", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout


def test_init_writes_a_job_and_replaces_nothing(mill, cli):
    assert cli("init", "start")[0] == 0
    assert load_job("start/job.yaml").input.uri == (str(mill.folder / "start/data/questions.jsonl"),)
    assert cli("run", "start/job.yaml", "input.limit=2", "sampling.max_new_tokens=2")[0] == 0
    assert cli("init", "start")[0] == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_doctor_without_a_gpu(cli, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    status, printed, _ = cli("doctor")
    assert status == 0
    assert f"torch {torch.__version__}" in printed and "self-test none: torch finds no CUDA device" in printed


def test_schema(cli):
    assert "sampling" in json.loads(cli("schema")[1])["properties"]


def test_secrets_reach_no_file_and_no_log(mill, cli, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-from-env")
    sections = {"params": {"token": "${oc.env:TOKEN}"}, "output": {"storage_options": {"key": "hunter2-option"}}}
    job = mill.job(["a"], "out", **sections)
    runs = [cli("run", job), cli("plan", job, "--json"), cli("run", job, "sampling.n=${oc.env:TOKEN}")]
    assert [status for status, _, _ in runs] == [0, 0, 2]
    assert "hunter2" not in str(runs)
    assert not any(b"hunter2" in path.read_bytes() for path in (mill.folder / "out").rglob("*") if path.is_file())


@pytest.mark.parametrize("arguments", [["--help"], ["run", "job.yaml", "sampling.n=0"]])
def test_help_and_mistakes_import_no_heavy_library(mill, arguments):
    mill.job(["a"])
    done = mill.command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "pyarrow", "numpy", "jax"}


@pytest.mark.parametrize("where", slow_except(["server"], ["server", "here"]))
def test_a_terminal_gets_a_bar(mill, where):
    with mock_server() as mock:
        screen = screen_of_run(mill.job(prompts(5), **served(mock.url) if where == "server" else {}))
    assert all(word in screen for word in ("━", "5/5 rows", "tokens/s", "left"))


def screen_of_run(job):
    ours, theirs = pty.openpty()
    command, screen = [Path(sys.executable).with_name("rowmill"), "run", job], b""
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}):
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    return screen.decode()


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_may_have_its_own_schemas_module(mill):
    (mill.folder / "schemas.py").write_text("raise SystemExit('the wrong schemas')")
    (mill.folder / "script.py").write_text("from rowmill.runner import run_job\nprint(run_job('job.yaml').rows)")
    mill.job(prompts(2))
    assert subprocess.check_output([sys.executable, "script.py"], cwd=mill.folder, text=True) == "2\n"


@pytest.mark.slow
def test_a_closed_pipe_changes_no_status(mill):
    folder = mill.run(["a"]).folder
    read, write = os.pipe()
    os.close(read)
    commands = [["show", folder], ["verify", folder, "--rows", "0"], ["status", "missing"]]
    (folder / "_SUCCESS").unlink()
    assert [subprocess.call([*ROWMILL, *each], stdout=write, stderr=write) for each in commands] == [0, 1, 2]
    os.close(write)


def test_ctrl_c_during_the_first_imports_prints_no_traceback():
    script = (
        "import signal, sys; from rowmill.runner.cli import main;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"  # A shell's background job ignores it.
        "sys.addaudithook(lambda event, arguments: event == 'import' and signal.raise_signal(signal.SIGINT));"
        "sys.exit(main(['schema']))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_the_version(mill):
    declared = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]["version"]
    assert mill.command("--version").stdout == f"rowmill {declared}\n"


def test_show_gives_the_ids_and_names_the_columns_that_it_leaves_out(mill, capsys, log):
    rows = [{"ticket": 4711, "prompt": None, "weight": 0.5}, {"ticket": 4712, "prompt": "a", "weight": 1.5}]
    folder = str(mill.run(rows, input={"id_column": "ticket"}).folder)
    assert main(["show", folder, "--errors"]) == 0
    table, _, left_out = capsys.readouterr().out.partition("Not shown:")
    assert "4711" in table and "4712" not in table and "weight" in left_out and "ticket" not in left_out
    assert main(["show", folder, "--columns", "weight"]) == 0 and "Not shown" not in capsys.readouterr().out
