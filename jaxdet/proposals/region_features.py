"""The features that grouping compares: each region's box, size, color and texture histograms, and neighbors."""

from typing import NamedTuple

import numpy as np

from jaxdet.proposals.segmentation import RegionGraph

_COLOR_BIN_COUNT = 25
_TEXTURE_BIN_COUNT = 20
_SAMPLE_GRID = np.s_[..., ::2, ::2]  # Histograms sample every second pixel of every second row.


class Regions(NamedTuple):
    """`N` regions that partition an image, and the `E` pairs of them that are adjacent.

    Attributes:
        boxes: `[N, 4]` `[x1, y1, x2, y2]` bounding boxes.
        sizes: `[N]` pixel counts.
        color: `[N, bins]` color histograms, each with sum 1.
        texture: `[N, bins]` texture histograms, each with sum 1.
        edges: `[2, E]` indices of adjacent regions.
    """

    boxes: np.ndarray
    sizes: np.ndarray
    color: np.ndarray
    texture: np.ndarray
    edges: np.ndarray


def quantize_pixels(planes: np.ndarray, smoothed_planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `[C, S]` color bins and `[4 * C, S]` texture bins of the `S` sampled pixels of `[C, H, W]` planes.

    Texture is the derivative of each smoothed channel in four directions, divided by its maximum magnitude.
    """
    color_bins = (planes[_SAMPLE_GRID] * (_COLOR_BIN_COUNT / 256)).astype(np.uint8)
    padded = np.pad(smoothed_planes, ((0, 0), (1, 1), (1, 1)), "edge")
    dx = padded[:, 1:-1, 2:][_SAMPLE_GRID] - padded[:, 1:-1, :-2][_SAMPLE_GRID]
    dy = padded[:, 2:, 1:-1][_SAMPLE_GRID] - padded[:, :-2, 1:-1][_SAMPLE_GRID]
    derivatives = np.concatenate([dx, dy, (dx + dy) * 0.5**0.5, (dx - dy) * 0.5**0.5]).reshape(-1, dx[0].size)
    derivatives /= np.abs(derivatives).max(axis=1, keepdims=True) + 1e-3
    texture_bins = ((derivatives + 1) * (_TEXTURE_BIN_COUNT / 2)).clip(0, _TEXTURE_BIN_COUNT - 1).astype(np.uint8)
    return color_bins.reshape(len(planes), -1), texture_bins


def compute_region_features(graph: RegionGraph, color_bins: np.ndarray, texture_bins: np.ndarray) -> Regions:
    """Computes the features of the nodes of `graph`, given the bins from `quantize_pixels`."""
    region_count = len(graph.sizes)
    sampled_labels = graph.labels[_SAMPLE_GRID].ravel()
    return Regions(
        boxes=_compute_bounding_boxes(graph.labels, region_count),
        sizes=graph.sizes.astype(np.float32),
        color=_compute_histograms(sampled_labels, region_count, color_bins, _COLOR_BIN_COUNT),
        texture=_compute_histograms(sampled_labels, region_count, texture_bins, _TEXTURE_BIN_COUNT),
        edges=np.stack([graph.first, graph.second]),
    )


def _compute_bounding_boxes(labels: np.ndarray, region_count: int) -> np.ndarray:
    """Returns the `[N, 4]` boxes of the regions in `[H, W]` labels, from the horizontal runs of equal labels."""
    is_run_start = np.ones(labels.shape, bool)
    is_run_start[:, 1:] = labels[:, 1:] != labels[:, :-1]
    run_starts = np.flatnonzero(is_run_start)
    run_lengths = np.diff(run_starts, append=labels.size)
    run_labels = labels.ravel()[run_starts]
    y, x = np.divmod(run_starts, labels.shape[1])
    x1, y1 = np.full((2, region_count), labels.size)
    x2, y2 = np.zeros((2, region_count), np.intp)
    np.minimum.at(x1, run_labels, x)
    np.minimum.at(y1, run_labels, y)
    np.maximum.at(x2, run_labels, x + run_lengths)
    np.maximum.at(y2, run_labels, y + 1)
    return np.column_stack([x1, y1, x2, y2]).astype(np.float32)


def _compute_histograms(labels: np.ndarray, region_count: int, bins: np.ndarray, bin_count: int) -> np.ndarray:
    """Returns `[N, C * bin_count]` normalized histograms, for `[S]` region labels and `[C, S]` bin indices."""
    offsets = labels * bin_count
    channel_histograms = [
        np.bincount(offsets + channel_bins, minlength=region_count * bin_count).reshape(region_count, bin_count)
        for channel_bins in bins
    ]
    histograms = np.concatenate(channel_histograms, axis=1, dtype=np.float32)
    histograms /= np.maximum(histograms.sum(axis=1, keepdims=True), 1)  # A thin region can contain no sampled pixel.
    return histograms
