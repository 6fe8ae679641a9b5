"""The positions of the windows on an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from jaxdet.errors import InputError
from jaxdet.validation import Size, as_size

Borders = Literal["crop", "image"]
"""Where a classifier's padding is applied: at each window's edges, or only at the image's edges."""


@dataclass(frozen=True)
class Grid:
    """Windows of one size at one stride.

    Attributes:
        window: The `(height, width)` of a window in pixels.
        stride: The vertical and horizontal distance between windows in pixels.
        cover: Whether a last row and column of windows are aligned with the image's bottom and right edges.
    """

    window: tuple[int, int]
    stride: tuple[int, int]
    cover: bool

    @classmethod
    def from_arguments(cls, window: Size, stride: Size, cover: bool) -> Self:
        """Validates the arguments of a public function and returns their grid."""
        return cls(as_size(window, "window"), as_size(stride, "stride"), bool(cover))

    def check_image_shape(self, shape: tuple[int, ...]) -> None:
        """Raises `InputError` unless `shape` is that of one image that contains at least one window."""
        if len(shape) not in (2, 3):
            raise InputError(f"the image must be [height, width, channels], not {shape}; use jax.vmap for a batch")
        if shape[0] < self.window[0] or shape[1] < self.window[1]:
            raise InputError(
                f"the image, {shape[0]}x{shape[1]} (height x width), is smaller than the window, "
                f"{self.window[0]}x{self.window[1]}; pad or enlarge the image, and put its channels last"
            )

    def get_origins(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the top pixel of each row of windows and the left pixel of each column, on an image of `shape`."""
        self.check_image_shape(shape)
        return self._get_axis_origins(shape, 0), self._get_axis_origins(shape, 1)

    def count_windows(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Returns the number of rows and columns of windows on an image of `shape`."""
        row_origins, column_origins = self.get_origins(shape)
        return len(row_origins), len(column_origins)

    def _get_axis_origins(self, shape: tuple[int, ...], axis: int) -> np.ndarray:
        max_origin = shape[axis] - self.window[axis]
        origins = np.arange(0, max_origin + 1, self.stride[axis])
        return np.union1d(origins, max_origin) if self.cover else origins


def check_borders(borders: Borders) -> None:
    """Raises `InputError` unless `borders` is one of the valid strings."""
    if borders not in ("crop", "image"):
        raise InputError(f'borders must be "crop" or "image", not {borders!r}')


def window_boxes(
    shape: int | Sequence[int],
    *,
    window: Size,
    stride: Size,
    cover: bool = False,
    scale: float | tuple[float, float] = 1.0,
) -> np.ndarray:
    """Returns the box of each window of a sweep, as float32 `[rows, cols, 4]` in `[x1, y1, x2, y2]` order.

    Args:
        shape: The `(height, width)` of the swept image.
        window: The window size in pixels, an int or `(height, width)`.
        stride: The distance between windows in pixels, an int or `(vertical, horizontal)`.
        cover: Whether to add a last row and column of windows aligned with the image's edge, as in `sweep`.
        scale: The factor, or `(vertical, horizontal)` factors, by which the swept image was resized from an original.
            Boxes are in pixels of the original.

    Example:
        >>> window_boxes((32, 32), window=12, stride=2)[3, 5].tolist()
        [10.0, 6.0, 22.0, 18.0]
        >>> window_boxes((32, 32), window=12, stride=2, scale=0.5)[3, 5].tolist()
        [20.0, 12.0, 44.0, 36.0]
    """
    grid = Grid.from_arguments(window, stride, cover)
    scale_yx = np.broadcast_to(scale, 2)
    if not (scale_yx > 0).all():
        raise InputError(f"scale must be positive, not {scale!r}")
    image_shape = tuple(shape) if np.ndim(shape) else as_size(shape, "shape")  # type: ignore[arg-type]
    row_origins, column_origins = grid.get_origins(image_shape)
    top_left = np.stack(np.meshgrid(column_origins, row_origins), axis=-1)
    bottom_right = top_left + grid.window[::-1]
    boxes = np.concatenate([top_left, bottom_right], axis=-1) / np.tile(scale_yx[::-1], 2)
    return boxes.astype(np.float32)
