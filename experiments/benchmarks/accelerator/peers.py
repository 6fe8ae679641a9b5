"""Sweeps, operations and Faster R-CNN on the GPU that JAX finds, against eager and compiled PyTorch.

Needs CUDA builds of both. All workloads of one precision compile at once, each in its own process, and are then timed
one at a time. Without a GPU, `--quick` tests the script on the CPU.
"""

import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from threading import Barrier

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # by default JAX reserves 75% of the GPU's memory

import jax
import torch

from experiments.benchmarks.accelerator.workloads import PRECISIONS, WORKLOADS, Comparison, Configuration
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import RATIO, Cell, Column, Table
from experiments.benchmarks.common.timing import measure_median_seconds, time_call

METHOD = (
    "Weights are random, with calibrated normalization. Both libraries compute in the stated precision, and outputs "
    "are compared before timing, except for training steps and bfloat16 detections. PyTorch has `cudnn.benchmark`, and "
    "its time is the best of channels-first, channels-last and `torch.compile` (of the backbone, for Faster R-CNN). "
    "Sweeps cover 1280x720 with window 224 and stride 32. Detection starts from uint8 images on the host. First calls "
    "compile concurrently with the other workloads."
)


def configure_libraries(configuration: Configuration) -> None:
    """Sets the precision of float32 products in JAX and PyTorch."""
    allow_tf32 = configuration.precision != "float32"
    jax.config.update("jax_default_matmul_precision", "default" if allow_tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allow_tf32
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)


def warm_up(comparison: Comparison) -> float:
    """Compiles every function of `comparison`, checks the outputs, and returns the seconds of jaxdet's first call."""
    output, first_seconds = time_call(comparison.run_jaxdet)
    for run_peer in comparison.peers.values():
        peer_output = run_peer()
        torch.cuda.empty_cache()
        if comparison.check_outputs:
            comparison.check_outputs(output, peer_output)
    if comparison.run_crops:
        time_call(comparison.run_crops)
    return first_seconds


def time_comparison(comparison: Comparison, precision: str, first_seconds: float) -> list[Cell]:
    functions = {"jaxdet": comparison.run_jaxdet, **comparison.peers}
    if comparison.run_crops:
        functions["sweep_crops"] = comparison.run_crops
    seconds = measure_median_seconds(functions)
    print(comparison.name, precision, {name: f"{value * 1e3:.3f} ms" for name, value in seconds.items()}, flush=True)
    jaxdet_seconds = seconds["jaxdet"]
    speedup = min(seconds[name] for name in comparison.peers) / jaxdet_seconds
    crop_speedup = seconds["sweep_crops"] / jaxdet_seconds if comparison.run_crops else None
    return [comparison.name, precision, jaxdet_seconds * 1e3, speedup, crop_speedup, first_seconds]


def measure_workload(
    name: str, configuration: Configuration, barrier: Barrier, timing_lock: AbstractContextManager
) -> list[list[Cell]]:
    """Returns the rows of one workload. No process starts timing before all have reached `barrier`."""
    try:
        configure_libraries(configuration)
        comparisons = WORKLOADS[name](configuration)
        first_seconds = [warm_up(comparison) for comparison in comparisons]
    finally:
        barrier.wait()
    with timing_lock:
        rows = [
            time_comparison(comparison, configuration.precision, seconds)
            for comparison, seconds in zip(comparisons, first_seconds, strict=True)
        ]
        torch.cuda.empty_cache()
    return rows


def measure_workloads(table: Table, names: list[str], configuration: Configuration) -> int:
    """Adds the rows of the workloads to `table`, and returns the number of workloads that failed."""
    context = multiprocessing.get_context("spawn")
    failure_count = 0
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as executor:
        barrier = manager.Barrier(len(names))
        timing_lock = manager.Lock()
        futures = [executor.submit(measure_workload, name, configuration, barrier, timing_lock) for name in names]
        for future in futures:
            if error := future.exception():
                traceback.print_exception(error)
                failure_count += 1
                continue
            for row in future.result():
                table.add_row(*row)
    return failure_count


def main() -> int:
    parser = create_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["bfloat16", "tf32"])
    arguments = parser.parse_args()
    has_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
    if not (has_gpu or arguments.quick):
        parser.error("JAX and PyTorch must both find a GPU; install their CUDA builds, or pass --quick")
    table = Table(
        section="gpu",
        title="Against PyTorch",
        method=METHOD,
        columns=[
            Column("Workload"),
            Column("Precision"),
            Column("jaxdet, ms"),
            Column("Speedup", RATIO),
            Column("Over `sweep_crops`", RATIO),
            Column("First call, s"),
        ],
    )
    failure_count = 0
    for precision in arguments.precisions:
        configuration = Configuration(precision, "cuda" if has_gpu else "cpu", arguments.quick)
        failure_count += measure_workloads(table, arguments.workloads, configuration)
        write_result([table], parser, arguments, libraries=["torch", "torchvision", "timm"])
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
