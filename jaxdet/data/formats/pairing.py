"""Pairs annotations with image files. `ImageIndex.pair_images` does this for every format."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from jaxdet.data.formats.file_index import is_image_file
from jaxdet.data.formats.paths import (
    DirectoryKey,
    get_basename,
    get_directory,
    get_directory_key,
    get_label_directory,
    get_stem,
    infer_directory_split,
    is_inside_directory,
)
from jaxdet.data.splits import infer_split
from jaxdet.text import casefold_name

_MASK_DIRECTORY_NAMES = ("segmentationclass", "segmentationobject")
_UPLOAD_PREFIX_PATTERN = re.compile("[0-9a-f]{8}(-|__)")  # Label Studio prepends this to the name of each file.

# A name that more images share is also indexed by directory key. That bounds the search when, for example, each of
# a thousand sequences has a 0001.jpg.
_MAX_LINEAR_SEARCH_COUNT = 8

type _PathTable = dict[str | tuple[str, DirectoryKey], list[str]]


class ImageQuery(NamedTuple):
    """The information that an annotation has about its image.

    Attributes:
        directory: The directory that `reference` is relative to, usually that of the annotation file.
        reference: The image's file name, path or URL, possibly written on another machine, or an empty string.
        stem: The annotation file's stem if that file describes one image, or else an empty string.
        split: The annotation's split. It applies if `directory` names none.
    """

    directory: str
    reference: str = ""
    stem: str = ""
    split: str | None = None


class ImageIndex:
    """An index of the image files below a directory, by case-folded name and stem.

    Args:
        files: The files to index. Non-image files and VOC segmentation masks are ignored.
        root: The directory that contains `files`.
        annotation_root: The directory that contains the annotations.
        is_explicit: Whether the user passed `root` as the image directory. Its images then take precedence over the
            paths in the annotations.
    """

    def __init__(self, files: Iterable[str], root: str, annotation_root: str, *, is_explicit: bool = False) -> None:
        self._is_explicit = is_explicit
        self._get_label_directory = cache(get_label_directory)
        self.root = root
        self.annotation_root = annotation_root
        self.paths = [path for path in files if is_image_file(path)]
        directories = {get_directory(path) for path in self.paths}
        mask_directories = {path for path in directories if get_basename(path).lower() in _MASK_DIRECTORY_NAMES}
        if mask_directories:
            self.paths = [path for path in self.paths if get_directory(path) not in mask_directories]
        self._directory_count = len(directories)
        self._splits = {infer_directory_split(directory, root) for directory in directories - mask_directories}
        self._paths_by_name = self._build_table(get_basename)
        self._paths_by_stem = self._build_table(get_stem)

    def pair_images(self, queries: Sequence[ImageQuery]) -> list[list[str]]:
        """Returns the images that match each query: one for a match, none if missing, several if ambiguous.

        The rules, in order of precedence:

        1. The image with the annotation file's stem. Renaming both files makes the reference stale.
        2. The referenced path, if it exists.
        3. The image with the referenced name.
        4. The image whose name lacks Label Studio's upload prefix, unless another annotation matches it.

        Directories and splits select among the images of one name. The queries are resolved together, because the other
        annotations show whether an image of the same name in another directory is a different image.
        """
        matches = self._reject_homonyms(queries, [self._find_images(query) for query in queries])
        if all(matches):
            return matches
        paired_paths = {path for paths in matches for path in paths}
        for index, query in enumerate(queries):
            if not matches[index]:
                matches[index] = [path for path in self._find_original_uploads(query) if path not in paired_paths]
        return matches

    def get_split(self, image_path: str) -> str | None:
        """Returns the split that the directory of `image_path` names, if any."""
        return infer_directory_split(get_directory(image_path), self.root)

    def _find_images(self, query: ImageQuery) -> list[str]:
        matches = self._find_by_reference(query) if query.reference else []
        if not query.stem:
            return matches
        key = casefold_name(query.stem)
        if matches and casefold_name(get_stem(matches[0])) == key:
            return matches
        table = self._paths_by_stem if key in self._paths_by_stem else self._paths_by_name
        return self._search_table(table, key, query.stem, query.directory, query.split) or matches

    def _find_by_reference(self, query: ImageQuery) -> list[str]:
        reference = normalize_reference(query.reference)
        name = casefold_name(get_basename(reference))
        context = (reference, query.directory, query.split)
        matches = (
            self._search_table(self._paths_by_name, name, *context)
            or self._search_table(self._paths_by_name, casefold_name(unquote(name)), *context)
            or self._search_table(self._paths_by_stem, name, *context)
        )
        if self._is_explicit and (matches or not is_inside_directory(query.directory + os.sep, self.root)):
            return matches
        if matches and (matches == [reference] or not _may_leave_directory(reference)):
            return matches

        for directory in (query.directory,) if matches else (query.directory, self.root):
            literal_path = os.path.normpath(os.path.join(directory, reference))  # noqa: PTH118
            if os.path.isfile(literal_path):  # noqa: PTH113
                # Prefer the indexed spelling of a path that leads into the dataset through a symlink.
                return [path for path in matches if _is_same_entry(path, literal_path)][:1] or [literal_path]
        return matches

    def _find_original_uploads(self, query: ImageQuery) -> list[str]:
        reference = normalize_reference(query.reference)
        for stem in (query.stem, get_stem(reference)):
            prefix = _UPLOAD_PREFIX_PATTERN.match(stem)
            if prefix:
                original_stem = unquote(stem[prefix.end() :])
                key = casefold_name(_sanitize_upload_name(original_stem))
                original_name = get_basename(reference)[prefix.end() :] or original_stem
                return self._search_table(self._paths_by_upload_stem, key, original_name, query.directory, query.split)
        return []

    def _reject_homonyms(self, queries: Sequence[ImageQuery], matches: list[list[str]]) -> list[list[str]]:
        """Removes the matches that belong to another directory: `b/0001.jpg` must not replace a missing `a/0001.jpg`.

        A match outside the expected directories is kept if no other annotation confirms the directory layout.
        """
        if self._directory_count < 2:
            return matches
        confirmed_keys = set()
        displaced_matches = []
        for index, (query, paths) in enumerate(zip(queries, matches, strict=True)):
            reference_directory = normalize_reference(query.reference).rpartition("/")[0]
            if len(paths) != 1 or _may_leave_directory(f"{reference_directory}/" if reference_directory else ""):
                continue
            expected_keys = _list_expected_keys(query.directory, self.annotation_root, reference_directory, query.split)
            key = self._get_directory_key(paths[0])
            base_key = get_directory_key(query.directory, self.annotation_root)
            if key in expected_keys or (query.stem and key == base_key):
                confirmed_keys.add(key)
            elif not any(_has_key_prefix(key, expected_key) for expected_key in expected_keys):
                # A per-image annotation file also must not take an image from a sibling that has its own annotations.
                is_sibling = query.stem and not _has_key_prefix(base_key, key) and not _has_key_prefix(key, base_key)
                displaced_matches.append((index, (*expected_keys, key) if is_sibling else expected_keys))
        rejected_indices = {index for index, keys in displaced_matches if not confirmed_keys.isdisjoint(keys)}
        return [[] if index in rejected_indices else paths for index, paths in enumerate(matches)]

    @cached_property
    def _paths_by_upload_stem(self) -> _PathTable:
        return self._build_table(lambda path: _sanitize_upload_name(get_stem(path)))

    def _get_directory_key(self, image_path: str) -> DirectoryKey:
        return get_directory_key(get_directory(image_path), self.root)

    def _build_table(self, get_name: Callable[[str], str]) -> _PathTable:
        paths_by_name = defaultdict(list)
        for path in self.paths:
            paths_by_name[casefold_name(get_name(path))].append(path)
        table: _PathTable = {}
        for name, paths in paths_by_name.items():
            table[name] = paths
            if len(paths) > _MAX_LINEAR_SEARCH_COUNT:
                for path in paths:
                    table.setdefault((name, self._get_directory_key(path)), []).append(path)
        return table

    def _search_table(
        self, table: _PathTable, key: str, reference: str, base_directory: str, split: str | None
    ) -> list[str]:
        """Returns the images in `table[key]` that best match the directories and the split of `reference`."""
        candidates = table.get(key)
        if not candidates:
            return []
        if len(candidates) == 1 and len(self._splits) == 1:  # No other split can have the expected image.
            return candidates
        reference_key = get_directory_key(reference.rpartition("/")[0])
        expected_key = get_directory_key(base_directory, self.annotation_root) + reference_key
        split = infer_directory_split(base_directory, self.annotation_root) or split

        if len(candidates) > _MAX_LINEAR_SEARCH_COUNT:
            candidates = _look_up_key_suffixes(table, key, expected_key, split) or candidates
        # If val/1.jpg is missing, train/1.jpg must not replace it: that is a different image.
        if split is not None and split in self._splits:
            allowed_splits = (split, None, *map(infer_split, reference_key))
            candidates = [path for path in candidates if self.get_split(path) in allowed_splits]
        if len(candidates) < 2:
            return candidates
        return self._disambiguate_candidates(candidates, reference, base_directory, split, expected_key)

    def _disambiguate_candidates(
        self, candidates: list[str], reference: str, base_directory: str, split: str | None, expected_key: DirectoryKey
    ) -> list[str]:
        """Filters `candidates` by criteria of decreasing priority until one remains. Skips criteria that none meets."""
        reference_directory, _, reference_name = reference.rpartition("/")
        is_relative = not reference.startswith("/") and ":" not in reference_directory
        path_from_base = os.path.normpath(f"{base_directory}/{reference}")
        path_from_root = os.path.normpath(f"{self.root}/{reference}")
        exact_keys = (expected_key, (split, *get_directory_key(reference_directory)))
        criteria: tuple[Callable[[str], bool], ...] = (
            lambda path: path == reference or (is_relative and path == path_from_base),
            lambda path: is_relative and bool(reference_directory) and path == path_from_root,
            lambda path: not reference_directory and self._get_label_directory(get_directory(path)) == base_directory,
            lambda path: split is not None and self.get_split(path) == split,
            lambda path: is_relative and self._get_directory_key(path) in exact_keys,
            lambda path: _has_key_suffix(expected_key, self._get_directory_key(path)),
            lambda path: reference_name in (get_basename(path), get_stem(path)),  # A case-sensitive match.
        )
        for criterion in criteria:
            candidates = list(filter(criterion, candidates)) or candidates
            if len(candidates) == 1:
                return candidates
        real_path = os.path.realpath(candidates[0])
        are_same_file = all(os.path.realpath(path) == real_path for path in candidates)
        return candidates[:1] if are_same_file else candidates


def normalize_reference(reference: str) -> str:
    """Removes quotes, URL queries and URL escapes from an image reference, and converts backslashes to slashes."""
    reference = reference.strip('"').replace("\\", "/")
    if "?d=" in reference:  # Label Studio's local storage: /data/local-files/?d=directory/a.jpg
        return "/" + unquote(reference.partition("?d=")[2])
    if "://" in reference:
        return unquote(reference.partition("?")[0])
    return reference


def _may_leave_directory(reference: str) -> bool:
    """Returns whether a normalized reference is absolute or has a `..` component."""
    return reference.startswith("/") or ":/" in reference or "../" in reference


def _is_same_entry(path: str, other_path: str) -> bool:
    """Returns whether two paths have equal names in one directory. Two symlinks to one file are distinct entries."""
    if get_basename(path) != get_basename(other_path):
        return False
    return path == other_path or Path(path).parent.samefile(get_directory(other_path))


def _sanitize_upload_name(name: str) -> str:
    """Returns `name` as Label Studio stores an upload: with underscores for spaces, and without other punctuation."""
    return re.sub(r"[^-\w.]", "", casefold_name(name).replace(" ", "_"))


@lru_cache(maxsize=4096)
def _list_expected_keys(
    base_directory: str, annotation_root: str, reference_directory: str, split: str | None
) -> tuple[DirectoryKey, ...]:
    """Returns the keys of the image directories that a relative reference may name."""
    base_key = get_directory_key(base_directory, annotation_root)
    reference_key = get_directory_key(reference_directory)
    if not reference_key:
        return (base_key,)
    keys = (base_key + reference_key, reference_key)
    return (*keys, (split, *reference_key), (split, *reference_key[1:])) if split else keys


def _look_up_key_suffixes(table: _PathTable, name: str, expected_key: DirectoryKey, split: str | None) -> list[str]:
    """Returns the images called `name` whose directory key is a suffix of `expected_key`, optionally after `split`."""
    directory_keys = [expected_key[start:] for start in range(len(expected_key) + 1)]
    if split:
        directory_keys += [(split, *directory_key) for directory_key in directory_keys]
    paths = []
    for directory_key in dict.fromkeys(directory_keys):
        paths += table.get((name, directory_key), [])
    return paths


def _has_key_prefix(key: DirectoryKey, prefix: DirectoryKey) -> bool:
    return key[: len(prefix)] == prefix


def _has_key_suffix(key: DirectoryKey, suffix: DirectoryKey) -> bool:
    return bool(suffix) and key[-len(suffix) :] == suffix
