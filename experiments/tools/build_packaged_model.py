"""Builds the packaged model from a trained one: the weights in float16, and the demo's classifier on its backbone.

    python -m experiments.tools.build_packaged_model --voc VOC2007 --model MODEL --destination jaxdet/store/packaged

MODEL comes from the `jaxdet train` command in docs/packaged-model.md. The classifier is a logistic regression on the
mean of the backbone's last feature map, for square crops of trainval images. Its accuracy is measured on the first
tenth of the crops, which it is not trained on.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from PIL import Image

import jaxdet
from experiments.benchmarks.common.datasets import sample_dataset
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import Column, Table

CROP_SIZE = 128
MIN_WINDOW_SIDE = 48
MIN_OBJECT_IOU = 0.5
MAX_BACKGROUND_IOU = 0.25
CANDIDATE_WINDOW_COUNT = 64  # per image
MAX_CROP_COUNT = 2  # per image, of objects and of background each
MAX_OBJECT_COUNT = 64  # boxes are padded to this count, so that `box_iou` compiles once
BATCH_SIZE = 16
WEIGHT_DECAY = 3e-3
STEP_COUNT = 300

type Head = dict[str, jax.Array]


def sample_windows(boxes: np.ndarray, image_size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Returns square windows inside the image, each of about the size of a random box and at some distance from it."""
    count = CANDIDATE_WINDOW_COUNT
    anchors = boxes[rng.integers(len(boxes), size=count)]
    areas = (anchors[:, 2:] - anchors[:, :2]).prod(axis=1, keepdims=True)
    sides = np.sqrt(areas) * np.exp(rng.uniform(-0.4, 0.4, (count, 1)))
    sides = sides.clip(MIN_WINDOW_SIDE, min(image_size))
    shifts = rng.normal(size=(count, 2)) * rng.choice([0.1, 0.8], (count, 1)) * sides
    top_left = (anchors[:, :2] + anchors[:, 2:] - sides) / 2 + shifts
    top_left = top_left.clip(0, np.array(image_size[::-1]) - sides)
    return np.hstack([top_left, top_left + sides]).round()


def sample_crops(
    example: jaxdet.Example, background_label: int, rng: np.random.Generator
) -> list[tuple[np.ndarray, int]]:
    """Returns crops that match an object, with its label, and crops that match none, with `background_label`."""
    pixels = example.read_image()
    windows = sample_windows(example.boxes, pixels.shape[:2], rng)
    padded_boxes = np.pad(example.boxes, ((0, MAX_OBJECT_COUNT - len(example.boxes)), (0, 0)))
    ious = np.asarray(jaxdet.ops.box_iou(windows, padded_boxes))
    best_ious = ious.max(axis=1)
    labels = {}  # by window index
    for index in np.flatnonzero(best_ious >= MIN_OBJECT_IOU)[:MAX_CROP_COUNT]:
        labels[index] = example.labels[ious[index].argmax()]
    for index in np.flatnonzero(best_ious < MAX_BACKGROUND_IOU)[:MAX_CROP_COUNT]:
        labels[index] = background_label
    image = Image.fromarray(pixels)
    crops = [image.crop(tuple(windows[index])).resize((CROP_SIZE, CROP_SIZE)) for index in labels]
    return list(zip(map(np.asarray, crops), labels.values(), strict=True))


def extract_features(detector: jaxdet.detectors.Detector, dataset: jaxdet.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `[N, C]` features and the `[N]` labels of sampled crops, in the order of the images."""
    rng = np.random.default_rng(0)
    labeled_crops = []
    for example in dataset:
        labeled_crops += sample_crops(example, len(detector.classes), rng)
    batch_count = len(labeled_crops) // BATCH_SIZE
    crops, labels = map(np.stack, zip(*labeled_crops[: batch_count * BATCH_SIZE], strict=True))
    embed_batch = jax.jit(jaxdet.kernels.tuned(lambda batch: detector.backbone(batch)[-1].mean((1, 2))))
    return np.concatenate([embed_batch(batch) for batch in np.split(crops, batch_count)]), labels


def fit_logistic_regression(features: np.ndarray, labels: np.ndarray, class_count: int) -> dict[str, np.ndarray]:
    """Returns the kernel and the bias of a dense layer, into which the standardization of `features` is folded."""
    feature_mean = features.mean(axis=0)
    feature_std = features.std()
    optimizer = optax.adam(optax.linear_schedule(0.01, 0, STEP_COUNT))

    def compute_loss(head: Head, inputs: jax.Array) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(inputs @ head["kernel"] + head["bias"], labels)
        return losses.mean() + WEIGHT_DECAY * jnp.square(head["kernel"]).sum()

    @jax.jit
    def run_step(head: Head, optimizer_state: optax.OptState, inputs: jax.Array) -> tuple[Head, optax.OptState]:
        updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(head, inputs), optimizer_state)
        return optax.apply_updates(head, updates), optimizer_state

    head = {"kernel": jnp.zeros((features.shape[1], class_count)), "bias": jnp.zeros(class_count)}
    optimizer_state = optimizer.init(head)
    inputs = jnp.asarray((features - feature_mean) / feature_std)
    for _ in range(STEP_COUNT):
        head, optimizer_state = run_step(head, optimizer_state, inputs)
    kernel = np.asarray(head["kernel"]) / feature_std
    return {"kernel": kernel, "bias": np.asarray(head["bias"]) - feature_mean @ kernel}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--voc", type=Path, required=True, help="directory of PASCAL VOC 2007")
    parser.add_argument("--model", type=Path, help="directory of the trained model (default: the packaged model)")
    parser.add_argument("--destination", type=Path, required=True, help="directory for the built model")
    parser.add_argument("--images", type=int, default=3000, help="number of sampled trainval images")
    arguments = parser.parse_args()

    trained = jaxdet.load_detector(arguments.model) if arguments.model else jaxdet.load_detector()
    jaxdet.save_detector(trained, arguments.destination, overwrite=True, dtype="float16")
    detector = jaxdet.load_detector(arguments.destination)
    dataset = jaxdet.read_dataset(arguments.voc, "trainval")
    if tuple(dataset.classes) != detector.classes:
        raise SystemExit(f"--voc has the classes {dataset.classes}, but --model has {detector.classes}")
    features, labels = extract_features(detector, sample_dataset(dataset, 8 if arguments.quick else arguments.images))
    held_out_count = len(labels) // 10
    head = fit_logistic_regression(features[held_out_count:], labels[held_out_count:], len(detector.classes) + 1)
    safetensors.numpy.save_file(head, arguments.destination / "window_head.safetensors")

    predictions = (features[:held_out_count] @ head["kernel"] + head["bias"]).argmax(axis=1)
    table = Table(
        section="accuracy",
        title="The demo's classifier",
        method="A dense layer on the packaged backbone, for crops of objects and background from trainval images.",
        columns=[Column("Training crops"), Column("Held-out crops"), Column("Accuracy, %", ".0f")],
    )
    table.add_row(len(labels) - held_out_count, held_out_count, 100 * np.mean(predictions == labels[:held_out_count]))
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
