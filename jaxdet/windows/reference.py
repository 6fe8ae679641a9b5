"""`sweep_crops`: the reference implementation, which runs the classifier on each crop separately."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdet.images.unit_range import check_unit_range
from jaxdet.structures import PyTree
from jaxdet.validation import Size
from jaxdet.windows.grid import Grid
from jaxdet.windows.planning.cost_model import is_cpu_backend
from jaxdet.windows.planning.memory_limit import get_memory_limit
from jaxdet.windows.tracing import compilation
from jaxdet.windows.tracing.classifier import as_image, trace_classifier
from jaxdet.windows.tracing.graph import Graph, Node, evaluate_constants, evaluate_nodes, get_value

_CPU_CHUNK_BYTES = 32 << 20  # Larger chunks are no faster, because they exceed the cache.
_LIVE_ACTIVATION_COUNT = 4  # The forward pass is assumed to hold this many arrays of the largest activation's size.


def sweep_crops(
    f: Callable[..., PyTree], *, window: Size, stride: Size, cover: bool = False, memory: int | None = None
) -> Callable[..., PyTree]:
    """Applies `vmap(f)` to every window, in chunks that bound memory. This is the reference that `sweep` matches.

    The arguments and the result are those of `sweep`. Unlike `sweep`, it shares no computation between windows, and it
    runs the classifier's callbacks, once for each window.

    Example:
        >>> sweep_crops(jnp.mean, window=4, stride=2)(jnp.ones((8, 10, 3))).shape
        (3, 4)
    """
    grid = Grid.from_arguments(window, stride, cover)

    def sweep_image(image: ArrayLike, *args: PyTree, **kwargs: PyTree) -> PyTree:
        pixels = as_image(image)
        graph, weights, result_structure = trace_classifier(f, pixels, grid, args, kwargs)
        if graph.requires_unit_range:
            check_unit_range(image)
        static_args = (grid, get_memory_limit(memory))
        outputs = compilation.run_compiled(_build_crop_sweep, graph, static_args, pixels, weights)
        return result_structure.unflatten(outputs)

    return sweep_image


def _build_crop_sweep(
    graph: Graph, grid: Grid, memory_limit: int, *, differentiable: bool
) -> compilation.SweepFunction:
    nodes = graph.get_live_nodes(keep_custom_derivatives=differentiable)
    crop_nodes = [node for node in nodes if node.depends_on_crop]
    # Side effects must run exactly once for each window, so such a classifier is neither batched nor padded.
    max_chunk_size = 1 if graph.effects else _get_max_chunk_size(graph, crop_nodes, memory_limit, differentiable)

    def run(image: jax.Array, *weights: jax.Array) -> list[jax.Array]:
        constants = evaluate_constants(graph, nodes, weights)

        def classify_crop(corner: jax.Array | np.ndarray) -> list[jax.Array]:
            start = [*corner, *np.zeros(image.ndim - 2, np.int32)]
            crop = lax.dynamic_slice(image, start, graph.crop.shape, allow_negative_indices=False)
            values = evaluate_nodes(crop_nodes, constants | {graph.crop: crop})
            return [jnp.asarray(get_value(values, var)) for var in graph.outputs]

        corners = np.stack(np.meshgrid(*grid.get_origins(image.shape), indexing="ij"), -1).astype(np.int32)
        window_counts = corners.shape[:2]
        window_count = math.prod(window_counts)
        chunk_count = math.ceil(window_count / max_chunk_size)
        chunk_size = math.ceil(window_count / chunk_count)
        corners = np.resize(corners, (chunk_count, chunk_size, 2))  # pads the last chunk with the first windows

        classify_chunk = jax.vmap(classify_crop)
        if graph.effects:
            results = [result[:, None] for result in lax.map(classify_crop, corners[:, 0])]
        elif chunk_count == 1:  # XLA runs some convolutions much more slowly inside a loop.
            results = [result[None] for result in classify_chunk(corners[0])]
        else:
            results = lax.map(jax.checkpoint(classify_chunk) if differentiable else classify_chunk, corners)

        outputs = []
        for result in results:
            shape = result.shape[2:]
            windows = result.reshape(chunk_count * chunk_size, *shape)[:window_count]
            outputs.append(windows.reshape(*window_counts, *shape))
        return outputs

    return run


def _get_max_chunk_size(graph: Graph, crop_nodes: list[Node], memory_limit: int, differentiable: bool) -> int:
    """Returns the maximum number of crops to classify at once."""
    activation_bytes = [graph.crop.nbytes, *(var.nbytes for node in crop_nodes for var in node.outputs)]
    largest_bytes = max(activation_bytes)
    bytes_per_crop = sum(activation_bytes) if differentiable else _LIVE_ACTIVATION_COUNT * largest_bytes
    chunk_size = memory_limit // bytes_per_crop
    if is_cpu_backend():
        chunk_size = min(chunk_size, max(_CPU_CHUNK_BYTES, graph.weight_bytes) // largest_bytes)
    return max(chunk_size, 1)
