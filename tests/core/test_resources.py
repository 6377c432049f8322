import pickle

import numpy as np
import pytest

from mijax.core import execution

MEBIBYTE = 1 << 20


@pytest.mark.parametrize(
    ("groups", "mounts", "files"),
    [
        pytest.param(
            "0::/slurm/job_7/step_0",
            ["/ {} rw - cgroup2 cgroup2 rw"],
            {
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/memory.max": 64 * MEBIBYTE,
                "slurm/memory.max": 128 * MEBIBYTE,
                "slurm/job_7/step_0/cpu.max": "max 100000",
                "slurm/job_7/cpu.max": "50000 100000",
            },
            id="v2 nested",
        ),
        pytest.param(
            "4:memory:/slurm/job_7\n3:cpu,cpuacct:/other\n0::/",
            [
                "/ {}/memory rw shared:1 - cgroup cgroup rw,memory",
                "/ {}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
            ],
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slurm/job_7/memory.limit_in_bytes": 64 * MEBIBYTE,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "cpu/other/cpu.cfs_quota_us": 50000,
                "cpu/other/cpu.cfs_period_us": 100000,
            },
            id="v1",
        ),
        pytest.param(
            "0::/docker/abc",
            ["/docker/abc {} rw - cgroup2 cgroup2 rw"],
            {"memory.max": 64 * MEBIBYTE, "cpu.max": "50000 100000"},
            id="container",
        ),
    ],
)
def test_limits_come_from_cgroup(tmp_path, monkeypatch, groups, mounts, files):
    mountinfo = "\n".join("30 20 0:26 " + mount.format(tmp_path) for mount in mounts)
    for name, content in {**files, "cgroup": groups, "mountinfo": mountinfo}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(execution, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(execution, "_get_cached_cpu_quota", execution.get_cpu_quota)
    assert (execution.get_result_memory_limit(), execution.get_cpu_quota()) == (32 * MEBIBYTE, 0.5)
    assert execution.count_usable_cores() == 1


def test_jit_kernel_drops_only_unknown_compiler_option(monkeypatch):
    known = execution._select_accepted_options(tuple(execution.KERNEL_OPTIONS.items()))
    monkeypatch.setitem(execution.KERNEL_OPTIONS, "xla_removed_option", True)
    kernel = execution.jit_kernel(pow, static_argnums=1)
    assert kernel(np.float32(3), 2) == pickle.loads(pickle.dumps(kernel))(np.float32(3), 2) == 9
    assert known and execution._select_accepted_options(tuple(execution.KERNEL_OPTIONS.items())) == known
