"""Settings of the whole process that make XLA faster on CPUs."""

import contextlib
import ctypes
import platform
from pathlib import Path

# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune_process() -> None:
    """Keeps freed memory in the process. Call it before JAX's backend starts.

    XLA allocates a step's scratch memory anew at each step. By default glibc maps and unmaps
    blocks that large, so the kernel would fault in and zero every page, every step.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, 1)  # Other threads' arenas cannot hold blocks over 64 MiB.
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)


def has_fast_bfloat16() -> bool:
    """Whether this CPU is known to multiply bfloat16 matrices faster than float32 ones."""
    with contextlib.suppress(OSError):
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()
    return False
