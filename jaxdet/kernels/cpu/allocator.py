"""glibc allocator settings that avoid page faults on each call of a compiled program."""

import ctypes
import platform

# Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def keep_freed_memory() -> bool:
    """Makes the process reuse freed memory. Returns whether that succeeded, which requires glibc.

    XLA:CPU allocates a program's temporary buffers on each call, and glibc serves blocks of that size with a new
    `mmap` each time. After this call, the process instead grows by several times the size of those buffers. Call it
    before the first JAX computation, which creates a separate arena for each of JAX's threads.

    Example:
        >>> keep_freed_memory()  # doctest: +SKIP
        True
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    settings = {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
    return all(mallopt(parameter, value) for parameter, value in settings.items())
