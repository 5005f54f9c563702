import numba
import numpy as np

from rowmill.backends.kernels.cpu.compiling import task_loop
from rowmill.backends.kernels.cpu.threads import finish_task, next_task, on_threads, task_counters, wait_for_tasks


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
