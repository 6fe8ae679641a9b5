"""Reads the class names and splits of a YOLO dataset from `data.yaml`, Darknet's `obj.data`, or plain lists."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from jaxdet.data.annotations import Annotations, make_class_names_unique
from jaxdet.data.formats.class_lists import read_class_list
from jaxdet.data.formats.discovery import DatasetLocation, has_yolo_rows, is_image_list, is_names_file, is_yolo_config
from jaxdet.data.formats.paths import (
    IMAGE_DIRECTORY_NAMES,
    are_relative_to_working_directory,
    get_directory,
    get_label_directory,
    get_stem,
    get_suffix,
    resolve_path_case,
)
from jaxdet.data.parsers import YamlValue, read_json, read_lines, read_yaml
from jaxdet.data.splits import infer_split, is_split_name, normalize_split_name
from jaxdet.errors import InputError
from jaxdet.text import normalize_name

MAX_CLASSES = 100_000
MAX_SPLIT_PATHS = 10_000

_MAX_PATH_LENGTH = 4096
_MAX_TAIL_COMPONENTS = 16
_RESERVED_KEYS = ("path", "names", "nc", "download", "kpt_shape", "flip_idx", "classes", "backup", "results", "eval")
_NULL_VALUES = ("", "~", "null", "None")
_YAML_SUFFIXES = (".yaml", ".yml")
_CONVENTIONAL_CONFIG_STEMS = ("data", "dataset", "obj")

type ClassNames = dict[int, str]  # The name of each class id.


@dataclass
class YoloConfig:
    """The class names and splits that a YOLO dataset declares.

    Attributes:
        path: The `data.yaml` or `obj.data` file, if any.
        names: The name of each class id, if `data.yaml` lists the names.
        names_path: The class names file that the configuration refers to or that the user passed, if any.
        class_count: The value of `nc`, if any.
        keypoint_value_count: The number of values that follow the box in a row of a pose dataset. It is 0 if
            `data.yaml` has no `kpt_shape`, and None without a configuration file.
        paths_by_split: The image directories and list files of each split.
        missing_paths: For each configured path that does not exist, its split and a description for messages.
    """

    path: str | None = None
    names: ClassNames | None = None
    names_path: str | None = None
    class_count: int | None = None
    keypoint_value_count: int | None = None
    paths_by_split: dict[str, list[str]] = field(default_factory=dict)
    missing_paths: list[tuple[str, str]] = field(default_factory=list)


def read_yolo_config(location: DatasetLocation) -> YoloConfig:
    """Reads the configuration file, if any. If that defines no splits, lists such as `train.txt` define them."""
    config = YoloConfig(path=_find_config_file(location))
    if location.is_file and is_names_file(location.path):
        config.names_path = location.path
    if config.path is not None:
        values = _read_config_values(config.path)
        _parse_class_names(values, config, config.path)
        config.keypoint_value_count = _count_keypoint_values(values.get("kpt_shape"))
        # The splits of a configuration in an ancestor directory cover more data than the user requested.
        if get_directory(config.path).startswith(location.directory):
            _parse_splits(values, config, config.path)

    if location.is_file and get_suffix(location.path) == ".txt" and not is_names_file(location.path):
        if not is_image_list(location.path):
            raise InputError(f"{location.path}: one image's labels; pass the dataset directory or its data.yaml")
        config.paths_by_split = {normalize_split_name(get_stem(location.path)): [location.path]}
    elif not config.paths_by_split:
        for path in location.files:
            if get_suffix(path) == ".txt" and is_split_name(get_stem(path)) and is_image_list(path):
                config.paths_by_split.setdefault(normalize_split_name(get_stem(path)), []).append(path)
    return config


def find_class_names(
    directories: Iterable[str], location: DatasetLocation, config: YoloConfig, annotations: Annotations
) -> dict[str, ClassNames | None]:
    """Returns the class names of each label directory: from `config`, or else the nearest names file, or else None."""
    if config.names is not None:
        return dict.fromkeys(directories, make_class_names_unique(config.names, str(config.path), annotations))
    if config.names_path is not None:
        return dict.fromkeys(directories, _read_names_file(config.names_path, annotations))

    @cache
    def read_directory_names(directory: Path) -> ClassNames | None:
        paths = [path for path in _list_visible_files(directory) if is_names_file(path) and not has_yolo_rows(path)]
        candidates = [_read_names_file(path, annotations) for path in paths]
        if any(names != candidates[0] for names in candidates):
            raise InputError(f"{' and '.join(paths)} list different classes; pass the correct file as the dataset path")
        return candidates[0] if candidates else None

    def find_nearest_names(directory: str) -> ClassNames | None:
        candidates = map(read_directory_names, _list_search_directories(directory, location))
        return next(filter(None, candidates), None)

    names_by_directory = {directory: find_nearest_names(directory) for directory in directories}
    # If all names files agree, they apply everywhere: a single `labels/train/classes.txt` also covers `labels/val`.
    if None in names_by_directory.values():
        all_names = [read_directory_names(Path(path).parent) for path in location.files if is_names_file(path)]
        if all_names and all(names == all_names[0] for names in all_names):
            return {directory: names or all_names[0] for directory, names in names_by_directory.items()}
    return names_by_directory


def _list_search_directories(directory: str, location: DatasetLocation) -> list[Path]:
    """Returns `directory` and its ancestors up to the dataset root, and the root's parent if the root is one split.

    A directory outside the dataset is searched up to the parent of its `labels` component, before the dataset root.
    """
    root = Path(location.root)
    is_split_root = infer_split(root.name) or root.name.startswith("obj")
    top_directory = root.parent if is_split_root else root
    candidates = (Path(directory), *Path(directory).parents)
    if candidates[0].is_relative_to(top_directory):
        return [candidate for candidate in candidates if candidate.is_relative_to(top_directory)]
    label_depth = next((depth for depth, path in enumerate(candidates) if path.name.lower() == "labels"), -1)
    return [*candidates[: label_depth + 2], root]


def _list_visible_files(directory: Path) -> list[str]:
    """Returns the sorted non-hidden files, or none if `directory` is unreadable, as an ancestor of a dataset may be."""
    return sorted(str(path) for path in directory.glob("[!.]*") if path.is_file())


def _find_config_file(location: DatasetLocation) -> str | None:
    """Returns the configuration file that the user passed, or else the shallowest one, preferring standard names."""
    if location.is_file and get_suffix(location.path) in (*_YAML_SUFFIXES, ".data"):
        return location.path
    candidates = location.yolo_config_files or location.find_files(".data") or _find_ancestor_configs(location)
    if not candidates:
        return None
    min_depth = min(path.count(os.sep) for path in candidates)
    candidates = [path for path in candidates if path.count(os.sep) == min_depth]
    candidates = [path for path in candidates if get_stem(path).lower() in _CONVENTIONAL_CONFIG_STEMS] or candidates
    if len(candidates) > 1:
        raise InputError(f"{location.path} contains several YOLO configurations; pass one of {', '.join(candidates)}")
    return candidates[0]


def _find_ancestor_configs(location: DatasetLocation) -> list[str]:
    paths = []
    for directory in _list_search_directories(location.directory, location)[1:]:
        paths += _list_visible_files(directory)
    return [path for path in paths if get_suffix(path) in _YAML_SUFFIXES and is_yolo_config(path)]


def _read_config_values(path: str) -> dict[str, YamlValue]:
    """Returns the top-level mapping of a YAML or Darknet configuration, with reserved keys in lowercase."""
    values = _read_darknet_config(path) if get_suffix(path) == ".data" else read_yaml(path)
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected keys such as `names`, `train` and `val`")
    return {key.lower() if key.lower() in _RESERVED_KEYS else key: value for key, value in values.items()}


def _read_darknet_config(path: str) -> dict[str, YamlValue]:
    values: dict[str, YamlValue] = {}
    for _, line in read_lines(path):
        if not line.startswith("#"):
            assignment = line.partition(" #")[0]
            key, _separator, value = assignment.partition("=")
            values[key.strip()] = value.strip().strip("\"'")
    return values


def _parse_class_names(values: dict[str, YamlValue], config: YoloConfig, config_path: str) -> None:
    """Sets `config.names` or `config.names_path` from the `names` key, and `config.class_count` from `nc`."""
    config.class_count = _parse_unsigned_int(values.get("nc"))
    if (config.class_count or 0) > MAX_CLASSES:
        raise InputError(f"{config_path}: `nc` is {config.class_count}, past the limit of {MAX_CLASSES:,} classes")
    names = values.get("names")
    if not names or names in _NULL_VALUES:
        return
    if isinstance(names, str):
        config.names_path = _resolve_config_path(names, "", config_path)
        if config.names_path is None:
            raise InputError(
                f"{config_path}: `names` is {names[:80]!r}, which is neither a list nor a file that exists"
            )
        return

    pairs = []
    for key, name in names.items() if isinstance(names, dict) else enumerate(names):
        class_id = _parse_unsigned_int(str(key))
        if class_id is None or not isinstance(name, str):
            raise InputError(f"{config_path}: `names` must be a list of names, or map the numbers 0, 1, ... to names")
        pairs.append((class_id, name))
    config.names = dict(sorted(pairs))
    if config.class_count not in (None, len(config.names)):
        raise InputError(f"{config_path}: `nc` is {config.class_count}, but `names` has {len(config.names)}")


def _count_keypoint_values(keypoint_shape: YamlValue | None) -> int:
    """Returns the product of a `kpt_shape` of `[keypoints, values per keypoint]`, or 0 for any other value."""
    if not isinstance(keypoint_shape, list) or len(keypoint_shape) != 2:
        return 0
    keypoint_count, values_per_keypoint = (_parse_unsigned_int(value) or 0 for value in keypoint_shape)
    return keypoint_count * values_per_keypoint


def _parse_unsigned_int(value: object) -> int | None:
    """Parses a string of at most nine digits. Returns None for any other value."""
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 10 else None


def _parse_splits(values: dict[str, YamlValue], config: YoloConfig, config_path: str) -> None:
    """Fills `config.paths_by_split` and `config.missing_paths`.

    Any unreserved key may be a split, because CVAT writes user-defined subset names.
    """
    entries = []
    for key, value in values.items():
        if key not in _RESERVED_KEYS:
            items = value if isinstance(value, list) else [value]
            entries += [(key, item) for item in items if isinstance(item, str) and item not in _NULL_VALUES]
    if len(entries) > MAX_SPLIT_PATHS:
        raise InputError(
            f"{config_path}: has more than the limit of {MAX_SPLIT_PATHS:,} paths; list the images in a file"
        )

    path_value = values.get("path")
    base_path = path_value if isinstance(path_value, str) else ""
    entries = [(key, entry) for key, entry in entries if is_split_name(key) or _refers_to_images(entry)]
    paths = _resolve_split_paths([entry for _, entry in entries], base_path, config_path)
    for (key, entry), path in zip(entries, paths, strict=True):
        if path is not None:
            config.paths_by_split.setdefault(normalize_split_name(key), []).append(path)
        elif is_split_name(key):
            config.missing_paths.append((normalize_split_name(key), f"{config_path}: {key}: {entry[:200]}"))


def _refers_to_images(entry: str) -> bool:
    return (get_suffix(entry) == ".txt" or "images" in entry.lower()) and not is_names_file(entry)


def _resolve_split_paths(entries: list[str], base_path: str, config_path: str) -> list[str | None]:
    """Resolves `entries` relative to the configuration file, or else relative to the working directory.

    The working directory applies only if the configuration was evidently written for it, because it may contain another
    dataset with the same layout. Ultralytics also looks for `path` in a `datasets` directory.
    """
    paths = [_resolve_config_path(entry, base_path, config_path) for entry in entries]
    base_path = base_path[:_MAX_PATH_LENGTH]
    joined_paths = [str(Path(base_path.replace("\\", "/"), entry.replace("\\", "/"))) for entry in entries]
    prefers_working_directory = are_relative_to_working_directory(joined_paths, get_directory(config_path))
    names_directory = Path(base_path).name not in ("", "..")
    if any(paths) and not prefers_working_directory and not names_directory:
        return paths
    for index, joined_path in enumerate(joined_paths):
        if prefers_working_directory or paths[index] is None:
            candidates = [Path.cwd() / joined_path, Path.cwd() / "datasets" / joined_path]
            paths[index] = _find_existing_path(candidates) or paths[index]
    return paths


def _resolve_config_path(entry: str, base_path: str, config_path: str) -> str | None:
    """Resolves a path from a configuration that may have been written on another machine.

    Args:
        entry: The path to resolve. It is tried as written, and then by its trailing components, longest first,
            relative to the directory of `config_path`.
        base_path: The value of the configuration's `path` key, or an empty string.
        config_path: The configuration file.

    Returns:
        The first candidate that exists or whose label directory exists, or None.
    """
    config_directory = Path(config_path).parent
    entry = entry.replace("\\", "/")
    base_path = base_path[:_MAX_PATH_LENGTH].replace("\\", "/")
    candidates = [config_directory / base_path / entry, config_directory / entry]
    if Path(base_path).is_absolute():  # The `path` of a copied dataset still refers to the original.
        candidates.reverse()

    components = [component for component in f"{base_path}/{entry}".split("/") if component not in ("", ".", "..")]
    components = components[-_MAX_TAIL_COMPONENTS:]
    tails = [components[start:] for start in range(len(components))]
    if any(map(is_split_name, components[-2:])):  # `test/images` must not resolve to `images`.
        tails = [tail for tail in tails if len(tail) > 1 or tail[0].lower() not in IMAGE_DIRECTORY_NAMES]
    candidates += [config_directory.joinpath(*tail) for tail in tails]
    return _find_existing_path(candidates)


def _find_existing_path(candidates: Iterable[Path]) -> str | None:
    """Returns the first of `candidates` that exists or whose label directory exists, or None."""
    for candidate in candidates:
        path = resolve_path_case(os.path.normpath(candidate))
        if os.path.exists(path) or os.path.isdir(get_label_directory(path)):  # noqa: PTH110, PTH112
            return path
    return None


def _read_names_file(path: str, annotations: Annotations) -> ClassNames:
    """Reads a file with one class name per line."""
    names, problems = read_class_list(path)
    annotations.problems += problems
    name_by_id = _read_label_studio_ids(path, names)
    if name_by_id is None:
        name_by_id = dict(enumerate(names))
    return make_class_names_unique(name_by_id, path, annotations)


def _read_label_studio_ids(names_path: str, names: list[str]) -> ClassNames | None:
    """Returns the classes in the `notes.json` next to `names_path`, or None unless that file lists exactly `names`.

    Label Studio's rows use the ids in `notes.json`, which differ from line indices if the project sets custom ids.
    """
    notes_path = resolve_path_case(Path(names_path).with_name("notes.json"))
    notes = read_json(notes_path) if Path(notes_path).is_file() else None
    categories = notes.get("categories") if isinstance(notes, dict) else None
    if not isinstance(categories, list):
        return None
    name_by_id = {}
    for category in categories:
        if not isinstance(category, dict):
            return None
        class_id = _parse_unsigned_int(str(category.get("id")))
        name_by_id[class_id] = str(category.get("name"))
    if list(map(normalize_name, name_by_id.values())) != list(map(normalize_name, names)):
        return None
    return dict(sorted((class_id, name) for class_id, name in name_by_id.items() if class_id is not None))
