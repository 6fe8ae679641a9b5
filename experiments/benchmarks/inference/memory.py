"""Resident memory and compilations over 10,000 calls of `detect` on images of mixed sizes and dtypes.

The detectors are tiny and untrained, so that any memory retained per call or per size is visible. Expected: one
compilation for each of the seven padded shapes, and no growth of memory after the last compilation.
"""

import jax
import numpy as np
import psutil
import skimage
from flax import nnx

import jaxdet
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import Column, Table
from jaxdet.detectors import METHODS

COMMON_SETTINGS = {"image_size": 64, "channels": 16, "hidden": 32, "max_detections": 10}
METHOD_SETTINGS: dict[str, dict[str, object]] = {
    "faster-rcnn": {"anchor_sizes": (24,), "candidates": 32, "proposals": 16},
    "fast-rcnn": {"proposals": 16, "search_mode": "single"},
    "rcnn": {"proposals": 16, "search_mode": "single", "crop_size": 16},
    "overfeat": {"window_sizes": (24, 36)},
    "sliding-window": {"window_sizes": (32,), "aspect_ratios": (1,), "crop_size": 16, "steps": 2},
}
SIDE_RANGE = (24, 481)
SAMPLED_PERCENTAGES = (10, 50, 100)
COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"


def measure_resident_megabytes(detector: jaxdet.detectors.Detector, image_sizes: np.ndarray) -> list[float]:
    """Calls `detect` once for each size, and returns the memory after each of `SAMPLED_PERCENTAGES` of the calls."""
    photograph = skimage.data.astronaut()
    images = (photograph, skimage.util.img_as_uint(photograph), skimage.util.img_as_float32(photograph))
    call_count = len(image_sizes)
    sampled_call_numbers = [call_count * percentage // 100 for percentage in SAMPLED_PERCENTAGES]
    megabytes = []
    for call_number, (height, width) in enumerate(image_sizes, start=1):
        image = images[call_number % len(images)][:height, :width].copy()
        detector.detect(image, threshold=call_number / call_count)
        if call_number in sampled_call_numbers:
            megabytes.append(psutil.Process().memory_info().rss / 1e6)
    return megabytes


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHOD_SETTINGS, default=["faster-rcnn"])
    parser.add_argument("--calls", type=int, default=10_000, help="number of calls, at least 10")
    arguments = parser.parse_args()
    if arguments.calls < 10:
        parser.error(f"--calls must be at least 10, not {arguments.calls}")
    log_sizes = np.random.default_rng(0).uniform(*np.log(SIDE_RANGE), (arguments.calls, 2))
    image_sizes = np.full((10, 2), 64) if arguments.quick else np.exp(log_sizes).astype(int)
    table = Table(
        section="detection",
        title="Memory over many calls",
        method=(
            f"A tiny detector runs on {len(image_sizes):,} images of {len(np.unique(image_sizes, axis=0)):,} sizes and "
            "three dtypes, each with a new threshold. Resident memory is sampled after a share of the calls."
        ),
        columns=[
            Column("Method"),
            Column("Compilations"),
            *(Column(f"{percentage}%, MB", ",.0f") for percentage in SAMPLED_PERCENTAGES),
        ],
    )
    compilation_seconds = []

    def record_compilation(event: str, seconds: float, **_: object) -> None:
        if event == COMPILATION_EVENT:
            compilation_seconds.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    for method in arguments.methods:
        rngs = nnx.Rngs(0)
        backbone = jaxdet.nn.Backbone.small(rngs=rngs)
        detector = METHODS[method](backbone, ["a"], rngs=rngs, **COMMON_SETTINGS, **METHOD_SETTINGS[method])
        compilation_seconds.clear()
        megabytes = measure_resident_megabytes(detector, image_sizes)
        table.add_row(f"`{method}`", len(compilation_seconds), *megabytes)
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
