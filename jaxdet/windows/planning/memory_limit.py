"""The memory budget of a sweep."""

import jax

from jaxdet.errors import InputError

_ASSUMED_CPU_MEMORY_BYTES = 5 << 30  # A CPU device reports no limit.
_DEVICE_MEMORY_DIVISOR = 4


def get_memory_limit(memory: int | None) -> int:
    """Returns the bytes that one block may use: `memory`, or else 1.25 GiB on CPU and a quarter of an accelerator."""
    if memory is None:
        memory_stats = jax.local_devices()[0].memory_stats() or {}
        return memory_stats.get("bytes_limit", _ASSUMED_CPU_MEMORY_BYTES) // _DEVICE_MEMORY_DIVISOR
    if not memory > 0:
        raise InputError(f"memory must be a positive number of bytes, not {memory!r}")
    return int(memory)
