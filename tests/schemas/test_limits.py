import re

import pytest

from rowmill.schemas import JobError, load_job
from rowmill.schemas.patterns import Pattern
from tests.support.marks import slow

JOB = "input: {uri: i}\nmodel: {uri: m}\noutput: {uri: o}\n"
DOUBLING = range(1, 40)
SEEDS = f"matrix: {{sampling.seed: {list(range(1000))}}}\n"


def doubling(value):
    """Params that each have this value, where N is the number of the one before."""
    return "params:\n  a0: a\n" + "".join(f"  a{n}: {value.replace('N', str(n - 1))}\n" for n in DOUBLING)


PAST_A_LIMIT = {
    "aliases": (
        "params:\n  a0: &a0 x\n" + "".join(f"  a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in DOUBLING),
        "expands to over",
    ),
    "references": (doubling("${params.aN}${params.aN}"), "references expand"),
    "relative references": (doubling("${.aN}${.aN}"), "references expand"),
    "references in brackets": (doubling("${params[aN]}${params[aN]}"), "references expand"),
    "computed references": (doubling("${params.${params.a0}N}${params.${params.a0}N}"), "references expand"),
    "references as defaults": (doubling("${oc.env:ROWMILL_LACKS_THIS,${params.aN}${params.aN}}"), "references expand"),
    "references to lists": (doubling("['${params.aN}', '${params.aN}']"), "references expand"),
    "references to a long text": (f"params:\n  a: {'x' * 10**6}\n  b: {'${.a}' * 1000}", "references expand"),
    "another resolver": (doubling("${oc.select:params.aN}"), "takes another key"),
    "a computed resolver": ("params:\n  a: oc.decode\n  b: ${${params.a}:1}", "takes another key"),
    "depth": ("params: {a: " + "[" * 100 + "]" * 100 + "}", "nested too deeply"),
    "great depth": ("params: {a: " + "[" * 1000 + "]" * 1000 + "}", "nested too deeply"),
    "half a character": ('params: {a: "${now:%\\ud800}"}', r"params\.a"),
    "size": ("#" * (5 << 20), "larger than 4 MiB"),
    "samples": ("sampling: {n: 1000000000}", r"sampling\.n"),
    "pattern": ("metrics: [{kind: exact_match, target: t, regex: '(a{1000}){1000}'}]", "too large"),
    "keys of a matrix": ("matrix:\n" + "".join(f"  params.a{n}: [1]\n" for n in range(101)), "at most 100 keys"),
    "steps of a matrix": (SEEDS + "steps:\n" + "".join(f"  s{n}: {{}}\n" for n in range(11)), "10,000 steps in all"),
    "copies of a text": (SEEDS + "params: {a: " + "x" * 500_000 + "}", "steps and combinations come to over"),
}


@pytest.mark.parametrize("kind", [slow(kind) if kind == "copies of a text" else kind for kind in PAST_A_LIMIT])
def test_a_job_past_a_limit_is_refused(tmp_path, kind):
    text, cause = PAST_A_LIMIT[kind]
    (tmp_path / "job.yaml").write_text(JOB + text)
    with pytest.raises(JobError, match=cause):
        load_job(tmp_path / "job.yaml")


@pytest.mark.slow
def test_the_jobs_of_a_file_share_one_budget_for_references(tmp_path):
    references = "".join(f"  a{n}: ${{model.uri}}\n" for n in range(200))
    (tmp_path / "job.yaml").write_text(JOB + SEEDS + "params:\n" + references)
    assert load_job(tmp_path / "job.yaml", ["matrix=null"]).params["a199"] == "m"
    with pytest.raises(JobError, match="references expand"):
        load_job(tmp_path / "job.yaml")


def test_an_override_is_bounded_as_a_file_is(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    with pytest.raises(JobError, match="larger than 4 MiB"):
        load_job(tmp_path / "job.yaml", ["params.a=" + "9" * (5 << 20)])


def test_a_long_text_needs_a_key_apart_from_references(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    text = "x" * 600_000
    with pytest.raises(JobError, match="a key of its own"):
        load_job(tmp_path / "job.yaml", ["params.a=${model.uri}" + text])
    job = load_job(tmp_path / "job.yaml", ["params.a=${model.uri}${params.b}", f"params.b={text}"])
    assert job.params["a"] == "m" + text


def test_bases_that_double(tmp_path):
    (tmp_path / "0.yaml").write_text(JOB)
    for depth in DOUBLING:
        (tmp_path / f"{depth}.yaml").write_text(f"extends: [{depth - 1}.yaml, {depth - 1}.yaml]")
    assert load_job(tmp_path / "5.yaml").model.uri == "m"
    with pytest.raises(JobError, match="over 256 files"):
        load_job(tmp_path / "39.yaml")


@pytest.mark.parametrize(
    "source", [r"\\boxed{(\d+)}", r"boxed{e}", r"(?i)ANSWER:\s*(\w)", r"\d{1,2}", r"x{,2}y", r"[{](\d)"]
)
def test_a_pattern_finds_what_python_finds(source):
    text = r"boxed xxxy answer: B \boxed{123} boxed{e}"
    expected = re.search(source, text)
    assert Pattern(source).find(text, last=False) == expected[expected.lastindex or 0]


def test_a_tilde_before_no_users_name_is_part_of_the_path(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB.replace("uri: i", "uri: ~draft/rows.csv"))
    assert load_job(tmp_path / "job.yaml").input.uri == (f"{tmp_path}/~draft/rows.csv",)
