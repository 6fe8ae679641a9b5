"""Lists a dataset's files."""

import os

from jaxdet.data.formats.paths import get_suffix
from jaxdet.errors import InputError
from jaxdet.images.decoding import IMAGE_SUFFIXES

MAX_FILES = 10_000_000
MAX_DIRECTORY_DEPTH = 32

_SYSTEM_DIRECTORY_NAMES = ("__MACOSX", "lost+found", "@eaDir", "System Volume Information")
_VISUALIZATION_SUFFIXES = (".labels.jpg", ".detections.jpg", ".mistakes.jpg")


def walk_files(root: str, *, ignore_permission_errors: bool = False) -> list[str]:
    """Returns all files below `root`, sorted within each directory. Follows symlinks; omits hidden and system files."""
    files: list[str] = []
    stack: list[tuple[str, tuple[str, ...]]] = [(root, ())]  # A directory, and the real paths of its ancestors.
    entry_count = 0
    while stack:
        directory, ancestors = stack.pop()
        real_path = os.path.realpath(directory)
        if real_path in ancestors:  # A symlink cycle.
            continue
        if len(ancestors) > MAX_DIRECTORY_DEPTH:
            raise InputError(f"{directory}: directories are nested past the limit of {MAX_DIRECTORY_DEPTH} levels")
        try:
            with os.scandir(directory) as entries:
                listing = sorted((entry.path, entry.is_dir()) for entry in entries if _should_list_entry(entry))
        except OSError as error:
            if ignore_permission_errors and isinstance(error, PermissionError):
                continue
            raise InputError(f"{error.filename}: {error.strerror}") from None
        entry_count += len(listing)
        if entry_count > MAX_FILES:
            raise InputError(f"{root}: contains more than the limit of {MAX_FILES:,} files")
        files += [path for path, is_directory in listing if not is_directory]
        stack += [(path, (*ancestors, real_path)) for path, is_directory in reversed(listing) if is_directory]
    return files


def _should_list_entry(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORY_NAMES:
        return False
    return entry.is_file() or entry.is_dir() or entry.is_symlink()  # A dangling symlink is reported when it is read.


def is_image_file(path: str) -> bool:
    """Returns whether `path` has an image suffix and is not a visualization that a jaxdet command wrote."""
    return get_suffix(path) in IMAGE_SUFFIXES and not path.endswith(_VISUALIZATION_SUFFIXES)
