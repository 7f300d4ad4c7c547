"""The CPUs and memory that this process may use, including a container's cgroup v2 limits."""

import math
import os
from pathlib import Path

import psutil

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def _read_cgroup_limit(file_name: str) -> list[int]:
    """Return the integers in a cgroup limit file, or an empty list if there is no limit."""
    try:
        return list(map(int, (_CGROUP_DIRECTORY / file_name).read_text().split()))
    except OSError, ValueError:  # the file is absent, or its value is "max"
        return []


def get_local_cpu_count(max_workers: int | None = None) -> int:
    """Return the number of usable CPUs, capped at `max_workers`."""
    cpu_count = os.process_cpu_count() or 1
    if limit := _read_cgroup_limit("cpu.max"):
        quota, period = limit
        cpu_count = min(cpu_count, math.ceil(quota / period))
    return min(cpu_count, max_workers or cpu_count)


def get_local_memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *_read_cgroup_limit("memory.max")])
