"""Reading, writing and drawing on images, against OpenCV and torchvision."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
import torchvision

import jaxdet
from experiments.benchmarks.common.cases import CASE_COLUMNS, Case, measure_cases
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_uint8_image, make_random_boxes
from experiments.benchmarks.common.tables import Table
from jaxdet import drawing

CLASSES = ["a", "b", "c"]


def generate_cases(directory: Path, image_size: tuple[int, int], box_count: int, is_large: bool) -> Iterator[Case]:
    """Yields the cases of one image size. Of a small image, only reading a JPEG is measured by default."""
    image = load_uint8_image(image_size)
    height, width = image_size
    size = f"{width}x{height}"
    for suffix in ("jpg", "png"):
        input_path = str(directory / f"input.{suffix}")
        output_path = str(directory / f"output.{suffix}")
        cv2.imwrite(input_path, image[..., ::-1])
        readers = {
            "OpenCV": functools.partial(cv2.imread, input_path, cv2.IMREAD_COLOR_RGB),
            "torchvision": functools.partial(torchvision.io.decode_image, input_path),
        }
        read_image = functools.partial(jaxdet.read_image, input_path)
        yield Case(f"`read_image`, {size} {suffix}", read_image, readers, is_default=is_large or suffix == "jpg")
        writers = {"OpenCV": functools.partial(cv2.imwrite, output_path, image)}
        save_image = functools.partial(drawing.save_picture, output_path, image)
        yield Case(f"`save_picture`, {size} {suffix}", save_image, writers, is_default=is_large and suffix == "jpg")

    boxes = make_random_boxes(np.random.default_rng(0), box_count, image_size, (9, height / 4))
    labels = np.arange(box_count) % len(CLASSES)
    scores = np.linspace(1, 0, box_count)
    captions = [f"{CLASSES[label]} {score:.2f}" for label, score in zip(labels, scores, strict=True)]
    peer_arguments = (torch.tensor(image).permute(2, 0, 1), torch.tensor(boxes), captions)
    yield Case(
        f"`draw_boxes`, {box_count} on {size}",
        functools.partial(drawing.draw_boxes, image, boxes, labels, scores, classes=CLASSES),
        {"torchvision": functools.partial(torchvision.utils.draw_bounding_boxes, *peer_arguments)},
        is_default=is_large,
    )
    compute_heatmap = functools.partial(drawing.window_heat, boxes, scores, image_size)
    yield Case(f"`window_heat`, {box_count} on {size}", compute_heatmap, is_default=False)
    yield Case(f"`draw_heat`, {size}", functools.partial(drawing.draw_heat, image, compute_heatmap()), is_default=False)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--all-cases", action="store_true", help="measure every function on both sizes")
    arguments = parser.parse_args()
    table = Table(
        section="datasets-and-evaluation",
        title="Image files",
        method="Against the faster of OpenCV and torchvision. Their pixels differ, so results are not compared.",
        columns=CASE_COLUMNS,
    )
    all_cases = arguments.all_cases or arguments.quick
    with tempfile.TemporaryDirectory() as directory:
        measure_cases(table, generate_cases(Path(directory), (97, 131), 3, is_large=False), all_cases=all_cases)
        if not arguments.quick:
            measure_cases(table, generate_cases(Path(directory), (4033, 3023), 300, is_large=True), all_cases=all_cases)
    write_result([table], parser, arguments, libraries=["torchvision", "opencv-contrib-python-headless", "pillow"])


if __name__ == "__main__":
    main()
