"""Path operations on plain strings. A dataset can have millions of files, and `Path` would dominate the read time."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from jaxdet.data.splits import infer_split, normalize_split_name
from jaxdet.text import casefold_name

IMAGE_DIRECTORY_NAMES = ("images", "jpegimages", "image", "imgs", "img")
LABEL_DIRECTORY_NAMES = ("labels", "annotations", "label", "annotation", "xmls", "xml")
_GENERIC_COMPONENTS = frozenset(("", ".", "..", *IMAGE_DIRECTORY_NAMES, *LABEL_DIRECTORY_NAMES))

type DirectoryKey = tuple[str, ...]


def get_directory(path: str) -> str:
    """Returns the parent directory of an absolute path."""
    return path.rpartition(os.sep)[0] or os.sep


def get_basename(path: str) -> str:
    """Returns the last component of a POSIX or Windows path."""
    return path.replace("\\", "/").rpartition("/")[2]


def get_suffix(path: str) -> str:
    """Returns the lowercase suffix with its dot, or an empty string if there is none."""
    _, dot, suffix = get_basename(path).rpartition(".")
    return dot + suffix.lower() if dot else ""


def get_stem(path: str) -> str:
    """Returns the last component without its suffix."""
    name = get_basename(path)
    return name.rpartition(".")[0] or name


def is_inside_directory(path: str, directory: str) -> bool:
    """Returns whether `path` is strictly below `directory`."""
    return path.startswith(directory.rstrip(os.sep) + os.sep)


def find_common_directory(paths: Iterable[str]) -> str:
    """Returns the longest common ancestor of absolute `paths`, or an empty string for paths on different drives."""
    components = os.path.commonprefix([Path(path).parts for path in paths])  # noqa: RUF071 (compares components)
    return str(Path(*components)) if components else ""


def are_relative_to_working_directory(paths: Iterable[str], root: str) -> bool:
    """Returns whether one of the relative `paths` leads into `root` from a working directory outside `root`."""
    working_directory = str(Path.cwd())
    if is_inside_directory(working_directory + os.sep, root):
        return False
    relative_paths = (path for path in paths if not os.path.isabs(path))  # noqa: PTH117
    absolute_paths = (os.path.normpath(f"{working_directory.rstrip(os.sep)}/{path}") for path in relative_paths)
    return any(is_inside_directory(path, root) and os.path.exists(path) for path in absolute_paths)  # noqa: PTH110


def get_label_directory(image_directory: str) -> str:
    """Returns `image_directory` with its last `images` component, if any, replaced by `labels`, as in Ultralytics."""
    match = re.fullmatch(r"(?is)(.*)[/\\]images([/\\].*)?", image_directory)
    if match is None:
        return image_directory
    prefix, suffix = match.groups(default="")
    return resolve_path_case(os.path.normpath(f"{prefix}/labels{suffix}"))


def resolve_path_case(path: str | Path) -> str:
    """Returns an absolute `path` with the case and Unicode normalization that it has on disk.

    The path is returned unchanged if a component has no match or several.
    """
    resolved, *components = Path(path).parts
    for component in components:
        if not os.path.lexists(Path(resolved, component)):
            try:
                names = os.listdir(resolved)  # noqa: PTH208
                matches = [name for name in names if casefold_name(name) == casefold_name(component)]
            except (OSError, ValueError):
                return str(path)
            if len(matches) != 1:
                return str(path)
            component = matches[0]
        resolved = str(Path(resolved, component))
    return resolved


@lru_cache(maxsize=4096)
def get_directory_key(directory: str, root: str = "") -> DirectoryKey:
    """Returns the normalized components of `directory` below `root`, without generic names such as `images`.

    An annotation directory and the corresponding image directory have the same key.

    >>> get_directory_key("labels/val"), get_directory_key("valid/images")
    (('val',), ('val',))
    """
    relative_path = directory[len(root) :] if is_inside_directory(directory + os.sep, root) else directory
    components = map(casefold_name, relative_path.replace("\\", "/").split("/"))
    return tuple(normalize_split_name(component) for component in components if component not in _GENERIC_COMPONENTS)


@lru_cache(maxsize=4096)
def infer_directory_split(directory: str, root: str) -> str | None:
    """Returns the split that is named by the outermost such component of `directory` below `root`, if any."""
    if not is_inside_directory(directory, root):
        return None
    splits = map(infer_split, get_directory_key(directory, root))
    return next(filter(None, splits), None)
