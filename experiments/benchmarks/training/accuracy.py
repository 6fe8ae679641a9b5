"""The accuracy that jaxdet's methods, and torchvision's Faster R-CNN, reach in a fixed wall time.

Each trains on the dataset's train split. Each --dataset-name has a separate result file. Expected on BCCD's test split
after 5 minutes: at least AP50 0.87 and AP 0.50 from faster-rcnn.
"""

import json
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

import jaxdet
from experiments.benchmarks.common.processes import JAXDET_PROGRAM, make_environment
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import Column, Table
from jaxdet.detectors import METHODS, Detector

if TYPE_CHECKING:
    from experiments.benchmarks.training.torchvision_baseline import TorchvisionDetector

TORCHVISION = "torchvision"
QUICK_IMAGE_SIZE = 96
QUICK_OPTIONS = ["--epochs", "1", "--backbone", "small", "--image-size", str(QUICK_IMAGE_SIZE)]
MEMORY_SAMPLING_SECONDS = 0.1


def train_with_command(dataset_directory: Path, model_directory: Path, options: list[str]) -> tuple[int, int]:
    """Runs `jaxdet train` with an empty compilation cache. Returns the number of steps and the peak resident bytes."""
    command = [JAXDET_PROGRAM, "train", dataset_directory, "--split", "train", "--out", model_directory, "--overwrite"]
    peak_bytes = 0
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = make_environment() | {"JAX_COMPILATION_CACHE_DIR": cache_directory}
        process = psutil.Popen([*command, *options], env=environment)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(MEMORY_SAMPLING_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    last_metrics = (model_directory / "metrics.jsonl").read_text().splitlines()[-1]
    return json.loads(last_metrics)["step"], peak_bytes


def evaluate_detector(detector: "Detector | TorchvisionDetector", dataset: jaxdet.Dataset) -> tuple[float, float]:
    """Returns AP50 and AP by the COCO protocol."""
    metrics = jaxdet.evaluate(detector, dataset)
    return metrics.ap50, metrics.ap


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--dataset", type=Path, required=True, help="directory of a dataset with a train split")
    parser.add_argument("--dataset-name", default="BCCD", help="name for the table and the result file")
    parser.add_argument("--split", default="test", help="split to evaluate on")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, TORCHVISION], default=["faster-rcnn", TORCHVISION])
    parser.add_argument("--models", type=Path, help="directory in which to keep each of jaxdet's models, by method")
    arguments = parser.parse_args()
    train_split = jaxdet.read_dataset(arguments.dataset, "train")
    if arguments.quick:
        evaluated_split = train_split.select([0, 1])
    else:
        evaluated_split = jaxdet.read_dataset(arguments.dataset, arguments.split)
    method_text = (
        f"Single runs of `jaxdet train` with default settings, including compilation, on {len(train_split)} train "
        f"images, scored on {len(evaluated_split)} {arguments.split} images."
    )
    if TORCHVISION in arguments.methods:
        method_text += (
            " torchvision trains a larger network, its Faster R-CNN ResNet-18 FPN, at the same image size, with flips "
            "and the same optimizer."
        )
    table = Table(
        section="training",
        title=f"{arguments.minutes:g} minutes of training on {arguments.dataset_name}",
        method=method_text,
        columns=[Column("Method"), Column("AP50", ".2f"), Column("AP", ".2f"), Column("Steps"), Column("Peak, GB")],
    )
    for method in arguments.methods:
        if method == TORCHVISION:
            from experiments.benchmarks.training.torchvision_baseline import train_torchvision

            image_size = jaxdet.training.settings_for(train_split)["image_size"]
            minutes = 1e-6 if arguments.quick else arguments.minutes
            baseline, step_count = train_torchvision(train_split, image_size, minutes)
            table.add_row(method, *evaluate_detector(baseline, evaluated_split), step_count, None)
            continue
        options = ["--method", method, *(QUICK_OPTIONS if arguments.quick else ["--minutes", str(arguments.minutes)])]
        with tempfile.TemporaryDirectory() as temporary_directory:
            model_directory = Path(arguments.models or temporary_directory, method)
            step_count, peak_bytes = train_with_command(arguments.dataset, model_directory, options)
            detector = jaxdet.load_detector(model_directory)
        table.add_row(f"`{method}`", *evaluate_detector(detector, evaluated_split), step_count, peak_bytes / 1e9)
    libraries = ["torch", "torchvision"] if TORCHVISION in arguments.methods else []
    name_suffix = "_" + re.sub(r"\W+", "_", arguments.dataset_name.lower())
    write_result([table], parser, arguments, libraries, name_suffix)


if __name__ == "__main__":
    main()
