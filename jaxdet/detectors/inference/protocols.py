"""The parts of `Detector` and `Settings` that inference depends on."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, Protocol

import numpy as np
from jax.typing import ArrayLike

from jaxdet.images.conversion import ImageLike
from jaxdet.images.white_level import WhiteLevel
from jaxdet.structures import Detections, Predictions, Proposals


class InferenceSettings(Protocol):
    """The members of `Settings` that inference reads."""

    @property
    def image_size(self) -> int: ...

    @property
    def max_detections(self) -> int: ...

    @property
    def nms_iou(self) -> float: ...

    @property
    def white_level(self) -> WhiteLevel: ...

    def workspace(self, canvas: tuple[int, ...]) -> tuple[int, ...]: ...


class ProposalSettings(Protocol):
    """The settings of a detector whose `propose` returns boxes."""

    @property
    def proposals(self) -> int: ...


class DetectionModel(Protocol):
    """A `Detector`, as preprocessing, prediction and export use it. It must be a pytree."""

    method: ClassVar[str]

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def settings(self) -> InferenceSettings: ...

    def resized(self, image: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]: ...

    def propose(self, image: np.ndarray) -> np.ndarray | None: ...

    def predict(
        self, image: ArrayLike, proposals: Proposals | None = None, *, size: ArrayLike | None = None
    ) -> Predictions: ...


class StreamDetector(Protocol):
    """A `Detector` or a `Predictor`, as tiled detection uses it."""

    @property
    def settings(self) -> InferenceSettings: ...

    def detect_many(self, images: Iterable[ImageLike], threshold: float, /) -> Iterator[Detections]: ...
