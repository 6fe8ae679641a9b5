"""Opening image files for reading by regions."""

import math
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxdet.errors import InputError
from jaxdet.images import tiff
from jaxdet.images.decoding import MAX_PIXELS, as_upright_rgb, open_image_file, read_header, read_image
from jaxdet.images.lazy import LazyImage
from jaxdet.images.memory_map import copy_to_memory
from jaxdet.images.orientation import get_stored_region, get_upright_size
from jaxdet.images.pixels import validate_image
from jaxdet.images.sources import ImageSource, Region, SliceableArray
from jaxdet.images.tiff_regions import get_segment_size
from jaxdet.images.zarr_arrays import is_zarr, open_zarr


def open_image(path: str | os.PathLike[str], *, max_pixels: int = MAX_PIXELS) -> LazyImage:
    """Opens an image of any size for `sweep_tiled` or `detect_tiled`. Its slices equal those of `read_image(path)`.

    Args:
        path: An image file. These are read by regions: a TIFF or BigTIFF with tiles or strips, such as a whole-slide
            image or a GeoTIFF; a `.npy` file; and the directory of a Zarr array or an OME-Zarr image, if `zarr` is
            installed. Arrays must hold uint8, uint16 or floats in [0, 1], as `[H, W]` or `[H, W, C]`; a Zarr array may
            also have its channels first. Other formats are decoded entirely.
        max_pixels: The maximum number of pixels in a tile, a strip or an image that is decoded entirely.

    Returns:
        An image with the attributes `shape`, which is `(H, W, 3)`, and `dtype`. Indexing it with `[y1:y2, x1:x2]`
        reads that region. It needs no closing.

    Raises:
        InputError: In the same cases as `read_image`. Damaged pixel data raises when its region is read, and the
            message names the region.

    Example:
        >>> import skimage
        >>> open_image(f"{skimage.data.data_dir}/astronaut.png")[100:164, :32].shape
        (64, 32, 3)
    """
    name = str(path)
    if is_zarr(path):
        return _wrap_array(open_zarr(Path(path)), name)
    array = None
    with open_image_file(path) as file:
        signature = file.read(len(np.lib.format.MAGIC_PREFIX))
        if signature == np.lib.format.MAGIC_PREFIX:
            array = np.load(path, mmap_mode="r")
        elif signature.startswith(tiff.TIFF_SIGNATURES):
            image = _open_tiff(file, name, max_pixels)
            if image is not None:
                return image
    if array is None:
        return _wrap_array(read_image(path, max_pixels=max_pixels), name, read_header(path).white_level)
    return _wrap_array(array, name)


def _wrap_array(array: SliceableArray, name: str, white_level: int | None = None) -> LazyImage:
    """Returns an image that validates each region of `array` and converts it to RGB when it is read."""
    source = ImageSource(array, name)
    if len(source.shape) == 3 and source.shape[2] > 4:
        raise InputError(f"{name} has shape {source.shape}; expected [H, W, 3] with channels last, or [H, W]")
    first_pixel = validate_image(source.read(np.s_[0:1, 0:1]), f"the first pixel of {name}")

    def read_region(region: Region) -> np.ndarray:
        return validate_image(copy_to_memory(array[region]), "the region")

    return LazyImage(name, (source.shape[0], source.shape[1]), first_pixel.dtype, read_region, white_level)


def _open_tiff(file: BinaryIO, name: str, max_pixels: int) -> LazyImage | None:
    """Opens a TIFF for reading by regions.

    Returns None for a rare type that only Pillow converts accurately, such as CIELAB, if it is within `max_pixels`.
    """
    image = tiff.parse_tiff(file)
    stored_size = image.stored_size
    orientation = image.orientation
    if image.prefers_pillow and math.prod(stored_size) <= max_pixels:
        return None
    segment_height, segment_width = get_segment_size(image.keyframe)
    if segment_height * segment_width > max_pixels and not image.keyframe.is_final:
        raise InputError(
            f"the file has tiles or strips of {segment_width}x{segment_height} pixels, over the limit of "
            f"{max_pixels:,} pixels. Save the image with smaller tiles"
        )
    read_channels = tiff.make_channel_reader(image, max_pixels, use_cache=True)

    def read_region(region: Region) -> np.ndarray:
        return as_upright_rgb(read_channels(get_stored_region(region, stored_size, orientation)), orientation)

    return LazyImage(name, get_upright_size(stored_size, orientation), image.dtype, read_region, image.white_level)
