"""Finds the classes that training cannot learn, because their objects are marked as crowds or as difficult."""

from collections.abc import Sequence

import numpy as np

from jaxdet.data.problems import Problem

_MIN_IGNORED_FRACTION = 0.9
_SUMMARY = (
    "Classes whose boxes training ignores; for single objects, set `iscrowd` (CVAT sets it on masks) "
    "or `difficult` to 0 in the annotations"
)


def find_ignored_classes(
    classes: Sequence[str], labels: np.ndarray, crowd: np.ndarray, difficult: np.ndarray, source: str
) -> list[Problem]:
    """Returns a problem for each class in which at least 90% of the objects are crowds or difficult.

    Args:
        classes: The class names.
        labels: `[N]` indices into `classes`.
        crowd: `[N]` bool, COCO's `iscrowd`.
        difficult: `[N]` bool, PASCAL VOC's `difficult`.
        source: The files or images that contain the objects, for the message.
    """
    object_counts = np.bincount(labels, minlength=len(classes))
    ignored_counts = np.bincount(labels[crowd | difficult], minlength=len(classes))
    problems = []
    is_ignored = (ignored_counts > 0) & (ignored_counts >= _MIN_IGNORED_FRACTION * object_counts)
    for label in np.flatnonzero(is_ignored).tolist():
        flag = "iscrowd" if crowd[labels == label].any() else "difficult"
        counts = f"{ignored_counts[label]:,} of {object_counts[label]:,} boxes"
        problems.append(Problem(_SUMMARY, f"{classes[label]!r}: {counts} are marked {flag}, in {source}"))
    return problems
