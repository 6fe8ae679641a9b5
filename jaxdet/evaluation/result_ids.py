"""Resolving the image and category ids of a results file to the images and classes of a dataset.

Ids are compared as strings, so `42` and `"42"` are the same id.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PureWindowsPath

import numpy as np

from jaxdet.errors import InputError, warn_about_data
from jaxdet.evaluation.columns import GroundTruth, ImageId
from jaxdet.evaluation.interfaces import DatasetLike
from jaxdet.text import casefold_name, format_list, normalize_name

CategoryId = int | str

_MAX_PATH_COMPONENTS = 32
_MAX_CATEGORY_DIGITS = 18


def resolve_image_ids(ids: Sequence[ImageId], file_names: dict[str, str], ground_truth: GroundTruth) -> list[int]:
    """Returns the dataset index of each image id. Either all ids are the dataset's ids, or all are file names.

    Args:
        ids: The distinct image ids of the results.
        file_names: The file name of each id, if the results file lists its images, and otherwise empty.
        ground_truth: The dataset's annotations.
    """
    references = [file_names.get(str(image_id), image_id) for image_id in ids]
    dataset_ids = None if file_names else ground_truth.ids
    matches: list[Sequence[int]] = []
    if dataset_ids:
        indices_by_id = _build_inverted_index([str(image_id)] for image_id in dataset_ids)
        matches = [indices_by_id.get(str(image_id), ()) for image_id in ids]
    if not (matches and all(matches)):
        name_index = _ImageNameIndex(ground_truth.names)
        name_matches = [name_index.find_images(reference) for reference in references]
        if all(name_matches) or not matches:
            matches = name_matches

    unknown_ids = [reference for reference, indices in zip(references, matches, strict=True) if not indices]
    if unknown_ids:
        if dataset_ids:
            examples = f"ids such as {format_list(dataset_ids[:3])}"
        else:
            names = format_list(ground_truth.names[:3])
            examples = f"names such as {names}, which an image_id gives with or without the suffix"
        raise InputError(
            f"{len(unknown_ids):,} of {len(ids):,} image ids are not in the dataset: "
            f"{format_list(unknown_ids, max_count=20)}. "
            f"The dataset's {len(ground_truth.names):,} images have {examples}. Check that the split is correct"
        )
    for image_id, indices in zip(ids, matches, strict=True):
        if len(indices) > 1:
            raise InputError(
                f"image id {image_id!r} matches several images: {ground_truth.format_image_names(np.array(indices))}. "
                "Evaluate one split at a time"
            )
    return [indices[0] for indices in matches]


class _ImageNameIndex:
    """Looks up images by path, file name, stem or number. Numbers match `000012.jpg` and `2007_000012.jpg`."""

    def __init__(self, names: Sequence[str]) -> None:
        # `PureWindowsPath` splits at both slashes and backslashes.
        paths = [PureWindowsPath(normalize_name(name)) for name in names]
        self._by_path = _build_inverted_index([path.as_posix()] for path in paths)
        self._by_name = _build_inverted_index({path.name, path.stem} for path in paths)
        self._by_casefolded_name = _build_inverted_index(
            {casefold_name(path.name), casefold_name(path.stem)} for path in paths
        )
        stems = (path.stem.replace("_", "") for path in paths)
        self._by_number = _build_inverted_index([stem.lstrip("0")] if stem.isdecimal() else [] for stem in stems)

    def find_images(self, image_id: ImageId) -> Sequence[int]:
        """Returns the indices of the images that match `image_id` by the most specific rule that matches any."""
        if isinstance(image_id, int):
            return self._by_number.get(str(image_id).lstrip("0"), ())
        path = PureWindowsPath(normalize_name(image_id))
        full_path = path.as_posix()
        component_counts = range(min(len(path.parts), _MAX_PATH_COMPONENTS), 1, -1)
        trailing_paths = ["/".join(path.parts[-component_count:]) for component_count in component_counts]
        for candidate in (full_path, *trailing_paths):
            if candidate in self._by_path:
                return self._by_path[candidate]
        indices = self._by_name.get(path.name) or self._by_casefolded_name.get(casefold_name(path.name))
        if indices:
            return indices
        number = full_path.lstrip("0")
        return self._by_number.get(number, ()) if number else ()


def _build_inverted_index(keys_per_item: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    """Returns the indices of the items that have each key."""
    indices_by_key = defaultdict(list)
    for index, keys in enumerate(keys_per_item):
        for key in keys:
            indices_by_key[key].append(index)
    return indices_by_key


def resolve_category_ids(
    ids: Sequence[CategoryId],
    category_names: dict[str, str],
    dataset: DatasetLike,
    ground_truth: GroundTruth,
    first_category: int | None,
) -> list[str]:
    """Returns the class name of each category id: the name in the file, the id itself, or the dataset's name for it.

    Args:
        ids: The distinct category ids of the results.
        category_names: The names that the results file gives to its category ids, if any.
        dataset: The dataset, whose optional `category_ids` and `format` are read.
        ground_truth: The dataset's annotations.
        first_category: The id of the dataset's first class, if the user states that the ids enumerate the classes.
    """
    classes = ground_truth.classes
    keys = [str(category_id) for category_id in ids]
    numeric_ids = {int(key) for key in keys if key.isdecimal() and len(key) <= _MAX_CATEGORY_DIGITS}
    is_voc = getattr(dataset, "format", None) == "voc"
    dataset_ids = getattr(dataset, "category_ids", None)
    dataset_names: dict[str, str] = {}
    if dataset_ids:
        id_name_pairs = zip(dataset_ids, classes, strict=True)
        dataset_names = {str(category_id): name for category_id, name in id_name_pairs if category_id is not None}
    result_names = _resolve_result_names(category_names, dataset_names, ground_truth)

    if first_category is not None:
        names_by_key = _enumerate_classes(classes, first_category)
    elif dataset_ids and dataset_names.keys() >= set(keys) and set(result_names.values()).isdisjoint(classes):
        names_by_key = dataset_names
        if result_names:
            warn_about_data(
                f"the class names of the results ({format_list(list(result_names.values()))}) are not in the dataset, "
                "so categories are matched by id"
            )
    elif result_names:
        # If the two agree, the dataset's names also cover the rows that have no `category_name`.
        names_by_key = dataset_names if result_names.items() <= dataset_names.items() else result_names
    elif not numeric_ids or (set(keys) <= set(classes) and (is_voc or keys == ids)):
        # The ids are class names. Names that consist of digits must be JSON strings, except for VOC, which has no ids.
        return ground_truth.resolve_class_names(keys)
    elif dataset_ids:
        first_ids = _get_possible_first_ids(numeric_ids, len(classes))
        if first_ids:
            unknown_ids = [category_id for category_id in ids if str(category_id) not in dataset_names]
            raise InputError(
                f"category ids {format_list(unknown_ids)} are not in the dataset, whose ids are "
                f"{format_list(dataset_ids)}. If they enumerate its classes in order, pass "
                f"--first-category {first_ids[0]}"
            )
        names_by_key = dataset_names
    else:
        names_by_key = _enumerate_classes(classes, _infer_first_id(numeric_ids, classes, is_voc))
    return [names_by_key.get(key, f"category id {key}") for key in keys]


def list_category_numberings(ids: Sequence[CategoryId], classes: list[str]) -> dict[int, list[str]]:
    """Returns the class name of each of `ids`, by the first ids (0, 1) from which they can enumerate `classes`.

    >>> list_category_numberings([2, 1], ["cat", "dog", "eel"])
    {0: ['eel', 'dog'], 1: ['dog', 'cat']}
    """
    keys = [str(category_id) for category_id in ids]
    numberings = {}
    for first_id in (0, 1):
        names_by_key = _enumerate_classes(classes, first_id)
        if names_by_key.keys() >= set(keys):
            numberings[first_id] = [names_by_key[key] for key in keys]
    return numberings


def _resolve_result_names(
    category_names: dict[str, str], dataset_names: dict[str, str], ground_truth: GroundTruth
) -> dict[str, str]:
    """Returns `category_names` with the dataset's spelling of each name."""
    names = []
    for key, name in category_names.items():
        # The dataset reader appends the id to distinguish categories that share a name.
        name_with_id = f"{normalize_name(name)} ({key})"
        names.append(name_with_id if dataset_names.get(key) == name_with_id else name)
    return dict(zip(category_names, ground_truth.resolve_class_names(names), strict=True))


def _enumerate_classes(classes: list[str], first_id: int) -> dict[str, str]:
    return {str(category_id): name for category_id, name in enumerate(classes, first_id)}


def _get_possible_first_ids(numeric_ids: set[int], class_count: int) -> list[int]:
    """Returns those of 0 and 1 from which `class_count` consecutive ids include all `numeric_ids`."""
    return [
        first_id for first_id in (0, 1) if first_id <= min(numeric_ids) and max(numeric_ids) < first_id + class_count
    ]


def _infer_first_id(numeric_ids: set[int], classes: list[str], is_voc: bool) -> int:
    """Returns 0 if the ids are labels, or 1 if they start at 1 as in COCO. VOC defines no ids, so it has no default."""
    first_ids = _get_possible_first_ids(numeric_ids, len(classes))
    if not first_ids or (is_voc and len(first_ids) == 2):
        problem = "could count from 0 or from 1 through" if first_ids else "do not fit"
        raise InputError(
            f"category ids from {min(numeric_ids)} to {max(numeric_ids)} {problem} the dataset's {len(classes)} "
            f"classes ({format_list(classes)}). Pass --first-category 0 or 1, or give each result a category_name"
        )
    first_id = first_ids[0]
    if is_voc or first_id == 1:
        assignments = [f"{category_id} = {name}" for category_id, name in enumerate(classes, first_id)]
        warn_about_data(
            f"the results have no class names, so category ids are read as "
            f"{format_list(assignments, format_value=str)}; pass --first-category {first_id} to confirm"
        )
    return first_id
