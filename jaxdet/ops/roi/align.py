"""RoIAlign (He et al. 2017), on one feature map or on a feature pyramid."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.kernels.fusion import call_without_fusion
from jaxdet.ops.arguments import as_feature_map, get_interpolation_dtype, jit_operation
from jaxdet.ops.boxes import box_area, sanitize_boxes
from jaxdet.ops.roi.interpolation import Taps, interpolate_regions
from jaxdet.ops.roi.resampling import resample_regions
from jaxdet.validation import Size, as_count, as_size

_SAMPLES_PER_STEP = 2
# With a larger sampling ratio, one gather per pair of taps takes too long to compile.
_MAX_GATHER_SAMPLING_RATIO = 4
# torchvision's margin, which keeps a box of exactly a level's size from being rounded down to the finer level.
_LEVEL_MARGIN = 2**1e-6


@jit_operation("output_size", "sampling_ratio", "aligned")
def roi_align(
    features: ArrayLike,
    boxes: ArrayLike,
    *,
    output_size: Size,
    spatial_scale: ArrayLike,
    sampling_ratio: int = 2,
    aligned: bool = True,
    valid: ArrayLike | None = None,
) -> jax.Array:
    """Pools each region to a fixed size by averaging bilinear samples, as `torchvision.ops.roi_align` does.

    Samples up to one cell beyond the centers of the outermost cells take the edge value, and samples farther out are
    0. Masked and non-finite boxes give zeros and no gradient. The result is differentiable in `features` and `boxes`.

    Args:
        features: An `[H, W, C]` feature map.
        boxes: `[R, 4]` boxes in image pixels.
        output_size: The number of bins per region, as an int or `(height, width)`.
        spatial_scale: Cells of `features` per pixel, such as 1 / 16.
        sampling_ratio: The number of samples along each side of a bin. 0 or -1 selects adaptive sampling: the length
            of the bin in cells, rounded up. Adaptive sampling and ratios above 4 take time proportional to the region
            on CPU, and to the entire map on other platforms and in a gradient.
        aligned: If true, cell `i` is centered at `i + 0.5`, like a pixel. If false, it is centered at `i` and regions
            are at least one cell large, which is the convention of torchvision's detectors.
        valid: `[R]` booleans, false for padding.

    Returns:
        `[R, height, width, C]` in the dtype of `features`, or in float32 for integer features.

    >>> features = jnp.arange(25.0).reshape(5, 5, 1)
    >>> roi_align(features, [[1, 1, 3, 3]], output_size=2, spatial_scale=1)[0, :, :, 0].tolist()
    [[6.0, 7.0], [11.0, 12.0]]
    """
    features = as_feature_map(features)
    boxes, valid = sanitize_boxes(boxes, valid)
    return _align_regions([features], boxes * spatial_scale, valid, 0, output_size, sampling_ratio, aligned)


@jit_operation("strides")
def pyramid_levels(
    boxes: ArrayLike, *, strides: Sequence[float], canonical_size: ArrayLike = 224, canonical_stride: ArrayLike = 16
) -> jax.Array:
    """Assigns each box to the level of a feature pyramid from which it is pooled (Lin et al. 2017, equation 1).

    The target stride of a box is `canonical_stride * sqrt(area) / canonical_size`. The box is assigned to the coarsest
    level whose stride is at most the target, or to the finest level if there is none.

    Args:
        boxes: `[..., 4]` boxes in image pixels.
        strides: Pixels per cell of each level, in increasing order.
        canonical_size: The side length in pixels of a square box whose target stride is `canonical_stride`.
        canonical_stride: The target stride of a box of `canonical_size`.

    Returns:
        `[...]` int32 indices into `strides`.

    >>> pyramid_levels([[0, 0, 20, 20], [0, 0, 223, 223], [0, 0, 224, 224]], strides=[4, 8, 16, 32]).tolist()
    [0, 1, 2]
    """
    level_strides = np.asarray(strides, np.float32)
    if level_strides.ndim != 1 or not level_strides.size or not (np.diff(level_strides, prepend=0) > 0).all():
        raise InputError(f"strides must be positive and increasing, finest level first, not {strides!r}")
    box_sizes = jnp.sqrt(lax.stop_gradient(box_area(boxes)))
    target_strides = box_sizes / canonical_size * canonical_stride * _LEVEL_MARGIN
    return (target_strides[..., None] >= level_strides[1:]).sum(axis=-1, dtype=jnp.int32)


@jit_operation("strides", "output_size", "sampling_ratio", "aligned", pytree_names=("features",))
def pyramid_roi_align(
    features: Sequence[ArrayLike],
    boxes: ArrayLike,
    *,
    strides: Sequence[float],
    output_size: Size,
    sampling_ratio: int = 2,
    aligned: bool = True,
    canonical_size: ArrayLike = 224,
    canonical_stride: ArrayLike = 16,
    image_size: ArrayLike | None = None,
    valid: ArrayLike | None = None,
) -> jax.Array:
    """Applies `roi_align` to each box on the level of a feature pyramid that `pyramid_levels` assigns to it.

    With `aligned=False` this is torchvision's `MultiScaleRoIAlign`. Arguments that are not listed here are described
    in `roi_align` and `pyramid_levels`.

    Args:
        features: One `[H, W, C]` feature map per level, finest first, all with the same number of channels.
        boxes: `[R, 4]` boxes in image pixels.
        strides: Pixels per cell of each level.
        image_size: The `(height, width)` in pixels of the unpadded image, for maps that are padded at the bottom and
            right. May be traced. Each map is read as if it ended after `ceil(image_size / stride)` cells.

    Returns:
        `[R, height, width, C]` pooled features.

    >>> pyramid = [jnp.full((64, 64, 1), 8.0), jnp.full((32, 32, 1), 16.0)]
    >>> boxes = [[0, 0, 50, 50], [0, 0, 300, 300]]
    >>> pyramid_roi_align(pyramid, boxes, strides=[8, 16], output_size=1).ravel().tolist()
    [8.0, 16.0]
    """
    boxes, valid = sanitize_boxes(boxes, valid)
    levels = pyramid_levels(boxes, strides=strides, canonical_size=canonical_size, canonical_stride=canonical_stride)
    if not isinstance(features, Sequence) or len(features) != len(strides):
        raise InputError(f"features must be a list of {len(strides)} maps, one for each of the strides {strides}")
    feature_maps = [as_feature_map(level, f"features[{index}]") for index, level in enumerate(features)]
    channel_counts = [feature_map.shape[2] for feature_map in feature_maps]
    if len(set(channel_counts)) > 1:
        raise InputError(f"all levels of features must have the same channels, not {channel_counts}")
    spatial_scales = jnp.asarray([1 / stride for stride in strides], jnp.float32)[levels]
    unpadded_sizes = None
    if image_size is not None:
        cell_counts = jnp.ceil(jnp.asarray(image_size, jnp.float32) / np.array(strides, np.float32)[:, None])
        unpadded_sizes = cell_counts.astype(jnp.int32).clip(1, _get_map_sizes(feature_maps))
    boxes = boxes * spatial_scales[:, None]
    return _align_regions(feature_maps, boxes, valid, levels, output_size, sampling_ratio, aligned, unpadded_sizes)


class _AxisBins(NamedTuple):
    """The bins of `R` regions along one axis.

    Attributes:
        start: `[R]` coordinate at which each region starts, in cells.
        length: `[R]` length of each region, in cells.
        bin_count: The number of bins per region.
    """

    start: jax.Array
    length: jax.Array
    bin_count: int

    @property
    def bin_size(self) -> jax.Array:
        """The `[R]` length of a bin, in cells."""
        return self.length / self.bin_count


def _get_map_sizes(feature_maps: list[jax.Array]) -> np.ndarray:
    """Returns the `[levels, 2]` heights and widths of `[H, W, C]` feature maps."""
    return np.array([feature_map.shape[:2] for feature_map in feature_maps], np.int32)


def _align_regions(
    feature_maps: list[jax.Array],
    boxes: jax.Array,
    valid: jax.Array,
    levels: jax.Array | int,
    output_size: Size,
    sampling_ratio: int,
    aligned: bool,
    unpadded_sizes: jax.Array | None = None,
) -> jax.Array:
    """Applies RoIAlign to `[R, 4]` boxes, each given in cells of `feature_maps[level]`.

    If `[levels, 2]` `unpadded_sizes` are given, only that many rows and columns of each map are read.
    """
    output_height, output_width = as_size(output_size, "output_size")
    sampling_ratio = as_count(sampling_ratio, "sampling_ratio", minimum=-1)
    if not len(boxes):
        shape = 0, output_height, output_width, feature_maps[0].shape[2]
        return jnp.zeros(shape, get_interpolation_dtype(feature_maps[0]))
    x1, y1, x2, y2 = boxes.T - (0.5 if aligned else 0.0)
    heights = y2 - y1
    widths = x2 - x1
    if not aligned:
        heights = jnp.maximum(heights, 1)
        widths = jnp.maximum(widths, 1)
    rows = _AxisBins(y1, heights, output_height)
    columns = _AxisBins(x1, widths, output_width)
    if unpadded_sizes is None:
        unpadded_sizes = jnp.asarray(_get_map_sizes(feature_maps))
    if 1 <= sampling_ratio <= _MAX_GATHER_SAMPLING_RATIO:
        return _align_by_gathering(feature_maps, unpadded_sizes, rows, columns, valid, levels, sampling_ratio)
    return _align_by_resampling(feature_maps, unpadded_sizes, rows, columns, valid, levels, sampling_ratio)


def _align_by_gathering(
    feature_maps: list[jax.Array],
    unpadded_sizes: jax.Array,
    rows: _AxisBins,
    columns: _AxisBins,
    valid: jax.Array,
    levels: jax.Array | int,
    sampling_ratio: int,
) -> jax.Array:
    """Applies RoIAlign with a small fixed `sampling_ratio`, gathering from one table of the cells of all levels."""
    map_sizes = _get_map_sizes(feature_maps)
    level_offsets = np.cumsum([0, *map_sizes.prod(axis=1)[:-1]])
    map_widths, table_offsets = jnp.asarray([map_sizes[:, 1], level_offsets])[:, levels]
    row_taps = _compute_bin_taps(rows, sampling_ratio, unpadded_sizes[levels, 0])
    column_taps = _compute_bin_taps(columns, sampling_ratio, unpadded_sizes[levels, 1])
    table = jnp.concatenate([lax.collapse(feature_map, 0, 2) for feature_map in feature_maps])
    row_taps = row_taps._replace(indices=table_offsets + row_taps.indices * map_widths)

    def gather_regions(table: jax.Array) -> jax.Array:
        regions = interpolate_regions(table, row_taps, column_taps)
        return lax.select(lax.broadcast_in_dim(valid, regions.shape, [0]), regions, lax.full_like(regions, 0))

    # The gathers are ten times slower if XLA fuses them with the reshape before a dense layer.
    return call_without_fusion(gather_regions, table)


def _align_by_resampling(
    feature_maps: list[jax.Array],
    unpadded_sizes: jax.Array,
    rows: _AxisBins,
    columns: _AxisBins,
    valid: jax.Array,
    levels: jax.Array | int,
    sampling_ratio: int,
) -> jax.Array:
    """Applies RoIAlign with an adaptive or large `sampling_ratio`, one level at a time."""
    level_outputs = []
    for level, (feature_map, size) in enumerate(zip(feature_maps, unpadded_sizes, strict=True)):
        is_on_level = valid & (levels == level)
        row_filters = _SamplingFilters.from_bins(rows, sampling_ratio, size[0], is_on_level)
        column_filters = _SamplingFilters.from_bins(columns, sampling_ratio, size[1], is_on_level)
        regions = resample_regions(feature_map, row_filters, column_filters)
        level_outputs.append(jnp.where(is_on_level[:, None, None, None], regions, 0))
    return sum(level_outputs[1:], level_outputs[0])


def _compute_linear_taps(positions: jax.Array, cell_count: jax.Array | int) -> Taps:
    """Returns the cells before and after each position, and their weights, stacked along a new first axis."""
    is_inside = (positions >= -1) & (positions <= cell_count)
    positions = jnp.where(positions >= 0, jnp.where(positions < cell_count - 1, positions, cell_count - 1), 0)
    lower_cells = jnp.floor(positions)
    offsets = jnp.arange(2).reshape(2, *[1] * positions.ndim)
    weights = jnp.where(offsets, positions - lower_cells, 1 - (positions - lower_cells))
    indices = jnp.minimum(lower_cells.astype(jnp.int32) + offsets, cell_count - 1)
    return Taps(indices, jnp.where(is_inside, weights, 0))


def _compute_bin_taps(bins: _AxisBins, sampling_ratio: int, cell_count: jax.Array) -> Taps:
    """Returns the `[2 * sampling_ratio, bin_count, R]` taps of `bins`, on an axis of `cell_count` cells."""
    bin_size = bins.bin_size
    sample_offsets = (jnp.arange(sampling_ratio, dtype=jnp.float32)[:, None, None] + 0.5) * bin_size / sampling_ratio
    bin_starts = bins.start + jnp.arange(bins.bin_count)[:, None] * bin_size
    indices, weights = _compute_linear_taps(bin_starts + sample_offsets, cell_count)
    return Taps(lax.collapse(indices, 0, 2), lax.collapse(weights, 0, 2) / sampling_ratio)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _SamplingFilters:
    """The samples of `R` regions along one axis, for any number of samples per bin. Implements `AxisFilters`.

    Attributes:
        positions: `[bins, R]` coordinate at which each bin starts.
        skipped_count: `[bins, R]` number of leading samples of each bin that lie before the map and are skipped.
        spacing: `[R]` distance between samples.
        sample_count: `[R]` number of samples per bin.
        cell_count: `[R]` number of cells that may be read.
        static_sample_count: The number of samples per bin, or `None` for adaptive sampling.
    """

    positions: jax.Array
    skipped_count: jax.Array
    spacing: jax.Array
    sample_count: jax.Array
    cell_count: jax.Array
    static_sample_count: int | None = field(metadata={"static": True})

    @classmethod
    def from_bins(cls, bins: _AxisBins, sampling_ratio: int, cell_count: jax.Array, valid: jax.Array) -> Self:
        """Returns the filters of `bins`. Regions where `valid` is false have no samples."""
        is_adaptive = sampling_ratio < 1
        bin_size = bins.bin_size
        bin_starts = bins.start + jnp.arange(bins.bin_count)[:, None] * bin_size
        sample_count = jnp.where(valid, jnp.ceil(bin_size) if is_adaptive else sampling_ratio, 0).astype(jnp.float32)
        spacing = jnp.where(sample_count > 0, bin_size, 1) / jnp.maximum(sample_count, 1)
        can_skip = (sample_count > 1) & is_adaptive
        samples_before_map = jnp.maximum(jnp.floor((-2 - bin_starts) / spacing), 0)
        return cls(
            positions=bin_starts,
            skipped_count=jnp.where(can_skip, samples_before_map, 0),
            spacing=spacing,
            sample_count=sample_count,
            cell_count=jnp.broadcast_to(cell_count, sample_count.shape),
            static_sample_count=None if is_adaptive else sampling_ratio,
        )

    def build_matrices(self, cell_count: int) -> jax.Array:
        bin_count, region_count = self.positions.shape
        sample_indices = jnp.arange(self._get_max_sample_count(cell_count))
        indices, weights = self._compute_taps(sample_indices[:, None, None])
        matrices = jnp.zeros((region_count, bin_count, cell_count), weights.dtype)
        return matrices.at[jnp.arange(region_count), jnp.arange(bin_count)[:, None], indices].add(weights)

    def get_span(self) -> tuple[jax.Array, jax.Array]:
        endpoints = jnp.stack([self.positions[0], self.positions[-1] + self.sample_count * self.spacing])
        first_cell = jnp.floor(endpoints.min()).clip(0, self.cell_count - 1)
        last_cell = jnp.floor(endpoints.max() + 1).clip(1, self.cell_count - 1)
        return first_cell, jnp.where(self.sample_count > 0, last_cell + 1, first_cell)

    def count_steps(self) -> jax.Array:
        sample_count = jnp.minimum(self.sample_count, self._get_max_sample_count(self.cell_count))
        return jnp.ceil(sample_count / _SAMPLES_PER_STEP)

    def get_step_taps(self, step: jax.Array) -> Taps:
        indices, weights = self._compute_taps(step * _SAMPLES_PER_STEP + jnp.arange(_SAMPLES_PER_STEP)[:, None])
        start, stop = self.get_span()
        indices = lax.collapse(indices, 0, 2).clip(start, stop - 1)
        return Taps(indices.astype(jnp.int32), lax.collapse(weights, 0, 2))

    def normalize_sums(self, weighted_sums: jax.Array, weight_totals: jax.Array) -> jax.Array:
        return weighted_sums  # `_compute_taps` already divides by the number of samples

    def _get_max_sample_count(self, cell_count: jax.Array | int) -> jax.Array | int:
        """Returns how many samples of a bin must be evaluated.

        Adaptive samples are more than half a cell apart, so a bounded number covers the map for any box size.
        """
        return self.static_sample_count or 2 * cell_count + 8

    def _compute_taps(self, sample_indices: jax.Array) -> Taps:
        """Returns the taps of the given samples of each bin, counted from the first sample that is not skipped."""
        sample_indices = self.skipped_count + sample_indices
        sample_positions = self.positions + (sample_indices + 0.5) * self.spacing
        indices, weights = _compute_linear_taps(sample_positions, self.cell_count)
        is_in_bin = sample_indices < self.sample_count
        return Taps(indices, jnp.where(is_in_bin, weights / jnp.maximum(self.sample_count, 1), 0))
