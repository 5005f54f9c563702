import re
import shlex
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import polars as pl
import pytest

from rowmill.runner.cli import main
from tests.support.models import SMOLLM2

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\]\(docs/([\w-]+\.md)\) \|", prose(PAGES[0]))) == {page.name for page in PAGES[1:]}


class Command(NamedTuple):
    """A command of a walk-through, with the output and the exit status that the page shows."""

    arguments: list[str]
    output: str
    status: int


def commands_of(title, folder, model):
    """A walk-through's commands in order. Each file is saved into `folder` when the page comes to it."""
    section = (ROOT / "docs/walkthroughs.md").read_text("utf-8").split(f"\n## {title}\n")[1].split("\n## ")[0]
    for name, language, body in re.findall(r"(?ms)(?:`([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```", section):
        if language != "console":
            # The tiny model's tokens are about a third as long.
            body = body if model == SMOLLM2 else body.replace("max_tokens: 32", "max_tokens: 100")
            (folder / name).write_text(body.replace(SMOLLM2, str(model)))
            continue
        commands = re.findall(r"(?m)^\$ rowmill (.*)\n((?:[^$].*\n)*)(?:\$ echo \$\?\n(\d+)\n)?", body)
        assert len(commands) == len(re.findall(r"(?m)^\$ (?!echo)", body))
        yield from (Command(shlex.split(line), output, int(status or 0)) for line, output, status in commands)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shown(stdout, stderr, folder):
    """What the page shows of a command: its result or its error, with relative paths."""
    error = re.search(r"(?m)^error: .*\n(?: .*\n)*", stderr)
    return (stdout + (error[0] if error else "")).replace(f"{folder}/", "")


def counts(output):
    """The figures in a command's output that are the same for any model."""
    return re.findall(
        r"\d+ (?:rows in \S+|computed|reused|failed|of \d+ rows recomputed|pairs|input rows|\w+ted)", output
    )


def without_chance(output):
    return re.sub(r"[\d.]+ s of inference|--seed \d+", "", output)


@pytest.fixture(params=["tiny", pytest.param("word for word", marks=pytest.mark.slow)])
def follow(request, spawning_mill, zoo, monkeypatch, capsys, log):
    """Runs a walk-through and returns its folder: on the tiny model in this process, or as a reader would."""
    folder, is_tiny = spawning_mill.folder, request.param == "tiny"
    model = zoo.folder("llama", tokenizer={"chat": True}) if is_tiny else SMOLLM2
    monkeypatch.chdir(folder)
    monkeypatch.setenv("COLUMNS", "120")
    if is_tiny:
        request.getfixturevalue("mill")

    def run(command):
        if is_tiny:
            status = main(command.arguments)
            output = shown(*capsys.readouterr(), folder)
            assert (status, counts(output)) == (command.status, counts(command.output)), output
        else:
            done = spawning_mill.command(*command.arguments)
            assert done.returncode == command.status, done.stderr
            # In int16 every CPU gives the same bits, so even the model's words must match. "..." stands for any lines.
            pattern = re.escape(without_chance(command.output)).replace(re.escape("\n...\n"), r"\n(?:.*\n)*")
            assert re.fullmatch(pattern, without_chance(shown(done.stdout, done.stderr, folder))), done.stdout

    def follow(title):
        for command in commands_of(title, folder, model):
            before = files_in(folder)
            run(command)
            if command.status == 2 or command.arguments[0] not in ("run", "export"):
                assert files_in(folder) == before
        return folder

    return follow


def test_the_nightly_job(follow):
    folder = follow("A nightly job")
    labels = pd.read_parquet(folder / "labels/data")
    assert (folder / "labels/_SUCCESS").exists()
    assert list(labels["id"]) == ["104", "101", "102", "103"]
    assert set(labels["out_choice"]) <= {"payment", "delivery", "login"}
    assert labels["out_attempt"][0] == 1
    first, last = (pl.read_delta(str(folder / "lake/tickets"), version=version).sort("id") for version in (0, None))
    assert list(first["id"]) == ["101", "102", "103"]
    assert last.equals(pl.read_parquet(folder / "labels/data").drop("out_row").sort("id"))


def test_the_data_set_with_a_judge(follow):
    folder = follow("A data set with a judge")
    judged = pd.read_parquet(folder / "dataset/judge/data")
    best = judged.loc[judged["judge_choice_probabilities"].str[0].groupby(judged["id"]).idxmax()]
    answers = pd.read_json(folder / "answers.jsonl", lines=True)
    assert list(answers.columns) == ["id", "question", "answer"]
    assert list(answers["answer"]) == list(best["draft_text"])


def test_the_evaluation(follow):
    folder = follow("An evaluation")
    figures = pd.read_parquet(folder / "quiz/results.parquet")
    tables = [pd.read_parquet(folder / "quiz" / name / "data") for name in figures["output"]]
    assert list(figures["prompt.chat"]) == [False, True]
    assert list(figures["value"]) == pytest.approx([(rows["out_choice"] == rows["answer"]).mean() for rows in tables])
    assert "accuracy" in (folder / "quiz/_rowmill/report.html").read_text("utf-8")
