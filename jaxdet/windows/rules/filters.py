"""Value numbering of 2-D filters, which the rules for convolutions, dense layers and pools have in common."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdet.windows.indexing.segments import find_single_segment
from jaxdet.windows.indexing.value_numbering import Filter, Numbering, number_filter_outputs
from jaxdet.windows.rules.step import RuleContext
from jaxdet.windows.tracing.graph import Node, Var

# Above this ratio of unique outputs to all windows' outputs, copying rows into segments costs more than sharing saves.
_MAX_UNIQUE_OUTPUT_RATIO = 0.75
LOW_SHARING_REASON = "almost every position depends on padding, so too few outputs are shared"


class SlidingFilter(NamedTuple):
    """A 2-D filter applied to a feature map. Each field has one entry for the rows and one for the columns.

    Attributes:
        dims: The feature map's dimension along the image axis.
        filters: The filter's geometry.
        input_numberings: The value numbers of the feature map.
        output_numberings: The value numbers of the filter's output.
        taps: The `[unique outputs, filter size]` input value numbers that each unique output reads.
    """

    dims: list[int]
    filters: list[Filter]
    input_numberings: list[Numbering]
    output_numberings: list[Numbering]
    taps: list[np.ndarray]

    @property
    def halo(self) -> int:
        """The largest padding, in image pixels."""
        return max(max(self.filters[axis].padding) * self.input_numberings[axis].pixel_stride for axis in (0, 1))

    @property
    def is_single_segment(self) -> bool:
        """Whether one ordinary pass over the stored data yields all unique outputs, with no gather."""
        return all(find_single_segment(self.taps[axis], self.input_numberings[axis].unique_count) for axis in (0, 1))

    def is_sharing_profitable(self, context: RuleContext) -> bool:
        """Returns whether computing the unique outputs is faster than filtering a batch of all windows."""
        unique_ratio = math.prod(output.unique_count / output.value_numbers.size for output in self.output_numberings)
        return context.is_whole_image or unique_ratio <= _MAX_UNIQUE_OUTPUT_RATIO or self.is_single_segment


def make_sliding_filter(feature_map: Var, filters: dict[int, Filter], context: RuleContext) -> SlidingFilter | None:
    """Numbers the outputs of `filters`, which are keyed by the dimension of `feature_map` that they slide along.

    Returns `None` unless those dimensions are exactly the ones that run along the image's rows and columns.
    """
    layout = context.layouts[feature_map]
    shared_dims = layout.shared_dims
    if not shared_dims:
        return None
    # An image axis without a dimension can take a filtered dimension of size 1.
    unit_dims = [dim for dim in filters if feature_map.shape[dim] == 1 and dim not in shared_dims]
    dims = []
    for _, dim in layout:
        if dim is not None:
            dims.append(dim)
        elif unit_dims:
            dims.append(unit_dims.pop())
        else:
            return None
    is_transposed = any(axis_filter.input_dilation > 1 for axis_filter in filters.values())
    if set(dims) != set(filters) or (context.is_whole_image and is_transposed):
        return None
    axis_filters = [filters[dim] for dim in dims]
    input_numberings = [numbering for numbering, _ in layout]
    output_numberings, taps = zip(*map(number_filter_outputs, input_numberings, axis_filters), strict=True)
    return SlidingFilter(dims, axis_filters, input_numberings, list(output_numberings), list(taps))


def find_unflattened_map(var: Var, dims: Sequence[int], context: RuleContext) -> tuple[Var, list[int]]:
    """Returns the feature map that `var` is a reshape of, and the map's dimensions that `dims` were merged from.

    Returns `var` and `dims` if `var` is not a reshaped map, or if one of `dims` covers only part of a map's dimension.
    """
    feature_map = var
    while not context.layouts[feature_map].shared_dims:
        node = feature_map.producer
        if node is None or node.inputs[0] not in context.layouts or not _preserves_element_order(node):
            break
        feature_map = node.inputs[0]
    if feature_map is var:
        return var, list(dims)

    cumulative_sizes = [math.prod(feature_map.shape[: dim + 1]) for dim in range(len(feature_map.shape))]
    map_dims: list[int] = []
    for dim in dims:
        start = math.prod(var.shape[:dim])
        stop = start * var.shape[dim]
        if not {start, stop} <= {1, *cumulative_sizes}:
            return var, list(dims)
        for map_dim, cumulative_size in enumerate(cumulative_sizes):
            if start < cumulative_size <= stop and feature_map.shape[map_dim] > 1:
                map_dims.append(map_dim)
    return feature_map, map_dims


def _preserves_element_order(node: Node) -> bool:
    if node.name == "reshape":
        return not node.params["dimensions"]  # `dimensions` transposes first
    return node.name in ("squeeze", "broadcast_in_dim") and node.inputs[0].size == node.outputs[0].size
