"""The limits of control groups, on trees of plain files in the kernel's formats."""

from types import SimpleNamespace

import pytest

from specjax.utils import cgroups, system
from specjax.utils.system import free_host_memory, usable_cores

CORES = 64
AVAILABLE = 10_000
UNLIMITED = 2**63 - 4096  # as version 1 writes it


class Host:
    def __init__(self, folder):
        self.folder = folder

    def join(self, *lines):
        (self.folder / "cgroup").write_text("".join(f"{line}\n" for line in lines))

    def mount(self, name, controllers=None, root="/"):
        source = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw"
        point = str(self.folder / name).replace(" ", r"\040")
        with (self.folder / "mountinfo").open("a") as table:
            table.write(f"37 36 0:33 {root} {point} rw,relatime shared:9 - {source}\n")

    def write(self, group, files):
        (self.folder / group).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (self.folder / group / name).write_text(f"{value}\n")


@pytest.fixture
def host(tmp_path, monkeypatch):
    memory = SimpleNamespace(available=AVAILABLE)
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(system.psutil, "cpu_count", lambda logical: CORES)
    monkeypatch.setattr(system.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: range(CORES), raising=False)
    return Host(tmp_path)


@pytest.fixture
def job(host):
    """A task of a Slurm job, under version 2."""
    host.join("0::/slurm/job/task")
    host.mount("v2")
    unlimited = {"cpu.max": "max 100000", "memory.max": "max", "memory.high": "max"}
    for group in ("slurm", "slurm/job", "slurm/job/task"):
        host.write(f"v2/{group}", unlimited | {"memory.current": 100})
    return host


def limits():
    return usable_cores(), free_host_memory()


def test_a_system_without_control_groups(host):
    assert limits() == (CORES, AVAILABLE)


def test_groups_without_limits_and_the_limits_of_other_groups(job):
    job.write("v2/slurm/other", {"cpu.max": "100000 100000", "memory.max": 1})
    assert limits() == (CORES, AVAILABLE)


@pytest.mark.parametrize("group", ["slurm", "slurm/job", "slurm/job/task"])
@pytest.mark.parametrize("name", ["memory.max", "memory.high"])
def test_the_tightest_limit_holds_wherever_it_is(job, group, name):
    for each in ("slurm", "slurm/job", "slurm/job/task"):
        job.write(f"v2/{each}", {"cpu.max": "800000 100000", "memory.max": 5000})
    job.write(f"v2/{group}", {"cpu.max": "175000 50000", name: 900})
    assert limits() == (3, 800)


def test_other_tasks_use_the_jobs_memory_but_its_page_cache_is_free(job):
    stats = "anon 2000\nfile 1700\nshmem 500\nactive_file 700\ninactive_file 500\n"
    stats += "slab_reclaimable 100"
    job.write("v2/slurm/job", {"memory.max": 4000, "memory.current": 3800, "memory.stat": stats})
    job.write("v2/slurm/job/task", {"memory.max": 2000})
    assert free_host_memory() == 1500


def test_a_group_that_is_full_leaves_one_core_and_no_memory(job):
    job.write("v2/slurm/job", {"cpu.max": "50000 100000", "memory.high": 50})
    assert limits() == (1, 0)


def test_the_host_may_have_less_than_the_group_allows(job):
    job.write("v2/slurm/job", {"cpu.max": "9900000 100000", "memory.max": 2 * AVAILABLE})
    assert limits() == (CORES, AVAILABLE)


def test_version_1_beside_an_empty_version_2(host):
    host.join("5:cpuset:/other", "4:memory:/job/task", "2:cpu,cpuacct:/unit/part", "0::/")
    host.mount("unified")
    host.mount("cpuset", "cpuset")
    host.mount("cpu,cpuacct", "cpu,cpuacct")
    host.mount("memory", "memory")
    for group, quota in (("", -1), ("other", 1000), ("unit", 5000), ("unit/part", -1)):
        host.write(f"cpu,cpuacct/{group}", {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 1000})
    stats = "active_file 0\ninactive_file 0\ntotal_active_file 300\ntotal_inactive_file 200"
    files = {"memory.limit_in_bytes": 4000, "memory.usage_in_bytes": 3000, "memory.stat": stats}
    host.write("memory/job", files)
    host.write("memory/job/task", {"memory.limit_in_bytes": UNLIMITED, "memory.usage_in_bytes": 9})
    assert limits() == (5, 1500)


@pytest.mark.parametrize(
    ("own", "root"),
    [
        pytest.param("/inner", "/", id="with a namespace"),
        pytest.param("/pods/a:b/inner", "/pods/a:b", id="without one"),
        pytest.param(r"/a\x2db.scope/inner", r"/a\134x2db.scope", id="with an escaped name"),
    ],
)
def test_a_container_sees_only_its_subtree(host, own, root):
    host.join(f"0::{own}")
    host.mount("elsewhere", root="/unrelated")
    host.mount("a mount", root=root)
    host.write("elsewhere", {"memory.max": 1})
    host.write("a mount", {"memory.max": 900, "memory.current": 100})
    host.write("a mount/inner", {"cpu.max": "200000 100000"})
    assert limits() == (2, 800)


def test_version_1_tells_the_limit_of_a_hidden_ancestor(host):
    host.join("4:memory:/pod/container")
    host.mount("memory", "memory", root="/pod/container")
    files = {"memory.limit_in_bytes": UNLIMITED, "memory.usage_in_bytes": 100}
    host.write("memory", files | {"memory.stat": "hierarchical_memory_limit 900"})
    assert free_host_memory() == 800


def test_a_process_outside_its_namespace_is_not_under_its_limits(host):
    host.join("0::/../outside")
    host.mount("v2")
    host.write("v2", {"memory.max": 1})
    assert free_host_memory() == AVAILABLE
