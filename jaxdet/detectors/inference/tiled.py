"""Detection in overlapping tiles, for images too large to downscale to a detector's size or to load into memory."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from jaxdet.detectors.inference.bit_depth import warn_about_bit_depth
from jaxdet.detectors.inference.predictor import validate_threshold
from jaxdet.detectors.inference.protocols import StreamDetector
from jaxdet.detectors.inference.tile_merging import merge_tile_detections
from jaxdet.errors import DataWarning, InputError
from jaxdet.images.conversion import as_stored_pixels
from jaxdet.images.full_range import make_full_range_view
from jaxdet.images.pixels import as_floats
from jaxdet.images.resizing import pad_image
from jaxdet.images.sources import TILE_PREFETCH_BYTES, ImageSource, Region, RegionMask, SliceableArray
from jaxdet.prefetch import map_with_prefetch
from jaxdet.structures import Detections
from jaxdet.validation import Size, as_size
from jaxdet.windows.grid import Grid

_DEFAULT_OVERLAP_FRACTION = 0.25
_MIN_MERGE_SCORE = 0.05  # boxes down to this score take part in merging, since they can complete a truncated box


def detect_tiled(
    detector: StreamDetector,
    image: SliceableArray | Image.Image,
    threshold: float = 0.5,
    *,
    tile: Size | None = None,
    overlap: int | None = None,
    mask: SliceableArray | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Detections:
    """Runs `detector.detect` on overlapping tiles. An object that crosses tile edges yields one complete box.

    Each tile is processed as a separate image, so its short side is resized to the model's `image_size`. Objects have
    the scale that the model was trained on if `tile` is the short side of the training images, at the resolution of
    `image`. An image that fits in one tile is passed to the detector unchanged.

    Args:
        detector: Any `Detector`.
        image: An image that `detect` accepts, or any object with a `shape` whose slices are such images: a memory map,
            a Zarr or HDF5 array, or the result of `jaxdet.open_image`. One background thread prefetches the tiles.
            All tiles of a uint16 image have one white level; if that depends on the values, the tiles are read twice.
        threshold: The minimum score of a returned box.
        tile: The tile size, as an int or `(height, width)` in pixels of `image`. Defaults to the model's `image_size`,
            at which tiles are not resized.
        overlap: The number of pixels that adjacent tiles share. Defaults to a quarter of `tile`. An object up to this
            size lies entirely within some tile, and a larger one is merged from its parts. The last row and column of
            tiles are aligned with the image's edges.
        mask: A 2-D array of any resolution, which is stretched over the image. Tiles that cover only zeros are skipped.
        progress: Called with the number of completed tiles and the total, at the start and after each tile.

    Returns:
        The detections, in descending order of score. `max_detections` limits each tile, not the image, and a
        `DataWarning` is issued if a tile reaches it.

    Example:
        >>> import jaxdet
        >>> slide = jaxdet.open_image("slide.tif")  # doctest: +SKIP
        >>> detections = detect_tiled(jaxdet.load_detector("my-model"), slide, tile=480)  # doctest: +SKIP
    """
    validate_threshold(threshold)
    if isinstance(image, Image.Image):
        image = as_stored_pixels(image, "the image")
    source = ImageSource(image)
    grid = _make_tile_grid(detector.settings.image_size if tile is None else tile, overlap)
    if source.shape[2:] > (4,):
        raise InputError(f"the image has shape {source.shape}; expected [H, W, 3] with channels last, or [H, W]")
    region_mask = None if mask is None else RegionMask(mask, source.shape)
    tiles = _get_tile_boxes(source.shape, grid, region_mask)
    fits_in_one_tile = source.shape[0] <= grid.window[0] and source.shape[1] <= grid.window[1]
    regions = [np.s_[y1:y2, x1:x2] for x1, y1, x2, y2 in tiles.tolist()]
    warn_about_bit_depth(detector.settings, image, regions)
    view = make_full_range_view(image, getattr(detector.settings, "white_level", "auto"), regions)

    def read_tile(region: Region) -> np.ndarray:
        pixels = view[region]
        if pixels.dtype == np.uint16:  # Floats have no white level that an overridden `detect` could apply again.
            pixels = as_floats(pixels)
        if fits_in_one_tile or pixels.shape[:2] == grid.window:
            return pixels
        # The image is narrower than a tile. Without padding, resizing would enlarge it more than `tile` specifies.
        return pad_image(pixels, grid.window)

    if progress:
        progress(0, len(tiles))
    detections_by_tile = []
    tile_images = map_with_prefetch(read_tile, regions, max_bytes=TILE_PREFETCH_BYTES)
    with contextlib.closing(tile_images):
        tile_results = detector.detect_many(tile_images, min(threshold, _MIN_MERGE_SCORE))
        for tile_box, tile_detections in zip(tiles, tile_results, strict=True):
            detections_by_tile.append(_translate_to_image(tile_detections, tile_box))
            if progress:
                progress(len(detections_by_tile), len(tiles))

    if threshold > _MIN_MERGE_SCORE:  # at lower thresholds nearly every tile reaches `max_detections`
        image_name = getattr(image, "name", None) or "the image"
        _warn_about_saturated_tiles(detections_by_tile, tiles, threshold, detector.settings.max_detections, image_name)
    merged = merge_tile_detections(detections_by_tile, tiles, detector.settings.nms_iou)
    selected = merged.scores >= threshold
    return Detections(merged.boxes[selected], merged.scores[selected], merged.labels[selected])


def _make_tile_grid(tile: Size, overlap: int | None) -> Grid:
    """Validates the `tile` and `overlap` arguments of `detect_tiled`, and returns their grid."""
    tile_shape = as_size(tile, "tile")
    if overlap is not None and not (isinstance(overlap, int | np.integer) and 0 < overlap < min(tile_shape)):
        raise InputError(
            f"overlap must be an integer number of pixels, above 0 and below the tile size {min(tile_shape)}, "
            f"not {overlap!r}"
        )
    row_stride, column_stride = (side - (overlap or int(_DEFAULT_OVERLAP_FRACTION * side)) for side in tile_shape)
    return Grid.from_arguments(tile_shape, (row_stride, column_stride), cover=True)


def _get_tile_boxes(image_shape: tuple[int, ...], grid: Grid, mask: RegionMask | None) -> np.ndarray:
    """Returns the `[T, 4]` integer boxes of the tiles that `mask` selects, in row-major order, clipped to the image."""
    height = min(grid.window[0], image_shape[0])
    width = min(grid.window[1], image_shape[1])
    tops, lefts = Grid((height, width), grid.stride, cover=True).get_origins(image_shape)
    boxes = []
    for top, left in itertools.product(tops, lefts):
        if mask is None or mask.find_overlapping_windows(top[None], left[None], (height, width)).item():
            boxes.append((left, top, left + width, top + height))
    return np.array(boxes, int).reshape(-1, 4)


def _translate_to_image(detections: Detections, tile_box: np.ndarray) -> Detections:
    """Converts a tile's detections to image coordinates, and drops those that lie entirely in the tile's padding."""
    translated_boxes = detections.boxes + np.tile(tile_box[:2], 2)
    boxes = np.minimum(translated_boxes, np.tile(tile_box[2:], 2)).astype(np.float32)
    nonempty = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return Detections(boxes[nonempty], detections.scores[nonempty], detections.labels[nonempty])


def _warn_about_saturated_tiles(
    detections_by_tile: Sequence[Detections], tiles: np.ndarray, threshold: float, max_detections: int, image_name: str
) -> None:
    """Issues a `DataWarning` if any tile has `max_detections` boxes with a score of at least `threshold`."""
    detection_counts = np.array([(detections.scores >= threshold).sum() for detections in detections_by_tile])
    saturated_tiles = tiles[detection_counts >= max_detections]
    if len(saturated_tiles):
        warnings.warn(
            f"{len(saturated_tiles):,} of {len(tiles):,} tiles of {image_name} reached the model's max_detections of "
            f"{max_detections} and may contain more objects, such as tile {saturated_tiles[0].tolist()}; "
            "increase max_detections, or use smaller tiles",
            DataWarning,
            stacklevel=3,
        )
