"""Resizing and padding images on the host."""

import numpy as np
from PIL import Image

from jaxdet.images.pixels import as_floats

PADDING_VALUE = 0.45  # the value of pixels outside an image, close to the ImageNet mean
_STRIDE_MULTIPLE = 32  # a multiple of every common backbone stride
_ROWS_PER_STRIP = 8  # the number of rows that are interpolated together, so that they fit in the CPU cache


def round_up_to_stride(length: float) -> int:
    """Rounds `length` up to a multiple of 32, which every common backbone stride divides."""
    return int(-(-length // _STRIDE_MULTIPLE) * _STRIDE_MULTIPLE)


def resize_image(image: np.ndarray, shape: tuple[int, int], box: tuple[float, ...] | None = None) -> np.ndarray:
    """Resizes an image bilinearly, with antialiasing.

    Args:
        image: `[H, W, 3]` pixels. uint8 stays uint8, and other dtypes become float32 in [0, 1].
        shape: The `(height, width)` of the result.
        box: The `[x1, y1, x2, y2]` region to resize; by default the entire image. Passing it also disables the initial
            box-filter reduction, which is faster but would leave seams between adjacent regions.
    """
    if image.shape[:2] == shape and box is None:
        return image if image.dtype == np.uint8 else as_floats(image)

    def resize_with_pillow(pixels: np.ndarray) -> np.ndarray:
        resized = Image.fromarray(pixels).resize(
            shape[::-1],
            Image.Resampling.BILINEAR,
            box=box,  # type: ignore[arg-type]
            reducing_gap=3 if box is None else None,
        )
        return np.asarray(resized)

    if image.dtype == np.uint8:
        return resize_with_pillow(image)
    # Pillow's float images have a single channel.
    channels = [resize_with_pillow(as_floats(image[..., channel])) for channel in range(3)]
    return np.dstack(channels).clip(0, 1)


def resize_without_antialiasing(image: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resizes `[H, W, 3]` to float32 in [0, 1], bilinearly and without antialiasing, like PyTorch's `interpolate`."""
    height, width = shape
    top_rows, bottom_rows, row_weights = _get_linear_taps(image.shape[0], height)
    left_columns, right_columns, column_weights = _get_linear_taps(image.shape[1], width)

    # The horizontal pass indexes rows that are flattened to `[W * 3]`.
    left_indices = (3 * left_columns[:, None] + np.arange(3)).ravel()
    right_indices = (3 * right_columns[:, None] + np.arange(3)).ravel()
    column_weights = column_weights.repeat(3)

    resized = np.empty((height, 3 * width), np.float32)
    for start in range(0, height, _ROWS_PER_STRIP):
        strip = slice(start, start + _ROWS_PER_STRIP)
        top = as_floats(image[top_rows[strip]])
        bottom = as_floats(image[bottom_rows[strip]])
        rows = _interpolate_inplace(top, bottom, row_weights[strip, None, None]).reshape(len(top), -1)
        resized[strip] = _interpolate_inplace(rows.take(left_indices, 1), rows.take(right_indices, 1), column_weights)
    return resized.reshape(height, width, 3)


def pad_image(image: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Returns float32 `[*shape, 3]` with `image` at the top left and `PADDING_VALUE` elsewhere."""
    padded = np.full((*shape, 3), PADDING_VALUE, np.float32)
    padded[: image.shape[0], : image.shape[1]] = as_floats(image)
    return padded


def _get_linear_taps(input_length: int, output_length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the lower and upper input index of each output pixel, and the weight of the upper one."""
    scale = np.float32(input_length / output_length)
    coordinates = (scale * (np.arange(output_length) + 0.5) - 0.5).astype(np.float32).clip(0, input_length - 1)
    lower = coordinates.astype(np.intp)
    upper = np.minimum(lower + 1, input_length - 1)
    return lower, upper, (coordinates - lower).astype(np.float32)


def _interpolate_inplace(start: np.ndarray, end: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns `start + (end - start) * weights`, computed in the buffer of `end`."""
    end -= start
    end *= weights
    return np.add(start, end, out=end)
