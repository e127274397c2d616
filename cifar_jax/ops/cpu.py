"""Settings of the whole process that make XLA faster on CPUs."""

import ctypes
import functools
import mmap
import os
import platform

from cifar_jax.ops import machine

# Parameters of glibc's mallopt, from malloc.h, and the default of the second.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_DEFAULT_MMAP_MAX = 65536
_MADV_HUGEPAGE = 14


@functools.cache
def tune_process() -> None:
    """Lets the process reuse the memory that it frees. Call it before JAX's backend starts.

    XLA allocates a step's scratch memory anew at each step. By default glibc maps and unmaps
    blocks that large, so the kernel would fault in and zero every page, every step.

    The heap is widened to a quarter of the machine's memory, 8 GiB at most, and never shrunk.
    That costs only addresses until they are used. A block that does not fit is mapped and
    unmapped as before, which bounds what the heap's fragments can waste.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    libc.mallopt(_M_ARENA_MAX, 1)  # Other threads' heaps cannot hold blocks over 64 MiB.
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_MAX, 0)
    size = min(memory // 4, 8 << 30)
    if block := libc.malloc(size):
        # Huge pages, where the system allows them, take far fewer faults and address lookups.
        libc.madvise(block + -block % mmap.PAGESIZE, size - mmap.PAGESIZE, _MADV_HUGEPAGE)
        libc.free(block)
    libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)


def has_fast_bfloat16() -> bool:
    """Whether the kernels multiply bfloat16 faster than float32 on this CPU."""
    target = machine.current()
    return target is not None and target.has_bfloat16
