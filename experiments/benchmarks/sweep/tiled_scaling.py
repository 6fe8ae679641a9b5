"""`sweep_tiled` on a 50,000 x 50,000 file, against `sweep` on a region of that file in memory.

The script writes a repeated photograph to the temporary directory: 7.5 GB as .npy, or a tiled TIFF with JPEG
compression. Expected: a peak under 2 GB, at 80% or more of the in-memory throughput.
"""

import math
import os
import statistics
import tempfile
from pathlib import Path

import imagecodecs
import jax
import jax.numpy as jnp
import numpy as np
import skimage
import tifffile
from flax import nnx

import jaxdet
from experiments.benchmarks.common.checks import check_relative_error
from experiments.benchmarks.common.networks import average_globally, make_convolutions, make_dense_layers
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import Column, Table
from experiments.benchmarks.common.timing import measure_call, time_call

SWEEP_OPTIONS = {"window": 64, "stride": 32}
REGION_SIDE = 8192
PHOTOGRAPH_SIDE = 512


def write_image(path: Path, side: int) -> None:
    """Writes a `side` x `side` image in the format of the suffix of `path`."""
    photograph = skimage.data.astronaut()
    repeat_count = math.ceil(side / PHOTOGRAPH_SIDE)
    shape = (side, side, 3)
    if path.suffix == ".tif":
        tiles = [imagecodecs.jpeg_encode(photograph, level=90)] * repeat_count**2
        tifffile.imwrite(path, iter(tiles), shape=shape, dtype="u1", tile=photograph.shape[:2], compression="jpeg")
        return
    strip = np.tile(photograph, (1, repeat_count, 1))[:, :side].copy()
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        for row in range(0, side, PHOTOGRAPH_SIDE):
            strip[: side - row].tofile(file)


def evict_from_page_cache(path: Path) -> bool:
    """Forces the next read of `path` to come from the disk. Returns False if the system does not support that."""
    if not hasattr(os, "posix_fadvise"):
        return False
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True


def build_classifier() -> nnx.Module:
    return nnx.Sequential(
        lambda crop: crop / jnp.float32(255),
        *make_convolutions(3, 16, kernel_size=4, strides=4, padding="VALID"),
        *make_convolutions(16, 32, strides=2),
        average_globally,
        *make_dense_layers(32, 4),
    )


def sweep_in_memory(path: Path, model: nnx.Module) -> tuple[np.ndarray, list[float]]:
    """Returns the scores of the top left region of the file, and the windows per second of three warmed-up calls."""
    region = jax.device_put(jaxdet.open_image(path)[:REGION_SIDE, :REGION_SIDE])
    run_sweep = jaxdet.sweep(model, **SWEEP_OPTIONS)
    scores = np.asarray(run_sweep(region))
    window_count = scores[..., 0].size
    return scores, [window_count / time_call(lambda: run_sweep(region))[1] for _ in range(3)]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--format", choices=["npy", "tif"], default="npy")
    parser.add_argument("--side", type=int, default=50_000)
    arguments = parser.parse_args()
    side = 1024 if arguments.quick else arguments.side
    model = build_classifier()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"image.{arguments.format}")
        write_image(path, side)
        file_description = f"`{path.suffix}`, {path.stat().st_size / 1e9:.1f} GB"
        expected, throughputs = sweep_in_memory(path, model)
        source = "disk" if evict_from_page_cache(path) else "page cache"
        image = np.load(path, mmap_mode="r") if path.suffix == ".npy" else jaxdet.open_image(path)
        tiled = measure_call(lambda: jaxdet.sweep_tiled(model, **SWEEP_OPTIONS)(image))
        throughputs += sweep_in_memory(path, model)[1]
    check_relative_error("sweep_tiled", tiled.output[: len(expected), : len(expected)], expected)

    table = Table(
        section="large-images",
        title=f"A {side:,} x {side:,} image",
        method=(
            f"One call of `sweep_tiled`, with compilation, on a file read from the {source}. The classifier has two "
            "small convolutions, which is the worst case: little computation hides the reading."
        ),
        columns=[Column("File"), Column("Time, s"), Column("Of the in-memory throughput, %"), Column("Peak, GB")],
    )
    relative_throughput = tiled.output[..., 0].size / tiled.seconds / statistics.median(throughputs)
    table.add_row(file_description, tiled.seconds, 100 * relative_throughput, tiled.peak_bytes / 1e9)
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
