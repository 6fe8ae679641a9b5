"""JAX's default devices, and its thread-local configuration."""

from collections.abc import Callable

import jax


def get_default_devices() -> list[jax.Device]:
    """Returns all local devices, or the device or platform that `jax.default_device` selects."""
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        return jax.local_devices(backend=default)
    return [default]


def bind_jax_context[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Binds `function` to the caller's default device and matmul precision, which other threads do not inherit."""
    device = jax.default_device.value
    precision = jax.default_matmul_precision.value

    def call_in_context(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_device(device), jax.default_matmul_precision(precision):
            return function(*args, **kwargs)

    return call_in_context
