import json
from itertools import count

import pyarrow.parquet as pq
import pytest

from rowmill.runner import compare_outputs, open_output, plan_job, run_job, verify_output
from rowmill.runner.cli import main
from rowmill.runner.metrics import figure
from rowmill.schemas import JobError, load_job
from rowmill.schemas.digests import digest
from tests.support.hashing import id_rows
from tests.support.mill import read_output

ROWS = [{"q": f"question {at}", "gold": at % 2} for at in range(12)]
JOB = {
    "prompt": {"template": "{{ params.style }} {{ q }}"},
    "task": {"kind": "choose", "choices": ["a", "b"]},
    "metrics": [{"kind": "accuracy", "target": "gold"}],
}


def test_each_combination_equals_its_own_job(mill, zoo, capsys, log):
    models = [str(zoo.folder("llama")), str(zoo.folder("gpt2"))]
    job, out = (
        mill.job(ROWS, "out", matrix={"params.style": ["<short>", "long"], "model.uri": models}, **JOB),
        mill.folder / "out",
    )
    assert len(plan_job(job)["combinations"]) == 4 and not out.exists()
    result = run_job(job)
    assert [line[-4:] for line in log if line.startswith("Combination")] == [
        model[-4:] for model in models for _ in "ab"
    ]
    rows = pq.read_table(out / "results.parquet").to_pylist()
    figures = ["value", "standard_error", "low", "high", "rows_cut"]
    assert list(rows[0]) == ["params.style", "model.uri", "metric", *figures, "output"]
    assert rows == result.table().to_pylist() and verify_output(out)["ok"]
    assert main(["run", str(job)]) == 0 and "0 computed" in (printed := capsys.readouterr().out)
    report = (out / "_rowmill/report.html").read_text()
    for row in rows:
        alone = mill.run(model={"uri": row["model.uri"]}, params={"style": row["params.style"]}, **JOB)
        assert read_output(row["output"]) == alone.table and row["value"] == alone.result.metrics[0]["value"]
        assert figure(row["value"]) in printed
    for pair in compare_outputs([row["output"] for row in rows])["comparisons"]:
        assert " to ".join(map(figure, pair["metrics"][0]["interval"])) in report
    assert "<short>" not in report and main(["show", str(out)]) == main(["status", str(out)]) == 0


def test_a_failure_leaves_the_others_and_a_new_value_computes_only_itself(mill, zoo, capsys, log):
    job = mill.job(ROWS, "out", matrix={"model.uri": ["./absent", str(mill.model)]}, params={"style": "x"}, **JOB)
    assert main(["run", str(job)]) == 2 and "FAILED model.uri=./absent" in capsys.readouterr().out
    output = open_output(mill.folder / "out")
    assert len(output.table()) == 1 and not output.status["complete"] and not (mill.folder / "out/_SUCCESS").exists()
    (mill.folder / "absent").symlink_to(zoo.folder("gpt2"))
    assert [each.rows_computed for each in run_job(job).combinations.values()] == [12, 0]
    assert len(output.table()) == 2 and output.status["complete"]


def test_if_all_fail_an_error_is_told_once_and_the_last_names_its_combination(hashing_mill, log):
    def run(**matrix):
        run_job(hashing_mill.job(id_rows([1]), "out", matrix={"prompt.tokens_column": ["a"], **matrix}))

    with pytest.raises(JobError, match=r"^prompt.tokens_column: .*'a'"):
        run(**{"sampling.max_new_tokens": [1, 2, 3]})
    assert sum("'a'" in line for line in log) == 1 and "It fails as combination 1 did" in log
    with pytest.raises(JobError, match=r"^Every combination failed. With prompt.tokens_column=b: .*'b'"):
        run(**{"prompt.tokens_column": ["a", "b"]})


def test_without_metrics_show_and_export_say_where_the_rows_are(hashing_mill, capsys):
    out = run_job(hashing_mill.job(id_rows([1]), matrix={"sampling.max_new_tokens": [1, 2]})).output
    for arguments in (["show", out], ["export", out, str(hashing_mill.folder / "results.csv")]):
        capsys.readouterr()
        assert main(arguments) == 0 and "use `rowmill export --rows`" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_a_matrix_over_steps(mill):
    steps = {"first": {"prompt": {"column": "q"}}, "pick": JOB | {"prompt": {"column": "first_text"}}}
    table = mill.steps(ROWS, steps, matrix={"steps.first.sampling.max_new_tokens": [2, 5]}).table().to_pydict()
    assert (table["steps.first.sampling.max_new_tokens"], table["metric"]) == ([2, 5], ["pick.accuracy"] * 2)
    assert "Paired differences" in (mill.folder / "out/_rowmill/report.html").read_text()
    assert verify_output(mill.folder / "out")["ok"]


@pytest.mark.parametrize(
    ("matrix", "overrides", "message"),
    [
        ({"sampling.seed": 1}, [], "a list of values"),
        ({"sampling.seed": [1, 1]}, [], "twice"),
        ({"sampling.sead": [1]}, [], "job.yaml:\\d+: sampling.sead: unknown key"),
        ({"output.uri": ["a"]}, [], "same for all"),
        ({"summary.over": ["a"]}, [], "same for all"),
        ({"sampling.seed": [1]}, ["summary.over=[sampling.sead]"], "summary.over: .* Did you mean 'sampling.seed'"),
        ({"sampling.seed": [1]}, ["summary.over=sampling.seed", "matrix=null"], "is not a key of the matrix"),
        ({"sampling.seed": [1]}, ["summary.by=sampling.seed"], "summary: its one key is `over`"),
        ({"sampling.seed": [1]}, ["sampling.seed=2"], "matrix.sampling.seed="),
        ({"sampling.seed": [1, 2]}, ["output.uri=${sampling.seed}"], "changes with the matrix"),
        ({f"params.{name}": list(range(40)) for name in "abcdef"}, [], "4,096,000,000 combinations"),
    ],
)
def test_mistakes(mill, matrix, overrides, message):
    with pytest.raises(JobError, match=message):
        load_job(mill.job(ROWS, matrix=matrix), overrides)


def test_two_combinations_whose_names_collide_get_two_folders(hashing_mill):
    # A name has a value's first 24 characters, and six digits of its digest.
    seen = {}
    for seed in count(10**18):
        values = {"params.seed": f"{'long' * 6}{seed}"}
        if (first := seen.setdefault(digest(values)[:6], values["params.seed"])) != values["params.seed"]:
            break
    matrix = {"params.seed": [first, values["params.seed"]]}
    result = run_job(hashing_mill.job(id_rows([1]), "out", matrix=matrix, input={"where": "'${params.seed}' <> ''"}))
    short, long = result.combinations
    assert long.startswith(short) and long != short
    for name, value in zip(result.combinations, matrix["params.seed"], strict=True):
        assert value in (hashing_mill.folder / "out" / name / "_rowmill/plan.json").read_text()


def test_a_folder_to_reuse_from_may_be_named_by_a_number(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = {"input": {"uri": "i"}, "output": {"uri": "o", "reuse_from": 2025}, "matrix": {"model.uri": ["m"]}}
    (only,) = load_job(job).combinations
    assert only.work.output.reuse_from == (f"{tmp_path}/2025/{only.name}",)


def test_a_matrix_in_memory_names_no_temporary_folder(hashing_mill):
    job = json.loads(hashing_mill.job(matrix={"sampling.seed": [1, 2]}).read_text())
    del job["input"], job["output"]
    result = run_job(job | {"metrics": [{"kind": "mean", "column": "out_logprob"}]}, data=id_rows(range(3)))
    outputs = result.table()["output"].to_pylist()
    assert outputs == [combination.output for combination in result.combinations.values()]
    assert open_output(outputs[1]).table()["out_text"].to_pylist() == result.grades()["out_text"].to_pylist()[3:]


def test_a_password_in_a_list_of_addresses_is_not_shown():
    listed = [["sftp://ann:sesame99@host/a.csv", "b.csv"]]
    (only,) = load_job({"model": {"uri": "m"}, "output": {"uri": "o"}, "matrix": {"input.uri": listed}}).combinations
    assert "sesame99" not in f"{only.name} {only.values}"
    assert only.values["input.uri"][1] == "b.csv"


def test_seeds_that_decide_nothing_are_refused(mill):
    with pytest.raises(JobError, match="temperature"):
        run_job(mill.job(["a"], matrix={"sampling.seed": [1, 2, 3]}))


def test_a_combination_whose_steps_cannot_be_wired_stops_no_other(mill, log):
    schemas = [str(mill.write(f"{name}.json", '{"type": "boolean"}')) for name in "ab"]
    steps = {"first": {"prompt": {"column": "q"}}, "second": {"prompt": {"column": "q"}}}
    job = mill.job(ROWS[:2], "out", steps=steps, matrix={"steps.first.sampling.json_schema": schemas})
    first, _ = run_job(job).combinations
    (mill.folder / "a.json").unlink()
    result = run_job(job)
    assert (list(result.failures), len(result.combinations)) == ([first], 1)
    with pytest.raises(JobError, match="out of date"):
        open_output(mill.folder / "out" / first / "second").table()
