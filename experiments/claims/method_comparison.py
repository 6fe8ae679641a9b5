"""The accuracy of the five methods on PASCAL VOC 2007, with the same images, backbone and number of steps.

Each trains on a sample of the train split and is scored on a sample of the test split. The models, their detections and
the boxes of selective search are saved in --models, and a second run computes only what is missing there.
Expected: Fast and Faster R-CNN score highest, and the sliding window lowest.
"""

import hashlib
import json
import statistics
import time
import uuid
from pathlib import Path

import numpy as np
from flax import nnx

import jaxdet
from experiments.benchmarks.common.datasets import sample_dataset
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import Column, Table
from experiments.claims.voc_sample import IMAGE_SIZE, METHOD_SETTINGS, build_detector
from jaxdet.detectors import Detector, RegionDetector

BOOTSTRAP_SAMPLE_COUNT = 100
TRAINING_RECORD_NAME = "training.json"
PUBLISHED_MAP = {
    "rcnn": "58.5 AlexNet; 66.0\\* VGG-16",
    "fast-rcnn": "66.9\\* VGG-16",
    "faster-rcnn": "59.9 ZF; 69.9 VGG-16",
}


class ProposalCache:
    """Stores proposals on disk, so that R-CNN and Fast R-CNN together search each image once.

    Attributes:
        directory: The directory of the cache.
        search_seconds: The CPU time of each search that was not served from the cache.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.search_seconds: list[float] = []

    def wrap_detector(self, detector: Detector) -> Detector:
        """Returns a copy of `detector` whose `propose` uses the cache."""
        wrapped = nnx.clone(detector)
        if isinstance(detector, RegionDetector):
            wrapped.propose = lambda image: self.get_proposals(detector, image)
        return wrapped

    def get_proposals(self, detector: RegionDetector, image: np.ndarray) -> np.ndarray:
        settings = detector.settings
        key = repr((image.shape, settings.search_mode, settings.min_proposal, settings.proposals)).encode()
        path = self.directory / f"{hashlib.sha256(key + image.tobytes()).hexdigest()}.npy"
        if not path.exists():
            start_time = time.thread_time()
            temporary_path = self.directory / f"{uuid.uuid4()}.npy"
            np.save(temporary_path, detector.propose(image))
            temporary_path.replace(path)
            self.search_seconds.append(time.thread_time() - start_time)
        return np.load(path)


def train_model(
    detector: Detector, train_split: jaxdet.Dataset, budget: dict[str, int], cache: ProposalCache, directory: Path
) -> None:
    """Trains `detector` in place, and saves it with its CPU time, which excludes the first step and the searches."""
    cpu_times = []  # at the plan, and then after each step
    trained = jaxdet.train(
        sample_dataset(train_split, budget["images"]),
        cache.wrap_detector(detector),
        epochs=budget["epochs"],
        validation=False,
        max_objects=max(len(example.boxes) for example in train_split),
        progress=lambda _: cpu_times.append(time.process_time() - sum(cache.search_seconds)),
    )
    nnx.update(detector, nnx.state(trained))
    jaxdet.save_detector(detector, directory, overwrite=True)
    record = {"budget": budget, "steps": len(cpu_times) - 1, "cpu_seconds": cpu_times[-1] - cpu_times[1]}
    (directory / TRAINING_RECORD_NAME).write_text(json.dumps(record))


def detect_with_cache(model_directory: Path, dataset: jaxdet.Dataset, cache: ProposalCache) -> list[jaxdet.Detections]:
    """Returns the model's detections for each image, and saves them in `model_directory` for later runs."""
    detector = cache.wrap_detector(jaxdet.load_detector(model_directory))
    detection_directory = model_directory / "detections"
    detection_directory.mkdir(exist_ok=True)
    detections = []
    for example in dataset:
        path = detection_directory / f"{Path(example.name).stem}.npz"
        if not path.exists():
            np.savez(path, **detector.detect(example.read_image(), threshold=0)._asdict())
        with np.load(path) as arrays:
            detections.append(jaxdet.Detections(**arrays))
    return detections


def compute_map_with_deviation(detections: list[jaxdet.Detections], dataset: jaxdet.Dataset) -> tuple[float, float]:
    """Returns the VOC07 mAP in percent, and its standard deviation over bootstrap samples of the images."""

    def compute_map(indices: list[int]) -> float:
        selected = [detections[index] for index in indices]
        return 100 * jaxdet.evaluation.evaluate_detections(selected, dataset.select(indices), protocol="voc07").ap50

    samples = np.random.default_rng(0).integers(len(dataset), size=(BOOTSTRAP_SAMPLE_COUNT, len(dataset)))
    return compute_map(list(range(len(dataset)))), statistics.stdev(map(compute_map, samples.tolist()))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--voc", type=Path, required=True, help="directory of PASCAL VOC 2007")
    parser.add_argument("--models", type=Path, required=True, help="directory for the models, by method")
    parser.add_argument("--methods", nargs="+", choices=METHOD_SETTINGS, default=list(METHOD_SETTINGS))
    parser.add_argument("--train-images", type=int, default=500)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--test-images", type=int, default=200)
    arguments = parser.parse_args()
    train_split = jaxdet.read_dataset(arguments.voc, "train")
    if arguments.quick:
        budget = {"images": 4, "epochs": 1}
        test_sample = sample_dataset(train_split, 1)
    else:
        budget = {"images": arguments.train_images, "epochs": arguments.epochs}
        test_sample = sample_dataset(jaxdet.read_dataset(arguments.voc, "test"), arguments.test_images)
    table = Table(
        section="claims",
        title="The methods on one small budget",
        method=(
            f"Single runs from MobileNetV3 at a short side of {IMAGE_SIZE}: {budget['epochs']} epochs on "
            f"{budget['images']} VOC 2007 train images, scored on {len(test_sample)} test images. The deviation is "
            "over resampled images, not over runs. CPU time excludes compilation and selective search. "
            "`sliding-window` and `rcnn` use reduced crops and fewer regions, so their scores are no ceiling. The "
            "published models (Girshick et al. 2014, Girshick 2015, Ren et al. 2015; \\* from secondary sources) used "
            "all images, so they are not comparable."
        ),
        columns=[
            Column("Method"),
            Column("mAP", ".0f"),
            Column("Deviation", ".0f"),
            Column("Training, CPU s"),
            Column("Published mAP"),
        ],
    )
    cache = ProposalCache(arguments.models / "proposals")
    for method in arguments.methods:
        model_directory = arguments.models / method
        record_path = model_directory / TRAINING_RECORD_NAME
        if not record_path.exists():
            detector = build_detector(method, train_split, small_backbone=arguments.quick)
            train_model(detector, train_split, budget, cache, model_directory)
        record = json.loads(record_path.read_text())
        if record["budget"] != budget:
            raise SystemExit(f"{model_directory} was trained with {record['budget']}, not {budget}; change --models")
        detections = detect_with_cache(model_directory, test_sample, cache)
        mean_ap, deviation = compute_map_with_deviation(detections, test_sample)
        table.add_row(f"`{method}`", mean_ap, deviation, record["cpu_seconds"], PUBLISHED_MAP.get(method))
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
