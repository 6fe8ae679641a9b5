"""The YOLO reader. A YOLO dataset has one text file per image, with one row per object in normalized coordinates."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from jaxdet.data.annotations import LABEL, SOURCE_INDEX, Annotations, ImageRecord, stack_rows
from jaxdet.data.formats.discovery import DatasetLocation, has_yolo_rows, is_label_directory, is_names_file
from jaxdet.data.formats.file_index import walk_files
from jaxdet.data.formats.pairing import ImageIndex, ImageQuery, normalize_reference
from jaxdet.data.formats.paths import (
    are_relative_to_working_directory,
    find_common_directory,
    get_basename,
    get_directory,
    get_label_directory,
    get_stem,
    get_suffix,
    infer_directory_split,
    is_inside_directory,
)
from jaxdet.data.formats.yolo_config import ClassNames, find_class_names, read_yolo_config
from jaxdet.data.formats.yolo_rows import LabelFileParser
from jaxdet.data.parsers import read_column
from jaxdet.data.splits import get_split_sort_key, sort_splits
from jaxdet.errors import InputError
from jaxdet.text import casefold_name

_DOCUMENTATION_PATTERN = re.compile("readme|licen[cs]e|notes", re.IGNORECASE)
_ULTRALYTICS_OUTPUT_PATTERN = re.compile(r"[/\\]runs[/\\](detect|segment|obb|pose)[/\\]")


class YoloReader:
    """An `AnnotationReader` for YOLO. Boxes stay normalized, because the image sizes are not yet known."""

    def __init__(self, location: DatasetLocation) -> None:
        self._location = location
        self._config = read_yolo_config(location)
        split_paths = [path for paths in self._config.paths_by_split.values() for path in paths]
        self._list_paths = {path for path in split_paths if get_suffix(path) == ".txt"}
        files, self._image_index = _index_files(location, split_paths)

        self._get_label_directory = cache(get_label_directory)
        self._record_by_label_file = {record.annotation_path: record for record in self._match_label_files(files)}
        self._records = list(self._record_by_label_file.values())
        self._record_by_image = {path: record for record in self._records for path in record.image_paths}
        self._labeled_directories = set(map(get_directory, self._record_by_image))
        if not self._list_paths:
            self._add_background_images()
        self._assign_configured_splits()
        self._assign_splits_by_directory_name()

        # A configuration or list that the user passed explicitly may select a subset of a larger directory.
        if location.path in (self._config.path, *self._list_paths) and self._config.paths_by_split:
            self._records = [record for record in self._records if record.splits]
        self._records.sort(key=_get_record_sort_key)
        self.splits = sort_splits(split for record in self._records for split in record.splits)

    def read(self, split: str | None, *, require_images: bool) -> Annotations:
        annotations = Annotations("yolo", [record for record in self._records if split in (None, *record.splits)])
        self._report_missing_split_paths(split, annotations)

        label_paths = self._record_by_label_file.keys()
        if annotations.records and label_paths.isdisjoint(record.annotation_path for record in annotations.records):
            summary = "No image has a label file, so every image is a background"
            annotations.add_problem(summary, get_directory(annotations.records[0].annotation_path))

        labeled_records = [record for record in self._records if record.annotation_path in label_paths]
        directories = list(dict.fromkeys(get_directory(record.annotation_path) for record in labeled_records))
        declared_names = find_class_names(
            directories or [self._location.directory], self._location, self._config, annotations
        )

        # Without names, the classes are the ids that occur in any split, so every label file must be read.
        class_count = self._config.class_count
        has_names = None not in declared_names.values() or bool(class_count)
        paths = [record.annotation_path for record in labeled_records]
        parser = LabelFileParser(paths, self._config.keypoint_value_count, annotations)
        for record in labeled_records:
            if split in (None, *record.splits) or not has_names:
                try:
                    record.rows = parser.read_rows(record.annotation_path)
                except InputError as error:
                    annotations.add_problem("Unreadable annotations", error, fatal=True)
        if not has_names:
            summary = "No data.yaml, classes.txt or .names file, so classes are named by number"
            annotations.add_problem(summary, self._location.path)
            class_count = _count_classes(labeled_records)

        default_names = {class_id: str(class_id) for class_id in range(class_count or 0)}
        names_by_directory = {
            directory: default_names if names is None else names for directory, names in declared_names.items()
        }
        _assign_labels(annotations, names_by_directory)
        return annotations

    def _match_label_files(self, files: Iterable[str]) -> list[ImageRecord]:
        """Returns a record for each label file: a text file with a matching image, YOLO rows or a label directory."""
        paths = []
        for path in files:
            if get_suffix(path) != ".txt" or path in self._list_paths:
                continue
            if _ULTRALYTICS_OUTPUT_PATTERN.search(path, len(self._location.directory)):
                continue
            if (is_names_file(path) or path == self._config.names_path) and not has_yolo_rows(path):
                continue
            paths.append(path)

        queries = [ImageQuery(get_directory(path), stem=get_stem(path)) for path in paths]
        matches = self._image_index.pair_images(queries)
        records = []
        for path, (directory, _, stem, _), image_paths in zip(paths, queries, matches, strict=True):
            if image_paths:
                records.append(_make_record(get_basename(image_paths[0]), path, image_paths))
            elif has_yolo_rows(path) or (is_label_directory(directory) and not _DOCUMENTATION_PATTERN.match(stem)):
                records.append(_make_record(stem, path, []))
        return records

    def _get_or_add_record(self, image_path: str) -> ImageRecord:
        """Returns the record of an image. Adds a record if the image is outside the dataset or has no label file."""
        record = self._record_by_image.get(image_path)
        if record is not None:
            return record
        name = get_basename(image_path)
        label_path = self._find_label_file_by_path(image_path)
        record = self._record_by_label_file.get(label_path or "")
        if record is not None and not record.image_paths:
            record.name = name
            record.image_paths = [image_path]
        else:
            record = _make_record(name, label_path or image_path, [image_path])
            self._records.append(record)
            if label_path is not None:
                self._record_by_label_file.setdefault(label_path, record)
        self._record_by_image[image_path] = record
        return record

    def _find_label_file_by_path(self, image_path: str) -> str | None:
        """Returns the label file that `image_path` implies: in the parallel `labels` directory, or next to the image.

        If label files of the dataset match other images in the directory, the image is one of their backgrounds.
        """
        directory = get_directory(image_path)
        if directory in self._labeled_directories:
            return None
        for label_directory in (self._get_label_directory(directory), directory):
            path = f"{label_directory}{os.sep}{get_stem(image_path)}.txt"
            if os.path.isfile(path):  # noqa: PTH113
                return path
        return None

    def _add_background_images(self) -> None:
        """Adds the unlabeled images next to labeled ones and, when reading from the root, those below `images`.

        Images elsewhere, such as plots and logos, are not part of the dataset.
        """
        location = self._location
        directories = set(self._labeled_directories)
        if location.directory == location.root and location.image_directory is None:
            for directory in set(map(get_directory, self._image_index.paths)):
                label_directory = get_label_directory(directory)
                if label_directory != directory and is_inside_directory(label_directory, location.root):
                    directories.add(directory)
        for image_path in self._image_index.paths:
            if get_directory(image_path) in directories:
                self._get_or_add_record(image_path)

    def _assign_configured_splits(self) -> None:
        """Assigns splits from the image lists and directories in the configuration."""
        splits_by_directory = defaultdict(list)
        for split, paths in self._config.paths_by_split.items():
            for path in paths:
                if path in self._list_paths:
                    for record in self._read_image_list(path, split):
                        _add_splits(record, [split])
                else:
                    splits_by_directory[path].append(split)
                    splits_by_directory[get_label_directory(path)].append(split)

        @cache
        def get_splits(directory: str) -> list[str]:
            """Returns the splits of `directory` and its ancestors."""
            parent = get_directory(directory)
            inherited_splits = [] if parent == directory else get_splits(parent)
            return [*inherited_splits, *splits_by_directory.get(directory, [])]

        for record in self._record_by_label_file.values():
            _add_splits(record, get_splits(get_directory(record.annotation_path)))
        for image_path in self._image_index.paths:
            splits = get_splits(get_directory(image_path))
            if splits:
                _add_splits(self._get_or_add_record(image_path), splits)

    def _assign_splits_by_directory_name(self) -> None:
        """Infers from directory names the splits that the configuration does not locate."""
        config = self._config
        unresolved_splits = {split for split, _ in config.missing_paths} - set(config.paths_by_split)
        for record in self._records:
            if record.splits:
                continue
            split = infer_directory_split(get_directory(record.annotation_path), self._location.root)
            if split is None and record.image_paths:
                split = self._image_index.get_split(record.image_paths[0])
            if split and (split in unresolved_splits or not config.paths_by_split):
                record.splits = (split,)

    def _read_image_list(self, path: str, split: str) -> Iterator[ImageRecord]:
        """Yields the record of each image in the list file `path`, and adds the records that do not exist yet."""
        unmatched_record_by_stem = {
            casefold_name(get_stem(record.annotation_path)): record
            for record in self._record_by_label_file.values()
            if not record.image_paths
        }
        references = [line for _, line in read_column(path, has_file_names=True) if not line.startswith("#")]
        for reference, image_paths in zip(references, self._pair_list_entries(references, path, split), strict=True):
            if len(image_paths) == 1:
                yield self._get_or_add_record(image_paths[0])
                continue
            record = unmatched_record_by_stem.get(casefold_name(get_stem(reference)))
            if record is None or record.image_paths:
                record = _make_record(reference, path, image_paths)
                self._records.append(record)
            else:
                record.name = get_basename(reference)
            yield record

    def _pair_list_entries(self, references: list[str], list_path: str, split: str) -> list[list[str]]:
        """Returns the images that match each entry of a list. Darknet and Ultralytics also use the working directory.

        That directory may contain another dataset with the same layout, so it applies only if the entries lead from it
        into this dataset, or if none matches otherwise.
        """
        directory = get_directory(list_path)
        paths = list(map(normalize_reference, references))
        if not are_relative_to_working_directory(paths, self._location.root):
            matches = self._image_index.pair_images([ImageQuery(directory, entry, split=split) for entry in references])
            if any(matches):
                return matches
        queries = []
        for reference, path in zip(references, paths, strict=True):
            exists = os.path.isfile(path)  # noqa: PTH113
            queries.append(ImageQuery(directory, os.path.abspath(path) if exists else reference, split=split))  # noqa: PTH100
        return self._image_index.pair_images(queries)

    def _report_missing_split_paths(self, selected_split: str | None, annotations: Annotations) -> None:
        for split, detail in self._config.missing_paths:
            is_inferred_from_directory = split in self.splits and split not in self._config.paths_by_split
            if selected_split in (None, split) and not is_inferred_from_directory:
                annotations.add_problem("Paths of splits that were not found, skipped", detail)


def _index_files(location: DatasetLocation, split_paths: Iterable[str]) -> tuple[list[str], ImageIndex]:
    """Returns the dataset's files and image index, including the `split_paths` that lie outside `location.root`."""
    external_paths = [path for path in split_paths if not is_inside_directory(path + os.sep, location.root)]
    if not external_paths:
        return location.files, location.image_index
    external_directories = sorted(set(map(_get_split_root, external_paths)))
    files = list(location.files)
    for directory in external_directories:
        files += walk_files(directory)
    files = list(dict.fromkeys(files))
    if location.image_directory:
        return files, location.image_index
    root = find_common_directory([location.root, *external_directories])
    return files, ImageIndex(files, root, root)


def _get_split_root(path: str) -> str:
    """Returns the directory that contains both the images and the labels of a split's image directory or list file."""
    if get_suffix(path) == ".txt":
        return get_directory(path)
    return find_common_directory([path, get_label_directory(path)])


def _make_record(name: str, annotation_path: str, image_paths: list[str]) -> ImageRecord:
    return ImageRecord(name, annotation_path, image_paths, stack_rows([]), is_upright=True)


def _add_splits(record: ImageRecord, splits: list[str]) -> None:
    record.splits = tuple(dict.fromkeys([*record.splits, *splits]))


def _get_record_sort_key(record: ImageRecord) -> tuple[tuple[int, str], list[str]]:
    first_split = record.splits[0] if record.splits else None
    return get_split_sort_key(first_split), list(record.image_paths)


def _count_classes(records: Sequence[ImageRecord]) -> int:
    """Returns one more than the largest class id in `records`."""
    max_class_id = max((record.rows[:, LABEL].max(initial=-1) for record in records), default=-1)
    return int(max_class_id) + 1


def _assign_labels(annotations: Annotations, names_by_directory: dict[str, ClassNames]) -> None:
    """Sets `annotations.classes`, joined across directories by name, and converts class ids to indices into them."""
    all_names = (name for names in names_by_directory.values() for name in names.values())
    annotations.classes = tuple(dict.fromkeys(all_names))
    label_by_name = {name: label for label, name in enumerate(annotations.classes)}
    for record in annotations.records:
        if not len(record.rows):
            continue
        names = names_by_directory[get_directory(record.annotation_path)]
        class_ids = record.rows[:, LABEL].astype(np.intp).tolist()
        labels = [label_by_name[names[class_id]] if class_id in names else -1 for class_id in class_ids]
        record.rows[:, LABEL] = labels
        if -1 not in labels:
            continue
        for class_id, line_number in zip(class_ids, record.rows[:, SOURCE_INDEX], strict=True):
            if class_id not in names:
                position = f"{record.annotation_path}, line {line_number:.0f}"
                detail = f"{position}: class {class_id}, but there are {len(names)} names, counted from 0"
                annotations.add_problem("Class ids without a name", detail, fatal=True)
        record.rows = record.rows[record.rows[:, LABEL] >= 0]
