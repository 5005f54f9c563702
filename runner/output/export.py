"""`rowmill export`: a finished table as one file, written whole or not at all."""

import base64
import csv
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from loguru import logger

from rowmill.backends.filesystems import open_filesystem, storage_error
from rowmill.backends.model.sources import served_name
from rowmill.runner.output.chats import for_templates
from rowmill.runner.output.folder import MATRIX_RESULTS, OutputFolder
from rowmill.runner.output.matrix_rows import MatrixRows, is_matrix
from rowmill.runner.output.results import Results
from rowmill.runner.output.rows import GradedTable, advice_without_metrics, finished, matrix_results, narrowed
from rowmill.runner.prompts.messages import holds_chats
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.retries import retried

_EXTENSIONS = {".parquet": "parquet", ".csv": "csv", ".xlsx": "xlsx", ".jsonl": "jsonl", ".ndjson": "jsonl"}
# A sign makes a formula too, but it can do harm only with a call, a link or a cell's address in it. "- item" and "-5"
# are left alone.
_SIGN = re.compile(r"\s*([-+@=])")
_CALL_OR_ADDRESS = re.compile(r"\w\(|(?<![\w.])\$?[A-Za-z]{1,3}\$?[0-9]{1,7}(?![\w.])")
_ITEM_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_SHEET_ROWS, _CELL_CHARACTERS, _EXACT_BELOW = (1 << 20) - 1, 32767, 10**15


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    # By default the file's extension decides.
    form: str | None = None
    verbatim: bool = False
    # Each is a name, or NEW=OLD.
    columns: Sequence[str] = ()
    where: str | None = None
    # Of a matrix: its combinations' rows, and not its results.
    rows: bool = False


class _Source(NamedTuple):
    """Rows to export, in at least one table."""

    tables: Iterator[pa.Table]
    # None for the results of a matrix.
    results: Results | None
    # The columns of a matrix's keys.
    keys: Sequence[str] = ()


def export(uri: str, file: str, options: ExportOptions) -> int:
    """Write the table of the folder `uri` to `file`, and return the number of rows."""
    folder, count, form, columns = OutputFolder(uri), 0, options.form, options.columns
    sources = _sources(folder, options.rows)
    stored = [source.results for source in sources if source.results]
    is_batch = bool(stored) and all(results.job.input.format == "openai_batch" for results in stored)
    if form is None:
        form = _EXTENSIONS.get(Path(file).suffix.lower())
        form = "openai_batch" if is_batch and form == "jsonl" else form
    if form is None:
        raise JobError(
            f"{file}: its extension names no format. Add --format parquet, csv, xlsx, jsonl or openai_batch."
        )
    if form == "openai_batch" and not is_batch:
        raise JobError("--format: openai_batch needs a job with input.format: openai_batch. Use jsonl.")
    if options.verbatim and form not in ("csv", "jsonl"):
        raise JobError("--verbatim: it applies to csv and jsonl; the other formats change no text. Remove it.")
    if columns and form == "openai_batch":
        raise JobError("--columns: a batch file's replies have a fixed form. Remove it, or add --format jsonl.")
    filesystem, path = open_filesystem("FILE", file, {})
    target, local = filesystem.unstrip_protocol(path), "file" in filesystem.protocol
    overview = folder.overview()
    inner = [f"{member.name}/" for member in overview.members] + [MATRIX_RESULTS] if overview else ["data/"]
    if target.startswith(tuple(f"{folder.uri}/{name}" for name in (*inner, "_"))):
        raise JobError(f"{file}: that place belongs to the table. Choose another.")
    if {target, path} & {stamp.path for results in stored for stamp in results.plan.inputs}:
        raise JobError(f"{file}: it is the job's input. Choose another name.")
    write = _WRITERS[f"verbatim {form}" if options.verbatim else form]

    def chosen(source: _Source) -> Iterator[pa.Table]:
        nonlocal count
        for table in narrowed(source.tables, (), options.where, "--"):
            count += len(table)
            yield _with_columns(table, columns) if columns else table

    try:
        if local:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".rowmill-", dir=Path(path).parent if local else None) as scratch:
            write([source._replace(tables=chosen(source)) for source in sources], draft := Path(scratch, "export"))
            draft.replace(path) if local else retried(lambda: filesystem.put_file(str(draft), path))
    except OSError as error:
        raise storage_error("FILE", f"write {file}", error) from None
    return count


def _sources(folder: OutputFolder, of_combinations: bool) -> list[_Source]:
    """The folder's rows. Several sources have the same columns."""
    if of_combinations:
        if not is_matrix(folder):
            finished(folder)
            raise JobError(f"--rows: it is for a matrix, and {folder.name} holds none. Remove it.")
        rows = MatrixRows(folder)
        return [_Source(rows.tables_of(at), results, list(rows.keys)) for at, results in enumerate(rows.combinations)]
    if (table := matrix_results(folder)) is not None:
        if not table:
            logger.warning("{}", advice_without_metrics(folder))
        return [_Source(iter([table]), None)]

    def graded(results: Results) -> Iterator[pa.Table]:
        yield from GradedTable(results).tables()  # Nothing is graded before the options have been checked.

    return [_Source(graded(results := finished(folder)), results)]


def _with_columns(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """The columns that `--columns` names, under their new names."""
    origins: dict[str, str] = {}
    for column in columns:
        new, _, old = (column, "", column) if column in table.column_names else column.partition("=")
        new, old = new.strip() or column, old.strip() or column
        if origins.setdefault(new, old) != old:
            raise JobError(f"--columns: two columns would be called {new!r}. Rename one, as in NEW={old}.")
    table = next(narrowed([table], list(origins.values()), None, "--"))
    return table.select(list(origins.values())).rename_columns(list(origins))


def _with_schema(sources: list[_Source]) -> tuple[pa.Schema, Iterator[pa.Table]]:
    tables = (table for source in sources for table in source.tables)
    first = next(tables)
    return first.schema, chain([first], tables)


def _rows(tables: Iterable[pa.Table]) -> Iterator[dict[str, Any]]:
    for table in tables:
        values = [_values(name, table[name]) for name in table.column_names]
        yield from (dict(zip(table.column_names, row, strict=True)) for row in zip(*values, strict=True))


def _values(name: str, column: pa.ChunkedArray) -> list[Any]:
    try:
        return column.to_pylist()
    except (OverflowError, ValueError):
        pass  # Some timestamps lie outside Python's range, or are finer than it.
    try:
        return column.cast(_times_as_text(column.type)).to_pylist()
    except (OverflowError, ValueError, pa.ArrowException):
        raise JobError(f"The column {name!r} cannot be written as text. Name the others in --columns.") from None


def _times_as_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_times_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_times_as_text(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) else kind


def _plain(value: Any) -> Any:
    """A value as JSON can hold it."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _cell(value: Any) -> Any:
    value = _plain(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _write_lines(rows: Iterator[dict[str, Any]], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            # Many readers take these for line ends.
            line = json.dumps(_plain(row), ensure_ascii=False)
            file.write(re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line) + "\n")


def _write_jsonl(sources: list[_Source], path: Path, verbatim: bool = False) -> None:
    schema, tables = _with_schema(sources)
    chats = [field.name for field in schema if holds_chats(field.type)]
    rows = (row | {name: for_templates(row[name], verbatim) for name in chats if row[name]} for row in _rows(tables))
    _write_lines(rows, path)


def _write_parquet(sources: list[_Source], path: Path) -> None:
    schema, tables = _with_schema(sources)
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for table in filter(None, tables):
            writer.write_table(table)


def _batch_lines(tables: Iterator[pa.Table], results: Results | None, keys: Sequence[str]) -> Iterator[dict[str, Any]]:
    assert results is not None
    prefix, plan, job = results.job.output.prefix, results.plan, results.job
    if not plan.input_rows:
        return
    needed = [*keys, "custom_id", *(prefix + name for name in ("row", "key", "error", "response"))]
    for row in _rows(table.select(needed) for table in tables):
        name = digest(row["custom_id"], row[f"{prefix}row"], row[f"{prefix}key"])
        line = {"id": f"batch_req_{name}", "custom_id": row["custom_id"], "response": None, "error": None}
        line |= {key: row[key] for key in keys}
        if error := row[f"{prefix}error"]:
            yield line | {"error": dict(zip(("code", "message"), error.split(": ", 1), strict=True))}
            continue
        body = json.loads(row[f"{prefix}response"]) | {"model": served_name(job)}
        if body["object"] == "response":
            body = {"id": f"resp_{name}", "created_at": int(plan.clock.timestamp())} | body
            body["output"] = [
                {"id": f"{_ITEM_PREFIXES[item['type']]}_{name}{at or ''}"} | item
                for at, item in enumerate(body["output"])
            ]
        elif body["object"] != "list":
            kind = "chatcmpl" if body["object"] == "chat.completion" else "cmpl"
            body = {"id": f"{kind}-{name}", "created": int(plan.clock.timestamp())} | body
        yield line | {"response": {"status_code": 200, "request_id": f"req_{name}", "body": body}}


def _is_formula(text: str) -> bool:
    if not (sign := _SIGN.match(text)):
        return False
    return sign[1] == "=" or "!" in text.partition("|")[2] or bool(_CALL_OR_ADDRESS.search(text))


def _write_csv(sources: list[_Source], path: Path, verbatim: bool = False) -> None:
    (schema, tables), marked = _with_schema(sources), 0

    def guarded(cell: Any) -> Any:
        nonlocal marked
        if verbatim or not (isinstance(cell, str) and _is_formula(cell)):
            return cell
        marked += 1
        return f"'{cell}"

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(guarded, schema.names))
        writer.writerows([guarded(_cell(value)) for value in row.values()] for row in _rows(tables))
    if marked:
        logger.warning(
            "{:,} cells that a spreadsheet would run as formulas now start with '; --verbatim leaves them", marked
        )


def _write_xlsx(sources: list[_Source], path: Path) -> None:
    from xlsxwriter import Workbook

    schema, tables = _with_schema(sources)
    with Workbook(str(path), {"constant_memory": True, "tmpdir": str(path.parent), "use_zip64": True}) as book:
        sheet, names = book.add_worksheet("results"), schema.names
        sheet.freeze_panes(1, 0)
        for line, values in enumerate(chain([names], (row.values() for row in _rows(tables)))):
            if line > _SHEET_ROWS:
                raise JobError(f"A sheet holds {_SHEET_ROWS:,} rows, and the table has more. Use csv or jsonl.")
            for column, cell in enumerate(map(_cell, values)):
                if isinstance(cell, bool):
                    sheet.write_boolean(line, column, cell)
                elif isinstance(cell, float) or (isinstance(cell, int) and abs(cell) < _EXACT_BELOW):
                    sheet.write_number(line, column, cell)
                elif len(text := "" if cell is None else str(cell)) > _CELL_CHARACTERS:
                    raise JobError(
                        f"Row {line - 1} (from 0) has {len(text):,} characters in {names[column]!r}, and a cell holds "
                        f"{_CELL_CHARACTERS:,}. Use csv or jsonl."
                    )
                elif text.startswith("<r>") and text.endswith("</r>"):
                    # XlsxWriter would take it for its own markup.
                    sheet.write_rich_string(line, column, text[0], text[1], text[2:])
                elif cell is not None:
                    sheet.write_string(line, column, text)


_WRITERS: dict[str, Callable[[list[_Source], Path], None]] = {
    "parquet": _write_parquet,
    "csv": _write_csv,
    "verbatim csv": partial(_write_csv, verbatim=True),
    "xlsx": _write_xlsx,
    "jsonl": _write_jsonl,
    "verbatim jsonl": partial(_write_jsonl, verbatim=True),
    "openai_batch": lambda sources, path: _write_lines(chain.from_iterable(starmap(_batch_lines, sources)), path),
}
