"""`errors.fallback`. The right table is put together here, from plain jobs with each attempt's settings."""

import io
import json
import shutil
from itertools import count

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

from rowmill.backends.types.results import EngineOutput, Failure
from rowmill.runner import compare_outputs, open_output, plan_job, run_job, verify_output
from rowmill.runner.cli import main
from rowmill.runner.execute import EXECUTORS
from rowmill.runner.output.folder import OutputFolder
from rowmill.runner.part_format import PartWriter
from rowmill.schemas import JobError, load_job
from rowmill.schemas.attempts import attempt_jobs
from tests.support import mill as mill_module
from tests.support.hashing import HashingBackend, id_rows
from tests.support.inference_servers import mock_server, served
from tests.support.marks import slow
from tests.support.mill import merged
from tests.support.storage_faults import WRITES, Bucket, Killed, Saboteur, Store
from tests.support.thread_workers import ThreadExecutor

ROWS = id_rows(range(20))
JOB = {"input": {"id_column": "id"}, "output": {"rows_per_part": 4}, "errors": {"max_fraction": 1}}
SECOND = {"when": ["numerics"], "sampling": {"seed": 1}}
THIRD = {"when": ["numerics", "constraint_failed"], "sampling": {"seed": 2, "logprobs": True}}
HIDDEN = "_rowmill/attempts"
_PLAIN_TABLES = {}


class FailingBackend(HashingBackend):
    """Fails half of all samples, by their prompt and seed. Those of the prompts in `down` fail for now."""

    down = ()

    def run(self, groups):
        for group in groups:
            (output,) = super().run([group])
            prompts = self.prompts[-len(output.results) :]
            yield EngineOutput([(at, self._spoilt(one, prompts.pop(0))) for at, one in output.results])

    def _spoilt(self, result, prompt):
        if prompt in self.down:
            self.down = [other for other in self.down if other != prompt]
            return Failure(result.key, "out_of_memory: for now.", retryable=True)
        code = {0: "numerics", 1: "numerics", 2: "constraint_failed"}.get(result.token_ids[0] % 6)
        return Failure(result.key, f"{code}: by chance.") if code else result


@pytest.fixture
def hashed(hashing_mill):
    hashing_mill.backend = FailingBackend()
    return hashing_mill


def settings(*entries, **sections):
    return merged(JOB, merged({"errors": {"fallback": list(entries)}}, sections))


def expected(mill, rows, *entries, **sections):
    """The rows that the job should have, and how many each attempt should have tried."""
    table, tried = [], []
    for number, entry in enumerate([{}, *entries]):
        changes = {name: keys for name, keys in entry.items() if name != "when"}
        job = settings(**merged(sections, changes))
        if (key := json.dumps([rows, job, str(mill.model)])) not in _PLAIN_TABLES:
            _PLAIN_TABLES[key] = mill.run(rows, **job).table.to_pylist()
        plain = _PLAIN_TABLES[key]
        table = table or plain
        named = [not number or (row["out_error"] or "").partition(":")[0] in entry["when"] for row in table]
        table = [new | {"out_attempt": number} if n else old for old, new, n in zip(table, plain, named, strict=True)]
        tried.append(sum(named))
    names = dict.fromkeys(name for row in table for name in row)
    getattr(mill, "take_prompts", list)()
    return [names | row for row in table], tried


def without_nulls(rows):
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def assert_same(table, rows):
    assert without_nulls(table.to_pylist()) == without_nulls(rows)


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "sections", [{}, slow({"sampling": {"n": 3}, "input": {"where": "id % 5 > 0", "id_column": None}})]
)
def test_each_sample_has_the_result_of_the_last_attempt_that_named_its_error(hashed, sections, capsys):
    rows, tried = expected(hashed, ROWS, SECOND, THIRD, **sections)
    metrics = [{"kind": "mean", "column": "out_logprob", "by": "out_attempt"}] * (not sections)
    done = hashed.run(ROWS, "out", **settings(SECOND, THIRD, metrics=metrics, **sections))
    assert_same(done.table, rows)
    kept = [done["out_attempt"].count(number) for number in range(3)]
    assert all(kept) and "out_token_logprobs" in done.table.column_names
    assert len(hashed.take_prompts()) == sum(tried)
    failed = sum(bool(row["out_error"]) for row in rows)
    assert (done.result.rows_computed, done.result.rows_reused, done.result.rows_failed) == (len(rows), 0, failed)
    for attempts in (done.manifest["attempts"], open_output(done.folder).status["attempts"]):
        assert [(one["rows_tried"], one["rows"]) for one in attempts] == list(zip(tried, kept, strict=True))
    assert done.manifest["generated_tokens"] == 3 * (len(rows) - failed)
    assert [list(metric["groups"]) for metric in done.result.metrics] == [["0", "1", "2"]] * len(metrics)
    assert "<h2>Attempts</h2>" in (done.folder / "_rowmill/report.html").read_text()
    assert main(["status", str(done.folder)]) == main(["show", str(done.folder)]) == 0
    assert f"attempt   1: {tried[1]} rows tried" in (shown := capsys.readouterr().out) and "out_attempt" in shown
    verdict = verify_output(done.folder, rows=100)
    assert len(hashed.take_prompts()) == sum(tried)
    assert (verdict["problems"], verdict["rows_recomputed"], verdict["comparison"]) == ([], len(rows), "bit for bit")


def test_a_rerun_computes_only_what_has_changed(hashed, monkeypatch):
    def rerun(rows, *entries, **options):
        wanted, tried = expected(hashed, rows, *entries)
        done = hashed.run(rows, "out", **settings(*entries), **options)
        assert_same(done.table, wanted if entries else [row | {"out_attempt": None} for row in wanted])
        prompts = hashed.take_prompts()
        assert done.result.rows_computed == len(set(map(tuple, prompts)))
        assert len(list(done.folder.glob(f"{HIDDEN}/*"))) == len(entries) + bool(entries)
        assert not list(done.folder.glob("**/saved/*")) and verify_output(done.folder, rows=0)["ok"]
        return [prompt[1] for prompt in prompts], tried

    plain = hashed.run(ROWS, "out", **settings())
    asked, tried = rerun(ROWS, SECOND)
    assert len(asked) == tried[1]
    before = stamps(plain.folder)
    with monkeypatch.context() as patch:
        patch.setattr(mill_module, "open_backend", None)
        assert (hashed.run(ROWS, "out", **settings(SECOND)).result.rows_computed, stamps(plain.folder)) == (0, before)
    asked, tried = rerun(ROWS, SECOND, THIRD)
    assert len(asked) == tried[2]
    edited = THIRD | {"sampling": {"seed": 3}}
    assert len(rerun(ROWS, SECOND, edited)[0]) == tried[2]
    assert rerun(ROWS, SECOND, edited | {"when": ["numerics"]})[0] == []
    asked, more = rerun(ROWS, SECOND, edited)
    assert 0 < len(asked) < more[2]
    asked, more = rerun(ROWS, edited)
    assert len(asked) == more[1] - tried[2]
    before = stamps(plain.folder / "data")
    longer = id_rows(range(26))
    assert set(rerun(longer, edited)[0]) == set(range(20, 26))
    assert before.items() <= stamps(plain.folder / "data").items()
    shifted = [*id_rows([40, 41]), *longer[:9], {"id": 9, "ids": [7, 50]}, *longer[10:]]
    assert set(rerun(shifted, edited)[0]) == {40, 41, 50}
    assert rerun(shifted)[0] == []
    assert not (plain.folder / "_rowmill/plan.json").read_text().count("attempts")


@pytest.mark.slow
def test_the_jobs_own_settings_stay_protected_and_a_limit_loses_nothing(hashed):
    first = hashed.run(ROWS, "out", **settings(SECOND))
    with pytest.raises(JobError, match=r"holds results of other settings:\n  sampling\.seed"):
        hashed.run(ROWS, "out", **settings(SECOND, sampling={"seed": 7}))
    hashed.take_prompts()
    assert len(hashed.run(ROWS, "out", overwrite=True, **settings(SECOND, input={"limit": 3})).table) == 3
    assert (hashed.run(ROWS, "out", **settings(SECOND)).table, hashed.take_prompts()) == (first.table, [])


def test_a_fallback_that_no_row_needs_is_checked_and_not_loaded(hashed, zoo, monkeypatch):
    loaded, larger = [], zoo.folder("qwen2", tokenizer=False)
    monkeypatch.setattr(mill_module, "open_backend", lambda files, *_: loaded.append(files) or hashed.backend)
    done = hashed.run(ROWS, **settings({"when": "cut_short", "model": {"uri": str(larger)}}))
    assert (len(loaded), set(done["out_attempt"]), len(list(done.folder.glob(f"{HIDDEN}/*/data/*")))) == (1, {0}, 5)
    assert pq.read_schema(next(done.folder.glob(f"{HIDDEN}/first/data/*"))).names[:2] == ["id", "out_row"]
    for changes, message in [
        ({"model": {"uri": "./absent"}}, "model.uri"),
        ({"prompt": {"tokens_column": "idz"}}, "prompt.tokens_column: the input has no column"),
        ({"sampling": {"max_new_tokens": 10**6}}, "sampling.max_new_tokens"),
    ]:
        for steps in ({}, {"first": {"errors": {"fallback": []}}, "second": {}}):
            job = hashed.job(ROWS, "refused", **settings(SECOND, {"when": "cut_short"} | changes, steps=steps))
            for command in (plan_job, run_job):
                with pytest.raises(JobError, match=rf"errors\.fallback\.1: {message}"):
                    command(job)
    with pytest.raises(JobError, match="'out_attempt' collides"):
        hashed.run([row | {"out_attempt": 1} for row in ROWS], "refused", **settings(SECOND))
    assert (len(loaded), (hashed.folder / "refused").exists()) == (1, False)


def test_shards_and_workers_make_the_same_table(hashed, monkeypatch):
    rows, tried = expected(hashed, ROWS, SECOND, THIRD)
    tasks = [hashed.run(ROWS, "out", shard=(at, 3), **settings(SECOND, THIRD)) for at in (2, 0, 1)]
    assert [task.result.complete for task in tasks] == [False, False, True]
    assert_same(tasks[-1].table, rows)
    assert len(hashed.take_prompts()) == sum(tried)
    monkeypatch.setitem(EXECUTORS, "local", ThreadExecutor)
    assert_same(hashed.run(ROWS, **settings(SECOND, THIRD, hardware={"data_parallel": 2})).table, rows)


def test_retry_errors_reaches_a_failure_that_a_twin_attempt_has_mended(hashed):
    entry = {"when": "out_of_memory", "hardware": {"max_batch_rows": 1}}
    plain = hashed.run(ROWS, **settings())
    hashed.backend.down = [ROWS[5]["ids"]]
    done = hashed.run(ROWS, "out", **settings(entry))
    assert (done.table.drop_columns("out_attempt"), done["out_attempt"].index(1)) == (plain.table, 5)
    hashed.take_prompts()
    assert hashed.run(ROWS, "out", **settings(entry)).table == done.table
    assert set(hashed.run(ROWS, "out", retry_errors=True, **settings(entry))["out_attempt"]) == {0}
    assert hashed.take_prompts() == [ROWS[5]["ids"]]


@pytest.mark.slow
def test_reuse_from_takes_every_attempts_rows(hashed):
    longer = id_rows(range(23))
    hashed.run(ROWS, "monday", **settings(SECOND))
    for entries in ([SECOND], []):
        rows, _ = expected(hashed, longer, *entries)
        done = hashed.run(longer, **settings(*entries, output={"reuse_from": "monday"}))
        assert_same(done.table, rows if entries else [row | {"out_attempt": None} for row in rows])
        assert {prompt[1] for prompt in hashed.take_prompts()} == {20, 21, 22}


@pytest.mark.slow
def test_later_steps_see_the_final_table_and_combinations_share_attempts(hashed):
    rows, tried = expected(hashed, ROWS, SECOND)
    steps = {"out": {}, "kept": {"sql": "select id from out where out_attempt = 1 and out_error is null order by id"}}
    job = hashed.job(ROWS, "out", **settings(SECOND, steps=steps, matrix={"errors.fallback.0.sampling.seed": [1, 2]}))
    assert all("out_attempt" in one["steps"]["out"]["columns"] for one in plan_job(job)["combinations"].values())
    first, _ = run_job(job).combinations.values()
    assert first.table()["id"].to_pylist() == [row["id"] for row in rows if row["out_attempt"] and not row["out_error"]]
    assert len(hashed.take_prompts()) == tried[0] + 2 * tried[1]
    before = stamps(hashed.folder / "out")
    assert (run_job(job).rows_computed, stamps(hashed.folder / "out")) == (0, before)
    assert verify_output(hashed.folder / "out")["ok"]


@pytest.mark.slow
def test_try_compare_a_frame_and_the_stored_job_file(hashed, capsys):
    rows, _ = expected(hashed, ROWS, SECOND, THIRD)
    done = hashed.run(ROWS, "out", **settings(SECOND))
    before, job = stamps(done.folder), hashed.job(ROWS, "out", **settings(SECOND, THIRD))
    hashed.take_prompts()
    assert main(["try", str(job), "--rows", "8"]) == 0
    third = [row["ids"] for row in rows[:8] if row["out_attempt"] == 2]
    assert third and (hashed.take_prompts(), stamps(done.folder)) == (third, before)
    assert f"{len(third)} computed" in capsys.readouterr().out
    values = json.loads(job.read_text()) | {"output": {}}
    frame = run_job(values, data=pd.DataFrame(ROWS, index=range(100, 120))).to_pandas()
    assert list(frame["out_attempt"].items()) == [(100 + row["id"], row["out_attempt"]) for row in rows]
    other = run_job(job := hashed.job(ROWS, "other", **settings(SECOND, THIRD)))
    (pair,) = compare_outputs(done.folder, other.output)["comparisons"]
    assert pair["differing_columns"]["attempt"] == sum(row["out_attempt"] == 2 for row in rows)
    again = run_job(load_job(f"{other.output}/_rowmill/job.yaml", [f"output.uri={hashed.folder}/again"]))
    assert again.table() == other.table()


def rewrite(folder, name, column, at, value):
    """Change one cell of a part, and seal it again."""
    with OutputFolder(str(folder)).open_part(name) as part:
        table, footer = pa.concat_tables(part.tables()), part.footer
    cells = table[column].to_pylist()
    cells[at], index = value, table.column_names.index(column)
    writer = PartWriter(table.schema)
    writer.add(table.set_column(index, column, pa.array(cells, table[column].type)))
    with writer.finish(footer) as data:
        OutputFolder(str(folder)).write(name, data)


@pytest.mark.slow
def test_verify_finds_what_an_attempt_has_not_made_and_a_run_mends_it(hashed):
    done = hashed.run(ROWS, "out", **settings(SECOND))
    row = next(row["id"] for row in done.table.to_pylist() if row["out_attempt"] and row["out_text"])
    name, (hidden,) = f"data/part-{row // 4:05d}.parquet", done.folder.glob(f"{HIDDEN}/*_1")
    rewrite(hidden, name, "out_logprob", row % 4, -1.0)
    assert verify_output(done.folder)["problems"] == [
        f"{name}, row {row}: out_logprob is not what attempt 1 has stored"
    ]
    hashed.run(ROWS, "out", **settings(SECOND))
    (problem,) = verify_output(done.folder)["problems"]
    assert problem.startswith(f"attempt 1, {name}, row {row}: out_logprob is -1.0, recomputed")
    (hidden / name).write_bytes(b"rubbish")
    assert "is damaged" in verify_output(done.folder)["problems"][0]
    assert hashed.run(ROWS, "out", **settings(SECOND)).table == done.table
    shutil.rmtree(hidden)
    assert "plan.json is missing" in verify_output(done.folder)["problems"][0]
    assert hashed.run(ROWS, "out", **settings(SECOND)).table == done.table
    assert verify_output(done.folder)["ok"]
    with pytest.raises(JobError, match=r"errors\.fallback\.0: The rows cannot be recomputed: sampling\.seed"):
        verify_output(done.folder, ["errors.fallback.0.sampling.seed=9"])
    with pytest.raises(JobError, match="has no such entry"):
        verify_output(done.folder, ["errors.fallback.1.sampling.seed=9"])


CHANGES = {"fresh": (None, [SECOND]), "added": ([], [SECOND]), "edited": ([THIRD], [SECOND]), "removed": ([SECOND], [])}


@pytest.mark.parametrize(
    ("change", "kind", "stride"),
    [
        ("edited", Bucket, 29),
        *(pytest.param(change, Bucket, 1, marks=pytest.mark.slow) for change in CHANGES),
        pytest.param("edited", LocalFileSystem, 5, marks=pytest.mark.slow),
    ],
)
def test_a_kill_at_any_write_resumes_to_the_same_table(hashed, change, kind, stride):
    store, (old, new), rows = Store(kind, hashed.folder), CHANGES[change], id_rows([30, *range(7)])
    wanted = hashed.run(rows, **settings(*new)).table
    tables = [wanted]
    if old is not None:
        tables.append(run_job(hashed.job(rows[1:], store.uri, **settings(*old))).table())
    start, job = store.files(), load_job(hashed.job(rows, store.uri, **settings(*new)))
    hashed.take_prompts()
    run_job(job)
    needed, names = set(map(tuple, hashed.take_prompts())), set(store.files())
    for at in count(0, stride):
        store.restore(start)
        saboteur = Saboteur(at, Killed(), after=True, counted=WRITES)
        try:
            with saboteur.attacking(kind):
                run_job(job)
        except Killed:
            pass
        if not saboteur.fired:
            break
        if "_SUCCESS" in (files := store.files()):
            parts = [pq.read_table(io.BytesIO(files[name])) for name in sorted(files) if name.startswith("data/")]
            assert any(pa.concat_tables(parts).to_pylist() == table.to_pylist() for table in tables), at
        elif "_rowmill/plan.json" in files:
            assert not open_output(store.uri).status["complete"]
        assert run_job(job).table().to_pylist() == wanted.to_pylist(), at
        # A kill just after `_SUCCESS` has landed leaves its draft behind, as in any job.
        others = {name for name in set(store.files()) ^ names if not name.startswith("_rowmill/tmp/")}
        assert (set(map(tuple, hashed.take_prompts())) - needed, others) == (set(), set()), at
    assert at > 10


PROMPTS = ["one", "two words", "word " * 300, "three more words", "and " * 400, "last"]


@pytest.mark.slow
def test_a_real_models_rows_have_the_bits_of_plain_jobs(mill, zoo):
    larger = str(zoo.folder("qwen2"))
    entry = {"when": ["prompt_too_long"], "model": {"uri": larger}, "prompt": {"overflow": "truncate_left"}}
    sections = {"input": {"id_column": None}, "prompt": {"max_tokens": 40}, "sampling": {"temperature": 1, "n": 2}}
    rows, tried = expected(mill, PROMPTS, entry, **sections)
    done = mill.run(PROMPTS, **settings(entry, **sections))
    assert_same(done.table, rows)
    assert (tried, done.result.reproducibility, done.notices["cut_rows"]) == ([12, 4], "row", 2)
    assert [one["model"]["weights"]["uri"] for one in done.manifest["attempts"]] == [str(mill.model), larger]
    verdict = verify_output(done.folder)
    assert (verdict["problems"], verdict["comparison"]) == ([], "bit for bit")


@pytest.mark.slow
def test_chunks_are_cut_once_for_all_attempts(mill):
    sections = {
        "input": {"id_column": None, "chunk": {"column": "prompt", "tokens": 100}},
        "prompt": {"max_tokens": 60},
    }
    entry = {"when": ["prompt_too_long"], "prompt": {"max_tokens": None}}
    rows, tried = expected(mill, PROMPTS, entry, **sections)
    done = mill.run(PROMPTS, **settings(entry, **sections))
    assert_same(done.table, rows)
    assert 2 < tried[1] < tried[0] and verify_output(done.folder)["ok"]


@pytest.mark.slow
def test_a_local_model_falls_back_to_a_server_and_the_reverse(mill):
    plain = {"input": {"id_column": None}}
    with mock_server(fault=lambda _, text: 400 if text == "last" else None) as server:
        remote = served(server.url)
        done = mill.run(
            PROMPTS, **settings({"when": "prompt_too_long"} | remote, prompt={"overflow": "error"}, **plain)
        )
        assert [done["out_attempt"], done["out_text"][2]] == [[0, 0, 1, 0, 1, 0], PROMPTS[2].upper()]
        assert [ids is None for ids in done["out_token_ids"]] == [new == 2 for new in done["out_new_tokens"]]
        assert (done.result.reproducibility, done.manifest["engines"]) == ("none", ["packed", "server"])
        assert verify_output(done.folder)["comparison"].startswith("attempt 0 bit for bit; attempt 1 within")
        local = {"model": {"uri": str(mill.model)}, "hardware": {"backend": "torch", "threads": 1}}
        back = mill.run(PROMPTS, **settings({"when": "server_refused"} | local, **remote, **plain))
        assert (back["out_attempt"], back["out_token_ids"][5]) == ([0] * 5 + [1], done["out_token_ids"][5])


def test_another_host_is_asked_for_a_refused_row_without_the_first_ones_key(mill, monkeypatch):
    monkeypatch.setenv("FIRST_KEY", "first-secret")
    with mock_server(fault=lambda _, text: 400 if text == "last" else None) as first, mock_server() as second:
        entry = {"when": "server_refused", "hardware": {"server": {"urls": second.url}}}
        sections = settings(entry, input={"id_column": None}, **served(first.url, api_key_env="FIRST_KEY"))
        done = mill.run(PROMPTS, "out", **sections)
        assert (done["out_text"][5], done["out_attempt"][5], done.result.rows_failed) == ("LAST", 1, 0)
        assert mill.run(PROMPTS, **merged(sections, {"output": {"reuse_from": "out"}})).table == done.table
        assert verify_output(done.folder, ["hardware.server.api_key_env=FIRST_KEY"])["ok"]
        assert ({key for *_, key in first.seen}, {key for *_, key in second.seen}) == ({"Bearer first-secret"}, {None})
        # An entry for a host that refuses the row too must not pass its refusal on when it is removed.
        refusing = entry | {"hardware": {"server": {"urls": f"{first.url}/"}}}
        longer = mill.run(PROMPTS, "out", **merged(sections, {"errors": {"fallback": [refusing, entry]}}))
        assert (longer["out_attempt"][5], longer.result.rows_computed) == (2, 1)
        assert mill.run(PROMPTS, "out", **sections).table == done.table


def test_columns_of_two_types_are_refused(mill):
    def schema(kind):
        return {"sampling": {"json_schema": {"type": "object", "properties": {"a": {"type": kind}}}}}

    job = mill.job(["one"], errors={"fallback": [{"when": "bad_output"} | schema("string")]}, **schema("integer"))
    with pytest.raises(
        JobError, match=r"errors\.fallback\.0: it would make out_json struct<a: string>, and an earlier"
    ):
        plan_job(job)


@pytest.mark.slow
def test_an_empty_input_has_the_columns_of_all_attempts(hashed):
    done = hashed.run(ROWS, **settings(THIRD, input={"where": "id < 0"}))
    assert (len(done.table), done.table.column_names[-2:]) == (0, ["out_token_logprobs", "out_attempt"])
    assert verify_output(done.folder)["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["packed", "left_pad"])
def test_embeddings_fall_back_and_verify_at_either_level(mill, batching):
    sections = {"task": {"kind": "embed"}, "input": {"id_column": None}, "hardware": {"batching": batching}}
    sections["prompt"] = {"overflow": "error", "max_tokens": 30}
    entry = {"when": ["prompt_too_long"], "prompt": {"overflow": "truncate_right"}}
    rows, tried = expected(mill, PROMPTS, entry, **sections)
    done = mill.run(PROMPTS, **settings(entry, **sections))
    assert (tried, done.result.reproducibility) == ([6, 2], {"packed": "row", "left_pad": "batch"}[batching])
    assert done["out_embedding"] == [pytest.approx(row["out_embedding"], abs=1e-4) for row in rows]
    verdict = verify_output(done.folder)
    assert (verdict["problems"], verdict["comparison"]) == ([], "bit for bit")


@pytest.mark.slow
def test_an_episode_falls_back_in_real_processes(spawning_mill, agent):
    sections = {"episode": {"tools": "tools.py"}, "sampling": {"max_new_tokens": 40}, "prompt": {"max_tokens": 1}}
    entry = {"when": "prompt_too_long", "prompt": {"max_tokens": None}, "episode": {"max_turns": 2}}
    job = spawning_mill.job(["What is 1 + 2?"], "out", errors={"fallback": [entry]}, **sections)
    assert (done := spawning_mill.command("run", job)).returncode == 0, done.stderr
    (row,) = open_output(spawning_mill.folder / "out").table().to_pylist()
    assert (row["out_attempt"], row["out_turns"]) == (1, 2)
    assert (done := spawning_mill.command("verify", "out")).returncode == 0, done.stdout + done.stderr


def test_a_row_whose_prompt_is_too_long_again_counts_as_reused(mill):
    errors = {"fallback": [{"when": ["prompt_too_long"], "prompt": {"overflow": "truncate_left"}}]}
    rows, settings = ["a", "the mill " * 9], {"prompt": {"max_tokens": 4}, "errors": errors}
    assert mill.run(rows, "out", **settings).result.rows_computed == 2
    again = mill.run(["the", *rows], "out", **settings)
    assert (again["out_attempt"], again.result.rows_computed) == ([0, 0, 1], 1)


def test_an_entry_inherits_nothing_that_its_server_cannot_take(mill):
    hardware = served("http://127.0.0.1:1", extra_body={"service_tier": "flex"})["hardware"]
    other = {"when": "server_refused", "hardware": {"server": {"api": "anthropic"}}}
    job = load_job(mill.job(["a"], hardware=hardware, errors={"fallback": [other]}))
    assert [bool(attempt.hardware.server.extra_body) for attempt in attempt_jobs(job)] == [True, False]
    errors = {
        "fallback": [{"when": "prompt_too_long", "hardware": {"backend": "server", "server": hardware["server"]}}]
    }
    job = load_job(mill.job(["a"], prompt={"max_tokens": 9}, errors=errors))
    assert [attempt.prompt.max_tokens for attempt in attempt_jobs(job)] == [9, None]
