"""Aligning the operands of a node, which may have different value numbers, with the positions of its output."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdet.windows.indexing.layout import AxisLayout, GatherSpec, gather_data
from jaxdet.windows.indexing.value_numbering import Numbering, make_unshared_numbering, number_elementwise_outputs
from jaxdet.windows.rules.step import RuleContext
from jaxdet.windows.tracing import primitives
from jaxdet.windows.tracing.graph import Node, Var, fold_constant
from jaxdet.windows.tracing.primitives import DimensionMap

_NOT_PRESERVED = -1
_PER_WINDOW_OPERAND_REASON = "an operand differs between windows at every position"


class Alignment(NamedTuple):
    """The operands of a node, aligned along one image axis.

    Attributes:
        output_layout: The layout of the node's outputs along the axis.
        gather_specs: For each input, how to gather its operand.
        sharing_end_reason: Why the node must be computed per window along the axis, or `None` if it need not be.
    """

    output_layout: AxisLayout
    gather_specs: list[GatherSpec]
    sharing_end_reason: str | None = None


def align_operands(node: Node, context: RuleContext, dimension_maps: list[DimensionMap], axis: int) -> Alignment:
    """Numbers the outputs of `node` along `axis` by the tuples of its operands' value numbers.

    Args:
        node: A node with at least one input that depends on the crop.
        context: The layouts of the inputs.
        dimension_maps: For each input, the dimensions that `node` preserves.
        axis: 0 for rows or 1 for columns.
    """
    layouts = {index: context.layouts[var][axis] for index, var in enumerate(node.inputs) if var.depends_on_crop}
    numberings = {index: layout.numbering for index, layout in layouts.items()}
    longest_numbering = max(numberings.values(), key=lambda numbering: numbering.size)

    def align_per_window(reason: str) -> Alignment:
        window_count = longest_numbering.window_count
        gather_specs = [GatherSpec(np.zeros((window_count, 1), int))] * len(node.inputs)
        for index, (numbering, dim) in layouts.items():
            gather_specs[index] = GatherSpec(numbering.value_numbers, dim)
        output_numbering = make_unshared_numbering(window_count, longest_numbering.pixel_stride)
        return Alignment(AxisLayout(output_numbering, None), gather_specs, reason)

    output_dims = {
        dimension_maps[index].get(dim, _NOT_PRESERVED) for index, (_, dim) in layouts.items() if dim is not None
    }
    if len(output_dims) > 1 or _NOT_PRESERVED in output_dims:
        return align_per_window("the operation mixes positions and has no sharing rule")
    output_dim = next(iter(output_dims), None)
    input_dims = [_find_input_dim(dimension_map, output_dim) for dimension_map in dimension_maps]

    for index, (var, dim) in enumerate(zip(node.inputs, input_dims, strict=True)):
        if dim is None or output_dim is None:
            continue
        if var.depends_on_crop:
            is_shared = layouts[index].dim == dim
            # A dimension of size 1 in a crop is shared only when the image is treated as a single window.
            if is_shared and var.shape[dim] == 1 and node.outputs[0].shape[output_dim] > 1:
                return align_per_window("the operation broadcasts a statistic of the entire window")
            if not is_shared and var.shape[dim] != 1:
                return align_per_window(_PER_WINDOW_OPERAND_REASON)
        elif not primitives.is_uniform_along(var, dim):
            extra_pixels = None if context.extra_pixels is None else context.extra_pixels[axis]
            constant_numbering = _number_constant(var, dim, longest_numbering, extra_pixels)
            if constant_numbering is None:
                return align_per_window("a constant operand varies with the position in the window")
            numberings[index] = constant_numbering

    numberings = _trim_to_common_size(numberings)
    distinct_numberings = list(dict.fromkeys(numberings.values()))
    output_numbering, input_indices = number_elementwise_outputs(*distinct_numberings)
    if output_numbering not in distinct_numberings and _has_only_unique_positions(output_numbering):
        return align_per_window(_PER_WINDOW_OPERAND_REASON)

    gather_specs = [GatherSpec(np.zeros((output_numbering.unique_count, 1), int), dim) for dim in input_dims]
    for index, numbering in numberings.items():
        indices = input_indices[:, [distinct_numberings.index(numbering)]]
        gather_specs[index] = GatherSpec(indices, None if index in layouts else input_dims[index])
    return Alignment(AxisLayout(output_numbering, output_dim), gather_specs)


def varies_by_position(var: Var, specs: Sequence[GatherSpec]) -> bool:
    """Returns whether the operand that `specs` gather from `var` can differ between positions."""
    return var.depends_on_crop or any(spec.indices.any() for spec in specs)


def gather_operand(
    var: Var, value: jax.Array, specs: Sequence[GatherSpec], *, broadcast_constant: bool = False
) -> jax.Array:
    """Aligns an input with the positions of a step.

    Args:
        var: The input.
        value: The data of `var`, or its value if it is a constant.
        specs: One spec for each image axis. For a constant, the indices select along the spec's `dim`.
        broadcast_constant: Whether to repeat a constant that is equal at all positions.

    Returns:
        The `[rows, columns, *position shape]` operand, or a `position shape` constant if it is equal at all positions.
    """
    if var.depends_on_crop:
        return gather_data(value, specs)
    needs_positions = broadcast_constant or varies_by_position(var, specs)
    if not needs_positions and all(spec.dim is None or var.shape[spec.dim] == 1 for spec in specs):
        return value
    data = jnp.asarray(value)[None, None]
    for axis, spec in enumerate(specs):
        if spec.dim is not None:
            data = jnp.swapaxes(data, axis, 2 + spec.dim)
    return gather_data(data, [GatherSpec(spec.indices) for spec in specs]) if needs_positions else data[0, 0]


def find_count_pool(var: Var) -> Node | None:
    """Returns the pool that a constant is derived from, as is the divisor of an average that excludes padding."""
    node = var.producer
    if var.depends_on_crop or node is None:
        return None
    if node.name in primitives.POOLS:
        return node
    return next((pool for pool in map(find_count_pool, node.inputs) if pool is not None), None)


def _find_input_dim(dimension_map: DimensionMap, output_dim: int | None) -> int | None:
    return next((dim for dim in dimension_map if dimension_map[dim] == output_dim), None)


def _has_only_unique_positions(numbering: Numbering) -> bool:
    """Returns whether there are several windows of several positions, of which no two are equal."""
    return numbering.size > 1 and numbering.window_count > 1 and numbering.unique_count == numbering.value_numbers.size


def _trim_to_common_size(numberings: dict[int, Numbering]) -> dict[int, Numbering]:
    """Trims to the shortest numbering: on an entire image, branches that round an odd size differently differ by 1."""
    size = min((numbering.size for numbering in numberings.values() if numbering.size > 1), default=1)
    trimmed = dict(numberings)
    for index, numbering in numberings.items():
        if numbering.size > size:
            trimmed[index] = dataclasses.replace(numbering, value_numbers=numbering.value_numbers[:, :size])
    return trimmed


def _number_constant(var: Var, dim: int, reference: Numbering, extra_pixels: int | None) -> Numbering | None:
    """Numbers each position of a constant by the first index along `dim` that holds the same values.

    Args:
        var: The constant.
        dim: Its dimension along the image axis.
        reference: The numbering of the operand that the constant is combined with.
        extra_pixels: This axis's entry of `RuleContext.extra_pixels`.

    Returns:
        The numbering, or `None` if the constant depends on weights or cannot be extended to the entire image.
    """
    value = fold_constant(var)
    if value is None:
        return None
    slices = np.moveaxis(value, dim, 0).reshape(var.shape[dim], -1)
    _, first_indices, inverse = np.unique(slices, axis=0, return_index=True, return_inverse=True)
    indices = first_indices[inverse.ravel()]
    if extra_pixels is not None:
        # A pool's counts at the image's edges equal those at a crop's edges, if both end at the same stride phase.
        pool = find_count_pool(var)
        if pool is None or (extra_pixels % reference.pixel_stride and max(pool.params["window_strides"]) > 1):
            return None
        middle = len(indices) // 2
        indices = np.insert(indices, middle, np.repeat(indices[middle], reference.size - len(indices)))
    return Numbering(np.tile(indices, (reference.window_count, 1)), var.shape[dim], reference.pixel_stride)
