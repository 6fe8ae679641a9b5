"""R-CNN (Girshick et al. 2014)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdet import kernels
from jaxdet.detectors.components.crops import CropSettings, build_crop_head, extract_crops, map_where
from jaxdet.detectors.methods.external_proposals import RegionDetector, SearchSettings
from jaxdet.detectors.settings import Capacity
from jaxdet.structures import Array
from jaxdet.validation import Count

_CROPS_PER_CHUNK = 32


@dataclass(frozen=True, kw_only=True)
class RCNNSettings(SearchSettings, CropSettings):
    """The settings of `RCNN`, which combine those of selective search and of crop classification."""

    channels: Count = 64
    hidden: Count = 256
    regions: Capacity = 32


class RCNN(RegionDetector):
    """Crops, resizes and classifies each proposal separately. See `Detector` for the interface."""

    method = "rcnn"
    Settings = RCNNSettings
    settings: RCNNSettings

    def build(self, rngs: nnx.Rngs) -> None:
        self.head = build_crop_head(self.settings, len(self.classes), regress=True, rngs=rngs)

    def classify(self, image: jax.Array, boxes: Array, valid: Array) -> tuple[jax.Array, jax.Array]:
        def classify_chunk(chunk_boxes: jax.Array) -> tuple[jax.Array, jax.Array]:
            crops = extract_crops(image, chunk_boxes, self.settings)
            return self.head(kernels.tuned(self.features)(crops)[0])

        boxes = jnp.where(valid[:, None], boxes, 0)
        box_count = len(boxes)
        if box_count <= max(self.settings.regions, _CROPS_PER_CHUNK):
            return classify_chunk(boxes)
        row_padding = (0, -box_count % _CROPS_PER_CHUNK)
        chunks = jnp.pad(boxes, (row_padding, (0, 0))).reshape(-1, _CROPS_PER_CHUNK, 4)
        chunk_valid = jnp.pad(valid, row_padding).reshape(-1, _CROPS_PER_CHUNK).any(axis=1)
        logits, deltas = map_where(classify_chunk, chunks, chunk_valid)
        return lax.collapse(logits, 0, 2)[:box_count], lax.collapse(deltas, 0, 2)[:box_count]
