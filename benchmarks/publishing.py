"""`output.publish` on a table of 1,000,000 tickets, of which the most recent 1% change on the second night."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness import ROWMILL, measure, verdict

_ROWS, _CHANGED = 1_000_000, 10_000
_TARGET_SHARE, _TARGET_BYTES = 0.1, 2e9
_WORDS = ["order", "parcel", "refund", "late", "login", "card", "twice", "please", "broken", "never", "again", "help"]


def tickets(night: int) -> pa.Table:
    """About 250 bytes a row. On a later night, the changed rows lie anywhere among the newest 4%."""
    generator = np.random.default_rng(0)
    words = pa.array(_WORDS).take(generator.integers(len(_WORDS), size=_ROWS * 32, dtype=np.int8))
    edits = np.zeros(_ROWS, np.int32)
    edits[_ROWS - 1 - generator.choice(4 * _CHANGED, _CHANGED, replace=False)] = night
    columns = {
        "id": np.arange(_ROWS),
        "text": pc.binary_join(pa.ListArray.from_arrays(np.arange(_ROWS + 1) * 32, words), " "),
        "label": pa.array(_WORDS).take(generator.integers(len(_WORDS), size=_ROWS)),
        "scores": pa.ListArray.from_arrays(np.arange(_ROWS + 1) * 8, generator.random(_ROWS * 8, np.float32)),
        "edits": edits,
    }
    return pa.table(columns)


def settings_of(kind: str, folder: Path) -> dict[str, Any]:
    if kind == "delta":
        return {"format": kind, "uri": f"{folder}/delta"}
    catalog = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"{folder}/warehouse"}
    return {"format": kind, "catalog": catalog, "table": "support.tickets"}


def read_back(settings: dict[str, Any]) -> pl.DataFrame:
    if settings["format"] == "delta":
        return pl.read_delta(settings["uri"])
    from pyiceberg.catalog.sql import SqlCatalog

    return pl.scan_iceberg(SqlCatalog("default", **settings["catalog"]).load_table(settings["table"])).collect()


def run(folder: Path, publish: dict[str, Any] | None) -> tuple[dict[str, Any], float, int]:
    """The result's `published`, the command's seconds and its peak memory."""
    job = {
        "input": {"uri": "tickets.parquet"},
        "steps": {"copy": {"sql": "select * from input", "id_column": "id"}},
        "output": {"uri": "out", "publish": publish},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    started = time.monotonic()
    measured = measure([*ROWMILL, "run", f"{folder}/job.yaml", "--json"])
    return measured.report["published"], time.monotonic() - started, measured.peak_bytes


def main() -> None:
    os.environ["POLARS_ICEBERG_PLANNER"] = "pyiceberg"
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for night in (0, 1):
            pq.write_table(rows := tickets(night), folder / "tickets.parquet", row_group_size=100_000)
            # The output is finished first, so that the figures are those of publishing alone.
            run(folder, None)
            for settings in (settings_of(kind, folder) for kind in ("delta", "iceberg")):
                published, seconds, peak = run(folder, settings)
                summary = (
                    "{rows_inserted:,} inserted, {rows_updated:,} updated; {files_removed} files removed and "
                    "{files_added} added, leaving {files}".format(**published)
                )
                is_little = not night or published["files_removed"] < _TARGET_SHARE * published["files"]
                agrees = read_back(settings).sort("id").equals(pl.DataFrame(rows))
                name = f"{settings['format']}, night {night + 1}"
                figures = f"{summary}; {seconds:.1f} s, {peak / 1e6:,.0f} MB"
                results.append(verdict(name, figures, is_little and peak < _TARGET_BYTES, agrees))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
