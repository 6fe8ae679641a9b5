"""The interpretation of a TIFF file that all readers share. tifffile is imported on first use, for fast start-up."""

from __future__ import annotations

from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from jaxdet.errors import InputError
from jaxdet.images import tiff_colors
from jaxdet.images.orientation import normalize_orientation, parse_xmp_orientation
from jaxdet.images.tiff_regions import CODECS_BY_COMPRESSION, RegionReader, make_region_reader
from jaxdet.images.tiff_series import select_pages, select_series

if TYPE_CHECKING:
    from tifffile import TiffFrame, TiffPage

    from jaxdet.images.sources import Region

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_OLD_JPEG_COMPRESSION = 6
_PILLOW_COMPRESSIONS = (1, 5, 6, 7, 8, 32773, 32946)  # none, LZW, old JPEG, JPEG, Deflate, PackBits and old Deflate


class TiffImage(NamedTuple):
    """The main image of a TIFF file.

    Attributes:
        keyframe: The page whose tags describe the size and the encoding of all `pages`.
        pages: The page that holds the image, or one page for each channel.
        layout: The meaning of the samples.
        orientation: The orientation, in 1..8.
        white_level: The declared value of white. See `ImageHeader`.
    """

    keyframe: TiffPage
    pages: list[TiffPage | TiffFrame]
    layout: tiff_colors.SampleLayout
    orientation: int
    white_level: int | None

    @property
    def stored_size(self) -> tuple[int, int]:
        """The `(height, width)` before the orientation is applied."""
        return self.keyframe.imagelength, self.keyframe.imagewidth

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the converted samples."""
        return tiff_colors.get_converted_dtype(self.keyframe, self.layout)

    @property
    def prefers_pillow(self) -> bool:
        """Whether the image is of a rare type that only Pillow converts accurately, such as CIELAB."""
        page = self.keyframe
        is_old_jpeg = page.compression == _OLD_JPEG_COMPRESSION and not page.is_ndpi
        return (
            (is_old_jpeg or self.layout.color_space in ("CIELAB", "SEPARATED", "YCBCR"))
            and page.offset == page.parent.pages.first.offset
            and page.compression in _PILLOW_COMPRESSIONS
            and page.dtype == np.uint8
            and not (page.extrasamples or page.parent.is_bigtiff)
            and (page.shaped[0] == 1 or self.layout.color_space != "YCBCR")
        )


def parse_tiff(file: BinaryIO) -> TiffImage:
    """Selects the main image of an open TIFF file, without decoding pixels."""
    import tifffile

    file.seek(0)
    # tifffile identifies some vendors and the files of a dataset by `file.name`. The caller closes `file`.
    # Its test for uniform pages compares only four of them, and fails later if another page differs.
    tiff = tifffile.TiffFile(file, is_uniform=False)
    series = select_series(tiff)
    pages = select_pages(series, tiff)
    keyframe = series.keyframe
    if keyframe.parent is not tiff:  # The other files of a dataset are closed, so their tags cannot be loaded.
        keyframe = series.keyframe = next(page for page in pages if page.parent is tiff).aspage()
    layout = tiff_colors.parse_sample_layout(series, len(pages))
    white_level = tiff_colors.read_white_level(series, layout)
    return TiffImage(keyframe, pages, layout, _read_orientation(keyframe), white_level)


def make_channel_reader(image: TiffImage, max_pixels: int, *, use_cache: bool) -> RegionReader:
    """Returns a function that reads a stored region as `[h, w, C]` grayscale or RGB, with any alpha last.

    The file must be open during this call, but not while the function is used.

    Args:
        image: The image to read.
        max_pixels: The limit from which the maximum memory of a tile or strip is derived.
        use_cache: Whether to keep recently decoded tiles or strips for later regions.
    """
    _check_encoding(image.keyframe)
    read_samples = make_region_reader(image.keyframe, image.pages, max_pixels, use_cache=use_cache)
    layout = tiff_colors.drop_mistagged_alpha(image.keyframe, image.layout, read_samples)
    convert_samples = tiff_colors.make_sample_converter(image.keyframe, layout)

    def read_channels(region: Region) -> np.ndarray:
        return convert_samples(read_samples(region))

    return read_channels


def _read_orientation(page: TiffPage) -> int:
    if "Orientation" in page.tags:
        return normalize_orientation(page.tags.valueof("Orientation"))
    return parse_xmp_orientation(page.tags.valueof("XMP"))


def _check_encoding(page: TiffPage) -> None:
    """Raises `InputError` if tifffile cannot decode the page."""
    import tifffile

    if page.compression != tifffile.COMPRESSION.NONE and page.compression not in tifffile.TIFF.DECOMPRESSORS:
        encoding = f"compression {getattr(page.compression, 'name', page.compression)}"
    elif page.is_subsampled and page.compression not in CODECS_BY_COMPRESSION:
        encoding = "chroma subsampling without JPEG compression"
    else:
        return
    raise InputError(f"this TIFF's {encoding} is not supported; save the image as RGB with Deflate or LZW compression")
