"""Keeps the thread pool within the CPU quota of a container, which Linux enforces by cgroups.

A container sees all of its machine's CPUs. With a thread on each, it would use up its quota early
in every period, and be stopped for the rest.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from kpgemm import _native

# For each type of cgroup file system, the files that hold the quota and then the period.
_QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def limit_pool(root: Path = Path("/")) -> None:
    if cpus := granted_cpus(root):
        _native.set_cpu_quota(cpus)


def granted_cpus(root: Path) -> int | None:
    """The whole CPUs, at least one, of the tightest quota on this process. None without any."""
    quotas = []
    for folder, names in _enclosing_groups(root):
        # A group without a quota has no such files, or has "max" or -1 in them.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0 and period > 0:
                quotas.append(max(quota // period, 1))
    return min(quotas, default=None)


def _enclosing_groups(root: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The folders of our own groups and of those around them, each with its files' names."""
    groups = {}
    for line in _lines(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(root / "proc/self/mountinfo"):
        # A container's mount shows only a part of the hierarchy, which may not hold our group.
        with suppress(KeyError, ValueError):
            mount, _, file_system = line.partition(" - ")
            kind = file_system.partition(" ")[0]
            group = groups[kind]
            shown, mount_point = map(_unescaped, mount.split(" ")[3:5])
            inner = group.relative_to(shown)
            for each in (inner, *inner.parents) if ".." not in inner.parts else ():
                yield root / mount_point.lstrip("/") / each, _QUOTA_FILES[kind]


def _lines(file: Path) -> list[str]:
    try:
        return os.fsdecode(file.read_bytes()).splitlines()
    except OSError:
        return []


def _unescaped(path: str) -> str:
    """The table of mounts writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
