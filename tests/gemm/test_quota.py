"""Reads a container's CPU quota, from imitations of /proc and /sys."""

import pytest

from kpgemm._quota import granted_cpus

V2 = "/sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw"
V1 = "/sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "/sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset"


def container(root, files, groups, mounts):
    """A mount starts with the part of the hierarchy that it shows."""
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = groups
    files["proc/self/mountinfo"] = "\n".join(
        f"30 20 0:26 {mount}" for mount in ["/ / rw - ext4 /dev/vda rw", *mounts]
    )
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def v1_files(group, quota):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("text", "cpus"),
    [
        ("400000 100000", 4),
        ("125000 50000", 2),
        ("10000 100000", 1),
        ("max 100000", None),
        ("100000 0", None),
        ("", None),
    ],
)
def test_a_quota_counts_whole_cpus(tmp_path, text, cpus):
    assert granted_cpus(container(tmp_path, {"cpu.max": text}, "0::/", [f"/ {V2}"])) == cpus


@pytest.mark.parametrize(("outer", "inner", "cpus"), [(3, 8, 3), (8, 5, 5), (3, None, 3)])
def test_the_tightest_of_nested_groups_binds(tmp_path, outer, inner, cpus):
    quotas = {"pod": outer, "pod/a:b": inner, "pod/other": 1}
    new = {f"{name}/cpu.max": f"{q * 1000 if q else 'max'} 1000" for name, q in quotas.items()}
    assert granted_cpus(container(tmp_path / "2", new, "0::/pod/a:b", [f"/ {V2}"])) == cpus
    old = {}
    for name, quota in quotas.items():
        old |= v1_files(name, quota * 100_000 if quota else -1)
    groups = "5:cpu,cpuacct:/pod/a:b\n4:cpuset:/pod/other\n0::/"
    mounts = [f"/ {CPUSET}", f"/ {V1}", f"/ {V2}"]
    assert granted_cpus(container(tmp_path / "1", old, groups, mounts)) == cpus


@pytest.mark.parametrize(
    ("group", "shown", "cpus"),
    [
        ("/docker/my app", r"/docker/my\040app", 6),
        ("/docker/app/job", "/docker/app", 2),
        ("/docker/other", "/docker/app", None),
        ("/../job", "/", None),
    ],
)
def test_a_mount_may_show_part_of_the_hierarchy(tmp_path, group, shown, cpus):
    files = v1_files(".", 600_000) | v1_files("job", 200_000)
    root = container(tmp_path, files, f"5:cpu,cpuacct:{group}", [f"{shown} {V1}"])
    assert granted_cpus(root) == cpus


def test_missing_or_damaged_files_set_no_quota(tmp_path):
    assert granted_cpus(tmp_path) is None
    assert granted_cpus(container(tmp_path, {}, "junk\n0::/", ["- cgroup2", "junk"])) is None
