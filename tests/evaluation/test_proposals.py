from dataclasses import replace

import numpy as np
import pytest

from jaxdet import Dataset, InputError
from jaxdet.evaluation import evaluate_proposals
from tests.support.evaluation_inputs import BOX_A, BOX_B

DATASET = Dataset.from_arrays(
    images=[np.zeros((50, 50, 3), np.uint8)] * 4,
    boxes=[[BOX_A, BOX_B], [], [BOX_A], [BOX_B]],
    labels=[[0, 0], [], [0], [2]],
    classes=["cat", "dog", "eel"],
)
PROPOSALS = [[[0, 0, 10, 5], BOX_A, [20, 20, 30, 25]], [BOX_A], [], [[20, 20, 30, 23], BOX_A]]


def test_evaluate_proposals_averages_mabo_by_class_and_recall_by_object():
    metrics = evaluate_proposals(PROPOSALS, DATASET)
    assert metrics.best_overlaps.tolist() == [1, 0.5, 0, 0.3]
    assert metrics.per_class == {"cat": 0.5, "dog": None, "eel": 0.3}
    assert metrics.mabo == 0.4
    assert metrics.recall == 0.5
    assert metrics.proposals == 1.5


def test_evaluate_proposals_applies_iou_threshold():
    assert evaluate_proposals(PROPOSALS, DATASET, iou_threshold=0.7).recall == 0.25


def test_evaluate_proposals_applies_max_proposals():
    metrics = evaluate_proposals(PROPOSALS, DATASET, max_proposals=1)
    assert metrics.best_overlaps.tolist() == [0.5, 0, 0, 0.3]
    assert metrics.proposals == 0.75


@pytest.mark.parametrize("attribute", ["crowd", "difficult"])
def test_evaluate_proposals_excludes_crowds_and_difficult_objects(attribute):
    example = replace(DATASET[0], **{attribute: np.array([True, False])})
    assert evaluate_proposals([[BOX_B]], Dataset([example], DATASET.classes)).mabo == 1


@pytest.mark.parametrize(
    ("proposals", "options", "message"),
    [
        (PROPOSALS[:3], {}, "each of the 4 images, not 3"),
        ([BOX_A] * 4, {}, r"shape \[N, 4\]"),
        ([[[5, 5, 2, 2]]] * 4, {}, "image 0: a box is inverted"),
        (PROPOSALS, {"iou_threshold": 50}, "at most 1"),
        (PROPOSALS, {"max_proposals": 0}, "at least 1"),
    ],
)
def test_evaluate_proposals_rejects_invalid_arguments(proposals, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_proposals(proposals, DATASET, **options)
