"""`jaxdet.kernels.conv` and `jaxdet.kernels.pool` against stock XLA, on one or two shapes for each lowering.

Expected: no speedup clearly below 1, on any processor.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

import jaxdet
from experiments.benchmarks.common.checks import check_relative_error
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import time_interleaved


class Convolution(NamedTuple):
    """The shape of a convolution with half padding on square images."""

    batch_size: int
    image_side: int
    input_channels: int
    output_channels: int
    kernel_size: int
    stride: int = 1
    group_count: int = 1


class KernelCase(NamedTuple):
    """Two implementations of a layer, and the shapes of their arguments."""

    description: str
    run_jaxdet: Callable[..., jax.Array]
    run_xla: Callable[..., jax.Array]
    argument_shapes: list[tuple[int, ...]]


DEFAULT_CONVOLUTIONS = [
    Convolution(1, 256, 64, 64, 3),
    Convolution(64, 14, 256, 256, 3),
    Convolution(256, 7, 512, 512, 3),
    Convolution(1, 96, 16, 400, 5),
    Convolution(128, 14, 256, 512, 3, stride=2),
    Convolution(1, 512, 3, 64, 7, stride=2),
    Convolution(1, 256, 3, 16, 3),
    Convolution(64, 14, 400, 400, 1),
    Convolution(32, 28, 120, 120, 5, group_count=120),
]
OTHER_CONVOLUTIONS = [
    Convolution(1, 256, 32, 32, 3),
    Convolution(64, 16, 64, 96, 3),
    Convolution(1, 128, 128, 128, 3),
    Convolution(12, 14, 512, 512, 3),
    Convolution(1, 96, 64, 128, 5),
    Convolution(1, 256, 3, 16, 5),
]


def make_convolution_case(convolution: Convolution) -> KernelCase:
    batch_size, side, input_channels, output_channels, size, stride, group_count = convolution
    strides = (stride, stride)
    padding = ((size // 2, size // 2),) * 2
    run_xla = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=group_count,
    )
    outputs = "depthwise" if group_count > 1 else f"to {output_channels}"
    return KernelCase(
        f"{size}x{size}/{stride} {outputs}",
        functools.partial(jaxdet.kernels.conv, stride=strides, padding=padding),
        run_xla,
        [(batch_size, side, side, input_channels), (size, size, input_channels // group_count, output_channels)],
    )


def make_pooling_case(size: int) -> KernelCase:
    return KernelCase(
        f"{size}x{size}/2 max pool",
        functools.partial(jaxdet.kernels.pool, kind="max", size=(size, size), stride=(2, 2)),
        lambda images: lax.reduce_window(images, -np.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), "VALID"),
        [(32, 56, 56, 64)],
    )


def generate_cases(all_cases: bool, quick: bool) -> Iterator[KernelCase]:
    yield from map(make_convolution_case, [Convolution(1, 16, 8, 8, 3)] if quick else DEFAULT_CONVOLUTIONS)
    yield make_pooling_case(3)
    if all_cases:
        yield from map(make_convolution_case, OTHER_CONVOLUTIONS)
        yield make_pooling_case(2)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--all-cases", action="store_true", help="measure 17 shapes instead of 10")
    arguments = parser.parse_args()
    table = Table(
        section="cpu-kernels",
        title="Layers against stock XLA",
        method=(
            "`kernels.conv` and `kernels.pool`. Layers whose temporary buffers approach 32 MiB vary by a factor of two "
            "or more between runs, with page faults."
        ),
        columns=[Column("Input"), Column("Size/stride, channels"), Column("jaxdet, ms"), Column("Speedup", RATIO)],
    )
    rng = np.random.default_rng(0)
    for case in generate_cases(arguments.all_cases, arguments.quick):
        inputs = [jax.device_put(rng.standard_normal(shape, np.float32)) for shape in case.argument_shapes]
        functions = {
            "jaxdet": functools.partial(jax.jit(case.run_jaxdet), *inputs),
            "XLA": functools.partial(jax.jit(case.run_xla), *inputs),
        }
        timing, xla_timing = time_interleaved(functions, round_count=5).values()
        check_relative_error(case.description, timing.output, xla_timing.output)
        input_shape = "x".join(map(str, case.argument_shapes[0]))
        table.add_row(input_shape, case.description, timing.seconds * 1e3, xla_timing.seconds / timing.seconds)
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
