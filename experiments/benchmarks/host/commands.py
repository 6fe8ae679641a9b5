"""The wall time of every command in a new process: with an empty compilation cache, and again with a warm one.

The inputs are scikit-image's photographs, resized, and the labels are the packaged model's detections.
Expected: `--help` under 0.3 s, and `demo` under 20 s and then 5 s.
"""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
import skimage
from PIL import Image

from experiments.benchmarks.common.processes import JAXDET_PROGRAM, run_command
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import Column, Table
from experiments.benchmarks.common.timing import time_call

# Each command, and the input of the torchvision script where there is an equivalent.
COMMANDS = {
    "--help": None,
    "demo": None,
    "detect one.jpg": "one.jpg",
    "detect many --json detections.json": "many",
    "detect large.jpg --tile 512": None,
    "sweep one.jpg --label tabby --out heatmap.jpg": None,
    "propose one.jpg --json boxes.json": None,
    "check small.json --images small": None,
    "eval small.json --images small": None,
    "train small.json --images small --out model --epochs 1 --overwrite": None,
}
MANY_IMAGE_COUNT = 200
SMALL_IMAGE_COUNT = 20
TORCHVISION_SCRIPT = """
import sys
from pathlib import Path

import torch
import torchvision

model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_fpn(
    weights=None, weights_backbone=None, min_size=384, max_size=640, num_classes=21, rpn_post_nms_top_n_test=256
)
model = model.eval().to(memory_format=torch.channels_last)
source = Path(sys.argv[1])
with torch.inference_mode():
    for path in source.iterdir() if source.is_dir() else [source]:
        model([torchvision.io.decode_image(str(path)) / 255])
"""


def write_inputs(directory: Path, quick: bool) -> None:
    """Writes the images that `COMMANDS` name, and the annotations of the small dataset."""
    rng = np.random.default_rng(0)
    names = ("chelsea", "astronaut", "coffee", "rocket")
    photographs = [Image.fromarray(getattr(skimage.data, name)()) for name in names]
    photographs[0].resize((1013, 677)).save(directory / "one.jpg")
    photographs[1].resize((3001, 2003)).save(directory / "large.jpg")
    image_sizes = {
        "many": rng.integers(400, 900, (2 if quick else MANY_IMAGE_COUNT, 2)).tolist(),
        "small": [(640, 480)] * (4 if quick else SMALL_IMAGE_COUNT),
    }
    for subdirectory, sizes in image_sizes.items():
        (directory / subdirectory).mkdir()
        for index, size in enumerate(sizes):
            photographs[index % len(photographs)].resize(size).save(directory / subdirectory / f"{index}.jpg")
    run_command([JAXDET_PROGRAM, "detect", "small", "--coco", "small.json"], directory, directory / "labeling-cache")


def main() -> None:
    parser = create_parser(__doc__)
    command_names = list(dict.fromkeys(line.split()[0].lstrip("-") for line in COMMANDS))
    parser.add_argument("--commands", nargs="+", choices=command_names, help="commands to time (default: all)")
    arguments = parser.parse_args()
    selected_names = arguments.commands or (["help", "check"] if arguments.quick else command_names)
    table = Table(
        section="commands",
        title="First and second runs",
        method=(
            "Each run is a new process, timed once. The first has an empty compilation cache. `one.jpg` is 1013x677 "
            f"and `large.jpg` 3001x2003; `many` holds {MANY_IMAGE_COUNT} images of 400 to 900 pixels a side, and "
            f"`small` {SMALL_IMAGE_COUNT} of 640x480. The peer script runs torchvision's MobileNetV3 FPN with random "
            "weights and 256 proposals, and writes nothing."
        ),
        columns=[Column("Command"), Column("First run, s"), Column("Second run, s"), Column("torchvision, s")],
    )
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_inputs(directory, arguments.quick)
        peer_command = [sys.executable, "-c", TORCHVISION_SCRIPT]
        run_command([*peer_command, "one.jpg"], directory)  # warms the page cache, as the labeling did for jaxdet
        for index, (line, peer_input) in enumerate(COMMANDS.items()):
            if line.split()[0].lstrip("-") not in selected_names:
                continue
            cache_directory = directory / f"cache-{index}"
            run_jaxdet = functools.partial(run_command, [JAXDET_PROGRAM, *line.split()], directory, cache_directory)
            _, first_seconds = time_call(run_jaxdet)
            _, second_seconds = time_call(run_jaxdet)
            peer_seconds = None
            if peer_input:
                _, peer_seconds = time_call(functools.partial(run_command, [*peer_command, peer_input], directory))
            table.add_row(f"`{line}`", first_seconds, second_seconds, peer_seconds)
    write_result([table], parser, arguments, libraries=["torch", "torchvision"])


if __name__ == "__main__":
    main()
