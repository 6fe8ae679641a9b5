"""How many windows a 1280x720 image has, and their cost as crops and as one convolutional pass.

The classifier does not pad and has a stride of 8, so `sweep` is the textbook's single pass. Expected: 1,081 windows at
a stride of half a window and 32,753 at a stride of 8. The cost of the crops grows with their number, and that of the
pass barely does.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

import jaxdet
from experiments.benchmarks.common.networks import average_globally, make_convolutions, make_dense_layers
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_float_image
from experiments.benchmarks.common.tables import Column, Table
from experiments.benchmarks.common.timing import time_interleaved

WINDOWS = (64, 128, 192)
FINE_STRIDE = 8
SAMPLE_GRID_SIDE = 4  # the rows, and the columns, of crops that are timed


class Cost(NamedTuple):
    """The cost of classifying all windows of one size."""

    window_count: int
    crop_gigaflops: float
    pass_gigaflops: float
    crop_seconds: float
    pass_seconds: float


def measure_cost(model: nnx.Module, image: np.ndarray, window: int, stride: int) -> Cost:
    options = {"window": window, "stride": stride}
    boxes = jaxdet.window_boxes(image.shape, **options).astype(int)
    window_count = boxes.shape[0] * boxes.shape[1]
    sample_boxes = boxes[:SAMPLE_GRID_SIDE, :SAMPLE_GRID_SIDE].reshape(-1, 4)
    crops = np.stack([image[y1:y2, x1:x2] for x1, y1, x2, y2 in sample_boxes])
    functions = {
        "crops": functools.partial(jax.jit(jaxdet.kernels.tuned(jax.vmap(model))), jax.device_put(crops)),
        "pass": functools.partial(jax.jit(jaxdet.sweep(model, **options)), jax.device_put(image)),
    }
    crop_timing, pass_timing = time_interleaved(functions).values()
    sample_scores = pass_timing.output[:SAMPLE_GRID_SIDE, :SAMPLE_GRID_SIDE].reshape(len(crops), -1)
    np.testing.assert_allclose(sample_scores, crop_timing.output, atol=1e-5)
    plan = jaxdet.explain(model, **options)(image)
    crop_seconds = crop_timing.seconds * window_count / len(crops)
    return Cost(window_count, plan.crop_flops / 1e9, plan.flops / 1e9, crop_seconds, pass_timing.seconds)


def main() -> None:
    parser = create_parser(__doc__)
    arguments = parser.parse_args()
    table = Table(
        section="claims",
        title="One pass serves all windows",
        method=(
            "Totals over windows of 64, 128 and 192 pixels on a 1280x720 image, for a classifier with three unpadded "
            "convolutions. The crops use the same kernels, and their time is scaled from 16."
        ),
        columns=[
            Column("Stride"),
            Column("Windows"),
            Column("Crops, GFLOP"),
            Column("One pass, GFLOP"),
            Column("Crops, s"),
            Column("One pass, s"),
        ],
    )
    trunk = make_convolutions(3, 16, 32, 64, padding="VALID", pooled=True)
    model = nnx.Sequential(*trunk, average_globally, *make_dense_layers(64, 64, 4))
    image = load_float_image((96, 128) if arguments.quick else (720, 1280))
    windows = WINDOWS[:1] if arguments.quick else WINDOWS
    for label, fixed_stride in (("Half a window", None), (str(FINE_STRIDE), FINE_STRIDE)):
        costs = [measure_cost(model, image, window, fixed_stride or window // 2) for window in windows]
        table.add_row(label, *map(sum, zip(*costs, strict=True)))
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
