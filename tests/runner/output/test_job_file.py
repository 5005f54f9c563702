"""What an output folder says of its job: enough to run it again, and nothing private."""

import json
import logging
import shutil
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.runner import run_job
from rowmill.runner.audit.verify import verify
from rowmill.schemas import Job, load_job
from rowmill.schemas.public import job_file_text, public_settings
from tests.support.mill import read_output

SCHEMA = {"type": "object", "properties": {"z": {"enum": ["no", "1e3", 1e-05]}, "a": {"type": ["boolean", "null"]}}}


def stored_bytes(folder):
    tables = repr(read_output(folder).to_pylist()).encode()
    return tables + b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("examples", ["shots.jsonl", "shots.parquet"])
def test_it_runs_without_the_files_that_it_was_made_from(mill, examples):
    shots = [
        {"q": f"sack {n}", "a": n / 2 if n % 2 else n, "kind": "xy"[n % 2], "unused": "private"} for n in range(20)
    ]
    small = mill.folder / "small"
    small.mkdir()
    mill.write_rows(shots, "small/shots.jsonl")
    pq.write_table(pa.Table.from_pylist([row | {"a": date(2020, 1, 2)} for row in shots]), small / "shots.parquet")
    (small / "t.j2").write_text("Q: {{ q }} {{ params.tail }}\n ${not a key}\n\n")
    (small / "schema.json").write_text(json.dumps(SCHEMA))
    few_shot = {
        "uri": f"small/{examples}",
        "count": 2,
        "seed": 3,
        "match_column": "kind",
        "template": "{{ q }}={{ a }}",
    }
    first = mill.run(
        [{"q": f"sack {n}", "kind": "xy"[n % 2]} for n in range(20)],
        params={"tail": "\\${left}"},
        prompt={"template_file": "small/t.j2", "examples": few_shot},
        sampling={"json_schema": "small/schema.json", "temperature": 1},
    )
    shutil.rmtree(small)
    moved = first.folder.rename(mill.folder / "moved")
    assert b"private" not in stored_bytes(moved)
    anew = run_job(load_job(moved / "_rowmill/job.yaml", [f"output.uri={mill.folder}/anew"]))
    assert (anew.rows_computed, anew.fingerprint) == (20, first.result.fingerprint)
    assert read_output(anew.output) == first.table
    (moved / "data/part-00000.parquet").unlink()
    assert run_job(moved / "_rowmill/job.yaml").output == str(moved)
    assert read_output(moved) == first.table
    assert verify(str(moved), 3, 0, ())["ok"]


def test_a_hub_model_is_pinned(mill, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    run = mill.run([], model={"uri": "EleutherAI/pythia-70m"})
    assert "No files matched" not in caplog.text
    model = load_job(run.folder / "_rowmill/job.yaml").model
    assert (model.revision, model.dtype) == (run.manifest["model"]["weights"]["commit"], "int16")


TEXT = st.text(st.sampled_from([*"a1e.-: #\n\r\t'\"\\${}\x85\xa0\u2028é"]), min_size=1) | st.sampled_from(
    ["no", "null", "~", "1e3", "007", "True", "${now}", "${oc.env:HOME}"]
)


@given(text=TEXT, number=st.floats(allow_nan=False, allow_infinity=False) | st.integers())
def test_any_value_is_read_back(tmp_path_factory, text, number):
    values = {"text": text, "number": number}
    places = {"input": {"uri": "/in"}, "model": {"uri": "m"}, "output": {"uri": "/out"}}
    job = Job(params=values, prompt={"template": text}, sampling={"json_schema": {"const": values}}, **places)
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(job_file_text(job, public_settings(job, exclude_defaults=True)))
    assert load_job(path).model_dump_json() == job.model_dump_json()


def test_a_variable_that_spells_a_setting_rewrites_no_other(mill, monkeypatch):
    monkeypatch.setenv("STEP", "generate")
    monkeypatch.setenv("TARGET", "answer")
    run_job(
        mill.job(
            [{"prompt": "a mill", "answer": "flour"}],
            "out/${oc.env:STEP}",
            params={"verb": "generate"},
            prompt={"template": "{{ params.verb }} the answer from https://a.example/?q=1 {{ prompt }}"},
            metrics=[{"kind": "exact_match", "target": "${oc.env:TARGET}"}],
        )
    )
    monkeypatch.delenv("STEP")
    monkeypatch.delenv("TARGET")
    assert verify(str(mill.folder / "out/generate"), 1, 0, ())["ok"]
    assert run_job(mill.folder / "out/generate/_rowmill/job.yaml").rows_reused == 1


@pytest.mark.parametrize("secret", ["hunter2-token", "hunter2\\'\"token"])
def test_a_secret_is_stored_as_its_name(mill, monkeypatch, secret):
    monkeypatch.setenv("TOKEN", secret)
    options = {"key": "hunter2-literal", "client_kwargs": {"token": "${oc.env:TOKEN}"}}
    run = mill.run(
        [{"d": {"a": 1}}],
        params={"token": "${oc.env:TOKEN}", "link": "https://me:hunter2@a.example/"},
        prompt={"template": "{{ d[params.token] }}"},
        input={"storage_options": options},
    )
    assert run.error_codes == ["template_error"]
    assert b"hunter2" not in stored_bytes(run.folder)
    job = load_job(run.folder / "_rowmill/job.yaml")
    assert (job.params["token"], job.input.storage_options) == (secret, {"client_kwargs": {"token": secret}})


def test_the_report_names_no_folder_of_this_machine(mill):
    (mill.folder / "t.j2").write_text("{{ prompt }}")
    rows = [{"prompt": "a mill", "source": f"{mill.folder}/scans/1.png"}]
    run = mill.run(rows, params={"root": "/home/someone/data"}, prompt={"template_file": "t.j2"})
    page = (run.folder / "_rowmill/report.html").read_text()
    assert not [path for path in (mill.folder.parent.name, "someone") if path in page]
    assert all(name in page for name in ("…/rows.jsonl", "…/scans/1.png", f"…/{mill.model.name}"))
