"""Selective search against OpenCV's on PASCAL VOC 2007 val: time, number of boxes, MABO and recall.

Expected in fast mode: a MABO at most 0.01 below OpenCV's, with at most 2,000 boxes, at over 2x its speed.
"""

import functools
import statistics
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import jaxdet
from experiments.benchmarks.common.datasets import sample_dataset
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import time_call
from jaxdet.evaluation import evaluate_proposals

IMAGE_SIZES = ((384, 288), (4000, 3000))  # width, height
SIZE_SAMPLE_COUNT = 4
TOP_BOX_COUNT = 500


def search_with_opencv(image: np.ndarray) -> np.ndarray:
    """Returns the `[N, 4]` boxes of OpenCV's fast mode."""
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    search.switchToSelectiveSearchFast()
    boxes = np.array(search.process(), np.float32)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def compare_searches(dataset: jaxdet.Dataset) -> Table:
    table = Table(
        section="selective-search",
        title="Against OpenCV",
        method=(
            f"Means over {len(dataset)} images of VOC 2007 val, each searched once; the settings were chosen on train. "
            "MABO is each object's best IoU, averaged by class, and recall is at IoU 0.5. Differences in MABO of 0.01 "
            "are sampling noise."
        ),
        columns=[
            Column("Search"),
            Column("Time, s"),
            Column("Speedup", RATIO),
            Column("Boxes"),
            Column("MABO", ".2f"),
            Column("Recall", ".2f"),
            Column(f"MABO of the first {TOP_BOX_COUNT}", ".2f"),
        ],
    )
    searches = {"OpenCV, fast": search_with_opencv}
    for mode in jaxdet.proposals.MODES:
        searches[f"jaxdet, {mode}"] = functools.partial(jaxdet.selective_search, mode=mode)
    boxes: dict[str, list[np.ndarray]] = {name: [] for name in searches}
    seconds: dict[str, list[float]] = {name: [] for name in searches}
    for example in dataset:
        image = example.read_image()
        for name, search in searches.items():
            image_boxes, image_seconds = time_call(functools.partial(search, image))
            boxes[name].append(image_boxes)
            seconds[name].append(image_seconds)
    for name in searches:
        metrics = evaluate_proposals(boxes[name], dataset)
        top_metrics = evaluate_proposals(boxes[name], dataset, max_proposals=TOP_BOX_COUNT)
        speedup = sum(seconds["OpenCV, fast"]) / sum(seconds[name]) if name == "jaxdet, fast" else None
        mean_seconds = statistics.fmean(seconds[name])
        box_count = round(metrics.proposals)
        table.add_row(name, mean_seconds, speedup, box_count, metrics.mabo, metrics.recall, top_metrics.mabo)
    return table


def measure_seconds_per_image(images: list[np.ndarray], thread_count: int) -> float:
    with ThreadPoolExecutor(thread_count) as executor:
        _, seconds = time_call(lambda: list(executor.map(jaxdet.selective_search, images)))
    return seconds / len(images)


def measure_image_sizes(dataset: jaxdet.Dataset, image_sizes: tuple[tuple[int, int], ...]) -> Table:
    table = Table(
        section="selective-search",
        title="Image sizes and threads",
        method="Fast mode, per image. The GIL limits the gain of a second thread. The peak excludes the image.",
        columns=[Column("Image"), Column("One thread, s"), Column("Two threads, s"), Column("Peak, MB")],
    )
    for width, height in image_sizes:
        images = [np.asarray(Image.fromarray(example.read_image()).resize((width, height))) for example in dataset]
        tracemalloc.start()
        jaxdet.selective_search(images[0])
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        seconds = [measure_seconds_per_image(images, thread_count) for thread_count in (1, 2)]
        table.add_row(f"{width}x{height}", *seconds, peak_bytes / 1e6)
    return table


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--voc", type=Path, required=True, help="directory of PASCAL VOC 2007")
    parser.add_argument("--images", type=int, default=30, help="number of sampled images")
    arguments = parser.parse_args()
    dataset = sample_dataset(jaxdet.read_dataset(arguments.voc, "val"), 1 if arguments.quick else arguments.images)
    comparison = compare_searches(dataset)
    image_sizes = ((64, 48),) if arguments.quick else IMAGE_SIZES
    sizes = measure_image_sizes(sample_dataset(dataset, SIZE_SAMPLE_COUNT), image_sizes)
    write_result([comparison, sizes], parser, arguments, libraries=["opencv-contrib-python-headless"])


if __name__ == "__main__":
    main()
