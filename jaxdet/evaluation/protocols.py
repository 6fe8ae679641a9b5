"""The parameters of the COCO, VOC07 and VOC12 evaluation protocols."""

from dataclasses import dataclass, replace

import numpy as np

from jaxdet.validation import as_count, check_argument


@dataclass(frozen=True, eq=False)
class EvaluationProtocol:
    """The matching and averaging rules of one benchmark.

    Attributes:
        name: The value of the `protocol` argument that selects it.
        iou_thresholds: `[T]` minimum IoUs of a match, ascending from 0.5.
        area_ranges: `[A, 2]` inclusive minimum and maximum object areas. The first range covers all sizes.
        recall_points: `[R]` recalls at which precision is averaged, or None for the exact area under the curve.
        max_detections: The maximum number of scored detections per image and class, or None for no limit.
        match_next_best: Whether a detection whose best object is already matched may match its next best object.
    """

    name: str
    iou_thresholds: np.ndarray
    area_ranges: np.ndarray
    recall_points: np.ndarray | None
    max_detections: int | None
    match_next_best: bool


# `linspace` reproduces the grids of pycocotools exactly: some points differ from the decimal value in the last bit.
_COCO = EvaluationProtocol(
    name="coco",
    iou_thresholds=np.linspace(0.5, 0.95, 10),
    area_ranges=np.array([[0, np.inf], [0, 32**2], [32**2, 96**2], [96**2, np.inf]]),
    recall_points=np.linspace(0, 1, 101),
    max_detections=100,
    match_next_best=True,
)
_VOC12 = EvaluationProtocol(
    name="voc12",
    iou_thresholds=np.array([0.5]),
    area_ranges=np.array([[-np.inf, np.inf]]),
    recall_points=None,
    max_detections=None,
    match_next_best=False,
)
_VOC07 = replace(_VOC12, name="voc07", recall_points=np.arange(11) / 10)
PROTOCOLS = {protocol.name: protocol for protocol in (_COCO, _VOC07, _VOC12)}


def get_protocol(name: str, max_detections: int | None = None) -> EvaluationProtocol:
    """Returns the protocol called `name`. A `max_detections` other than None overrides the protocol's default."""
    check_argument(isinstance(name, str) and name in PROTOCOLS, "protocol", name, f"one of {', '.join(PROTOCOLS)}")
    if max_detections is None:
        return PROTOCOLS[name]
    return replace(PROTOCOLS[name], max_detections=as_count(max_detections, "max_detections"))
