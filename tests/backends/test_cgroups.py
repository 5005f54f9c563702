import pytest

from rowmill.backends import cgroups
from rowmill.backends.devices import host_machine
from tests.support.files import written

SLURM = {
    "version 2": (
        "0::/slurm/job_7/step_0/task_0",
        {"slurm/job_7/memory.max": "1000000", "slurm/job_7/step_0/memory.max": "max", "slurm/cpu.max": "50000 100000"},
    ),
    "version 1": (
        "5:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/other",
        {
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "memory/slurm/job_7/memory.limit_in_bytes": "1000000",
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            "cpu/slurm/job_7/cpu.cfs_quota_us": "100000",
            "cpu/slurm/job_7/cpu.cfs_period_us": "100000",
        },
    ),
    "a container": ("0::/", {"memory.max": "1000000", "cpu.max": "100000 100000"}),
}


@pytest.mark.parametrize(("membership", "files"), SLURM.values(), ids=SLURM)
def test_the_limits_of_every_group_above_the_process_count(tmp_path, monkeypatch, membership, files):
    for name, content in files.items():
        written(tmp_path, name, content + "\n")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", written(tmp_path, "own", membership))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert (host_machine(()).memory, host_machine(()).cores) == (1_000_000, 1)


@pytest.mark.parametrize("variable", ["SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"])
def test_slurms_grant_counts_where_nothing_enforces_it(monkeypatch, variable):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv(variable, "1")
    assert host_machine(()).cores == 1
