"""The PASCAL VOC reader. A VOC dataset has one XML file per image, and defines splits by list files or directories."""

import math
import os
import re
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from jaxdet.data.annotations import (
    LABEL,
    Annotations,
    ImageRecord,
    compute_polygon_bounds,
    make_row,
    parse_number,
    parse_rotation,
    round_declared_size,
    stack_rows,
)
from jaxdet.data.formats.discovery import DatasetLocation, is_image_list
from jaxdet.data.formats.file_index import walk_files
from jaxdet.data.formats.pairing import ImageQuery, normalize_reference
from jaxdet.data.formats.paths import (
    DirectoryKey,
    get_basename,
    get_directory,
    get_directory_key,
    get_stem,
    get_suffix,
    infer_directory_split,
    is_inside_directory,
    resolve_path_case,
)
from jaxdet.data.parsers import read_lines, read_xml
from jaxdet.data.splits import is_split_name, normalize_split_name, sort_splits
from jaxdet.errors import InputError
from jaxdet.images.decoding import IMAGE_SUFFIXES
from jaxdet.text import casefold_name, normalize_name

_TRUE_VALUES = ("1", "1.0", "true", "yes")


class VocReader:
    """An `AnnotationReader` for PASCAL VOC. Classes are in the order of `labelmap.txt`, or else sorted."""

    def __init__(self, location: DatasetLocation) -> None:
        self._location = location
        xml_paths = location.find_files(".xml")
        if not xml_paths:
            raise InputError(f"{location.path}: the directory contains no VOC .xml file")
        self._splits_by_xml: dict[str, list[str]] = {path: [] for path in xml_paths}
        # Images that a split lists but that have no XML file, by the list's base directory and the list entry.
        self._background_records: dict[tuple[str, str], ImageRecord] = {}
        self._ambiguous_entry_details: list[str] = []
        # XML paths by case-folded stem, and then by directory key.
        self._xml_index: dict[str, dict[DirectoryKey, list[str]]] = defaultdict(dict)
        for path in xml_paths:
            paths_by_directory = self._xml_index[casefold_name(get_stem(path))]
            paths_by_directory.setdefault(get_directory_key(get_directory(path), location.root), []).append(path)

        list_paths = [] if location.is_file else self._find_split_lists()
        for path in list_paths:
            self._read_split_list(path)
        if not list_paths:
            self._assign_splits_by_directory()

        split_names = {split for splits in self._splits_by_xml.values() for split in splits}
        for record in self._background_records.values():
            split_names.update(record.splits)
        self.splits = sort_splits(split_names)

    def read(self, split: str | None, *, require_images: bool) -> Annotations:
        annotations = Annotations("voc")
        for detail in self._ambiguous_entry_details:
            annotations.add_problem("List entries that match several XML files", detail, fatal=True)

        # Every file is parsed, so that all splits have the same classes.
        provisional_labels: dict[str, int] = {}
        for path, splits in self._splits_by_xml.items():
            is_selected = split is None or split in splits
            try:
                self._read_xml_file(path, provisional_labels, annotations if is_selected else None)
            except InputError as error:
                annotations.add_problem("Unreadable annotations", error, fatal=True)

        queries = [
            ImageQuery(get_directory(record.annotation_path), record.name, get_stem(record.annotation_path))
            for record in annotations.records
        ]
        for (base_directory, name), record in self._background_records.items():
            if split in (None, *record.splits):
                queries.append(ImageQuery(base_directory, name))
                annotations.records.append(record)
                detail = f"{record.annotation_path}: {name}"
                annotations.add_problem("Listed without an XML file, read as background", detail)

        self._pair_images(annotations, queries)
        self._finalize_labels(annotations, provisional_labels)
        if split is None and not self._location.is_file:
            self._report_unannotated_images(annotations)
        return annotations

    def _find_split_lists(self) -> list[str]:
        """Returns the list files in `ImageSets/Main`, or else any image lists with a name such as `train.txt`."""
        location = self._location
        text_files = location.find_files(".txt")
        image_sets_directory = resolve_path_case(Path(location.root, "ImageSets"))
        if location.root != location.directory and Path(image_sets_directory).is_dir():
            text_files = [path for path in walk_files(image_sets_directory) if get_suffix(path) == ".txt"]
        main_directories = ("imagesets", f"imagesets{os.sep}main")
        main_lists = [path for path in text_files if get_directory(path).lower().endswith(main_directories)]
        if main_lists:
            return sorted(main_lists)
        return [path for path in text_files if is_split_name(get_stem(path)) and is_image_list(path)]

    def _read_split_list(self, path: str) -> None:
        """Assigns the split that the list file `path` is named after to each image in the list."""
        stripped_lines = (line.strip('",;').strip() for _, line in read_lines(path, has_file_names=True))
        entries = [line for line in stripped_lines if line]
        # A per-class list such as `cat_train.txt` flags the images that contain the class, and is not a split.
        if "_" in get_stem(path) and all(re.search(r"\s(-1|0|1)$", entry) for entry in entries):
            return

        location = self._location
        split = normalize_split_name(get_stem(path))
        base_directory = re.split(r"(?i)[/\\]imagesets\b", get_directory(path))[0]
        # If the user passed `Annotations/train`, an unmatched entry may have its XML file in another subdirectory.
        is_partial_read = location.root != location.directory and is_split_name(get_basename(location.directory))
        for entry in entries:
            xml_paths = self._find_listed_xml(entry, base_directory, split)
            if not xml_paths:
                xml_paths = self._find_listed_xml(entry.split()[0], base_directory, split)
            if len(xml_paths) > 1:
                self._ambiguous_entry_details.append(f"{path}: {entry} may be {' or '.join(xml_paths)}")
            elif xml_paths:
                splits = self._splits_by_xml[xml_paths[0]]
                if split not in splits:
                    splits.append(split)
            elif not is_partial_read:
                new_record = ImageRecord(name=entry, annotation_path=path, image_paths=(), rows=stack_rows([]))
                record = self._background_records.setdefault((base_directory, entry), new_record)
                record.splits += (split,)

    def _find_listed_xml(self, entry: str, base_directory: str, split: str) -> list[str]:
        """Returns the XML files that match a list entry of the form `a`, `a.jpg` or `directory/a`."""
        entry = entry.replace("\\", "/")
        entry_directory, _, entry_name = entry.rpartition("/")
        suffix = get_suffix(entry)
        paths_by_directory = self._xml_index.get(casefold_name(entry_name), {})
        if not paths_by_directory and (suffix in IMAGE_SUFFIXES or suffix == ".xml"):
            paths_by_directory = self._xml_index.get(casefold_name(get_stem(entry)), {})

        base_key = get_directory_key(base_directory, self._location.root)
        entry_key = get_directory_key(entry_directory)
        matches = paths_by_directory.get(base_key + entry_key) or paths_by_directory.get((*base_key, split, *entry_key))
        if not matches:
            matches = [path for paths in paths_by_directory.values() for path in paths]
            # In VOCdevkit, the lists of one year refer only to the files of that year.
            if Path(resolve_path_case(Path(base_directory, "ImageSets"))).is_dir():
                matches = [path for path in matches if is_inside_directory(path, base_directory)]
        exact_matches = [path for path in matches if get_stem(path) == entry_name]
        return exact_matches or matches

    def _assign_splits_by_directory(self) -> None:
        for path, splits in self._splits_by_xml.items():
            split = infer_directory_split(get_directory(path), self._location.root)
            if split:
                splits.append(split)

    def _read_xml_file(self, path: str, provisional_labels: dict[str, int], annotations: Annotations | None) -> None:
        """Adds the file's class names to `provisional_labels`, and its record to `annotations` unless that is None."""
        root = read_xml(path)
        objects = root.findall("object")
        if root.tag == "annotations" and not objects:
            raise InputError(f"{path}: CVAT's native XML is not supported; export as PASCAL VOC, COCO or YOLO")
        if root.tag != "annotation" and not objects:
            if annotations is not None:
                annotations.add_problem("XML files that are not VOC annotations, skipped", path)
            return

        rows = []
        for object_number, element in enumerate(root.iter("object"), 1):
            position = f"{path}, object {object_number}"
            names = [normalize_name(child.text or "") for child in element.findall("name")]
            if not names or not names[0]:
                raise InputError(f"{position}: has no <name>")
            boxes = _parse_boxes(element, position)
            if len(names) != len(boxes) or not all(names):
                names = names[:1] * max(len(boxes), 1)
            labels = [provisional_labels.setdefault(name, len(provisional_labels)) for name in names]
            difficult = _get_text(element, "difficult").lower() in _TRUE_VALUES
            for (box, rotation), label in zip(boxes, labels, strict=False):
                rows.append(make_row(box, label, object_number, difficult=difficult, rotation=rotation))
            if len(boxes) != 1 and annotations is not None:
                summary = "Objects with several boxes, all kept" if boxes else "Objects without a box, dropped"
                annotations.add_problem(summary, position)
        if annotations is None:
            return

        image_name = _get_text(root, "filename") or get_basename(_get_text(root, "path")) or get_stem(path)
        height = parse_number(_get_text(root, "size/height"))
        width = parse_number(_get_text(root, "size/width"))
        record = ImageRecord(
            name=image_name,
            annotation_path=path,
            image_paths=(),
            rows=stack_rows(rows),
            declared_size=round_declared_size(height, width),
            splits=tuple(self._splits_by_xml[path]),
        )
        annotations.records.append(record)

    def _pair_images(self, annotations: Annotations, queries: list[ImageQuery]) -> None:
        """Sets each record's `image_paths` from its query, and reports a `<filename>` that names another image."""
        matches = self._location.image_index.pair_images(queries)
        for record, query, image_paths in zip(annotations.records, queries, matches, strict=True):
            record.image_paths = image_paths
            if not image_paths or not query.stem:
                continue
            stem = casefold_name(query.stem)
            image_name = casefold_name(get_basename(image_paths[0]))
            declared_name = casefold_name(get_basename(normalize_reference(record.name)))
            if declared_name not in (image_name, stem) and stem in (image_name, get_stem(image_name)):
                summary = "Images paired by the XML file's name, which differs from <filename>"
                annotations.add_problem(summary, f"{record.annotation_path}: {record.name}")

    def _finalize_labels(self, annotations: Annotations, provisional_labels: dict[str, int]) -> None:
        """Sets `annotations.classes`, and converts labels from order of first occurrence to indices into them."""
        declared_names = [
            name
            for name in self._read_label_map()
            if name in provisional_labels or name.lower() not in ("", "background")
        ]
        annotations.classes = tuple(dict.fromkeys([*declared_names, *sorted(provisional_labels)]))
        label_by_name = {name: label for label, name in enumerate(annotations.classes)}
        final_labels = np.array([label_by_name[name] for name in provisional_labels])
        for record in annotations.records:
            record.rows[:, LABEL] = final_labels[record.rows[:, LABEL].astype(np.intp)]

    def _read_label_map(self) -> list[str]:
        """Returns the class names in CVAT's `labelmap.txt`, whose lines are `name:color:parts:actions`."""
        path = resolve_path_case(Path(self._location.root, "labelmap.txt"))
        if not Path(path).is_file():
            return []
        lines = [line for _, line in read_lines(path) if not line.startswith("#") and line.count(":") >= 3]
        return [normalize_name(line.strip('"').rsplit(":", 3)[0]) for line in lines]

    def _report_unannotated_images(self, annotations: Annotations) -> None:
        """Records a problem for each image without an XML file in a directory that has annotated images."""
        if annotations.has_fatal_problem or self._location.image_directory:
            return
        annotated_paths = {path for record in annotations.records for path in record.image_paths}
        directories = set(map(get_directory, annotated_paths))
        for path in self._location.image_index.paths:
            if path not in annotated_paths and get_directory(path) in directories:
                annotations.add_problem("Images without an XML file, skipped", path)


def _get_text(element: Element, tag: str) -> str:
    """Returns the stripped text of the child `tag`, or an empty string if the child is missing."""
    return (element.findtext(tag) or "").strip()


def _parse_coordinate(element: Element, tag: str, position: str) -> float:
    text = _get_text(element, tag)
    value = parse_number(text)
    if value is not None:
        return value
    if not text:
        raise InputError(f"{position}: <{tag}> is missing or empty")
    hint = "; write the value with a decimal point and no comma" if "," in text else ""
    raise InputError(f"{position}: <{tag}> is {text[:40]!r}, not a number{hint}")


def _parse_boxes(element: Element, position: str) -> list[tuple[tuple[float, ...], float]]:
    """Returns each continuous `[x, y, width, height]` of an `<object>` and its rotation in degrees, ignoring parts."""
    bndboxes = element.findall("bndbox")
    if bndboxes:
        return [(_parse_bndbox(bndbox, position), _get_rotation(element)) for bndbox in bndboxes]
    boxes = []
    for robndbox in element.findall("robndbox"):  # roLabelImg writes the center, the size and the angle in radians.
        tags = ("cx", "cy", "w", "h", "angle")
        center_x, center_y, width, height, angle = (_parse_coordinate(robndbox, tag, position) for tag in tags)
        box: tuple[float, ...] = (center_x - width / 2, center_y - height / 2, width, height)
        boxes.append((box, math.degrees(angle)))
    if boxes:
        return boxes
    bounds = _parse_polygon_bounds(element)
    return [] if bounds is None else [(bounds, _get_rotation(element))]


def _parse_bndbox(bndbox: Element, position: str) -> tuple[float, ...]:
    """Returns the continuous `[x, y, width, height]` of a `<bndbox>`.

    VOC pixel indices are 1-based and inclusive, so the box starts at `xmin - 1`. A 0 from a 0-based tool stays 0.
    The extra pixel is not added to a stray click (`xmin == xmax`) or an inverted box, so that those remain invalid.
    """
    x1, y1, x2, y2 = (_parse_coordinate(bndbox, tag, position) for tag in ("xmin", "ymin", "xmax", "ymax"))
    if x2 > x1 and y2 > y1:
        x1 = max(x1 - 1, min(x1, 0))
        y1 = max(y1 - 1, min(y1, 0))
    return x1, y1, x2 - x1, y2 - y1


def _parse_polygon_bounds(element: Element) -> tuple[float, ...] | None:
    """Returns the `[x, y, width, height]` of an object's `<polygon>`, or None if that is missing or invalid."""
    coordinates = []
    for child in element.findall("polygon/*"):
        value = parse_number(child.text or "")
        if value is None:
            return None
        coordinates.append(value)
    return compute_polygon_bounds(coordinates) if len(coordinates) >= 4 else None


def _get_rotation(element: Element) -> float:
    """Returns an object's rotation in degrees, from CVAT's `rotation` attribute or else a `<rotation>` child."""
    attributes = element.find("attributes")
    if attributes is not None:
        for attribute in attributes:
            if _get_text(attribute, "name").lower() == "rotation":
                return parse_rotation(_get_text(attribute, "value"))
    return parse_rotation(element.findtext("rotation", "0"))
