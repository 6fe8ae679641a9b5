"""`detect_tiled` against SAHI, with the same Faster R-CNN ResNet-50 FPN. It needs the `sahi` extra.

The two merge boxes by different rules, so the check covers the part of the first tile that no other tile overlaps,
before SAHI merges. Expected: about 2x SAHI's speed.
"""

import warnings

import numpy as np
import torch
from sahi import AutoDetectionModel
from sahi.models.base import DetectionModel
from sahi.predict import get_prediction, get_sliced_prediction

import jaxdet
from experiments.benchmarks.common.checks import check_detections
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_uint8_image
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import time_interleaved
from experiments.benchmarks.common.torchvision_models import build_resnet50_fpn, import_torchvision_detector

SCORE_THRESHOLD = 0.5


@torch.inference_mode()
def detect_in_first_tile(model: DetectionModel, image: np.ndarray, tile: int, overlap: int) -> jaxdet.Detections:
    """Returns SAHI's detections in the part of the first tile that no other tile overlaps."""
    predictions = get_prediction(image[:tile, :tile].copy(), model).object_prediction_list
    boxes = np.array([prediction.bbox.to_xyxy() for prediction in predictions])
    scores = np.array([prediction.score.value for prediction in predictions])
    labels = np.array([prediction.category.id - 1 for prediction in predictions])
    is_outside_overlap = boxes[:, 2:].max(axis=1) < tile - overlap
    return jaxdet.Detections(boxes[is_outside_overlap], scores[is_outside_overlap], labels[is_outside_overlap])


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    tile = 256 if arguments.quick else 800
    overlap = tile // 4
    side = 2 * tile - overlap
    image = load_uint8_image((side, side))
    model = build_resnet50_fpn(image)
    model.transform.min_size = (tile,)
    detector = import_torchvision_detector(model, image_size=tile)
    sahi_model = AutoDetectionModel.from_pretrained(
        "torchvision",
        model=model.to(memory_format=torch.channels_last),
        confidence_threshold=SCORE_THRESHOLD,
        device="cpu",
    )
    warnings.simplefilter("ignore", jaxdet.DataWarning)  # random weights reach max_detections in every tile
    tile_counts: dict[str, int] = {}

    def run_jaxdet() -> jaxdet.Detections:
        return jaxdet.detect_tiled(
            detector,
            image,
            SCORE_THRESHOLD,
            tile=tile,
            overlap=overlap,
            progress=lambda _, total: tile_counts.update(jaxdet=total),
        )

    @torch.inference_mode()
    def run_sahi() -> None:
        get_sliced_prediction(
            image,
            sahi_model,
            slice_height=tile,
            slice_width=tile,
            overlap_height_ratio=overlap / tile,
            overlap_width_ratio=overlap / tile,
            perform_standard_pred=False,
            verbose=0,
            progress_callback=lambda _, total: tile_counts.update(sahi=total),
        )

    round_count = 1 if arguments.quick else arguments.rounds
    timing, sahi_timing = time_interleaved({"jaxdet": run_jaxdet, "SAHI": run_sahi}, round_count=round_count).values()
    if tile_counts["jaxdet"] != tile_counts["sahi"]:
        raise AssertionError(f"the numbers of tiles differ: {tile_counts}")
    expected = detect_in_first_tile(sahi_model, image, tile, overlap)
    check_detections("detect_tiled", timing.output, expected, min_match_fraction=0.95)

    table = Table(
        section="large-images",
        title="`detect_tiled` against SAHI",
        method=(
            f"Faster R-CNN ResNet-50 FPN with random weights, in {tile_counts['sahi']} tiles of {tile} that overlap by "
            f"{overlap}, without SAHI's extra pass over the full image. The detector takes nearly all the time."
        ),
        columns=[
            Column("jaxdet, s"),
            Column("SAHI, s"),
            Column("Speedup", RATIO),
            Column("First call, s"),
            Column("Added memory, GB"),
        ],
    )
    speedup = sahi_timing.seconds / timing.seconds
    added_gigabytes = timing.first_call.added_bytes / 1e9
    table.add_row(timing.seconds, sahi_timing.seconds, speedup, timing.first_call.seconds, added_gigabytes)
    write_result([table], parser, arguments, libraries=["torch", "torchvision", "sahi"])


if __name__ == "__main__":
    main()
