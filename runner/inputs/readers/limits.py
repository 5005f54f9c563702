"""Size limits far above any real input, which refuse a file before it can fill the memory."""

from rowmill.schemas.errors import JobError

ROW_BYTES = 64 << 20
# Values are limited too, since a parsed one takes many times its bytes.
ROW_VALUES = 1 << 20
# Parquet readers refuse schemas that are much deeper.
MAX_DEPTH = 32
# A compressed file may expand to this many bytes or by this factor, whichever is more.
FREE_EXPANSION_BYTES, MAX_EXPANSION = 512 << 20, 200


def row_too_large(name: str, where: str) -> JobError:
    return JobError(
        f"{name}: {where} is larger than the limit of {ROW_BYTES >> 20} MiB for a row. "
        "Shorten or split it, and check input.format."
    )


def check_values(text: str, separators: str, name: str, line: int) -> None:
    if len(text) > ROW_VALUES and sum(map(text.count, separators)) > ROW_VALUES:
        raise JobError(f"{name}: line {line:,} has more than the limit of {ROW_VALUES:,} values for a row. Split it.")


def check_expansion(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise JobError(
            f"{name}: it decompresses to over {FREE_EXPANSION_BYTES >> 20} MiB and over {MAX_EXPANSION} times its "
            "size, which is the limit. If it is real data, store it as a plain file or as Parquet."
        )
