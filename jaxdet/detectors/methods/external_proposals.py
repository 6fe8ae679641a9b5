"""The base class of R-CNN and Fast R-CNN, which classify proposals that are computed on the host."""

import abc
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdet.detectors.base import Detector, Losses, normalize_image_and_size
from jaxdet.detectors.components.losses import RegionLosses
from jaxdet.detectors.components.roi_targets import region_losses, region_predictions, sample_regions
from jaxdet.detectors.dataset_statistics import Census
from jaxdet.detectors.settings import Capacity, RegionSettings
from jaxdet.errors import InputError
from jaxdet.numpy_boxes import compute_box_areas
from jaxdet.structures import Array, Objects, Predictions, Proposals
from jaxdet.validation import Fraction, Length


@dataclass(frozen=True, kw_only=True)
class SearchSettings(RegionSettings):
    """The settings of the methods that use selective search.

    Attributes:
        search_mode: The `mode` argument of `jaxdet.selective_search`.
        min_proposal: The minimum size of a proposal, as the square root of its area.
    """

    proposals: Capacity = 1024
    nms_iou: Fraction = 0.3
    search_mode: Literal["single", "fast", "quality"] = "fast"
    min_proposal: Length = 0

    @classmethod
    def fitted(cls, census: Census, chosen: dict[str, Any]) -> dict[str, Any]:
        derived = {"proposals": census.capacity(1024, per_object=16), "min_proposal": round(0.6 * census.size(0.02))}
        return super().fitted(census, chosen) | derived


class RegionDetector(RegionLosses, Detector):
    """A detector that classifies external proposals. Override `propose` to replace selective search."""

    settings: SearchSettings

    def propose(self, image: np.ndarray) -> np.ndarray:
        from jaxdet.proposals import selective_search

        boxes = selective_search(image, mode=self.settings.search_mode)
        areas = compute_box_areas(boxes)
        return boxes[areas >= self.settings.min_proposal**2][: self.settings.proposals]

    @abc.abstractmethod
    def classify(self, image: jax.Array, boxes: Array, valid: Array) -> tuple[jax.Array, jax.Array]:
        """Computes logits `[R, K + 1]` and deltas `[R, K, 4]` of `[R, 4]` boxes. Only the `valid` rows are used."""

    def predict(
        self, image: ArrayLike, proposals: Proposals | None = None, *, size: ArrayLike | None = None
    ) -> Predictions:
        image, size = normalize_image_and_size(image, size)
        proposals = self._validate_proposals(proposals)
        logits, deltas = self.classify(image, proposals.boxes, proposals.valid)
        return region_predictions(logits, deltas, proposals, size, self.settings)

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
        proposals = self._validate_proposals(proposals)
        regions = sample_regions(key, proposals, objects, size, self.settings)
        logits, deltas = self.classify(image, regions.boxes, regions.valid)
        return region_losses(logits, deltas, regions, class_loss=self.class_loss, box_loss=self.box_loss)

    def _validate_proposals(self, proposals: Proposals | None) -> Proposals:
        if not isinstance(proposals, Proposals):
            raise InputError(
                f"{self.method} needs proposals, such as jaxdet.Proposals.padded(detector.propose(image), capacity)"
            )
        return Proposals(jnp.asarray(proposals.boxes, jnp.float32), jnp.asarray(proposals.valid, bool))
