"""Faster R-CNN (Ren et al. 2015), on one feature map or a feature pyramid."""

from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxdet import kernels, ops
from jaxdet.detectors.base import Detector, Losses, normalize_image_and_size
from jaxdet.detectors.components.losses import CodedBoxes, RegionLosses, compute_delta_loss
from jaxdet.detectors.components.roi_pooling import PoolingSettings, build_box_head, compute_region_means, pool_regions
from jaxdet.detectors.components.roi_targets import region_losses, region_predictions, sample_regions
from jaxdet.detectors.components.rpn import ScoredAnchors, compute_rpn_losses, filter_proposals, generate_anchors
from jaxdet.detectors.components.torchvision_padding import (
    generate_torchvision_anchors,
    get_padded_size,
    mask_convolution_inputs,
    pad_to_stride,
)
from jaxdet.detectors.dataset_statistics import Census
from jaxdet.detectors.inference.preprocessing import get_torchvision_bucket_shape, get_torchvision_shape
from jaxdet.detectors.settings import Capacity
from jaxdet.errors import InputError
from jaxdet.images.resizing import PADDING_VALUE, resize_without_antialiasing
from jaxdet.nn.backbone_spec import compute_feature_maps, infer_backbone_spec
from jaxdet.nn.heads import ContextHead, ProposalHead
from jaxdet.structures import Array, Objects, Predictions, Proposals
from jaxdet.validation import Fraction, ImageSize, PositiveFloats, SmallCount

_MAX_CANDIDATES = 2**20
_TORCHVISION_MAX_SIZE = 1333


@dataclass(frozen=True, kw_only=True)
class FasterRCNNSettings(PoolingSettings):
    """The settings of `FasterRCNN`.

    Attributes:
        anchor_sizes: The square roots of the anchor areas. They are divided evenly among the pyramid levels, in order.
        aspect_ratios: The height-to-width ratios of the anchors.
        anchor_samples: The number of anchors that the RPN loss samples, of which at most half are positive.
        candidates: The number of highest-scoring anchors per level that enter the RPN's NMS.
        proposal_iou: The IoU threshold of the RPN's NMS.
        context: Whether the classifier also receives the backbone's last feature map, averaged over the region and
            over the image.
        proposal_convs: The number of 3x3 convolutions in the RPN.
        torchvision: Whether resizing, padding, anchors, pooling and the selection of detections follow torchvision.
        max_size: The maximum long side of a resized image. Requires `torchvision`, with which it defaults to 1333.
    """

    anchor_sizes: PositiveFloats = (32, 64, 128, 256)
    aspect_ratios: PositiveFloats = (0.5, 1, 2)
    anchor_samples: Capacity = 256
    candidates: Annotated[int, msgspec.Meta(ge=1, le=_MAX_CANDIDATES)] = 1024
    proposal_iou: Fraction = 0.7
    context: bool = False
    proposal_convs: SmallCount = 1
    torchvision: bool = False
    max_size: ImageSize | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_size and not self.torchvision:
            raise InputError(f"max_size={self.max_size} requires torchvision=True; other models take only image_size")
        if self.torchvision and not self.max_size:
            object.__setattr__(self, "max_size", _TORCHVISION_MAX_SIZE)

    def resized_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        if self.max_size is None:
            return super().resized_shape(shape)
        return get_torchvision_shape(shape, self.image_size, self.max_size)

    def canvas_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        if self.max_size is None:
            return super().canvas_shape(shape)
        return get_torchvision_bucket_shape(self.resized_shape(shape), self.image_size, self.max_size)

    @classmethod
    def fitted(cls, census: Census, chosen: dict[str, Any]) -> dict[str, Any]:
        level_count = len(chosen["strides"]) if "strides" in chosen else 1
        if level_count > 1:
            level_sizes = np.geomspace(census.size(0.05), census.size(0.95), level_count)
            anchor_sizes = tuple(level_sizes.round(1).tolist())
        else:
            anchor_sizes = census.sizes(1.7)
        return super().fitted(census, chosen) | {
            "anchor_sizes": anchor_sizes,
            "aspect_ratios": census.aspect_ratios(2.2),
            "proposals": census.capacity(256, per_object=6),
            "candidates": census.capacity(1024, per_object=48, limit=_MAX_CANDIDATES),
        }


class FasterRCNN(RegionLosses, Detector):
    """A region proposal network (RPN) and a box head on shared features. See `Detector` for the interface.

    If `proposals` are passed to `predict` or `loss`, they replace the RPN's proposals.

    Example:
        >>> from jaxdet.nn import Backbone
        >>> rngs = nnx.Rngs(0)
        >>> detector = FasterRCNN(Backbone.small(rngs=rngs), ["cat", "dog"], channels=8, hidden=8, rngs=rngs)
        >>> jax.eval_shape(detector.predict, jnp.zeros((96, 128, 3))).boxes.shape
        (100, 4)
    """

    method = "faster-rcnn"
    Settings = FasterRCNNSettings
    settings: FasterRCNNSettings

    def build(self, rngs: nnx.Rngs) -> None:
        settings = self.settings
        sizes_per_level, remainder = divmod(len(settings.anchor_sizes), len(settings.strides))
        if remainder:
            raise InputError(
                f"anchor_sizes {settings.anchor_sizes} cannot be divided evenly among the strides {settings.strides}"
            )
        anchors_per_cell = sizes_per_level * len(settings.aspect_ratios)
        self.rpn = ProposalHead(settings.channels, anchors_per_cell, convs=settings.proposal_convs, rngs=rngs)
        self.head = build_box_head(settings, len(self.classes), rngs)
        if settings.context:
            _, backbone_channels = infer_backbone_spec(self.backbone)[-1]
            self.context = ContextHead(backbone_channels, settings.hidden, rngs=rngs)

    def features(self, images: jax.Array) -> list[jax.Array]:
        """Computes the neck's maps of `[N, H, W, 3]` floats in [0, 1]. `context` appends the backbone's last map."""
        backbone_maps = compute_feature_maps(self.backbone, images)
        neck_maps = self.neck(backbone_maps, images.shape[1:3])
        return [*neck_maps, backbone_maps[-1]] if self.settings.context else neck_maps

    def resized(self, image: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
        if not self.settings.torchvision:
            return super().resized(image)
        resized_image = resize_without_antialiasing(image, self.settings.resized_shape(image.shape))
        return resized_image, self.settings.canvas_shape(image.shape)

    def padded_features(self, image: jax.Array, size: jax.Array) -> list[jax.Array]:
        """Computes `image_features` of an image padded from `size`. With `torchvision`, the padding has no effect."""
        if not self.settings.torchvision:
            return self.image_features(image)
        image = pad_to_stride(image, size, getattr(self.backbone, "mean", PADDING_VALUE))
        masked_detector = mask_convolution_inputs(self, get_padded_size(size), image.shape[:2])
        return masked_detector.image_features(image)

    def score_regions(
        self, maps: list[jax.Array], boxes: Array, valid: Array, size: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Runs the box head on `[R, 4]` boxes, and returns logits `[R, K + 1]` and deltas `[R, K, 4]`."""
        if self.settings.torchvision:
            pooled = pool_regions(maps, boxes, valid, self.settings, aligned=False, image_size=get_padded_size(size))
        else:
            pooled = pool_regions(maps, boxes, valid, self.settings)
        if not self.settings.context:
            return self.head(pooled)
        region_boxes = jnp.where(valid[:, None], boxes, 0)
        image_box = jnp.pad(size[::-1], (2, 0))
        backbone_stride = self.neck.inputs[-1]
        means = compute_region_means(maps[-1], jnp.vstack([region_boxes, image_box]) / backbone_stride)
        return self.head(pooled, self.context(means[:-1], means[-1]))

    def score_anchors(self, maps: list[jax.Array], size: jax.Array) -> list[ScoredAnchors]:
        """Runs the RPN on each pyramid level, and returns its anchors with their objectness logits and deltas."""
        settings = self.settings
        level_count = len(settings.strides)
        sizes_by_level = np.reshape(settings.anchor_sizes, (level_count, -1)).tolist()
        levels = []
        for feature_map, stride, sizes in zip(maps[:level_count], settings.strides, sizes_by_level, strict=True):
            anchor_shapes = ops.anchor_shapes(sizes, settings.aspect_ratios, rounded=settings.torchvision)
            grid_shape = (feature_map.shape[0], feature_map.shape[1])
            if settings.torchvision:
                boxes, valid = generate_torchvision_anchors(grid_shape, anchor_shapes, stride, get_padded_size(size))
                image_shape = (grid_shape[0] * stride, grid_shape[1] * stride)
                rpn = mask_convolution_inputs(self.rpn, get_padded_size(size), image_shape)
            else:
                boxes, valid = generate_anchors(grid_shape, anchor_shapes, stride, size)
                rpn = self.rpn
            logits, deltas = kernels.tuned(rpn)(feature_map)
            levels.append(ScoredAnchors(boxes, logits, deltas, valid))
        return levels

    def select_proposals(self, levels: list[ScoredAnchors], size: jax.Array) -> Proposals:
        """Decodes the highest-scoring anchors of each level, and applies NMS within each level. Stops the gradient."""
        return filter_proposals(
            levels,
            size,
            pre_nms_count=self.settings.candidates,
            post_nms_count=self.settings.proposals,
            iou_threshold=self.settings.proposal_iou,
        )

    def objectness_loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """Computes `[N]` losses of sampled anchors' logits and targets of 1 or 0. Default: binary cross-entropy."""
        return nnx.softplus((1 - 2 * targets) * logits)

    def anchor_box_loss(self, found: CodedBoxes, wanted: CodedBoxes) -> jax.Array:
        """Computes `[N]` losses of the RPN's boxes `found` and targets `wanted`. Default: smooth L1 of the deltas."""
        return compute_delta_loss(found, wanted)

    def anchor_losses(self, key: jax.Array, levels: list[ScoredAnchors], objects: Objects) -> Losses:
        """Computes the RPN's loss terms "objectness" and "anchor_box".

        An anchor is positive at IoU >= 0.7 or if it is an object's best match, and negative at IoU < 0.3.
        """
        return compute_rpn_losses(
            key,
            levels,
            objects,
            sample_count=self.settings.anchor_samples,
            objectness_loss=self.objectness_loss,
            box_loss=self.anchor_box_loss,
        )

    def predict(
        self, image: ArrayLike, proposals: Proposals | None = None, *, size: ArrayLike | None = None
    ) -> Predictions:
        image, size = normalize_image_and_size(image, size)
        feature_maps = self.padded_features(image, size)
        if proposals is None:
            proposals = self.select_proposals(self.score_anchors(feature_maps, size), size)
        logits, deltas = self.score_regions(feature_maps, proposals.boxes, proposals.valid, size)
        return region_predictions(logits, deltas, proposals, size, self.settings, every=self.settings.torchvision)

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
        anchor_key, region_key = jax.random.split(key)
        feature_maps = self.padded_features(image, size)
        levels = self.score_anchors(feature_maps, size)
        if proposals is None:
            proposals = self.select_proposals(levels, size)
        regions = sample_regions(region_key, proposals, objects, size, self.settings)
        logits, deltas = self.score_regions(feature_maps, regions.boxes, regions.valid, size)
        roi_losses = region_losses(logits, deltas, regions, class_loss=self.class_loss, box_loss=self.box_loss)
        return self.anchor_losses(anchor_key, levels, objects) | roi_losses
