import re
from datetime import UTC, datetime

import pytest

from rowmill.schemas import Job, JobError, load_job
from tests.support.encodings import OTHER_CODE_PAGES

MINIMAL = "input: {uri: in.jsonl}\nmodel: {uri: org/name}\noutput: {uri: out}\n"


@pytest.fixture
def load(tmp_path):
    def load(text="", *overrides, base=MINIMAL):
        (tmp_path / "base.yaml").write_text(base)
        (tmp_path / "job.yaml").write_text(f"extends: base.yaml\n{text}")
        return load_job(tmp_path / "job.yaml", overrides)

    return load


def test_three_keys_make_a_job(load, tmp_path):
    job = load()
    assert (job.input.uri, job.output.uri) == ((str(tmp_path / "in.jsonl"),), str(tmp_path / "out"))
    assert (job.model.uri, job.sampling.max_new_tokens, job.sampling.temperature) == ("org/name", "auto", "auto")


def test_a_job_can_be_built_in_python():
    job = Job(input={"uri": "a.csv"}, model={"uri": "m"}, output={"uri": "o"}, sampling={"stop": "x"})
    assert job.sampling.stop == ("x",)


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    for folder in ("common", "jobs", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "common/base.yaml").write_text(MINIMAL)
    (tmp_path / "jobs/job.yaml").write_text("extends: [../common/base.yaml]\nprompt: {template_file: t.j2}")
    monkeypatch.chdir(tmp_path / "elsewhere")
    job = load_job("../jobs/job.yaml", ["output.uri=here"])
    found = (*job.input.uri, job.prompt.template_file, job.output.uri)
    assert found == tuple(str(tmp_path / name) for name in ("common/in.jsonl", "jobs/t.j2", "elsewhere/here"))


def test_null_clears_a_key_and_a_new_prompt_source_replaces_the_old(load):
    base = MINIMAL + "sampling: {seed: 3, top_k: 4}\nprompt: {column: q, system: Hi}"
    job = load("sampling: {seed: null}\nprompt: {template: x}", base=base)
    assert (job.sampling.seed, job.sampling.top_k) == (0, 4)
    assert (job.prompt.column, job.prompt.template, job.prompt.system) == (None, "x", "Hi")


def test_interpolation(load, monkeypatch):
    monkeypatch.setenv("BUCKET", "results")
    before = datetime.now(UTC).year
    job = load("params: {day: '???'}\noutput:\n  uri: s3://${oc.env:BUCKET}/${params.day}/${now:%Y}", "params.day=007")
    assert job.output.uri in {f"s3://results/007/{year}" for year in (before, datetime.now(UTC).year)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${params.models.${params.size}}", "b"),
        ("${params.${params.other}}", "large"),
        ("${.size}:${params.list[1]}", "large:2"),
        ("${params.list}", [1, 2]),
        ("${oc.env:ROWMILL_LACKS_THIS,'${params.size} one'}", "large one"),
        ("\\${shell:-x}", "${shell:-x}"),
    ],
)
def test_forms_of_references(load, text, expected):
    params = "params: {size: large, other: size, models: {small: a, large: b}, list: [1, 2]}"
    assert load(params, f"params.it={text}").params["it"] == expected


def test_text_for_the_model_is_literal(load):
    job = load(
        "prompt:\n  template: 'Pay ${cost} ${'\n  system: ???\nsampling:\n  stop: [no, 12:30, 1.10, '${x}', true]"
    )
    assert (job.prompt.template, job.prompt.system) == ("Pay ${cost} ${", "???")
    assert job.sampling.stop == ("no", "12:30", "1.10", "${x}", "true")


def test_bare_values_lose_nothing(load):
    job = load("model: {revision: 1234e56}\nparams: {a: no, b: 12:30, c: 1.10, d: 7}\nsampling: {top_p: 1e-1}")
    assert (job.model.revision, job.sampling.top_p) == ("1234e56", 0.1)
    assert job.params == {"a": "no", "b": "12:30", "c": "1.10", "d": 7}


@pytest.mark.parametrize("text", ["Q: {x}", "{{ q }}", "a=b # c", "[INST] {{ q }} [/INST]"])
def test_an_override_keeps_its_text(load, text):
    assert load("", f"prompt.template={text}").prompt.template == text


def test_overrides_take_lists_and_mappings(load):
    job = load("", "sampling.stop=[a, b]", "sampling.temperature={min: 0.5, max: 1}", "hardware.cache_memory=2GiB")
    assert (job.sampling.stop, job.sampling.temperature.max, job.hardware.cache_memory) == (("a", "b"), 1, 2**31)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sampling:\n  temprature: 1", "job.yaml:3: sampling.temprature: unknown key. Did you mean 'temperature'?"),
        ("sampling: {max_tokens: 1}", "Did you mean sampling.max_new_tokens?"),
        ("seed: 1", "job.yaml:2: seed: unknown key. Did you mean sampling.seed?"),
        ("model: {temperature: 1}", "Did you mean sampling.temperature?"),
        ("input: {keep: [a]}", "Did you mean 'keep_columns'?"),
        ("input: {filter: a}", "input.filter: unknown key. Choose from"),
        ("output: {format: csv}", "output.format: unknown key. Choose from"),
        ("output: {columns: [a]}", "output.columns: unknown key. Choose from"),
        ("sampling: {top_p: 2}", "sampling.top_p: it should be 'auto' or less than or equal to 1 (got 2)"),
        ("sampling: {n: true}", "sampling.n: it should be a number"),
        ("sampling: {temperature: {min: 2, max: 1}}", "sampling.temperature.min: it is above max"),
        ("hardware: {batching: leftpad}", "Did you mean 'left_pad'?"),
        ("prompt: {column: a, template: b}", "prompt.template: the prompt already comes from prompt.column"),
        ("params: {day: '???'}", "params.day must be given. Add params.day=VALUE"),
        ("output: {uri: '${params.nope}'}", "job.yaml:2: output.uri: Interpolation key 'params.nope' not found"),
        ("output: {uri: null}", "output.uri: it is required"),
        ("model: gpt2", "Write model: {uri: ...}"),
        ("sampling: {n: 1, n: 2}", "sampling.n is given twice"),
        ("prompt:\n  template: {{ q }}", "put quotes around"),
        ("sampling:\n\tn: 1", "job.yaml:3: not valid YAML"),
        ("params: &a {b: *a}", "contains itself"),
    ],
)
def test_errors_name_the_place_and_the_fix(load, text, message):
    with pytest.raises(JobError, match=re.escape(message)):
        load(text)


def test_an_error_names_the_layer_that_holds_it(load):
    with pytest.raises(JobError, match=r"base\.yaml:4: sampling\.n"):
        load("sampling: {seed: 1}", base=MINIMAL + "sampling: {n: 0}")
    with pytest.raises(JobError, match=r"command line: sampling\.n"):
        load("", "sampling.n=0")
    with pytest.raises(JobError, match="leads back to itself"):
        load(base="extends: job.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_file_saved_on_windows(tmp_path, encoding):
    text = MINIMAL + "prompt:\n  template: |\n    é\n    x\n"
    (tmp_path / "job.yaml").write_text(text, encoding=encoding, newline="\r\n")
    assert load_job(tmp_path / "job.yaml").prompt.template == "é\nx\n"


@pytest.mark.parametrize(("text", "encoding"), OTHER_CODE_PAGES)
def test_a_job_file_in_another_code_page_must_be_unicode(tmp_path, text, encoding):
    (tmp_path / "job.yaml").write_text(f"{MINIMAL}prompt:\n  system: {text}\n", encoding=encoding)
    with pytest.raises(JobError, match="Save the file as UTF-8"):
        load_job(tmp_path / "job.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_job_files_as_people_save_them(tmp_path, encoding, log):
    text = "input:\r\n  uri: a\r\nmodel: {uri: m}\r\noutput: {uri: o}\r\nprompt: {system: “café”}\r\n"
    (tmp_path / "a.YML").write_bytes(text.encode(encoding))
    assert load_job(tmp_path / "a.YML").prompt.system == "“café”"
    assert any("Windows-1252" in line for line in log) == (encoding == "cp1252")
    (tmp_path / "a.YML").write_bytes(text.replace("uri: a", "uri:\xa0a").encode(encoding))
    with pytest.raises(JobError, match=r"a\.YML:2: .*no-break space"):
        load_job(tmp_path / "a.YML")


def test_a_job_copied_with_its_code_fence(load):
    assert load(base=f"```yaml\n{MINIMAL}```\n") == load()
    with pytest.raises(JobError, match=r"base\.yaml:5"):
        load(base=f"```yaml\n{MINIMAL}sampling: {{seeed: 1}}\n```\n")
