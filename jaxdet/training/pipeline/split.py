"""Splitting a dataset into training and validation examples."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxdet.data.dataset import get_file_size
from jaxdet.detectors.held_out import HeldOut
from jaxdet.errors import DataWarning, InputError, warn_about_data
from jaxdet.evaluation.columns import get_class_names
from jaxdet.evaluation.image_identity import compute_signature, find_shared_images, group_image_copies
from jaxdet.evaluation.interfaces import DatasetLike
from jaxdet.text import format_list, normalize_name
from jaxdet.training.pipeline.examples import TrainingExample, find_unknown_classes, load_examples

MAX_VALIDATION_IMAGES = 200
_MIN_IMAGES_FOR_HOLDOUT = 20


class DatasetSplit(NamedTuple):
    """The training and validation examples of a run.

    Attributes:
        train_examples: The examples to train on.
        train_classes: The names that the labels of `train_examples` index.
        validation_examples: The examples to validate on.
        validation_classes: The names that the labels of `validation_examples` index.
        description: A phrase for the user that says where the validation examples come from.
        held_out: The record of the validation images, if they were removed from the training set.
        validation_count: The size of the validation set, of which `validation_examples` can be a sample.
        shared_count: The number of images of the validation set that are training images too.
    """

    train_examples: list[TrainingExample]
    train_classes: list[str]
    validation_examples: list[TrainingExample]
    validation_classes: list[str]
    description: str
    held_out: HeldOut | None = None
    validation_count: int = 0
    shared_count: int = 0

    def check_validation_classes(self, detector_classes: Sequence[str]) -> None:
        """Warns about validation classes that the detector lacks, and raises `InputError` if it lacks all of them."""
        validation_names = set(map(normalize_name, self.validation_classes))
        if validation_names.isdisjoint(map(normalize_name, detector_classes)):
            raise InputError(
                f"the validation set's classes ({format_list(self.validation_classes)}) "
                f"are not the detector's ({format_list(detector_classes)})"
            )
        unknown_classes = find_unknown_classes(self.validation_examples, self.validation_classes, detector_classes)
        if unknown_classes:
            message = f"classes of the validation set are not trained, and score 0: {format_list(unknown_classes)}"
            warnings.warn(message, DataWarning, stacklevel=3)


def split_dataset(
    dataset: DatasetLike, validation: DatasetLike | Literal[False] | None, *, group_copies: bool = True
) -> DatasetSplit:
    """Loads the examples for the arguments `dataset` and `validation` of `train`.

    `group_copies` is false to reproduce the holdout of an early checkpoint, which could separate copies of an image.
    """
    examples = load_examples(dataset)
    classes = get_class_names(dataset, "dataset")
    if validation is False:
        return DatasetSplit(examples, classes, [], classes, "no validation")
    if validation is not None:
        validation_examples = load_examples(validation, max_count=MAX_VALIDATION_IMAGES)
        validation_classes = get_class_names(validation, "validation set")
        shared_indices = find_shared_images(validation, dataset)
        _warn_about_shared_images(validation, shared_indices, len(validation))
        description = f"{len(validation):,} to validate on"
        return DatasetSplit(
            examples,
            classes,
            validation_examples,
            validation_classes,
            description,
            validation_count=len(validation),
            shared_count=len(shared_indices),
        )

    group_ids = group_image_copies(dataset)
    holdout_indices = select_holdout_indices(examples, group_ids if group_copies else None)
    if not holdout_indices:
        description = "too few to hold any out, so the score is on the training images"
        return DatasetSplit(
            examples,
            classes,
            examples,
            classes,
            description,
            validation_count=len(examples),
            shared_count=len(examples),
        )
    train_indices = np.setdiff1d(np.arange(len(examples)), holdout_indices)
    shared_indices = np.compress(
        np.isin(group_ids[holdout_indices], group_ids[train_indices]), holdout_indices
    ).tolist()
    _warn_about_shared_images(dataset, shared_indices, len(holdout_indices))
    held_out = HeldOut(
        split=_get_split_name(dataset),
        names=tuple(examples[index].name for index in holdout_indices),
        file_sizes=tuple(get_file_size(dataset[index]) for index in holdout_indices),
        signatures=tuple(compute_signature(dataset[index]) for index in holdout_indices),
    )
    return DatasetSplit(
        train_examples=[examples[index] for index in train_indices],
        train_classes=classes,
        validation_examples=[examples[index] for index in holdout_indices],
        validation_classes=classes,
        description=f"{len(holdout_indices):,} more held out to validate on",
        held_out=held_out,
        validation_count=len(holdout_indices),
        shared_count=len(shared_indices),
    )


def _warn_about_shared_images(dataset: DatasetLike, shared_indices: Sequence[int], validation_count: int) -> None:
    """Warns about the validation images at `shared_indices` of `dataset`, which the training set has too."""
    if shared_indices:
        names = format_list(shared_indices, format_value=lambda index: str(getattr(dataset[index], "name", index)))
        warn_about_data(
            f"{len(shared_indices):,} of {validation_count:,} validation images are copies of training images, so the "
            f"validation score is higher than on new images: {names}"
        )


def _get_split_name(dataset: DatasetLike) -> str | None:
    """Returns the name of a split that contains all examples of `dataset`, if there is one."""
    for name, members in getattr(dataset, "splits", {}).items():
        if len(members) == len(dataset):
            return name
    return None


def select_holdout_indices(examples: Sequence[TrainingExample], group_ids: np.ndarray | None = None) -> list[int]:
    """Returns the sorted indices of up to a tenth of `examples`, at most 200, or none if there are fewer than 20.

    The selection is independent of the run's seed. Each class keeps at least one training image.

    Args:
        examples: The `N` examples to select from.
        group_ids: `[N]` ids. Examples with the same id are selected together or not at all.
    """
    if len(examples) < _MIN_IMAGES_FOR_HOLDOUT:
        return []
    holdout_count = min(len(examples) // 10, MAX_VALIDATION_IMAGES)
    indices_by_group = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(examples)).tolist():
        indices_by_group[index if group_ids is None else group_ids[index]].append(index)

    candidates = []
    covered_labels = set[int]()
    for group in indices_by_group.values():
        labels = {label for index in group for label in examples[index].labels[~examples[index].ignored].tolist()}
        if labels <= covered_labels and len(group) <= holdout_count:
            candidates.append((group, bool(labels)))
        covered_labels |= labels
    # Move a candidate with an object to the front, because AP is undefined without one.
    first_with_object = next((group for group, has_object in candidates if has_object), None)
    candidates.sort(key=lambda candidate: candidate[0] is not first_with_object)

    holdout_indices: list[int] = []
    for group, _ in candidates:
        if len(holdout_indices) + len(group) <= holdout_count:
            holdout_indices += group
    return sorted(holdout_indices)
