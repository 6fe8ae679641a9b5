"""Metrics for detections and proposals, computed with NumPy and without JAX."""

from jaxdet.evaluation.api import coco_results, evaluate, evaluate_detections
from jaxdet.evaluation.error_analysis import Mistakes, find_mistakes
from jaxdet.evaluation.metrics import CURVE_RECALLS, ClassMetrics, Metrics
from jaxdet.evaluation.proposals import ProposalMetrics, evaluate_proposals

__all__ = [
    "CURVE_RECALLS",
    "ClassMetrics",
    "Metrics",
    "Mistakes",
    "ProposalMetrics",
    "coco_results",
    "evaluate",
    "evaluate_detections",
    "evaluate_proposals",
    "find_mistakes",
]
