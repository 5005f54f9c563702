"""The arithmetic of a packed model's matrix products."""

from enum import StrEnum


class WeightFormat(StrEnum):
    # That of the route's `dtype`.
    FLOAT = "float"
    # On a CPU. Both keep the cache in int16.
    INT16 = "int16"
    INT8 = "int8"
    # On a GPU: for all weights that can take it, or for those that the checkpoint stores so.
    FP8 = "FP8"
    STORED_FP8 = "stored FP8"

    @property
    def is_integer(self) -> bool:
        return self in (WeightFormat.INT16, WeightFormat.INT8)

    @property
    def is_fp8(self) -> bool:
        return self in (WeightFormat.FP8, WeightFormat.STORED_FP8)
