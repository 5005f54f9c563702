"""The step `nearest` against FAISS's flat index: the best ten of 1,000,000 vectors of 384, for 1,000 queries."""

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import ROWMILL, measure, measure_peer, spread, verdict

_QUERIES, _WIDTH, _K, _BLOCK = 1000, 384, 10, 20_000
_TARGET_RATIO, _TARGET_BYTES = 2.0, 2e9


def block_of(seed: int, count: int, copies: float = 0) -> np.ndarray:
    """Random vectors, of which the share `copies` are one and the same."""
    generator = np.random.default_rng(seed)
    vectors = generator.standard_normal((count, _WIDTH), np.float32)
    vectors[generator.random(count) < copies] = 1
    return vectors


def write_vectors(path: Path, blocks: list[tuple[int, int, float]]) -> None:
    schema, first = pa.schema({"text": pa.string(), "embedding": pa.list_(pa.float32(), _WIDTH)}), 0
    with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
        for vectors in (block_of(*block) for block in blocks):
            texts, first = [f"row {first + at}" for at in range(len(vectors))], first + len(vectors)
            writer.write_batch(
                pa.record_batch([texts, pa.FixedSizeListArray.from_arrays(vectors.ravel(), _WIDTH)], schema)
            )


def brute_force(queries: np.ndarray, blocks: list[tuple[int, int, float]]) -> tuple[np.ndarray, np.ndarray]:
    """The best rows and their cosines, by NumPy in float64."""

    def units(vectors: np.ndarray) -> np.ndarray:
        return (wide := vectors.astype(np.float64)) / np.linalg.norm(wide, axis=1, keepdims=True)

    found, first, queries = [[] for _ in queries], 0, units(queries)
    for block in blocks:
        # Rounding makes ties of equal vectors, whose products may differ in the last bit.
        for best, scores in zip(found, (queries @ units(block_of(*block)).T).round(12), strict=True):
            rows = np.flatnonzero(scores >= np.partition(scores, -_K)[-_K])
            best += [(-scores[row], first + row) for row in rows[np.argsort(-scores[rows], kind="stable")[:_K]]]
        first += block[1]
    scores, rows = np.array([pair for best in found for pair in sorted(best)[:_K]]).T
    return rows.astype(int), -scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--copies", type=float, default=0, help="the share of rows and of queries that are one vector")
    options = parser.parse_args()
    blocks = [(1 + at, min(_BLOCK, options.rows - at), options.copies) for at in range(0, options.rows, _BLOCK)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_vectors(folder / "asked.parquet", [(0, _QUERIES, options.copies)])
        write_vectors(folder / "pieces.parquet", blocks)
        # No text repeats another, so these steps copy the vectors into parts, as `embed` would have written them.
        steps = {name: {"input": {"uri": f"{name}.parquet"}, "dedupe": {}} for name in ("asked", "pieces")}
        steps["top"] = {"nearest": {"queries": "asked", "corpus": "pieces", "k": _K}}
        (folder / "job.yaml").write_text(json.dumps({"steps": steps, "output": {"uri": "out"}}))
        measure(command := [*ROWMILL, "run", f"{folder}/job.yaml", "--json"])
        work = {"queries": f"{folder}/out/asked/data", "corpus": f"{folder}/out/pieces/data", "k": _K}
        seconds, peaks = [], []
        for _ in range(options.rounds):
            shutil.rmtree(folder / "out/top")
            started = time.monotonic()
            ours, between = measure(command), time.monotonic()
            theirs = measure_peer("faiss_flat", work)
            seconds.append((between - started, time.monotonic() - between, theirs.seconds))
            peaks.append((ours.peak_bytes, theirs.peak_bytes))
        table = pq.read_table(folder / "out/top/data")
    rows, scores = brute_force(block_of(0, _QUERIES, options.copies), blocks)
    agrees = table["top_text"].to_pylist() == [f"row {row}" for row in rows]
    agrees &= np.allclose(table["top_score"], scores, rtol=0, atol=2e-12)
    (own, whole, search), (own_peak, their_peak) = np.median(seconds, axis=0), np.max(peaks, axis=0)
    ratios = [[one[0] / one[peer] for one in seconds] for peer in (1, 2)]
    summary = (
        f"{own:.1f} s in {own_peak / 1e9:.2f} GB. FAISS takes {whole:.1f} s in {their_peak / 1e9:.2f} GB, "
        f"{search:.1f} s of them to search, and has {np.mean(rows == theirs.report['rows']):.2%} of NumPy's rows. "
        f"{spread(ratios[0])} of its time, and {spread(ratios[1])} of its search alone"
    )
    on_target = median(ratios[0]) <= _TARGET_RATIO and own_peak < _TARGET_BYTES
    sys.exit(0 if verdict("nearest", summary, on_target, agrees) else 1)


if __name__ == "__main__":
    main()
