"""Reading regions of images and masks that are not in memory."""

import contextlib
import os
from collections.abc import Iterator
from typing import Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.images.memory_map import copy_to_memory

type Region = tuple[slice, slice]
"""The rows and the columns of a rectangle, each with an explicit `start` and `stop`."""

# The first tile of a row decodes or pages in much of that row, so reads are bursty and need a deep queue.
TILE_PREFETCH_BYTES = 256 << 20


class SliceableArray(Protocol):
    """An array that supports `[y1:y2, x1:x2]`, such as a NumPy, Zarr or HDF5 array or a `LazyImage`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, region: Region, /) -> ArrayLike: ...


class RegionError(InputError):
    """A region of an image cannot be read. The message gives its rows and columns."""


def get_region_size(region: Region) -> tuple[int, int]:
    """Returns the `(height, width)` of a region."""
    rows, columns = region
    return rows.stop - rows.start, columns.stop - columns.start


@contextlib.contextmanager
def add_region_context(region: Region, name: str) -> Iterator[None]:
    """Converts an exception in the block to a `RegionError` that names `region` and the image `name`.

    A `RegionError` from a nested reader, which names the region of the underlying file, propagates unchanged.
    """
    try:
        yield
    except (RegionError, MemoryError):
        raise
    except Exception as error:  # Each array library raises different exception types.
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        rows, columns = region
        raise RegionError(
            f"cannot read rows {rows.start}:{rows.stop}, columns {columns.start}:{columns.stop} of {name}: {cause}"
        ) from error


class ImageSource:
    """A validated `[H, W]` or `[H, W, C]` array that is read on the host, one region at a time.

    Attributes:
        array: The underlying array.
        name: The name of the array in error messages.
        shape: The shape of the array.
    """

    def __init__(self, array: SliceableArray, name: str = "the image") -> None:
        if isinstance(array, str | os.PathLike):
            raise InputError(f"{name} must be an array, not a path; use jaxdet.open_image({str(array)!r})")
        if isinstance(array, jax.core.Tracer):
            raise InputError(f"{name} is read on the host and cannot be traced; under jit, vmap or grad use sweep")
        if not (hasattr(array, "shape") and hasattr(array, "__getitem__")):
            raise InputError(f"{name} must have a shape and be sliceable; got a {type(array).__name__}")
        self.array: SliceableArray = np.asarray(array) if isinstance(array, jax.Array) else array
        self.name = name
        self.shape = tuple(map(int, array.shape))
        if len(self.shape) not in (2, 3) or not all(self.shape):
            raise InputError(f"{name} must be [height, width, channels] or [height, width], not {self.shape}")

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the arrays that `read` returns. Reads one pixel if the array declares no NumPy dtype."""
        dtype = getattr(self.array, "dtype", None)
        return dtype.newbyteorder("=") if isinstance(dtype, np.dtype) else self.read(np.s_[0:1, 0:1]).dtype

    def read(self, region: Region) -> np.ndarray:
        """Returns an in-memory copy of `region`, which must lie inside the image."""
        rows, columns = region
        expected_shape = (*get_region_size(region), *self.shape[2:])
        with add_region_context(region, self.name):
            pixels = copy_to_memory(self.array[rows, columns])
            if pixels.shape != expected_shape:
                raise InputError(f"slicing returned an array of shape {pixels.shape}; expected {expected_shape}")
        return pixels


class RegionMask:
    """A 2-D array of any resolution that is stretched over an image. Nonzero cells mark the region of interest.

    Attributes:
        cells: The source of the mask's cells.
        shape: The shape of the image.
    """

    def __init__(self, array: SliceableArray, shape: tuple[int, ...]) -> None:
        self.cells = ImageSource(array, "the mask")
        self.shape = shape
        if len(self.cells.shape) != 2:
            raise InputError(f"the mask must be [height, width], not {self.cells.shape}")

    def find_overlapping_windows(
        self, row_origins: np.ndarray, column_origins: np.ndarray, window_size: tuple[int, int]
    ) -> np.ndarray:
        """Returns `[R, C]` booleans: whether each window of a grid overlaps a nonzero cell.

        Args:
            row_origins: `[R]` ascending top edges of the windows, in image pixels.
            column_origins: `[C]` ascending left edges of the windows, in image pixels.
            window_size: The `(height, width)` of a window, in image pixels.
        """
        row_starts, row_stops = self._get_cell_ranges(row_origins, window_size[0], axis=0)
        column_starts, column_stops = self._get_cell_ranges(column_origins, window_size[1], axis=1)
        top = int(row_starts[0])
        left = int(column_starts[0])
        is_nonzero = self.cells.read(np.s_[top : int(row_stops[-1]), left : int(column_stops[-1])]) != 0
        by_window_row = _reduce_any_over_ranges(is_nonzero, row_starts - top, row_stops - top)
        return _reduce_any_over_ranges(by_window_row.T, column_starts - left, column_stops - left).T

    def _get_cell_ranges(self, origins: np.ndarray, window_length: int, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the start and stop indices of the cells that each window overlaps along `axis`."""
        cell_count = self.cells.shape[axis]
        image_length = self.shape[axis]
        starts = origins * cell_count // image_length
        stops = -(-(origins + window_length) * cell_count // image_length)  # rounded up
        return starts, stops


def _reduce_any_over_ranges(flags: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Returns the logical OR of the rows of `flags` in each range `start:stop`."""
    return np.stack([flags[start:stop].any(axis=0) for start, stop in zip(starts, stops, strict=True)])
