"""Keeping a CPU job's memory small, and its pages in place from one call to the next."""

import ctypes
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_MOST_CORES_FOR_ONE_ARENA = 16
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # Versions 2 and 1.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def count_cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed(one_arena: bool) -> None:
    """Makes glibc keep freed memory, so that XLA does not get fresh pages at every call.

    Args:
      one_arena: whether all threads are made to use glibc's main arena, which alone keeps blocks
        of over 64 MB. That suits a large network on one device. Several CPU devices with small
        kernels would queue for the arena's lock, and so would the threads of a host with many
        cores, which is left alone.
    """
    if _GLIBC and count_cores() <= _MOST_CORES_FOR_ONE_ARENA:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**30)
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        if one_arena:
            _GLIBC.mallopt(_M_ARENA_MAX, 1)


def return_freed() -> None:
    """Returns to the system the freed memory that loading and compiling leave among live arrays."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _limits() -> Iterator[int]:
    """Yields the bytes that `ulimit` leaves to this process, and its control groups' limits."""
    used = psutil.Process().memory_info()
    for kind, taken in [(resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.rss)]:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield max(limit - taken, 0)
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.is_file() else ():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in _LIMIT_FILES else ():
            file = _GROUPS / controller / folder.relative_to("/") / _LIMIT_FILES[controller]
            if file.is_file() and (text := file.read_text().strip()).isdecimal():
                yield int(text)


def most_bytes(*, swap: bool = True) -> int:
    """Finds how much memory this process can take.

    Args:
      swap: whether swap space counts.

    Returns:
      The machine's memory in bytes, or any lower limit set by `ulimit`, Slurm or a container.
    """
    machine = psutil.virtual_memory().total + (psutil.swap_memory().total if swap else 0)
    return int(min([machine, *_limits()]))
