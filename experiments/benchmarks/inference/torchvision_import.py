"""An imported Faster R-CNN ResNet-50 FPN against torchvision running the same weights.

Expected: the same detections, at about 2x torchvision's speed.
"""

import copy
import functools
from pathlib import Path

import jaxdet
from experiments.benchmarks.common.checks import check_detections
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_uint8_image
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import time_interleaved
from experiments.benchmarks.common.torchvision_models import (
    MEMORY_FORMATS,
    RESNET50_FPN_BUILDERS,
    build_resnet50_fpn,
    import_torchvision_detector,
    run_torchvision_detector,
)

QUICK_IMAGE_SIZE = 128


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--version", choices=RESNET50_FPN_BUILDERS, default="v1")
    parser.add_argument("--checkpoint", type=Path, help="state dict of that version (default: random weights)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep-memory", action="store_true", help="call keep_freed_memory, which also affects PyTorch")
    arguments = parser.parse_args()
    if arguments.keep_memory:
        jaxdet.kernels.keep_freed_memory()

    image = load_uint8_image()
    model = build_resnet50_fpn(image, arguments.version, arguments.checkpoint)
    if arguments.quick:
        model.transform.min_size = (QUICK_IMAGE_SIZE,)
    detector = import_torchvision_detector(model, **({"image_size": QUICK_IMAGE_SIZE} if arguments.quick else {}))
    functions = {"jaxdet": functools.partial(detector.detect, image, threshold=0)}
    for name, memory_format in MEMORY_FORMATS.items():
        converted_model = copy.deepcopy(model).to(memory_format=memory_format)
        functions[f"torchvision, {name}"] = functools.partial(run_torchvision_detector, converted_model, image)
    timings = time_interleaved(functions, round_count=1 if arguments.quick else arguments.rounds)

    expected = timings["torchvision, channels first"].output
    match_count = check_detections("jaxdet", timings["jaxdet"].output, expected)
    check_detections("torchvision, channels last", timings["torchvision, channels last"].output, expected)
    weights = "a checkpoint" if arguments.checkpoint else "random weights, scaled to load every stage fully"
    table = Table(
        section="detection",
        title="An imported torchvision model",
        method=(
            f"`{RESNET50_FPN_BUILDERS[arguments.version].__name__}` on a 1280x720 image, with {weights}. "
            f"{match_count} of {len(expected.scores)} detections agree within 0.1 pixels and 0.001 in score. The gain "
            "comes from Winograd convolution in the 3x3 layers."
        ),
        columns=[
            Column("Implementation"),
            Column("Time, s"),
            Column("jaxdet's speedup", RATIO),
            Column("First call, s"),
            Column("Added memory, GB"),
        ],
    )
    for name, timing in timings.items():
        speedup = None if name == "jaxdet" else timing.seconds / timings["jaxdet"].seconds
        table.add_row(name, timing.seconds, speedup, timing.first_call.seconds, timing.first_call.added_bytes / 1e9)
    write_result([table], parser, arguments, libraries=["torch", "torchvision"])


if __name__ == "__main__":
    main()
