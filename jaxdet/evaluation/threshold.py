"""Selection of the score threshold that maximizes F1."""

import numpy as np

from jaxdet.evaluation.matching import IGNORED, Pairing

_SCORE_THRESHOLDS = np.arange(101) / 100


def find_best_threshold(pairing: Pairing) -> tuple[float | None, float]:
    """Returns the threshold in 0, 0.01, ..., 1 with the highest micro-averaged F1, and that F1.

    Ties go to the median of the tied thresholds. The threshold is None if there is no true positive.
    """
    scores = pairing.detections.scores
    true_positive_counts = _count_scores_per_threshold(scores[pairing.matched_objects >= 0])
    detection_counts = _count_scores_per_threshold(scores[pairing.matched_objects != IGNORED])
    f1 = 2 * true_positive_counts / (detection_counts + pairing.objects.required.sum())
    best_f1 = float(f1.max())
    if not true_positive_counts.any():
        return None, best_f1
    best_thresholds = _SCORE_THRESHOLDS[f1 == best_f1]
    return float(best_thresholds[len(best_thresholds) // 2]), best_f1


def _count_scores_per_threshold(scores: np.ndarray) -> np.ndarray:
    """Returns the number of scores at or above each of `_SCORE_THRESHOLDS`."""
    return len(scores) - np.searchsorted(np.sort(scores), _SCORE_THRESHOLDS)
