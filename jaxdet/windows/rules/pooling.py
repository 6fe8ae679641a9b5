"""The rules for pools, and for global reductions over a feature map's rows and columns."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdet import kernels
from jaxdet.kernels.fusion import call_without_fusion
from jaxdet.kernels.pooling import REDUCERS
from jaxdet.windows.indexing.gather import gather_positions
from jaxdet.windows.indexing.layout import Layout, make_axis_layout
from jaxdet.windows.indexing.segments import filter_segments, plan_segments
from jaxdet.windows.indexing.value_numbering import (
    PAD,
    Filter,
    assign_value_numbers,
    get_filter_options,
    number_filter_outputs,
)
from jaxdet.windows.rules.fallback import plan_fallback
from jaxdet.windows.rules.filters import LOW_SHARING_REASON, SlidingFilter, find_unflattened_map, make_sliding_filter
from jaxdet.windows.rules.step import RuleContext, Step
from jaxdet.windows.tracing import primitives
from jaxdet.windows.tracing.graph import Node

_MAX_TAPS_PER_STAGE = 8


class _ReductionStage(NamedTuple):
    """A reduction along one image axis, in which output row `i` combines the stored rows `taps[i]`."""

    axis: int
    taps: np.ndarray


def plan_pool(node: Node, context: RuleContext) -> Step | None:
    """Plans a `reduce_window` over the rows, the columns or both."""
    feature_map = node.inputs[0]
    pooled_dims = primitives.get_pooled_dimensions(node)
    dims = sorted({*pooled_dims, *context.layouts[feature_map].shared_dims})
    if len(dims) != 2 or not pooled_dims or node.outputs[0].size == 0:
        return None
    filters = {dim: _get_filter(node, dim) for dim in dims}
    sliding_filter = make_sliding_filter(feature_map, filters, context)
    if sliding_filter and sliding_filter.is_sharing_profitable(context):
        return _plan_shared_pool(node, context, sliding_filter)
    return _plan_per_window_pool(node, context, filters, LOW_SHARING_REASON if sliding_filter else None)


def plan_reduction(node: Node, context: RuleContext) -> Step | None:
    """Plans a sum, maximum or minimum over the rows, the columns or both, which may have been flattened first."""
    reducer_name = _get_reducer_name(node)
    # The gradient of a maximum is split evenly between all ties, which a maximum of partial maxima would not do.
    if context.is_whole_image or (context.differentiable and reducer_name != "sum"):
        return None
    feature_map, reduced_dims = find_unflattened_map(node.inputs[0], node.params["axes"], context)
    input_layout = context.layouts[feature_map]
    is_reduced = [dim in reduced_dims for dim in input_layout.shared_dims]
    is_flattened = feature_map is not node.inputs[0]
    if not any(is_reduced) or (is_flattened and not all(is_reduced)):
        return None

    axis_layouts = []
    stages = []
    for axis, (numbering, dim) in enumerate(input_layout):
        if dim in reduced_dims:
            numbering, taps = number_filter_outputs(numbering, Filter(numbering.size))
            stages += _split_into_stages(axis, taps)
        output_dim = None if dim is None else dim - sum(reduced_dim < dim for reduced_dim in reduced_dims)
        axis_layouts.append(make_axis_layout(numbering, output_dim))
    layout = Layout(*axis_layouts)
    position_shape = layout.get_position_shape(node.outputs[0])

    def compute_outputs(data: jax.Array) -> list[jax.Array]:
        reducer = REDUCERS[reducer_name]
        data = lax.reduce(data, reducer.identity(data.dtype), reducer.combine, [2 + dim for dim in reduced_dims])
        data = _run_stages(data, stages, reducer_name)
        return [data.reshape(*data.shape[:2], *position_shape)]

    flops = math.prod(position_shape) * _count_stage_taps(stages, input_layout)
    reduces_channels = math.prod(position_shape) < math.prod(input_layout.get_position_shape(feature_map))
    if reduces_channels:
        flops += input_layout.count_elements(feature_map)
    return Step(node, [feature_map], layout, compute_outputs, flops, "a global pool has one result per window")


def _plan_shared_pool(node: Node, context: RuleContext, sliding_filter: SlidingFilter) -> Step:
    feature_map = node.inputs[0]
    input_layout = context.layouts[feature_map]
    reducer_name = _get_reducer_name(node)
    layout = Layout(*map(make_axis_layout, sliding_filter.output_numberings, sliding_filter.dims))
    stages = _split_into_stages(0, sliding_filter.taps[0]) + _split_into_stages(1, sliding_filter.taps[1])

    def compute_outputs(data: jax.Array) -> list[jax.Array]:
        # Only `reduce_window` itself assigns the gradient of a tied maximum to the same element as on a crop.
        if context.differentiable and reducer_name != "sum":
            return [_pool_segments(data, sliding_filter, reducer_name)]
        return [_run_stages(data, stages, reducer_name)]

    flops = math.prod(input_layout.get_position_shape(feature_map)) * _count_stage_taps(stages, input_layout)
    scratch_size = input_layout.count_elements(feature_map) // 2
    return Step(node, node.inputs, layout, compute_outputs, flops, scratch_size=scratch_size, halo=sliding_filter.halo)


def _plan_per_window_pool(
    node: Node, context: RuleContext, filters: dict[int, Filter], sharing_end_reason: str | None
) -> Step:
    batched_dims = [1 + dim for dim in filters]
    vertical, horizontal = filters.values()
    pool_size = (vertical.size, horizontal.size)
    options = get_filter_options([vertical, horizontal])

    def pool_windows(operands: Sequence[jax.Array], *_: object) -> list[jax.Array]:
        inputs = jnp.moveaxis(operands[0], batched_dims, (1, 2))
        outputs = kernels.pool(inputs.reshape(*inputs.shape[:3], -1), _get_reducer_name(node), pool_size, **options)
        return [jnp.moveaxis(outputs.reshape(*outputs.shape[:3], *inputs.shape[3:]), (1, 2), batched_dims)]

    has_input_dilation = max(node.params["base_dilation"]) > 1  # not supported by `kernels.pool`
    return plan_fallback(
        node,
        context,
        dimension_maps=[{}],
        apply_batched=None if has_input_dilation else pool_windows,
        sharing_end_reason=sharing_end_reason,
    )


def _get_reducer_name(node: Node) -> str:
    """Returns "sum", "max" or "min" for a `reduce_*` or `reduce_window_*` node."""
    return node.name.rpartition("_")[2]


def _get_filter(node: Node, dim: int) -> Filter:
    params = node.params
    return Filter(
        size=params["window_dimensions"][dim],
        stride=params["window_strides"][dim],
        dilation=params["window_dilation"][dim],
        padding=params["padding"][dim],
        input_dilation=params["base_dilation"][dim],
    )


def _pool_segments(data: jax.Array, sliding_filter: SlidingFilter, reducer_name: str) -> jax.Array:
    """Computes the unique outputs with `kernels.pool`, undilated because a dilated max pool has no gradient."""
    row_segments, column_segments = (
        plan_segments(sliding_filter.input_numberings[axis], sliding_filter.filters[axis], allow_dilation=False)
        for axis in (0, 1)
    )
    vertical, horizontal = sliding_filter.filters
    apply_pool = functools.partial(kernels.pool, kind=reducer_name, size=(vertical.size, horizontal.size))
    identity = REDUCERS[reducer_name].identity(data.dtype)
    outputs = filter_segments(apply_pool, data.reshape(*data.shape[:2], 1, -1), row_segments, column_segments, identity)
    return outputs.reshape(*outputs.shape[:2], *data.shape[2:])


def _split_into_stages(axis: int, taps: np.ndarray) -> list[_ReductionStage]:
    """Splits a wide reduction into a tree of narrow ones, so that neighboring windows also share partial results."""
    tap_count = taps.shape[1]
    if tap_count <= _MAX_TAPS_PER_STAGE:
        return [_ReductionStage(axis, taps)]
    divisors = [size for size in range(2, _MAX_TAPS_PER_STAGE + 1) if tap_count % size == 0]
    group_size = max(divisors, default=_MAX_TAPS_PER_STAGE // 2)
    taps = np.pad(taps, ((0, 0), (0, -tap_count % group_size)), constant_values=PAD)
    group_numbering, group_taps = assign_value_numbers(taps.reshape(len(taps), -1, group_size))
    return [_ReductionStage(axis, group_taps), *_split_into_stages(axis, group_numbering.value_numbers)]


def _count_stage_taps(stages: list[_ReductionStage], input_layout: Layout) -> int:
    """Returns the number of positions that `stages` read in total."""
    unique_counts = list(input_layout.unique_counts)
    tap_count = 0
    for axis, taps in stages:
        tap_count += taps.size * unique_counts[1 - axis]
        unique_counts[axis] = len(taps)
    return tap_count


def _run_stages(data: jax.Array, stages: list[_ReductionStage], reducer_name: str) -> jax.Array:
    """Applies `stages` in order. Floating-point sums accumulate in at least float32."""
    dtype = data.dtype
    if reducer_name == "sum" and jnp.issubdtype(dtype, jnp.floating):
        data = data.astype(jnp.promote_types(dtype, jnp.float32))
    for stage in stages:
        data = call_without_fusion(functools.partial(_run_stage, stage, reducer_name), data)
    return data.astype(dtype)


def _run_stage(stage: _ReductionStage, reducer_name: str, data: jax.Array) -> jax.Array:
    reducer = REDUCERS[reducer_name]
    identity = reducer.identity(data.dtype)
    all_indices = np.arange(data.shape[1 - stage.axis])
    terms = []
    for tap_indices in stage.taps.T:
        rows, cols = (tap_indices, all_indices) if stage.axis == 0 else (all_indices, tap_indices)
        terms.append(gather_positions(data, rows, cols, identity))
    return functools.reduce(reducer.combine, terms)
