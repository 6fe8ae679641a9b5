"""The rule for dense layers. One that reads an entire feature map is a convolution with a kernel of the map's size."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxdet.windows.indexing.layout import Layout, make_axis_layout
from jaxdet.windows.indexing.value_numbering import Filter
from jaxdet.windows.rules.convolution import bind_conv_precision, convolve_unique_positions
from jaxdet.windows.rules.fallback import plan_fallback
from jaxdet.windows.rules.filters import SlidingFilter, find_unflattened_map, make_sliding_filter
from jaxdet.windows.rules.step import RuleContext, Step
from jaxdet.windows.tracing import primitives
from jaxdet.windows.tracing.graph import Node, Var

_SHARING_END_REASON = "a dense layer has one result per window"


def plan_dense(node: Node, context: RuleContext) -> Step | None:
    """Plans a `dot_general` of activations with weights that do not depend on the crop, in either operand order."""
    contracting_dims, (batch_dims, _) = node.params["dimension_numbers"]
    activation_index = _get_activation_index(node)
    activations = node.inputs[activation_index]
    weights = node.inputs[1 - activation_index]
    is_empty = node.outputs[0].size == 0 or weights.size == 0
    if weights.depends_on_crop or batch_dims or weights.dtype != activations.dtype or is_empty:
        return None

    feature_map, contracted_dims = find_unflattened_map(activations, contracting_dims[activation_index], context)
    spatial_dims = context.layouts[feature_map].shared_dims
    contracts_spatial_dims = bool(spatial_dims) and set(spatial_dims) <= set(contracted_dims)
    if contracts_spatial_dims and not context.is_whole_image:
        filters = {dim: Filter(feature_map.shape[dim]) for dim in spatial_dims}
        sliding_filter = make_sliding_filter(feature_map, filters, context)
        if sliding_filter and sliding_filter.is_single_segment:
            return _plan_dense_as_convolution(node, feature_map, contracted_dims, sliding_filter, spatial_dims)
    return plan_fallback(
        node,
        context,
        apply_batched=functools.partial(_apply_as_pointwise_convolution, node),
        sharing_end_reason=_SHARING_END_REASON if contracts_spatial_dims else None,
    )


def _plan_dense_as_convolution(
    node: Node, feature_map: Var, contracted_dims: list[int], sliding_filter: SlidingFilter, spatial_dims: list[int]
) -> Step:
    activation_index = _get_activation_index(node)
    layout = Layout(*(make_axis_layout(numbering, None) for numbering in sliding_filter.output_numberings))
    channel_dims = [dim for dim in contracted_dims if dim not in spatial_dims]
    free_dims = [dim for dim in range(len(feature_map.shape)) if dim not in contracted_dims]

    def compute_outputs(data: jax.Array, weights: jax.Array) -> list[jax.Array]:
        kernel = _reshape_to_matrix(node, weights).reshape(*(feature_map.shape[dim] for dim in contracted_dims), -1)
        kernel = jnp.moveaxis(kernel, [contracted_dims.index(dim) for dim in sliding_filter.dims], (0, 1))
        kernel = kernel.reshape(*kernel.shape[:2], -1, kernel.shape[-1])  # [h, w, C, features]
        inputs = data.transpose(0, 1, *(2 + dim for dim in (*spatial_dims, *free_dims, *channel_dims)))
        inputs = inputs.reshape(*inputs.shape[:2], -1, kernel.shape[2])
        outputs = convolve_unique_positions(node, inputs, kernel, sliding_filter)
        if activation_index == 1:  # The free dimensions of the left operand come first.
            outputs = outputs.swapaxes(2, 3)
        return [outputs.reshape(*outputs.shape[:2], *node.outputs[0].shape)]

    step_inputs = [feature_map, node.inputs[1 - activation_index]]
    flops = primitives.count_flops(node) * layout.position_count
    return Step(node, step_inputs, layout, compute_outputs, flops, _SHARING_END_REASON)


def _apply_as_pointwise_convolution(
    node: Node, operands: Sequence[jax.Array], in_axes: Sequence[int | None], layout: Layout
) -> list[jax.Array]:
    """Applies the dense layer to `[positions, ...]` activations as a 1x1 convolution."""
    activation_index = _get_activation_index(node)
    contracting_dims = node.params["dimension_numbers"][0][activation_index]
    matrix = _reshape_to_matrix(node, operands[1 - activation_index])
    trailing_dims = range(-len(contracting_dims), 0)
    inputs = jnp.moveaxis(operands[activation_index], [1 + dim for dim in contracting_dims], trailing_dims)
    position_count = len(inputs)
    outputs = bind_conv_precision(node)(inputs.reshape(1, position_count, -1, len(matrix)), matrix[None, None])[0]
    if activation_index == 1:  # The free dimensions of the left operand come first.
        outputs = outputs.swapaxes(1, 2)
    return [outputs.reshape(position_count, *layout.get_position_shape(node.outputs[0]))]


def _get_activation_index(node: Node) -> int:
    """Returns the index of the operand that depends on the crop."""
    return 1 if node.inputs[1].depends_on_crop else 0


def _reshape_to_matrix(node: Node, weights: jax.Array) -> jax.Array:
    """Reshapes the weights of a `dot_general` to `[contracted size, features]`."""
    contracting_dims = node.params["dimension_numbers"][0][1 - _get_activation_index(node)]
    weights = jnp.moveaxis(weights, contracting_dims, range(len(contracting_dims)))
    return weights.reshape(math.prod(weights.shape[: len(contracting_dims)]), -1)
