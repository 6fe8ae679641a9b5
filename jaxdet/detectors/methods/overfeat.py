"""OverFeat (Sermanet et al. 2013)."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxdet import kernels, ops
from jaxdet.detectors.base import Detector, Losses, normalize_image_and_size
from jaxdet.detectors.components.image_pyramid import PackedImagePyramid
from jaxdet.detectors.components.postprocessing import best_candidates
from jaxdet.detectors.components.roi_targets import DELTA_WEIGHTS, match_objects
from jaxdet.detectors.dataset_statistics import Census
from jaxdet.detectors.settings import Capacity, Settings
from jaxdet.nn.heads import WindowHead
from jaxdet.nn.losses import cross_entropy, masked_mean, smooth_l1
from jaxdet.structures import Objects, Predictions, Proposals
from jaxdet.validation import Count, PositiveFloats

_WINDOW_CELLS_BY_STRIDE = {4: 5, 8: 4.5, 16: 6}  # the side of a window, in feature map cells
_PYRAMID_GAP_CELLS = 2
_VOTE_SCALE = 3  # a merged box whose votes sum to `s` scores `1 - exp(-s / _VOTE_SCALE)`
_POSITIVE_IOU = 0.5
_NEGATIVE_IOU = 0.4
_NEGATIVES_PER_POSITIVE = 3
_MAX_NEGATIVES_PER_OBJECT = 32  # a static bound, since the number of positives is a traced value


@dataclass(frozen=True, kw_only=True)
class OverFeatSettings(Settings):
    """The settings of `OverFeat`. `nms_iou` is the IoU above which boxes are merged.

    Attributes:
        window_sizes: The object sizes, as square roots of the areas. Each adds one level to the image pyramid.
        stride: The distance between windows, in pixels of a pyramid level.
        negatives: The minimum number of hard negative windows in the loss, which otherwise takes three per positive.
    """

    window_sizes: PositiveFloats = (96, 136, 192, 272)
    stride: Literal[4, 8, 16] = 16
    negatives: Capacity = 64
    channels: Count = 96
    hidden: Count = 192

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_windows(self.window_sizes, _WINDOW_CELLS_BY_STRIDE[self.stride] ** 2)

    @property
    def neck_strides(self) -> tuple[int]:
        return (self.stride,)

    @classmethod
    def fitted(cls, census: Census, chosen: dict[str, Any]) -> dict[str, Any]:
        stride = chosen.get("stride", _select_stride(census.size(0.05)))
        # With this minimum, the finest pyramid level enlarges the image by a factor of at most about 1.5.
        min_window_size = 0.6 * stride * _WINDOW_CELLS_BY_STRIDE[stride]
        window_sizes = census.sizes(1.55, least=min_window_size)
        return super().fitted(census, chosen) | {"window_sizes": window_sizes, "stride": stride}


class OverFeat(Detector):
    """Scores and regresses every window of an image pyramid in one dense pass, and merges the boxes greedily.

    See `Detector` for the interface.
    """

    method = "overfeat"
    Settings = OverFeatSettings
    settings: OverFeatSettings

    def build(self, rngs: nnx.Rngs) -> None:
        settings = self.settings
        self.head = WindowHead(
            settings.channels,
            settings.hidden,
            len(self.classes),
            background_logits=settings.background_logits,
            rngs=rngs,
        )

    def score_windows(self, image: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """Scores all `N` windows.

        Returns:
            The `[N, 4]` windows, their `[N, K + 1]` logits and `[N, 4]` deltas, and an `[N]` mask that is false for
            windows in the padding.
        """
        stride = self.settings.stride
        scaled_window_size = stride * _WINDOW_CELLS_BY_STRIDE[stride]
        scales = [scaled_window_size / window_size for window_size in self.settings.window_sizes]
        pyramid = PackedImagePyramid.from_scales(image.shape[:2], scales, stride=stride, gap_cells=_PYRAMID_GAP_CELLS)
        feature_map = self.image_features(pyramid.pack_image(image))[0]
        logits, deltas = kernels.tuned(lambda x: self.head(x))(feature_map)

        windows = jnp.asarray(pyramid.get_window_boxes(stride, scaled_window_size))
        doubled_centers = windows[:, :2] + windows[:, 2:]
        cell_sizes = (windows[:, 2:] - windows[:, :2]) * stride / scaled_window_size
        cell_origins = (doubled_centers - cell_sizes) / 2
        valid = ops.nonempty_boxes(windows) & (cell_origins < size[::-1]).all(axis=1)
        return windows, logits, deltas, valid

    def predict(
        self, image: ArrayLike, proposals: Proposals | None = None, *, size: ArrayLike | None = None
    ) -> Predictions:
        image, size = normalize_image_and_size(image, size)
        windows, logits, deltas, window_valid = self.score_windows(image, size)
        indices, labels, scores, valid = best_candidates(logits, window_valid, self.settings)
        boxes = ops.clip_boxes(ops.decode_boxes(deltas[indices], windows[indices], weights=DELTA_WEIGHTS), size)
        # Square the scores so that many low-score windows weigh less than several high-score windows.
        votes = scores**2
        merged = ops.greedy_merge(
            boxes,
            votes,
            labels=labels,
            valid=valid & ops.nonempty_boxes(boxes),
            iou_threshold=self.settings.nms_iou,
            max_outputs=self.settings.max_detections,
        )
        merged_scores = -jnp.expm1(-merged.scores / _VOTE_SCALE)
        return Predictions(ops.clip_boxes(merged.boxes, size), merged_scores, merged.labels, merged.valid)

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
        windows, logits, deltas, valid = self.score_windows(image, size)
        object_boxes = jnp.asarray(objects.boxes, jnp.float32)
        # Windows are square, so they are matched to squares with the center and area of each object.
        square_objects = objects._replace(boxes=_convert_to_squares(object_boxes))
        matches = match_objects(
            windows, square_objects, positive_iou=_POSITIVE_IOU, negative_iou=_NEGATIVE_IOU, keep_best=True, valid=valid
        )
        target_boxes, labels = ops.take_rows((object_boxes, jnp.asarray(objects.labels)), matches.indices)
        target_deltas = ops.encode_boxes(target_boxes, windows, weights=DELTA_WEIGHTS, valid=matches.positive)

        class_losses = cross_entropy(logits, labels, matches.positive * 1.0)
        selected = _select_training_windows(
            class_losses, matches, object_capacity=len(object_boxes), min_negative_count=self.settings.negatives
        )
        return {
            "class": 2 * masked_mean(class_losses, selected),
            "box": masked_mean(smooth_l1(deltas, target_deltas), matches.positive) / 4,
        }


def _select_stride(small_object_size: float) -> int:
    if small_object_size >= 56:
        return 16
    return 8 if small_object_size >= 16 else 4


def _convert_to_squares(boxes: jax.Array) -> jax.Array:
    """Returns `[N, 4]` squares with the centers and areas of `[N, 4]` boxes."""
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    half_sides = jnp.sqrt(ops.box_area(boxes))[:, None] / 2
    return jnp.concatenate([centers - half_sides, centers + half_sides], axis=1)


def _select_training_windows(
    class_losses: jax.Array, matches: ops.Matches, *, object_capacity: int, min_negative_count: int
) -> jax.Array:
    """Returns an `[N]` mask of all positive windows and of the negatives with the highest `class_losses`."""
    window_count = len(class_losses)
    capacity = min(window_count, max(min_negative_count, _MAX_NEGATIVES_PER_OBJECT * object_capacity))
    hard_indices, hard_valid = ops.top_rows(class_losses, max_outputs=capacity, valid=matches.negative)
    ranks = jnp.arange(capacity)
    negative_count = jnp.maximum(_NEGATIVES_PER_POSITIVE * matches.positive.sum(), min_negative_count)
    hard_valid &= ranks < negative_count
    return matches.positive.at[jnp.where(hard_valid, hard_indices, window_count)].set(True, mode="drop")
