"""A setting of the C allocator. It cannot be undone, so only plbench's own processes make it."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """By default glibc hands each step's tensors back to the system, and the next step faults their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**28)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**25)
