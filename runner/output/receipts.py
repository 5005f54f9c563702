"""A part's receipts: which paid replies its rows hold, what each has cost, and whether `out_cost` shows that here.

Equal rows, reuse and a batch's stored replies put one reply into many rows, and its id goes along. Only one of those
rows is charged for it. The others keep the cost in their receipts, for when that row has gone.
"""

import base64
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowmill.runner.output.key_index import key_hashes
from rowmill.schemas.stored import PartFooter

# `row` is a position in the part. A row that is merged from attempts has a receipt for each of them.
RECEIPT = np.dtype([("row", "<i4"), ("reply_id", "<i8"), ("cost", "<f8"), ("is_charged", "?")])


def packed(receipts: list[np.ndarray]) -> str:
    """Receipts as a footer stores them, in the order of their rows."""
    joined = np.concatenate([np.empty(0, RECEIPT), *receipts])
    data = joined[np.argsort(joined["row"], kind="stable")].tobytes()
    return base64.b64encode(zlib.compress(data)).decode() if data else ""


def receipts_in(footer: PartFooter) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(footer.receipts)) if footer.receipts else b"", RECEIPT)


def take_receipts(results: pa.Table, first_row: int = 0) -> tuple[pa.Table, np.ndarray]:
    """The results without their column `reply_id`, and a receipt for each that has a cost."""
    if "reply_id" not in results.column_names:
        return results, np.empty(0, RECEIPT)
    rows = np.flatnonzero(results["cost"].is_valid().to_numpy())
    receipts = np.empty(len(rows), RECEIPT)
    receipts["row"], receipts["is_charged"] = rows + first_row, True
    for name in ("reply_id", "cost"):
        receipts[name] = results[name].take(rows).to_numpy()
    return results.drop_columns("reply_id"), receipts


def with_receipts(results: pa.Table, receipts: np.ndarray, first_row: int = 0) -> pa.Table:
    """Some of a part's results with `reply_id`, and with the whole cost also where another row is charged for it."""
    at = pc.index_in(np.arange(first_row, first_row + len(results)), pa.array(receipts["row"], pa.int64()))
    costs = pc.coalesce(pc.take(receipts["cost"], at), results["cost"])
    # In a part without receipts, a key stands for its reply.
    ids = pc.take(receipts["reply_id"], at) if len(receipts) else pa.array(key_hashes(results["key"].to_pylist()))
    return results.set_column(results.column_names.index("cost"), "cost", costs).append_column("reply_id", ids)
