"""On a machine's first job, compiles some of a decoder's kernels in other processes while the weights load.

Numba compiles on one thread. The kernels reach the job through the cache on disk.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numba
import numpy as np
from loguru import logger

from rowmill.backends.kernels.cpu.attention import attend, plan_tiles
from rowmill.backends.kernels.cpu.outputs import compile_sampler
from rowmill.backends.kernels.cpu.page_tiles import BLOCK
from rowmill.backends.kernels.cpu.rowwise import rotary_table
from rowmill.backends.kernels.cpu.simd import aligned_empty
from rowmill.backends.types.weight_format import WeightFormat

_ATTENTION = "attention"


def compile_attention(weights: WeightFormat) -> None:
    """Compile the attention kernels, by calling them with no tokens."""
    qkv, rows, sinks = np.zeros((0, 3 * BLOCK), np.float32), np.zeros((0, 0), np.float32), np.zeros(1, np.float32)
    pool = np.zeros((0, 0), np.int32 if weights.is_integer else np.float32)
    tables, slots = np.zeros((0, 0), np.int64), np.zeros(0, np.int64)
    tiles = plan_tiles(np.zeros(1, np.int64), tables, slots, 1)
    attend(
        qkv, BLOCK, rows, 0.0, rotary_table(rows, 1.0), sinks[:0], slots, tables, slots, tiles, tables, 1.0, 0.0, sinks,
        pool, (0, 1, 0), numba.get_num_threads(),
    )  # fmt: skip


def _cache_is_cold() -> bool:
    """Probe the cache with a small kernel that every job needs. False if there is no cache to write to."""
    aligned_empty(1, 1)
    return bool(aligned_empty.stats.cache_path and aligned_empty.stats.cache_misses)


@contextmanager
def precompiling(task: str, samples: bool, weights: WeightFormat, threads: int) -> Iterator[None]:
    """Compile in the background, and wait on exit. If a process fails, the job compiles those kernels itself."""
    if threads < 2 or plan_tiles.signatures or not _cache_is_cold():
        yield
        return
    logger.info("Compiling the kernels of attention meanwhile")
    command = [sys.executable, "-P", "-m", __name__, str(int(samples)), weights]
    with ExitStack() as stack:
        processes = []
        for kernels in [_ATTENTION, task][: threads - 1]:
            quiet = subprocess.DEVNULL
            processes.append(
                stack.enter_context(subprocess.Popen([*command, kernels], stdin=quiet, stdout=quiet, stderr=quiet))
            )
            stack.callback(processes[-1].kill)
        yield
        if threads == 2:
            compile_sampler(task, samples)
        for process in processes:
            process.wait()


if __name__ == "__main__":
    if sys.argv[3] == _ATTENTION:
        compile_attention(WeightFormat(sys.argv[2]))
    else:
        compile_sampler(sys.argv[3], samples=sys.argv[1] == "1")
