"""Writes detections as COCO and YOLO annotations, which labeling tools and `read_dataset` can read."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxdet.atomic_files import write_atomically
from jaxdet.errors import InputError
from jaxdet.structures import Detections
from jaxdet.text import casefold_name, escape_file_name

_CLASS_NAMES_FILE = "classes.txt"
_YOLO_COLUMN_FORMATS = ("%d", "%.6f", "%.6f", "%.6f", "%.6f")


class ImageDetections(NamedTuple):
    """The detections of one image.

    Attributes:
        name: The image's relative path.
        shape: The upright `(height, width)`.
        detections: The detections, in pixels of the upright image.
    """

    name: str
    shape: tuple[int, int]
    detections: Detections


def build_coco_annotations(
    images: Sequence[ImageDetections], classes: Sequence[str], category_ids: Sequence[int | str] | None
) -> dict[str, object]:
    """Returns the content of a COCO file with a `score` in each annotation. `category_ids` default to 1, 2, ..."""
    ids = list(category_ids or range(1, len(classes) + 1))
    coco_images = []
    coco_annotations: list[dict[str, object]] = []
    for image_id, (name, (height, width), detections) in enumerate(images, 1):
        coco_images.append({"id": image_id, "file_name": name, "height": height, "width": width})
        objects = zip(detections.boxes.tolist(), detections.scores.tolist(), detections.labels.tolist(), strict=True)
        for (x1, y1, x2, y2), score, label in objects:
            annotation = {
                "id": len(coco_annotations) + 1,
                "image_id": image_id,
                "category_id": ids[label],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
                "score": score,
            }
            coco_annotations.append(annotation)
    return {
        "info": {"description": "Model-labelled by jaxdet"},
        "images": coco_images,
        "categories": [{"id": category_id, "name": name} for category_id, name in zip(ids, classes, strict=True)],
        "annotations": coco_annotations,
    }


def get_yolo_label_paths(directory: Path, image_names: Sequence[str]) -> list[Path]:
    """Returns the label path of each image, followed by the path of `classes.txt`. Raises if two paths collide."""
    paths = [(directory / name).with_suffix(".txt") for name in image_names]
    paths.append(directory / _CLASS_NAMES_FILE)
    name_by_key: dict[str, str] = {}
    for name, path in zip([*image_names, "the class names"], paths, strict=True):
        key = casefold_name(str(path))
        if key in name_by_key:
            raise InputError(f"{name_by_key[key]} and {name} would share the YOLO file {path}; rename one")
        name_by_key[key] = name
    return paths


def encode_yolo(directory: Path, images: Sequence[ImageDetections], classes: Sequence[str]) -> dict[Path, bytes]:
    """Returns the content of `classes.txt`, then of each image's file of normalized `class cx cy width height` rows."""
    *label_paths, names_path = get_yolo_label_paths(directory, [image.name for image in images])
    lines = [" ".join(escape_file_name(name).splitlines()) + "\n" for name in classes]
    contents = {names_path: "".join(lines).encode()}
    for path, (_, shape, detections) in zip(label_paths, images, strict=True):
        normalized_boxes = detections.boxes / np.tile(shape[::-1], 2)
        top_left, bottom_right = np.split(normalized_boxes, 2, axis=1)
        rows = np.column_stack([detections.labels, (top_left + bottom_right) / 2, bottom_right - top_left])
        buffer = io.BytesIO()
        np.savetxt(buffer, rows, fmt=_YOLO_COLUMN_FORMATS)
        contents[path] = buffer.getvalue()
    return contents


def write_yolo(directory: Path, images: Sequence[ImageDetections], classes: Sequence[str]) -> None:
    """Writes the files of `encode_yolo`, each atomically."""
    for path, content in encode_yolo(directory, images, classes).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
