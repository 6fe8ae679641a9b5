"""Temporary buffers that persist between calls of a compiled program.

XLA:CPU allocates temporary buffers on each call, and glibc serves a block of over 32 MiB with a new `mmap` each time,
so every page of it faults. But XLA also stores temporaries in a donated argument that is never read and that is
aliased to an output which is written last.
"""

import threading
from collections.abc import Callable

import jax
import jax.numpy as jnp

_MAX_IDLE_WORKSPACES = 2  # one for each of two threads

# The `(key, buffers)` of the workspaces that are not in use, most recently used first.
_idle_workspaces: list[tuple[object, list[jax.Array]]] = []
_lock = threading.Lock()


def call_with_workspace[T](sizes: tuple[int, ...], function: Callable[..., T], *args: object) -> T:
    """Calls `function(*args)` under `jit`, with persistent buffers for its largest temporaries, and waits for it.

    The buffers of the most recent calls stay allocated.

    Args:
        sizes: The size of each buffer, in bytes.
        function: A hashable function. The first leaf of its result must be the last value that it computes.
        *args: Pytrees of arrays.
    """
    shardings = {leaf.sharding for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array) and leaf.committed}
    key = sizes, shardings, jax.default_device.value
    buffers = _acquire_workspace(key) or [jnp.zeros(size // 4, jnp.float32) for size in sizes]
    buffers, result = jax.block_until_ready(_call_with_donated_buffers(function, buffers, *args))
    _release_workspace(key, buffers)
    return result


def _acquire_workspace(key: object) -> list[jax.Array] | None:
    """Removes and returns the buffers of an idle workspace with `key`, if there is one."""
    with _lock:
        for index, (idle_key, buffers) in enumerate(_idle_workspaces):
            if idle_key == key:
                del _idle_workspaces[index]
                return buffers
    return None


def _release_workspace(key: object, buffers: list[jax.Array]) -> None:
    with _lock:
        _idle_workspaces.insert(0, (key, buffers))
        del _idle_workspaces[_MAX_IDLE_WORKSPACES:]


@jax.jit(static_argnums=0, donate_argnums=1, keep_unused=True)
def _call_with_donated_buffers[T](
    function: Callable[..., T], buffers: list[jax.Array], *args: object
) -> tuple[list[jax.Array], T]:
    result = function(*args)
    # The new buffers depend on the result, so XLA writes them last. They differ, so XLA does not merge them.
    last_value = jax.tree.leaves(result)[0].ravel()[0].astype(jnp.float32)
    return [jnp.full_like(buffer, last_value + index) for index, buffer in enumerate(buffers)], result
