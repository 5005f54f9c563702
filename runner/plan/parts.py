"""How large the parts are, and which of an earlier plan's can stay."""

from collections.abc import Sequence

from rowmill.runner.inputs.splits import InputScan
from rowmill.schemas.stored import FileStamp, Plan

# (up to this many input rows, rows per part)
_PART_SIZES = ((1_000, 64), (10_000, 256), (100_000, 1024), (1_000_000, 4096))
LARGEST_PART = 16384
_MAX_INPUT_BYTES_PER_PART = 128 << 20
# At level `batch`, a part's images are all in memory at once.
MAX_IMAGES_PER_PART = 256
# A growing input keeps its size of parts until a fresh run would choose one this many times as large.
_MAX_GROWTH = 4


def auto_rows_per_part(scan: InputScan, results_per_row: int, earlier: int | None) -> int:
    """`earlier` is the size of the parts that could stay."""
    size = next((size for most, size in _PART_SIZES if scan.rows <= most), LARGEST_PART)
    while size > 1 and size * results_per_row * scan.size > _MAX_INPUT_BYTES_PER_PART * scan.rows:
        size //= 2
    return earlier if earlier and earlier <= size <= _MAX_GROWTH * earlier else size


def unchanged_rows(earlier: Plan, stamps: Sequence[FileStamp], scan: InputScan) -> int:
    """How many of the first rows are what they were, in every column."""
    rows = 0
    for index, (file, stamp, old) in enumerate(zip(scan.files, stamps, earlier.inputs, strict=False)):
        if stamp == old:
            rows += file.rows
            continue
        known = earlier.contents[index].rows if file.continues else 0
        rows += known
        if not file.continues or file.rows > known:
            break
    return min(rows, earlier.input_rows)


def inherited_parts(earlier: Plan, unchanged: int, rows: int) -> dict[str, int]:
    whole = earlier.parts if unchanged == rows == earlier.input_rows else unchanged // earlier.rows_per_part
    counts = {name: min(count, whole) for name, count in (earlier.inherited | {earlier.id: whole}).items()}
    return {name: count for name, count in counts.items() if count}
