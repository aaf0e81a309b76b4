"""The resources available to this process: cores, memory and a cache directory."""

import math
import os
from pathlib import Path

import platformdirs
import psutil

from toolkit.errors import ToolkitError

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def _read_cgroup_values(*file_names: str) -> list[int]:
    """Return the integers in the cgroup files `file_names`, or [] if a file is absent or sets no limit."""
    try:
        text = " ".join((CGROUP_DIRECTORY / name).read_text(encoding="ascii") for name in file_names)
        return [int(token) for token in text.split()]
    except (OSError, ValueError):
        return []


def count_usable_cores() -> int:
    """Return the number of physical cores, limited by this process's CPU affinity and cgroup quota."""
    core_count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        core_count = min(core_count, len(os.sched_getaffinity(0)))
    quota = _read_cgroup_values("cpu.max") or _read_cgroup_values("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if quota and quota[0] > 0:
        core_count = min(core_count, math.ceil(quota[0] / quota[1]))
    return core_count


def get_available_memory() -> int:
    """Return the available memory in bytes, limited by the cgroup's memory limit."""
    limit = _read_cgroup_values("memory.max") or _read_cgroup_values("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limit])


def require_memory(required_bytes: int, operation: str, remedy: str = "Lower --batch-size or --input-size.") -> None:
    """Raise ToolkitError if `required_bytes` exceeds the available memory."""
    if required_bytes > (available_bytes := get_available_memory()):
        raise ToolkitError(
            f"{operation} needs about {required_bytes / 1e9:,.1f} GB, "
            f"and {available_bytes / 1e9:,.1f} GB is free. {remedy}"
        )


def get_cache_directory() -> Path:
    return Path(os.environ.get("TOOLKIT_CACHE") or platformdirs.user_cache_dir("onnx-cnn-toolkit"))
