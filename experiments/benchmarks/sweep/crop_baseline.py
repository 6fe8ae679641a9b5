"""`sweep` against `sweep_crops` on many architectures, with the FLOP reduction that `explain` reports.

Expected: a speedup of at least 0.9 in every case, and of at least half the FLOP reduction on convolutional networks.
"""

import functools

import jax
from flax import nnx

import jaxdet
from experiments.benchmarks.common.checks import check_relative_error
from experiments.benchmarks.common.networks import (
    HUB_NAMES,
    Layer,
    apply_model,
    average_globally,
    flatten_map,
    make_convolutions,
    make_dense_layers,
    max_pool_2x2,
)
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_float_image
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import time_interleaved

# The window of each classifier, and all its strides.
GRIDS = {
    "LeNet": (32, (2, 6, 32)),
    "Tiny": (32, (2, 8, 32)),
    "One layer": (32, (2, 4, 16)),
    "Unpadded": (48, (4, 24)),
    "Global pool": (64, (4, 8, 16, 32, 48)),
    "Strided": (64, (3, 8, 32)),
    "Deep": (48, (8, 16)),
    "Dilated": (48, (8,)),
    "Separable": (96, (8, 32)),
    "Wide": (32, (8, 16)),
    "Standardized": (32, (8,)),
    "Perceptron": (16, (2, 8, 16)),
    "Template": (32, (1, 8)),
    "ResNet-50": (224, (32, 112)),
    "MobileNetV3": (224, (32, 112)),
}
DEFAULT_STRIDES = {"LeNet": (6,), "Global pool": (8, 48), "Wide": (8,), "MobileNetV3": (32,)}


def standardize_crop(crop: jax.Array) -> jax.Array:
    return (crop - crop.mean()) / (crop.std() + 1e-3)


def make_separable_block(input_width: int, output_width: int, stride: int) -> list[Layer]:
    depthwise = make_convolutions(input_width, input_width, strides=stride, feature_group_count=input_width)
    return depthwise + make_convolutions(input_width, output_width, kernel_size=1)


def make_layers(name: str) -> list[Layer]:
    """Returns the layers of the untrained classifier `name`, a key of `GRIDS`."""
    match name:
        case "LeNet":
            trunk = make_convolutions(3, 6, 16, kernel_size=5, padding="VALID", pooled=True)
            return [*trunk, flatten_map, *make_dense_layers(400, 120, 84, 10)]
        case "Tiny":
            return [*make_convolutions(3, 8, 16, pooled=True), flatten_map, *make_dense_layers(1024, 10)]
        case "One layer":
            return [*make_convolutions(3, 8), average_globally, *make_dense_layers(8, 2)]
        case "Unpadded":
            return [*make_convolutions(3, 16, 32, padding="VALID"), average_globally, *make_dense_layers(32, 2)]
        case "Global pool":
            trunk = make_convolutions(3, 16, 32, pooled=True) + make_convolutions(32, 64)
            return [*trunk, average_globally, *make_dense_layers(64, 5)]
        case "Strided":
            return [*make_convolutions(3, 16, 32, 32, strides=2), average_globally, *make_dense_layers(32, 5)]
        case "Deep":
            return [*make_convolutions(3, 16, 16, 16, 16, 16), average_globally, *make_dense_layers(16, 5)]
        case "Dilated":
            return [*make_convolutions(3, 16), *make_convolutions(16, 16, 16, kernel_dilation=2), average_globally]
        case "Separable":
            blocks = make_separable_block(16, 32, stride=1) + make_separable_block(32, 64, stride=2)
            return [*make_convolutions(3, 16, strides=2), *blocks, average_globally]
        case "Wide":
            trunk = make_convolutions(3, 64, pooled=True) + make_convolutions(64, 64, 128)
            return [*trunk, max_pool_2x2, flatten_map, *make_dense_layers(8192, 10)]
        case "Standardized":
            return [standardize_crop, *make_convolutions(3, 8, 16, pooled=True), average_globally]
        case "Perceptron":
            return [flatten_map, *make_dense_layers(768, 64, 2)]
        case "Template":
            return [flatten_map, *make_dense_layers(3072, 1)]
    raise ValueError(f"name must be an untrained classifier of GRIDS, not {name!r}")


def measure_case(table: Table, name: str, model: nnx.Module, stride: int, image: jax.Array) -> None:
    window = GRIDS[name][0]
    options = {"window": window, "stride": stride}
    functions = {
        "sweep": functools.partial(jax.jit(jaxdet.sweep(apply_model, **options)), image, model),
        "crops": functools.partial(jax.jit(jaxdet.sweep_crops(apply_model, **options)), image, model),
    }
    sweep, crops = time_interleaved(functions).values()
    check_relative_error(f"{name}, stride {stride}", sweep.output, crops.output)
    plan = jaxdet.explain(apply_model, **options)(image, model)
    speedup = crops.seconds / sweep.seconds
    table.add_row(name, window, stride, sweep.seconds * 1e3, speedup, plan.crop_flops / plan.flops)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--all-cases", action="store_true", help="measure all 36 cases instead of 5")
    arguments = parser.parse_args()
    table = Table(
        section="sweep",
        title="Against `sweep_crops`",
        method=(
            "A 480x360 image. A speedup above the FLOP reduction comes from the CPU kernels, which `sweep_crops` does "
            "not use."
        ),
        columns=[
            Column("Classifier"),
            Column("Window"),
            Column("Stride"),
            Column("`sweep`, ms"),
            Column("Speedup", RATIO),
            Column("FLOP reduction", RATIO),
        ],
    )
    strides = {name: grid[1] for name, grid in GRIDS.items()} if arguments.all_cases else DEFAULT_STRIDES
    if arguments.quick:
        strides = {"LeNet": (6,)}
    image = jax.device_put(load_float_image((48, 64) if arguments.quick else (360, 480)))
    for name, classifier_strides in strides.items():
        model = jaxdet.load_classifier(HUB_NAMES[name]) if name in HUB_NAMES else nnx.Sequential(*make_layers(name))
        for stride in classifier_strides:
            measure_case(table, name, model, stride, image)
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
