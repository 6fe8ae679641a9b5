"""MobileNetV3's trunk under `kernels.tuned`, against stock JAX and PyTorch: the forward pass and the gradient.

Expected: `tuned` is the fastest in both.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
import torch
from flax import nnx

import jaxdet
from experiments.benchmarks.common.checks import check_relative_error
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_float_image
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import time_interleaved
from experiments.benchmarks.common.torchvision_models import MEMORY_FORMATS
from experiments.benchmarks.training.architectures import (
    ARCHITECTURES,
    build_jaxdet_backbone,
    build_torch_trunk,
    get_trainable_parameters,
)

ARCHITECTURE = ARCHITECTURES["mobilenet"]
BATCH_SHAPES = {"images": (2, 288, 384), "crops": (64, 64, 64)}


def bind_jax_trunk(trunk: nnx.Module, images: np.ndarray, *, tuned: bool, gradient: bool) -> Callable[[], jax.Array]:
    """Returns a function that computes the mean square of the trunk's output, or the norm of its gradient."""
    graph, trainable, frozen = nnx.split(trunk, nnx.Param, ...)

    def compute_mean_square(trainable: nnx.State, frozen: nnx.State, images: jax.Array) -> jax.Array:
        return (nnx.merge(graph, trainable, frozen)(images) ** 2).mean()

    compute_loss = jaxdet.kernels.tuned(compute_mean_square) if tuned else compute_mean_square

    def compute_gradient_norm(trainable: nnx.State, frozen: nnx.State, images: jax.Array) -> jax.Array:
        return optax.tree.norm(jax.grad(compute_loss)(trainable, frozen, images))

    function = jax.jit(compute_gradient_norm if gradient else compute_loss)
    return functools.partial(function, *jax.device_put((trainable, frozen, images)))


def run_torch_trunk(trunk: torch.nn.Module, images: np.ndarray, layout: torch.memory_format, gradient: bool) -> float:
    """Computes in PyTorch the same value as the function of `bind_jax_trunk`."""
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous(memory_format=layout)
    with torch.inference_mode(not gradient):
        loss = trunk(pixels)[-1].square().mean()
    if not gradient:
        return loss.item()
    gradients = torch.autograd.grad(loss, get_trainable_parameters(trunk))
    return torch.nn.utils.get_total_norm(gradients).item()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--batches", nargs="+", choices=BATCH_SHAPES, default=["images"])
    arguments = parser.parse_args()
    table = Table(
        section="cpu-kernels",
        title="MobileNetV3's trunk under `tuned`",
        method="The gradient is with respect to the convolutions past stride 8.",
        columns=[
            Column("Input"),
            Column("`tuned`, ms"),
            Column("Against stock JAX", RATIO),
            Column("Against PyTorch", RATIO),
            Column("First call, s"),
        ],
    )
    trunk = build_jaxdet_backbone(ARCHITECTURE).trunk
    layouts = MEMORY_FORMATS.values()
    torch_trunks = {layout: build_torch_trunk(ARCHITECTURE).to(memory_format=layout) for layout in layouts}
    for batch_name in arguments.batches:
        batch_size, height, width = (1, 64, 64) if arguments.quick else BATCH_SHAPES[batch_name]
        images = np.stack([load_float_image((height, width))] * batch_size)
        for gradient in (False, True):
            functions = {
                "tuned": bind_jax_trunk(trunk, images, tuned=True, gradient=gradient),
                "stock": bind_jax_trunk(trunk, images, tuned=False, gradient=gradient),
            }
            for layout, torch_trunk in torch_trunks.items():
                functions[str(layout)] = functools.partial(run_torch_trunk, torch_trunk, images, layout, gradient)
            timings = time_interleaved(functions, min_round_seconds=0 if arguments.quick else 0.3)
            tuned, stock, *torch_timings = timings.values()
            for name, timing in timings.items():
                check_relative_error(name, timing.output, torch_timings[0].output, tolerance=1e-3)
            torch_seconds = min(timing.seconds for timing in torch_timings)
            table.add_row(
                "with the gradient" if gradient else f"{batch_size}x{height}x{width}x3",
                tuned.seconds * 1e3,
                stock.seconds / tuned.seconds,
                torch_seconds / tuned.seconds,
                tuned.first_call.seconds,
            )
    write_result([table], parser, arguments, libraries=["torch", "timm"])


if __name__ == "__main__":
    main()
