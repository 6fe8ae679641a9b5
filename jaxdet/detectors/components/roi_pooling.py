"""Pooling RoI features from shared feature maps, as in Fast R-CNN and Faster R-CNN."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdet import ops
from jaxdet.detectors.dataset_statistics import Census
from jaxdet.detectors.settings import RegionSettings
from jaxdet.nn.heads import BoxHead
from jaxdet.structures import Array
from jaxdet.validation import Depth, SmallCount, Strides

_MAX_POOLING_STRIDE = 32  # coarser pyramid levels are used by the RPN only

# The largest activation of a typical backbone has 64 float32 channels at stride 2, plus padding.
_ACTIVATION_BYTES_PER_PIXEL = 68
# `detect` uses a workspace only if the size of that activation is in this range.
_MIN_WORKSPACE_BUFFER_BYTES = 16 << 20
_MAX_WORKSPACE_BUFFER_BYTES = 80 << 20


@dataclass(frozen=True, kw_only=True)
class PoolingSettings(RegionSettings):
    """The settings of the methods that pool RoI features.

    Attributes:
        strides: The strides of the neck's feature maps. With one stride the backbone's maps are merged into one map;
            with several they form a feature pyramid.
        pooling: `"align"` for RoIAlign, or `"max"` for the RoIPool of the papers.
        pooled_size: The number of bins along each side of a region.
        head_convs: The number of 3x3 convolutions in the box head.
        dense_layers: The number of dense layers that follow those convolutions.
    """

    strides: Strides = (16,)
    pooling: Literal["align", "max"] = "align"
    pooled_size: SmallCount = 5
    head_convs: Depth = 0
    dense_layers: Literal[1, 2] = 2

    @property
    def neck_strides(self) -> tuple[int, ...]:
        return self.strides

    def workspace(self, canvas: tuple[int, ...]) -> tuple[int, ...]:
        activation_bytes = _ACTIVATION_BYTES_PER_PIXEL * canvas[0] * canvas[1]
        # The size for a 16:9 image fits all common shapes, so a stream of mixed shapes reuses the same buffers.
        buffer_bytes = _ACTIVATION_BYTES_PER_PIXEL * math.prod(self.canvas_shape((9, 16)))
        if activation_bytes < _MIN_WORKSPACE_BUFFER_BYTES or buffer_bytes > _MAX_WORKSPACE_BUFFER_BYTES:
            return ()
        if len(self.strides) == 1:
            return (buffer_bytes,) * 2
        return (buffer_bytes,) * 4 + (buffer_bytes // 4,) * 6 + (buffer_bytes // 16,) * 12

    @classmethod
    def fitted(cls, census: Census, chosen: dict[str, Any]) -> dict[str, Any]:
        derived = {"strides": (census.stride,), "regions": census.capacity(128, per_object=1)}
        return super().fitted(census, chosen) | derived


def build_box_head(settings: PoolingSettings, class_count: int, rngs: nnx.Rngs) -> BoxHead:
    """Builds the head that classifies and regresses the output of `pool_regions`."""
    in_features = settings.pooled_size**2 * settings.channels
    conv_channels = [settings.channels] * settings.head_convs
    return BoxHead(
        in_features,
        settings.hidden,
        class_count,
        layers=settings.dense_layers,
        convs=conv_channels,
        background_logits=settings.background_logits,
        rngs=rngs,
    )


def pool_regions(
    feature_maps: list[jax.Array],
    boxes: Array,
    valid: Array,
    settings: PoolingSettings,
    *,
    aligned: bool = True,
    image_size: jax.Array | None = None,
) -> jax.Array:
    """Pools `[R, pooled_size, pooled_size, C]` features of `[R, 4]` boxes, each from the pyramid level for its size.

    `aligned` and `image_size` are passed to `ops.pyramid_roi_align`, and do not affect RoIPool.
    """
    finest_stride, *coarser_strides = settings.strides
    strides = (finest_stride, *(stride for stride in coarser_strides if stride <= _MAX_POOLING_STRIDE))
    feature_maps = feature_maps[: len(strides)]
    if settings.pooling == "align":
        return ops.pyramid_roi_align(
            feature_maps,
            boxes,
            strides=strides,
            output_size=settings.pooled_size,
            aligned=aligned,
            image_size=image_size,
            valid=valid,
        )
    box_levels = ops.pyramid_levels(boxes, strides=strides)
    pooled_by_level = []
    for level_index, (feature_map, stride) in enumerate(zip(feature_maps, strides, strict=True)):
        on_level = valid & (box_levels == level_index)
        pooled_by_level.append(
            ops.roi_pool(feature_map, boxes, output_size=settings.pooled_size, spatial_scale=1 / stride, valid=on_level)
        )
    return jnp.stack(pooled_by_level).sum(axis=0)


def compute_region_means(feature_map: jax.Array, boxes: jax.Array) -> jax.Array:
    """Computes the `[R, C]` area-weighted means of a `[rows, columns, C]` map over `[R, 4]` boxes given in cells."""

    def compute_coverage_weights(axis: int) -> jax.Array:
        """Returns the `[R, cells]` fraction of each box's extent along `axis` that falls in each cell."""
        cell_edges = jnp.arange(feature_map.shape[axis] + 1)
        edges = cell_edges.clip(boxes[:, 1 - axis, None], boxes[:, 3 - axis, None])
        return jnp.diff(edges) / (edges[:, -1:] - edges[:, :1] + 1e-6)

    row_weights = compute_coverage_weights(0)[:, :, None]
    column_weights = compute_coverage_weights(1)[:, None]
    weights = (row_weights * column_weights).reshape(len(boxes), -1)
    return weights.astype(feature_map.dtype) @ feature_map.reshape(-1, feature_map.shape[2])
