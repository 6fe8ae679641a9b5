"""Makes a small YOLO dataset of images with one large object each, from PASCAL VOC 2007's train and val splits.

It has four classes, 100 train images and 60 val images. Each object covers at least a tenth of its image.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

import jaxdet

CLASSES = ("aeroplane", "car", "cat", "dog")
IMAGES_PER_CLASS = {"train": 25, "val": 15}
MIN_AREA_FRACTION = 0.1


def has_one_large_object(example: jaxdet.Example) -> bool:
    if len(example.boxes) != 1 or example.difficult[0]:
        return False
    return example.area[0] >= MIN_AREA_FRACTION * np.prod(example.size)


def format_yolo_label(example: jaxdet.Example, label: int) -> str:
    """Returns the line for the first box of `example`: the label, the center and the size, relative to the image."""
    height, width = example.size
    x1, y1, x2, y2 = example.boxes[0] / [width, height, width, height]
    return f"{label} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"


def write_split(dataset: jaxdet.Dataset, images_per_class: int, directory: Path) -> None:
    image_directory = directory / "images"
    label_directory = directory / "labels"
    image_directory.mkdir(parents=True)
    label_directory.mkdir()
    (label_directory / "classes.txt").write_text("".join(f"{name}\n" for name in CLASSES))
    candidates = [example for example in dataset if has_one_large_object(example)]
    for label, name in enumerate(CLASSES):
        examples = [example for example in candidates if dataset.classes[example.labels[0]] == name]
        for example in examples[:images_per_class]:
            shutil.copy(example.path, image_directory)
            (label_directory / f"{Path(example.path).stem}.txt").write_text(format_yolo_label(example, label))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--voc", type=Path, required=True, help="directory of PASCAL VOC 2007")
    parser.add_argument("--output-directory", type=Path, required=True, help="new directory for the dataset")
    arguments = parser.parse_args()
    for split, images_per_class in IMAGES_PER_CLASS.items():
        write_split(jaxdet.read_dataset(arguments.voc, split), images_per_class, arguments.output_directory / split)


if __name__ == "__main__":
    main()
