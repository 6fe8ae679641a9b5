"""Reading a region of TIFF pages by decoding only the segments (tiles or strips) that it intersects."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np

from jaxdet.errors import InputError
from jaxdet.images.memory_map import copy_to_memory

if TYPE_CHECKING:
    from tifffile import TiffFrame, TiffPage

    from jaxdet.images.sources import Region

type RegionReader = Callable[[Region], np.ndarray]
# Along one axis: the index of a segment, and its pixels in a region, as slices of the region and of the segment.
type _Intersection = tuple[int, slice, slice]

CODECS_BY_COMPRESSION = {
    **dict.fromkeys((6, 7, 33007, 34892), "jpeg"),
    **dict.fromkeys((33003, 33004, 33005, 34712), "jpeg2k"),
    **dict.fromkeys((50002, 52546), "jpegxl"),
    **dict.fromkeys((22610, 34934), "jpegxr"),
    34933: "png",
    50001: "webp",
}
"""The imagecodecs names of the compressions whose streams declare their own size."""

_COMPRESSIONS_WITHOUT_CHECKSUM = (5, 32773)  # LZW and PackBits
_FILE_BUFFER_BYTES = 2**14  # A larger segment bypasses the buffer, which saves a copy.
_ZERO_TAIL = bytes(16)
_MAX_BYTES_PER_PIXEL = 8  # 16-bit RGBA
# Writers pad a stream to whole blocks, or to the nominal height of a strip.
_MAX_STREAM_TO_SEGMENT_RATIO = 4
_MIN_STREAM_SAMPLE_LIMIT = 2**22

# Capacities of the cache of decoded segments. A strip spans the image's width, so every region in a row reads it.
_TILE_CACHE_BYTES = 32 << 20
_STRIP_CACHE_BYTES = 384 << 20


@dataclass(slots=True, unsafe_hash=True)
class _SegmentRequest:
    """The index of a segment, which is the key of the cache, and the open file to read it from on a miss."""

    index: int
    file: BinaryIO = field(compare=False)


def make_region_reader(
    keyframe: TiffPage, pages: Sequence[TiffPage | TiffFrame], max_pixels: int, *, use_cache: bool
) -> RegionReader:
    """Returns a function that reads the stored `[h, w, samples]` of a region. It needs no closing.

    Args:
        keyframe: The page whose tags describe the size and the encoding of `pages`.
        pages: The pages whose samples are concatenated.
        max_pixels: The limit from which the maximum memory of a segment is derived.
        use_cache: Whether to keep recently decoded segments for later regions.
    """
    for page in pages:
        data_end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
        if data_end > _get_path(page).stat().st_size:
            raise InputError("the image is damaged or incomplete (the pixel data extends beyond the end of the file)")
    if keyframe.is_final and keyframe.dataoffsets[0]:  # The samples are contiguous and need no decoding.
        return _make_memory_map_reader(keyframe, pages)
    return _make_segment_reader(keyframe, pages, max_pixels, use_cache=use_cache)


def get_sample_dtype(page: TiffPage) -> np.dtype:
    """Returns the dtype of the decoded samples of a page."""
    if page.dtype is None or page.dtype.kind == "c":
        sample_format = getattr(page.sampleformat, "name", page.sampleformat)
        raise InputError(
            f"the image has unsupported samples ({page.bitspersample} bits, format {sample_format}); save it with "
            "unsigned integers"
        )
    return page.dtype


def get_segment_size(page: TiffPage) -> tuple[int, int]:
    """Returns the `(height, width)` of a page's tiles or strips."""
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip, page.imagelength), page.imagewidth


def check_decoded_size(shape: tuple[int, ...], page: TiffPage, max_pixels: int) -> None:
    """Raises `InputError` if `shape` samples of `page` take more memory than `max_pixels` pixels of 16-bit RGBA."""
    byte_count = math.prod(shape) * get_sample_dtype(page).itemsize
    if byte_count > max(max_pixels, 2**24) * _MAX_BYTES_PER_PIXEL:
        raise InputError(
            f"the header declares {byte_count >> 20:,} MiB in one image, tile or strip, over the limit of "
            f"{_MAX_BYTES_PER_PIXEL} bytes for each of {max_pixels:,} pixels. If the file is valid, save it with "
            "small tiles and read it with open_image(path)"
        )


def _get_path(page: TiffPage | TiffFrame) -> Path:
    return Path(page.parent.filehandle.path).absolute()


def _interleave_planes(planes: np.ndarray) -> np.ndarray:
    """Converts tifffile's `[separate samples, H, W, contiguous samples]` layout to `[H, W, samples]`."""
    return np.moveaxis(planes, 0, -1).reshape(*planes.shape[1:3], -1)


def _make_memory_map_reader(keyframe: TiffPage, pages: Sequence[TiffPage | TiffFrame]) -> RegionReader:
    plane_count, _, height, width, sample_count = keyframe.shaped
    planes: list[np.ndarray] = []
    for page in pages:
        dtype = get_sample_dtype(keyframe).newbyteorder(page.parent.byteorder)
        planes.extend(
            np.memmap(_get_path(page), dtype, "r", page.dataoffsets[0], (plane_count, height, width, sample_count))
        )

    def read_region(region: Region) -> np.ndarray:
        blocks = [copy_to_memory(plane[region]) for plane in planes]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=-1)

    return read_region


def _make_segment_reader(
    keyframe: TiffPage, pages: Sequence[TiffPage | TiffFrame], max_pixels: int, *, use_cache: bool
) -> RegionReader:
    planes_per_page, _, height, width, sample_count = keyframe.shaped
    plane_count = len(pages) * planes_per_page
    segment_height, segment_width = get_segment_size(keyframe)
    check_decoded_size(keyframe.chunks, keyframe, max_pixels)
    grid_shape = (planes_per_page, math.ceil(height / segment_height), math.ceil(width / segment_width))
    if any(len(page.dataoffsets) < math.prod(grid_shape) for page in pages):
        raise InputError("the image is damaged or incomplete (the header lists too few tiles or strips)")
    dtype = get_sample_dtype(keyframe)
    segment_shape = (segment_height, segment_width, sample_count)
    decoders = [_make_segment_decoder(keyframe, page, segment_shape) for page in pages]
    if use_cache:
        cache_bytes = _TILE_CACHE_BYTES if keyframe.is_tiled else _STRIP_CACHE_BYTES
        cache_size = cache_bytes // (len(pages) * math.prod(segment_shape) * dtype.itemsize)
        decoders = [functools.lru_cache(max(cache_size, planes_per_page))(decoder) for decoder in decoders]
    paths = list(map(_get_path, pages))
    max_worker_count = keyframe.maxworkers

    def read_region(region: Region) -> np.ndarray:
        region_size = [span.stop - span.start for span in region]
        planes = np.empty((plane_count, *region_size, sample_count), dtype)

        def copy_segments(plane: int, positions: list[tuple[_Intersection, _Intersection]]) -> None:
            page_index, plane_in_page = divmod(plane, planes_per_page)
            read_segment = decoders[page_index]
            destination = planes[plane]
            with paths[page_index].open("rb", buffering=_FILE_BUFFER_BYTES) as file:
                for (row, region_rows, segment_rows), (column, region_columns, segment_columns) in positions:
                    index = (plane_in_page * grid_shape[1] + row) * grid_shape[2] + column
                    segment = read_segment(_SegmentRequest(index, file))
                    destination[region_rows, region_columns] = segment[segment_rows, segment_columns]

        row_intersections = _intersect_segments(region[0], segment_height)
        column_intersections = _intersect_segments(region[1], segment_width)
        positions = list(itertools.product(row_intersections, column_intersections))
        batch_count = max(min(max_worker_count, len(positions)), 1)
        batches = [
            (plane, positions[start::batch_count]) for plane in range(plane_count) for start in range(batch_count)
        ]
        if max_worker_count > 1 and len(batches) > 1:
            with ThreadPoolExecutor(max_worker_count) as executor:
                list(executor.map(lambda batch: copy_segments(*batch), batches))
        else:
            for batch in batches:
                copy_segments(*batch)
        return _interleave_planes(planes)

    return read_region


def _make_segment_decoder(
    keyframe: TiffPage, page: TiffPage | TiffFrame, segment_shape: tuple[int, int, int]
) -> Callable[[_SegmentRequest], np.ndarray]:
    """Returns a function that reads and decodes a segment of `page`."""
    # Read these attributes while the page's file is still open: tifffile loads some of them lazily.
    decode = keyframe.decode
    jpeg_tables = page.jpegtables
    jpeg_header = keyframe.jpegheader
    codec = CODECS_BY_COMPRESSION.get(keyframe.compression)
    header_options = {"tables": jpeg_tables, "header": jpeg_header} if codec == "jpeg" else {}
    fill_value = keyframe.nodata
    dtype = get_sample_dtype(keyframe)
    lacks_checksum = keyframe.compression in _COMPRESSIONS_WITHOUT_CHECKSUM

    def read_segment(request: _SegmentRequest) -> np.ndarray:
        index = request.index
        offset = page.dataoffsets[index]
        byte_count = page.databytecounts[index]
        if not offset or not byte_count:  # A sparse file omits empty segments.
            return np.broadcast_to(np.array(fill_value, dtype), segment_shape)
        request.file.seek(offset)
        encoded = request.file.read(byte_count)
        if len(encoded) < byte_count:
            raise InputError("the file has become shorter since it was opened")
        if codec is not None:
            _check_stream_size(encoded, codec, header_options, segment_shape)
        segment = cast(np.ndarray, decode(encoded, index, jpegtables=jpeg_tables, jpegheader=jpeg_header)[0])[0]
        if lacks_checksum and encoded.endswith(_ZERO_TAIL):
            _check_decompressed_length(encoded, keyframe, segment.shape)
        return segment

    return read_segment


def _check_stream_size(
    encoded: bytes, codec: str, options: dict[str, bytes | None], segment_shape: tuple[int, int, int]
) -> None:
    """Raises `InputError` if the header of a stream declares far more samples than its segment has."""
    import imagecodecs

    stream_shape = getattr(imagecodecs, f"{codec}_info")(encoded, **options)["shape"]
    if math.prod(stream_shape) > max(_MAX_STREAM_TO_SEGMENT_RATIO * math.prod(segment_shape), _MIN_STREAM_SAMPLE_LIMIT):
        raise InputError(
            f"the image is damaged (a tile or strip of shape {segment_shape} holds a {codec.upper()} stream of shape "
            f"{stream_shape})"
        )


def _check_decompressed_length(encoded: bytes, page: TiffPage, segment_shape: tuple[int, ...]) -> None:
    """Raises `InputError` if a segment is too short, as after an interrupted copy. tifffile would pad it."""
    import tifffile

    if page.fillorder != tifffile.FILLORDER.MSB2LSB:
        return
    expected_length = int(math.prod(segment_shape) * np.mean(page.bitspersample)) // 8
    capacity = math.prod(segment_shape) * get_sample_dtype(page).itemsize
    decompress = tifffile.TIFF.DECOMPRESSORS[page.compression]
    if len(decompress(encoded, out=capacity)) < expected_length:
        raise InputError("the image is incomplete (a tile or strip ends in zeros before its last pixel)")


def _intersect_segments(span: slice, segment_length: int) -> list[_Intersection]:
    """Returns the intersection of `span` with each segment that it overlaps along one axis."""
    intersections = []
    for index in range(span.start // segment_length, math.ceil(span.stop / segment_length)):
        origin = index * segment_length
        start = max(span.start, origin)
        stop = min(span.stop, origin + segment_length)
        in_region = slice(start - span.start, stop - span.start)
        in_segment = slice(start - origin, stop - origin)
        intersections.append((index, in_region, in_segment))
    return intersections
