import os
import subprocess
import sys

import numba
import numpy as np

from rowmill.backends.kernels.cpu.compiling import task_loop
from rowmill.backends.kernels.cpu.threads import finish_task, next_task, on_threads, task_counters, wait_for_tasks

FIRST_JOB = """
from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.kernels.cpu import ahead, attention, kernels, linear, outputs, sampler
from rowmill.backends.model.decoders.random_weights import RandomWeights
from rowmill.backends.torch.verdicts import TYPICAL, miniature
from rowmill.backends.types.weight_format import WeightFormat

with ahead.compiling_ahead("generate", samples=False, weights=WeightFormat.INT16, threads=3):
    pass
decoder = PackedDecoder(RandomWeights(miniature(TYPICAL), "float32"), kernels.CpuKernels(WeightFormat.INT16))
decoder.alone([0, 1, 2], 2)
outputs.compile_sampler("generate", samples=False)
for each in (attention.attend, attention.plan_tiles, sampler._draw_all, linear._multiply):
    print(each.__name__, len(each.stats.cache_hits), len(each.stats.cache_misses))
"""


def test_a_first_job_takes_what_the_other_process_compiled(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", FIRST_JOB], env=environment, capture_output=True, text=True)
    loaded = ["attend 1 0", "plan_tiles 1 0", "_draw_all 1 0"]
    assert done.stdout.splitlines() == [*loaded, "_multiply 0 1"], done.stderr
    assert "Compiling the kernels of linear" in done.stderr


@task_loop
def add_then_total(thread, added, totals, counters):
    task = next_task(counters)
    while task < len(added):
        added[task] += task
        finish_task(counters)
        task = next_task(counters)
    wait_for_tasks(counters, len(added))
    for each in added:
        totals[thread] += each


@numba.njit
def run(tasks, threads):
    totals = np.zeros(threads, np.int64)
    on_threads(threads, add_then_total, (np.zeros(tasks, np.int64), totals, task_counters()))
    return totals


def test_each_task_runs_once_and_each_thread_then_sees_them_all():
    numba.set_num_threads(5)
    assert run(50_000, 5).tolist() == [sum(range(50_000))] * 5
