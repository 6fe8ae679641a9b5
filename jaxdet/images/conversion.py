"""Converting any image object to the pixels that detectors, selective search and drawing work on."""

import os
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageFile

from jaxdet.errors import InputError
from jaxdet.images.decoding import MAX_PIXELS, as_upright_rgb, convert_pillow_image, read_exif_orientation, read_image
from jaxdet.images.pixels import validate_image
from jaxdet.images.white_level import (
    FULL_RANGE,
    WhiteLevel,
    attach_white_level,
    get_declared_white_level,
    resolve_white_level,
    scale_to_full_range,
)

type ImageLike = ArrayLike | Image.Image
"""A NumPy, JAX or PyTorch array, a Pillow image, or the result of `open_image`."""


def as_pixels(image: ImageLike, name: str, *, white_level: WhiteLevel = "auto", tolerance: float = 0) -> np.ndarray:
    """Returns any image as upright `[H, W, 3]` RGB in which white is the maximum of uint8 or uint16, or the float 1.

    The result may share memory with `image`. Converting it again changes nothing.

    Args:
        image: A grayscale or RGB image, with or without alpha. An array has its channels last.
        name: The name of the image in error messages.
        white_level: The `white_level` setting of the detector that the pixels are for.
        tolerance: The distance by which floats may lie outside [0, 1], for callers that clip them.

    Example:
        >>> as_pixels(np.uint16([[0, 4095]]), "image").tolist()
        [[[0, 0, 0], [65535, 65535, 65535]]]
    """
    return scale_stored_pixels(as_stored_pixels(image, name, tolerance=tolerance), white_level)


def scale_stored_pixels(pixels: np.ndarray, white_level: WhiteLevel) -> np.ndarray:
    """Performs the last step of `as_pixels` on the result of `as_stored_pixels`: scaling uint16 to its full range."""
    if pixels.dtype != np.uint16:
        return pixels
    return scale_to_full_range(pixels, resolve_white_level([pixels], get_declared_white_level(pixels), white_level))


def as_stored_pixels(image: ImageLike, name: str, *, tolerance: float = 0) -> np.ndarray:
    """Performs all steps of `as_pixels` except for scaling uint16, for images that share one white level."""
    array = as_host_array(image, name)
    declared_level = get_declared_white_level(array)
    # Like `read_image`, treat wider and byte-swapped integers as uint16 if that holds their values.
    is_wide_or_swapped = array.dtype.kind == "u" and array.dtype not in (np.uint8, np.uint16)
    if is_wide_or_swapped and array.max(initial=0) <= FULL_RANGE:
        array = array.astype(np.uint16)
    return attach_white_level(validate_image(array, name, tolerance=tolerance), declared_level)


def as_host_array(image: ImageLike, name: str) -> np.ndarray:
    """Returns `image` as an unvalidated NumPy array. A Pillow image becomes what `read_image` returns for its file."""
    if isinstance(image, str | os.PathLike):
        raise InputError(f"{name} must be an array, not a path; use jaxdet.read_image({str(image)!r})")
    if isinstance(image, Image.Image):
        return _read_pillow_image(image, name)
    source = cast(Any, image)
    declared_level = get_declared_white_level(image)
    if _is_lazy(image) and source.shape[0] * source.shape[1] <= MAX_PIXELS:
        source = source[:, :]
    elif hasattr(image, "detach"):  # NumPy cannot read a PyTorch tensor on a GPU, with a gradient, or in bfloat16.
        source = source.detach().cpu()
        source = source.float() if source.is_floating_point() else source
    return attach_white_level(np.asarray(source), declared_level)


def copy_image[T](image: T) -> T | np.ndarray | Image.Image:
    """Returns an image that later writes to `image` do not affect. Other objects are returned unchanged."""
    if isinstance(image, Image.Image):
        return image if _get_16_bit_file(image) else image.copy()
    if hasattr(image, "shape") and not _is_lazy(image):
        return as_host_array(cast(ImageLike, image), "the image").copy()
    return image


def is_single_image(value: object) -> bool:
    """Returns whether `value` is one image or its path, as opposed to an iterable of images."""
    shape = tuple(getattr(value, "shape", ()))
    has_image_shape = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
    return has_image_shape or isinstance(value, Image.Image | str | os.PathLike)


def _is_lazy(image: object) -> bool:
    """Returns whether `image` is a `LazyImage`. That class is not imported, because its module loads JAX."""
    return hasattr(image, "white_level") and not isinstance(image, np.ndarray)


def _read_pillow_image(image: Image.Image, name: str) -> np.ndarray:
    path = _get_16_bit_file(image)
    if path is not None:
        return read_image(path)
    try:
        image.load()  # This applies and removes the orientation of a TIFF.
        channels = convert_pillow_image(image.convert("LA") if image.mode == "La" else image)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot convert {name}, a Pillow image in mode {image.mode}, to RGB: {error}") from error
    pixels = as_upright_rgb(channels, read_exif_orientation(image))
    return attach_white_level(pixels, FULL_RANGE if image.mode == "F" else None)


def _get_16_bit_file(image: Image.Image) -> Path | None:
    """Returns the file of an unloaded 16-bit image. Pillow would drop its white level, and the low byte of colors."""
    if not isinstance(image, ImageFile.ImageFile) or not any(";16" in str(tile.args) for tile in image.tile):
        return None
    path = Path(os.fsdecode(image.filename or ""))
    return path if path.is_file() and not getattr(image, "is_animated", False) else None
