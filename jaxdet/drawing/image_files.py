"""Converts arrays to 8-bit RGB and writes them as image files."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from jaxdet.atomic_files import write_atomically
from jaxdet.errors import InputError
from jaxdet.images.conversion import ImageLike, as_pixels
from jaxdet.images.pixels import MAX_RESAMPLING_OVERSHOOT, as_floats

_WRITABLE_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PDF", "PNG", "PPM", "TIFF", "WEBP")
_MAX_SIDE_BY_FORMAT = {"JPEG": 65_500, "WEBP": 16_383}
_LOSSY_QUALITY = 90
_PNG_COMPRESSION_LEVEL = 1


def as_rgb_uint8(image: ImageLike) -> np.ndarray:
    """Converts an RGB, grayscale or alpha image of unsigned integers or floats in [0, 1] to `[H, W, 3]` uint8.

    The result may share memory with `image`.
    """
    pixels = as_pixels(image, "image", tolerance=MAX_RESAMPLING_OVERSHOOT)
    if pixels.dtype == np.uint8:
        return pixels
    return np.rint(as_floats(pixels).clip(0, 1) * 255).astype(np.uint8)


def get_image_format(path: str | Path) -> str:
    """Returns Pillow's format name for the suffix of `path`. Raises `InputError` if the suffix is not supported."""
    image_format = Image.registered_extensions().get(Path(path).suffix.lower())
    if image_format not in _WRITABLE_FORMATS:
        raise InputError(f"cannot write an image as {path}: end the name in .png, .jpg, .webp or .tif")
    return image_format


def save_picture(path: str | Path, image: ImageLike) -> None:
    """Writes `image` as an 8-bit RGB file. The suffix of `path` selects the format.

    An existing file is replaced atomically: after an error or an interruption, it still has its old content.

    Args:
        path: The file to write, such as `boxes.png` or `boxes.jpg`.
        image: Any image that `Detector.detect` accepts. uint16 is scaled by its declared or inferred white level.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     save_picture(f"{directory}/black.png", np.zeros((4, 6, 3), np.uint8))
    """
    write_atomically(Path(path), encode_image(path, image), fsync=False)


def encode_image(path: str | Path, image: ImageLike) -> bytes:
    """Returns the content that `save_picture` writes to `path`."""
    image_format = get_image_format(path)
    pixels = np.ascontiguousarray(as_rgb_uint8(image))
    max_side = _MAX_SIDE_BY_FORMAT.get(image_format)
    if max_side is not None and max(pixels.shape) > max_side:
        raise InputError(f"cannot write {path}: {image_format} supports at most {max_side:,} pixels a side")

    # imagecodecs encodes the array directly, whereas Pillow would copy it first.
    if image_format == "JPEG":
        return bytes(imagecodecs.jpeg8_encode(pixels, _LOSSY_QUALITY))
    if image_format == "PNG":
        return bytes(imagecodecs.png_encode(pixels, _PNG_COMPRESSION_LEVEL, filter=imagecodecs.PNG.FILTER.SUB))
    buffer = io.BytesIO()
    buffer.name = str(path)  # Pillow selects the JPEG 2000 container by the suffix.
    options = {"quality": _LOSSY_QUALITY} if image_format == "WEBP" else {}
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()
