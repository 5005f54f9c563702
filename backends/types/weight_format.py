"""The number formats of a packed model's matrix products. Needs nothing but Python, so kernels can import it."""

from enum import StrEnum


class WeightFormat(StrEnum):
    """How weights are stored and multiplied."""

    # The same type as `ExecutionConfig.dtype`.
    FLOAT = "float"
    # CPU only. Both keep the KV cache in int16.
    INT16 = "int16"
    INT8 = "int8"
    # GPU only: FP8 for every weight that supports it, or just for those that the checkpoint stores in FP8.
    FP8 = "FP8"
    STORED_FP8 = "stored FP8"

    @property
    def is_integer(self) -> bool:
        return self in (WeightFormat.INT16, WeightFormat.INT8)

    @property
    def is_fp8(self) -> bool:
        return self in (WeightFormat.FP8, WeightFormat.STORED_FP8)
