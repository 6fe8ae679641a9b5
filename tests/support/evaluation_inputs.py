"""Minimal datasets and detections for the evaluation tests."""

from types import SimpleNamespace

import numpy as np

from jaxdet import Detections

PROTOCOLS = ["coco", "voc07", "voc12"]
BOX_A = [0, 0, 10, 10]
BOX_B = [20, 20, 30, 30]
BOX_C = [50, 50, 60, 60]
NO_DETECTIONS = Detections([], [], [])


class ListDataset(list):
    """The minimal dataset that evaluation accepts: a sequence of examples with `classes`."""

    def __init__(self, *examples, classes=("cat",)):
        super().__init__(examples)
        self.classes = classes


def make_example(*boxes, labels=None, **attributes):
    """Returns an example whose labels default to 0."""
    return SimpleNamespace(boxes=list(boxes), labels=labels or [0] * len(boxes), **attributes)


def make_dataset(*boxes, classes=("cat",), **attributes):
    """Returns a dataset with one example."""
    return ListDataset(make_example(*boxes, **attributes), classes=classes)


def make_detections(*boxes, labels=None):
    """Returns detections with descending scores, whose labels default to 0."""
    return Detections(list(boxes), np.linspace(0.9, 0.1, len(boxes)), labels or [0] * len(boxes))


def make_box(index, shift=0):
    """Returns the 10x10 box at `index` in a row of disjoint boxes, moved right by `shift` pixels."""
    left = 20 * index + shift
    return [left, 0, left + 10, 10]
