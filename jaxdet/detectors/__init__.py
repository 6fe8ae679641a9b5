"""Five detection methods with one interface: `detect` on the host, built on the pure `predict` and `loss`."""

from jaxdet.detectors.base import Detector
from jaxdet.detectors.components.losses import CodedBoxes, RegionLosses
from jaxdet.detectors.components.postprocessing import best_candidates, suppress
from jaxdet.detectors.components.roi_targets import Regions, region_losses, region_predictions, sample_regions
from jaxdet.detectors.dataset_statistics import Census
from jaxdet.detectors.inference.export import export_detector
from jaxdet.detectors.inference.tiled import detect_tiled
from jaxdet.detectors.methods.external_proposals import RegionDetector
from jaxdet.detectors.methods.fast_rcnn import FastRCNN
from jaxdet.detectors.methods.faster_rcnn import FasterRCNN
from jaxdet.detectors.methods.overfeat import OverFeat
from jaxdet.detectors.methods.rcnn import RCNN
from jaxdet.detectors.methods.sliding_window import SlidingWindow
from jaxdet.detectors.settings import Settings

METHODS: dict[str, type[Detector]] = {
    detector.method: detector for detector in (SlidingWindow, OverFeat, RCNN, FastRCNN, FasterRCNN)
}
"""Maps each method name that `train` accepts to its detector class."""

__all__ = [
    "METHODS",
    "RCNN",
    "Census",
    "CodedBoxes",
    "Detector",
    "FastRCNN",
    "FasterRCNN",
    "OverFeat",
    "RegionDetector",
    "RegionLosses",
    "Regions",
    "Settings",
    "SlidingWindow",
    "best_candidates",
    "detect_tiled",
    "export_detector",
    "region_losses",
    "region_predictions",
    "sample_regions",
    "suppress",
]
