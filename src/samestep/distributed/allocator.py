"""Having glibc keep the memory that a CPU rank frees after one micro-batch, for the next."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
NEVER, LARGEST_FROM_HEAP = -1, 2**25


def keep_freed_memory() -> None:
    """It would return the activations' pages after each backward pass, and the system would clear them for the next.

    Setting the one threshold stops the other from rising by itself, so that is set to the most that it can reach.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_FROM_HEAP)
        libc.mallopt(M_TRIM_THRESHOLD, NEVER)
