"""glibc unmaps XLA's scratch memory after each step on a CPU, only to fault every small page of it in again."""

import ctypes
import mmap
import platform

_LARGEST_KEPT = 2**31 - 1  # bytes; larger blocks still go back, or their holes could double the memory
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8


def tune() -> None:
    """Keeps freed memory, on huge pages. It must come before JAX starts its threads."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_ARENA_MAX, 1)
    if not libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT):  # glibc up to 2.34 refuses more than 32 MiB
        libc.mallopt(_M_MMAP_MAX, 0)
    # The advice stays with these addresses once they are free again. They take no memory until they are used.
    libc.malloc.restype, size = ctypes.c_void_p, 2**30
    for block in [block for _ in range(4) if (block := libc.malloc(size))]:
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
