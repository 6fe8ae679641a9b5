"""The sliding-window detector: a crop classifier, swept over windows of several shapes."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from jaxdet import kernels, ops
from jaxdet.detectors.base import Detector, Losses, normalize_image_and_size
from jaxdet.detectors.components.crops import CropSettings, build_crop_head, extract_crops, map_where
from jaxdet.detectors.components.postprocessing import best_candidates, suppress
from jaxdet.detectors.components.roi_targets import match_objects, sample_ground_truth_boxes
from jaxdet.detectors.dataset_statistics import Census
from jaxdet.detectors.settings import Capacity
from jaxdet.nn.losses import cross_entropy, masked_mean
from jaxdet.structures import Objects, Predictions, Proposals
from jaxdet.validation import Fraction, PositiveFloats, SmallCount
from jaxdet.windows import sweep

# A window's soft target rises linearly from 0 to 1 between these IoUs.
_BACKGROUND_IOU = 0.35
_OBJECT_IOU = 0.7
_VOTING_IOU = 0.5

# The maximum offset of a training window from its object, as a fraction of the object's side. With an infinite offset,
# a window is uniform over the image.
_NEAR_WINDOW_OFFSET = 0.2
_MINED_WINDOW_OFFSETS = (0.6, np.inf)

# If more disjoint windows, summed over all shapes, fit in a square image, `fitted` selects a coarser and cheaper sweep.
_MAX_DISJOINT_WINDOWS = 600

_BLOCK_SIZES = (16, 8, 4)  # windows along each side of a block, in order of preference
_MAX_BLOCK_OVERHEAD = 1.2  # the padded window count, relative to that of the best block size


@dataclass(frozen=True, kw_only=True)
class SlidingWindowSettings(CropSettings):
    """The settings of `SlidingWindow`.

    Attributes:
        window_sizes: The square roots of the window areas.
        aspect_ratios: The height-to-width ratios of the windows.
        steps: The number of strides per crop side: the stride is `crop_size // steps` pixels of a crop.
        regions: The number of windows per image in the loss. Half are sampled near objects, and half are mined.
        mined: The number of windows per image that are scored for hard negative mining.
    """

    window_sizes: PositiveFloats = (64, 96, 144, 216)
    aspect_ratios: PositiveFloats = (0.6, 1, 1.7)
    steps: SmallCount = 6
    regions: Capacity = 24
    mined: Capacity = 40
    nms_iou: Fraction = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_windows(self.window_sizes, len(self.aspect_ratios) * self.steps**2)

    @classmethod
    def fitted(cls, census: Census, chosen: dict[str, Any]) -> dict[str, Any]:
        window_sizes = census.sizes(1.4, least=8)
        aspect_ratios = census.aspect_ratios(1.8)
        derived = super().fitted(census, chosen) | {"window_sizes": window_sizes, "aspect_ratios": aspect_ratios}
        disjoint_window_count = len(aspect_ratios) * sum((census.image_size / size) ** 2 for size in window_sizes)
        if disjoint_window_count > _MAX_DISJOINT_WINDOWS:
            derived |= {"crop_size": 32, "steps": 4}
        return derived


class SlidingWindow(Detector):
    """Runs a crop classifier on every window with `jaxdet.sweep`. See `Detector` for the interface."""

    method = "sliding-window"
    Settings = SlidingWindowSettings
    settings: SlidingWindowSettings

    def build(self, rngs: nnx.Rngs) -> None:
        self.head = build_crop_head(self.settings, len(self.classes), regress=False, rngs=rngs)

    def classify(self, crops: jax.Array) -> jax.Array:
        """Computes the `[N, K + 1]` logits of `[N, crop_size, crop_size, 3]` floats in [0, 1]."""
        logits, _ = self.head(self.features(crops)[0])
        return logits

    def score_windows(self, image: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Scores all `N` windows.

        The windows of each shape are grouped into blocks of equal size, and each block is resized so that its windows
        have `crop_size`. One compiled sweep then serves every shape.

        Returns:
            The `[N, 4]` windows, their `[N, K + 1]` logits, and an `[N]` mask of the windows whose center lies in the
            unpadded image or that cover its origin.
        """
        settings = self.settings
        stride = max(settings.crop_size // settings.steps, 1)
        relative_stride = stride / (settings.crop_size - 2 * settings.context)
        blocks = jnp.asarray(_make_window_blocks(self._get_window_shapes(), relative_stride, image.shape[:2]))
        block_pixel_size = settings.crop_size + (blocks.shape[1] - 1) * stride
        sweep_classifier = sweep(lambda crop: self.classify(crop[None])[0], window=settings.crop_size, stride=stride)

        def score_block(block_box: jax.Array) -> jax.Array:
            block_pixels = extract_crops(image, block_box[None], settings, output_size=block_pixel_size)[0]
            return sweep_classifier(block_pixels)

        centers = (blocks[..., :2] + blocks[..., 2:]) / 2
        valid = (centers < size[::-1]).all(axis=-1) | (blocks[..., :2] <= 0).all(axis=-1)
        block_boxes = jnp.concatenate([blocks[:, 0, 0, :2], blocks[:, -1, -1, 2:]], axis=1)
        logits = map_where(score_block, block_boxes, valid.any(axis=(1, 2)))
        return blocks.reshape(-1, 4), lax.collapse(logits, 0, 3), valid.ravel()

    def predict(
        self, image: ArrayLike, proposals: Proposals | None = None, *, size: ArrayLike | None = None
    ) -> Predictions:
        image, size = normalize_image_and_size(image, size)
        windows, logits, window_valid = self.score_windows(image, size)
        indices, labels, scores, valid = best_candidates(logits, window_valid, self.settings)
        candidates = Predictions(ops.clip_boxes(windows[indices], size), scores, labels, valid)
        predictions = suppress(candidates, size, self.settings)
        # The window grid is coarse, so box voting refines the coordinates.
        voted_boxes = _average_overlapping_candidates(predictions, candidates)
        return predictions._replace(boxes=ops.clip_boxes(voted_boxes, size))

    def loss(
        self,
        key: jax.Array,
        image: ArrayLike,
        objects: Objects,
        proposals: Proposals | None = None,
        *,
        size: ArrayLike | None = None,
    ) -> Losses:
        image, size = normalize_image_and_size(image, size)
        settings = self.settings
        hard_count = min(settings.regions // 2, settings.mined)
        near_count = settings.regions - hard_count
        near_offsets = np.full(near_count, _NEAR_WINDOW_OFFSET)
        mined_offsets = np.resize(_MINED_WINDOW_OFFSETS, settings.mined)
        windows = self._sample_windows(key, objects, size, np.concatenate([near_offsets, mined_offsets]))

        clipped = ops.clip_boxes(windows, size)
        matches = match_objects(clipped, objects, positive_iou=_BACKGROUND_IOU, valid=ops.nonempty_boxes(clipped))
        labels = ops.take_rows(jnp.asarray(objects.labels), matches.indices)
        is_labeled = matches.positive | matches.negative
        soft_targets = jnp.clip((matches.iou - _BACKGROUND_IOU) / (_OBJECT_IOU - _BACKGROUND_IOU), 0, 1)
        crops = extract_crops(image, windows, settings)
        classify_crops = kernels.tuned(self.classify)

        # The hardest windows are those whose foreground probability exceeds their target by the largest margin.
        probabilities = jax.nn.softmax(lax.stop_gradient(classify_crops(crops[near_count:])))
        margins = 1 - probabilities[:, -1] - soft_targets[near_count:]
        hard_indices, hard_valid = ops.top_rows(margins, max_outputs=hard_count, valid=is_labeled[near_count:])
        indices = jnp.concatenate([jnp.arange(near_count), near_count + hard_indices])
        valid = jnp.concatenate([is_labeled[:near_count], hard_valid])

        class_losses = cross_entropy(classify_crops(crops[indices]), labels[indices], soft_targets[indices])
        return {"class": masked_mean(class_losses, valid)}

    def _get_window_shapes(self) -> np.ndarray:
        """Returns the `[S, 2]` `(width, height)` of each window shape."""
        return ops.anchor_shapes(self.settings.window_sizes, self.settings.aspect_ratios)[:, ::-1]

    def _sample_windows(self, key: jax.Array, objects: Objects, size: jax.Array, max_offsets: np.ndarray) -> jax.Array:
        """Samples `[N, 4]` training windows, each within its entry of the `[N]` `max_offsets` of a random object.

        The smaller the offset, the more strongly window shapes similar to the object's are preferred. If the offset is
        infinite or there is no object, both the shape and the position in the image are uniform.
        """
        object_key, shape_key, position_key = jax.random.split(key, 3)
        object_boxes, object_valid = sample_ground_truth_boxes(object_key, objects, len(max_offsets))
        is_near_object = (object_valid & np.isfinite(max_offsets))[:, None]
        finite_offsets = np.where(np.isfinite(max_offsets), max_offsets, 1)[:, None]

        window_shapes = jnp.asarray(self._get_window_shapes())
        object_shapes = jnp.where(is_near_object, object_boxes[:, 2:] - object_boxes[:, :2], 1).clip(1e-3)
        shape_distances = jnp.abs(jnp.log(object_shapes[:, None] / window_shapes)).sum(axis=-1)
        shape_logits = jnp.where(is_near_object, -shape_distances * 0.25 / finite_offsets**2, 0)
        half_sides = window_shapes[jax.random.categorical(shape_key, shape_logits)] / 2

        uniform_samples = jax.random.uniform(position_key, half_sides.shape)
        object_centers = (object_boxes[:, :2] + object_boxes[:, 2:]) / 2
        near_centers = object_centers + (2 * uniform_samples - 1) * finite_offsets * object_shapes
        centers = jnp.where(is_near_object, near_centers, uniform_samples * size[::-1])
        return jnp.concatenate([centers - half_sides, centers + half_sides], axis=1)


def _average_overlapping_candidates(predictions: Predictions, candidates: Predictions) -> jax.Array:
    """Returns, for each prediction, the mean of the same-class candidates that overlap it, weighted by score**2."""
    ious = ops.box_iou(predictions.boxes, candidates.boxes, valid_a=predictions.valid, valid_b=candidates.valid)
    is_voter = (ious > _VOTING_IOU) & (predictions.labels[:, None] == candidates.labels)
    votes = jnp.where(is_voter, candidates.scores**2, 0)
    weights = votes / jnp.maximum(votes.sum(axis=1, keepdims=True), 1e-12)
    return (weights[..., None] * candidates.boxes).sum(axis=1)


def _make_window_blocks(window_shapes: np.ndarray, relative_stride: float, image_shape: tuple[int, ...]) -> np.ndarray:
    """Returns the windows of all shapes as `[block_count, block_size, block_size, 4]` boxes.

    Args:
        window_shapes: The `[S, 2]` `(width, height)` of each window shape.
        relative_stride: The distance between windows, as a fraction of their side. The grid starts one stride outside
            the image.
        image_shape: The image's `(height, width)`.
    """
    stride_counts = np.ceil((image_shape[::-1] - window_shapes) / (relative_stride * window_shapes))
    window_counts = np.maximum(stride_counts + 2, 1)
    block_size = _select_block_size(window_counts)

    def make_grid_indices(window_count: float) -> np.ndarray:
        block_count = math.ceil(window_count / block_size)
        return np.arange(block_count * block_size).reshape(block_count, block_size) - 1

    blocks = []
    for window_shape, (column_count, row_count) in zip(window_shapes, window_counts, strict=True):
        column_indices = make_grid_indices(column_count)[None, :, None, :]
        row_indices = make_grid_indices(row_count)[:, None, :, None]
        xy_indices = np.stack(np.broadcast_arrays(column_indices, row_indices), axis=-1)
        origins = xy_indices.reshape(-1, block_size, block_size, 2) * relative_stride * window_shape
        blocks.append(np.concatenate([origins, origins + window_shape], axis=-1))
    return np.concatenate(blocks).astype(np.float32)


def _select_block_size(window_counts: np.ndarray) -> int:
    """Returns the largest block size that adds little padding to grids of `[S, 2]` `window_counts`."""
    padded_counts = {size: (np.ceil(window_counts / size) * size).prod(axis=1).sum() for size in _BLOCK_SIZES}
    max_padded_count = _MAX_BLOCK_OVERHEAD * min(padded_counts.values())
    return next(size for size in _BLOCK_SIZES if padded_counts[size] <= max_padded_count)
