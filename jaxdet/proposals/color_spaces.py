"""Downscaling, color conversion and smoothing of `[C, H, W]` float32 planes with values from 0 to 255."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from jaxdet.images.pixels import get_max_value

type ColorConversion = Callable[[np.ndarray], np.ndarray]
"""A function from `[3, H, W]` RGB planes to the `[C, H, W]` planes of a color space."""

_PIXELS_PER_STRIP = 2**19
_BLUR_SIGMA = 0.8
_BLUR_RADIUS = 2
_EPSILON = np.float32(1e-6)
# From linear sRGB to CIE XYZ, normalized by the D65 white point.
_RGB_TO_XYZ = np.array([[0.433953, 0.376219, 0.189828], [0.212671, 0.715160, 0.072169], [0.017758, 0.109477, 0.872765]])


def as_rgb_planes(image: np.ndarray, max_pixels: int) -> np.ndarray:
    """Returns the `[3, H, W]` RGB planes of a result of `as_pixels`, downscaled to at most `max_pixels` pixels."""
    height, width = _get_downscaled_size(image.shape[0], image.shape[1], max_pixels)
    planes = np.stack([_downscale_plane(plane, height, width) for plane in np.moveaxis(image, 2, 0)])
    planes /= np.float32(get_max_value(image.dtype) / 255)
    return planes.clip(0, 255)


def _get_downscaled_size(height: int, width: int, max_pixels: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(max_pixels / (height * width)))
    # If one side is rounded up to 1 pixel, the other can exceed `max_pixels`.
    new_height = min(max(1, int(height * scale)), max_pixels)
    new_width = min(max(1, int(width * scale)), max_pixels)
    return new_height, new_width


def _downscale_plane(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes a plane to float32. The horizontal pass runs in strips, so a large plane is never converted at once.

    `resize_image` is not equivalent: it rounds uint8 results and applies a box filter first, which changes the
    segmentation, and it converts entire planes of other dtypes to floats.
    """
    if plane.shape == (height, width):
        return plane.astype(np.float32)
    rows_per_strip = math.ceil(_PIXELS_PER_STRIP / plane.shape[1])
    strips = (plane[start : start + rows_per_strip] for start in range(0, len(plane), rows_per_strip))
    narrowed = np.concatenate([_resize_as_float(strip, len(strip), width) for strip in strips])
    return _resize_as_float(narrowed, height, width)


def _resize_as_float(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def convert_to_hue(rgb: np.ndarray) -> np.ndarray:
    """Returns the `[1, H, W]` hue, where 0 and 255 are both red. Gray pixels have hue 0."""
    red, green, blue = rgb
    value = rgb.max(axis=0)
    chroma = np.maximum(value - rgb.min(axis=0), _EPSILON)
    # The hue in units of 60 degrees, multiplied by the chroma.
    scaled_hue = np.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    scaled_hue = np.where(value == red, green - blue + 6 * chroma * (green < blue), scaled_hue)
    return (scaled_hue / chroma * (255 / 6))[None]


def convert_to_hsv(rgb: np.ndarray) -> np.ndarray:
    """Returns the `[3, H, W]` hue, saturation and value."""
    value = rgb.max(axis=0)
    saturation = 255 * (value - rgb.min(axis=0)) / np.maximum(value, _EPSILON)
    return np.stack([convert_to_hue(rgb)[0], saturation, value])


def convert_to_lab(rgb: np.ndarray) -> np.ndarray:
    """Returns `[3, H, W]` CIELAB in its 8-bit encoding: `2.55 * L`, `a + 128` and `b + 128`."""
    gamma_expanded = np.exp(2.4 * np.log((rgb / 255 + 0.055) / 1.055))
    linear_rgb = np.where(rgb > 0.04045 * 255, gamma_expanded, rgb / (255 * 12.92))
    xyz = np.einsum("ij,jhw->ihw", _RGB_TO_XYZ.astype(np.float32), linear_rgb)
    cube_root = np.exp(np.log(xyz + _EPSILON) / 3)
    x, y, z = np.where(xyz > 0.008856, cube_root, 7.787 * xyz + 16 / 116)
    return np.stack([2.55 * (116 * y - 16), 500 * (x - y) + 128, 200 * (y - z) + 128])


def convert_to_intensity(rgb: np.ndarray) -> np.ndarray:
    """Returns the `[1, H, W]` Rec. 601 luma."""
    return (0.299 * rgb[0] + 0.587 * rgb[1] + 0.114 * rgb[2])[None]


def convert_to_rgi(rgb: np.ndarray) -> np.ndarray:
    """Returns the `[3, H, W]` red chromaticity, green chromaticity and intensity."""
    chromaticity = 255 * (rgb[:2] + _EPSILON) / (rgb.sum(axis=0) + 3 * _EPSILON)
    return np.concatenate([chromaticity, convert_to_intensity(rgb)])


def smooth_planes(planes: np.ndarray) -> np.ndarray:
    """Applies a separable 5-tap Gaussian filter with sigma 0.8 and symmetric padding."""
    offsets = np.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, dtype=np.float32)
    kernel = np.exp(-0.5 * (offsets / _BLUR_SIGMA) ** 2)
    kernel /= kernel.sum()
    smoothed = np.pad(planes, ((0, 0), (_BLUR_RADIUS, _BLUR_RADIUS), (_BLUR_RADIUS, _BLUR_RADIUS)), "symmetric")
    for axis in (1, 2):
        windows = np.lib.stride_tricks.sliding_window_view(smoothed, len(kernel), axis)
        smoothed = np.einsum("chwt,t->chw", windows, kernel)
    return smoothed
