"""Keeping a CPU job's memory small, and its pages in place from one call to the next."""

import ctypes
import os
import platform

import psutil

_MOST_CORES_FOR_ONE_ARENA = 16
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def count_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed() -> None:
    """XLA asks for its working memory at each call, and glibc would fetch fresh pages each time.

    Only glibc's main arena keeps large blocks. A large host's threads would queue for its lock.
    """
    if _GLIBC and count_cores() <= _MOST_CORES_FOR_ONE_ARENA:
        for option, value in {_M_TRIM_THRESHOLD: 2**30, _M_MMAP_MAX: 0, _M_ARENA_MAX: 1}.items():
            _GLIBC.mallopt(option, value)


def return_freed() -> None:
    """Hands back to the system what loading and compiling have left between the live arrays."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def most_bytes() -> int:
    """All the memory and swap of this machine."""
    return int(psutil.virtual_memory().total + psutil.swap_memory().total)
