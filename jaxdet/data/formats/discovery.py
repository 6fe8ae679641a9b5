"""Determines the root directory, the files and the format of the dataset at a user-supplied path."""

from __future__ import annotations

import mmap
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxdet.data.formats.file_index import walk_files
from jaxdet.data.formats.pairing import ImageIndex
from jaxdet.data.formats.paths import (
    IMAGE_DIRECTORY_NAMES,
    LABEL_DIRECTORY_NAMES,
    get_basename,
    get_directory,
    get_suffix,
    resolve_path_case,
)
from jaxdet.data.parsers import MAX_JSON_BYTES, PathLike, read_text_prefix
from jaxdet.data.splits import infer_split, is_split_name
from jaxdet.errors import InputError

_FORMAT_BY_SUFFIX = {
    ".xml": "voc",
    ".json": "coco",
    **dict.fromkeys((".yaml", ".yml", ".data", ".names", ".txt"), "yolo"),
}
_VOC_TAG_PATTERN = re.compile(r"<(\w+:)?(annotation|bndbox)\b", re.IGNORECASE)
# A class id and four more numbers at the start of a line.
_YOLO_ROW_PATTERN = re.compile(
    r"(?:^|\r)[ \t]*\d[\d.e+]*+([ \t\xa0,;]++[-+.\d][-+.\de]*+){4}", re.IGNORECASE | re.MULTILINE
)
_YOLO_CONFIG_KEY_PATTERN = re.compile(r"\b(names|nc)[\"']?\s*:", re.IGNORECASE)
_CLASS_NAMES_FILES = ("classes.txt", "labels.txt", "names.txt", "class_names.txt")
_COCO_KEYS = ('"images"', '"file_name"', '"annotations"', '"categories"')
_MIN_COCO_KEY_COUNT = 2
_OTHER_COCO_TASK_PREFIXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")


@dataclass
class DatasetLocation:
    """The location of a dataset on disk. All paths are absolute.

    Attributes:
        path: The file or directory that the user passed.
        directory: `path` if it is a directory, else its parent.
        root: The dataset's top directory: the parent of `annotations/` or `labels/` if `directory` is such a directory
            or one of its splits, else `directory`.
        image_directory: The image directory that the user passed, if any.
    """

    path: str
    directory: str
    root: str
    image_directory: str | None

    @classmethod
    def from_path(cls, path: PathLike, images: PathLike | None = None) -> DatasetLocation:
        """Returns the location for the `path` and `images` arguments of `read_dataset`, which must exist."""
        absolute_path = _make_absolute(path)
        if not absolute_path.exists():
            raise InputError(f"{path}: no such file or directory")
        if images is not None and not _make_absolute(images).is_dir():
            raise InputError(f"{images}: no such image directory")
        directory = absolute_path if absolute_path.is_dir() else absolute_path.parent
        image_directory = None if images is None else str(_make_absolute(images))
        return cls(str(absolute_path), str(directory), str(_find_root(directory)), image_directory)

    @property
    def is_file(self) -> bool:
        return self.path != self.directory

    @cached_property
    def files(self) -> list[str]:
        """All files below `directory`."""
        # A single annotation file may share its directory with other users' unreadable subdirectories.
        is_annotation_file = self.is_file and get_suffix(self.path) in (".json", ".xml")
        return walk_files(self.directory, ignore_permission_errors=is_annotation_file)

    @cached_property
    def image_index(self) -> ImageIndex:
        """The images in `image_directory`, or else in the dataset, or else in an `images` sibling of `root`."""
        if self.image_directory is not None:
            return ImageIndex(walk_files(self.image_directory), self.image_directory, self.root, is_explicit=True)
        index = ImageIndex(self.files, self.root, self.root)
        if not index.paths and self.root != self.directory:
            index = ImageIndex(walk_files(self.root), self.root, self.root)
        if not index.paths:
            for name in IMAGE_DIRECTORY_NAMES:
                sibling = resolve_path_case(Path(self.root).parent / name)
                if Path(sibling).is_dir():
                    return ImageIndex(walk_files(sibling), sibling, self.root)
        return index

    @cached_property
    def coco_files(self) -> list[str]:
        """The COCO detection files. Caption, keypoint and similar files next to an `instances_*.json` are excluded."""
        if self.is_file:
            return [self.path]
        name_by_path = {path: get_basename(path).lower() for path in self.find_files(".json")}
        instance_directories = {
            get_directory(path) for path, name in name_by_path.items() if name.startswith("instances_")
        }
        coco_files = []
        for path, name in name_by_path.items():
            is_other_task = name.startswith(_OTHER_COCO_TASK_PREFIXES) and get_directory(path) in instance_directories
            if not is_other_task and _is_coco_file(path):
                coco_files.append(path)
        return coco_files

    @cached_property
    def yolo_config_files(self) -> list[str]:
        """The YOLO configuration files: `data.yaml` and any other YAML file with its keys."""
        return [path for path in self.find_files(".yaml", ".yml") if path == self.path or is_yolo_config(path)]

    def find_files(self, *suffixes: str) -> list[str]:
        """Returns `[path]` if `path` is a file with one of `suffixes`, or else all such files below `directory`."""
        if self.is_file and get_suffix(self.path) in suffixes:
            return [self.path]
        return [path for path in self.files if get_suffix(path) in suffixes]

    def detect_format(self) -> str:
        """Returns "voc", "coco" or "yolo", from the suffix of a file or the contents of a directory."""
        return self._detect_file_format() if self.is_file else self._detect_directory_format()

    def _detect_file_format(self) -> str:
        if "imagesets" in Path(self.directory.lower()).parts[-2:]:
            raise InputError(f"{self.path}: lists a split; pass the dataset directory, and select the split by name")
        suffix = get_suffix(self.path)
        if suffix not in _FORMAT_BY_SUFFIX:
            raise InputError(
                f"{self.path}: not an annotation file. Pass a COCO .json, a YOLO data.yaml, a VOC .xml, "
                "or the dataset directory (unpack an archive first)"
            )
        return _FORMAT_BY_SUFFIX[suffix]

    def _detect_directory_format(self) -> str:
        xml_files = self.find_files(".xml")
        text_files = self.find_files(".txt")
        voc_file = next(filter(_is_voc_file, xml_files), None)
        yolo_file = next(filter(has_yolo_rows, text_files), None)
        path_by_format = {}
        if voc_file:
            path_by_format["voc"] = get_directory(voc_file)
        if self.coco_files:
            path_by_format["coco"] = self.coco_files[0]
        if yolo_file:
            path_by_format["yolo"] = get_directory(yolo_file)
        if len(path_by_format) > 1:
            listing = "; ".join(f"{format} in {path}" for format, path in path_by_format.items())
            raise InputError(f"{self.path} contains several formats: {listing}. Pass one of these paths, or the format")
        if path_by_format:
            return next(iter(path_by_format))

        # No content was recognized. The most likely reader will report the errors, or return only background images.
        has_yolo_layout = any(is_names_file(path) or is_label_directory(get_directory(path)) for path in text_files)
        if self.yolo_config_files or has_yolo_layout:
            return "yolo"
        if xml_files:
            return "voc"
        hints = "".join(f"; {path} is not a COCO dataset" for path in self.find_files(".json")[:3])
        raise InputError(f"{self.path}: contains no annotations (VOC .xml, COCO .json or YOLO .txt){hints}")


def is_label_directory(directory: str) -> bool:
    """Returns whether `directory` is named `labels`, or is a split's subdirectory of such a directory."""
    if is_split_name(get_basename(directory)):
        directory = get_directory(directory)
    return get_basename(directory).lower() == "labels"


def has_yolo_rows(path: str) -> bool:
    """Returns whether the beginning of a text file contains a YOLO label row."""
    return _YOLO_ROW_PATTERN.search(read_text_prefix(path)) is not None


def is_image_list(path: str) -> bool:
    """Returns whether a file such as `test.txt` lists images, as opposed to being the label file of `test.jpg`."""
    return bool(read_text_prefix(path)) and not has_yolo_rows(path) and not is_label_directory(get_directory(path))


def is_yolo_config(path: str) -> bool:
    """Returns whether the first 64 KiB of a YAML file contain a `names` or `nc` key."""
    return _YOLO_CONFIG_KEY_PATTERN.search(read_text_prefix(path, 2**16)) is not None


def is_names_file(path: str) -> bool:
    """Returns whether `path` has a conventional name for a list of class names."""
    name = get_basename(path).lower()
    return name in _CLASS_NAMES_FILES or name.endswith((".names", ".labels"))


def _is_voc_file(path: str) -> bool:
    return _VOC_TAG_PATTERN.search(read_text_prefix(path)) is not None


def _is_coco_file(path: str) -> bool:
    """Returns whether a JSON file appears to be COCO. Corrupt COCO files qualify, so that the reader reports them."""
    prefix = read_text_prefix(path)
    if not prefix:
        name = get_basename(path)
        return bool(infer_split(name) or re.search("coco|instances|annotations", name.lower()))
    if prefix.startswith("["):
        return False
    if sum(key in prefix for key in _COCO_KEYS) >= _MIN_COCO_KEY_COUNT or Path(path).stat().st_size > MAX_JSON_BYTES:
        return True
    with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for encoding in ("utf-8", "utf-16le"):
            key_count = sum(content.find(key.encode(encoding)) >= 0 for key in _COCO_KEYS)
            if key_count >= _MIN_COCO_KEY_COUNT:
                return True
    return False


def _find_root(directory: Path) -> Path:
    if directory.name.lower() in LABEL_DIRECTORY_NAMES:
        return directory.parent
    # A dataset may itself be stored in a directory named "labels", so only a split directory ascends two levels.
    if is_split_name(directory.name) and directory.parent.name.lower() in LABEL_DIRECTORY_NAMES:
        return directory.parent.parent
    return directory


def _make_absolute(path: PathLike) -> Path:
    """Resolves `~` and `..` but not symlinks, so that images and labels are searched for next to the link."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
