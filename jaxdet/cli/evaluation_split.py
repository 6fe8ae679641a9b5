"""Selecting the images that `jaxdet eval` scores, and saying when they can include training images."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from jaxdet.cli.options.dataset import resolve_split_option
from jaxdet.cli.output.console import escape_control_characters, format_count, stderr
from jaxdet.errors import DataWarning, InputError, warn_about_data
from jaxdet.text import format_list

if TYPE_CHECKING:
    from jaxdet.data import Dataset

type _SplitReader = Callable[[str | None], Dataset]

TRAINING_SPLITS = ("train", "trainval")
"""The splits that `jaxdet train` uses by default, in order of preference."""


def read_evaluation_split(
    data: Path, split: str | None, images: Path | None, format: str | None, model: str | None, *, require_images: bool
) -> tuple[Dataset, str | None]:
    """Returns the dataset to score, and the name of its split or None for all images."""
    from jaxdet.data import list_splits, read_dataset

    def read_split(name: str | None) -> Dataset:
        return read_dataset(data, name, images, format=format, require_images=require_images)

    splits = list_splits(data, images, format=format)
    if model and split is None:
        held_out_dataset = _read_held_out_images(read_split, model, splits)
        if held_out_dataset is not None:
            return held_out_dataset, "held out"
    if split is None:
        split = next((name for name in ("val", "test") if name in splits), None)
    else:
        split = resolve_split_option(split, splits)
    if splits or require_images:
        selection = f"the {split} split" if split else "all images"
        available_splits = f" (splits: {', '.join(splits)})" if splits else ""
        stderr.print(escape_control_characters(f"Scoring {selection}{available_splits}"))
    dataset = read_split(split)
    if model:
        _warn_about_training_images(read_split, dataset, split, splits)
    return dataset, split


def _read_held_out_images(read_split: _SplitReader, model: str, splits: Collection[str]) -> Dataset | None:
    """Returns the images of the dataset that the training of `model` held out, or None if it has none of them."""
    from jaxdet.evaluation.image_identity import find_recorded_images
    from jaxdet.store.detectors import read_held_out

    held_out = read_held_out(model)
    if not held_out or (splits and held_out.split not in (None, *splits)):
        return None
    dataset = read_split(held_out.split if splits else None)
    indices = find_recorded_images(dataset, held_out.names, held_out.file_sizes, held_out.signatures)
    if not indices:
        return None
    subset_prefix = "" if len(indices) == len(held_out.names) else f"{len(indices):,} of "
    stderr.print(f"Scoring {subset_prefix}the {format_count(len(held_out.names), 'image')} that training held out")
    return dataset.select(indices)


def _warn_about_training_images(
    read_split: _SplitReader, dataset: Dataset, split: str | None, splits: Collection[str]
) -> None:
    """Warns if `dataset`, the split that is scored, is the training split, contains it, or has copies of its images."""
    from jaxdet.evaluation.image_identity import find_shared_images

    if split is None or split in TRAINING_SPLITS:
        warn_about_data(
            f"the score covers every image of {f'the {split} split' if split else 'the dataset'}; if the model was "
            "trained on them, training images are scored, and AP is higher than on new images"
        )
        return
    training_split = next((name for name in TRAINING_SPLITS if name in splits), None)
    if training_split is None:
        return
    shared_indices = []
    # The training split is not scored, so its problems are not reported.
    with suppress(InputError), warnings.catch_warnings(action="ignore", category=DataWarning):
        shared_indices = find_shared_images(dataset, read_split(training_split))
    if shared_indices:
        names = format_list([dataset[index].name for index in shared_indices], format_value=str)
        warn_about_data(
            f"{len(shared_indices):,} of {format_count(len(dataset), 'image')} in the {split} split are also in the "
            f"{training_split} split, so training images are scored, and AP is higher than on new images: {names}"
        )
