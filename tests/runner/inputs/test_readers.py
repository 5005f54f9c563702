import bz2
import csv
import gc
import gzip
import io
import json
import lzma
import re
import sys
import weakref
import zipfile
from datetime import date, datetime
from itertools import permutations

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from rowmill.runner.inputs.columns import ColumnNames
from rowmill.runner.inputs.readers import READERS, limits
from rowmill.runner.inputs.readers.text import split_lines
from rowmill.schemas import JobError
from rowmill.schemas.inputs import Input
from tests.support.encodings import OTHER_CODE_PAGES, WESTERN
from tests.support.files import open_inputs, read, written

CYRILLIC = "Привет мир"
CLEAN = "q,n\né,1\n“b”,2\n"
ROWS = [{"q": "é", "n": "1"}, {"q": "“b”", "n": "2"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def saved(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def zipped(**files):
    def write(stream):
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in files.items():
                archive.writestr(name, text)

    return saved(write)


def workbook(**sheets):
    def write(stream):
        with xlsxwriter.Workbook(stream) as book:
            for title, rows in sheets.items():
                sheet = book.add_worksheet(title)
                for number, row in enumerate(rows):
                    sheet.write_row(number, 0, row)

    return saved(write)


def arrow_stream(stream):
    with pa.ipc.new_stream(stream, TABLE.schema) as writer:
        writer.write(TABLE)


TABLE, GRID = pa.Table.from_pylist(ROWS), [["q", "n"], ["é", "1"], ["“b”", "2"]]
PARQUET = saved(lambda stream: pq.write_table(TABLE, stream))
SAVED = {
    "bom.csv": "\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n",
    "mac.csv": CLEAN.replace("\n", "\r"),
    "upper.CSV": " Q ; n \né;1\n;\n  \n“b”;2",
    "spaced.csv": 'q, n\né, "1"\n“b”, 2',
    "utf16.tsv": CLEAN.replace(",", "\t").encode("utf-16"),
    "unmarked.csv": CLEAN.encode("utf-16-be"),
    "utf32.csv": CLEAN.encode("utf-32"),
    "cp1252.csv": CLEAN.encode("cp1252"),
    "declared.csv": "sep=|\n" + CLEAN.replace(",", "|"),
    "title.csv": "Questions\n" + CLEAN,
    "title-with-comma.csv": "Questions, March\n\n" + CLEAN.replace(",", ";"),
    "title-is-a-name.csv": "Q\n\n" + CLEAN,
    "details.csv": "Exported,today\nBy,me\n,\n" + CLEAN,
    "margins.csv": ",Title,,\n,q,n,\n,é,1,\n,“b”,2,\n,,,\n",
    "a[1].csv.gz": gzip.compress(CLEAN.encode()),
    "unpacked.csv.gz": CLEAN,
    "a.csv.bz2": bz2.compress(CLEAN.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.csv.zip": zipped(inner=CLEAN),
    "cp1252.jsonl": LINES.encode("cp1252"),
    "cases.jsonl": LINES.replace('"q"', '"Q "', 1),
    "array.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "indented.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "a.parquet.gz": gzip.compress(PARQUET),
    "cases.parquet": saved(lambda stream: pq.write_table(TABLE.rename_columns(["Q", "n"]), stream)),
    "a.feather": saved(lambda stream: pyarrow.feather.write_feather(TABLE, stream)),
    "stream.arrow": saved(arrow_stream),
    "a.XLSX": workbook(data=GRID, empty=[]),
    "title.xlsx": workbook(notes=[["Read me"]], data=[["Title"], [], *([None, *row] for row in GRID), []]),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert read(written(tmp_path, name, SAVED[name]), column="q") == (ROWS, TABLE)


SETTLED = [
    ("a.csv", "a,b;q\n1,2;3\n", "input.delimiter", {"delimiter": ";"}, "3"),
    ("a.csv", "Title\n\nq\nx\ny\n", "input.header_row", {"header_row": 3}, "x"),
    ("a.tsv", 'q\tn\n"a" b\t1\n', "input.quoting", {"quoting": False}, '"a" b'),
    ("a.xlsx", workbook(one=GRID, two=[["q"], ["x"]]), "input.sheet", {"sheet": "TWO"}, "x"),
    ("a.xlsx", workbook(one=GRID, two=[["q"], ["x"]]), "'one', 'two'", {"sheet": 2}, "x"),
    ("a.doc", "q\nx", "input.format", {"format": "tsv"}, "x"),
]


@pytest.mark.parametrize(("name", "data", "message", "settings", "first"), SETTLED, ids=range(len(SETTLED)))
def test_an_ambiguous_file_names_the_setting_that_settles_it(tmp_path, name, data, message, settings, first):
    with pytest.raises(JobError, match=message):
        read(written(tmp_path, name, data))
    assert read(tmp_path / name, **settings)[0][0]["q"] == first


def uncalculated(stream):
    book = Workbook()
    for row in (["q"], ['="a"&"b"']):
        book.active.append(row)
    book.save(stream)


UNREADABLE = [
    ("a.csv", 'q,n\n"a,1\nb,2\n', "line 2 has a stray quote"),
    ("a.csv", "q,q\n1,2", "two columns are named 'q'"),
    ("a.csv", "prompt\nHello, world\nOne, two\n", "put quotes around cells"),
    ("a.csv", "```csv\n" + CLEAN, "code fence"),
    ("a.csv", workbook(data=GRID), "it is an xlsx workbook"),
    ("a.jsonl", CLEAN, "not JSON Lines"),
    ("a.jsonl", '{"a": 1, "A": 2}\n{"b": 1}\n{"B": 1}\n{"b": 1, "B": 2}', "'B' and 'b' are two columns"),
    ("a.json", '[{"a": 1},\n {"a": 2}', "line 2 is not valid JSON"),
    ("a.json", "[" * 100_000, "nested more than 32 deep"),
    ("a.jsonl.gz", gzip.compress(b'{"a": 1}\n' * 999)[:-12], "damaged or cut short"),
    ("a.jsonl.zst", SAVED["a.jsonl.zst"][:-4], "damaged or cut short"),
    ("a.csv.zip", zipped(one=CLEAN, two=CLEAN), "holds 2 files"),
    ("a.parquet", "PAR1 not really", "not a whole Parquet file"),
    ("a.arrow", SAVED["a.feather"][:-20], "not a whole Arrow file"),
    ("a.xlsx", CLEAN, "not a whole xlsx workbook"),
    ("a.xlsx", saved(uncalculated), "cell A2 has no saved value"),
]


@pytest.mark.parametrize(("name", "data", "message"), UNREADABLE, ids=range(len(UNREADABLE)))
def test_unreadable_files(tmp_path, name, data, message):
    with pytest.raises(JobError, match=re.escape(message)):
        read(written(tmp_path, name, data))


def test_csv_cells_stay_as_typed(tmp_path):
    cells = ["None", "NA", "007", "1.10", "1" * 23, "", " a ", 'line\r\nbreak, "quoted"'] * 12_000
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("n", "cell"), *enumerate(cells)])
    assert (tmp_path / "a.csv").stat().st_size > 2**20
    values, table = read(tmp_path / "a.csv")
    assert [row["cell"] for row in values] == table["cell"].to_pylist() == cells


def test_jsonl_lines(tmp_path):
    good = ["2024-01-02", "a\u2028b", "x" * 2_500_000]
    lines = [*(json.dumps({"q": text}, ensure_ascii=False) for text in good), '{"q": "\\ud83d"}', '{"q": ', "", "7"]
    values, table = read(written(tmp_path, "a.jsonl", "\n".join(lines)))
    assert values == [*({"q": text} for text in good), "bad_encoding", "bad_json", "bad_json"]
    assert table["q"].to_pylist() == [*good, None, None, None]


@pytest.mark.parametrize(("first", "second", "third"), list(permutations(["a", "A", " a"])))
def test_a_third_spelling_joins_the_first_of_two_columns(tmp_path, first, second, third):
    lines = [json.dumps({first: 1, second: [2]}), json.dumps({third: 3})]
    table = read(written(tmp_path, "a.jsonl", "\n".join(lines)))[1]
    assert table.to_pydict() == {first: [1, 3], second: [[2], None]}


@pytest.mark.parametrize(
    ("odd", "kept", "notices"),
    [
        ([True], ["[1, 2]", "[true]"], ["mixed_columns"]),
        ([0.5], [[1, 2], [0.5]], []),
        ([0.5, 2**53 + 1], ["[1, 2]", "[0.5, 9007199254740993]"], ["mixed_columns"]),
    ],
)
def test_an_odd_item_among_lists_of_integers_changes_none(tmp_path, odd, kept, notices):
    path = written(tmp_path, "a.jsonl", "\n".join(json.dumps({"ids": ids}) for ids in ([1, 2], odd)))
    assert read(path)[1]["ids"].to_pylist() == kept
    assert list(open_inputs(str(path)).scan().notices) == notices


def test_a_huge_key_names_no_field_or_column(tmp_path):
    huge = {"9" * 70_000: 1}
    table = read(written(tmp_path, "a.jsonl", json.dumps({"a": huge})))[1]
    assert table["a"].to_pylist() == [json.dumps(huge)]
    with pytest.raises(JobError, match="name has over 65,536 characters"):
        read(written(tmp_path, "a.jsonl", json.dumps(huge)))


def test_a_cell_that_spells_a_column_is_no_header(tmp_path):
    rows = read(written(tmp_path, "a.csv", "text,kind\nhi,prompt\nho,reply\n"))[0]
    assert [row["text"] for row in rows] == ["hi", "ho"]


def test_a_bad_byte_in_utf8_spoils_one_row(tmp_path):
    data = "q,n\néé,1\n".encode() + b"\xff,2\nb,3,4\nc\n"
    assert read(written(tmp_path, "a.csv", data))[0] == [
        {"q": "éé", "n": "1"},
        "bad_encoding",
        "bad_csv",
        {"q": "c", "n": None},
    ]


@pytest.mark.parametrize("text", ["£5", "5°, 5", "©", "→", "😊", "Ã©", "上😊", "\x1b[0mé", CYRILLIC, "é" * 2000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_never_taken_for_another_encoding(tmp_path, text, encoding):
    assert read(written(tmp_path, "a.txt", text.encode(encoding)))[0] == [{"text": text}]


def test_a_character_across_the_end_of_the_first_chunk(tmp_path):
    assert read(written(tmp_path, "a.txt", "x" * (2**20 - 2) + "\né"))[0][1] == {"text": "é"}


def test_utf16_without_a_mark_may_be_named(tmp_path):
    assert read(written(tmp_path, "a.csv", CLEAN.encode("utf-16-be")), encoding="utf-16")[0] == ROWS


def test_a_file_that_is_read_as_windows_1252_gets_a_notice(tmp_path):
    path = written(tmp_path, "a.txt", ("un café " * 100 + "\n").encode("cp1252") * 2000)
    assert open_inputs(str(path)).scan().notices["guessed_encoding"].count == 1


@pytest.mark.parametrize("count", [1, 5])
def test_bad_bytes_among_utf8_garble_no_accent(tmp_path, count):
    path = written(tmp_path, "a.txt", b"caf\xe9\n" * count + "café\n".encode() + b"caf\xe9\n" * (count - 1))
    assert [row for row in read(path)[0] if row != "bad_encoding"] == [{"text": "café"}]


@pytest.mark.parametrize(("text", "encoding"), OTHER_CODE_PAGES, ids=[name for _, name in OTHER_CODE_PAGES])
def test_another_code_page_is_guessed_and_named(tmp_path, text, encoding):
    path = written(tmp_path, "a.tsv", ("text\n" + "plain\n" * 50 + text).encode(encoding))
    assert read(path)[0][-1] == {"text": text}
    assert f"{encoding} for a.tsv" in open_inputs(str(path)).scan().notices["guessed_encoding"].message


@pytest.mark.parametrize(("text", "encoding"), [("Да", "cp1251"), ("猫", "shift_jis"), ("Zoë à", "mac_roman")])
def test_the_setting_settles_what_no_guess_can(tmp_path, text, encoding):
    assert read(written(tmp_path, "a.txt", text.encode(encoding)), encoding=encoding)[0] == [{"text": text}]


@pytest.mark.parametrize("encoding", ["mac_roman", "cp850"])
@pytest.mark.parametrize("text", ["Le café est fermé", "Käse für Müller", "José está aquí"])
def test_mac_roman_and_dos_are_not_taken_for_windows_1252(tmp_path, text, encoding):
    with pytest.raises(JobError, match=r"Set input\.encoding, such as mac_roman"):
        read(written(tmp_path, "a.txt", text.encode(encoding)))
    assert read(written(tmp_path, "b.txt", text.encode("cp1252")))[0] == [{"text": text}]


def test_a_byte_that_windows_1252_lacks_spoils_one_row(tmp_path):
    rows = read(written(tmp_path, "a.txt", "señor à côté\n".encode("cp1252") * 3 + b"said\x9d\n"))[0]
    assert rows == [{"text": "señor à côté"}] * 3 + ["bad_encoding"]


def test_without_the_detector_an_encoding_must_be_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardetng_py.detector", None)
    with pytest.raises(JobError, match=r"input\.encoding: .* not installed"):
        read(path := written(tmp_path, "a.txt", b"caf\xe9"))
    assert read(path, encoding="cp1252")[0] == [{"text": "café"}]


@pytest.mark.parametrize("text", WESTERN)
def test_a_short_line_in_windows_1252(tmp_path, text):
    assert read(written(tmp_path, "a.txt", text.encode("cp1252")))[0] == [{"text": text}]


def test_a_stray_zero_byte_makes_no_utf16(tmp_path):
    lines = ["un café au lait", "and a zero \0 byte", "the end of it."]
    path = written(tmp_path, "a.txt", "\n".join(lines).encode("cp1252"))
    assert path.stat().st_size % 2 == 0 and read(path)[0] == [{"text": line} for line in lines]


def test_another_script_after_a_long_western_start(tmp_path):
    start = b"caf\xe9\n" + ("x" * 99 + "\n").encode() * 12_000
    with pytest.raises(JobError, match=r"Set input\.encoding"):
        read(written(tmp_path, "a.txt", start + "次の文章を要約してください。".encode("shift_jis")))
    assert read(written(tmp_path, "a.txt", start + "¾cup".encode("cp1252")))[0][-1] == {"text": "¾cup"}


def test_a_few_accents_do_not_overturn_a_guess(tmp_path):
    text = OTHER_CODE_PAGES[0][0] + "\n" + ("x" * 99 + "\n") * 12_000
    assert read(written(tmp_path, "a.txt", (text + "koń").encode("cp1250")))[0][-1] == {"text": "koń"}
    with pytest.raises(JobError, match="parts of it are UTF-8"):
        read(written(tmp_path, "a.txt", text.encode("cp1250") + "koń".encode()))


def test_windows_1252_after_a_long_start_in_ascii(tmp_path):
    start = ("x" * 99 + "\n").encode() * 12_000
    assert read(written(tmp_path, "a.txt", start + b"\n caf\xe9\r\n"))[0][-1] == {"text": " café"}
    with pytest.raises(JobError, match="parts of it are UTF-8"):
        read(written(tmp_path, "a.txt", b"caf\xe9\n" + start + "café".encode()))


@given(st.text("a\r\n\u2028", max_size=30), st.integers(1, 5))
def test_lines_do_not_depend_on_where_chunks_end(text, size):
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    assert [line for lines in split_lines(chunks, "a") for line in lines] == list(io.StringIO(text, newline=""))


@pytest.mark.parametrize("size", [7, 8, 23])
def test_an_array_does_not_depend_on_where_chunks_end(tmp_path, monkeypatch, size):
    monkeypatch.setattr("rowmill.runner.inputs.readers.text._CHUNK_BYTES", size)
    rows = [{"text": 'é\\"' * n, "n": [10**n, None, 1.5e-9], "ok": n % 2 == 0} for n in range(12)]
    assert read(written(tmp_path, "a.json", json.dumps(rows, indent=1)))[0] == rows
    assert read(written(tmp_path, "a.json", '["a", 1234567890, "b"]'))[0] == [{"text": "a"}, "bad_json", {"text": "b"}]


def test_cells_of_a_sheet_keep_their_types(tmp_path):
    row = {"text": "007\r\n=", "n": 7, "x": 1.5, "ok": True, "day": date(2024, 1, 2), "at": datetime(2024, 1, 2, 3, 4)}
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, [*row, "sum"])
        sheet.write_row(1, 0, list(row.values())[:4])
        sheet.write(1, 4, row["day"], book.add_format({"num_format": "dd.mm.yyyy"}))
        sheet.write(1, 5, row["at"], book.add_format({"num_format": "yyyy-mm-dd hh:mm"}))
        sheet.write_formula(1, 6, "=B2+1", value=8)
    values, table = read(tmp_path / "a.xlsx")
    assert values == table.to_pylist() == [row | {"sum": 8}]


def test_hive_partitions_become_columns(tmp_path):
    source = pa.table({"q": ["a", "b", "c"], "year": [2024, 2025, None], "place": ["01", "a/b c", "x"]})
    ds.write_dataset(
        source, tmp_path / "top=1", format="parquet", partitioning=["year", "place"], partitioning_flavor="hive"
    )
    for uri in ("top=1", "top=1/*/*/*.parquet"):
        assert read(tmp_path / uri) == (source.to_pylist(), source)


def test_a_header_row_among_no_break_spaces(tmp_path):
    with pytest.raises(JobError, match="blank from line 3 on"):
        read(written(tmp_path, "a.csv", "a,b\n1,2\n\xa0\xa0"), header_row=3)


def test_files_whose_columns_differ(tmp_path):
    for name, table in {"a": {"n": pa.array([1], pa.int8())}, "b": {"N": [300], "more": ["x"]}}.items():
        pq.write_table(pa.table(table), tmp_path / f"{name}.parquet")
    assert read(tmp_path)[1].to_pydict() == {"n": [1, 300], "more": [None, "x"]}
    pq.write_table(pa.table({"n": ["text"]}), tmp_path / "c.parquet")
    with pytest.raises(JobError, match=r"c\.parquet: its columns do not fit.*'n' is string"):
        read(tmp_path)


LONG = "x" * (3 << 20)
TOO_LARGE = {
    "a.jsonl": lambda: json.dumps({"q": LONG}),
    "a.json": lambda: json.dumps([{"q": LONG}]),
    "a.csv": lambda: 'q\n"' + "x\n" * (1 << 20),
    "a.txt": lambda: LONG,
    "a.parquet": lambda: saved(lambda stream: pq.write_table(pa.table({"q": [LONG]}), stream)),
    "a.arrow": lambda: saved(lambda stream: pyarrow.feather.write_feather(pa.table({"q": [LONG]}), stream)),
    "a.xlsx": lambda: zipped(**{"xl/sharedStrings.xml": f"<t>{LONG}</t>"}),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_the_limit_for_a_row(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "ROW_BYTES", 1 << 20)
    with pytest.raises(JobError, match="larger than the limit of 1 MiB"):
        read(written(tmp_path, name, TOO_LARGE[name]()))


def test_the_limit_for_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 8 << 20)
    # The first line would refuse the file, so it is not parsed before it is measured.
    for name, data in {"a.csv.gz": gzip.compress(b"q,q" + b"\n" * (9 << 20)), "a.xlsx": zipped(a=LONG * 3)}.items():
        with pytest.raises(JobError, match="decompresses to over 8 MiB"):
            read(written(tmp_path, name, data))


def test_guesses_and_odd_rows_are_logged(tmp_path, log):
    read(written(tmp_path, "a.csv", "Prices\n\nq,n,x\n,(kg),\na,1,b\nTotal,1,\n"))
    assert [re.search(r"header|units|totals", line.rpartition(".csv")[2])[0] for line in log] == [
        "header",
        "units",
        "totals",
    ]


@pytest.mark.parametrize(("name", "start"), [("a.csv", "q\n"), ("a.jsonl", '{"q": ['), ("a.json", '[{"q": [')])
def test_the_limit_for_values(tmp_path, name, start):
    with pytest.raises(JobError, match="values for a row"):
        read(written(tmp_path, name, start + "0," * 3_000_000 + "0]}\n"))


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", 'q\n"a\n```\nb"\n'), ("a.jsonl", '{"q": "a\\n```\\nb"}\n'), ("a.json", '[{"q": "a\\n```\\nb"}]\n')],
)
def test_a_file_copied_with_its_code_fence(tmp_path, name, text):
    assert read(written(tmp_path, name, f"```{name[2:]}\n{text}```\n"))[0] == [{"q": "a\n```\nb"}]


@pytest.mark.parametrize("comment", ["// exported\r\n# by hand\n", "/* two\nlines */ "])
@pytest.mark.parametrize(("name", "rows"), [("a.json", '[{"q": "# a"}]'), ("a.jsonl", '{"q": "# a"}\n')])
def test_comments_before_json_are_skipped(tmp_path, comment, name, rows):
    assert read(written(tmp_path, name, comment + rows))[0] == [{"q": "# a"}]


@pytest.mark.parametrize(
    ("kind", "text"),
    [("csv", CLEAN * 2000), ("json", LINES * 2000), ("text", LINES * 2000)],
    ids=["csv", "json", "text"],
)
def test_a_half_read_file_is_let_go_without_a_collection(kind, text):
    """A worker leaves its file at the end of each shard, and seldom collects."""
    reader = READERS[kind](Input(uri="rows"), ColumnNames([]))  # First, since pydantic may copy this frame's locals.
    batches = reader.read(stream := io.BytesIO(text.encode()), "rows", ["q"])
    gc.disable()
    try:
        assert len(next(batches)) < text.count("\n") - 1
        alive = weakref.ref(stream)
        del stream, batches
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("text", ["café", "It’s naïve", "perché così", "5 € each"])  # noqa: RUF001
@pytest.mark.parametrize("bad", [b"caf\xe9", b"\xff", b"cut \xc3"])
def test_a_bad_byte_among_utf8_garbles_no_accent(tmp_path, text, bad):
    assert read(written(tmp_path, "a.txt", bad + f"\n{text}\n".encode()))[0] == ["bad_encoding", {"text": text}]


def test_a_byte_order_mark_outweighs_bad_bytes(tmp_path):
    rows = read(written(tmp_path, "a.csv", b"\xef\xbb\xbfq\nplain\nun caf\xe9\nun th\xe9\n"))[0]
    assert rows == [{"q": "plain"}, "bad_encoding", "bad_encoding"]


@pytest.mark.parametrize("item", ["Green tea", "Café crème"])
@pytest.mark.parametrize("value", ["£5.00", "€5.00", "±0.5", "5°C", "5 m²", "5 µg", "3×4"])  # noqa: RUF001
def test_a_table_of_signs_in_windows_1252(tmp_path, item, value):
    path = written(tmp_path, "a.csv", ("item,net,gross\n" + f"{item},{value},{value}\n" * 50).encode("cp1252"))
    assert read(path)[0] == [{"item": item, "net": value, "gross": value}] * 50


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("start", ["", "a"])
def test_utf16_with_characters_of_four_bytes_throughout(tmp_path, encoding, start):
    lines = [start + "so good 😊 and 😊"] + ["very nice 😊 yes 😊"] * 30_000
    assert [row["text"] for row in read(written(tmp_path, "a.txt", "\n".join(lines).encode(encoding)))[0]] == lines


def test_comments_above_a_header_whose_columns_the_job_does_not_name(tmp_path):
    assert read(written(tmp_path, "a.csv", "# Exported: today\n# Source: shop\n" + CLEAN))[0] == ROWS
    with pytest.raises(JobError, match="put quotes around cells"):
        read(written(tmp_path, "b.csv", "# of people\nHello, world\nOne, two\n"))
