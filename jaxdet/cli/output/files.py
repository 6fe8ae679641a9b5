"""The output files of a command: checked before its work starts, and written atomically."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxdet.atomic_files import is_stream, replace_atomically
from jaxdet.cli.output.history import OutputHistory
from jaxdet.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MAX_COMPARED_BYTES = 2**31  # A larger file is not read into memory, and needs `--overwrite`.


class OutputSpec(NamedTuple):
    """The files that one option of one command writes.

    Attributes:
        producer: The command and the option, such as "detect --json".
        recognize: Returns whether the content of a file that the history lacks is an output of `producer`. None if
            such content cannot be distinguished from a user's, as with labels.
        may_be_empty: Whether an empty file carries information. If not, it is replaceable, like one from `mktemp`.
    """

    producer: str
    recognize: Callable[[bytes], bool] | None = None
    may_be_empty: bool = False


class OutputFiles:
    """Checks and writes a command's outputs. Only an unedited earlier output of the same producer is replaced.

    Args:
        input_paths: The files that the command reads, which are never replaced. A Zarr array includes its files.
        overwrite: Whether any other file may be replaced.
    """

    def __init__(self, input_paths: Iterable[str | Path | None], *, overwrite: bool) -> None:
        self._input_paths = list(input_paths)
        self.overwrite = overwrite
        self._history = OutputHistory()
        self._output_ids: set[Hashable] = set()
        self._checked_versions: dict[Path, Hashable] = {}
        self._is_in_input_array = cache(self._search_input_array)

    @cached_property
    def _input_ids(self) -> set[Hashable]:
        return {_get_file_id(Path(path)) for path in self._input_paths if path}

    def check_paths(self, spec: OutputSpec, paths: Iterable[Path | None]) -> None:
        """Raises `InputError` if one of `paths` is not writable, or would replace a file that must be preserved."""
        for path in filter(None, paths):
            if not is_stream(path):
                _check_writable(path)
                file_id = _get_file_id(path)
                if file_id in self._output_ids:
                    raise InputError(f"writing {path} would replace an input or another output; give another name")
                self._output_ids.add(file_id)
            self._check_replaceable(spec, path)

    def write_file(self, spec: OutputSpec, path: Path, content: bytes) -> None:
        """Writes one file, as `write_files` does.

        Raises:
            InputError: If writing fails, as on a full disk or while Excel locks the file. The message names a copy in
                the temporary directory, if that could be written.
        """
        try:
            self.write_files(spec, {path: content}, fsync=True)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            message = f"cannot write {path}: {error.strerror}" if isinstance(error, OSError) else str(error)
            copy_path = _write_temporary_copy(path.name, content)
            raise InputError(f"{message}. Its content is in {copy_path}" if copy_path else message) from None

    def write_image(self, spec: OutputSpec, path: Path, image: ArrayLike) -> None:
        """Writes `image` in the format that the suffix of `path` selects, as `write_files` does."""
        from jaxdet.drawing.image_files import encode_image

        self.write_files(spec, {path: encode_image(path, image)})

    def write_files(self, spec: OutputSpec, contents: Mapping[Path, bytes], *, fsync: bool = False) -> None:
        """Writes each file beside its target, and renames them, in reverse order, only after all have been written.

        `fsync` is off by default, because for one file per image it would take as long as the drawing.
        """
        for path in contents:
            if self._checked_versions.get(path) != _get_file_version(path):
                self._history = OutputHistory()  # Another run may have written the file since the check.
                self._check_replaceable(spec, path)
        with ExitStack() as stack:
            for path, content in contents.items():
                temporary_path = stack.enter_context(replace_atomically(path, fsync=fsync))
                with temporary_path.open("ab") as file:  # Truncating `/dev/stdout` would empty a redirected file.
                    file.write(content)
                if temporary_path != path:
                    self._history.record_content(path, spec.producer, content)

    def is_unedited_output(self, spec: OutputSpec, path: Path) -> bool:
        """Returns whether `path` is an unedited earlier output of `spec`, and not an input."""
        if not path.is_file() or not os.access(path, os.R_OK) or self._is_input(path):
            return False
        is_recorded = self._history.contains_path(path)
        if not is_recorded and spec.recognize is None:
            return False
        if path.stat().st_size > _MAX_COMPARED_BYTES:
            return False
        content = path.read_bytes()
        if is_recorded:
            return self._history.contains_content(path, spec.producer, content)
        return spec.recognize is not None and spec.recognize(content)

    def remove_unedited_outputs(self, spec: OutputSpec, paths: Iterable[Path]) -> None:
        """Deletes those of `paths` that are unedited earlier outputs of `spec`. `overwrite` has no effect on this."""
        for path in paths:
            if self.is_unedited_output(spec, path):
                path.unlink()

    def _check_replaceable(self, spec: OutputSpec, path: Path) -> None:
        version = _get_file_version(path)
        if self._is_input(path):
            raise InputError(f"writing {path} would replace an input or another output; give another name")
        has_content = path.is_file() and not is_stream(path) and (spec.may_be_empty or path.stat().st_size > 0)
        if has_content and not self.overwrite and not self.is_unedited_output(spec, path):
            raise InputError(
                f"{path} exists, and is not known as an unedited output of `jaxdet {spec.producer}`; "
                "give another name, or --overwrite to replace it"
            )
        self._checked_versions[path] = version

    def _is_input(self, path: Path) -> bool:
        if _get_file_id(path) in self._input_ids:
            return True
        if not path.exists():
            return False
        return self._is_in_input_array(path.resolve().parent if path.is_symlink() else path.parent)

    def _search_input_array(self, directory: Path) -> bool:
        """Returns whether `directory` or one of its ancestors is an input Zarr array."""
        real_directory = directory.resolve()
        parents = (real_directory, *real_directory.parents)
        return any(_get_file_id(parent) in self._input_ids and _is_zarr(parent) for parent in parents)


def create_output_directory(path: Path | None) -> None:
    """Creates the directory `path` and its parents, unless `path` is None or exists."""
    if path is None:
        return
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; give the name of an output directory")
    path.mkdir(parents=True, exist_ok=True)


def _check_writable(path: Path) -> None:
    directory = Path(os.path.realpath(path)).parent if path.is_symlink() else path.parent
    if path.is_dir():
        raise InputError(f"{path} is a directory; give the name of a file to write")
    if not directory.is_dir():
        raise InputError(f"cannot write {path}: there is no directory {directory}")
    if not os.access(directory, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied for the directory {directory}")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")


def _is_zarr(directory: Path) -> bool:
    from jaxdet.images.opening import is_zarr

    return is_zarr(directory)


def _get_file_id(path: Path) -> Hashable:
    """Returns a key that is equal for two paths of one file, through links and on case-insensitive file systems."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path).casefold()
    return status.st_dev, status.st_ino


def _get_file_version(path: Path) -> Hashable:
    """Returns a key that changes when the file is created, modified or replaced. It is None for a missing file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _write_temporary_copy(file_name: str, content: bytes) -> Path | None:
    """Writes `content` to a new temporary directory, and returns its path, or None if that fails too."""
    try:
        with ExitStack() as cleanup:
            directory = Path(tempfile.mkdtemp(prefix="jaxdet-"))
            cleanup.callback(shutil.rmtree, directory)
            (directory / file_name).write_bytes(content)
            cleanup.pop_all()
    except OSError:
        return None
    return directory / file_name
