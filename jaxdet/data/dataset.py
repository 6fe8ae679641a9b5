"""`Dataset`, a sequence of annotated images, and accessors that also accept user-defined examples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import overload

import numpy as np

from jaxdet.data.builder import build_examples_from_arrays
from jaxdet.data.example import Example
from jaxdet.data.problems import Problem, raise_or_warn
from jaxdet.data.splits import resolve_split
from jaxdet.errors import InputError
from jaxdet.images.conversion import as_host_array
from jaxdet.images.decoding import read_image


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Sequence[Example]):
    """A sequence of examples that share their classes. Slicing returns a `Dataset`.

    Attributes:
        examples: One `Example` per image.
        classes: The class names. An example's labels index them.
        splits: The example indices of each split, by name. Splits may overlap, as `train` and `trainval` do.
        category_ids: Each class's id in the COCO file, or None if the file lacks the class. None for other formats.
        format: "voc", "coco", "yolo" or "arrays".
        problems: Everything that was dropped, clipped or flagged as suspicious during reading.
        files: The annotation files that the examples were read from.
        odd_annotation_ids: Whether a COCO file has an annotation id of 0 or a repeated one. pycocotools misreads both.
    """

    examples: Sequence[Example]
    classes: tuple[str, ...]
    splits: Mapping[str, tuple[int, ...]] = field(default_factory=dict, kw_only=True)
    category_ids: tuple[int | str | None, ...] | None = field(default=None, kw_only=True)
    format: str = field(default="arrays", kw_only=True)
    problems: tuple[Problem, ...] = field(default=(), kw_only=True)
    files: tuple[str, ...] = field(default=(), kw_only=True)
    odd_annotation_ids: bool = field(default=False, kw_only=True)

    @classmethod
    def from_arrays(
        cls,
        images: Sequence[np.ndarray] | np.ndarray,
        boxes: Sequence[np.ndarray] | np.ndarray,
        labels: Sequence[np.ndarray] | np.ndarray,
        classes: Sequence[str],
    ) -> Dataset:
        """Creates a dataset from arrays in memory. RGB images are not copied.

        Boxes are validated as in `read_dataset`, with the same warning.

        Args:
            images: `[H, W, 3]`, grayscale or alpha images of uint8, uint16, or floats in [0, 1], or any other images
                that `Detector.detect` accepts. Sizes may differ.
            boxes: For each image, `[N, 4]` `[x1, y1, x2, y2]` in pixels. Empty for a background image.
            labels: For each image, `[N]` indices into `classes`.
            classes: The class names.

        Example:
            >>> dataset = Dataset.from_arrays([np.zeros((20, 30, 3), np.uint8)], [[[2, 2, 9, 9]]], [[0]], ["cat"])
            >>> dataset[0].boxes.tolist(), dataset[0].read_image().shape
            ([[2.0, 2.0, 9.0, 9.0]], (20, 30, 3))
        """
        examples, problems = build_examples_from_arrays(images, boxes, labels, classes)
        raise_or_warn(problems)
        return Dataset(examples, tuple(map(str, classes)), problems=problems)

    def split(self, name: str) -> Dataset:
        """Returns the examples of the split `name`. "val", "valid" and "validation" are synonyms."""
        return self.select(self.splits[resolve_split(name, self.splits)])

    def select(self, indices: Iterable[int]) -> Dataset:
        """Returns the examples at `indices`, in that order, with the same classes."""
        all_indices = range(len(self))
        selected_indices = [all_indices[index] for index in indices]  # Resolves negative indices.
        splits = {}
        for name, split_indices in self.splits.items():
            members = set(split_indices)
            new_indices = tuple(new_index for new_index, index in enumerate(selected_indices) if index in members)
            if new_indices:
                splits[name] = new_indices
        examples = tuple(self.examples[index] for index in selected_indices)
        return replace(self, examples=examples, splits=splits)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> Dataset: ...
    def __getitem__(self, index: int | slice) -> Example | Dataset:
        if isinstance(index, slice):
            return self.select(range(len(self))[index])
        return self.examples[index]

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)

    def __len__(self) -> int:
        return len(self.examples)

    def __repr__(self) -> str:
        box_count = sum(len(example.labels) for example in self)
        counts = f"{len(self)} images, {box_count} boxes, {len(self.classes)} classes"
        splits = f", splits {', '.join(self.splits)}" if self.splits else ""
        return f"<Dataset ({self.format}): {counts}{splits}>"


def load_example_pixels(example: object, name: str) -> np.ndarray:
    """Returns the image of an `Example` or of a user-defined example. Errors refer to the image as `name`."""
    if hasattr(example, "read_image"):
        return example.read_image()
    image = getattr(example, "image", None)
    if image is not None:
        return as_host_array(image, f"image {name}")
    path = getattr(example, "path", None)
    if path is not None:
        return read_image(path)
    raise InputError(f"image {name}: an example needs read_image(), an `image` array or a `path`")


def get_file_size(example: object) -> int:
    """Returns the size in bytes of an example's image file, or 0 if the example has no file."""
    path = getattr(example, "path", None)
    return Path(path).stat().st_size if path and Path(path).is_file() else 0
