"""The rule for 2-D convolutions.

1. `make_sliding_filter` numbers the outputs along each axis: outputs whose taps have equal value numbers are equal.
2. If enough outputs are equal, `convolve_unique_positions` computes each unique output once. It copies the input rows
   and columns into segments, runs an ordinary convolution on these, and gathers the outputs from the result.
3. Otherwise the convolution runs on a batch that holds every window's feature map.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdet import kernels
from jaxdet.kernels.convolution import estimate_axis_cost
from jaxdet.windows.indexing.layout import Layout, make_axis_layout
from jaxdet.windows.indexing.segments import filter_segments, plan_segments
from jaxdet.windows.indexing.value_numbering import Filter, get_filter_options
from jaxdet.windows.rules.fallback import plan_fallback
from jaxdet.windows.rules.filters import LOW_SHARING_REASON, SlidingFilter, make_sliding_filter
from jaxdet.windows.rules.step import RuleContext, Step
from jaxdet.windows.tracing import primitives
from jaxdet.windows.tracing.graph import Node


def plan_convolution(node: Node, context: RuleContext) -> Step | None:
    """Plans a 2-D `conv_general_dilated` whose kernel does not depend on the crop."""
    feature_map, kernel = node.inputs
    is_2d = len(feature_map.shape) == 4
    if kernel.depends_on_crop or not is_2d or node.params["batch_group_count"] != 1 or node.outputs[0].size == 0:
        return None
    filters = _get_filters(node)
    sliding_filter = make_sliding_filter(feature_map, filters, context)
    if sliding_filter and sliding_filter.is_sharing_profitable(context):
        return _plan_shared_convolution(node, context, sliding_filter)
    return _plan_per_window_convolution(node, context, filters, sliding_filter)


def convolve_unique_positions(
    node: Node, data: jax.Array, kernel: jax.Array, sliding_filter: SlidingFilter
) -> jax.Array:
    """Computes each unique output of a convolution once.

    Args:
        node: The convolution or `dot_general` that supplies the precision.
        data: The `[unique rows, unique columns, N, C]` input.
        kernel: The `[h, w, C / groups, features]` kernel.
        sliding_filter: The convolution's geometry and value numbers.

    Returns:
        The `[unique output rows, unique output columns, N, features]` data.
    """
    strides = get_filter_options(sliding_filter.filters)["stride"]
    row_segments, column_segments = (
        plan_segments(
            sliding_filter.input_numberings[axis],
            sliding_filter.filters[axis],
            estimate_cost=functools.partial(estimate_axis_cost, kernel.shape, strides, axis),
        )
        for axis in (0, 1)
    )
    convolve = functools.partial(bind_conv_precision(node), kernel=kernel)
    return filter_segments(convolve, data, row_segments, column_segments)


def bind_conv_precision(node: Node) -> Callable[..., jax.Array]:
    """Returns `kernels.conv` with the precision and output dtype of a convolution or `dot_general` node."""
    return functools.partial(
        kernels.conv, precision=node.params["precision"], preferred_element_type=node.params["preferred_element_type"]
    )


def _plan_shared_convolution(node: Node, context: RuleContext, sliding_filter: SlidingFilter) -> Step:
    feature_map = node.inputs[0]
    output = node.outputs[0]
    permutations = _get_permutations(node, sliding_filter.dims)
    _, row_dim, column_dim, _ = permutations.output
    row_numbering, column_numbering = sliding_filter.output_numberings
    layout = Layout(make_axis_layout(row_numbering, row_dim), make_axis_layout(column_numbering, column_dim))

    def compute_outputs(data: jax.Array, kernel: jax.Array) -> list[jax.Array]:
        inputs = permutations.convert_input_to_nhwc(data)  # [positions, N, 1, 1, C]
        kernel = permutations.convert_kernel_to_hwio(kernel)
        inputs = inputs.reshape(*data.shape[:2], inputs.shape[1], -1)
        outputs = convolve_unique_positions(node, inputs, kernel, sliding_filter)
        row_count, column_count, batch_size, channel_count = outputs.shape
        outputs = permutations.convert_output_from_nhwc(outputs.reshape(-1, batch_size, 1, 1, channel_count))
        return [outputs.reshape(row_count, column_count, *layout.get_position_shape(output))]

    output_size = layout.count_elements(output)
    flops = primitives.count_flops(node) * output_size // output.size
    scratch_size = 0
    if not sliding_filter.is_single_segment:  # The segments hold about 1.5 copies of the input and the output.
        input_size = context.layouts[feature_map].count_elements(feature_map)
        scratch_size = 3 * (input_size + output_size) // 2
    return Step(node, node.inputs, layout, compute_outputs, flops, scratch_size=scratch_size, halo=sliding_filter.halo)


def _plan_per_window_convolution(
    node: Node, context: RuleContext, filters: dict[int, Filter], sliding_filter: SlidingFilter | None
) -> Step:
    spatial_dims = sliding_filter.dims if sliding_filter else list(filters)
    permutations = _get_permutations(node, spatial_dims)
    options = get_filter_options([filters[dim] for dim in spatial_dims])

    def convolve_windows(operands: Sequence[jax.Array], *_: object) -> list[jax.Array]:
        inputs = permutations.convert_input_to_nhwc(operands[0])  # [windows, N, H, W, C]
        kernel = permutations.convert_kernel_to_hwio(operands[1])
        outputs = bind_conv_precision(node)(inputs.reshape(-1, *inputs.shape[2:]), kernel, **options)
        return [permutations.convert_output_from_nhwc(outputs.reshape(*inputs.shape[:2], *outputs.shape[1:]))]

    is_transposed = node.params["lhs_dilation"] != (1, 1)  # not supported by `kernels.conv`
    return plan_fallback(
        node,
        context,
        dimension_maps=[{}, {}],
        apply_batched=None if is_transposed else convolve_windows,
        sharing_end_reason=LOW_SHARING_REASON if sliding_filter else None,
    )


def _get_filters(node: Node) -> dict[int, Filter]:
    """Returns the convolution's filter along each spatial dimension of its input."""
    params = node.params
    input_spec, kernel_spec, _ = params["dimension_numbers"]
    kernel_shape = node.inputs[1].shape
    return {
        input_spec[2 + index]: Filter(
            size=kernel_shape[kernel_spec[2 + index]],
            stride=params["window_strides"][index],
            dilation=params["rhs_dilation"][index],
            padding=params["padding"][index],
            input_dilation=params["lhs_dilation"][index],
        )
        for index in (0, 1)
    }


class _Permutations(NamedTuple):
    """The dimensions of a convolution's input and output in NHWC order, and of its kernel in HWIO order."""

    input: list[int]
    kernel: list[int]
    output: list[int]

    def convert_input_to_nhwc(self, inputs: jax.Array) -> jax.Array:
        """Converts `[..., *input shape]` to `[-1, N, H, W, C]`."""
        return inputs.reshape(-1, *inputs.shape[-4:]).transpose(0, *(1 + dim for dim in self.input))

    def convert_kernel_to_hwio(self, kernel: jax.Array) -> jax.Array:
        """Converts the kernel to `[h, w, C / groups, features]`."""
        return jnp.transpose(kernel, self.kernel)

    def convert_output_from_nhwc(self, outputs: jax.Array) -> jax.Array:
        """Converts `[-1, N, H, W, features]` to `[-1, *output shape]`."""
        return outputs.transpose(0, *(1 + np.argsort(self.output)))


def _get_permutations(node: Node, spatial_dims: Sequence[int]) -> _Permutations:
    """Returns the permutations under which the input's `spatial_dims` become H and W."""
    specs: lax.ConvDimensionNumbers = node.params["dimension_numbers"]
    # Each spec lists (batch or output features, input features, *spatial dimensions).
    spatial_indices = [specs.lhs_spec.index(dim) for dim in spatial_dims]
    return _Permutations(
        input=[specs.lhs_spec[index] for index in (0, *spatial_indices, 1)],
        kernel=[specs.rhs_spec[index] for index in (*spatial_indices, 1, 0)],
        output=[specs.out_spec[index] for index in (0, *spatial_indices, 1)],
    )
