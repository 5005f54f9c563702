"""A stored file that has changed is never served as right."""

import json
import math
import random
import shutil

import pytest

from rowmill.runner.audit.verify import verify
from rowmill.runner.output.status import read_status
from rowmill.schemas import JobError, RowmillError
from tests.support.mill import read_output
from tests.support.texts import prompts

ROWS = [f"{index} {text}" for index, text in enumerate(prompts(9, longest=4))]
JOB = {"sampling": {"temperature": 1, "max_new_tokens": 2}, "output": {"rows_per_part": 3}}
PART = "data/part-00001.parquet"


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def or_refusal(call):
    try:
        return call()
    except RowmillError:
        return None


@pytest.mark.parametrize("share", [0.15, pytest.param(1, marks=pytest.mark.slow)], ids=["some bits", "many bits"])
@pytest.mark.parametrize(
    "name", [PART, "_rowmill/plan.json", "_rowmill/manifest.json", "_rowmill/job.yaml", "_rowmill/report.html"]
)
def test_a_flipped_bit_is_found_or_harmless(mill, name, share):
    first, generator = mill.run(ROWS, "sound", **JOB), random.Random(name if share == 1 else f"{name} {share}")
    sound, out = (first.folder / name).read_bytes(), mill.folder / "out"
    for trial in range(math.ceil(share * (40 if name == PART else 15 if name.endswith("json") else 3))):
        for folder in ("out", "copy", "next"):
            shutil.rmtree(mill.folder / folder, ignore_errors=True)
        flip(shutil.copytree(first.folder, out) / name, generator.randrange(8 * len(sound)))
        if (or_refusal(lambda: verify(str(out), 0, 0, ())) or {}).get("ok"):
            assert read_output(out) == first.table
            assert name == PART or json.loads((out / name).read_bytes()) == json.loads(sound)
        copy = or_refusal(lambda: mill.run(ROWS, "copy", **JOB | {"output": {"reuse_from": "out"}}))
        assert copy is None or copy.table == first.table
        chained = {"input": {"uri": "out"}, "output": {"prefix": "next_"}, "sampling": {"max_new_tokens": 1}}
        read = or_refusal(lambda: mill.run(out="next", **chained))  # noqa: B023
        assert read is None or read.table.select(first.table.column_names) == first.table
        if trial % 2:
            (out / "_SUCCESS").unlink()
        if or_refusal(lambda: mill.run(ROWS, "out", **JOB)) is None:
            assert name.endswith("json")
            (out / name).unlink()
        assert mill.run(ROWS, "out", **JOB).table == first.table
        assert verify(str(out), 0, 0, ())["ok"]


def test_a_damaged_or_incomplete_output_is_refused_as_input(mill):
    folder = mill.run(ROWS, "out", **JOB).folder
    flip(folder / PART, 8 * 100)
    for uri in ("out", "out/data", "out/data/*.parquet", f"out/{PART}"):
        with pytest.raises(JobError, match=r"part-00001\.parquet is damaged.*Run the job that wrote it again"):
            mill.run(input={"uri": uri}, output={"prefix": "next_"})
    (folder / PART).unlink()
    with pytest.raises(JobError, match=r"has lost part-00001\.parquet"):
        mill.run(input={"uri": "out"}, output={"prefix": "next_"})
    assert mill.run(ROWS, "out", **JOB).result.rows_computed == 3
    assert mill.run(input={"uri": "out"}, output={"prefix": "next_"}).result.rows == 9


@pytest.mark.parametrize("lost", [["plan"], ["plan", "manifest"]])
def test_a_lost_plan_leaves_the_table_protected(mill, lost):
    first = mill.run(ROWS, "out", **JOB)
    for name in lost:
        (first.folder / f"_rowmill/{name}.json").unlink()
    (first.folder / "_SUCCESS").unlink()
    with pytest.raises(JobError, match="other settings"):
        mill.run(ROWS, "out")
    with pytest.raises(JobError, match="max_removed_fraction"):
        mill.run(ROWS, "out", input={"limit": 2}, **JOB)
    again = mill.run(ROWS, "out", **JOB)
    assert (again.result.rows_computed, again.table) == (0, first.table)


@pytest.mark.parametrize("has_checksum", [True, False])
def test_an_edited_count_of_rows_shortens_no_table(mill, has_checksum):
    first = mill.run(ROWS, "out", **JOB)
    path = first.folder / "_rowmill/plan.json"
    plan = json.loads(path.read_text()) | {"input_rows": 6}
    path.write_text(json.dumps({key: value for key, value in plan.items() if has_checksum or key != "checksum"}))
    if has_checksum:
        with pytest.raises(JobError, match=r"plan\.json is damaged\. Delete that file"):
            mill.run(ROWS, "out", **JOB)
        path.unlink()
    assert mill.run(ROWS, "out", **JOB).table == first.table
    assert read_status(str(first.folder))["rows_finished"] == 9
