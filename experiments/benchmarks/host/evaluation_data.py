"""Seeded ground truth and detections with the statistics of COCO's validation set and a detector's output.

There are 80 classes, of which one has a third of the objects; 7 objects and 100 detections per image; and 1% crowds.
"""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

CLASS_COUNT = 80
DETECTIONS_PER_IMAGE = 100
IMAGE_WIDTH = 640
IMAGE_HEIGHT = 480


class CocoFiles(NamedTuple):
    """The paths of a COCO annotation file and of a COCO result file."""

    annotations: str
    detections: str


def sample_objects(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `[count, 4]` boxes as `x, y, width, height`, and `[count]` category ids."""
    class_weights = np.concatenate([[1.8], 1 / np.arange(2, CLASS_COUNT + 1)])
    scales = np.exp(rng.uniform(2.3, 5.9, (count, 1)))
    sizes = (scales * rng.uniform(0.6, 1.25, (count, 2))).round(2)
    corners = (rng.random((count, 2)) * ([IMAGE_WIDTH - 1, IMAGE_HEIGHT - 1] - sizes)).round(2)
    category_ids = rng.choice(CLASS_COUNT, count, p=class_weights / class_weights.sum()) + 1
    return np.hstack([corners, sizes]), category_ids


def make_annotations(
    rng: np.random.Generator, object_counts: np.ndarray, boxes: np.ndarray, category_ids: np.ndarray
) -> dict[str, list[dict[str, object]]]:
    image_ids = np.arange(1, len(object_counts) + 1)
    crowd_flags = (rng.random(len(boxes)) < 0.01).astype(int)
    columns = (np.repeat(image_ids, object_counts), category_ids, boxes, crowd_flags)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return {
        "images": [
            {"id": image_id, "file_name": f"{image_id:012}.jpg", "width": IMAGE_WIDTH, "height": IMAGE_HEIGHT}
            for image_id in image_ids.tolist()
        ],
        "categories": [{"id": index, "name": f"class {index}"} for index in range(1, CLASS_COUNT + 1)],
        "annotations": [
            {
                "id": annotation_id,
                "image_id": image_id,
                "category_id": category_id,
                "bbox": box,
                "area": box[2] * box[3] / 2,
                "iscrowd": is_crowd,
            }
            for annotation_id, (image_id, category_id, box, is_crowd) in enumerate(rows, start=1)
        ],
    }


def make_detections(
    rng: np.random.Generator, object_counts: np.ndarray, object_boxes: np.ndarray, object_category_ids: np.ndarray
) -> list[dict[str, object]]:
    """Returns detections of which half are perturbed objects, with scores that fall as the perturbation grows."""
    image_indices = np.repeat(np.arange(len(object_counts)), DETECTIONS_PER_IMAGE)
    count = len(image_indices)
    first_object_indices = np.cumsum(object_counts) - object_counts
    object_indices = first_object_indices[image_indices] + rng.integers(object_counts[image_indices])
    boxes, category_ids = sample_objects(rng, count)

    is_near_object = rng.random(count) < 0.5
    noise_scales = rng.uniform(0.02, 0.6, count)
    object_sides = np.tile(object_boxes[object_indices, 2:], 2)
    noise = rng.uniform(-1, 1, boxes.shape) * noise_scales[:, None] * object_sides
    boxes[is_near_object] = (object_boxes[object_indices] + noise)[is_near_object].round(2)
    category_ids[is_near_object] = object_category_ids[object_indices[is_near_object]]
    max_scores = np.where(is_near_object, np.exp(-5 * noise_scales), 0.2)
    scores = (rng.random(count) ** 2 * max_scores).round(5)

    rows = zip(*(column.tolist() for column in (image_indices + 1, category_ids, boxes, scores)), strict=True)
    return [
        {"image_id": image_id, "category_id": category_id, "bbox": box, "score": score}
        for image_id, category_id, box, score in rows
    ]


def write_coco_files(directory: Path, image_count: int) -> CocoFiles:
    rng = np.random.default_rng(0)
    object_counts = np.minimum(rng.geometric(1 / 7.3, image_count), 60)
    boxes, category_ids = sample_objects(rng, object_counts.sum())
    annotation_path = directory / f"annotations_{image_count}.json"
    detection_path = directory / f"detections_{image_count}.json"
    annotation_path.write_bytes(msgspec.json.encode(make_annotations(rng, object_counts, boxes, category_ids)))
    detection_path.write_bytes(msgspec.json.encode(make_detections(rng, object_counts, boxes, category_ids)))
    return CocoFiles(str(annotation_path), str(detection_path))
