"""Limits anywhere above a process's own control group, on trees that the tests lay out."""

import os
from types import SimpleNamespace

import psutil
import pytest

from zerofit.launcher import cgroups, memory, resources

NO_LIMIT = 9223372036854771712


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """`groups` has, by folder below the mount point, a memory limit, a usage, and a quota in cores."""
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=9000, available=8000))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def write(version, own, groups, root="/", hidden_limit=NO_LIMIT):
        trees = [""] if version == 2 else ["memory", "cpu,cpuacct", "cpuset"]
        kind = "cgroup2" if version == 2 else "cgroup"
        (tmp_path / "cgroup").write_text("".join(f"{at}:{tree}:{own}\n" for at, tree in enumerate(trees)))
        mounts = (f"3 2 0:1 {root} {tmp_path}/a\\040b/{tree} rw shared:1 - {kind} cgroup rw,{tree}\n" for tree in trees)
        (tmp_path / "mountinfo").write_text("2 1 8:1 / / rw - ext4 /dev/sda rw\n" + "".join(mounts))
        for group, (limit, usage, cores) in groups.items():
            files = {
                f"{group}/memory.max": limit or "max",
                f"{group}/memory.current": usage,
                f"{group}/memory.stat": "anon 1\nactive_file 60\ninactive_file 40",
                f"{group}/cpu.max": f"{int(cores * 1000) if cores else 'max'} 1000",
            }
            if version == 1:
                statistics = f"total_active_file 60\ntotal_inactive_file 40\nhierarchical_memory_limit {hidden_limit}"
                files = {
                    f"memory/{group}/memory.limit_in_bytes": limit or NO_LIMIT,
                    f"memory/{group}/memory.usage_in_bytes": usage,
                    f"memory/{group}/memory.stat": f"active_file 0\ninactive_file 0\n{statistics}",
                    f"cpu,cpuacct/{group}/cpu.cfs_quota_us": int(cores * 1000) if cores else -1,
                    f"cpu,cpuacct/{group}/cpu.cfs_period_us": 1000,
                }
            for name, text in files.items():
                (path := tmp_path / "a b" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{text}\n")
        return memory.total_host_bytes(), memory.free_host_bytes(), resources.usable_cores()

    return write


FREE = (None, 200, None)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("own", "root", "groups", "expected"),
    [
        ("/", "/", {".": (900, 500, 2.5)}, (900, 500, 3)),
        ("/job/step/task", "/", {"job": (900, 500, 4), "job/step": FREE, "job/step/task": FREE}, (900, 500, 4)),
        ("/job/step", "/", {"job": (900, 800, 8), "job/step": (700, 200, 2)}, (700, 200, 2)),
        ("/docker/a/job", "/docker/a", {".": (900, 500, 4), "job": (600, 400, 6)}, (600, 300, 4)),
        ("/job", "/", {"job": FREE, "other": (1, 1, 1)}, (9000, 8000, 64)),
        ("/../other", "/", {".": (900, 500, 4)}, (9000, 8000, 64)),
        ("/job", "/", {"job": (900, 2000, None)}, (900, 0, 64)),
    ],
    ids=["a namespace", "slurm", "a full parent", "a mounted subtree", "no limit", "outside", "over the limit"],
)
def test_the_tightest_limit_counts_and_the_page_cache_does_not(lay_out, version, own, root, groups, expected):
    assert lay_out(version, own, groups, root) == expected


def test_version_1_tells_of_a_limit_above_the_container(lay_out):
    assert lay_out(1, "/pod/a", {".": FREE}, "/pod/a", hidden_limit=900) == (900, 800, 64)


def test_a_system_without_control_groups_has_no_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    assert cgroups.memory_limits() == cgroups.cpu_quotas() == []
