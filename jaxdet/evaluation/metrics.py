"""The results of an evaluation."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxdet.evaluation.matching import Pairing

CURVE_RECALLS = np.linspace(0, 1, 101)
"""The recalls at which `ClassMetrics.curve` is sampled: 0, 0.01, ..., 1."""


@dataclass(frozen=True)
class ClassMetrics:
    """The metrics of one class. `ap`, `ap50`, `recall50` and `curve` are None if `objects` is 0.

    Attributes:
        objects: The number of ground-truth objects, excluding crowds and difficult objects.
        detections: The number of scored detections, after the `max_detections` limit.
        ap: The average precision, as the protocol defines it.
        ap50: The average precision at IoU 0.5.
        recall50: The fraction of objects that are matched at IoU 0.5, at any score.
        curve: `[101]` interpolated precisions at IoU 0.5: the highest precision at a recall of at least 0, 0.01,
            ..., 1.
    """

    objects: int
    detections: int
    ap: float | None = None
    ap50: float | None = None
    recall50: float | None = None
    curve: np.ndarray | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Metrics:
    """The metrics of a detector on a dataset, as fractions. Means exclude the classes that have no objects.

    Attributes:
        protocol: `"coco"`, `"voc07"` or `"voc12"`.
        ap: The mean average precision: over IoU 0.5 to 0.95 for COCO, and at IoU 0.5 for VOC.
        ap50: The mean average precision at IoU 0.5.
        images: The number of evaluated images.
        summary: `ap` and `ap50`; for COCO also `ap75`, `ap_small`, `ap_medium`, `ap_large`, `ar1`, `ar10`, `ar100`
            (named after `max_detections`), `ar_small`, `ar_medium` and `ar_large`. The value is None for an area range
            without objects.
        classes: The metrics of each class of the dataset, by name.
        best_threshold: The score threshold with the highest F1 at IoU 0.5, with all classes pooled. It is None if
            there is no true positive.
        best_f1: The F1 at `best_threshold`: twice the true positives, divided by the detections plus the objects.
        pairing: The object that each detection matches at IoU 0.5, which `find_mistakes` reads.
    """

    protocol: str
    ap: float
    ap50: float
    images: int
    summary: dict[str, float | None] = field(repr=False)
    classes: dict[str, ClassMetrics] = field(repr=False)
    best_threshold: float | None = field(repr=False)
    best_f1: float = field(repr=False)
    pairing: Pairing = field(repr=False, compare=False)

    @property
    def per_class(self) -> dict[str, float | None]:
        """The AP of each class by name, or None for a class without objects."""
        return {name: class_metrics.ap for name, class_metrics in self.classes.items()}

    def to_dict(self) -> dict[str, Any]:
        """Returns the metrics, without the curves, as JSON-serializable values."""
        classes = {}
        for name, class_metrics in self.classes.items():
            classes[name] = {key: value for key, value in vars(class_metrics).items() if key != "curve"}
        return {
            "protocol": self.protocol,
            "images": self.images,
            **self.summary,
            "best_threshold": self.best_threshold,
            "best_f1": self.best_f1,
            "per_class": self.per_class,
            "classes": classes,
        }
