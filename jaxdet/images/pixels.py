"""Validation of image arrays, and conversions between their value ranges."""

import numpy as np
from numpy.typing import ArrayLike

from jaxdet.errors import InputError

MAX_RESAMPLING_OVERSHOOT = 0.5
"""The distance by which cubic or Lanczos resampling can move float pixels outside [0, 1]."""

_MAX_UINT16 = 65535


def validate_image(value: ArrayLike, name: str, *, tolerance: float = 0) -> np.ndarray:
    """Returns a grayscale or RGB array, with or without alpha, as `[H, W, 3]` uint8, uint16 or floats in [0, 1].

    Args:
        value: The `[H, W]` or `[H, W, C]` array to validate.
        name: The name of the array in error messages.
        tolerance: The distance by which floats may lie outside [0, 1], for callers that clip them.
    """
    image = np.asarray(value)
    has_image_shape = image.ndim == 2 or (image.ndim == 3 and image.shape[2] <= 4)
    if image.size == 0 or not has_image_shape:
        raise InputError(f"{name} has shape {image.shape}; expected [H, W, 3] with channels last, or [H, W]")
    if image.dtype.kind == "i" or not np.can_cast(image.dtype, np.float64, "same_kind"):
        raise InputError(
            f"{name} has dtype {image.dtype}; expected unsigned integers, such as uint8, or floats in [0, 1]"
        )
    if image.dtype not in (np.uint8, np.uint16):
        if not np.issubdtype(image.dtype, np.floating):
            image = as_floats(image)
        minimum = float(image.min())
        maximum = float(image.max())
        if not -tolerance <= minimum <= maximum <= 1 + tolerance:
            raise InputError(
                f"{name} has values from {minimum:.8g} to {maximum:.8g}; expected floats in [0, 1], or uint8 or uint16"
            )
    return composite_alpha(image)


def composite_alpha(channels: np.ndarray) -> np.ndarray:
    """Composites an image onto a white background, and returns `[H, W, 3]` of the same dtype.

    Args:
        channels: `[H, W]` grayscale, or `[H, W, C]` grayscale, grayscale and alpha, RGB or RGBA.
    """
    channels = np.atleast_3d(channels)
    if channels.shape[-1] in (2, 4):
        color = channels[..., :-1]
        alpha = channels[..., -1:]
        if channels.dtype.kind == "f":
            channels = 1 - (1 - color) * alpha
        else:
            max_value = np.iinfo(channels.dtype).max
            product_dtype = f"u{2 * channels.itemsize}"
            weighted_inverse = (max_value - color).astype(product_dtype) * alpha
            channels = max_value - ((weighted_inverse + max_value // 2) // max_value).astype(channels.dtype)
    return channels if channels.shape[-1] == 3 else np.concatenate([channels] * 3, axis=-1)


def get_max_value(dtype: np.dtype) -> int:
    """Returns the pixel value of white: the maximum of an unsigned integer dtype, and 1 for other dtypes."""
    return np.iinfo(dtype).max if dtype.kind == "u" else 1


def as_floats(image: np.ndarray) -> np.ndarray:
    """Converts unsigned integers, or floats in [0, 1], to float32 in [0, 1]."""
    return np.divide(image, get_max_value(image.dtype), dtype=np.float32)


def as_uint16(samples: np.ndarray, max_value: int = _MAX_UINT16) -> np.ndarray:
    """Scales integers in `0..max_value`, or floats in [0, 1], to uint16 in 0..65535.

    Values outside those ranges have no standard mapping to brightness, so they raise `InputError`.
    """
    if samples.dtype.kind == "f":
        max_value = 1
    minimum = samples.min()
    maximum = samples.max()
    if not 0 <= minimum <= maximum <= max_value:
        raise InputError(
            f"the image has {samples.dtype.name} values from {minimum} to {maximum}, outside 0..{max_value}. "
            "Read the file with tifffile, scale the values to [0, 1] as the instrument requires, and pass the array"
        )
    if max_value != _MAX_UINT16:
        samples = np.rint(samples * np.float32(_MAX_UINT16 / max_value))
    return samples.astype(np.uint16)
