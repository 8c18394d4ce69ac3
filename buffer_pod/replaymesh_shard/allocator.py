"""Tells glibc's malloc when to keep freed memory and when to give it back. Elsewhere, nothing."""

from __future__ import annotations

import ctypes
import os

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim") and hasattr(_libc, "mallopt")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_HIGHEST_MMAP_THRESHOLD = 32 << 20


def keep_freed_memory(spare_bytes: int) -> None:
    """By default each large message gets fresh pages, which cost more than filling them."""
    if _IS_GLIBC:
        largest_kept = min(spare_bytes // 4, _HIGHEST_MMAP_THRESHOLD)
        _libc.mallopt(_MMAP_THRESHOLD, largest_kept)
        _libc.mallopt(_TRIM_THRESHOLD, 2 * largest_kept)


def trim_if_above(resident_bytes: int) -> None:
    """Freed blocks stay resident, which near the limit could get the shard killed."""
    if _IS_GLIBC:
        with open("/proc/self/statm") as pages:
            if int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") > resident_bytes:
                _libc.malloc_trim(0)
