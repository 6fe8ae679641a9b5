"""The rules for slicing, flipping, padding, grouping and concatenating rows or columns.

These operations do no arithmetic: they only rearrange the value numbers.
"""

import dataclasses
import functools
import math

import jax
import numpy as np
from jax import lax

from jaxdet.windows.indexing.gather import gather_positions
from jaxdet.windows.indexing.layout import (
    AxisLayout,
    GatherSpec,
    Layout,
    apply_to_flat_positions,
    gather_data,
    make_axis_layout,
)
from jaxdet.windows.indexing.value_numbering import (
    Edge,
    Filter,
    Numbering,
    compact_value_numbers,
    number_filter_outputs,
    pad_value_numbers,
)
from jaxdet.windows.rules.alignment import align_operands, gather_operand
from jaxdet.windows.rules.step import RuleContext, Step
from jaxdet.windows.tracing import primitives
from jaxdet.windows.tracing.graph import Node, Var


def plan_slice_flip_or_pad(node: Node, context: RuleContext) -> Step | None:
    """Plans a `slice`, a `rev`, or a `pad` whose padding value does not depend on the crop."""
    feature_map, *padding_values = node.inputs
    if any(var.depends_on_crop for var in padding_values) or node.outputs[0].size == 0:
        return None
    input_layout = context.layouts[feature_map]
    axis_layouts = []
    input_indices = []
    halo = 0
    for input_numbering, dim in input_layout:
        rearranged = input_numbering if dim is None else _rearrange_value_numbers(node, input_numbering, dim)
        if rearranged is None:
            return None
        numbering, indices = compact_value_numbers(rearranged.value_numbers, rearranged.pixel_stride)
        axis_layouts.append(make_axis_layout(dataclasses.replace(numbering, edge=rearranged.edge), dim))
        input_indices.append(indices)
        halo = max(halo, (numbering.size - input_numbering.size) * input_numbering.pixel_stride)
    row_indices, column_indices = input_indices

    # The primitive itself still applies to the other dimensions.
    param_overrides = primitives.get_single_position_params(node, input_layout.shared_dims, input_layout.shared_dims)
    bind_position = functools.partial(node.bind, **param_overrides)

    def compute_outputs(data: jax.Array, *fill_value: jax.Array) -> list[jax.Array]:
        data = gather_positions(data, row_indices, column_indices, *fill_value)
        return apply_to_flat_positions(jax.vmap(lambda position: bind_position(position, *fill_value)), data)

    return Step(node, node.inputs, Layout(*axis_layouts), compute_outputs, flops=0, halo=halo)


def plan_grouping_reshape(node: Node, context: RuleContext) -> Step | None:
    """Plans a `reshape` that splits rows or columns into groups, as in space-to-depth or pooling by reshaping."""
    feature_map = node.inputs[0]
    output = node.outputs[0]
    input_layout = context.layouts[feature_map]
    (dimension_map,) = primitives.get_preserved_dimensions(node)
    if node.params["dimensions"] or feature_map.size == 0 or set(input_layout.shared_dims) <= set(dimension_map):
        return None
    axis_layouts = []
    gather_specs = []
    for input_numbering, dim in input_layout:
        output_dim = None
        group_size = 1
        if dim is not None:
            output_dim = dimension_map[dim] if dim in dimension_map else _find_group_dim(feature_map, dim, output)
            if output_dim is None:
                return None
            group_size = feature_map.shape[dim] // output.shape[output_dim]
        numbering, taps = number_filter_outputs(input_numbering, Filter(group_size, stride=group_size))
        axis_layouts.append(make_axis_layout(numbering, output_dim))
        gather_specs.append(GatherSpec(taps, dim if group_size > 1 else None))
    layout = Layout(*axis_layouts)

    def compute_outputs(data: jax.Array) -> list[jax.Array]:
        groups = gather_data(data, gather_specs)
        return [groups.reshape(*groups.shape[:2], *layout.get_position_shape(output))]

    return Step(node, node.inputs, layout, compute_outputs, flops=0)


def plan_concatenate(node: Node, context: RuleContext) -> Step | None:
    """Plans a `concatenate` along the rows or the columns."""
    dim = node.params["dimension"]
    inputs = [var for var in node.inputs if var.shape[dim] > 0]
    layouts = [context.layouts[var] for var in inputs if var in context.layouts]
    axes = {axis for layout in layouts for axis in (0, 1) if layout[axis].dim == dim}
    if len(axes) != 1:
        return None
    (axis,) = axes
    numberings = [layout[axis].numbering for layout in layouts]
    longest_numbering = max(numberings, key=lambda numbering: numbering.size)
    if context.extra_pixels is not None and not _is_edge_padding(numberings, context.extra_pixels[axis]):
        return None

    # The stored rows of the inputs are concatenated, and each input's value numbers are offset accordingly.
    tables = []
    axis_specs = []
    unique_count = 0
    for var in inputs:
        table = _get_concatenated_value_numbers(var, context, axis, dim, longest_numbering.window_count)
        if table is None:
            return None
        row_count = int(table.max()) + 1
        tables.append(table + unique_count)
        axis_specs.append(GatherSpec(np.arange(row_count)[:, None], None if var in context.layouts else dim))
        unique_count += row_count
    numbering = Numbering(np.hstack(tables), unique_count, longest_numbering.pixel_stride)

    nonempty_node = dataclasses.replace(node, inputs=inputs)
    other_axis = align_operands(nonempty_node, context, primitives.get_preserved_dimensions(nonempty_node), 1 - axis)
    if axis == 0:
        layout = Layout(AxisLayout(numbering, dim), other_axis.output_layout)
        gather_specs = list(zip(axis_specs, other_axis.gather_specs, strict=True))
    else:
        layout = Layout(other_axis.output_layout, AxisLayout(numbering, dim))
        gather_specs = list(zip(other_axis.gather_specs, axis_specs, strict=True))

    def compute_outputs(*values: jax.Array) -> list[jax.Array]:
        operands = []
        for var, value, specs in zip(inputs, values, gather_specs, strict=True):
            operand = gather_operand(var, value, specs, broadcast_constant=True)
            operands.append(lax.index_in_dim(operand, 0, 2 + dim))
        return [lax.concatenate(operands, axis)]

    halo = (numbering.size - longest_numbering.size) * longest_numbering.pixel_stride
    return Step(
        node, inputs, layout, compute_outputs, flops=0, sharing_end_reason=other_axis.sharing_end_reason, halo=halo
    )


def _rearrange_value_numbers(node: Node, numbering: Numbering, dim: int) -> Numbering | None:
    """Applies a `slice`, `rev` or `pad` to the value numbers. Returns `None` if undefined on an entire image."""
    size = node.inputs[0].shape[dim]
    extra_size = numbering.size - size  # nonzero only when the image is treated as a single window
    if node.name == "rev":
        if dim not in node.params["dimensions"]:
            return numbering
        return None if extra_size else dataclasses.replace(numbering, value_numbers=numbering.value_numbers[:, ::-1])
    if node.name == "pad":
        before, after, interior = node.params["padding_config"][dim]
        if interior and extra_size:
            return None
        padded = pad_value_numbers(numbering.value_numbers, before, after, interior)
        return dataclasses.replace(numbering, value_numbers=padded)

    start = node.params["start_indices"][dim]
    stop = node.params["limit_indices"][dim]
    stride = node.params["strides"][dim] if node.params["strides"] else 1
    edge = numbering.edge
    if extra_size:
        # A slice of more than half a crop trims the image's edges. A shorter one, as in reflection padding, is taken
        # from the nearer edge.
        if 2 * (stop - start) > size:
            edge = Edge.NONE
            stop += extra_size
        elif start + stop > size:
            edge = Edge.END
            start += extra_size
            stop += extra_size
        else:
            edge = Edge.START
    sliced = numbering.value_numbers[:, start:stop:stride]
    return Numbering(sliced, numbering.unique_count, numbering.pixel_stride * stride, edge)


def _find_group_dim(feature_map: Var, dim: int, output: Var) -> int | None:
    """Returns the dimension of a reshape's `output` that indexes groups along `dim`, or `None` if there is none."""
    outer_size = math.prod(feature_map.shape[:dim])
    for output_dim, size in enumerate(output.shape):
        if math.prod(output.shape[:output_dim]) == outer_size and size > 1 and feature_map.shape[dim] % size == 0:
            return output_dim
    return None


def _is_edge_padding(numberings: list[Numbering], extra_pixels: int) -> bool:
    """Returns whether concatenating pads one map with slices of each edge, placed on the side of that edge."""
    edges = [numbering.edge for numbering in numberings]
    return edges == sorted(edges) and (edges.count(Edge.NONE) <= 1 or extra_pixels == 0)


def _get_concatenated_value_numbers(
    var: Var, context: RuleContext, axis: int, dim: int, window_count: int
) -> np.ndarray | None:
    """Returns the value numbers along `axis` of one input of a concatenation, or `None` if it cannot be shared."""
    size = var.shape[dim]
    is_uniform = primitives.is_uniform_along(var, dim)
    layout = context.layouts.get(var)
    if layout is None:
        return np.tile(np.zeros(size, int) if is_uniform else np.arange(size), (window_count, 1))
    value_numbers = layout[axis].numbering.value_numbers
    if layout[axis].dim == dim:
        return value_numbers
    if layout[axis].dim is None and is_uniform and layout[1 - axis].dim != dim:
        return value_numbers.repeat(size, axis=1)
    return None
