import chex
import numpy as np

from jaxdet import Detections
from jaxdet.detectors.inference.tile_merging import merge_tile_detections


def make_detections(*rows):
    """Converts rows of `[x1, y1, x2, y2, score, label]`."""
    table = np.float32(rows)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int32))


def test_merge_tile_detections_matches_worked_example():
    tiles = np.array([[0, 0, 100, 100], [70, 0, 170, 100]])
    left = make_detections(
        [90, 0, 100, 20, 0.99, 0],  # truncated, so the right tile's complete box replaces it
        [80, 30, 90, 40, 0.75, 0],  # complete in both tiles, so the two boxes are averaged
        [92, 60, 100, 70, 0.9, 0],  # truncated and unmatched, so it is dropped
        [80, 80, 90, 90, 0.4, 0],  # the right tile's box has another label, so both remain
    )
    right = make_detections([90, 0, 120, 20, 0.5, 0], [82, 30, 92, 40, 0.25, 0], [80, 80, 90, 90, 0.3, 1])
    expected = make_detections(
        [80.5, 30, 90.5, 40, 0.625, 0],
        [90, 0, 120, 20, 0.5, 0],
        [80, 80, 90, 90, 0.4, 0],
        [80, 80, 90, 90, 0.3, 1],
    )
    chex.assert_trees_all_close(merge_tile_detections([left, right], tiles, nms_iou=0.5), expected)


def test_merge_tile_detections_joins_parts_that_end_short_of_tile_edges():
    """Uses the packaged model's boxes of scikit-image's astronaut at 1000x1000, two of which end 13 to 17 px short."""
    tiles = np.array([[0, 0, 640, 640], [360, 0, 1000, 640], [0, 360, 640, 1000], [360, 360, 1000, 1000]])
    boxes = [[73, 22, 624, 635], [360, 34, 683, 623], [15, 360, 640, 998], [373, 377, 728, 1000]]
    merged = merge_tile_detections([make_detections([*box, 0.99, 0]) for box in boxes], tiles, nms_iou=0.5)
    assert merged.boxes.tolist() == [[15, 22, 728, 1000]]
