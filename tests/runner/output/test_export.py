import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import load_workbook

from rowmill.runner.cli import main
from tests.support.files import read

TEXTS = ["=1+1", "@SUM(A1)", "- item", 'é, "a"\r\nb\u2028\x1b', "<r>a</r>", "007"]


@pytest.fixture
def run(mill):
    columns = {
        "prompt": TEXTS,
        "big": [2**60] * 6,
        "far": pa.array([2**62 + 1] * 6, pa.timestamp("ns")),
        "raw": [b"\xff"] * 6,
    }
    pq.write_table(pa.table(columns), mill.folder / "in.parquet")
    return mill.run(input={"uri": "in.parquet"}, output={"rows_per_part": 4})


def export(run, name, *flags):
    file = run.folder.parent / name
    assert main(["export", str(run.folder), str(file), *flags]) == 0
    return file


def test_jsonl(run):
    rows = list(map(json.loads, export(run, "new/a.jsonl").read_text().splitlines()))
    for name in ("prompt", "big", "out_text", "out_token_ids", "out_logprob", "out_error"):
        assert [row[name] for row in rows] == run[name]
    assert (rows[0]["raw"], rows[0]["far"][:4]) == ("/w==", "2116")


def test_csv_marks_formulas_unless_told_not_to(run):
    for flags, expected in [((), ["'=1+1", "'@SUM(A1)", *TEXTS[2:]]), (["--verbatim"], TEXTS)]:
        with export(run, "a.csv", *flags).open(newline="") as file:
            rows = list(csv.DictReader(file))
        assert [row["prompt"] for row in rows] == expected
        assert [json.loads(row["out_token_ids"]) for row in rows] == run["out_token_ids"]


def test_csv_marks_a_sign_only_before_what_can_do_harm(mill):
    harmful, harmless = ["+A1&B1", "-2+cmd|' /C calc'!A0", " +$B$2"], ["-5", "+1 555 0100", "-" + "|" * 100_000]
    run = mill.run([{"prompt": "a", "cell": cell} for cell in harmful + harmless])
    with export(run, "a.csv").open(newline="") as file:
        assert [row["cell"] for row in csv.DictReader(file)] == [f"'{cell}" for cell in harmful] + harmless


def test_xlsx_has_no_formulas_and_rounds_no_id(run):
    file = export(run, "a.XLSX")
    assert [cell.data_type for cell in load_workbook(file).active["A"]] == ["s"] * 7
    table = read(file)[1].to_pydict()
    assert (table["prompt"], table["big"], table["out_row"]) == (TEXTS, [str(2**60)] * 6, list(range(6)))


def test_refusals_leave_every_file_as_it_was(mill, capsys):
    run = mill.run([{"prompt": "a", "long": "x" * 40_000}])
    (mill.folder / "a.xlsx").write_text("earlier")
    before = {path: path.read_bytes() for path in mill.folder.rglob("*") if path.is_file()}
    for name, flags, message in [
        ("a.xlsx", [], "40,000 characters in 'long'"),
        ("a.txt", [], "Add --format"),
        ("a.jsonl", ["--format", "openai_batch"], "needs a job with input.format"),
        ("rows.jsonl", [], "the job's input"),
        (run.folder / "data/a.csv", [], "belongs to the table"),
    ]:
        assert main(["export", str(run.folder), str(mill.folder / name), *flags]) == 2
        assert message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in mill.folder.rglob("*") if path.is_file()}
    (run.folder / "_SUCCESS").unlink()
    assert main(["export", str(run.folder), str(mill.folder / "a.csv")]) == 2
