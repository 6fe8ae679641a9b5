"""Checking jaxdet's outputs against a peer's. A benchmark reports no time for outputs that differ."""

import numpy as np
from numpy.typing import ArrayLike

import jaxdet

_MAX_BOX_ERROR_PIXELS = 0.1
_MAX_SCORE_ERROR = 1e-3


def check_relative_error(name: str, actual: ArrayLike, expected: ArrayLike, tolerance: float = 1e-4) -> float:
    """Returns the maximum absolute difference, divided by the maximum magnitude of `expected`.

    Raises:
        AssertionError: If the shapes differ, or if the error is NaN or exceeds `tolerance`.
    """
    actual = np.asarray(actual, np.float32)
    expected = np.asarray(expected, np.float32)
    if actual.shape != expected.shape:
        raise AssertionError(f"{name}: output has shape {actual.shape}; expected {expected.shape}")
    max_magnitude = max(float(np.abs(expected).max()), float(np.finfo(np.float32).tiny))
    error = float(np.abs(actual - expected).max()) / max_magnitude
    if not error <= tolerance:
        raise AssertionError(f"{name}: relative error {error:.1e} exceeds tolerance={tolerance:.0e}")
    return error


def compute_detection_errors(actual: jaxdet.Detections, expected: jaxdet.Detections) -> tuple[np.ndarray, np.ndarray]:
    """Compares each of the `N` expected detections with the nearest actual detection of the same class.

    Returns:
        `[N]` maximum coordinate differences in pixels, and `[N]` score differences.
    """
    distances = np.abs(expected.boxes[:, None] - actual.boxes).max(axis=2)
    distances[expected.labels[:, None] != actual.labels] = np.inf
    nearest_indices = distances.argmin(axis=1)
    return distances.min(axis=1), np.abs(expected.scores - actual.scores[nearest_indices])


def check_detections(
    name: str, actual: jaxdet.Detections, expected: jaxdet.Detections, min_match_fraction: float = 0.98
) -> int:
    """Returns the number of expected detections that `actual` reproduces within 0.1 pixels and 0.001 in score.

    Rounding can change a decision of NMS, so a few detections may differ.

    Raises:
        AssertionError: If either has no detections, or if less than `min_match_fraction` of `expected` is reproduced.
    """
    expected_count = len(expected.scores)
    if not expected_count or not len(actual.scores):
        raise AssertionError(f"{name}: cannot compare {len(actual.scores)} detections with {expected_count}")
    box_errors, score_errors = compute_detection_errors(actual, expected)
    match_count = int(np.sum((box_errors < _MAX_BOX_ERROR_PIXELS) & (score_errors < _MAX_SCORE_ERROR)))
    if match_count < min_match_fraction * expected_count:
        raise AssertionError(
            f"{name}: {match_count} of {expected_count} detections match; min_match_fraction={min_match_fraction}"
        )
    return match_count
