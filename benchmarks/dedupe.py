"""The step `dedupe` on 100,000 and 1,000,000 texts, a tenth of them near-copies of an earlier one."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness import ROWMILL, measure, verdict

_VOCABULARY, _SHORTEST, _LONGEST, _TEMPLATE = 50_000, 30, 120, 80
_TARGET_FOUND, _TARGET_GROWTH = 0.95, 12


def texts_of(rows: int, kind: str) -> tuple[pa.Array, np.ndarray]:
    """The texts, and for each the row that it is a copy of, or its own. Words follow Zipf's law.

    A copy has one word in 30 to 60 replaced, so that its similarity is mostly 0.8 to 0.9.
    """
    generator = np.random.default_rng(rows)
    letters = generator.integers(ord("a"), ord("z") + 1, (_VOCABULARY, 6), np.uint8)
    vocabulary = pa.array([word[: 3 + at % 4].tobytes().decode() for at, word in enumerate(letters)])
    words = (_VOCABULARY ** generator.random((rows, _LONGEST), np.float32) - 1).astype(np.int32)
    lengths = generator.integers(_SHORTEST, _LONGEST + 1, rows)
    sources, copies = np.arange(rows), generator.choice(np.arange(1, rows), rows // 10, replace=False)
    if kind == "template":
        words[:, :_TEMPLATE], lengths[:] = words[0, :_TEMPLATE], _TEMPLATE + 20
    if kind == "one_group":
        copies = np.arange(1, rows)
    originals = np.setdiff1d(sources, copies)
    sources[copies] = originals[generator.integers(np.searchsorted(originals, copies))]
    lengths[0] = max(lengths[0], 100)
    words, lengths = words[sources], lengths[sources]
    for edit in range(_LONGEST // _SHORTEST):
        edited = copies[lengths[copies] >= (edit + 1) * _SHORTEST]
        words[edited, generator.integers(lengths[edited])] = generator.integers(_VOCABULARY, size=len(edited))
    flat = vocabulary.take(words[np.arange(_LONGEST) < lengths[:, None]])
    return pc.binary_join(pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), flat), " "), sources


def run(rows: int, kind: str) -> tuple[float, bool]:
    """The command's seconds, and whether only copies were dropped, each for its own original."""
    texts, sources = texts_of(rows, kind)
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"text": texts}), f"{folder}/texts.parquet", row_group_size=100_000)
        job = {"input": {"uri": "texts.parquet"}, "steps": {"unique": {"dedupe": {}}}, "output": {"uri": "out"}}
        Path(folder, "job.yaml").write_text(json.dumps(job))
        started = time.monotonic()
        measured = measure([*ROWMILL, "run", f"{folder}/job.yaml", "--json"])
        seconds, dropped = time.monotonic() - started, pq.read_table(f"{folder}/out/unique/_rowmill/dropped.parquet")
    unrelated = int((sources[dropped["unique_row"]] != sources[dropped["kept_unique_row"]]).sum())
    found, planted = len(dropped) - unrelated, int((sources != np.arange(rows)).sum())
    summary = (
        f"{found:,} of {planted:,} copies found ({found / planted:.2%}), {unrelated} unrelated texts dropped; "
        f"{seconds:.1f} s, {measured.peak_bytes / 1e9:.2f} GB"
    )
    agrees = not unrelated and measured.report["rows"] == rows - len(dropped)
    return seconds, verdict(f"{rows:,} texts", summary, found >= _TARGET_FOUND * planted, agrees)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument(
        "--kind",
        choices=("plain", "template", "one_group"),
        default="plain",
        help="template: all texts share 80 of their 100 words. one_group: all are near-copies of the first",
    )
    options = parser.parse_args()
    (small, first_agrees), (large, second_agrees) = (
        run(rows, options.kind) for rows in (options.rows // 10, options.rows)
    )
    verdict("ten times the texts", f"{large / small:.1f} times the time", large <= _TARGET_GROWTH * small)
    sys.exit(0 if first_agrees and second_agrees else 1)


if __name__ == "__main__":
    main()
