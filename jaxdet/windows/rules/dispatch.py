"""The table that maps each primitive to its rule."""

from collections.abc import Callable

from jaxdet.windows.rules.convolution import plan_convolution
from jaxdet.windows.rules.custom_derivatives import plan_custom_derivative
from jaxdet.windows.rules.dense import plan_dense
from jaxdet.windows.rules.fallback import plan_fallback
from jaxdet.windows.rules.pooling import plan_pool, plan_reduction
from jaxdet.windows.rules.slicing import plan_concatenate, plan_grouping_reshape, plan_slice_flip_or_pad
from jaxdet.windows.rules.step import RuleContext, Step
from jaxdet.windows.tracing.graph import Node

_RULES: dict[str, Callable[[Node, RuleContext], Step | None]] = {
    "conv_general_dilated": plan_convolution,
    "dot_general": plan_dense,
    "reduce_window_sum": plan_pool,
    "reduce_window_max": plan_pool,
    "reduce_window_min": plan_pool,
    "reduce_sum": plan_reduction,
    "reduce_max": plan_reduction,
    "reduce_min": plan_reduction,
    "slice": plan_slice_flip_or_pad,
    "rev": plan_slice_flip_or_pad,
    "pad": plan_slice_flip_or_pad,
    "reshape": plan_grouping_reshape,
    "concatenate": plan_concatenate,
    "custom_jvp_call": plan_custom_derivative,
    "custom_vjp_call": plan_custom_derivative,
}


def plan_node(node: Node, context: RuleContext) -> Step:
    """Returns the step for `node`, and records the layout of its outputs in `context`."""
    rule = _RULES.get(node.name)
    step = rule(node, context) if rule else None
    if step is None:
        step = plan_fallback(node, context)
    context.layouts.update(dict.fromkeys(node.outputs, step.layout))
    return step
