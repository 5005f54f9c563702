"""A worker whose GPU runs no kernel and answers at once. All else is the real CUDA engine. Run as a module."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rowmill.backends.kernels.cuda import device
from rowmill.runner.executors import replica


class InstantGpu(device.Interpreter):
    def launch(self, *arguments: Any, **options: Any) -> None:
        pass

    def empty(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Logits are not read, so they take no memory."""
        if dtype == torch.float32:
            return torch.empty(1, dtype=dtype).expand(shape)
        return torch.empty(shape, dtype=dtype)

    def download(self, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
        """Each draw has another token, with the log-probability 0."""
        results = np.zeros(tensor.shape, np.int32)
        results[0] = np.arange(len(results[0]))
        return lambda: results

    def free_memory(self) -> int:
        return 2**40


if __name__ == "__main__":
    device.Interpreter = InstantGpu
    replica.main()
