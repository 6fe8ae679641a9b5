"""An image pyramid packed into one array, so that a single forward pass covers all scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdet.images.resizing import PADDING_VALUE, round_up_to_stride


@dataclass(frozen=True)
class PackedImagePyramid:
    """The layout of `S` scaled copies of an image in one array.

    Attributes:
        image_shape: The `(height, width)` of the unscaled image.
        packed_shape: The `(height, width)` of the array that holds all levels.
        level_origins: The `[S, 2]` `(top, left)` of each level in that array.
        level_shapes: The `[S, 2]` `(height, width)` of each level.
    """

    image_shape: tuple[int, ...]
    packed_shape: tuple[int, int]
    level_origins: np.ndarray
    level_shapes: np.ndarray

    @classmethod
    def from_scales(cls, image_shape: tuple[int, ...], scales: Sequence[float], *, stride: int, gap_cells: int) -> Self:
        """Packs the levels into columns, largest first, aligned to `stride` and `gap_cells * stride` pixels apart.

        >>> PackedImagePyramid.from_scales((64, 96), [1, 0.5, 0.25], stride=8, gap_cells=1).level_origins.tolist()
        [[0, 0], [0, 104], [40, 104]]
        """
        exact_shapes = np.outer(sorted(scales, reverse=True), image_shape)
        level_shapes = np.maximum(np.rint(exact_shapes), 1).astype(int)
        gap = gap_cells * stride
        padded_shapes = -(-level_shapes // stride) * stride + gap
        total_height = padded_shapes[0, 0]
        total_width = 0
        column_heights: dict[int, int] = {}  # by the column's left edge
        origins = []
        for height, width in padded_shapes.tolist():
            fitting_columns = (left for left, top in column_heights.items() if top + height <= total_height)
            left = next(fitting_columns, total_width)
            top = column_heights.get(left, 0)
            origins.append((top, left))
            column_heights[left] = top + height
            total_width = max(total_width, left + width)
        packed_shape = (round_up_to_stride(total_height - gap), round_up_to_stride(total_width - gap))
        return cls(image_shape, packed_shape, np.array(origins), level_shapes)

    def pack_image(self, image: jax.Array) -> jax.Array:
        """Returns the `[*packed_shape, C]` pyramid of an `[H, W, C]` image. Each level is resized from the previous."""
        channel_count = image.shape[2]
        packed = jnp.full((*self.packed_shape, channel_count), PADDING_VALUE, image.dtype)
        level = image
        for (top, left), (height, width) in zip(self.level_origins.tolist(), self.level_shapes.tolist(), strict=True):
            level = jax.image.resize(level, (height, width, channel_count), "linear")
            packed = packed.at[top : top + height, left : left + width].set(level)
        return packed

    def get_window_boxes(self, stride: int, window_size: float) -> np.ndarray:
        """Returns `[cells, 4]` boxes in pixels of the unscaled image, one per cell of the packed feature map.

        Each box is a square of `window_size` pixels of its level, centered on the cell. Cells outside all levels get
        empty boxes.
        """
        boxes = np.zeros((self.packed_shape[0] // stride, self.packed_shape[1] // stride, 4), np.float32)
        for (top, left), level_shape in zip(self.level_origins // stride, self.level_shapes, strict=True):
            row_count, column_count = -(-level_shape // stride)
            cell_indices = np.stack(np.meshgrid(np.arange(column_count), np.arange(row_count)), axis=-1)
            centers = (cell_indices + 0.5) * stride
            level_boxes = np.concatenate([centers - window_size / 2, centers + window_size / 2], axis=-1)
            xy_scale = (self.image_shape / level_shape)[::-1]
            boxes[top : top + row_count, left : left + column_count] = level_boxes * np.tile(xy_scale, 2)
        return boxes.reshape(-1, 4)
