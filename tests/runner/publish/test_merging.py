"""One commit leaves the table equal to the output, and rewrites only the files that hold a changed row."""

import math
import random

import pyarrow as pa
import pytest

from rowmill.runner import run_job
from rowmill.runner.inputs.sql import connect
from rowmill.runner.publish import publisher
from rowmill.runner.publish.comparison import Comparison
from rowmill.schemas.errors import JobError
from tests.support.hashing import id_rows
from tests.support.lakes import by_id, slow_on_iceberg


def tickets(ids, text="old"):
    return [{"id": number, "text": f"{text} {number}"} for number in ids]


def counts(published):
    return [published[f"rows_{kind}"] for kind in ("inserted", "updated", "deleted")]


def test_a_second_night_is_one_commit_that_keeps_the_untouched_files(hashing_mill, lake, small_files):
    def night(rows):
        return hashing_mill.run(rows, "out", input={"id_column": "id"}, output={"publish": lake.settings})

    first = night(id_rows(range(1, 41)))
    assert (counts(first.result.published), lake.commits(), len(before := lake.files())) == ([40, 0, 0], 1, 4)
    # A row at the front moves every out_row.
    rows = [*id_rows([0, *range(1, 38)]), {"id": 38, "ids": [9, 9]}, *id_rows([40])]
    second = night(rows)
    assert (counts(second.result.published), lake.commits(), len(before & lake.files())) == ([1, 1, 1], 2, 3)
    assert by_id(lake.frame().collect().to_dicts()) == second.table.drop_columns("out_row").to_pylist()
    # The same rows in another order are another output, and the same table.
    third = night(rows[::-1]).result.published
    assert (third["committed"], third["version"], lake.commits()) == (False, second.result.published["version"], 2)


@pytest.mark.slow
def test_samples_are_rows_of_their_own(hashing_mill, delta):
    settings = {"input": {"id_column": "id"}, "output": {"publish": delta.settings}}
    hashing_mill.run(id_rows(range(3)), "out", sampling={"n": 2}, **settings)
    more = hashing_mill.run(id_rows(range(3)), "more", sampling={"n": 3}, **settings)
    assert more.result.published["rows_inserted"] == 3
    assert by_id(delta.table().to_pylist()) == more.table.drop_columns("out_row").to_pylist()


@pytest.mark.slow
def test_chunks_are_rows_of_their_own(mill, delta):
    rows, chunks = [{"id": "a", "text": "one two three four five six seven"}], {"tokens": 4}
    sections = {"input": {"id_column": "id", "chunk": chunks}, "output": {"publish": delta.settings}}
    done = mill.run(rows, prompt={"column": "text"}, **sections)
    assert len(done.table) > 1
    assert sorted(delta.table()["chunk_index"].to_pylist()) == done["chunk_index"]


@pytest.mark.slow
def test_only_the_last_step_is_published_without_any_row_numbers(hashing_mill, delta):
    hashing_mill.write("tidy.py", "def tidy(row):\n    return row | {'length': len(row['draft_text'])}\n")
    steps = {"draft": {}, "tidy": {"python": "tidy.py:tidy", "id_column": "id"}}
    result = hashing_mill.steps(id_rows(range(3)), steps, output={"publish": delta.settings})
    assert delta.commits() == 1
    assert by_id(delta.table().to_pylist()) == result.table().drop_columns(["draft_row", "tidy_row"]).to_pylist()


@pytest.mark.slow
def test_what_others_did_to_the_rows_is_undone(publish, lake, small_files):
    publish(lake, rows := tickets(range(30)))
    lake.append(pa.Table.from_pylist([*tickets([99]), *tickets([3])]))
    lake.delete("id = 15")
    assert counts(publish(lake, rows)) == [1, 0, 2]
    assert by_id(lake.table().to_pylist()) == rows
    lake.compact()
    assert not publish(lake, rows)["committed"]
    assert counts(publish(lake, rows := [*tickets([0], "new"), *rows[1:]])) == [0, 1, 0]
    assert by_id(lake.table().to_pylist()) == rows


@pytest.mark.slow
def test_an_unchanged_output_and_table_are_not_read(copy_job, delta, monkeypatch):
    run_job(job := copy_job(delta, tickets(range(3))))
    monkeypatch.delattr(publisher, "Comparison")
    assert (run_job(job).published["committed"], delta.commits()) == (False, 1)


@slow_on_iceberg
def test_removing_many_rows_needs_overwrite_from_any_folder(publish, lake):
    publish(lake, tickets(range(20)))
    # As many rows as before, but three are others.
    with pytest.raises(JobError, match=r"lacks 3 of the 20 rows .* add --overwrite"):
        publish(lake, tickets(range(3, 23)), "other")
    assert lake.commits() == 1
    assert counts(publish(lake, tickets(range(3, 23)), "other", overwrite=True)) == [3, 0, 3]


@pytest.mark.slow
def test_an_empty_output_creates_or_empties_the_table(publish, lake):
    nothing = {"sql": "select * from input where false"}
    assert publish(lake, tickets([1]), **nothing)["committed"]
    assert (len(lake.table()), lake.table().column_names) == (0, ["id", "text"])
    publish(lake, tickets([1]))
    with pytest.raises(JobError, match="lacks 1 of the 1 rows"):
        publish(lake, tickets([1]), **nothing)
    assert counts(publish(lake, tickets([1]), overwrite=True, **nothing)) == [0, 0, 1]
    assert (len(lake.table()), lake.table().column_names, lake.commits()) == (0, ["id", "text"], 3)


@pytest.mark.slow
def test_repeated_ids_are_refused_and_rows_without_one_go_by_content(publish, delta):
    with pytest.raises(JobError, match=r"rows 0 and 2 \(from 0\) of .* have the same id"):
        publish(delta, tickets([1, 2, 1]))
    assert not delta.exists()
    publish(delta, tickets([1, None, None]))
    assert counts(publish(delta, rows := tickets([1, None, None, None]))) == [1, 0, 0]
    assert by_id(delta.table().to_pylist()) == rows


@pytest.mark.slow
def test_small_files_are_merged_once_there_are_many(publish, delta, monkeypatch):
    monkeypatch.setattr(publisher, "_MAX_SMALL_FILES", 2)
    assert [publish(delta, tickets(range(size)))["files"] for size in range(1, 6)] == [1, 2, 3, 1, 2]
    assert by_id(delta.table().to_pylist()) == tickets(range(5))


@pytest.mark.parametrize(
    "values",
    [
        [None, "", "NULL", "\0", "a", "A", "a "],
        [None, b"", b"\0", b"\0\0", b"\1"],
        [None, [], [None], [None, None], [[]], [[None]], [[1], []], [[], [1]], [[1, 2]], [[1], [2]]],
        [None, [""], ["", ""], ["a, b"], ["a", "b"], ["ab"]],
        [None, {"a": None, "b": None}, {"a": "", "b": None}, {"a": None, "b": ""}],
        [None, 0.0, math.nan, math.inf, 0.1, math.nextafter(0.1, 1)],
    ],
    ids=["texts", "bytes", "lists", "lists of texts", "structs", "floats"],
)
def test_a_value_equals_itself_and_no_lookalike(values):
    column = pa.array(values)
    pairs = [(first, second) for first in range(len(values)) for second in range(len(values))]
    fresh, stored = (pa.table({"id": range(len(pairs)), "x": column.take(side)}) for side in zip(*pairs, strict=True))
    with connect() as connection:
        comparison = Comparison(connection, ["id"])
        comparison.add_fresh(fresh)
        comparison.add_stored(stored, 0, is_comparable=True)
        assert comparison.changes().rows_updated == len(pairs) - len(values)


@pytest.mark.slow
def test_the_table_follows_any_series_of_edits(publish, lake, small_files):
    generator, rows = random.Random(0), {}
    for night in range(15):
        gone = generator.sample(sorted(rows), min(len(rows), generator.randrange(4)))
        new = {generator.randrange(200): generator.choice("ab") for _ in range(generator.randrange(30))}
        before, rows = rows, {number: text for number, text in (rows | new).items() if number not in gone}
        table = [{"id": number, "text": text} for number, text in rows.items()]
        published = publish(lake, table, f"out-{night % 2}", rows_per_part=7, max_removed_fraction=1)
        updated = sum(rows[number] != before[number] for number in rows.keys() & before.keys())
        assert counts(published) == [len(rows.keys() - before.keys()), updated, len(before.keys() - rows.keys())]
        assert by_id(lake.frame().collect().to_dicts()) == by_id(table)
