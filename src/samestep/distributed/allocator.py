"""What glibc's allocator does with the memory that a CPU rank frees."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
NEVER, LARGEST_FROM_HEAP = -1, 2**25
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """It would return the activations' pages after each backward pass, and the system would clear them for the next.

    Setting the one threshold stops the other from rising by itself, so that is set to the most that it can reach.
    """
    if GLIBC:
        GLIBC.mallopt(M_MMAP_THRESHOLD, LARGEST_FROM_HEAP)
        GLIBC.mallopt(M_TRIM_THRESHOLD, NEVER)


def return_freed_memory() -> None:
    """Afterwards, the process's resident memory is what it really uses."""
    if GLIBC:
        GLIBC.malloc_trim(0)
