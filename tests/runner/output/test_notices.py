"""What a job cuts or leaves out is shown wherever the job is."""

import json

from rowmill.runner.cli import main
from rowmill.runner.output.report import _throughput
from tests.support.encoders import saved


def test_cut_texts_are_counted_everywhere(mill, capsys, log):
    saved(mill.folder / "model", "BertModel")
    job = mill.job(["the mill", "mill " * 100], "out", model={"uri": "model"}, task={"kind": "embed"})
    out, cut = mill.folder / "out", 100 + 2 - 64
    for command in (["run", job], ["run", job], ["status", out]):
        assert main([*map(str, command), "--json"]) == 0
        notices = json.loads(capsys.readouterr().out)["notices"]
        assert {code: found["count"] for code, found in notices.items()} == {"cut_rows": 1, "cut_tokens": cut}
    assert main(["status", str(out)]) == 0
    for shown in (capsys.readouterr().out, (out / "_rowmill/report.html").read_text()):
        assert "rows were cut to fit the model. prompt.overflow" in shown
    refused = mill.run(model={"uri": "model"}, task={"kind": "embed"}, prompt={"overflow": "error"})
    assert (refused.error_codes, refused.notices) == ([None, "prompt_too_long"], {})


def test_an_empty_input(mill):
    assert mill.run([], prompt={"column": "prompt"}).notices == {"empty_input": 0}


def test_a_burst_of_tokens_is_no_rate():
    (chart,) = _throughput(((2.09, 0), (2.1, 4096)))
    assert [round(rate) for _, rate, _ in chart.bars] == [round(4096 / 2.1)]


def test_the_report_counts_the_finish_reasons_of_failed_rows(mill):
    run = mill.run(["a"], sampling={"regex": "a{50}", "max_new_tokens": 2})
    assert run.error_codes == ["cut_short"] and ">length<" in (run.folder / "_rowmill/report.html").read_text()
