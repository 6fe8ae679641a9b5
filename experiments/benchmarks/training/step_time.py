"""A training step of Faster R-CNN, with its optimizer, against torchvision's with the same layers.

Expected: jaxdet is faster than torchvision in both of its memory formats.
"""

import copy
import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
import torch
from flax import nnx

import jaxdet
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_float_image
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import time_interleaved
from experiments.benchmarks.common.torchvision_models import MEMORY_FORMATS
from experiments.benchmarks.training.architectures import (
    ARCHITECTURES,
    Architecture,
    build_jaxdet_detector,
    build_torch_detector,
    get_trainable_parameters,
)
from jaxdet.detectors import FasterRCNN
from jaxdet.training import Batch, Optimiser, Options

BATCH_SIZE = 2
LEARNING_RATE = 1e-5
MAX_GRADIENT_NORM = 5.0
BOXES = np.array([[20, 30, 220, 250], [150, 60, 370, 200], [240, 200, 300, 280]], np.float32)
LABELS = np.array([3, 7, 11])


def check_loss(library: str, loss: float) -> None:
    if not math.isfinite(loss):
        raise AssertionError(f"the loss of {library} is {loss}")


def make_jaxdet_step(detector: FasterRCNN, image: np.ndarray) -> Callable[[], None]:
    size = np.array(image.shape[:2], np.float32)
    example = Batch(image, size, jaxdet.Objects.padded(BOXES, LABELS, capacity=16))
    batch = jax.tree.map(lambda leaf: np.stack([leaf] * BATCH_SIZE), example)
    optimizer = Optimiser(detector, Options())
    state = optimizer.init()

    def run_step() -> None:
        nonlocal state
        state, metrics = jax.block_until_ready(optimizer.step(state, batch, 0, LEARNING_RATE))
        check_loss("jaxdet", sum(float(value) for name, value in metrics.items() if name != "gradient"))

    return run_step


def make_torch_step(model: torch.nn.Module, image: np.ndarray, layout: torch.memory_format) -> Callable[[], None]:
    model = copy.deepcopy(model).to(memory_format=layout)
    model.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous(memory_format=layout))
    parameters = get_trainable_parameters(model)
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, fused=True)
    images = [torch.from_numpy(image).permute(2, 0, 1)] * BATCH_SIZE
    targets = [{"boxes": torch.from_numpy(BOXES), "labels": torch.from_numpy(LABELS + 1)}] * BATCH_SIZE

    def run_step() -> None:
        optimizer.zero_grad()
        loss = sum(model(images, targets).values())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        check_loss("torchvision", loss.item())

    return run_step


def check_parameter_counts(detector: FasterRCNN, model: torch.nn.Module) -> None:
    """Checks that both train the same number of weights, except for torchvision's box deltas of the background."""
    jaxdet_count = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(detector, nnx.Param)))
    torch_count = sum(parameter.numel() for parameter in get_trainable_parameters(model))
    if abs(jaxdet_count - torch_count) > 4 * (detector.settings.hidden + 1):
        raise AssertionError(f"jaxdet trains {jaxdet_count:,} weights, but torchvision trains {torch_count:,}")


def measure_architecture(table: Table, architecture: Architecture, round_count: int) -> None:
    image = load_float_image(architecture.image_size)
    detector = build_jaxdet_detector(architecture)
    model = build_torch_detector(architecture, detector)
    check_parameter_counts(detector, model)
    steps = {"jaxdet": make_jaxdet_step(detector, image)}
    steps |= {name: make_torch_step(model, image, layout) for name, layout in MEMORY_FORMATS.items()}
    timing, *torch_timings = time_interleaved(steps, round_count=round_count, min_round_seconds=0.6).values()
    torch_seconds = min(torch_timing.seconds for torch_timing in torch_timings)
    speedup = torch_seconds / timing.seconds
    table.add_row(architecture.description, timing.seconds, torch_seconds, speedup, timing.first_call.seconds)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--architectures", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep-memory", action="store_true", help="call keep_freed_memory, which also affects PyTorch")
    arguments = parser.parse_args()
    if arguments.keep_memory:
        jaxdet.kernels.keep_freed_memory()
    table = Table(
        section="training",
        title="One training step",
        method=(
            f"Faster R-CNN on {BATCH_SIZE} images, with gradient clipping and AdamW. torchvision has the same layers, "
            "starts from the same ImageNet weights, and freezes the same layers."
        ),
        columns=[
            Column("Architecture"),
            Column("jaxdet, s"),
            Column("torchvision, s"),
            Column("Speedup", RATIO),
            Column("First step, s"),
        ],
    )
    for name in arguments.architectures:
        architecture = ARCHITECTURES[name]
        if arguments.quick:
            architecture = dataclasses.replace(architecture, image_size=(96, 128))
        measure_architecture(table, architecture, 1 if arguments.quick else arguments.rounds)
    write_result([table], parser, arguments, libraries=["torch", "torchvision", "timm"])


if __name__ == "__main__":
    main()
