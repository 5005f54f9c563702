"""Steps that read one folder, each for its own kind of file."""

import pytest

from rowmill.backends.model import audio
from rowmill.runner import verify_output
from rowmill.runner.execute import Executor
from rowmill.schemas import JobError
from tests.support.encoders import file_of, picture, saved
from tests.support.recordings import beeps, save_whisper, wav

FOLDER = {"uri": "notes"}
COPY = {"python": "copy_row.py:copy_row"}


def reading(input_format, step=COPY, **settings):
    return step | {"from": "input", "input": {"format": input_format, **settings}}


@pytest.fixture
def notes(mill):
    mill.write("copy_row.py", "def copy_row(row):\n    return row")
    return mill.write("notes/a.txt", "Bread needs time.").parent


def test_recordings_come_and_go_and_need_nothing_while_there_is_none(mill, notes, monkeypatch):
    save_whisper(mill.folder / "whisper")
    transcribe = {"model": {"uri": str(mill.folder / "whisper")}, "task": {"kind": "transcribe"}}
    steps = {"written": reading("documents"), "heard": reading("audio", transcribe, id_column="audio")}
    with monkeypatch.context() as patch:
        patch.setattr(audio, "find_spec", lambda name: None)
        patch.setattr(Executor, "load", lambda *_: pytest.fail("the weights were fetched"))
        empty = mill.steps(None, steps, input=FOLDER)
    assert (empty.ok, empty.rows, empty.notices) == (True, 0, {})
    assert verify_output(mill.folder / "out")["ok"]

    (notes / "b.wav").write_bytes(wav(beeps(1)))
    first = mill.steps(None, steps, input=FOLDER, errors={"max_fraction": 1})
    assert ([step.rows_computed for step in first.steps.values()], first.notices) == ([0, 1], {})
    table = first.table()

    (notes / "b.wav").unlink()
    assert mill.steps(None, steps, input=FOLDER).table() == table.slice(0, 0)
    (notes / "b.wav").write_bytes(wav(beeps(1)))
    again = mill.steps(None, steps, input=FOLDER, errors={"max_fraction": 1})
    assert (again.rows_computed, again.table()) == (0, table)


def test_absent_documents_have_their_columns_and_only_unread_files_are_skipped(mill, notes):
    (notes / "a.txt").rename(notes / "a.docx")
    (notes / "b.wav").touch()
    unique = reading("documents", {"dedupe": {}}, id_column=["path", "page"])
    result = mill.steps(None, {"heard": reading("audio"), "unique": unique}, input=FOLDER)
    assert result.table().column_names == ["path", "text", "page", "unique_row", "unique_error"]
    assert (result.rows, result.steps["heard"].rows) == (0, 1)
    assert result.steps["unique"].notices["skipped_formats"]["count"] == 1


@pytest.mark.slow
def test_images_come_and_go(mill, notes):
    saved(mill.folder / "vit", "ViTModel")
    embed = {"model": {"uri": str(mill.folder / "vit")}, "task": {"kind": "embed"}}
    steps = {"written": reading("documents"), "seen": reading("images", embed)}
    counts = []
    for is_there in (False, True, False, True):
        (notes / "b.png").write_bytes(file_of(picture()))
        if not is_there:
            (notes / "b.png").unlink()
        result = mill.steps(None, steps, input=FOLDER)
        counts.append((result.rows, result.steps["seen"].rows_computed))
    assert counts == [(0, 0), (1, 1), (0, 0), (1, 0)]


def test_a_folder_with_nothing_for_any_step_is_refused(mill, notes):
    mill.write("other/b.txt", "Elsewhere.")
    elsewhere = COPY | {"input": {"uri": "other", "format": "documents"}}
    fix = r"Its files are 1 of '\*\.txt'\. Check input\.uri, or set input\.format to documents\."
    with pytest.raises(JobError, match=rf"notes has no recordings and no images\. {fix}"):
        mill.steps(None, {"heard": reading("audio"), "seen": reading("images"), "written": elsewhere}, input=FOLDER)
    with pytest.raises(JobError, match=rf"^input\.format: .*notes has no recordings\. {fix}"):
        mill.run(input=FOLDER | {"format": "audio"}, task={"kind": "transcribe"})
    (notes / "a.txt").unlink()
    with pytest.raises(JobError, match="matches no input file"):
        mill.steps(None, {"heard": reading("audio"), "written": reading("documents")}, input=FOLDER)
