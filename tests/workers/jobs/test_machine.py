import os

import pytest

from gearsweep_workers.jobs import machine
from support.zoos import write

JOB = "slurm/job_1"


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            f"0::/{JOB}/step_0\n",
            {
                f"{JOB}/memory.max": "2000000",
                f"{JOB}/step_0/memory.max": "max",
                "slurm/memory.max": "3000000",
                "slurm/cpu.max": "250000 100000",
                "slurm/job_2/memory.max": "1000",
            },
        ),
        (
            f"5:memory:/{JOB}\n3:cpu,cpuacct:/{JOB}\n1:name=systemd:/other\n",
            {
                f"memory/{JOB}/memory.limit_in_bytes": "2000000",
                f"cpu/{JOB}/cpu.cfs_quota_us": "300000",
                f"cpu/{JOB}/cpu.cfs_period_us": "100000",
                "memory/other/memory.limit_in_bytes": "1000",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limits_are_the_tightest_above_this_process(own, files, tmp_path, monkeypatch):
    for name, text in files.items():
        write(tmp_path / "tree" / name, text)
    monkeypatch.setattr(machine, "_CGROUP", str(tmp_path / "tree"))
    monkeypatch.setattr(machine, "_OWN_GROUPS", str(write(tmp_path / "own", own)))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert (machine.memory_bytes(), machine.cores()) == (2_000_000, 3)
