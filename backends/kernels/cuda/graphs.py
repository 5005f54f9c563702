"""A CUDA graph for each of a few sizes of step, so that the host launches a whole step at once."""

from collections.abc import Callable

from loguru import logger

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.memory import if_it_fits

_SMALLEST = 64
# Up to this many tokens, as in decoding, the fastest tile changes often, so the sizes are close together.
_FINE_STEPS_UP_TO = 1024


def step_sizes(max_tokens: int) -> list[int]:
    """64, 128, 192, 256, then each multiple of 128 up to 1,024, then 1,536, 2,048, 3,072, 4,096 and so on."""
    fine = [_SMALLEST, 3 * _SMALLEST, *range(2 * _SMALLEST, _FINE_STEPS_UP_TO + 1, 2 * _SMALLEST)]
    coarse = [
        _FINE_STEPS_UP_TO * (factor << power) // 2 for power in range(max_tokens.bit_length()) for factor in (3, 4)
    ]
    return [*sorted(size for size in fine + coarse if size < max_tokens), -(-max_tokens // _SMALLEST) * _SMALLEST]


class Graphs:
    """Captures a CUDA graph the first time that each size is used, and replays it afterwards."""

    def __init__(self, gpu: Gpu, max_tokens: int, enabled: bool) -> None:
        self._gpu, self.enabled, self.sizes = gpu, enabled, step_sizes(max_tokens)
        self._captured: dict[int, Callable[[], Rows]] = {}

    def run(self, tokens: int, work: Callable[[int], Rows]) -> Rows:
        """Run `work(size)` for the smallest size that holds `tokens`. Its first run compiles the kernels."""
        size = next(size for size in self.sizes if size >= tokens)
        if replay := self._captured.get(size):
            return replay()
        result = work(size)
        if self.enabled and (replay := if_it_fits(lambda: self._gpu.capture(lambda: work(size)))):
            self._captured[size] = replay
        elif self.enabled:
            logger.warning("There is no memory for CUDA graphs, so steps run without them, more slowly")
            self.enabled = False
        return result

    def forget(self) -> None:
        self._captured.clear()
        self._gpu.forget_graphs()
