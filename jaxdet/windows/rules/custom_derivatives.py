"""The rule for `custom_jvp` and `custom_vjp` calls, which occur only in differentiable programs.

A custom derivative is traced for the shapes of one crop, so the call must receive operands of those shapes.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxdet.windows.indexing.layout import Layout
from jaxdet.windows.rules.fallback import plan_fallback
from jaxdet.windows.rules.step import RuleContext, Step
from jaxdet.windows.tracing import primitives
from jaxdet.windows.tracing.graph import Node
from jaxdet.windows.tracing.graph_builder import trace_jvp


def plan_custom_derivative(node: Node, context: RuleContext) -> Step:
    """Plans an elementwise call on the unique positions, packed into crop-shaped arrays, and any other per window."""
    if not _can_pack_positions(node, context):
        return plan_fallback(node, context, sharing_end_reason="the custom derivative needs entire windows")
    identity_maps = [{dim: dim for dim in range(len(var.shape))} for var in node.inputs]
    apply_packed = functools.partial(_apply_to_packed_positions, node)
    return plan_fallback(node, context, dimension_maps=identity_maps, apply_batched=apply_packed)


def _can_pack_positions(node: Node, context: RuleContext) -> bool:
    activations = [var for var in node.inputs if var.depends_on_crop]
    if any(var.shape != node.outputs[0].shape for var in [*node.outputs, *activations]):
        return False
    if not _has_packable_inputs(node):
        return False
    if node.name == "custom_vjp_call":
        # A `custom_vjp` may be nonlinear in its cotangent, as gradient clipping is, so windows cannot share a call.
        return context.is_whole_image and _is_elementwise_program(node.body or [])
    return _has_elementwise_jvp(node)


def _has_packable_inputs(node: Node) -> bool:
    """Returns whether all inputs are floats that are scalar or of the output's shape, and all constants are uniform."""
    for var in node.inputs:
        if var.shape not in ((), node.outputs[0].shape) or not jnp.issubdtype(var.dtype, jnp.floating):
            return False
        if not var.depends_on_crop and not all(primitives.is_uniform_along(var, dim) for dim in range(len(var.shape))):
            return False
    return True


@functools.lru_cache(maxsize=256)
def _has_elementwise_jvp(node: Node) -> bool:
    jvp_graph = trace_jvp(node)
    if jvp_graph is None:
        return False
    jvp_nodes = jvp_graph.get_live_nodes()
    inputs = [var for jvp_node in jvp_nodes for var in jvp_node.inputs]
    has_array_constant = any(var.producer is None and not var.depends_on_crop and var.shape for var in inputs)
    return _is_elementwise_program(jvp_nodes) and not has_array_constant


def _is_elementwise_program(nodes: list[Node]) -> bool:
    return bool(nodes) and all(map(_is_elementwise_node, nodes))


def _is_elementwise_node(node: Node) -> bool:
    broadcasts_scalar = node.name == "broadcast_in_dim" and not node.inputs[0].shape
    return node.name in primitives.ELEMENTWISE or broadcasts_scalar or _is_elementwise_program(node.body or [])


def _apply_to_packed_positions(
    node: Node, operands: Sequence[jax.Array], in_axes: Sequence[int | None], layout: Layout
) -> list[jax.Array]:
    """Packs the positions into a batch of crop-shaped arrays, applies `node` to each, and unpacks the results."""
    crop_shape = node.outputs[0].shape
    shared_dims = layout.shared_dims
    shared_sizes = [crop_shape[dim] for dim in shared_dims]
    padding_count = -layout.position_count % math.prod(shared_sizes)

    # In `[crops, *shared_sizes, *position shape]`, swaps each of `shared_sizes` with its size-1 counterpart.
    prefix_rank = 1 + len(shared_dims)
    permutation = list(range(prefix_rank + len(crop_shape)))
    for index, dim in enumerate(shared_dims, start=1):
        permutation[index] = prefix_rank + dim
        permutation[prefix_rank + dim] = index

    def pack_positions(positions: jax.Array) -> jax.Array:
        position_shape = positions.shape[1:]
        padded = jnp.concatenate([positions, jnp.broadcast_to(positions[0], (padding_count, *position_shape))])
        return padded.reshape(-1, *shared_sizes, *position_shape).transpose(permutation).reshape(-1, *crop_shape)

    def unpack_positions(crops: jax.Array) -> jax.Array:
        padded = crops.reshape(-1, *[1] * len(shared_dims), *crop_shape).transpose(permutation)
        return padded.reshape(-1, *padded.shape[prefix_rank:])[: layout.position_count]

    packed_operands = [
        jnp.broadcast_to(operand, var.shape) if in_axis is None else pack_positions(operand)
        for operand, var, in_axis in zip(operands, node.inputs, in_axes, strict=True)
    ]
    return [unpack_positions(result) for result in jax.vmap(node.bind, tuple(in_axes))(*packed_operands)]
