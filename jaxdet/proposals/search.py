"""Selective search (Uijlings et al. 2013): its modes, and the ranking of its boxes."""

from dataclasses import dataclass

import numpy as np

from jaxdet.errors import InputError
from jaxdet.images.conversion import ImageLike, as_pixels
from jaxdet.images.pixels import MAX_RESAMPLING_OVERSHOOT
from jaxdet.proposals.color_spaces import (
    ColorConversion,
    as_rgb_planes,
    convert_to_hsv,
    convert_to_hue,
    convert_to_intensity,
    convert_to_lab,
    convert_to_rgi,
    smooth_planes,
)
from jaxdet.proposals.grouping import build_hierarchies
from jaxdet.proposals.region_features import compute_region_features, quantize_pixels
from jaxdet.proposals.segmentation import build_basin_graph, segment_graph
from jaxdet.validation import as_count

_MAX_PIXELS = 250_000
_MIN_REGION_SIZE = 100  # Initial regions have at least this many pixels, or `k` pixels if that is less.
_MIN_UNPENALIZED_SIDE = 20  # A box with a shorter side, in pixels, is ranked lower.


@dataclass(frozen=True)
class _ModeSettings:
    """The strategies of a mode. Each combination of a color space, a set of measures and a `k` gives one hierarchy.

    Attributes:
        color_conversions: The conversions from RGB to each color space.
        measures: The sets of similarity measures, as letters of "CTSF": color, texture, size and fill.
        k_values: The scale parameters of the initial segmentations.
        max_boxes: The default maximum number of returned boxes.
    """

    color_conversions: tuple[ColorConversion, ...]
    measures: tuple[str, ...]
    k_values: tuple[int, ...]
    max_boxes: int


_MODE_SETTINGS = {
    "single": _ModeSettings(color_conversions=(convert_to_hsv,), measures=("CTSF",), k_values=(100,), max_boxes=2000),
    "fast": _ModeSettings(
        color_conversions=(convert_to_hsv, convert_to_lab),
        measures=("CTSF", "TSF", "F"),
        k_values=(50, 150, 450),
        max_boxes=2000,
    ),
    "quality": _ModeSettings(
        color_conversions=(convert_to_hsv, convert_to_lab, convert_to_rgi, convert_to_hue, convert_to_intensity),
        measures=("CTSF", "TSF", "F", "S"),
        k_values=(50, 100, 150, 450),
        max_boxes=10_000,
    ),
}
MODES = tuple(_MODE_SETTINGS)
"""The values of the `mode` argument of `selective_search`, from the fastest to the most thorough."""


def selective_search(
    image: ImageLike, mode: str = "fast", *, seed: int = 0, max_boxes: int | None = None
) -> np.ndarray:
    """Proposes boxes that may contain objects, by segmenting an image and merging similar adjacent regions.

    The search runs on the host in NumPy, compiles nothing, and is thread-safe. An image with more than 250,000 pixels
    is downscaled to that size first.

    Args:
        image: `[H, W, 3]` RGB or `[H, W]` grayscale, as unsigned integers or floats in [0, 1], or any other image
            that `Detector.detect` accepts.
        mode: "single", "fast" or "quality", which build 1, 18 and 80 hierarchies of regions.
        seed: The seed of the random factor in the ranking.
        max_boxes: The maximum number of returned boxes. The default is 2,000, or 10,000 in quality mode.

    Returns:
        `[N, 4]` float32 `[x1, y1, x2, y2]` in pixels of `image`, best first. The boxes are distinct, and `N >= 1`.

    Example:
        >>> image = np.zeros((60, 80, 3), np.uint8)
        >>> image[10:40, 20:50] = (200, 30, 30)
        >>> [20, 10, 50, 40] in selective_search(image).tolist()
        True
    """
    if mode not in MODES:
        raise InputError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
    settings = _MODE_SETTINGS[mode]
    max_boxes = settings.max_boxes if max_boxes is None else as_count(max_boxes, "max_boxes")
    rng = np.random.default_rng(as_count(seed, "seed", minimum=0))
    pixels = as_pixels(image, "image", tolerance=MAX_RESAMPLING_OVERSHOOT)
    rgb = as_rgb_planes(pixels, _MAX_PIXELS)

    results = [_search_color_space(convert(rgb), settings) for convert in settings.color_conversions]
    boxes, ranks = map(np.concatenate, zip(*results, strict=True))
    short_sides = (boxes[:, 2:] - boxes[:, :2]).min(axis=1)
    penalties = np.maximum(1, _MIN_UNPENALIZED_SIDE / short_sides) ** 2
    boxes = boxes[np.argsort(ranks * rng.random(len(ranks)) * penalties)]

    x_scale = pixels.shape[1] / rgb.shape[2]
    y_scale = pixels.shape[0] / rgb.shape[1]
    boxes = (boxes * [x_scale, y_scale, x_scale, y_scale]).astype(np.float32)
    _, first_indices = np.unique(boxes.view("V16"), return_index=True)  # Compares each box as 16 bytes.
    return boxes[np.sort(first_indices)[:max_boxes]]


def _search_color_space(planes: np.ndarray, settings: _ModeSettings) -> tuple[np.ndarray, np.ndarray]:
    """Returns the boxes of all hierarchies of one color space, and the rank of each box within its hierarchy."""
    smoothed_planes = smooth_planes(planes)
    basin_graph = build_basin_graph(smoothed_planes)
    color_bins, texture_bins = quantize_pixels(planes, smoothed_planes)
    strategies = []
    for k in settings.k_values:
        graph = segment_graph(basin_graph, k, min_size=min(k, _MIN_REGION_SIZE))
        regions = compute_region_features(graph, color_bins, texture_bins)
        strategies += [(regions, measures) for measures in settings.measures]
    return build_hierarchies(strategies)
