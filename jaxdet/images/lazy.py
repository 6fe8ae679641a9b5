"""Images whose pixels are read or computed when they are sliced."""

import functools
import itertools
import math
from collections.abc import Callable
from types import EllipsisType
from typing import NoReturn, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from jaxdet.errors import InputError
from jaxdet.images.resizing import resize_image
from jaxdet.images.sources import ImageSource, Region, SliceableArray, add_region_context, get_region_size
from jaxdet.images.white_level import attach_white_level

_MAX_READ_LENGTH = 2048  # the side of the source region that `resized_view` resizes in one step, in pixels


class LazyImage:
    """An `[H, W, 3]` image for which `image[y1:y2, x1:x2]` reads only that region and returns a NumPy array.

    Args:
        name: The name of the image in error messages.
        size: The `(height, width)` of the image.
        dtype: The dtype of the arrays that `read` returns.
        read: A function from the row and column slices of a nonempty region to its `[h, w, 3]` pixels.
        white_level: The value of white in uint16 pixels, if the file declares it. See `ImageHeader`.
    """

    ndim = 3

    def __init__(
        self,
        name: str,
        size: tuple[int, int],
        dtype: np.dtype,
        read: Callable[[Region], np.ndarray],
        white_level: int | None = None,
    ) -> None:
        self.name = name
        self.shape = (*size, 3)
        self.dtype = dtype
        self.white_level = white_level
        self._read = read

    def __getitem__(self, key: slice | tuple[slice | int | list[int] | EllipsisType, ...]) -> np.ndarray:
        indices = key if isinstance(key, tuple) else (key,)
        row_index = indices[0]
        column_index = indices[1] if len(indices) > 1 else slice(None)
        if not (_is_contiguous_slice(row_index) and _is_contiguous_slice(column_index)):
            raise InputError(f"{self.name} is read by regions, as in image[y1:y2, x1:x2], not by the index {key!r}")
        rows = range(self.shape[0])[row_index]
        columns = range(self.shape[1])[column_index]
        if rows and columns:
            region = np.s_[rows.start : rows.stop, columns.start : columns.stop]
            with add_region_context(region, self.name):
                pixels = self._read(region)
        else:
            pixels = np.empty((len(rows), len(columns), 3), self.dtype)
        return attach_white_level(pixels[:, :, *indices[2:]], self.white_level)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NoReturn:
        raise InputError(
            f"{self.name} is read by regions; pass it to sweep_tiled or detect_tiled, or load all pixels with "
            "image[:, :]"
        )

    def __repr__(self) -> str:
        return f"LazyImage({self.name!r}, shape={self.shape}, dtype={self.dtype})"


def resized_view(image: SliceableArray, shape: tuple[int, int], least: tuple[int, int] = (1, 1)) -> LazyImage:
    """Returns a lazily resized image. Slicing it interpolates bilinearly, with antialiasing and in bounded memory.

    Args:
        image: An `[H, W, 3]` array that supports `[y1:y2, x1:x2]`. uint8 stays uint8, and other dtypes become float32
            in [0, 1].
        shape: The `(height, width)` to resize to.
        least: The minimum `(height, width)` of the result. A smaller image is padded by repeating its last row and
            column.

    Example:
        >>> resized_view(np.full((600, 800, 3), 7, np.uint8), (3, 4))[1:, :].shape
        (2, 4, 3)
    """
    source = ImageSource(image)
    dtype = np.dtype(np.uint8 if source.dtype == np.uint8 else np.float32)
    padded_size = (max(shape[0], least[0]), max(shape[1], least[1]))
    return LazyImage("the resized image", padded_size, dtype, functools.partial(_read_resized_region, source, shape))


def _is_contiguous_slice(index: object) -> TypeGuard[slice]:
    return isinstance(index, slice) and index.step in (None, 1)


def _read_resized_region(source: ImageSource, resized_shape: tuple[int, int], region: Region) -> np.ndarray:
    """Returns a region of the resized image, with edge padding where `region` extends beyond `resized_shape`."""
    scales = np.divide(source.shape[:2], resized_shape)
    row_blocks = _split_into_blocks(region[0], resized_shape[0], scales[0])
    column_blocks = _split_into_blocks(region[1], resized_shape[1], scales[1])
    strips = []
    for rows in row_blocks:
        blocks = [_resize_block(source, scales, (rows, columns)) for columns in column_blocks]
        strips.append(np.concatenate(blocks, axis=1))
    pixels = np.concatenate(strips)
    height, width = get_region_size(region)
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.pad(pixels, [(0, height - pixels.shape[0]), (0, width - pixels.shape[1]), (0, 0)], mode="edge")


def _split_into_blocks(span: slice, resized_length: int, scale: float) -> list[slice]:
    """Clamps `span` to a nonempty range of the resized axis, and splits it into blocks of bounded source length."""
    start = min(span.start, resized_length - 1)
    stop = min(span.stop, resized_length)
    boundaries = [*range(start, stop, math.ceil(_MAX_READ_LENGTH / scale)), stop]
    return [slice(*bounds) for bounds in itertools.pairwise(boundaries)]


def _resize_block(source: ImageSource, scales: np.ndarray, block: Region) -> np.ndarray:
    """Computes one block of the resized image. `scales` are the source pixels per output pixel, as `[y, x]`."""
    rows, columns = block
    block_start = np.array([rows.start, columns.start]) * scales
    block_stop = np.array([rows.stop, columns.stop]) * scales
    # Read a margin that covers the filter's support, so that adjacent blocks have no seam.
    margin = np.where(scales == 1, 0, np.maximum(scales, 1) + 1)
    read_start = np.maximum(block_start - margin, 0).astype(int)
    read_stop = np.minimum(np.ceil(block_stop + margin), source.shape[:2]).astype(int)
    pixels = source.read(np.s_[int(read_start[0]) : int(read_stop[0]), int(read_start[1]) : int(read_stop[1])])
    top, left = (block_start - read_start).tolist()
    bottom, right = (np.minimum(block_stop, read_stop) - read_start).tolist()
    box = (left, top, right, bottom) if margin.any() else None
    return resize_image(pixels, get_region_size(block), box)
