"""FAISS's exact index on two folders of Parquet. Prints the seconds of its search alone, and what it found."""

import json
import sys
import time
from pathlib import Path

import faiss
import numpy as np
import pyarrow.parquet as pq


def unit_vectors(folder: str) -> np.ndarray:
    lists = pq.read_table(folder, columns=["embedding"])["embedding"]
    vectors = np.concatenate([chunk.flatten().to_numpy() for chunk in lists.chunks]).reshape(len(lists), -1)
    faiss.normalize_L2(vectors)
    return vectors


def main() -> None:
    work = json.loads(Path(sys.argv[1]).read_text())
    queries = unit_vectors(work["queries"])
    index = faiss.IndexFlatIP(queries.shape[1])
    index.add(unit_vectors(work["corpus"]))
    started = time.perf_counter()
    _, rows = index.search(queries, work["k"])
    print(json.dumps({"inference_seconds": time.perf_counter() - started, "rows": rows.ravel().tolist()}))


if __name__ == "__main__":
    main()
