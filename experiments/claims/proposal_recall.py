"""Recall against the number of boxes, for sliding windows, selective search and the region proposal network.

The network is that of a Faster R-CNN that was not trained on the val split, such as method_comparison saves; the
packaged model was trained on it. Expected with 300 boxes at IoU 0.5: the network leads, and windows are last.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import jaxdet
from experiments.benchmarks.common.datasets import sample_dataset
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import Column, Plot, Table
from experiments.claims.voc_sample import PreprocessedImage, preprocess_example
from jaxdet.evaluation import ProposalMetrics, evaluate_proposals

BOX_COUNTS = (10, 30, 100, 300, 1000, 2000)
IOU_THRESHOLDS = (0.5, 0.7)
WINDOW_SCALES = 0.9 / 1.45 ** np.arange(7)  # relative to the short side of the image
RELATIVE_STRIDES = (1, 0.7, 0.5, 0.4, 0.33, 0.25, 0.2, 0.15)  # relative to the side of the window
ASPECT_RATIO_SETS = ((1,), (0.6, 1.6), (0.5, 1, 2))


def make_windows(
    image_size: tuple[int, int], scale: float, relative_stride: float, aspect_ratios: tuple[float, ...]
) -> np.ndarray:
    """Returns the `[N, 4]` windows of one scale that cover an image."""
    shapes = np.minimum(jaxdet.ops.anchor_shapes([scale * min(image_size)], aspect_ratios), image_size)
    boxes = []
    for shape in shapes:
        window = tuple(np.rint(shape).astype(int).clip(1))
        stride = tuple(np.rint(shape * relative_stride).astype(int).clip(1))
        boxes.append(jaxdet.window_boxes(image_size, window=window, stride=stride, cover=True).reshape(-1, 4))
    return np.vstack(boxes)


def generate_window_grids(images: list[PreprocessedImage]) -> Iterator[list[np.ndarray]]:
    """Yields the windows of each image, for every minimum scale, stride and aspect ratios within the box limit."""
    image_sizes = [image.resized.shape[:2] for image in images]
    for relative_stride, aspect_ratios in itertools.product(RELATIVE_STRIDES, ASPECT_RATIO_SETS):
        windows = {size: np.zeros((0, 4)) for size in image_sizes}
        for scale in WINDOW_SCALES:
            for size in windows:
                windows[size] = np.vstack([windows[size], make_windows(size, scale, relative_stride, aspect_ratios)])
            if np.mean([len(windows[size]) for size in image_sizes]) > max(BOX_COUNTS):
                break
            yield [windows[size] for size in image_sizes]


@jax.jit
def run_proposal_network(detector: jaxdet.detectors.FasterRCNN, image: jax.Array, size: jax.Array) -> jaxdet.Proposals:
    return detector.select_proposals(detector.score_anchors(detector.image_features(image), size), size)


def get_best_recall(candidates: list[ProposalMetrics], max_box_count: int, iou_threshold: float) -> float:
    """Returns the highest recall among the candidates with at most `max_box_count` boxes per image on average."""
    eligible = [metrics for metrics in candidates if metrics.proposals <= max_box_count]
    return max(np.mean(metrics.best_overlaps >= iou_threshold) for metrics in eligible)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--voc", type=Path, required=True, help="directory of PASCAL VOC 2007")
    parser.add_argument("--model", type=Path, required=True, help="directory of a Faster R-CNN model")
    parser.add_argument("--images", type=int, default=200, help="number of sampled val images")
    arguments = parser.parse_args()
    detector = jaxdet.load_detector(arguments.model)
    detector.settings = dataclasses.replace(detector.settings, proposals=max(BOX_COUNTS), candidates=6000)
    dataset = sample_dataset(jaxdet.read_dataset(arguments.voc, "val"), 2 if arguments.quick else arguments.images)
    images = [preprocess_example(example, detector.settings.image_size) for example in dataset]

    def evaluate_boxes(boxes: list[np.ndarray], max_box_count: int | None = None) -> ProposalMetrics:
        original_boxes = [image_boxes / image.box_scale for image_boxes, image in zip(boxes, images, strict=True)]
        return evaluate_proposals(original_boxes, dataset, max_proposals=max_box_count)

    search_boxes = [jaxdet.selective_search(image.resized) for image in images]
    network_proposals = [jax.device_get(run_proposal_network(detector, image.padded, image.size)) for image in images]
    network_boxes = [boxes[valid] for boxes, valid in network_proposals]
    candidates = {
        "Windows": [evaluate_boxes(grid) for grid in generate_window_grids(images)],
        "Selective search": [evaluate_boxes(search_boxes, count) for count in BOX_COUNTS],
        "RPN": [evaluate_boxes(network_boxes, count) for count in BOX_COUNTS],
    }

    object_count = len(candidates["RPN"][0].best_overlaps)
    table = Table(
        section="claims",
        title="Proposals find objects with fewer boxes",
        method=(
            f"Recall of the {object_count} non-difficult objects in {len(dataset)} VOC 2007 val images, which the "
            "briefly trained RPN has not seen. Windows have no ranking, so each of their values is the best of many "
            "grids, selected on these images."
        ),
        columns=[Column("Boxes per image"), *(Column(f"{count:,}", ".2f") for count in BOX_COUNTS)],
        plot=Plot("recall.png", "Boxes per image", "Recall", [*map(float, BOX_COUNTS)]),
    )
    for iou_threshold in IOU_THRESHOLDS:
        for name, metrics in candidates.items():
            recalls = [get_best_recall(metrics, count, iou_threshold) for count in BOX_COUNTS]
            table.add_row(f"{name}, IoU {iou_threshold}", *recalls)
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
