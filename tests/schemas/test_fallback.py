"""Loading `errors.fallback`: what an entry inherits, where its paths start, and what is refused."""

import json
import re
from pathlib import Path

import pytest

from rowmill.schemas import JobError, load_job
from rowmill.schemas.attempts import attempt_jobs
from rowmill.schemas.fallback import FALLBACK_CODES, INPUT_CODES
from rowmill.schemas.job import redact
from rowmill.schemas.public import public_settings

BASE = {"input": {"uri": "rows.jsonl"}, "model": {"uri": "org/small"}, "output": {"uri": "out"}}
SERVER = {"urls": "http://127.0.0.1:1/v1", "api_key_env": "FIRST_KEY", "model": "served", "concurrency": 3}
PRICE = {"input": 2, "cached_input": 1, "output": 4}


def load(*entries, overrides=(), **sections):
    listed = [{"when": "cut_short"} | entry for entry in entries]
    return load_job(BASE | {"errors": {"fallback": listed}} | sections, overrides)


def second(entry, **sections):
    return attempt_jobs(load(entry, **sections))[1]


def test_entries_are_laid_over_the_job_and_not_over_one_another():
    first = {"prompt": {"template": "${not} {{ q }}", "system": None}, "sampling": {"seed": "${sampling.top_k}"}}
    sections = {"prompt": {"column": "q", "system": "Be brief."}, "sampling": {"top_k": 5}}
    plain, one, two = attempt_jobs(load(first, {"sampling": {"top_p": 0.5}}, **sections))
    assert (one.prompt.column, one.prompt.template, one.prompt.system) == (None, "${not} {{ q }}", None)
    assert (one.sampling.seed, one.sampling.top_k) == (5, 5)
    assert (two.prompt, two.sampling.seed, two.sampling.top_p) == (plain.prompt, 0, 0.5)
    assert not (plain.errors.fallback or one.errors.fallback)


def test_what_belongs_to_one_model_or_back_end_is_not_inherited():
    local = {"model": {"uri": "org/small", "revision": "v1", "dtype": "float32"}, "hardware": {"threads": 2}}
    larger = second({"model": {"uri": "org/large"}}, **local)
    assert (larger.model.revision, larger.model.dtype, larger.hardware.threads) == (None, "float32", 2)
    served = second({"hardware": {"backend": "server", "server": SERVER}}, **local)
    assert (served.model.dtype, served.hardware.threads) == ("auto", "auto")
    remote = {"hardware": {"backend": "server", "server": SERVER}}
    assert second({"hardware": {"backend": "torch"}}, **remote).hardware.server is None
    other = second({"model": {"uri": "org/large"}}, **remote).hardware.server
    assert (other.model, other.api_key_env) == (None, "FIRST_KEY")


@pytest.mark.parametrize(
    ("url", "key"),
    [("http://127.0.0.1:1/v2", "FIRST_KEY"), ("http://127.0.0.1:2/v1", None), ("https://127.0.0.1:1", None)],
)
def test_a_key_is_inherited_only_for_its_own_host(url, key):
    job = second({"hardware": {"server": {"urls": [url]}}}, hardware={"backend": "server", "server": SERVER})
    assert (job.hardware.server.api_key_env, job.hardware.server.concurrency) == (key, 3)


def test_another_model_needs_a_price_of_its_own():
    priced = {"hardware": {"backend": "server", "server": SERVER | {"price": PRICE}}}
    assert second({"sampling": {"seed": 1}}, **priced).hardware.server.price.output == 4
    with pytest.raises(JobError, match=r"errors\.fallback\.0\.hardware\.server\.price: the job's price is that of"):
        load({"model": {"uri": "large"}}, **priced)
    entry = {"model": {"uri": "large"}, "hardware": {"server": {"price": {"input": 20, "output": 40}}}}
    assert second(entry, **priced).hardware.server.price.cached_input is None


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"when": "cut_shrot", "sampling": {"seed": 1}}, r"0\.when: no row error is .* Did you mean 'cut_short'\?$"),
        ({"when": ["upstream"], "sampling": {"seed": 1}}, r"0\.when: upstream comes with the input row"),
        ({"when": []}, r"0\.when: it should have at least 1"),
        ({}, r"fallback\.0: it changes no setting"),
        ({"model": {"uri": "org/small"}, "sampling": {"seed": 0}}, r"fallback\.0: it changes no setting"),
        ({"sampling": {"n": 2}}, r"0\.sampling\.n: it is the same for all attempts"),
        ({"input": {"limit": 2}}, r"0\.input: it is the same for all attempts"),
        ({"task": {"kind": "score"}}, r"0\.task: it is the same for all attempts"),
        ({"output": {"prefix": "x"}}, r"0\.output: it is the same for all attempts"),
        ({"sampeling": {}}, r"0\.sampeling: unknown key. Did you mean 'sampling'"),
        ({"sampling": {"temprature": 1}}, r"0\.sampling\.temprature: unknown key. Did you mean 'temperature'"),
        ({"sampling": {"top_p": 7}}, r"0\.sampling\.top_p: it should be 'auto' or less"),
        ({"model": "large"}, r"0\.model: it should be a dictionary"),
        ({"model": {"uri": None}}, r"0\.model\.uri: it is required"),
        ({"hardware": {"backend": "server"}}, r"0\.hardware\.server: it is required"),
        ({"hardware": {"backend": "server", "server": {"urls": "http://["}}}, r"0\.hardware\.server\.urls"),
    ],
)
def test_a_wrong_entry_is_refused(entry, message):
    with pytest.raises(JobError, match=message):
        load(entry)


def test_every_row_error_of_the_manual_is_known():
    docs, listed = Path(__file__).parents[2] / "docs", set()
    for page, heading in (("input.md", "Row errors"), ("tools.md", "Isolation"), ("episodes.md", "Errors")):
        section = (docs / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
        listed |= {code for cell in re.findall(r"(?m)^\| (`.*?) \|", section) for code in re.findall(r"`(\w+)`", cell)}
    assert listed == {*FALLBACK_CODES, *INPUT_CODES}


def test_paths_start_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.yaml").write_text(
        "input: {uri: rows.jsonl}\nmodel: {uri: org/small}\noutput: {uri: out}\nerrors:\n  fallback:\n"
        "    - when: cut_short\n      prompt: {template_file: short.txt}\n      sampling: {json_schema: s.json}\n"
        "      episode: {tools: tools.py, mcp: [{command: serve}]}\n"
        "    - {when: bad_output, sampling: {json_schema: {const: null}}}\n"
    )
    monkeypatch.chdir(tmp_path)
    _, one, two = attempt_jobs(load_job("jobs/job.yaml", ["errors.fallback.0.model.uri=./large"]))
    paths = (one.prompt.template_file, one.sampling.json_schema, *one.episode.tools, one.episode.mcp[0].cwd)
    assert paths == tuple(str(tmp_path / "jobs" / name) for name in ("short.txt", "s.json", "tools.py", ""))
    assert one.model.uri == str(tmp_path / "large")
    assert two.sampling.json_schema == {"const": None}
    with pytest.raises(JobError, match=r"job\.yaml:10: errors\.fallback\.1: it changes no setting"):
        load_job("jobs/job.yaml", ["sampling.json_schema={const: null}"])


def test_code_that_only_a_stored_entry_names_is_marked(tmp_path):
    (tmp_path / "_rowmill").mkdir()
    entry = {"when": "cut_short", "episode": {"tools": "/tools.py", "mcp": [{"command": ["serve", "it"]}]}}
    (tmp_path / "_rowmill/job.yaml").write_text(json.dumps(BASE | {"errors": {"fallback": [entry]}}))
    assert attempt_jobs(load_job(tmp_path / "_rowmill/job.yaml"))[1]._stored_python == {"/tools.py", "serve it"}


def test_an_entrys_secrets_are_neither_stored_nor_shown(monkeypatch):
    secrets = ["option-secret", "signed-secret", "key-secret", "variable-secret", "environment-secret"]
    monkeypatch.setenv("SECOND_KEY", secrets[2])
    monkeypatch.setenv("PLACE", secrets[4])
    model = {"uri": f"s3://models/${{oc.env:PLACE}}?sig={secrets[1]}", "storage_options": {"secret": secrets[0]}}
    episode = {"mcp": [{"command": "serve", "env": {"TOKEN": secrets[3]}}]}
    server = {"backend": "server", "server": {"urls": "http://127.0.0.1:1", "api_key_env": "SECOND_KEY"}}
    job = load({"model": model, "episode": episode}, {"hardware": server})
    assert "secret" not in json.dumps(public_settings(job)) + repr(job)
    assert "secret" not in redact(job, " ".join(secrets[::2]))


def test_steps_and_a_matrix_reach_an_entry():
    steps = {
        "draft": {},
        "own": {"errors": {"fallback": [{"when": "numerics", "sampling": {"seed": 2}}]}},
        "off": {"errors": {"fallback": []}},
        "vectors": {"task": {"kind": "embed"}},
        "kept": {"sql": "select 1"},
    }
    matrix = load({"sampling": {"seed": 1}}, steps=steps, matrix={"errors.fallback.0.sampling.seed": [5, 6]})
    for seed, combination in zip((5, 6), matrix.combinations, strict=True):
        seeds = [[job.sampling.seed for job in attempt_jobs(step.job)] for step in combination.work.steps[:4]]
        assert (seeds, combination.work.steps[4].job.errors.fallback) == ([[0, seed], [0, 2], [0], [0]], ())
    with pytest.raises(JobError, match=r"steps\.kept\.errors\.fallback: it does not apply to a step with `sql`"):
        load(steps={"kept": steps["kept"] | steps["own"]})


def test_a_job_without_a_fallback_stores_no_such_key():
    assert public_settings(load())["errors"] == {"max_fraction": 0.0}
