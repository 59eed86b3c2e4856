"""The memory check respects the limits of the container and of the process."""

from types import SimpleNamespace

import numpy as np
import psutil
import pymc as pm
import pytest

import pymc_conjugate as pmc
from pymc_conjugate import memory

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="cgroups and RLIMIT_AS need Linux")
MB = 10**6
HOST_AVAILABLE = 64_000 * MB


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Replace /proc/self and the cgroup filesystem with files under ``tmp_path``."""
    monkeypatch.setattr(memory, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_AVAILABLE))
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (psutil.RLIM_INFINITY,) * 2)

    def write(filesystem, membership, files, root="/"):
        (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{membership}\n")
        (tmp_path / "mountinfo").write_text(
            "20 1 0:1 / / rw - overlay overlay rw\n"
            f"21 20 0:2 {root} {tmp_path}/mount rw shared:4 - {filesystem} cgroup rw\n"
        )
        for name, content in files.items():
            path = tmp_path / "mount" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return write


def test_cgroup_v2_counts_page_cache_as_free(write_cgroups):
    statistics = f"file {600 * MB}\nshmem {100 * MB}\n"
    statistics += f"active_file {200 * MB}\ninactive_file {300 * MB}"
    files = {"memory.max": 1000 * MB, "memory.current": 900 * MB, "memory.stat": statistics}
    write_cgroups("cgroup2", "0::/", files)
    assert memory.measure_available_memory() == 600 * MB


def test_cgroup_v1_mounted_at_the_container(write_cgroups):
    files = {
        "memory.limit_in_bytes": 1000 * MB,
        "memory.usage_in_bytes": 900 * MB,
        "memory.stat": f"inactive_file 1\ntotal_inactive_file {300 * MB}",
    }
    write_cgroups("cgroup", "4:memory:/docker/abc", files, root="/docker/abc")
    assert memory.measure_available_memory() == 400 * MB


@pytest.mark.parametrize(
    ("parent_limit", "child_limit", "expected"),
    [
        (1000 * MB, "max", 300 * MB),
        (1000 * MB, 200 * MB, 100 * MB),
        (600 * MB, "max", 0),
        ("max", "max", HOST_AVAILABLE),
    ],
)
def test_tightest_ancestor_applies(write_cgroups, parent_limit, child_limit, expected):
    files = {"job/memory.max": parent_limit, "job/memory.current": 700 * MB}
    files |= {"job/step/memory.max": child_limit, "job/step/memory.current": 100 * MB}
    write_cgroups("cgroup2", "0::/job/step", files)
    assert memory.measure_available_memory() == expected


def test_address_space_limit_without_cgroups(write_cgroups, monkeypatch):
    assert memory.measure_available_memory() == HOST_AVAILABLE
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (3000 * MB, psutil.RLIM_INFINITY))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(vms=2500 * MB))
    assert memory.measure_available_memory() == 500 * MB


def test_draws_beyond_the_container_limit_are_rejected(write_cgroups):
    write_cgroups("cgroup2", "0::/", {"memory.max": 150 * MB, "memory.current": 50 * MB})
    message = r"would need 0\.\d GB of memory, but 0\.1 GB is free"
    with pytest.raises(MemoryError, match=message):
        pmc.GammaPoisson(np.ones(1000), 1).draw(20_000)
    with pm.Model():
        pm.Poisson("k", pm.Gamma("rate", 1, 1, shape=1000), observed=np.ones(1000))
        with pytest.raises(MemoryError, match=message):
            pmc.sample(10_000, chains=2, quiet=True)
        with pytest.raises(MemoryError, match=message):
            pmc.exact_posterior().draw(20_000)
    with pm.Model():
        labels = pm.Categorical("z", pm.Dirichlet("weights", [1, 1]), shape=1000)
        pm.Normal("y", pm.Normal("mu", [-2, 2])[labels], observed=np.linspace(-3, 3, 1000))
        with pytest.raises(MemoryError, match=message):
            pmc.sample(10_000, tune=10, chains=2, route="gibbs", quiet=True)
