"""Arranging stored rows into segments, along which an ordinary convolution or pool computes every unique output.

The taps of the unique outputs are arbitrary rows of the data, but fast kernels only slide over consecutive rows. So
the input rows are copied into equally long segments, the kernel runs on these as a batch, and the outputs are gathered
from its result. The docstrings here say "row" for columns too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdet.windows.indexing.gather import gather_by_offsets, gather_patches, gather_positions
from jaxdet.windows.indexing.value_numbering import PAD, Filter, Numbering, get_filter_options, number_filter_outputs

_ROW_COPY_COST = 0.3  # relative to computing one output row
_UNUSED = PAD - 1


@dataclass(frozen=True, eq=False)
class Segments:
    """Equally long sequences of input rows. Filtering each yields all unique output rows, and some unused ones.

    Attributes:
        input_indices: The `[segment count, length]` value numbers of the input rows.
        axis_filter: The filter to apply along each segment.
        output_segments: For each unique output row, the index of the segment that yields it.
        output_offsets: For each unique output row, its index among the outputs of that segment.
    """

    input_indices: np.ndarray
    axis_filter: Filter
    output_segments: np.ndarray
    output_offsets: np.ndarray


def find_single_segment(taps: np.ndarray, input_count: int) -> Segments | None:
    """Returns one segment if a strided, dilated and padded filter over the stored rows reads exactly `taps`.

    Args:
        taps: The `[output count, filter size]` value numbers that each unique output reads.
        input_count: The number of stored input rows.
    """
    is_input = taps != PAD
    if not is_input.any():
        return None
    dilation = _get_first_difference(taps.T)
    stride = _get_first_difference(taps)
    if min(stride, dilation) < 1:
        return None

    output_count, filter_size = taps.shape
    indices = stride * np.arange(output_count)[:, None] + dilation * np.arange(filter_size)
    indices += int((taps - indices)[is_input][0])
    is_padding = (indices < 0) | (indices >= input_count)
    if (np.where(is_padding, PAD, indices) != taps).any():
        return None

    start = int(indices[0, 0])
    stop = int(indices[-1, -1]) + 1
    padding = (max(-start, 0), max(stop - input_count, 0))
    return Segments(
        input_indices=np.arange(max(start, 0), min(stop, input_count))[None],
        axis_filter=Filter(filter_size, stride, dilation, padding),
        output_segments=np.zeros(output_count, int),
        output_offsets=np.arange(output_count),
    )


def plan_segments(
    numbering: Numbering,
    axis_filter: Filter,
    *,
    estimate_cost: Callable[[int], float] = float,
    allow_dilation: bool = True,
) -> Segments:
    """Returns the cheapest segments that yield the unique outputs of `axis_filter` on `numbering`.

    Args:
        numbering: The value numbers of the filter's input.
        axis_filter: The filter as the classifier applies it to a crop.
        estimate_cost: Maps the number of outputs of one segment to the relative time to compute them.
        allow_dilation: Whether the filter along the segments may be dilated.
    """
    output_numbering, taps = number_filter_outputs(numbering, axis_filter)
    single_segment = find_single_segment(taps, numbering.unique_count)
    if single_segment and (allow_dilation or single_segment.axis_filter.dilation == 1):
        return single_segment

    # Ordered by dilation phase within each window, most outputs read the previous output's taps shifted by `stride`.
    # The last outputs of a window and the first outputs of the next even overlap in the padding between them.
    common_factor = math.gcd(axis_filter.stride, axis_filter.dilation)
    stride = min(axis_filter.stride // common_factor, axis_filter.size)
    order = _order_outputs_by_phase(output_numbering, phase_count=axis_filter.dilation // common_factor)
    taps = taps[order]
    slots = _assign_slots(taps, stride)

    def estimate_total_cost(slots_per_segment: int) -> float:
        copy_cost = _ROW_COPY_COST * (slots_per_segment + axis_filter.size / stride - 1)
        segment_count = len(_find_segment_starts(slots, slots_per_segment))
        return segment_count * (estimate_cost(slots_per_segment) + copy_cost)

    # The candidates are short segments, up to slightly more than one window, and a single segment for all slots.
    slot_count = int(slots[-1]) + 1
    search_limit = min(slot_count, max(output_numbering.size + 4, 32), 128)
    slots_per_segment = min([*range(1, search_limit), slot_count], key=estimate_total_cost)
    starts = _find_segment_starts(slots, slots_per_segment)
    output_segments = np.searchsorted(starts, slots, side="right") - 1
    output_offsets = slots - starts[output_segments]

    segment_length = (slots_per_segment - 1) * stride + axis_filter.size
    input_indices = np.full((len(starts), segment_length), _UNUSED)
    tap_offsets = output_offsets[:, None] * stride + np.arange(axis_filter.size)
    input_indices[output_segments[:, None], tap_offsets] = taps
    inverse_order = np.argsort(order)
    return Segments(
        input_indices=_fill_unused_rows(input_indices),
        axis_filter=Filter(axis_filter.size, stride),
        output_segments=output_segments[inverse_order],
        output_offsets=output_offsets[inverse_order],
    )


def filter_segments(
    apply_filter: Callable[..., jax.Array], data: jax.Array, rows: Segments, cols: Segments, fill_value: ArrayLike = 0
) -> jax.Array:
    """Computes the unique outputs of a convolution or pool by running it on the segments of `data`.

    Args:
        apply_filter: A function of an `[N, H, W, C]` array and `FilterOptions`, from `jaxdet.kernels`.
        data: The `[unique rows, unique columns, N, C]` input.
        rows: The vertical segments.
        cols: The horizontal segments.
        fill_value: The value of padding.

    Returns:
        The `[unique output rows, unique output columns, N, output channels]` data.
    """
    patches = gather_patches(data, rows.input_indices, cols.input_indices, fill_value)
    patches = jnp.moveaxis(patches, 4, 2)  # [row segments, column segments, N, H, W, C]
    options = get_filter_options([rows.axis_filter, cols.axis_filter])
    outputs = apply_filter(patches.reshape(-1, *patches.shape[3:]), **options)
    outputs = jnp.moveaxis(outputs.reshape(*patches.shape[:3], *outputs.shape[1:]), 2, 4)
    row_segment_count, column_segment_count, height, width = outputs.shape[:4]
    if row_segment_count == column_segment_count == 1:
        return gather_positions(outputs[0, 0], rows.output_offsets, cols.output_offsets)
    row_offsets = (rows.output_segments * column_segment_count * height + rows.output_offsets) * width
    column_offsets = cols.output_segments * height * width + cols.output_offsets
    return gather_by_offsets(outputs.reshape(-1, *outputs.shape[4:]), row_offsets[None], column_offsets[None])[0, 0]


def _get_first_difference(taps: np.ndarray) -> int:
    """Returns the first difference between vertically adjacent entries that are not `PAD`, or 1 if there are none."""
    differences = np.diff(taps, axis=0)[(taps[1:] != PAD) & (taps[:-1] != PAD)]
    return int(differences[0]) if len(differences) else 1


def _order_outputs_by_phase(numbering: Numbering, phase_count: int) -> np.ndarray:
    """Returns the value numbers by first occurrence, visiting each window's positions modulo `phase_count`."""
    positions = np.argsort(np.arange(numbering.size) % phase_count, kind="stable")
    _, first_occurrences = np.unique(numbering.value_numbers[:, positions], return_index=True)
    return np.argsort(first_occurrences)


def _assign_slots(taps: np.ndarray, stride: int) -> np.ndarray:
    """Returns the index of each output in the result of one long filter, with consecutive taps overlapped maximally."""
    output_count, filter_size = taps.shape
    gaps = np.full(output_count - 1, math.ceil(filter_size / stride))  # no overlap
    for gap in range((filter_size - 1) // stride, 0, -1):
        shift = gap * stride
        overlaps = (taps[:-1, shift:] == taps[1:, :-shift]).all(axis=1)
        gaps[overlaps] = gap
    return np.concatenate([[0], np.cumsum(gaps)])


def _find_segment_starts(slots: np.ndarray, slots_per_segment: int) -> np.ndarray:
    """Returns the first slot of each segment, which is the first of `slots` that earlier segments do not cover."""
    next_starts = np.searchsorted(slots, slots + slots_per_segment).tolist()
    starts = [0]
    while next_starts[starts[-1]] < len(slots):
        starts.append(next_starts[starts[-1]])
    return slots[starts]


def _fill_unused_rows(input_indices: np.ndarray) -> np.ndarray:
    """Replaces `_UNUSED` with the preceding input row. Zeros would fail the kernels' dynamic-range check."""
    input_offsets = np.where(input_indices >= 0, np.arange(input_indices.shape[1]), 0)
    preceding_offsets = np.maximum.accumulate(input_offsets, axis=1)
    preceding_rows = np.take_along_axis(input_indices, preceding_offsets, axis=1)
    return np.where(input_indices == _UNUSED, preceding_rows, input_indices)
