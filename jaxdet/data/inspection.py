"""Full inspection of a dataset: decodes every image and reports annotations that are valid but suspicious."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations
from typing import Protocol

import numpy as np

from jaxdet.data.dataset import Dataset
from jaxdet.data.duplicates import find_duplicate_images
from jaxdet.data.ignored_objects import find_ignored_classes
from jaxdet.data.loading import read_with_problems
from jaxdet.data.parsers import PathLike
from jaxdet.data.problems import Problem
from jaxdet.errors import InputError
from jaxdet.text import casefold_name, format_list

_MAX_DECODING_THREADS = 4
_DISJOINT_SPLITS = ("train", "val", "test")


class ImageReader(Protocol):
    """An `Example`, or any other object that can decode one image."""

    @property
    def read_image(self) -> Callable[[], np.ndarray]: ...


def inspect_dataset(
    path: PathLike, split: str | None = None, images: PathLike | None = None, *, format: str | None = None
) -> Dataset:
    """Reads as much of a dataset as possible, without raising or warning for a problem in its boxes or images.

    The arguments are those of `read_dataset`. The result's `problems` contain everything that `read_dataset` would
    raise or warn about, and also repeated boxes, class names that differ only in case or spacing, classes that
    training ignores, identical images, and images that are in two of train, val and test.
    `find_unreadable` completes the inspection.

    Example:
        >>> dataset = inspect_dataset("my-data")  # doctest: +SKIP
        >>> [problem.kind for problem in (*dataset.problems, *find_unreadable(dataset))]  # doctest: +SKIP
        ['Repeated boxes, all kept', 'Unreadable images']
    """
    dataset = read_with_problems(path, split, images, format=format, require_images=True)
    problems = (
        *dataset.problems,
        *_find_repeated_boxes(dataset),
        *_find_similar_class_names(dataset.classes),
        *_find_ignored_classes(dataset),
        *_find_split_overlaps(dataset),
        *_find_identical_images(dataset),
    )
    return replace(dataset, problems=problems)


def find_unreadable[T: ImageReader](
    examples: Sequence[T], *, on_image: Callable[[T, np.ndarray | None], None] | None = None
) -> list[Problem]:
    """Decodes every image in a thread pool, and returns a fatal problem for each that is corrupt or too large.

    A truncated file has a valid header, so `read_dataset` cannot detect it.

    Args:
        examples: A dataset, or a subset of its examples.
        on_image: Called in a worker thread with each example and its pixels, or None if the image is unreadable.
    """

    def check_image(example: T) -> Problem | None:
        pixels = None
        problem = None
        try:
            pixels = example.read_image()
        except InputError as error:
            problem = Problem("Unreadable images", str(error), fatal=True)
        if on_image is not None:
            on_image(example, pixels)
        return problem

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_DECODING_THREADS)) as executor:
        return [problem for problem in executor.map(check_image, examples) if problem is not None]


def _find_repeated_boxes(dataset: Dataset) -> Iterator[Problem]:
    for example in dataset:
        boxes = map(tuple, example.boxes.tolist())
        object_counts = Counter(zip(example.labels.tolist(), boxes, strict=True))
        for (label, box), count in object_counts.items():
            if count > 1:
                corners = ", ".join(f"{value:g}" for value in box)
                detail = f"{example.path or example.name}: {dataset.classes[label]} [{corners}]"
                yield Problem("Repeated boxes, all kept", detail)


def _find_similar_class_names(classes: Sequence[str]) -> Iterator[Problem]:
    names_by_key = defaultdict(list)
    for name in classes:
        words = name.replace("_", " ").split()
        names_by_key[casefold_name("".join(words))].append(name)
    for names in names_by_key.values():
        if len(names) > 1:
            yield Problem("Class names that differ only in case or spacing, not merged", " and ".join(map(repr, names)))


def _find_split_overlaps(dataset: Dataset) -> Iterator[Problem]:
    split_names = [name for name in _DISJOINT_SPLITS if name in dataset.splits]
    for first_split, second_split in combinations(split_names, 2):
        shared_indices = set(dataset.splits[first_split]) & set(dataset.splits[second_split])
        for index in sorted(shared_indices):
            example = dataset[index]
            yield Problem(f"Images in both {first_split} and {second_split}", str(example.path or example.name))


def _find_ignored_classes(dataset: Dataset) -> list[Problem]:
    examples = dataset.split("train") if "train" in dataset.splits else dataset
    if not examples:
        return []
    labels = np.concatenate([example.labels for example in examples])
    crowd = np.concatenate([example.crowd for example in examples])
    difficult = np.concatenate([example.difficult for example in examples])
    source = format_list(dataset.files, format_value=str, max_count=3)
    return find_ignored_classes(dataset.classes, labels, crowd, difficult, source)


def _find_identical_images(dataset: Dataset) -> Iterator[Problem]:
    indices_by_split = {name: set(dataset.splits.get(name, ())) for name in _DISJOINT_SPLITS}
    for indices in find_duplicate_images(dataset):
        paths = dict.fromkeys(str(dataset[index].path) for index in indices)
        splits = [name for name, split_indices in indices_by_split.items() if not split_indices.isdisjoint(indices)]
        if len(splits) > 1:
            yield Problem(f"Duplicate images in {' and '.join(splits)}, which inflate scores", ", ".join(paths))
        elif len(paths) > 1:  # One file that is annotated twice is already reported.
            yield Problem("Duplicate images, all kept", ", ".join(paths))
