"""The default budget stays within every limit that the process has."""

import pytest

from undertow.runtime.memory.pool import pool
from undertow.transforms.checkpoint import budget

resource = pytest.importorskip("resource")
MIB = 1 << 20


@pytest.fixture
def system(tmp_path, monkeypatch):
    """A function that writes files of a made-up system, and returns the room that is found."""
    monkeypatch.setattr(budget, "_PROC", f"{tmp_path}/proc")
    monkeypatch.setattr(budget, "_CGROUPS", f"{tmp_path}/cgroup")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)

    def room(files):
        usual = {
            "proc/meminfo": "MemTotal: 9 kB\nMemAvailable:  921600 kB\n",
            "proc/self/status": "VmSize:\t 102400 kB\nRssAnon:\t 10240 kB\nVmData:\t 51200 kB\n",
        }
        for name, text in (usual | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return round((2 * budget.default(0) - pool.idle) / MIB)

    return room


def test_without_limits(system):
    assert system({"cgroup/memory.max": "max"}) == 900


@pytest.mark.parametrize(("kind", "room"), [(resource.RLIMIT_AS, 200), (resource.RLIMIT_DATA, 250)])
def test_an_rlimit(system, monkeypatch, kind, room):
    limits = {kind: (300 * MIB, resource.RLIM_INFINITY)}
    monkeypatch.setattr(
        resource, "getrlimit", lambda k: limits.get(k, (resource.RLIM_INFINITY,) * 2)
    )
    assert system({}) == room


def test_a_group_above_the_processs_own_counts_its_other_members(system):
    files = {
        "proc/self/cgroup": "0::/jobs/7",
        "cgroup/jobs/7/memory.max": 500 * MIB,
        "cgroup/jobs/memory.max": "max",
        "cgroup/jobs/memory.high": 600 * MIB,
        "cgroup/jobs/memory.current": 450 * MIB,
        "cgroup/jobs/memory.stat": f"anon 1\ninactive_file {100 * MIB}\nactive_file {50 * MIB}",
    }
    assert system(files) == 300


def test_a_container_with_version_1_groups(system):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/box\n4:memory:/box",
        "cgroup/memory/memory.limit_in_bytes": 200 * MIB,
    }
    assert system(files) == 190
