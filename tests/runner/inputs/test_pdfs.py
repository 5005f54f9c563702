import gzip
import io
import os
import shutil
import stat
import subprocess
import time

import fsspec
import numpy as np
import psutil
import pypdfium2
import pytest
from PIL import Image
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.pdfgen.canvas import Canvas

from rowmill.runner import verify_output
from rowmill.runner.execute import EXECUTORS
from rowmill.runner.inputs.readers import pdfium
from rowmill.runner.inputs.splits import SplitReader
from rowmill.schemas.errors import JobError, RowError, RunError
from tests.support.encoders import saved
from tests.support.files import open_inputs, read, write_pdf, written
from tests.support.mill import ROWMILL, read_output
from tests.support.pdfs import large_in_memory, raw_pdf, slow_to_draw, slow_to_read, texts_of, write_scan
from tests.support.thread_workers import ThreadExecutor
from tests.support.vision_language import saved_model

DOCUMENTS = {"uri": "docs", "format": "documents"}
PICTURES = DOCUMENTS | {"page_images": True}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/rowmill/pdf-text"


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


@pytest.fixture
def calls(monkeypatch):
    """The requests that reach PDFium: None for a file's text, or the index of a page to draw."""
    made, call = [], pdfium.Pdfium._call
    monkeypatch.setattr(pdfium.Pdfium, "_call", lambda self, pdf, page: made.append(page) or call(self, pdf, page))
    return made


@pytest.fixture
def limit(monkeypatch):
    return lambda **limits: monkeypatch.setattr(pdfium, "LIMITS", pdfium.Limits(**limits))


@pytest.fixture
def vision(zoo):
    return {"uri": str(saved_model(zoo.root, "idefics3"))}


def rows_of(folder, **settings):
    """The path and page of each row, with its text or its error."""
    inputs = open_inputs(str(folder), format="documents", **settings)
    schema = (scan := inputs.scan()).schema
    return split_rows(inputs, scan, schema)


def split_rows(inputs, scan, schema):
    reader, rows = SplitReader(inputs.reader(schema.names), ["text"], scan.selection), []
    for batch in reader.batches(next(inputs.splits(scan, 10**9, [0]))):
        cells = dict(zip(schema.names, batch.arrays(schema), strict=True))
        said = [str(row) if isinstance(row, RowError) else row["text"] for row in batch.values(["text"])]
        rows += zip(cells["path"].to_pylist(), cells["page"].to_pylist(), said, strict=True)
    return rows


def test_each_page_is_a_row_and_a_bad_file_is_one_error(docs):
    written(docs, "a.txt", "plain")
    write_pdf(docs / "b.PDF", ["The wheel turns.", " ", "Café crème"])
    written(docs, "c.pdf", (docs / "b.PDF").read_bytes()[:900])
    written(docs, "d.pdf", b"")
    for name, password in (("e.pdf", "secret"), ("f.pdf", "")):
        canvas = Canvas(str(docs / name), encrypt=password or StandardEncryption("", "owner", canCopy=0))
        canvas.drawString(72, 720, "locked")
        canvas.save()
    advice = (
        'Or give a vision model input.page_images: true. To leave blank pages out, set input.where: "text is not null".'
    )
    unread = "bad_row: in {}, the PDF cannot be read: Failed to load document (PDFium: {} error). Mend or decrypt it."
    assert rows_of(docs) == [
        ("a.txt", None, "plain"),
        ("b.PDF", 1, "The wheel turns."),
        ("b.PDF", 2, f"bad_row: in b.PDF, page 2 has no text. If it is a scan, run OCR on the file. {advice}"),
        ("b.PDF", 3, "Café crème"),
        ("c.pdf", None, unread.format("c.pdf", "Data format")),
        ("d.pdf", None, unread.format("d.pdf", "Data format")),
        ("e.pdf", None, unread.format("e.pdf", "Incorrect password")),
        ("f.pdf", 1, "locked"),
    ]


def test_a_condition_leaves_out_blank_pages_and_no_damaged_file(mill, docs):
    write_pdf(docs / "a.pdf", [" ", "one", " ", "two"])
    steps, filtered = {"all": {"sql": "from input"}}, DOCUMENTS | {"where": "text is not null"}
    with pytest.raises(JobError, match=r'page 1 has no text.*input\.where: "text is not null"'):
        mill.steps(None, steps, input=DOCUMENTS)
    result = mill.steps(None, steps, input=filtered)
    assert (result.ok, result.table()["page"].to_pylist()) == (True, [2, 4])
    assert result.steps["all"].notices["filtered_rows"]["count"] == 2

    written(docs, "b.pdf", b"")
    for where, pages in (("text is not null", [2, 4, None]), ("page > 2", [3, 4, None])):
        rows = rows_of(docs, where=where)
        assert [page for _, page, _ in rows] == pages
        assert [text.startswith("bad_row") for *_, text in rows] == [page in (3, None) for page in pages]


@pytest.mark.parametrize(
    ("where", "paths"),
    [
        ("PATH like '%.txt' and path <> 'text.txt'", ["a.txt"]),
        ("path like '%.pdf'", ["b.pdf"]),
        ("path = 'a.txt' and length(text) > 1", ["a.txt", "b.pdf", "text.txt"]),
        ("path = 'a.txt' and concat(*columns(*)) <> ''", ["a.txt", "b.pdf", "text.txt"]),
    ],
)
def test_a_condition_on_the_path_alone_leaves_out_unreadable_files(docs, where, paths):
    for name, data in {"a.txt": "plain", "b.pdf": b"", "text.txt": bytes(64)}.items():
        written(docs, name, data)
    assert [path for path, *_ in rows_of(docs, where=where)] == paths


def test_pdfs_in_a_folder_of_no_stated_format_name_the_one_that_reads_them(docs):
    written(docs, "a.PDF", b"")
    with pytest.raises(JobError, match=r"docs has PDFs.*set input\.format: documents"):
        open_inputs(str(docs))
    written(docs, "b.txt", "plain")
    written(docs, "c.docx", b"")
    notices = open_inputs(str(docs)).notices
    assert {code: notice.count for code, notice in notices.items()} == {"skipped_pdfs": 1, "skipped_formats": 1}
    assert "a.PDF. Set input.format: documents" in notices["skipped_pdfs"].message


def test_a_pdf_is_known_by_its_content_and_a_text_file_has_a_page_among_ids(docs):
    write_pdf(docs / "1234.5678", ["one", "two"])
    written(docs, "b.pdf.gz", gzip.compress((docs / "1234.5678").read_bytes()))
    written(docs, "c.md", "%PDF is how they start")
    pages = [(name, *page) for name in ("1234.5678", "b.pdf.gz") for page in ((1, "one"), (2, "two"))]
    assert rows_of(docs, id_column=["path", "page"]) == [*pages, ("c.md", 1, "%PDF is how they start")]


def test_a_hang_a_crash_or_a_limit_costs_only_its_file(docs, limit, calls):
    limit(seconds=0.3, memory=128 << 20, pages=50, characters=100)
    files = {"b": slow_to_read(), "c": raw_pdf(pages=51), "d": raw_pdf(pages=26), "f": raw_pdf(pages=25)}
    for name, data in files.items():
        written(docs, f"{name}.pdf", data)
    with (docs / "e.pdf").open("wb") as sparse:
        sparse.truncate(1 << 40)
    rows = rows_of(docs)
    assert [error.partition(", ")[2] for _, _, error in rows[:4]] == [
        "the PDF cannot be read: PDFium ran out of time. Mend or split it.",
        "the PDF has over 50 pages. Split it.",
        "the PDF has over 100 characters. Split it.",
        "the PDF has over 1 GiB. Split it.",
    ]
    assert rows[4:] == [("f.pdf", page, "word") for page in range(1, 26)] and calls == [None] * 4
    limit(memory=128 << 20)
    written(docs, "b.pdf", large_in_memory(1_000_000))
    rows = rows_of(docs, limit=2)
    assert "PDFium crashed, or needed over 128 MiB" in rows[0][2] and rows[1] == ("c.pdf", 1, "word")


def test_one_process_serves_many_files_and_ends_with_its_reader(docs, monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    monkeypatch.setattr("rowmill.runner.inputs.files.usable_cores", lambda: 2)
    for number in range(40):
        write_pdf(docs / f"{number:02}.pdf", [f"file {number}"])
    assert [text for *_, text in rows_of(docs)] == [f"file {number}" for number in range(40)]
    assert len(started) == 2 and not any(psutil.pid_exists(process.pid) for process in started)


@pytest.mark.slow
def test_a_killed_job_leaves_no_process_and_no_copy(mill, docs, tmp_path):
    written(docs, "a.pdf", slow_to_read(pages=10_000))
    (scratch := tmp_path / "scratch").mkdir()
    job = psutil.Popen([*ROWMILL, "plan", mill.job(input=DOCUMENTS)], env=os.environ | {"TMPDIR": str(scratch)})
    while not (readers := [one for child in job.children() for fork in child.children() for one in (child, fork)]):
        assert job.poll() is None
        time.sleep(0.05)
    job.kill()
    job.wait()
    alive = psutil.wait_procs(readers, 60)[1]
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in alive) and not list(scratch.iterdir())


def test_text_is_extracted_once_wherever_the_file_lies(docs, calls, cache):
    write_pdf(docs / "a.pdf", ["private words"])
    fsspec.filesystem("memory").pipe("/pdfs/moved.pdf", (docs / "a.pdf").read_bytes())
    assert rows_of(docs, where="page = 1") == rows_of(docs) == [("a.pdf", 1, "private words")]
    assert rows_of("memory://pdfs") == [("moved.pdf", 1, "private words")] and calls == [None]
    (entry,) = (path for path in cache.iterdir() if path.stat().st_size)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, entry)] == [0o700, 0o600]
    entry.write_bytes(entry.read_bytes()[:-5])
    assert rows_of(docs) == [("a.pdf", 1, "private words")] and calls == [None] * 2
    for path in cache.iterdir():
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    write_pdf(docs / "a.pdf", ["other words"])
    assert rows_of(docs) == [("a.pdf", 1, "other words")] and not entry.exists()


def test_a_job_runs_without_a_cache(docs, tmp_path, log):
    written(tmp_path, "cache", "a file in the folder's place")
    write_pdf(docs / "a.pdf", ["words"])
    assert rows_of(docs) == [("a.pdf", 1, "words")] and "is not cached" in log[0]


@pytest.mark.parametrize("settings", [{}, {"where": "page > 0"}])
def test_a_worker_on_another_machine_keeps_to_what_the_scan_found(docs, limit, settings):
    write_pdf(docs / "a.pdf", ["one", "two"])
    inputs = open_inputs(str(docs), format="documents", **settings)
    limit(pages=1)
    failed = inputs.scan()
    limit()
    assert "has over 1 pages" in split_rows(inputs, failed, failed.schema)[0][2]
    counted = inputs.scan()
    limit(pages=1)
    with pytest.raises(RunError, match="had 2 pages when they were counted"):
        split_rows(inputs, counted, counted.schema)


@pytest.mark.slow
def test_a_job_resumes_where_a_file_that_had_failed_is_read(mill, docs, limit, calls):
    write_pdf(docs / "a.pdf", ["one", "two", "three"])
    write_pdf(docs / "b.pdf", ["four", "five"])
    job = {"input": DOCUMENTS, "out": "out", "output": {"rows_per_part": 1}, "errors": {"max_fraction": 1}}
    limit(pages=2)
    first = mill.run(**job)
    limit()
    assert mill.run(**job)["text"] == first["text"] == [None, "four", "five"] and calls == [None] * 2
    (first.folder / "_SUCCESS").unlink()
    resumed = mill.run(**job)
    assert resumed["text"] == ["one", "two", "three", "four", "five"] and resumed.result.rows_computed == 3


def test_editing_one_page_of_200_computes_one_row(mill, docs, calls):
    pages = [f"page {number}" for number in range(200)]
    write_pdf(docs / "a.pdf", pages)
    job = {"input": DOCUMENTS, "out": "out", "sampling": {"max_new_tokens": 1}}
    assert mill.run(**job)["text"] == texts_of(docs / "a.pdf") == pages
    write_pdf(docs / "a.pdf", pages := [*pages[:77], "edited", *pages[78:]])
    run = mill.run(**job)
    assert run["text"] == pages and run.result.rows_computed == 1 and calls == [None] * 2


@pytest.mark.slow
def test_a_picture_is_the_page_whatever_its_size(docs):
    write_scan(docs / "a.pdf", ["wheel"], (400, 500))
    for name, box in {"huge": (10**9, 10**9), "strip": (14400, 3), "tiny": (3, 3)}.items():
        written(docs, f"{name}.pdf", raw_pdf(box=box))
    written(docs, "z.txt", "plain")
    _, table = read(docs, format="documents", page_images=True)
    *pictures, none = (data and Image.open(io.BytesIO(data)) for data in table["image"].to_pylist())
    assert [one.size for one in pictures] == [(1265, 1582), (1415, 1415), (8192, 2), (1415, 1415)] and none is None
    with pypdfium2.PdfDocument(docs / "a.pdf") as pdf:
        expected = np.asarray(pdf[0].render(10**0.5).to_pil(), float)
    assert expected.min() < 20 and np.abs(np.asarray(pictures[0]) - expected).max() < 40


def test_a_page_with_a_vast_image_is_not_drawn_as_blank(docs):
    image = b"<< /Subtype /Image /Width 60000 /Height 60000 /ColorSpace /DeviceRGB /BitsPerComponent 8 /Length 0 >>"
    objects = [image + b"\nstream\n\nendstream"]
    written(docs, "a.pdf", raw_pdf(b"612 0 0 792 0 0 cm /X Do", resources=b"/XObject << /X 5 0 R >>", objects=objects))
    assert read(docs, format="documents", page_images=True)[1]["image"].to_pylist() == [b""]


def test_a_vision_model_reads_scans_and_an_edited_one_alone(mill, docs, vision, calls):
    write_scan(docs / "a.pdf", ["one", "two", "three"])
    job = {"input": PICTURES, "model": vision, "out": "out", "output": {"rows_per_part": 1}}
    first = mill.run(**job)
    assert first["out_error"] == [None] * 3 and len(set(first["out_key"])) == 3 and calls[0] is None
    assert sorted(calls[1:]) == [0, 1, 2] and mill.run(**job).result.rows_computed == 0 and len(calls) == 4
    write_scan(docs / "a.pdf", ["one", "2", "three"])
    edited = mill.run(**job)
    assert [old == new for old, new in zip(first["image"], edited["image"], strict=True)] == [True, False, True]
    assert edited.result.rows_computed == 1 and verify_output(edited.folder)["problems"] == []


def test_a_scan_is_an_error_unless_its_picture_is_used(mill, docs):
    write_scan(docs / "a.pdf", ["one"])
    write_pdf(docs / "b.pdf", ["two"])
    run = mill.run(input=PICTURES, errors={"max_fraction": 1})
    assert run.error_codes == ["bad_row", None] and run["page"] == [1, 1] and all(run["image"])
    assert "prompt.image_column" in run["out_error"][0]
    with pytest.raises(JobError, match=r"input.page_images: .* Set input.format: documents"):
        mill.run(["row"], input={"page_images": True})


@pytest.mark.slow
def test_a_step_hands_a_scan_on_without_a_text(mill, docs, vision):
    write_scan(docs / "a.pdf", ["one"])
    look = {"from": "pages", "model": vision, "prompt": {"template": "Read it.", "image_column": "image"}}
    steps = {"pages": {"sql": "select * from input"}, "look": look, "words": {"from": "pages"}}
    mill.steps(None, steps, input=PICTURES, errors={"max_fraction": 1})
    assert read_output(mill.folder / "out/look")["look_error"].to_pylist() == [None]
    assert read_output(mill.folder / "out/words")["words_error"].to_pylist() == ["null_value: text is null."]


def test_a_page_that_cannot_be_drawn_never_goes_to_the_model_without_its_picture(mill, docs, vision, limit, calls):
    limit(seconds=0.2, seconds_per_page=0.1)
    written(docs, "a.pdf", slow_to_draw(pages=psutil.cpu_count() + 4))
    write_pdf(docs / "b.pdf", ["fine"])
    run = mill.run(input=PICTURES, model=vision, errors={"max_fraction": 1})
    assert set(run.error_codes[:-1]) == {"bad_image"} and run.error_codes[-1] is None
    assert "while drawing" in run["out_error"][0] and len(calls) - calls.count(None) < len(run.table)


@pytest.mark.slow
def test_pictures_in_chunks_workers_and_an_edit_among_200_pages(mill, docs, vision, monkeypatch):
    pages = [f"The wheel turns {number} times. " * (1 + number % 2) for number in range(200)]
    write_pdf(docs / "a.pdf", pages)
    source = PICTURES | {"where": "page % 10 < 9", "chunk": {"tokens": 16}, "id_column": ["path", "page"]}
    job = {"input": source, "model": vision, "sampling": {"max_new_tokens": 1}}
    first = mill.run(out="out", **job)
    assert len(first.table) > 200 and set(first["out_error"]) == {None}
    write_pdf(docs / "a.pdf", [*pages[:77], pages[77].upper(), *pages[78:]])
    edited = mill.run(out="out", **job)
    assert edited.result.rows_computed == edited["page"].count(78) > 1
    monkeypatch.setitem(EXECUTORS, "local", ThreadExecutor)
    start = mill.run(output={"rows_per_part": 25}, **job | {"input": source | {"limit": 40}})
    assert len(start.table) > 50 and start.table == edited.table.slice(0, len(start.table))


@pytest.mark.slow
def test_an_image_model_embeds_scans(mill, docs):
    saved(mill.folder / "vit", "ViTModel")
    write_scan(docs / "a.pdf", ["one", "two"])
    task = {"kind": "embed", "image_column": "image"}
    run = mill.run(input=PICTURES, model={"uri": "vit"}, task=task)
    assert run["out_error"] == [None] * 2 and run["out_embedding"][0] != run["out_embedding"][1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_pages_that_chromium_printed(docs, tmp_path):
    texts = ["Café crème costs 3 €.", "Мельница мелет зерно.", "Ο μύλος γυρίζει."]  # noqa: RUF001
    pages = "".join(f'<p style="break-after: page">{text}</p>' for text in texts)
    page = written(tmp_path, "page.html", f'<meta charset="utf-8">{pages}')
    options = ["--headless", "--no-sandbox", "--no-pdf-header-footer", f"--user-data-dir={tmp_path}/profile"]
    options += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    subprocess.run(["chromium", *options, f"--print-to-pdf={docs}/a.pdf", page.as_uri()], check=True, timeout=120)
    assert [text for *_, text in rows_of(docs)] == texts_of(docs / "a.pdf") == texts


@pytest.mark.slow
def test_smolvlm_reads_a_word_off_a_scan(spawning_mill, docs):
    write_scan(docs / "a.pdf", ["HARVEST"], (1240, 1754))
    model, prompt = {"uri": "HuggingFaceTB/SmolVLM-256M-Instruct"}, {"template": "Which word is on this page?"}
    run = spawning_mill.run(
        input=PICTURES, model=model, prompt=prompt, hardware={"threads": 2}, sampling={"max_new_tokens": 16}
    )
    assert "harvest" in run["out_text"][0].lower()
