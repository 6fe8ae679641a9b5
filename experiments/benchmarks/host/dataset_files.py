"""Writing synthetic datasets in VOC, YOLO and COCO format, with as many boxes per image as COCO's train2017."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

COCO_IMAGE_COUNT = 118_287
COCO_BOX_COUNT = 860_001
COCO_FILE_NAME = "instances.json"
WIDTH = 640
HEIGHT = 480
CLASS_NAMES = [f"class{label}" for label in range(80)]
LINKS_PER_FILE = 1000


class Annotation(NamedTuple):
    """One box, in pixels, with the index of its image."""

    image_index: int
    label: int
    x: float
    y: float
    width: float
    height: float


def get_box_count(image_count: int) -> int:
    return round(image_count * COCO_BOX_COUNT / COCO_IMAGE_COUNT)


def make_annotations(image_count: int) -> list[Annotation]:
    rng = np.random.default_rng(0)
    box_count = get_box_count(image_count)
    box_columns = rng.uniform(2, 230, (box_count, 4)).round(2).T.tolist()
    image_indices = rng.integers(image_count, size=box_count).tolist()
    labels = rng.integers(len(CLASS_NAMES), size=box_count).tolist()
    return list(map(Annotation, image_indices, labels, *box_columns))


def write_images(directory: Path, image_count: int) -> None:
    """Writes hard links to a few black images, which suffices because loading reads only the headers."""
    directory.mkdir(parents=True)
    for index in range(image_count):
        path = directory / f"{index}.jpg"
        if index % LINKS_PER_FILE:
            path.hardlink_to(directory / f"{index - 1}.jpg")
        else:
            Image.new("RGB", (WIDTH, HEIGHT)).save(path)


def write_coco(directory: Path, image_count: int) -> None:
    """Writes the annotations one by one, each with a polygon of the mean length in COCO."""
    polygon = np.random.default_rng(0).uniform(100, 400, 52).round(2).tolist()
    segmentation = json.dumps([polygon], separators=(",", ":"))
    images = [{"id": i, "file_name": f"{i}.jpg", "width": WIDTH, "height": HEIGHT} for i in range(image_count)]
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASS_NAMES)]
    with (directory / COCO_FILE_NAME).open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, "annotations": [')
        for index, (image_index, label, x, y, width, height) in enumerate(make_annotations(image_count)):
            separator = "," if index else ""
            file.write(
                f'{separator}{{"segmentation": {segmentation}, "area": {width * height}, "iscrowd": 0, '
                f'"id": {index + 1}, "image_id": {image_index}, "bbox": [{x}, {y}, {width}, {height}], '
                f'"category_id": {label + 1}}}'
            )
        file.write("]}")


def write_voc(directory: Path, image_count: int) -> None:
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    texts = [f"<filename>{index}.jpg</filename>{size}" for index in range(image_count)]
    for image_index, label, x, y, width, height in make_annotations(image_count):
        box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + width}</xmax><ymax>{y + height}</ymax>"
        name = f"<name>{CLASS_NAMES[label]}</name>"
        texts[image_index] += f"<object>{name}<difficult>0</difficult><bndbox>{box}</bndbox></object>"
    (directory / "Annotations").mkdir()
    for index, text in enumerate(texts):
        (directory / "Annotations" / f"{index}.xml").write_text(f"<annotation>{text}</annotation>")


def write_yolo(directory: Path, image_count: int) -> None:
    texts = [""] * image_count
    for image_index, label, x, y, width, height in make_annotations(image_count):
        center = f"{(x + width / 2) / WIDTH:.6f} {(y + height / 2) / HEIGHT:.6f}"
        texts[image_index] += f"{label} {center} {width / WIDTH:.6f} {height / HEIGHT:.6f}\n"
    (directory / "labels").mkdir()
    (directory / "data.yaml").write_text(f"train: images\nnames: {CLASS_NAMES}")
    for index, text in enumerate(texts):
        (directory / "labels" / f"{index}.txt").write_text(text)


WRITERS = {"VOC": write_voc, "YOLO": write_yolo, "COCO": write_coco}


def write_dataset(parent_directory: Path, format_name: str, image_count: int) -> Path:
    """Writes a dataset in the format `format_name`, a key of `WRITERS`, and returns its directory."""
    directory = parent_directory / f"{format_name}{image_count}"
    write_images(directory / "images", image_count)
    WRITERS[format_name](directory, image_count)
    return directory
