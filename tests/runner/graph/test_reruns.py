"""A seeded property test: a graph of steps is edited, failed, killed and run again at random."""

import json
import random
from contextlib import suppress
from dataclasses import dataclass, replace

import pytest
from fsspec.implementations.local import LocalFileSystem

from rowmill.runner import compare_outputs, open_output, run_job
from rowmill.runner.cli import main
from rowmill.schemas import JobError, RunError
from tests.support import mill as mill_module
from tests.support.hashing import id_rows
from tests.support.storage_faults import WRITES, Killed, Saboteur, Store, full_disk

# What a run touches while it withdraws the old tables, one file after another.
WITHDRAWING = ("_SUCCESS", "report.html", "results.parquet", "overview.json", "stale")

FAULTS = ("kill", "model", "kill", None, "full disk", "kill", None)


@dataclass(frozen=True)
class Settings:
    """All that the edits can change."""

    numbers: tuple[int, ...] = (1, 2, 3, 4)
    limit: int | None = None
    draft_seed: int = 0
    tidy_token: int = 0
    dropped_id: int = 0
    has_bad_sql: bool = False
    has_side_step: bool = False
    judge_seeds: tuple[int, ...] = (0, 1)
    judge_metric: str = "judge_logprob"
    rows_per_part: int = 9

    def edited(self, generator, may_break):
        choices = {
            "numbers": tuple(generator.sample(range(1, 7), generator.randint(4, 5))),
            "limit": None if self.limit else 3,
            "draft_seed": (self.draft_seed + 1) % 3,
            "tidy_token": (self.tidy_token + 1) % 3,
            "dropped_id": (self.dropped_id + 1) % 3,
            "has_bad_sql": may_break,
            "has_side_step": not self.has_side_step,
            "judge_seeds": tuple(generator.sample(range(3), 2)),
            "judge_metric": "id" if self.judge_metric != "id" else "judge_logprob",
            "rows_per_part": 12 - self.rows_per_part,
        }
        edits = dict(generator.sample(list(choices.items()), generator.choice([1, 1, 2])))
        return replace(self, **{"has_bad_sql": False} | edits)

    def write(self, mill, out, is_matrix):
        """Writes the job and its files, and leaves those untouched that stay the same. The row with id 5 fails."""
        source = f"def tidy(row): return {{'id': row['id'], 'ids': [*row['draft_token_ids'], {self.tidy_token}]}}"
        mill.write("tidy.py", source)
        condition = "error('no ' || id)" if self.has_bad_sql else f"id <> {self.dropped_id}"
        steps = {
            "draft": {"sampling": {"seed": self.draft_seed}, "metrics": [{"kind": "mean", "column": "draft_logprob"}]},
            **({"side": {"from": "input"}} if self.has_side_step else {}),
            "tidy": {"from": "draft", "python": "tidy.py:tidy", "id_column": "id"},
            "kept": {"sql": f"select id, ids, tidy_error from tidy where {condition} order by id", "id_column": "id"},
            "judge": {"metrics": [{"kind": "mean", "column": self.judge_metric}]},
        }
        steps["judge"] |= {} if is_matrix else {"sampling": {"seed": self.judge_seeds[0]}}
        return mill.job(
            [row | {"ids": None} if row["id"] == 5 else row for row in id_rows(self.numbers)],
            out,
            input={"id_column": "id", "limit": self.limit},
            output={"rows_per_part": self.rows_per_part},
            errors={"max_fraction": 1},
            steps=steps,
            **({"matrix": {"steps.judge.sampling.seed": list(self.judge_seeds)}} if is_matrix else {}),
        )


def members(status, path=""):
    """The paths of a folder and of all steps and combinations in it."""
    inner = status.get("steps") or status.get("combinations") or {}
    return [path, *(below for name, member in inner.items() for below in members(member, f"{path}{name}/"))]


def served(root, paths, capsys, with_commands):
    """All that is given as current, as a set of (path, reader, content)."""

    def printed(*arguments):
        capsys.readouterr()
        return capsys.readouterr().out if main(list(map(str, arguments))) == 0 else None

    def read(folder):
        """Yields (reader, lines) for as long as the folder is not refused."""
        status = open_output(folder).status
        is_matrix, is_complete = "combinations" in status, status["complete"]
        columns = ["metric", "value"] * is_matrix
        flags = ["--columns", ",".join(columns)] * is_matrix
        yield "complete", [True] * is_complete
        yield from (("metric", [(metric["name"], metric["value"])]) for metric in open_output(folder).metrics)
        if with_commands:
            assert json.loads(printed("status", folder, "--json")) == status
            if printed("export", folder, file := root.parent / "exported.jsonl", *flags):
                yield from tables("export", file.read_text().splitlines(), is_matrix)
            shown = printed("show", folder, "--rows", 9, *flags)
            if shown and "unfinished" not in shown:
                rows = [" ".join(line.split()) for line in shown.splitlines() if line.startswith("│")]
                yield from tables("show", rows, is_matrix)
            with suppress(JobError):
                (pair,) = compare_outputs(folder, folder)["comparisons"]
                yield "compare", [pair["rows_paired"], *pair["metrics"]]
        yield from tables("table", open_output(folder).table(columns).to_pylist(), is_matrix)

    def tables(reader, rows, is_matrix):
        """A matrix's table lacks the rows of a failed combination, so each row counts alone."""
        return [(reader, [row]) for row in rows] if is_matrix else [(reader, rows)]

    contents = set()
    for path in paths:
        with suppress(JobError):
            for reader, lines in read(root / path):
                contents |= {(path, reader, repr(lines))} if lines else set()
    return contents


def cannot_load(*_):
    raise RunError("The model's server is down.")


def play(mill, monkeypatch, capsys, seed, is_matrix, rounds):
    """Returns the kinds of ending that the runs had."""
    generator, store, settings, endings = random.Random(seed), Store(LocalFileSystem, mill.folder), Settings(), []
    out, fresh, right = mill.folder / "out", {}, {}

    def expected(settings, with_commands):
        """What a fresh run serves, and the paths in its folder."""
        if settings not in fresh:
            fresh[settings] = mill.folder / f"fresh-{len(fresh)}"
            with suppress(JobError):
                run_job(settings.write(mill, fresh[settings].name, is_matrix))
        paths = members(open_output(fresh[settings]).status)
        if (settings, with_commands) not in right:
            right[settings, with_commands] = served(fresh[settings], paths, capsys, with_commands)
        return right[settings, with_commands], paths

    run_job(settings.write(mill, "out", is_matrix))
    for number in range(rounds):
        settings, before = settings.edited(generator, may_break=number < rounds - 1), store.files()
        fault = FAULTS[number % len(FAULTS)]
        overwrite, at = not fault or generator.random() < 0.8, generator.randrange(generator.choice([40, 100]))
        error = {"kill": Killed(), "full disk": full_disk()}.get(fault)
        job = settings.write(mill, "out", is_matrix)
        saboteur = Saboteur(at if error else -1, error, generator.random() < 0.5, WRITES)
        with saboteur.attacking(LocalFileSystem), monkeypatch.context() as patch:
            if fault == "model":
                patch.setattr(mill_module, "open_backend", cannot_load)
            try:
                failures = run_job(job, overwrite=overwrite).failures
                problem = " ".join(failure["error"] for failure in failures.values())
            except (Killed, JobError, RunError) as stop:
                problem = repr(stop)
        story = f"round {number}: {settings}, {fault} at {at}: {problem}"
        after = store.files()
        changed = {name for name in before | after if before.get(name) != after.get(name) and "/tmp/" not in name}
        if not problem:
            contents, paths = expected(settings, False)
            assert not settings.has_bad_sql and served(out, paths, capsys, False) == contents, story
            endings.append("complete")
            continue
        assert saboteur.fired or fault == "model" or settings.has_bad_sql or "--overwrite" in problem, story
        if not changed or (saboteur.fired and all(name.endswith(WITHDRAWING) for name in changed)):
            # No file can withdraw several tables at once. Until the last is withdrawn, nothing new may be written.
            assert not changed or not open_output(out).status["complete"] or "_SUCCESS" not in before, story
            endings.append("wrote nothing")
            continue
        contents, paths = expected(settings, True)
        stale = served(out, paths, capsys, True) - contents
        assert not stale, story
        endings.append("killed" if "Killed" in problem else "failed")
    return endings


@pytest.mark.parametrize(
    ("seed", "is_matrix", "rounds"),
    [
        (0, False, 7),
        pytest.param(1, True, 4, marks=pytest.mark.slow),
        *(pytest.param(seed, seed % 2 == 1, 14, marks=pytest.mark.slow) for seed in range(2, 4)),
    ],
)
def test_a_run_equals_a_fresh_one_and_no_old_table_is_served(
    hashing_mill, monkeypatch, capsys, log, seed, is_matrix, rounds
):
    endings = play(hashing_mill, monkeypatch, capsys, seed, is_matrix, rounds)
    assert endings[-1] == "complete" and "killed" in endings, endings
