"""On a machine's first job, other processes compile some of a decoder's kernels while the weights load.

Numba compiles on one thread. What these processes compile reaches the job through the cache on disk.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from loguru import logger

from rowmill.backends.kernels.cpu.attention import attend, plan_tiles
from rowmill.backends.kernels.cpu.cache import BLOCK, rotate_and_store
from rowmill.backends.kernels.cpu.outputs import compile_sampler
from rowmill.backends.kernels.cpu.rowwise import rotary_table
from rowmill.backends.kernels.cpu.simd import aligned_empty

_ATTENTION = "attention"


def compile_attention() -> None:
    """By a call with no tokens."""
    qkv, rows = np.zeros((0, 3, BLOCK), np.float32), np.zeros((0, 0), np.float32)
    cache, slots = np.zeros((1, 1, BLOCK, BLOCK), np.float32), np.zeros(0, np.int64)
    tables = np.zeros((0, 0), np.int64)
    rotate_and_store(qkv, 1, rows, 0.0, rotary_table(rows, 1.0), slots, cache, cache)
    tiles = plan_tiles(np.zeros(1, np.int64), tables, slots, 1)
    attend(qkv, tables, slots, tiles, tables, 1.0, np.float32(0), np.zeros(1, np.float32), cache, cache)


def _cache_is_cold() -> bool:
    """False also where no cache can be written. Every job needs this small kernel."""
    aligned_empty(1, 1)
    return bool(aligned_empty.stats.cache_path and aligned_empty.stats.cache_misses)


@contextmanager
def compiling_ahead(task: str, samples: bool, threads: int) -> Iterator[None]:
    """Waits at its end. If a process fails, the job compiles those kernels itself, and reports what is wrong."""
    if threads < 2 or plan_tiles.signatures or not _cache_is_cold():
        yield
        return
    logger.info("Compiling the kernels of attention and of the sampler meanwhile")
    command = [sys.executable, "-P", "-m", __name__, str(int(samples))]
    with ExitStack() as stack:
        processes = []
        for share in [[_ATTENTION, task]] if threads == 2 else [[_ATTENTION], [task]]:
            quiet = subprocess.DEVNULL
            processes.append(
                stack.enter_context(subprocess.Popen(command + share, stdin=quiet, stdout=quiet, stderr=quiet))
            )
            stack.callback(processes[-1].kill)
        yield
        for process in processes:
            process.wait()


if __name__ == "__main__":
    for name in sys.argv[2:]:
        if name == _ATTENTION:
            compile_attention()
        else:
            compile_sampler(name, samples=sys.argv[1] == "1")
