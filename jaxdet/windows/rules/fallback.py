"""The rule for every other primitive, including elementwise ones: `vmap` over the unique positions.

Windows share positions along the dimensions that the primitive preserves. Along any other dimension each window is
gathered separately, which is slow but correct for any pure primitive.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxdet.kernels.fusion import call_without_fusion
from jaxdet.windows.indexing.layout import GatherSpec, Layout, apply_to_flat_positions
from jaxdet.windows.rules.alignment import align_operands, gather_operand, varies_by_position
from jaxdet.windows.rules.step import RuleContext, Step
from jaxdet.windows.tracing import primitives
from jaxdet.windows.tracing.graph import Node
from jaxdet.windows.tracing.primitives import DimensionMap

# A reduction that reads at least this many elements at each position is assumed to be a global pool.
_MIN_GLOBAL_POOL_SIZE = 256

type BatchedFunction = Callable[[Sequence[jax.Array], Sequence[int | None], Layout], Sequence[jax.Array]]
"""Computes a node from `(operands, in_axes, output layout)`. Operands whose `in_axes` is 0 are `[positions, ...]`."""


def plan_fallback(
    node: Node,
    context: RuleContext,
    *,
    dimension_maps: list[DimensionMap] | None = None,
    apply_batched: BatchedFunction | None = None,
    sharing_end_reason: str | None = None,
) -> Step:
    """Plans any node. Other rules call this with overrides.

    Args:
        node: A node with at least one input that depends on the crop.
        context: The layouts of the inputs.
        dimension_maps: Replaces the dimensions that the primitive is known to preserve.
        apply_batched: Replaces `vmap` of the primitive.
        sharing_end_reason: Replaces the generic reason, if sharing ends at this node.
    """
    if dimension_maps is None:
        dimension_maps = primitives.get_preserved_dimensions(node)
    rows = align_operands(node, context, dimension_maps, axis=0)
    cols = align_operands(node, context, dimension_maps, axis=1)
    layout = Layout(rows.output_layout, cols.output_layout)
    generic_reason = rows.sharing_end_reason or cols.sharing_end_reason
    reason = (sharing_end_reason or generic_reason) if generic_reason else None

    inputs = list(zip(node.inputs, zip(rows.gather_specs, cols.gather_specs, strict=True), strict=True))
    is_batched = [varies_by_position(var, specs) for var, specs in inputs]
    is_copied = [var.depends_on_crop and not _is_identity_gather(specs, context.layouts[var]) for var, specs in inputs]
    in_axes = tuple(0 if batched else None for batched in is_batched)
    positions_per_crop = math.prod(node.outputs[0].shape[dim] for dim in layout.shared_dims)

    def gather_operands(*values: jax.Array) -> list[jax.Array]:
        operands = []
        for (var, specs), value, copied in zip(inputs, values, is_copied, strict=True):
            operands.append(gather_operand(var, value, specs) if copied or not var.depends_on_crop else value)
        return operands

    def vmap_primitive(operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        input_dims = [dim for dim, output_dim in dimension_maps[0].items() if output_dim in layout.shared_dims]
        param_overrides = primitives.get_single_position_params(node, input_dims, layout.shared_dims)
        bind_batched = jax.vmap(functools.partial(node.bind, **param_overrides), in_axes)
        if node.name in primitives.REDUCTIONS and node.inputs[0].size // positions_per_crop >= _MIN_GLOBAL_POOL_SIZE:
            # XLA would fuse a global pool into the following dense layer, and recompute it for each tile of features.
            return call_without_fusion(bind_batched, *operands)
        return bind_batched(*operands)

    def compute_outputs(*operands: jax.Array) -> Sequence[jax.Array]:
        def compute_flat(*flat_operands: jax.Array) -> Sequence[jax.Array]:
            remaining = iter(flat_operands)
            merged = [
                next(remaining) if batched else value for value, batched in zip(operands, is_batched, strict=True)
            ]
            return apply_batched(merged, in_axes, layout) if apply_batched else vmap_primitive(merged)

        return apply_to_flat_positions(compute_flat, *itertools.compress(operands, is_batched))

    has_batched_constant = is_batched != [var.depends_on_crop for var in node.inputs]
    gathers_entire_windows = reason is not None and not layout.shared_dims
    is_local = not has_batched_constant and (not any(is_copied) or gathers_entire_windows)
    copied_size = sum(var.size for var in itertools.compress(node.inputs, is_copied)) * layout.position_count
    return Step(
        node,
        node.inputs,
        layout,
        compute_outputs,
        flops=primitives.count_flops(node) * layout.position_count // positions_per_crop,
        sharing_end_reason=reason,
        is_local=is_local,
        gather_operands=gather_operands,
        gathered_size=copied_size if is_local else 0,
    )


def _is_identity_gather(specs: Sequence[GatherSpec], layout: Layout) -> bool:
    """Returns whether `specs` gather data of `layout` unchanged."""
    return all(
        spec.dim is None and np.array_equal(spec.indices, np.arange(unique_count)[:, None])
        for spec, unique_count in zip(specs, layout.unique_counts, strict=True)
    )
