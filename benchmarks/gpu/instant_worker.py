"""A worker whose GPU runs no kernel and answers at once. All else is the real CUDA engine. Run as a module."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rowmill.backends.kernels.cuda import device
from rowmill.runner.execute import replica

_RANDOM = np.random.default_rng(0)


class InstantGpu(device.Interpreter):
    def __init__(self) -> None:
        super().__init__()
        self.multiprocessors = 132

    def launch(self, *arguments: Any, **options: Any) -> None:
        pass

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Logits and states are not read, so they take no memory."""
        if dtype == torch.float32:
            return torch.ones(1, dtype=dtype).expand(shape)
        return torch.empty(shape, dtype=dtype)

    def download(self, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
        """Each draw has a random token, so that no draft is right, with the log-probability 0."""
        results = np.zeros(tensor.shape, np.int32) if tensor.dtype == torch.int32 else np.ones(tensor.shape, np.float32)
        results[0] = _RANDOM.integers(1, 30_000, len(results[0]))
        return lambda: results

    def free_memory(self) -> int:
        return 2**40


if __name__ == "__main__":
    device.Interpreter = InstantGpu
    replica.main()
