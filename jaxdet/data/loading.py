"""Reads a dataset in any supported format."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from jaxdet.data.annotations import SOURCE_INDEX, AnnotationReader, Annotations, ImageRecord
from jaxdet.data.builder import build_examples
from jaxdet.data.dataset import Dataset
from jaxdet.data.formats.coco import CocoReader
from jaxdet.data.formats.discovery import DatasetLocation
from jaxdet.data.formats.voc import VocReader
from jaxdet.data.formats.yolo import YoloReader
from jaxdet.data.image_headers import convert_to_upright_pixels, read_image_headers, skip_missing_images
from jaxdet.data.parsers import PathLike
from jaxdet.data.problems import raise_or_warn
from jaxdet.data.splits import resolve_split, sort_splits
from jaxdet.errors import InputError, add_error_context

_READERS: dict[str, Callable[[DatasetLocation], AnnotationReader]] = {
    "voc": VocReader,
    "coco": CocoReader,
    "yolo": YoloReader,
}


def read_dataset(
    path: PathLike,
    split: str | None = None,
    images: PathLike | None = None,
    *,
    format: str | None = None,
    require_images: bool = True,
) -> Dataset:
    """Reads annotated images in PASCAL VOC, COCO or YOLO format, as labeling tools export them.

    Only the image headers are read. `Example.read_image` decodes the pixels.

    Args:
        path: The dataset directory, its annotation directory, a COCO `.json` or a YOLO `data.yaml`.
        split: A name from `list_splits`; "val", "valid" and "validation" are synonyms. None reads all splits.
            The classes are always those of the entire dataset.
        images: The directory to search for the images, if they are not in the dataset directory.
        format: "voc", "coco" or "yolo". Required only for a directory that contains several formats.
        require_images: If false, the ground truth is read for evaluation even if images are missing. Such an example
            has no `path`, and its boxes are not clipped. YOLO always requires the images, for their sizes.

    Raises:
        InputError: If a problem has no unambiguous resolution, or if most images are missing. The message lists each
            problem with its file and position.

    Warns:
        DataWarning: Once, with counts of everything that was dropped, clipped or rotated, and of annotations whose
            image is missing. `Dataset.problems` has the full list.

    Example:
        >>> import pathlib, skimage, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     _ = pathlib.Path(directory, "cat.xml").write_text(
        ...         "<annotation><filename>chelsea.png</filename><object><name>cat</name><bndbox><xmin>1</xmin>"
        ...         "<ymin>1</ymin><xmax>400</xmax><ymax>300</ymax></bndbox></object></annotation>"
        ...     )
        ...     dataset = read_dataset(directory, images=skimage.data.data_dir)
        >>> dataset.classes, dataset[0].boxes.tolist()
        (('cat',), [[0.0, 0.0, 400.0, 300.0]])
    """
    dataset = read_with_problems(path, split, images, format=format, require_images=require_images)
    raise_or_warn(dataset.problems)
    return dataset


def list_splits(path: PathLike, images: PathLike | None = None, *, format: str | None = None) -> tuple[str, ...]:
    """Returns the names of a dataset's splits, without parsing its boxes. The result is empty if there are none.

    Example:
        >>> list_splits("my-data")  # doctest: +SKIP
        ('train', 'val')
    """
    return _create_reader(path, images, format).splits


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Pauses the cycle collector: reading allocates many acyclic objects, and each collection scans the entire heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_disable_garbage_collection()
def read_with_problems(
    path: PathLike, split: str | None, images: PathLike | None, *, format: str | None, require_images: bool
) -> Dataset:
    """Reads as much of a dataset as possible. Unlike in `read_dataset`, even fatal problems stay in `problems`."""
    reader = _create_reader(path, images, format)
    if split is not None:
        with add_error_context(path):
            split = resolve_split(split, reader.splits)
    annotations = reader.read(split, require_images=require_images)
    if not annotations.records and not annotations.has_fatal_problem:
        annotations.add_problem(f"No annotated images in {annotations.format} format", path, fatal=True)

    _merge_duplicate_records(annotations)
    files = tuple(dict.fromkeys(record.annotation_path for record in annotations.records))
    # YOLO coordinates are fractions of the image size, so that format always requires the images.
    require_images = require_images or annotations.format == "yolo"
    if require_images:
        skip_missing_images(annotations)
    headers = read_image_headers(annotations, require_images=require_images)
    sizes = [header.size if header else None for header in headers]
    with np.errstate(over="ignore", invalid="ignore"):  # Coordinates that overflow are reported as not finite.
        convert_to_upright_pixels(annotations, headers)
        examples, problems = build_examples(annotations, sizes)
    return Dataset(
        examples,
        annotations.classes,
        splits=_group_indices_by_split(annotations.records),
        category_ids=annotations.category_ids,
        format=annotations.format,
        problems=problems,
        files=files,
        odd_annotation_ids=annotations.odd_annotation_ids,
    )


def _create_reader(path: PathLike, images: PathLike | None, format: str | None) -> AnnotationReader:
    location = DatasetLocation.from_path(path, images)
    if format is not None and format not in _READERS:
        raise InputError(f"unknown format {format!r}; choose from {', '.join(_READERS)}")
    return _READERS[format or location.detect_format()](location)


def _merge_duplicate_records(annotations: Annotations) -> None:
    """Merges the records of an image that has equal objects in different splits, as in `train` and `trainval`."""
    first_record_by_image: dict[str, ImageRecord] = {}
    merged_records = []
    for record in annotations.records:
        first_record = record
        if len(record.image_paths) == 1:
            first_record = first_record_by_image.setdefault(record.image_paths[0], record)
        if first_record is not record:
            if _have_equal_objects(first_record, record) and first_record.splits != record.splits:
                first_record.splits += record.splits
                continue
            detail = f"{record.image_paths[0]}: in {first_record.annotation_path} and {record.annotation_path}"
            annotations.add_problem("Images annotated twice, kept as two examples", detail)
        merged_records.append(record)
    annotations.records = merged_records


def _have_equal_objects(record: ImageRecord, other: ImageRecord) -> bool:
    return np.array_equal(record.rows[:, :SOURCE_INDEX], other.rows[:, :SOURCE_INDEX], equal_nan=True)


def _group_indices_by_split(records: Sequence[ImageRecord]) -> dict[str, tuple[int, ...]]:
    indices_by_split = defaultdict(list)
    for index, record in enumerate(records):
        for split in dict.fromkeys(record.splits):
            indices_by_split[split].append(index)
    return {split: tuple(indices_by_split[split]) for split in sort_splits(indices_by_split)}
