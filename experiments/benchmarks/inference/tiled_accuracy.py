"""Tiled detection on a mosaic of BCCD's images, against detection on each image.

The tile is the short side of an image, so that objects have the same scale in both cases. A gray border and the overlap
move the tiles off the grid of the images. Expected on the test split: the mosaic loses at most 0.02 AP50.
"""

import math
from pathlib import Path

import numpy as np

import jaxdet
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import Column, Table

BORDER_PIXELS = 173
BORDER_VALUE = 115


def load_into_memory(dataset: jaxdet.Dataset) -> jaxdet.Dataset:
    """Returns the images, boxes and labels of `dataset`, without its crowd and difficult flags."""
    images = [example.read_image() for example in dataset]
    boxes = [example.boxes for example in dataset]
    labels = [example.labels for example in dataset]
    return jaxdet.Dataset.from_arrays(images, boxes, labels, dataset.classes)


def build_mosaic(dataset: jaxdet.Dataset) -> jaxdet.Dataset:
    """Returns a dataset of one image, in which the equally sized images of `dataset` lie edge to edge."""
    height, width = dataset[0].size
    column_count = math.isqrt(len(dataset))
    row_count = math.ceil(len(dataset) / column_count)
    shape = (BORDER_PIXELS + row_count * height, BORDER_PIXELS + column_count * width, 3)
    mosaic = np.full(shape, BORDER_VALUE, np.uint8)
    boxes = []
    for index, example in enumerate(dataset):
        row, column = divmod(index, column_count)
        top = BORDER_PIXELS + row * height
        left = BORDER_PIXELS + column * width
        mosaic[top : top + height, left : left + width] = example.read_image()
        boxes.append(example.boxes + np.array([left, top, left, top]))
    labels = np.concatenate([example.labels for example in dataset])
    return jaxdet.Dataset.from_arrays([mosaic], [np.concatenate(boxes)], [labels], dataset.classes)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--bccd", type=Path, required=True, help="directory of the BCCD dataset")
    parser.add_argument("--model", type=Path, required=True, help="directory of a detector trained on its train split")
    parser.add_argument("--split", default="test")
    parser.add_argument("--tile", type=int, help="side of a tile (default: the short side of an image)")
    parser.add_argument("--overlap", type=int, help="overlap of tiles (default: that of detect_tiled)")
    arguments = parser.parse_args()
    detector = jaxdet.load_detector(arguments.model)
    dataset = jaxdet.read_dataset(arguments.bccd, arguments.split)
    dataset = load_into_memory(dataset.select([0]) if arguments.quick else dataset)
    mosaic = build_mosaic(dataset)
    tile = arguments.tile or min(dataset[0].size)

    separate = jaxdet.evaluate(detector, dataset)
    detections = jaxdet.detect_tiled(detector, mosaic[0].read_image(), 0, tile=tile, overlap=arguments.overlap)
    tiled = jaxdet.evaluation.evaluate_detections(
        [detections], mosaic, classes=detector.classes, max_detections=len(detections.scores)
    )
    height, width = mosaic[0].size
    table = Table(
        section="large-images",
        title="Accuracy of tiled detection",
        method=(
            f"BCCD's {len(dataset)} {arguments.split} images form a {width}x{height} mosaic, which a "
            f"`{detector.method}` model searches in tiles of {tile} off the images' grid. The merging was tuned on the "
            "validation split. The loss includes the mosaic's seams, where parts of cells from two images meet."
        ),
        columns=[Column("Input"), Column("AP50", ".3f"), Column("AP", ".3f")],
    )
    table.add_row("Separate images", separate.ap50, separate.ap)
    table.add_row("Tiled mosaic", tiled.ap50, tiled.ap)
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
