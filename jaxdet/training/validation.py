"""Evaluating a detector during training, within a time budget."""

import math
import statistics
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxdet.detectors import Detector
from jaxdet.errors import DataWarning
from jaxdet.evaluation import evaluate_detections
from jaxdet.structures import Detections
from jaxdet.training.pipeline.examples import TrainingExample
from jaxdet.training.pipeline.split import MAX_VALIDATION_IMAGES

_MAX_COMPILATION_SECONDS = 30  # A slower first call is attributed to detection, not to compilation.
_MAX_BUDGET_OVERRUN = 10


class Score(NamedTuple):
    """AP and AP50 by the COCO protocol, and the number of images that they were computed on."""

    ap: float
    ap50: float
    images: int


class _Annotations(NamedTuple):
    boxes: np.ndarray
    labels: np.ndarray
    difficult: np.ndarray


class _AnnotationDataset(list[_Annotations]):
    """The ground truth of `examples` in the form that `evaluate_detections` accepts."""

    def __init__(self, examples: Iterable[TrainingExample], classes: Sequence[str]) -> None:
        super().__init__(_Annotations(example.boxes, example.labels, example.ignored) for example in examples)
        self.classes = classes


class Validator:
    """Evaluates on a fixed sample of at most 200 images: as many as fit `time_budget_seconds` in the first call.

    If the first call takes over ten times the budget, as it can for one slow image, later calls evaluate nothing.

    Attributes:
        estimated_seconds: The expected duration of the next call.
    """

    def __init__(
        self, examples: Sequence[TrainingExample], classes: Sequence[str], *, time_budget_seconds: float
    ) -> None:
        self._examples = _sample_examples(examples)
        self._classes = classes
        self._time_budget_seconds = time_budget_seconds
        self.estimated_seconds = 0.0

    def __call__(self, detector: Detector) -> Score | None:
        """Returns the score of `detector`, or None if the sample has no object."""
        if not self._examples:
            return None
        detections = self._detect_within_budget(detector)
        self._examples = self._examples[: len(detections)]
        ground_truth = _AnnotationDataset(self._examples, self._classes)
        if self.estimated_seconds > _MAX_BUDGET_OVERRUN * self._time_budget_seconds:
            self._examples = []
            self.estimated_seconds = 0
        self._time_budget_seconds = math.inf  # Later calls use the same sample, so that scores are comparable.
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # `train` has checked the classes.
            metrics = evaluate_detections(
                detections, ground_truth, classes=detector.classes, max_detections=detector.settings.max_detections
            )
        return Score(metrics.ap, metrics.ap50, len(ground_truth))

    def _detect_within_budget(self, detector: Detector) -> list[Detections]:
        """Runs `detector` on the examples until `estimated_seconds`, which excludes compilation, exceeds the budget."""
        detections = []
        durations = []
        compiled_shapes = set()
        for example in self._examples:
            start_time = time.monotonic()
            detections.append(detector.detect(example.read_image(), threshold=0))
            duration = time.monotonic() - start_time
            padded_shape = detector.settings.canvas_shape(example.shape)
            if padded_shape in compiled_shapes or duration > _MAX_COMPILATION_SECONDS:
                durations.append(duration)
                self.estimated_seconds = statistics.fmean(durations) * len(detections)
            compiled_shapes.add(padded_shape)
            if self.estimated_seconds > self._time_budget_seconds:
                break
        return detections


def _sample_examples(examples: Sequence[TrainingExample]) -> list[TrainingExample]:
    """Returns a deterministic random sample that starts with an example with an object, or nothing if none has one."""
    order = np.random.default_rng(0).permutation(len(examples)).tolist()
    shuffled = [examples[index] for index in order]
    for index, example in enumerate(shuffled):
        if not example.ignored.all():
            return [example, *shuffled[:index], *shuffled[index + 1 :]][:MAX_VALIDATION_IMAGES]
    return []
