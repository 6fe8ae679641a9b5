"""The latency of `detect`: the packaged model against torchvision, other inputs, and the five methods.

Expected: on a 500x375 image, the packaged model is at least 2x as fast as torchvision's MobileNetV3 FPN Faster R-CNN
with the same number of proposals.
"""

import copy
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import skimage
import torch
from flax import nnx
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

import jaxdet
from experiments.benchmarks.common.cases import Case
from experiments.benchmarks.common.networks import HUB_NAMES
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_uint8_image
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import time_interleaved
from experiments.benchmarks.common.torchvision_models import MEMORY_FORMATS, calibrate_model, run_torchvision_detector
from jaxdet.detectors import METHODS, Detector

IMAGE_SIZES = ((375, 500), (720, 1280), (375, 1242))
TORCHVISION_PROPOSAL_COUNT = 1000
BACKGROUND_BIAS = 9  # makes most regions background, as after training


def build_peer_models(proposal_count: int, image: np.ndarray) -> list[torch.nn.Module]:
    """Returns torchvision's detector for 20 classes, with calibrated random weights, in each memory format."""
    torch.manual_seed(0)
    model = fasterrcnn_mobilenet_v3_large_fpn(
        weights=None,
        weights_backbone=None,
        num_classes=21,
        min_size=384,
        max_size=640,
        rpn_post_nms_top_n_test=proposal_count,
    )
    calibrate_model(model, image)
    model.roi_heads.box_predictor.cls_score.bias.data[0] = BACKGROUND_BIAS
    return [copy.deepcopy(model).to(memory_format=memory_format) for memory_format in MEMORY_FORMATS.values()]


def compare_with_torchvision(detector: Detector, quick: bool) -> Table:
    proposal_count = detector.settings.proposals
    table = Table(
        section="detection",
        title="The packaged model against torchvision",
        method=(
            "From a uint8 image to boxes. The peer is a different network, so results are not compared: the "
            "MobileNetV3 FPN Faster R-CNN at `min_size=384, max_size=640`, with random weights and the packaged "
            f"model's {proposal_count} proposals, or its default of {TORCHVISION_PROPOSAL_COUNT:,}. It shrinks "
            "1242x375 to 640x193, a quarter of the pixels that jaxdet keeps."
        ),
        columns=[
            Column("Image"),
            Column("jaxdet, ms"),
            Column("Speedup", RATIO),
            Column(f"Against {TORCHVISION_PROPOSAL_COUNT:,} proposals", RATIO),
            Column("First call, s"),
        ],
    )
    images = [load_uint8_image(size) for size in (IMAGE_SIZES[:1] if quick else IMAGE_SIZES)]
    peers = {count: build_peer_models(count, images[0]) for count in (proposal_count, TORCHVISION_PROPOSAL_COUNT)}
    for image in images:
        functions = {"jaxdet": functools.partial(detector.detect, image)}
        for count, models in peers.items():
            functions |= {(count, model): functools.partial(run_torchvision_detector, model, image) for model in models}
        timings = time_interleaved(functions, round_count=1 if quick else 5, min_round_seconds=0.2)
        timing = timings["jaxdet"]
        speedups = [min(timings[count, model].seconds for model in peers[count]) / timing.seconds for count in peers]
        table.add_row(f"{image.shape[1]}x{image.shape[0]}", timing.seconds * 1e3, *speedups, timing.first_call.seconds)
    return table


def generate_packaged_cases(detector: Detector, model_directory: Path, quick: bool) -> Iterator[Case]:
    yield Case("`load_detector`", jaxdet.load_detector)
    yield Case("`save_detector`", functools.partial(jaxdet.save_detector, detector, model_directory, overwrite=True))
    image = load_uint8_image(IMAGE_SIZES[0] if quick else (3023, 4033))
    size = f"{image.shape[1]}x{image.shape[0]}"
    for pixels in (image, skimage.util.img_as_float32(image)):
        yield Case(f"`detect`, {size} {pixels.dtype}", functools.partial(detector.detect, pixels))
    images = [load_uint8_image((375 + index, 500 - index)) for index in range(2 if quick else 32)]
    yield Case(f"`detect_many`, {len(images)} images of about 500x375", lambda: list(detector.detect_many(images)))


def generate_method_cases(class_count: int, quick: bool) -> Iterator[Case]:
    image = load_uint8_image((331, 487))
    classes = [str(label) for label in range(class_count)]
    backbone = jaxdet.nn.Backbone.small(rngs=nnx.Rngs(0)) if quick else jaxdet.load_classifier(HUB_NAMES["MobileNetV3"])
    for method in ["faster-rcnn"] if quick else METHODS:
        detector = METHODS[method](backbone, classes, rngs=nnx.Rngs(0))
        yield Case(f"`{method}`", functools.partial(detector.detect, image))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--class-count", type=int, default=20, help="number of classes of the five untrained methods")
    arguments = parser.parse_args()
    detector = jaxdet.load_detector()
    comparison = compare_with_torchvision(detector, arguments.quick)
    other_calls = Table(
        section="detection",
        title="Other calls, and the five methods",
        method=(
            "The functions use the packaged model. Each method runs `detect` on a 487x331 image, with default "
            f"settings, MobileNetV3 and untrained heads for {arguments.class_count} classes. A first call is short if "
            "an earlier one compiled its shape."
        ),
        columns=[Column("Call"), Column("Time, ms"), Column("First call, s")],
    )
    with tempfile.TemporaryDirectory() as directory:
        packaged_cases = generate_packaged_cases(detector, Path(directory, "model"), arguments.quick)
        for case in (*packaged_cases, *generate_method_cases(arguments.class_count, arguments.quick)):
            timing = time_interleaved({"jaxdet": case.run_jaxdet}, round_count=2, min_round_seconds=0.2)["jaxdet"]
            other_calls.add_row(case.name, timing.seconds * 1e3, timing.first_call.seconds)
    write_result([comparison, other_calls], parser, arguments, libraries=["torch", "torchvision"])


if __name__ == "__main__":
    main()
