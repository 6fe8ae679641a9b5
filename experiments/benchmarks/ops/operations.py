"""The functions of `jaxdet.ops` against torchvision and OpenCV, on the CPU.

Expected: at least 2x torchvision's speed on NMS and RoI pooling, at least 1x with the gradient, and NMS of 100,000
boxes in under 1 GB. Calls of under a millisecond may be slower than the peer's.
"""

import functools

import jax
import numpy as np

from experiments.benchmarks.common.cases import CASE_COLUMNS, measure_cases
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import make_random_boxes
from experiments.benchmarks.common.tables import Column, Table
from experiments.benchmarks.common.timing import call_in_new_process, time_interleaved
from jaxdet import ops


def measure_large_nms(box_count: int) -> tuple[int, float, float]:
    """Returns the number of output boxes, the seconds, and the peak MB of the process, for NMS without a cap."""
    jax.config.update("jax_platforms", "cpu")
    rng = np.random.default_rng(0)
    boxes = make_random_boxes(rng, box_count, (4000, 4000), (20, 300))
    scores = rng.random(box_count, np.float32)
    run_nms = functools.partial(ops.nms, boxes, scores, max_outputs=box_count)
    timing = time_interleaved({"nms": run_nms}, round_count=1)["nms"]
    _, valid = timing.output
    return int(valid.sum()), timing.seconds, timing.first_call.peak_bytes / 1e6


def main() -> None:
    # Deferred, so that the process of `measure_large_nms`, which imports this module, does not load PyTorch.
    from experiments.benchmarks.ops import box_cases, roi_cases, suppression_cases

    parser = create_parser(__doc__)
    parser.add_argument("--all-cases", action="store_true", help="measure every function on small and large inputs")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    suppression = Table(
        section="operations",
        title="Suppression",
        method=(
            "Against torchvision, and OpenCV for `soft_nms`. torchvision's NMS has no cap on its outputs, so its "
            "result is truncated afterwards. `greedy_merge` and `vote_boxes` have no peer and take quadratic time."
        ),
        columns=CASE_COLUMNS,
    )
    large_nms = Table(
        section="operations",
        title="Memory of NMS",
        method="The peak of a new process, with compilation.",
        columns=[Column("Boxes"), Column("Outputs"), Column("Time, s"), Column("Peak, MB")],
    )
    roi = Table(
        section="operations",
        title="Regions of interest",
        method=(
            "Against torchvision on contiguous channels-first maps, its fastest layout. Outputs are 7x7 unless stated. "
            "Cases that allocate tens of megabytes vary by a factor of two or three, with page faults."
        ),
        columns=CASE_COLUMNS,
    )
    boxes = Table(section="operations", title="Boxes", method="Against torchvision.", columns=CASE_COLUMNS)
    for table, module in ((suppression, suppression_cases), (roi, roi_cases), (boxes, box_cases)):
        cases = module.generate_cases(arguments.quick)
        measure_cases(table, cases, all_cases=arguments.all_cases or arguments.quick)
    box_count = 1000 if arguments.quick else 100_000
    large_nms.add_row(box_count, *call_in_new_process(measure_large_nms, box_count))
    libraries = ["torch", "torchvision", "opencv-contrib-python-headless"]
    write_result([suppression, large_nms, roi, boxes], parser, arguments, libraries)


if __name__ == "__main__":
    main()
