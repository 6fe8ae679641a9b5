"""Dividing the windows along one image axis into strips of equal length. A block or tile is a pair of strips."""

import math
from typing import NamedTuple

import numpy as np

from jaxdet.windows.grid import Grid
from jaxdet.windows.planning.block import Origins, plan_block
from jaxdet.windows.tracing.graph import Graph


class Strips(NamedTuple):
    """Ranges of the image's rows, or columns, that have the same length and the same windows.

    Attributes:
        starts: The first pixel of each strip.
        extent: The length of each strip in pixels.
        origins: The first pixel of each window, relative to its strip's start.
        window_indices: For each window of the image that the strips provide, its index among all
            `len(starts) * len(origins)` windows that they compute.
    """

    starts: np.ndarray
    extent: int
    origins: Origins
    window_indices: np.ndarray


def split_into_strips(
    origins: np.ndarray, length: int, window: int, stride: int, *, max_window_count: int, halo: int | None
) -> list[Strips]:
    """Divides the windows along one axis into strips.

    Args:
        origins: The first pixel of each window. With `cover`, the last may not be a multiple of `stride`.
        length: The image's length along the axis in pixels.
        window: The window's length in pixels.
        stride: The distance between windows in pixels.
        max_window_count: The maximum number of windows at multiples of `stride` that each strip provides.
        halo: The number of pixels beyond a window that its result depends on. If an int, including 0, the result is
            one `Strips` that extends to `length`. If `None`, the window that `cover` adds may be a second `Strips`.
    """
    window_indices = np.arange(len(origins))
    regular_count = (length - window) // stride + 1
    halo_window_count = math.ceil((halo or 0) / stride)
    provided_count = math.ceil(regular_count / math.ceil(regular_count / max_window_count))
    computed_count = provided_count + 2 * halo_window_count
    if computed_count >= regular_count:
        extent = int(origins[-1]) + window if halo is None else length
        return [Strips(np.array([0]), extent, tuple(origins.tolist()), window_indices)]

    # The last strip is shifted back to overlap the previous one, so that all share one shape and one compiled program.
    first_windows = np.arange(0, regular_count, provided_count) - halo_window_count
    first_windows = np.clip(first_windows, 0, regular_count - computed_count)
    starts = first_windows * stride
    strip_indices = np.minimum(window_indices, regular_count - 1) // provided_count
    local_indices = window_indices - first_windows[strip_indices]
    local_origins = tuple(range(0, computed_count * stride, stride))
    cover_origins = origins[regular_count:].tolist()

    if halo is None:
        indices = (strip_indices * computed_count + local_indices)[:regular_count]
        regular_strips = Strips(starts, local_origins[-1] + window, local_origins, indices)
        cover_strips = [Strips(np.array([origin]), window, (0,), np.array([0])) for origin in cover_origins]
        return [regular_strips, *cover_strips]

    # Every strip computes the window that `cover` adds, but only the last strip's result is used.
    last_start = int(starts[-1])
    local_origins += tuple(origin - last_start for origin in cover_origins)
    return [Strips(starts, length - last_start, local_origins, strip_indices * len(local_origins) + local_indices)]


def split_grid_into_strips(
    grid: Grid, image_shape: tuple[int, ...], max_window_counts: tuple[int, int], halo: int | None
) -> tuple[list[Strips], list[Strips]]:
    """Returns `split_into_strips` for the rows and for the columns of `grid`."""
    origins = grid.get_origins(image_shape)
    row_strips, column_strips = (
        split_into_strips(
            origins[axis],
            image_shape[axis],
            grid.window[axis],
            grid.stride[axis],
            max_window_count=max_window_counts[axis],
            halo=halo,
        )
        for axis in (0, 1)
    )
    return row_strips, column_strips


def compute_halo(graph: Graph, grid: Grid, image_shape: tuple[int, ...], *, differentiable: bool = False) -> int:
    """Returns the number of pixels beyond a window that its result depends on under `borders="image"`."""
    (rows,), (cols,) = split_grid_into_strips(grid, image_shape, max_window_counts=(2, 2), halo=0)
    origins = (rows.origins, cols.origins)
    block = plan_block(graph, origins, (rows.extent, cols.extent), borders="image", differentiable=differentiable)
    return sum(step.halo for step in block.trunk.steps)
