"""The COCO reader. A COCO dataset has one JSON file per split."""

from array import array
from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from jaxdet.data.annotations import (
    Annotations,
    ImageRecord,
    compute_polygon_bounds,
    make_class_names_unique,
    parse_rotation,
    round_declared_size,
    stack_rows,
)
from jaxdet.data.formats.discovery import DatasetLocation
from jaxdet.data.formats.pairing import ImageQuery
from jaxdet.data.formats.paths import get_basename, get_directory, get_stem, infer_directory_split
from jaxdet.data.parsers import read_json, read_text_prefix
from jaxdet.data.splits import get_split_sort_key, infer_split, sort_splits
from jaxdet.errors import InputError

CocoId = int | str


class _Image(msgspec.Struct, gc=False):
    id: CocoId
    file_name: str | None = None
    coco_url: object = None
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: CocoId
    category_id: CocoId
    id: object = None
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: int | bool | None = None
    attributes: object = None
    # Segmentations are the bulk of a file, so they are parsed only for an object without a box.
    segmentation: msgspec.Raw = msgspec.Raw(b"null")


class _Category(msgspec.Struct):
    id: CocoId
    name: str | int | None = None
    supercategory: object = None


class _CategoriesOnly(msgspec.Struct, kw_only=True):
    categories: list[_Category] | None = None


class _CocoFile(_CategoriesOnly, kw_only=True):
    images: list[_Image]
    annotations: list[_Annotation] | None = None
    info: object = None


class CocoReader:
    """An `AnnotationReader` for COCO. Classes are joined across files by name."""

    def __init__(self, location: DatasetLocation) -> None:
        self._location = location
        paths = location.coco_files
        if not paths:
            raise InputError(f"{location.path}: the directory contains no COCO .json file")
        name_counts = Counter(map(get_basename, paths))
        split_by_path = {path: self._infer_file_split(path, name_counts) for path in paths}
        self._split_by_path = dict(sorted(split_by_path.items(), key=lambda item: get_split_sort_key(item[1])))
        self.splits = sort_splits(filter(None, split_by_path.values()))

    def read(self, split: str | None, *, require_images: bool) -> Annotations:
        annotations = Annotations("coco")
        selected_paths = [path for path, file_split in self._split_by_path.items() if split in (None, file_split)]
        content_by_path = {path: _parse_file(path, is_selected=path in selected_paths) for path in self._split_by_path}

        # Every file contributes classes, so that all splits have the same ones.
        names_by_path = {}
        label_by_name: dict[str, int] = {}
        for path, content in content_by_path.items():
            names_by_path[path] = _get_class_names(path, content, annotations)
            for name in names_by_path[path].values():
                label_by_name.setdefault(name, len(label_by_name))
        annotations.classes = tuple(label_by_name)

        id_by_name: dict[str, CocoId] = {}
        for path in selected_paths:
            assigned_ids = set(id_by_name.values())
            label_by_id = {}
            for category_id, name in names_by_path[path].items():
                label_by_id[category_id] = label_by_name[name]
                if name not in id_by_name and category_id not in assigned_ids:
                    id_by_name[name] = category_id
            self._add_records(path, content_by_path[path], label_by_id, annotations, require_images=require_images)
        annotations.category_ids = tuple(map(id_by_name.get, annotations.classes))
        return annotations

    def _infer_file_split(self, path: str, name_counts: Counter[str]) -> str | None:
        """Returns the standard split in the file or directory name, or else the name that distinguishes the file."""
        split = infer_split(get_stem(path)) or infer_directory_split(get_directory(path), self._location.root)
        if split:
            return split
        if len(self._location.coco_files) == 1:
            return None
        if name_counts[get_basename(path)] == 1:
            return get_stem(path).removeprefix("instances_")
        return get_basename(get_directory(path))

    def _add_records(
        self,
        path: str,
        content: _CocoFile,
        label_by_id: dict[CocoId, int],
        annotations: Annotations,
        *,
        require_images: bool,
    ) -> None:
        """Appends one record per image in `content` to `annotations`."""
        image_index_by_id = _index_images(path, content.images, annotations)
        if content.annotations is None:
            annotations.add_problem("No `annotations` key, so every image is a background", path)
        objects = content.annotations or []
        annotations.odd_annotation_ids |= _has_zero_or_repeated_id(objects)
        rows, image_indices = _convert_objects_to_rows(
            path, objects, _add_id_aliases(image_index_by_id), _add_id_aliases(label_by_id), annotations
        )
        rows = rows[np.argsort(image_indices, kind="stable")]
        ends = np.bincount(image_indices, minlength=len(content.images)).cumsum().tolist()

        # Label Studio declares the stored size, but its boxes come from a browser, which displays the image upright.
        is_upright = isinstance(content.info, dict) and content.info.get("contributor") == "Label Studio"
        split = self._split_by_path[path]
        splits = (split,) if split else ()
        names = [image.file_name or str(image.coco_url or image.id) for image in content.images]
        matches: Sequence[Sequence[str]] = [()] * len(names)
        # Evaluation needs no pixels. Like pycocotools, it then uses the file's values without checking the images.
        if require_images or self._location.image_directory:
            directory = get_directory(path)
            queries = [ImageQuery(directory, name, split=split) for name in names]
            matches = self._location.image_index.pair_images(queries)
        for image, name, image_paths, start, end in zip(content.images, names, matches, [0, *ends], ends, strict=False):
            size = round_declared_size(image.height, image.width)
            record = ImageRecord(name, path, image_paths, rows[start:end], size, splits, image.id, is_upright)
            annotations.records.append(record)


def _parse_file(path: str, *, is_selected: bool) -> _CocoFile:
    """Parses a COCO file. For an unselected split, parses only the categories if they determine the classes."""
    if read_text_prefix(path).startswith("["):
        raise InputError(
            f"{path}: contains a list, like a detector's results or Label Studio's native JSON. "
            "A COCO dataset is an object with `images`, `annotations` and `categories`"
        )
    if not is_selected:
        categories = read_json(path, _CategoriesOnly).categories
        if categories and _find_parent_category(categories) is None:
            return _CocoFile(categories=categories, images=[])
    return read_json(path, _CocoFile)


def _find_parent_category(categories: Sequence[_Category]) -> _Category | None:
    """Returns the category 0 that Roboflow adds as the supercategory of the actual classes, if present."""
    parent_names = [category.supercategory for category in categories if str(category.id) != "0"]
    for category in categories:
        if str(category.id) == "0" and category.name in parent_names:
            return category
    return None


def _get_class_names(path: str, content: _CocoFile, annotations: Annotations) -> dict[CocoId, str]:
    """Returns the unique class name of each category id, in id order."""
    categories = content.categories or []
    objects = content.annotations or []
    if not categories and objects:
        annotations.add_problem("No `categories`, so the classes are named by their ids", path)
        used_ids = {annotation.category_id for annotation in objects}
        categories = [_Category(category_id, str(category_id)) for category_id in used_ids]

    parent = _find_parent_category(categories)
    if parent is not None and all(str(annotation.category_id) != "0" for annotation in objects):
        categories = [category for category in categories if category is not parent]

    name_by_id: dict[CocoId, str] = {}
    for category in sorted(categories, key=_get_category_sort_key):
        name = "" if category.name is None else str(category.name)
        first_name = name_by_id.setdefault(category.id, name)
        if first_name != name:
            detail = f"{path}: {category.id!r} is both {first_name!r} and {name!r}"
            annotations.add_problem("Repeated category ids", detail, fatal=True)
    return make_class_names_unique(name_by_id, path, annotations)


def _get_category_sort_key(category: _Category) -> tuple[int, str]:
    """Returns a key that orders ids numerically. Comparing length and then text also orders quoted numbers."""
    text = str(category.id)
    if isinstance(category.id, int) and category.id < 0:
        return category.id, text
    return len(text), text


def _index_images(path: str, images: Sequence[_Image], annotations: Annotations) -> dict[CocoId, int]:
    """Returns the index of each image id, and records a problem for each repeated id."""
    index_by_id = {image.id: index for index, image in enumerate(images)}
    if len(index_by_id) < len(images):
        for image_id, count in Counter(image.id for image in images).items():
            if count > 1:
                detail = f"{path}: {count} images have the id {image_id!r}"
                annotations.add_problem("Repeated image ids", detail, fatal=True)
    return index_by_id


def _has_zero_or_repeated_id(objects: Sequence[_Annotation]) -> bool:
    ids = [annotation.id for annotation in objects if isinstance(annotation.id, CocoId)]
    unique_ids = set(ids)
    return 0 in unique_ids or len(unique_ids) < len(ids)


def _add_id_aliases(value_by_id: dict[CocoId, int]) -> dict[CocoId, int]:
    """Returns a copy in which 7 also matches "7" and vice versa. Label Studio and handwritten files mix both."""
    aliases: dict[CocoId, int] = {}
    for key, value in value_by_id.items():
        if isinstance(key, int):
            aliases[str(key)] = value
        elif key.isdecimal() and len(key) < 20:
            aliases[int(key)] = value
    return aliases | value_by_id


def _convert_objects_to_rows(
    path: str,
    objects: Sequence[_Annotation],
    image_index_by_id: dict[CocoId, int],
    label_by_id: dict[CocoId, int],
    annotations: Annotations,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `[N, 10]` rows of the usable `objects` and their `[N]` image indices. Reports the other objects."""
    values = array("d")
    image_indices = []
    for source_index, annotation in enumerate(objects):
        image_index = image_index_by_id.get(annotation.image_id)
        label = label_by_id.get(annotation.category_id)
        box = annotation.bbox or _compute_segmentation_bounds(annotation.segmentation)
        if image_index is not None and label is not None and len(box) == 4:
            attributes = annotation.attributes
            rotation = parse_rotation(attributes.get("rotation", 0)) if isinstance(attributes, dict) else 0
            area = np.nan if annotation.area is None else annotation.area
            values.extend((*box, label, bool(annotation.iscrowd), False, area, rotation, source_index))
            image_indices.append(image_index)
            continue

        position = f"{path}, annotations[{source_index}]"
        if image_index is None:
            detail = f"{position}: image_id {annotation.image_id!r}"
            annotations.add_problem("Annotations of unlisted images", detail, fatal=True)
        elif label is None:
            detail = f"{position}: category_id {annotation.category_id!r}"
            annotations.add_problem("Unlisted categories", detail, fatal=True)
        elif box:
            detail = f"{position}: bbox has {len(box)} values"
            annotations.add_problem("Boxes that are not [x, y, width, height]", detail, fatal=True)
        else:
            annotations.add_problem("Objects without a box, dropped", position)
    return stack_rows(values), np.array(image_indices, np.intp)


def _compute_segmentation_bounds(segmentation: msgspec.Raw) -> tuple[float, ...]:
    """Returns the `[x, y, width, height]` of a polygon segmentation, or `()` for any other value, such as an RLE."""
    try:
        polygons = msgspec.json.decode(segmentation, type=list[list[float]], strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return ()
    coordinates = [value for polygon in polygons for value in polygon]
    return compute_polygon_bounds(coordinates) if len(coordinates) >= 4 else ()
