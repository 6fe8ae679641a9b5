"""Applying one white level to all regions of an image that is read by slicing."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from jaxdet.images.conversion import as_stored_pixels
from jaxdet.images.lazy import LazyImage
from jaxdet.images.sources import ImageSource, Region, SliceableArray, add_region_context
from jaxdet.images.white_level import (
    FULL_RANGE,
    WhiteLevel,
    get_declared_white_level,
    resolve_white_level,
    scale_to_full_range,
)

_SCAN_BLOCK_LENGTH = 2048  # the side of the regions in which an image is scanned, in pixels


def make_full_range_view(
    image: SliceableArray, white_level: WhiteLevel = "auto", regions: Iterable[Region] | None = None
) -> LazyImage:
    """Returns a lazy image whose slices are those of `as_pixels(image)`.

    If the white level of a uint16 image depends on its values, this call reads the image once, in bounded memory.

    Args:
        image: An image that supports `[y1:y2, x1:x2]`.
        white_level: The `white_level` setting of the detector that the pixels are for.
        regions: The regions that determine the white level. By default, the entire image.
    """
    source = ImageSource(image)
    level = find_white_level(image, white_level, regions)

    def read_region(region: Region) -> np.ndarray:
        return scale_to_full_range(_read_stored_pixels(source, region), level)

    return LazyImage(source.name, (source.shape[0], source.shape[1]), source.dtype, read_region, FULL_RANGE)


def find_white_level(image: SliceableArray, white_level: WhiteLevel, regions: Iterable[Region] | None = None) -> int:
    """Returns the level that `make_full_range_view` applies for these arguments, or 65535 unless `image` is 16-bit."""
    source = ImageSource(image)
    if source.dtype.kind != "u" or source.dtype == np.uint8:
        return FULL_RANGE
    if regions is None:
        regions = _iterate_blocks((source.shape[0], source.shape[1]))
    blocks = (_read_stored_pixels(source, region) for region in regions)
    # A block of floats had integers beyond 16 bits.
    samples = (block if block.dtype == np.uint16 else np.array(FULL_RANGE) for block in blocks)
    return resolve_white_level(samples, get_declared_white_level(image), white_level)


def _read_stored_pixels(source: ImageSource, region: Region) -> np.ndarray:
    with add_region_context(region, source.name):
        return as_stored_pixels(source.read(region), "the region")


def _iterate_blocks(size: tuple[int, int]) -> Iterator[Region]:
    height, width = size
    for top, left in itertools.product(range(0, height, _SCAN_BLOCK_LENGTH), range(0, width, _SCAN_BLOCK_LENGTH)):
        yield np.s_[top : min(top + _SCAN_BLOCK_LENGTH, height), left : min(left + _SCAN_BLOCK_LENGTH, width)]
