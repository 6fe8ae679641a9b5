"""Fast R-CNN (Girshick 2015)."""

from dataclasses import dataclass

import jax
from flax import nnx

from jaxdet.detectors.components.roi_pooling import PoolingSettings, build_box_head, pool_regions
from jaxdet.detectors.methods.external_proposals import RegionDetector, SearchSettings
from jaxdet.structures import Array


@dataclass(frozen=True, kw_only=True)
class FastRCNNSettings(SearchSettings, PoolingSettings):
    """The settings of `FastRCNN`, which combine those of selective search and of RoI pooling."""


class FastRCNN(RegionDetector):
    """Runs the backbone once, and classifies each proposal from pooled features. See `Detector` for the interface."""

    method = "fast-rcnn"
    Settings = FastRCNNSettings
    settings: FastRCNNSettings

    def build(self, rngs: nnx.Rngs) -> None:
        self.head = build_box_head(self.settings, len(self.classes), rngs)

    def classify(self, image: jax.Array, boxes: Array, valid: Array) -> tuple[jax.Array, jax.Array]:
        feature_maps = self.image_features(image)
        return self.head(pool_regions(feature_maps, boxes, valid, self.settings))
