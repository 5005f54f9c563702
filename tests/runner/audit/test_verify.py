"""`verify`, `compare` and the report."""

import json
import os
import random
import shutil
from html.parser import HTMLParser

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.runner.audit.compare import compare, describe_comparison
from rowmill.runner.audit.verify import describe_verdict, verify
from rowmill.runner.output.folder import MANIFEST, OutputFolder
from rowmill.runner.part_format import PartWriter
from rowmill.schemas import JobError
from tests.support.mill import merged
from tests.support.models import tokenizer_of
from tests.support.texts import prompts

ROWS = [*prompts(11), ""]
SAMPLED = {"sampling": {"temperature": 1, "n": 2}, "output": {"rows_per_part": 4}}
PART = "data/part-00001.parquet"


def check(run, rows=99, *overrides):
    return verify(str(run.folder), rows, 0, overrides)


def forge(run, change, redo_digests=True):
    """Change the second row of the second part, as someone who knows the format would."""
    folder = OutputFolder(str(run.folder))
    table, footer = pq.read_table(run.folder / PART), folder.footer(PART)
    rows = table.to_pylist()
    change(rows[1])
    (writer := PartWriter(table.schema)).add(pa.Table.from_pylist(rows, table.schema))
    folder.write(PART, writer.finish(footer))
    if redo_digests:
        digests = [part.data_digest for part in folder.footers().values()]
        folder.write_record(MANIFEST, folder.manifest().model_copy(update={"part_digests": tuple(digests)}))


def alter_token(row):
    row["out_token_ids"][2] = 70 if row["out_token_ids"][2] != 70 else 71


@pytest.mark.parametrize(
    "settings",
    [
        SAMPLED,
        SAMPLED | {"hardware": {"batching": "left_pad", "max_batch_rows": 3}},
        {"sampling": {"stop": ["e", "a"], "logprobs": True, "max_new_tokens": 30}, "input": {"keep_columns": []}},
        {
            "task": {"kind": "score"},
            "metrics": [{"kind": "perplexity"}],
            "xl_memory": {"segment_length": 8, "memory_length": 8},
        },
        {"task": {"kind": "choose", "choices": ["a mill", "${x}"]}, "params": {"p": "\\${x}"}},
    ],
    ids=["sampled", "left_pad", "stops", "score", "choose"],
)
def test_an_honest_output_passes(mill, settings):
    found = check(mill.run(ROWS, **settings))
    assert (found["problems"], found["comparison"]) == ([], "bit for bit")
    assert found["rows_recomputed"] >= 11


def test_a_dropped_column_whose_input_has_lost_rows_since(mill):
    run = mill.run([{"prompt": text, "n": 1} for text in "ab"], input={"keep_columns": ["n"]})
    mill.write_rows([{"prompt": "a", "n": 1}])
    with pytest.raises(JobError, match="lacks the column 'prompt', and the input has other rows by now"):
        check(run)


def test_a_copy_passes_without_the_input_the_template_file_or_the_models_old_place(mill):
    (mill.folder / "t.j2").write_text("Q: {{ prompt }}")
    shutil.copytree(mill.model, mill.folder / "model")
    with mill.write_rows(ROWS).open("a") as file:
        file.write("{broken\n")
    run = mill.run(prompt={"template_file": "t.j2"}, model={"uri": "model"})
    copy = shutil.copytree(run.folder, mill.folder / "copy")
    (mill.folder / "model").rename(mill.folder / "moved")
    for name in ("t.j2", "rows.jsonl"):
        (mill.folder / name).unlink()
    found = verify(str(copy), 99, 0, [f"model.uri={mill.folder}/moved"])
    assert (found["problems"], found["rows_recomputed"]) == ([], 12)


def test_an_altered_token(mill):
    run = mill.run(ROWS, **SAMPLED)
    forge(run, alter_token, redo_digests=False)
    assert check(run)["problems"] == [f"{PART}: its content has changed since it was written"]


def test_an_altered_token_with_the_digests_redone_is_found_in_any_row(mill):
    run = mill.run(ROWS, **SAMPLED)
    forge(run, alter_token)
    assert check(run, 1)["problems"] == [f"{PART}, row 4: its text is not what its token ids spell"]


@pytest.mark.parametrize("processor", [None, "Another CPU"])
@pytest.mark.usefixtures("in_float32")
def test_an_altered_token_with_text_and_digests_redone(mill, monkeypatch, processor):
    def alter_both(row):
        row["out_token_ids"] = tokenizer_of(mill.model).encode(" the mill" * 4)
        row["out_text"], row["out_finish_reason"] = " the mill" * 4, "length"

    run = mill.run(ROWS, **SAMPLED)
    if processor:
        monkeypatch.setattr("rowmill.backends.devices._cpu_name", lambda: processor)
        assert check(run)["ok"] and "within 0.001" in check(run)["comparison"]
    forge(run, alter_both)
    (problem,) = check(run)["problems"]
    assert problem.startswith(f"{PART}, row 4: ")


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling",
    [
        {"n": 2, "top_p": 0.9, "repetition_penalty": 1.3, "presence_penalty": 0.5, "top_logprobs": 2},
        {"regex": "((the|a) (mill|river)s? ){9}"},
        {"reasoning": {"start": "", "end": " the mill", "budget": 20}},
    ],
    ids=["penalties", "constraint", "forced"],
)
def test_all_positions_of_a_row_are_drawn_in_one_pass(mill, monkeypatch, sampling):
    run = mill.run(
        ROWS[:3], sampling={"temperature": 1, "max_new_tokens": 60} | sampling, hardware={"speculation": False}
    )
    steps, forward = [], PackedDecoder.forward
    monkeypatch.setattr(PackedDecoder, "forward", lambda *given: steps.append(1) or forward(*given))
    found = check(run)
    assert (found["problems"], found["comparison"]) == ([], "bit for bit")
    assert len(steps) <= 4 < run.result.counters["steps"] / 5


def test_a_row_of_another_seed_is_found_though_its_log_probability_is_true(mill):
    """Scoring its tokens would pass it."""
    run, other = (mill.run(ROWS, **merged(SAMPLED, {"sampling": {"seed": seed}})) for seed in (0, 1))
    stolen = pq.read_table(other.folder / PART).to_pylist()[1]
    forge(run, lambda row: row.update(stolen | {"out_key": row["out_key"]}))
    (problem,) = check(run)["problems"]
    assert problem.startswith(f"{PART}, row 4: ")


def test_an_altered_prompt(mill):
    run = mill.run(ROWS, output={"rows_per_part": 4})
    forge(run, lambda row: row.update(prompt="something easier"))
    assert check(run)["problems"] == [f"{PART}, row 5: its input columns are not those of the input"]
    (mill.folder / "rows.jsonl").unlink()
    assert check(run)["problems"] == [f"{PART}, row 5: its key is not that of its input, so one of them was changed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "message"), [(os.unlink, "it is missing"), (lambda path: os.truncate(path, 900), "cut short")]
)
def test_a_missing_or_truncated_part(mill, damage, message):
    run = mill.run(ROWS, "out", **SAMPLED)
    damage(run.folder / PART)
    done = mill.command("verify", "out")
    assert done.returncode == 1
    assert f"MISMATCH  {PART}" in done.stdout and message in done.stdout


def test_an_improved_metric(mill):
    run = mill.run(ROWS, task={"kind": "score"}, metrics=[{"kind": "perplexity"}])
    manifest = run.manifest
    manifest["metrics"][0]["value"] *= 0.99
    del manifest["checksum"]
    (run.folder / "_rowmill/manifest.json").write_text(json.dumps(manifest))
    assert "its metrics are not those of the rows" in describe_verdict(check(run))


def test_other_weights_are_refused(mill, zoo):
    with pytest.raises(JobError, match="weights was"):
        check(mill.run(ROWS), 1, f"model.uri={zoo.folder('llama', seed=1)}")


def test_compare_pairs_rows_by_id(mill, zoo):
    rows = [{"id": n, "prompt": text, "t": n % 2} for n, text in enumerate(prompts(30))]
    settings = {"input": {"id_column": "id"}, "task": {"kind": "choose", "choices": ["mill", "river"]}}
    first = mill.run(rows, metrics=[{"kind": "accuracy", "target": "t"}], **settings)
    shuffled = mill.run(random.Random(0).sample(rows[1:], 29), **settings)
    other = mill.run(rows, model={"uri": str(zoo.folder("llama", seed=1))}, **settings)
    found = compare([str(run.folder) for run in (first, shuffled, other)])
    same, different = found["comparisons"]
    assert (same["rows_paired"], same["rows_unpaired"], same["rows_differing"]) == (29, [1, 0], 0)
    low, high = same["metrics"][0]["interval"]
    # By the rule of three, 29 equal pairs leave room for a difference of about a tenth.
    assert same["metrics"][0]["difference"] == 0 and -low == high == pytest.approx(3 / 29, abs=0.02)
    changed = [a != b for a, b in zip(first["out_choice"], other["out_choice"], strict=True)]
    assert different["differing_columns"]["choice"] == sum(changed) > 0
    assert {"model.uri", "weights", "metrics"} == different["settings"].keys()
    scores = [sum(i == n % 2 for n, i in enumerate(run["out_choice_index"])) / 30 for run in (first, other)]
    assert different["metrics"][0]["difference"] == pytest.approx(scores[1] - scores[0])
    assert "95% interval" in describe_comparison(found)
    assert mill.command("compare", first.folder, other.folder).returncode == 0


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_shows_markup_as_text(mill):
    attack = "<script>alert(1)</script><img src=x>"
    metrics = [{"kind": "mean", "column": "out_logprob", "by": "prompt"}]
    run = mill.run([attack, "the mill", ""], metrics=metrics, params={"note": attack})
    page = Page(run.folder / "_rowmill/report.html")
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.text.count(attack) == 3
    assert page.tags.count("svg") == 3
    assert all(word in page.text for word in ("mean_out_logprob", "length", "empty_prompt", "max_new_tokens: 8"))


def test_a_copied_few_shot_result_needs_no_file_of_its_authors(mill):
    shots = mill.write_rows(["the mill", "a river"], "shots.jsonl")
    run = mill.run(["a"], prompt={"examples": {"uri": "shots.jsonl", "count": 2, "template": "{{ prompt }}"}})
    shots.unlink()
    assert verify(str(run.folder.rename(mill.folder / "copy")), 9, 0, [])["problems"] == []
