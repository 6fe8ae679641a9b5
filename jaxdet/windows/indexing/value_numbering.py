"""Value numbering of the rows, or the columns, of all windows.

Two positions get the same value number if they are computed from the same value numbers, with padding as a number of
its own. They then hold equal values for any pixels and weights, so the sweep computes and stores them once. Rows and
columns are numbered independently; the docstrings here say "row" for both. Everything runs in NumPy at trace time.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PAD = -1
"""The value number of a padding position."""


class Edge(IntEnum):
    """The image edge that a narrow slice was taken from, as reflection padding does under `borders="image"`."""

    START = -1
    NONE = 0
    END = 1


@dataclass(frozen=True, eq=False)
class Numbering:
    """The value numbers along one image axis: position `y` of window `i` is stored row `value_numbers[i, y]`.

    Attributes:
        value_numbers: The `[window_count, size]` table of indices into the stored rows.
        unique_count: The number of stored rows.
        pixel_stride: The distance between neighboring positions in pixels, which is the product of the strides so far.
        edge: The image edge that the rows were sliced from. Set only when the image is treated as a single window.
    """

    value_numbers: np.ndarray
    unique_count: int
    pixel_stride: int = 1
    edge: Edge = Edge.NONE

    @property
    def window_count(self) -> int:
        """The number of windows along this axis."""
        return self.value_numbers.shape[0]

    @property
    def size(self) -> int:
        """The number of positions in each window."""
        return self.value_numbers.shape[1]


class Filter(NamedTuple):
    """The geometry of a convolution or pool along one axis.

    Attributes:
        size: The number of taps.
        stride: The distance between the first taps of neighboring outputs.
        dilation: The distance between neighboring taps.
        padding: The number of positions added before and after the input. Negative values trim the input.
        input_dilation: The distance to which inputs are spread, as in a transposed convolution.
    """

    size: int
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)
    input_dilation: int = 1


class FilterOptions(TypedDict):
    """The keyword arguments that `kernels.conv` and `kernels.pool` have in common."""

    stride: tuple[int, int]
    dilation: tuple[int, int]
    padding: tuple[tuple[int, int], tuple[int, int]]


def get_filter_options(filters: Sequence[Filter]) -> FilterOptions:
    """Converts a vertical and a horizontal filter to keyword arguments for `jaxdet.kernels`."""
    vertical, horizontal = filters
    return FilterOptions(
        stride=(vertical.stride, horizontal.stride),
        dilation=(vertical.dilation, horizontal.dilation),
        padding=(vertical.padding, horizontal.padding),
    )


def assign_value_numbers(input_indices: np.ndarray, pixel_stride: int = 1) -> tuple[Numbering, np.ndarray]:
    """Assigns one value number to all positions that read the same inputs.

    Args:
        input_indices: The `[window_count, size, k]` value numbers of the `k` inputs of each position.
        pixel_stride: The `pixel_stride` of the result.

    Returns:
        The numbering, and the `[unique_count, k]` inputs of each value number, in lexicographic order.
    """
    flat_indices = input_indices.reshape(-1, input_indices.shape[-1])
    order = np.lexsort(flat_indices.T[::-1])
    sorted_indices = flat_indices[order]
    differs_from_previous = (sorted_indices[1:] != sorted_indices[:-1]).any(axis=1)
    is_first = np.concatenate([[True], differs_from_previous])
    value_numbers = np.empty(len(flat_indices), np.int32)
    value_numbers[order] = np.cumsum(is_first) - 1
    numbering = Numbering(value_numbers.reshape(input_indices.shape[:2]), int(is_first.sum()), pixel_stride)
    return numbering, sorted_indices[is_first]


def compact_value_numbers(value_numbers: np.ndarray, pixel_stride: int = 1) -> tuple[Numbering, np.ndarray]:
    """Renumbers a table without gaps. Also returns the `[unique_count, 1]` old number of each new number."""
    return assign_value_numbers(value_numbers[..., None], pixel_stride)


@functools.lru_cache(maxsize=64)
def number_pixels(origins: tuple[int, ...], size: int) -> tuple[Numbering, np.ndarray]:
    """Numbers the pixels of windows of `size` at `origins`. Also returns the `[unique_count, 1]` pixel indices."""
    return compact_value_numbers(np.add.outer(origins, np.arange(size)).astype(np.int32))


@functools.lru_cache(maxsize=512)
def number_filter_outputs(numbering: Numbering, axis_filter: Filter) -> tuple[Numbering, np.ndarray]:
    """Numbers the outputs of a convolution or pool. Also returns the `[unique_count, taps]` inputs of each output.

    Two windows of four pixels at a distance of one pixel share only output 3, which reads pixels 1, 2 and 3:

    >>> pixels, _ = number_pixels((0, 1), 4)
    >>> outputs, taps = number_filter_outputs(pixels, Filter(3, padding=(1, 1)))
    >>> outputs.value_numbers.tolist()
    [[0, 2, 3, 4], [1, 3, 5, 6]]
    >>> taps[3].tolist(), taps[4].tolist()
    ([1, 2, 3], [2, 3, -1])
    """
    padded = pad_value_numbers(numbering.value_numbers, *axis_filter.padding, axis_filter.input_dilation - 1)
    extent = (axis_filter.size - 1) * axis_filter.dilation + 1
    taps = sliding_window_view(padded, extent, axis=1)[:, :: axis_filter.stride, :: axis_filter.dilation]
    return assign_value_numbers(taps, numbering.pixel_stride * axis_filter.stride)


@functools.lru_cache(maxsize=512)
def number_elementwise_outputs(*operands: Numbering) -> tuple[Numbering, np.ndarray]:
    """Numbers the outputs of an elementwise operation. Also returns the `[unique_count, operands]` inputs of each.

    If an operand already has the resulting numbering, that object is returned, so that the identity-keyed caches hit.
    """
    tables = np.broadcast_arrays(*(operand.value_numbers for operand in operands))
    size = tables[0].shape[1]
    pixel_stride = max(operand.pixel_stride for operand in operands if operand.size == size)
    numbering, input_indices = assign_value_numbers(np.stack(tables, axis=-1), pixel_stride)
    for operand in operands:
        if operand.pixel_stride == pixel_stride and np.array_equal(operand.value_numbers, numbering.value_numbers):
            return operand, input_indices
    return numbering, input_indices


@functools.lru_cache(maxsize=64)
def make_unshared_numbering(window_count: int, pixel_stride: int) -> Numbering:
    """Returns the numbering in which each window has one position, shared with no other window."""
    return Numbering(np.arange(window_count, dtype=np.int32)[:, None], window_count, pixel_stride)


def pad_value_numbers(value_numbers: np.ndarray, before: int, after: int, interior: int = 0) -> np.ndarray:
    """Pads each window's value numbers with `PAD`. As in `lax.pad`, a negative `before` or `after` trims."""
    window_count, size = value_numbers.shape
    dilated = np.full((window_count, (size - 1) * (interior + 1) + 1), PAD, np.int32)
    dilated[:, :: interior + 1] = value_numbers
    padded = np.pad(dilated, ((0, 0), (max(before, 0), max(after, 0))), constant_values=PAD)
    return padded[:, max(-before, 0) : padded.shape[1] - max(-after, 0)]
