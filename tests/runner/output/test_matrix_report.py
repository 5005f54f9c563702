"""The grid, the charts and the differences in a matrix's report."""

import json
import os
import shutil
import subprocess
from itertools import combinations

import numpy as np
import pytest
from lxml import html
from scipy import stats

from rowmill.runner import compare_outputs, run_job
from rowmill.runner.graph import summary
from rowmill.runner.metrics import figure
from rowmill.runner.output.matrix_report import ValueLabels
from tests.support.hashing import id_rows

METRICS = [{"kind": "mean", "column": "out_logprob", "name": "</script>"}, {"kind": "exact_match", "target": "id"}]
SEEDS = {"sampling.seed": [1, 2, 3]}
MARKUP = "</select><img src=x>"


def run(mill, matrix, **sections):
    result = run_job(mill.job(id_rows(range(6)), "out", **{"matrix": matrix, "metrics": METRICS} | sections))
    return result, html.parse(mill.folder / "out/_rowmill/report.html")


def cells(table):
    return [[cell.xpath("string(.//text())") for cell in row] for row in table.iter("tr")]


def differences(page):
    return json.loads(page.xpath("string(//*[@id='differences'])"))["pairs"]


def as_texts(found):
    return [str(found["rows"]), *map(figure, [found["difference"], *found["interval"]])]


def test_one_key_is_a_grid_by_metric_and_any_two_differ_as_compare_says(hashing_mill):
    result, page = run(hashing_mill, SEEDS | {"params.note": ["same"]})
    members = list(result.combinations.values())
    (grid,) = page.xpath("//table[@class='grid']")
    figures = [[str(seed), *(figure(metric["value"]) for metric in one.metrics)] for seed, one in enumerate(members, 1)]
    assert cells(grid) == [["sampling.seed", "</script>", "exact_match"], *figures]
    for (first, old), (second, new) in combinations(enumerate(members), 2):
        (compared,) = compare_outputs(old.output, new.output)["comparisons"]
        assert differences(page)[second][first] == list(map(as_texts, compared["metrics"]))
    # The chart's marks, read off its own axis.
    chart = page.xpath("//figure")[0]
    places, ticks = zip(*((float(tick.get("x")[:-1]), float(tick.text)) for tick in chart.iter("text")), strict=True)
    marks = chart.xpath(".//line[not(@class)]/@x1 | .//line[not(@class)]/@x2 | .//circle/@cx")
    expected = [one.metrics[0][name] for one in members for name in ("low", "high", "value")]
    assert np.interp([float(mark[:-1]) for mark in marks], places, ticks) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_more_keys_have_one_across_and_their_values_stay_text(hashing_mill):
    result, page = run(hashing_mill, {"params.a": [MARKUP, "b"], "params.b": [True, False], "sampling.seed": [1, 2]})
    values = [figure(one.metrics[0]["value"]) for one in result.combinations.values()]
    grid, _ = page.xpath("//table[@class='grid']")
    assert cells(grid)[1:3] == [["params.a", "params.b", "1", "2"], [MARKUP, "true", *values[:2]]]
    assert cells(grid)[-1] == ["b", "false", *values[-2:]]
    assert grid.xpath(".//a/@href") == [f"../{name}/_rowmill/report.html" for name in result.combinations]
    assert not page.xpath("//img | //link | //*[@src]") and len(page.xpath("//script")) == 2


def test_values_that_differ_only_in_a_secret_each_have_their_row(hashing_mill):
    result, page = run(hashing_mill, {"model.storage_options.token": ["hush-one", "hush-two"], "sampling.seed": [1]})
    assert set(result.table()["model.storage_options.token"].to_pylist()) == {"#1 ***", "#2 ***"}
    assert [row[0] for row in cells(page.find(".//table"))[1:]] == ["#1 ***", "#2 ***"]
    assert "hush" not in html.tostring(page, encoding=str)


@pytest.mark.slow
def test_averages_are_what_is_drawn_and_compared(hashing_mill):
    sampling = {"seed": "1${params.shift}${params.seed}"}
    matrix = {"params.shift": [0, 1], "params.seed": [1, 2, 3]}
    result, page = run(hashing_mill, matrix, sampling=sampling, summary={"over": "params.seed"})
    assert [row[1] for row in cells(page.xpath("//table")[0])[1:]] == [figure(r["value"]) for r in result.averages[::2]]
    old, new = result.grades()["out_logprob"].to_numpy().reshape(2, 3, 6).mean(axis=1)
    found = list(map(float, differences(page)[1][0][0]))
    assert found == pytest.approx([6, (new - old).mean(), *stats.ttest_rel(new, old).confidence_interval()], abs=1e-3)


def test_a_large_matrix_holds_the_differences_from_its_first_combinations(hashing_mill, monkeypatch):
    monkeypatch.setattr(summary, "_MAX_ROWS_COMPARED", 2 * 5 * 2 * (6 + summary._ROWS_PER_DIFFERENCE))
    _, page = run(hashing_mill, {"sampling.seed": list(range(5))})
    assert list(map(len, differences(page))) == [0, 1, 2, 2, 2]


def test_without_metrics_the_grid_counts_rows_and_there_is_no_script(hashing_mill):
    _, page = run(hashing_mill, {"input.limit": [2, 4]}, metrics=[])
    assert cells(page.xpath("//table")[0])[1:] == [["2", "2"], ["4", "4"]] and not page.xpath("//script | //svg")


@pytest.mark.parametrize("values", [["x" * 99 + "a", "x" * 99 + "b"], ["a b", "a\nb"], [1, "1"]])
def test_values_that_look_alike_are_told_apart(values):
    first, second = ValueLabels([{"key": value} for value in values], str).of_key("key")
    assert first != second and len(first) < 60


# Another page drives the report, whose policy allows no script but its own.
DRIVER = """<iframe src="out/_rowmill/report.html"></iframe><pre></pre><script>
onload = () => {
  const byId = (id) => frames[0].document.getElementById(id);
  document.querySelector("pre").textContent = JSON.stringify([[2, 1], [1, 2], [1, 1]].map(([chosen, baseline]) => {
    [byId("chosen").selectedIndex, byId("baseline").selectedIndex] = [chosen, baseline];
    byId("chosen").dispatchEvent(new Event("change", {bubbles: true}));
    return [...byId("pair").rows].map((row) => [...row.cells].map((cell) => cell.innerText));
  }));
};
</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_the_chosen_pair_either_way_round(hashing_mill):
    result, _ = run(hashing_mill, SEEDS)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={hashing_mill.folder}/profile"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", hashing_mill.write("driver.html", DRIVER).as_uri()]
    dumped = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    forward, backward, same = json.loads(html.fromstring(dumped).xpath("string(//pre)"))
    _, second, third = (one.output for one in result.combinations.values())
    for shown, pair in ((forward, (second, third)), (backward, (third, second))):
        metrics = compare_outputs(*pair)["comparisons"][0]["metrics"]
        texts = [(found["name"], *as_texts(found)) for found in metrics]
        assert shown == [[name, value, f"{low} to {high}", rows] for name, rows, value, low, high in texts]
    assert same == []
