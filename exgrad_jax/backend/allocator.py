"""glibc unmaps XLA's scratch memory after each step on a CPU, only to fault every small page of it in again."""

import ctypes
import mmap
import platform

_LARGEST_KEPT = 2**31 - 1  # bytes; larger blocks still go back, or their holes could double the memory
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune() -> None:
    """Keeps freed memory, on huge pages. It must come before JAX starts its threads."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for parameter, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_THRESHOLD, _LARGEST_KEPT), (_M_ARENA_MAX, 1)):
        libc.mallopt(parameter, value)
    # The advice stays with these addresses once they are free again. They take no memory until they are used.
    libc.malloc.restype, size = ctypes.c_void_p, 2**30
    for block in [block for _ in range(4) if (block := libc.malloc(size))]:
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
