"""Selection of the pages that form the image of a TIFF file, from the series and axes that tifffile reports."""

from __future__ import annotations

import math
import struct
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from jaxdet.errors import InputError
from jaxdet.images.axes import check_channel_count, check_single_plane

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffFrame, TiffPage, TiffPageSeries

_UNNAMED_AXES = "IQ"  # sequences of pages whose meaning the file does not declare
_SERIES_KINDS_WITHOUT_ROLES = ("generic", "uniform", "geotiff", "shaped")
_MIN_SCAN_TO_OVERVIEW_RATIO = 4  # in pixel count
_MAX_LEADING_IMAGE_COUNT = 4  # a slide's label, overview and thumbnail, and then its scan
_ASSOCIATED_IMAGE_NAMES = ("label", "macro", "map", "overview", "thumbnail")
_RAW_PHOTOMETRICS = (32803, 34892)  # color filter array and linear raw


def select_series(tiff: TiffFile) -> TiffPageSeries:
    """Returns the main image: the largest scan of a slide or a microscope, and the first page of other files."""
    first_page = tiff.pages.first
    if min(first_page.shaped) < 1 and not first_page.subifds:
        raise InputError(f"the image is damaged (the header declares the shape {first_page.shape})")
    all_series = _list_series(tiff)
    if first_page.is_dng or any(series.keyframe.photometric in _RAW_PHOTOMETRICS for series in all_series):
        raise InputError("the file is a camera raw file, which is not supported; export it as JPEG or TIFF")
    # tifffile reads a truncated file as its remaining pages, which would turn three channels into one.
    if (tiff.is_imagej or tiff.is_ome or ".ome." in tiff.filename.lower()) and _has_page_beyond_end(tiff):
        raise InputError("the image is damaged or incomplete (a page lies beyond the end of the file)")

    # The metadata of a multi-file dataset also lists the images of the other files.
    candidates = [series for series in all_series if _is_stored_in(series, tiff)]
    candidates = [series for series in candidates if not _is_associated_image(series)] or candidates
    first, *others = candidates
    if first.kind in _SERIES_KINDS_WITHOUT_ROLES:
        # A later page replaces the first only if the file has the layout of a slide: an overview, then a tiled scan.
        min_pixel_count = _MIN_SCAN_TO_OVERVIEW_RATIO * _count_pixels(first)
        others = [series for series in others if series.keyframe.is_tiled and _count_pixels(series) >= min_pixel_count]
    return max([first, *others], key=_count_pixels)


def select_pages(series: TiffPageSeries, tiff: TiffFile) -> list[TiffPage | TiffFrame]:
    """Returns the page that holds the image, or one page for each of three channels.

    Raises:
        InputError: `tiff` holds several planes of a stack, or another number of channels.
    """
    page_axis_count = _count_page_axes(series)
    page_axes = series.axes[:page_axis_count]
    inner_sizes = zip(series.axes[page_axis_count:], series.shape[page_axis_count:], strict=True)
    check_single_plane({axis: size for axis, size in inner_sizes if axis not in "YXSC" + _UNNAMED_AXES}, "tifffile")
    if not page_axes.strip(_UNNAMED_AXES):
        return [series[0] or series.keyframe]

    grid_shape = series.shape[:page_axis_count]
    pages = _list_pages(series, math.prod(grid_shape))
    local_indices = _find_pages_in_file(pages, tiff)
    coordinates = list(zip(page_axes, np.unravel_index(local_indices, grid_shape), strict=True))
    stack_sizes = {axis: len(set(values)) for axis, values in coordinates if axis not in "C" + _UNNAMED_AXES}
    check_single_plane(stack_sizes, "tifffile")

    plane_index = tuple(slice(None) if axis == "C" else values[0] for axis, values in coordinates)
    channel_indices = np.arange(len(pages)).reshape(grid_shape)[plane_index].ravel()
    channel_pages = [page for index in channel_indices if (page := pages[index]) is not None]
    if not len(channel_pages) == len(channel_indices) == 3:
        # Channels in other files are used only if they complete an RGB image.
        channel_pages = [page for page in channel_pages if page.parent is tiff]
    if len(channel_pages) > 1:
        check_channel_count(len(channel_pages) * series.keyframe.samplesperpixel, "tifffile")
    return channel_pages


def _list_series(tiff: TiffFile) -> list[TiffPageSeries]:
    """Returns the series that the metadata declares, or else one for each page that may be the main image.

    Without such metadata, tifffile would parse every page of a long document in order to group them.
    """
    import tifffile

    kinds = (kind for kind in tifffile.TIFF.SERIES if kind not in _SERIES_KINDS_WITHOUT_ROLES)
    if tiff.pages.first.subifds or any(getattr(tiff, f"is_{kind}") for kind in kinds):
        return list(tiff.series)
    all_series = []
    page_shapes: list[tuple[int, ...]] = []
    with suppress(tifffile.TiffFileError):  # A damaged page does not affect the pages before it.
        for page in tiff.pages:
            if '"axes"' in (page.aspage().shaped_description or ""):
                return list(tiff.series)
            series = tifffile.TiffPageSeries([page], kind="generic")
            all_series.append(series)
            if not _is_associated_image(series):
                page_shapes.append(page.shape)
                if page_shapes.count(page.shape) > 1 or len(page_shapes) == _MAX_LEADING_IMAGE_COUNT:
                    break
    return all_series


def _count_pixels(series: TiffPageSeries) -> int:
    return series.keyframe.imagelength * series.keyframe.imagewidth


def _is_stored_in(series: TiffPageSeries, tiff: TiffFile) -> bool:
    return series.keyframe.parent is tiff or bool(_find_pages_in_file(series[:], tiff))


def _is_associated_image(series: TiffPageSeries) -> bool:
    """Returns whether a series is a preview, a mask or a photograph of the slide."""
    name = series.name.lower().removesuffix(" image")
    return series.keyframe.is_reduced or series.keyframe.is_mask or name in _ASSOCIATED_IMAGE_NAMES


def _has_page_beyond_end(tiff: TiffFile) -> bool:
    file = tiff.filehandle
    file.seek(tiff.pages.next_page_offset or 0)
    (next_offset,) = struct.unpack(tiff.tiff.offsetformat, file.read(tiff.tiff.offsetsize))
    return bool(next_offset >= file.size)


def _count_page_axes(series: TiffPageSeries) -> int:
    """Returns the number of leading axes that index pages. The remaining axes index the samples of a page."""
    page_count = series.size // series.keyframe.size
    return next((count for count in range(series.ndim) if math.prod(series.shape[:count]) == page_count), 0)


def _list_pages(series: TiffPageSeries, page_count: int) -> list[TiffPage | TiffFrame | None]:
    """Returns the pages of a series, with None for each page in a missing file."""
    from tifffile import TiffFrame

    if not series.is_truncated:
        return series[:]
    # The file has the header of the first page only, and the pixels of all pages in sequence.
    keyframe = series.keyframe
    start = keyframe.dataoffsets[0]
    stop = start + page_count * keyframe.nbytes
    if stop > keyframe.parent.filehandle.size:
        raise InputError("the image is damaged or incomplete (the pixel data extends beyond the end of the file)")
    return [
        TiffFrame(keyframe.parent, index, keyframe=keyframe, dataoffsets=(offset,), databytecounts=(keyframe.nbytes,))
        for index, offset in enumerate(range(start, stop, keyframe.nbytes))
    ]


def _find_pages_in_file(pages: list[TiffPage | TiffFrame | None], tiff: TiffFile) -> list[int]:
    """Returns the indices of the pages that are stored in `tiff` and not in another file of its dataset."""
    return [index for index, page in enumerate(pages) if page is not None and page.parent is tiff]
