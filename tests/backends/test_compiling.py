import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from rowmill.backends.kernels.cpu.compiling import subroutine
from rowmill.backends.kernels.cpu.threads import next_task, on_threads

FIRST_JOB = """
from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.kernels.cpu import ahead, attention, cache, kernels, linear, outputs, sampler
from rowmill.backends.model.decoders.random_weights import RandomWeights
from rowmill.backends.torch.verdicts import TYPICAL, miniature

with ahead.compiling_ahead("generate", samples=False, threads=2):
    pass
decoder = PackedDecoder(RandomWeights(miniature(TYPICAL), "float32"), kernels.CpuKernels())
decoder.alone([0, 1, 2], 2)
outputs.compile_sampler("generate", samples=False)
for each in (attention._attend, attention.plan_tiles, cache.rotate_and_store, sampler._draw_all, linear._multiply):
    print(each.__name__, len(each.stats.cache_hits), len(each.stats.cache_misses))
"""


def test_a_first_job_takes_what_the_other_process_compiled(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", FIRST_JOB], env=environment, capture_output=True, text=True)
    loaded = ["_attend 1 0", "plan_tiles 1 0", "rotate_and_store 1 0", "_draw_all 1 0"]
    assert done.stdout.splitlines() == [*loaded, "_multiply 0 1"], done.stderr
    assert "Compiling the kernels of linear" in done.stderr


@subroutine
def fill(sizes, out, counter):
    task = next_task(counter)
    while task < len(sizes):
        out[task] += np.ones(sizes[task]).sum()
        task = next_task(counter)


@numba.njit
def run(sizes, threads):
    out = np.zeros(len(sizes))
    on_threads(threads, fill, (sizes, out, np.zeros(1, np.int64)))
    return out


def test_each_task_runs_once_and_a_threads_failure_is_raised():
    sizes, threads = np.arange(500), numba.get_num_threads()
    assert run(sizes, threads).tolist() == sizes.tolist()
    with pytest.raises(MemoryError, match="could not get memory"):
        run(np.array([1, 2**55, 1]), threads)
