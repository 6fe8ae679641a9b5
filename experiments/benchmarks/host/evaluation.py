"""COCO evaluation against pycocotools, faster-coco-eval and hotcoco, from two JSON files to the twelve metrics.

Expected: all agree to 1e-6; from 500 images up, jaxdet is many times as fast as pycocotools, in Python and as a
command; and ten times the images take at most about twelve times as long.
"""

import contextlib
import functools
import importlib
import io
import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import jaxdet
from experiments.benchmarks.common.processes import JAXDET_PROGRAM, run_command
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import RATIO, Column, Table
from experiments.benchmarks.common.timing import measure_median_seconds, time_call
from experiments.benchmarks.host.evaluation_data import CocoFiles, write_coco_files

# The module of each peer's `COCO` class, and the module and name of its evaluator class.
PEERS = {
    "pycocotools": ("pycocotools.coco", "pycocotools.cocoeval", "COCOeval"),
    "faster-coco-eval": ("faster_coco_eval", "faster_coco_eval", "COCOeval_faster"),
    "hotcoco": ("hotcoco", "hotcoco", "COCOeval"),
}
PEER_SCRIPT = """
import sys
from {} import COCO
from {} import {} as Evaluator

ground_truth = COCO(sys.argv[1])
evaluator = Evaluator(ground_truth, ground_truth.loadRes(sys.argv[2]), "bbox")
evaluator.evaluate()
evaluator.accumulate()
evaluator.summarize()
print([float(value) for value in evaluator.stats[:12]])
"""
METRIC_KEYS = [
    *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
    *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
]
CASES = [(50, "Command"), (500, "Command"), (500, "Python"), (5000, "Python")]
QUICK_CASES = [(20, "Command"), (20, "Python")]
MAX_REPEATED_SECONDS = 2  # Nothing compiles here, so a longer first call is an accurate measurement.


def get_metric_values(summary: Mapping[str, float | None]) -> list[float]:
    """Returns the twelve metrics in the order of pycocotools, which reports an undefined one as -1."""
    return [-1 if summary[key] is None else summary[key] for key in METRIC_KEYS]


def evaluate_with_jaxdet(interface: str, files: CocoFiles) -> list[float]:
    if interface == "Python":
        dataset = jaxdet.read_dataset(files.annotations, require_images=False)
        return get_metric_values(jaxdet.evaluation.evaluate_detections(files.detections, dataset).summary)
    metrics_path = Path(files.annotations).with_name("metrics.json")
    run_command([JAXDET_PROGRAM, "eval", files.annotations, "--detections", files.detections, "--json", metrics_path])
    return get_metric_values(json.loads(metrics_path.read_text()))


def evaluate_with_peer(peer_name: str, interface: str, files: CocoFiles) -> list[float]:
    if interface == "Command":
        output = run_command([sys.executable, "-c", PEER_SCRIPT.format(*PEERS[peer_name]), *files])
        return json.loads(output.splitlines()[-1])
    dataset_module, evaluator_module, evaluator_name = PEERS[peer_name]
    evaluator_class = getattr(importlib.import_module(evaluator_module), evaluator_name)
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = importlib.import_module(dataset_module).COCO(files.annotations)
        evaluator = evaluator_class(ground_truth, ground_truth.loadRes(files.detections), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return [float(value) for value in evaluator.stats[:12]]


def measure_case(interface: str, files: CocoFiles, peer_names: list[str], round_count: int) -> dict[str, float]:
    """Checks the metrics of each peer against jaxdet's, and returns the seconds of each, with those of "jaxdet"."""
    functions = {"jaxdet": functools.partial(evaluate_with_jaxdet, interface, files)}
    functions |= {name: functools.partial(evaluate_with_peer, name, interface, files) for name in peer_names}
    metric_values = {}
    seconds = {}
    for name, function in functions.items():
        metric_values[name], seconds[name] = time_call(function)
        np.testing.assert_allclose(metric_values["jaxdet"], metric_values[name], rtol=0, atol=1e-6, err_msg=name)
    short_calls = {name: function for name, function in functions.items() if seconds[name] <= MAX_REPEATED_SECONDS}
    return seconds | measure_median_seconds(short_calls, round_count=round_count)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--large", action="store_true", help="add 50,000 images for jaxdet alone, which needs 4 GB")
    arguments = parser.parse_args()
    table = Table(
        section="datasets-and-evaluation",
        title="COCO evaluation",
        method=(
            "From two JSON files to the twelve metrics, on synthetic data with 80 classes, 7 objects and 100 "
            "detections per image. Each peer's column is jaxdet's speedup. A peer's command is a bare script, and "
            f"start-up dominates the small cases. Calls over {MAX_REPEATED_SECONDS} s are timed once."
        ),
        columns=[Column("Images"), Column("Interface"), Column("jaxdet, s"), *(Column(name, RATIO) for name in PEERS)],
    )
    with tempfile.TemporaryDirectory() as directory:
        for image_count, interface in QUICK_CASES if arguments.quick else CASES:
            files = write_coco_files(Path(directory), image_count)
            seconds = measure_case(interface, files, list(PEERS), round_count=1 if arguments.quick else 3)
            speedups = [seconds[name] / seconds["jaxdet"] for name in PEERS]
            table.add_row(image_count, interface, seconds["jaxdet"], *speedups)
        if arguments.large:
            image_count = 200 if arguments.quick else 50_000
            seconds = measure_case("Python", write_coco_files(Path(directory), image_count), [], round_count=1)
            table.add_row(image_count, "Python", seconds["jaxdet"], *[None] * len(PEERS))
    write_result([table], parser, arguments, libraries=PEERS)


if __name__ == "__main__":
    main()
