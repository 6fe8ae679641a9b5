"""Control over XLA's fusion and scheduling, where its choices are slow on CPU."""

from collections.abc import Callable

import jax
from jax import lax


def call_without_fusion[T](function: Callable[[jax.Array], T], x: jax.Array) -> T:
    """Returns `function(x)`. On CPU, the call reads `x` from memory and writes its result to memory.

    XLA:CPU otherwise fuses a gather with the gathers and reshapes around it, into a loop that it cannot vectorize.
    """
    # One barrier per leaf: a barrier around both results of `top_k` aborts the compiler of jaxlib 0.11.2.
    return jax.tree.map(_add_cpu_barrier, function(_add_cpu_barrier(x)))


def _add_cpu_barrier(x: jax.Array) -> jax.Array:
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def materialize_array(x: jax.Array) -> jax.Array:
    """Returns float32 `x`, computed once and stored in memory.

    XLA duplicates cheap arithmetic into each consumer, even each tap of a filter, but does not duplicate a division.
    The divisor is 1 in a form that only LLVM simplifies. Unlike two barriers, two calls on one value are merged.
    """
    return lax.div(x, _make_opaque_ones(x))


def add_data_dependency(value: jax.Array, dependency: jax.Array) -> jax.Array:
    """Returns float32 `value`, scheduled after `dependency`.

    Without this, XLA transforms the weights of all layers first and holds them all in memory.
    """
    first_element = dependency[(0,) * dependency.ndim]
    return value * _make_opaque_ones(first_element)


def _make_opaque_ones(x: jax.Array) -> jax.Array:
    """Returns ones in the shape of float32 `x`, computed from `x` so that XLA cannot fold them to a constant."""
    bits = lax.bitcast_convert_type(x, "int32")
    ones = lax.full_like(bits, 1)
    return lax.bitwise_and(lax.bitwise_or(bits, ones), ones).astype(x.dtype)
