"""Summary statistics of a dataset."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxdet.data.dataset import Dataset
from jaxdet.data.example import Example

_COCO_AREA_THRESHOLDS = (32**2, 96**2)  # The boundaries between small, medium and large objects.


def summarize_dataset(dataset: Dataset) -> dict[str, object]:
    """Returns image and box counts by class and split, and sizes in pixels, with the keys of `jaxdet check --json`."""
    classes = dataset.classes
    counts_by_split = {}
    for split, indices in dataset.splits.items():
        counts_by_split[split] = _count_images_and_boxes([dataset[index] for index in indices], classes)

    # A YOLO box has no size in pixels if its image is missing.
    sized_examples = [example for example in dataset if example.size]
    labels = _concatenate_arrays(example.labels for example in sized_examples)
    boxes = _concatenate_arrays((example.boxes for example in sized_examples), row_shape=(4,))
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    image_sizes = np.array([example.size[::-1] for example in dataset if example.size])
    area_bins = np.digitize(box_sizes.prod(axis=1), _COCO_AREA_THRESHOLDS)
    return {
        "format": dataset.format,
        "classes": classes,
        **_count_images_and_boxes(dataset, classes),
        "splits": counts_by_split,
        "crowd": _concatenate_arrays(example.crowd for example in dataset).sum(),
        "difficult": _concatenate_arrays(example.difficult for example in dataset).sum(),
        "most_boxes_in_an_image": max((len(example.labels) for example in dataset), default=0),
        "image_sizes": _summarize_sizes(image_sizes),
        "box_sizes": {classes[label]: _summarize_sizes(box_sizes[labels == label]) for label in np.unique(labels)},
        "small_medium_large": np.bincount(area_bins, minlength=3),
    }


def _concatenate_arrays(arrays: Iterable[np.ndarray], row_shape: tuple[int, ...] = ()) -> np.ndarray:
    """Concatenates `[N, *row_shape]` arrays. Unlike `np.concatenate`, accepts an empty iterable."""
    return np.concatenate([np.zeros((0, *row_shape), np.int32), *arrays])


def _count_images_and_boxes(examples: Sequence[Example], classes: Sequence[str]) -> dict[str, object]:
    labels = _concatenate_arrays(example.labels for example in examples)
    class_counts = np.bincount(labels, minlength=len(classes))
    return {
        "images": len(examples),
        "backgrounds": sum(len(example.labels) == 0 for example in examples),
        "boxes": len(labels),
        "per_class": dict(zip(classes, class_counts, strict=True)),
    }


def _summarize_sizes(sizes: np.ndarray) -> dict[str, list[float]]:
    """Returns the minimum, median and maximum of `[N, 2]` widths and heights, or an empty dict if `N` is 0."""
    if not len(sizes):
        return {}
    widths, heights = np.percentile(sizes, [0, 50, 100], axis=0).T.tolist()
    return {"width": widths, "height": heights}
