"""The best IoU that a grid of windows reaches on real objects, against its stride, with and without box regression.

The windows and the regressor are those of an OverFeat model that was not trained on the val split, such as
method_comparison saves. Coarser grids take every k-th window, averaged over all offsets; finer grids add shifted
copies. Expected: the IoU of square windows levels off as the stride shrinks, and regression exceeds that level.
"""

import collections
import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxdet
from experiments.benchmarks.common.datasets import sample_dataset
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import Column, Plot, Table
from experiments.claims.voc_sample import preprocess_example
from jaxdet import ops

STRIDE_MULTIPLIERS = (1, 2, 3, 4, 6)
STRIDE_DIVISORS = (2, 4)
SHIFT_COUNT = max(STRIDE_DIVISORS)
ASPECT_RATIOS = (1, 0.5, 2)
DELTA_WEIGHTS = (10, 10, 5, 5)  # R-CNN's, which OverFeat's head uses
SQUARE = "Square windows"
THREE_SHAPES = "Three aspect ratios"
SQUARE_REGRESSED = "Best square, then regressed"
ALL_REGRESSED = "Best regressed window"


@jax.jit
def compute_overlaps(
    detector: jaxdet.detectors.OverFeat, image: jax.Array, size: jax.Array, objects: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Computes the IoU of `[M, 4]` objects with the detector's `N` windows, clipped to the image.

    Returns:
        The `[N, 4]` windows; an `[N]` mask of those on the image; `[aspect ratios, row shifts, column shifts, N, M]`
        IoUs of reshaped and shifted windows; and `[N, M]` IoUs of the regressed windows.
    """
    windows, _, deltas, valid = detector.score_windows(image, size)
    centers = (windows[:, :2] + windows[:, 2:]) / 2
    sides = windows[:, 2:] - windows[:, :2]
    strides = sides * (windows[1, 0] - windows[0, 0]) / sides[0, 0]

    def compute_iou(boxes: jax.Array) -> jax.Array:
        return ops.box_iou(ops.clip_boxes(boxes, size), objects, valid_a=valid)

    def compute_shifted_iou(side_scales: jax.Array, shift: jax.Array) -> jax.Array:
        half_sides = sides * side_scales / 2
        shifted_centers = centers + shift * strides
        return compute_iou(jnp.hstack([shifted_centers - half_sides, shifted_centers + half_sides]))

    offsets = np.arange(SHIFT_COUNT) / SHIFT_COUNT
    shifts = np.dstack(np.meshgrid(offsets, offsets))
    side_scales = np.array(ASPECT_RATIOS)[:, None, None, None] ** np.array([-0.5, 0.5])
    window_ious = jnp.vectorize(compute_shifted_iou, signature="(2),(2)->(n,m)")(side_scales, shifts)
    regressed_ious = compute_iou(ops.decode_boxes(deltas, windows, weights=DELTA_WEIGHTS))
    return windows, valid, window_ious, regressed_ious


def get_grid_indices(windows: np.ndarray) -> np.ndarray:
    """Returns the `[N, 2]` column and row of each window among the windows of its size."""
    size_ids = np.rint(np.log(windows[:, 2] - windows[:, 0]) * 20)
    indices = np.zeros((len(windows), 2), int)
    for size_id, axis in itertools.product(np.unique(size_ids), (0, 1)):
        has_size = size_ids == size_id
        indices[has_size, axis] = np.unique(windows[has_size, axis], return_inverse=True)[1]
    return indices


def generate_best_ious(
    windows: np.ndarray, window_ious: np.ndarray, regressed_ious: np.ndarray
) -> Iterator[tuple[str, Fraction, np.ndarray]]:
    """Yields for each stride and offset: a series name, the stride in model strides, and each object's best IoU."""
    for divisor in STRIDE_DIVISORS:
        shift_step = SHIFT_COUNT // divisor
        best_by_ratio = window_ious[:, ::shift_step, ::shift_step].max(axis=(1, 2, 3))
        yield SQUARE, Fraction(1, divisor), best_by_ratio[0]
        yield THREE_SHAPES, Fraction(1, divisor), best_by_ratio.max(axis=0)
    unshifted_ious = window_ious[:, 0, 0]
    grid_indices = get_grid_indices(windows)
    object_indices = np.arange(regressed_ious.shape[1])
    for multiplier in STRIDE_MULTIPLIERS:
        stride = Fraction(multiplier)
        for offset in itertools.product(range(multiplier), repeat=2):
            is_on_grid = (grid_indices % multiplier == offset).all(axis=1)
            square_ious = unshifted_ious[0, is_on_grid]
            yield SQUARE, stride, square_ious.max(axis=0)
            yield THREE_SHAPES, stride, unshifted_ious[:, is_on_grid].max(axis=(0, 1))
            yield SQUARE_REGRESSED, stride, regressed_ious[is_on_grid][square_ious.argmax(axis=0), object_indices]
            yield ALL_REGRESSED, stride, regressed_ious[is_on_grid].max(axis=0)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--voc", type=Path, required=True, help="directory of PASCAL VOC 2007")
    parser.add_argument("--model", type=Path, required=True, help="directory of an OverFeat model")
    parser.add_argument("--images", type=int, default=150, help="number of sampled val images")
    arguments = parser.parse_args()
    detector = jaxdet.load_detector(arguments.model)
    dataset = sample_dataset(jaxdet.read_dataset(arguments.voc, "val"), 2 if arguments.quick else arguments.images)
    min_area = min(detector.settings.window_sizes) ** 2 / 2
    max_object_count = max(len(example.boxes) for example in dataset)

    best_ious = collections.defaultdict(list)  # by series name and stride
    object_count = 0
    for example in dataset:
        image = preprocess_example(example, detector.settings.image_size)
        boxes = example.boxes[~example.difficult] * image.box_scale
        boxes = boxes[np.prod(boxes[:, 2:] - boxes[:, :2], axis=1) >= min_area]
        object_count += len(boxes)
        padded_boxes = jaxdet.Proposals.padded(boxes, max_object_count).boxes
        windows, valid, *ious = jax.device_get(compute_overlaps(detector, image.padded, image.size, padded_boxes))
        unpadded_ious = [iou[..., valid, : len(boxes)] for iou in ious]
        for name, stride, object_ious in generate_best_ious(windows[valid], *unpadded_ious):
            best_ious[name, stride].append(object_ious)

    relative_stride = (windows[1, 0] - windows[0, 0]) / (windows[0, 2] - windows[0, 0])
    model_stride = Fraction(float(relative_stride)).limit_denominator(20)
    strides = sorted({stride for _, stride in best_ious})
    window_strides = [stride * model_stride for stride in strides]
    table = Table(
        section="claims",
        title="A grid limits the box, and regression lifts the limit",
        method=(
            f"The mean best IoU of {object_count} objects in {len(dataset)} VOC 2007 val images, those with at least "
            "half the smallest window's area. The windows and the regressor are a briefly trained OverFeat model's. "
            "The last row also gains from choosing among varied boxes."
        ),
        columns=[Column("Stride, in window sides"), *(Column(str(stride), ".2f") for stride in window_strides)],
        plot=Plot("grid-iou.png", "Stride, in window sides", "Mean best IoU", [*map(float, window_strides)]),
    )
    mean_ious = {key: np.concatenate(values).mean() for key, values in best_ious.items()}
    for name in (SQUARE, THREE_SHAPES, SQUARE_REGRESSED, ALL_REGRESSED):
        table.add_row(name, *(mean_ious.get((name, stride)) for stride in strides))
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
