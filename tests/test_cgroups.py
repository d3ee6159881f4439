"""The limits of a container or job, read from made-up cgroup folders."""

import pytest

from heddle.runtime import cgroups, threads


@pytest.fixture
def mount(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")

    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_the_memory_limits_of_a_jobs_cgroup_and_of_those_above_it(mount):
    files = {"job/step/memory.max": "max", "job/memory.max": "700"}
    files["memory/old/memory.limit_in_bytes"] = "900"
    mount("4:memory:/old\n3:cpu:/job\n0::/job/step\n", files)
    assert cgroups.memory_limits() == [900, 700]


@pytest.mark.parametrize(("text", "cores"), [("150000 100000\n", [2]), ("max 100000\n", [])])
def test_a_containers_quota(mount, text, cores):
    mount("0::/\n", {"cpu.max": text})
    assert cgroups.core_limits() == cores


def test_a_quota_in_version_1_where_minus_one_is_none(mount):
    files = {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/job/cpu.cfs_quota_us": "300000\n"}
    files |= {f"cpu/{group}cpu.cfs_period_us": "100000\n" for group in ("", "job/")}
    mount("5:cpuset:/job\n3:cpu,cpuacct:/job\n", files)
    assert cgroups.core_limits() == [3]


def test_the_quota_of_a_nested_group_limits_the_threads(mount):
    mount("0::/job/step\n", {"job/step/cpu.max": "max 100000", "job/cpu.max": "100000 100000"})
    assert cgroups.core_limits() == [1] and threads.core_budget() == 1


def test_a_system_without_cgroups_has_no_limits(mount):
    assert cgroups.memory_limits() == cgroups.core_limits() == []
