"""`borders="image"`: running the convolutional trunk once, with the entire image as its single window."""

import functools
import math
from typing import NoReturn

import numpy as np

from jaxdet.errors import InputError
from jaxdet.windows.indexing.layout import AxisLayout, make_axis_layout
from jaxdet.windows.indexing.value_numbering import Numbering, compact_value_numbers
from jaxdet.windows.planning.program import Program
from jaxdet.windows.rules.alignment import find_count_pool
from jaxdet.windows.rules.dispatch import plan_node
from jaxdet.windows.rules.step import RuleContext, Step
from jaxdet.windows.tracing import primitives
from jaxdet.windows.tracing.graph import Node, Var, eliminate_dead_code
from jaxdet.windows.tracing.graph_builder import get_subgraphs

_ERROR_HINT = 'use borders="crop", which matches running the classifier on each crop for any classifier and stride'


def plan_trunk(nodes: list[Node], context: RuleContext) -> Program[Step]:
    """Plans the nodes up to the last sliding convolution or pool.

    Raises:
        InputError: One of these nodes depends on the window's extent.
    """
    feature_maps = [var for node in nodes if _is_sliding_layer(node) for var in node.outputs]
    steps = []
    for node in eliminate_dead_code(nodes, feature_maps):
        step = plan_node(node, context)
        if step.sharing_end_reason:
            _raise_unsupported(node, step.sharing_end_reason)
        if any(map(_is_larger_than_input, _find_count_pools(node))):
            _raise_unsupported(node, "the average excludes padding on a feature map that is smaller than the pool")
        steps.append(step)
    return Program(steps, context.layouts)


def slice_into_windows(
    var: Var, image_layout: AxisLayout, origins: tuple[int, ...], axis: int
) -> tuple[AxisLayout, np.ndarray]:
    """Assigns each window its slice of a value that was computed on the entire image.

    Args:
        var: An output of the trunk, or the crop if there is no trunk.
        image_layout: The layout of `var` along `axis`, with the image as a single window.
        origins: The first pixel of each window along `axis`.
        axis: 0 for rows or 1 for columns.

    Returns:
        The layout for the windows, and the `[unique_count, 1]` indices of its rows in the trunk's data.

    Raises:
        InputError: A window is not at a multiple of the trunk's stride, or extends beyond the trunk's output.
    """
    image_numbering, dim = image_layout
    pixel_stride = image_numbering.pixel_stride
    size = 1 if dim is None else var.shape[dim]
    misaligned_origins = [origin for origin in origins if origin % pixel_stride]
    if misaligned_origins:
        direction = ("vertically", "horizontally")[axis]
        raise InputError(
            f'borders="image" needs windows at multiples of the network\'s stride, {pixel_stride} pixels {direction}, '
            f"but `stride` or `cover` puts a window at {misaligned_origins[0]}; change `stride` or `cover`, or "
            f"{_ERROR_HINT}"
        )
    if origins[-1] // pixel_stride + size > image_numbering.size:
        _raise_unsupported(var.producer, "the operation keeps only a part of each window")
    numbering, indices = _number_window_slices(image_numbering, origins, size)
    return make_axis_layout(numbering, dim), indices


@functools.lru_cache(maxsize=64)
def _number_window_slices(
    image_numbering: Numbering, origins: tuple[int, ...], size: int
) -> tuple[Numbering, np.ndarray]:
    positions = np.add.outer(np.array(origins) // image_numbering.pixel_stride, np.arange(size))
    return compact_value_numbers(image_numbering.value_numbers[0, positions], image_numbering.pixel_stride)


def _is_sliding_layer(node: Node) -> bool:
    """Returns whether `node` is or contains a convolution or pool that pads or has more than one output position."""
    if node.name == "conv_general_dilated":
        spatial_dims = node.params["dimension_numbers"].out_spec[2:]
    elif node.name in primitives.POOLS:
        spatial_dims = primitives.get_pooled_dimensions(node)
    elif node.name in primitives.ELEMENTWISE:  # The division of an average pool belongs to that pool.
        return any(map(_is_sliding_layer, _find_count_pools(node)))
    else:
        return any(_is_sliding_layer(inner) for graph in get_subgraphs(node) for inner in graph.get_live_nodes())
    return math.prod(node.outputs[0].shape[dim] for dim in spatial_dims) > 1 or _has_padding(node)


def _find_count_pools(node: Node) -> list[Node]:
    return [pool for pool in map(find_count_pool, node.inputs) if pool is not None]


def _has_padding(node: Node) -> bool:
    return any(before or after for before, after in node.params["padding"])


def _is_larger_than_input(pool: Node) -> bool:
    """Returns whether a padded pool may have no output that is free of padding."""
    dims = zip(pool.inputs[0].shape, pool.params["window_dimensions"], pool.params["window_strides"], strict=True)
    return _has_padding(pool) and any(size < pool_size + stride - 1 for size, pool_size, stride in dims)


def _raise_unsupported(node: Node | None, reason: str) -> NoReturn:
    operation = f"`{node.name}` at {node.source_location}" if node else "the input"
    raise InputError(
        f'borders="image" is undefined for this classifier: {operation} precedes the last convolution or pool and '
        f"depends on the window's extent ({reason}); {_ERROR_HINT}"
    )
