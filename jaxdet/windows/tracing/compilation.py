"""Caching compiled programs by graph, so that a classifier is recompiled only when more than its weights change."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.typing import ArrayLike

from jaxdet.kernels.derivatives import with_derivative_of
from jaxdet.windows.tracing.graph import Graph
from jaxdet.windows.tracing.graph_builder import get_derivative_key

type SweepFunction = Callable[..., list[jax.Array]]
"""Maps `(image, *weights)` to one `[rows, cols, *shape]` array for each output of a graph."""

type SweepBuilder = Callable[..., SweepFunction]
"""Called as `build(graph, *static_args, differentiable=...)`."""


def run_compiled(
    build: SweepBuilder, graph: Graph, static_args: tuple[Hashable, ...], image: jax.Array, weights: Sequence[ArrayLike]
) -> list[jax.Array]:
    """Calls the function that `build` returns, compiled once for each `graph` and `static_args`.

    The result comes from the faster function built with `differentiable=False`. Under differentiation, JAX uses the
    function built with `differentiable=True`.
    """
    if graph.effects:
        return jax.jit(build(graph, *static_args, differentiable=True))(image, *weights)

    def run_differentiable(*args: jax.Array) -> list[jax.Array]:
        derivative_key = get_derivative_key(graph)
        if derivative_key is None:  # A change to a custom derivative would go undetected, so nothing is cached.
            return jax.jit(build(graph, *static_args, differentiable=True))(*args)
        return _build_cached(build, graph, static_args, differentiable=True, derivative_key=derivative_key)(*args)

    weight_arrays = [jnp.asarray(weight) for weight in weights]
    run_forward = _build_cached(build, graph, static_args, differentiable=False)
    if any(isinstance(array, jax.core.Tracer) for array in (image, *weight_arrays)):
        # Under `vmap` the images are processed sequentially, so that memory does not grow with the batch size.
        run_forward = with_derivative_of(run_differentiable, sequential_vmap(run_forward))
    return run_forward(image, *weight_arrays)


def is_being_traced(arrays: Sequence[ArrayLike]) -> bool:
    """Returns whether a computation on `arrays` would be part of a JAX transformation."""
    probe = jax.device_put(np.int32(0))  # Under `jit` this is a tracer, even if all of `arrays` are constants.
    return any(isinstance(array, jax.core.Tracer) for array in (probe, *arrays))


@functools.lru_cache(maxsize=64)
def _build_cached(
    build: SweepBuilder,
    graph: Graph,
    static_args: tuple[Hashable, ...],
    *,
    differentiable: bool,
    derivative_key: Hashable = None,
) -> SweepFunction:
    del derivative_key  # Used only as part of the cache key.
    return jax.jit(build(graph, *static_args, differentiable=differentiable))
