"""Training state as Orbax checkpoints, in one subdirectory per step. This is the only module that uses Orbax.

Orbax's `Checkpointer` is not used to find and delete checkpoints. Its constructor creates the directory and waits for
all processes, whereas the latest step is needed before the arguments are validated and after a process has died. It
also leaves a partial checkpoint on a full disk.
"""

import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import msgspec
import orbax.checkpoint.experimental.v1 as ocp

from jaxdet.errors import InputError
from jaxdet.training import distributed
from jaxdet.training.step import State

_FORMAT_VERSION = 1
_MAX_CAUSE_LENGTH = 200
_DELETED_SUFFIX = ".deleted"
_INCOMPLETE_NAME_PATTERN = re.compile(r"\d+\.(orbax-checkpoint-tmp.*|deleted)")
_PLAIN_PATH_PATTERN = re.compile(r"[\w/:. -]*")


class CheckpointMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """The JSON part of a checkpoint. The field names are part of the file format.

    Attributes:
        format: The version of the checkpoint format.
        choices: The method, backbone, options and settings, none of which may change when the run is resumed.
        data: The fingerprint of the training examples.
        groups_copies: Whether the holdout keeps the copies of an image on one side. Early checkpoints did not.
        minutes: The length of a timed run, otherwise None.
        epochs: The length of a run in epochs, otherwise None.
        step: The number of completed steps. With the seed, it determines the position in the data.
        fraction: The completed fraction of the schedule.
        seconds: The elapsed wall time.
    """

    format: int = _FORMAT_VERSION
    choices: dict[str, Any]
    data: str
    groups_copies: bool = False
    minutes: float | None
    epochs: int | None
    step: int = 0
    fraction: float = 0
    seconds: float = 0


def find_latest_checkpoint(directory: Path) -> Path | None:
    """Returns the complete checkpoint with the highest step. An incomplete one has a suffix after its step."""
    paths = [path for path in directory.glob("*") if path.name.isdecimal() and path.is_dir()]
    return max(paths, key=lambda path: int(path.name), default=None)


def save_checkpoint(directory: Path, state: State, metadata: CheckpointMetadata) -> None:
    """Writes a checkpoint, and only then deletes older and incomplete ones. All processes must call this."""
    path = directory / str(metadata.step)
    (link_id,) = distributed.all_reduce_max(_generate_link_id())  # Orbax requires the same path in all processes.
    try:
        if not path.exists():
            with _get_plain_path(path, int(link_id)) as plain_path:
                ocp.save(plain_path, {"leaves": jax.tree.leaves(state)}, custom_metadata=msgspec.to_builtins(metadata))
                distributed.wait_for_all_processes()  # The processes of one host share the symlink.
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise OSError(_strip_source_locations(error)) from error
    finally:
        if distributed.is_primary_process():
            with suppress(OSError):  # The next save retries.
                delete_checkpoints(directory, keep=find_latest_checkpoint(directory))


def delete_checkpoints(directory: Path, *, keep: Path | None = None) -> None:
    """Deletes the complete and incomplete checkpoints in `directory`, except `keep`, and no other files."""
    _delete_incomplete_checkpoints(directory)
    for path in list(directory.glob("*")):
        if path.name.isdecimal() and path.is_dir() and path != keep:
            path.rename(path.with_suffix(_DELETED_SUFFIX))  # A partly deleted checkpoint must not look complete.
    _delete_incomplete_checkpoints(directory)


def _delete_incomplete_checkpoints(directory: Path) -> None:
    for path in list(directory.glob("*")):
        if _INCOMPLETE_NAME_PATTERN.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def _generate_link_id() -> int:
    return secrets.randbits(52)  # A float64 represents it exactly.


@contextmanager
def _get_plain_path(path: Path, link_id: int) -> Iterator[Path]:
    """Yields an absolute path to the checkpoint `path` without special characters, if necessary through a symlink.

    Orbax expands glob patterns in a path, and TensorStore treats a backslash as a separator and requires UTF-8.
    """
    directory = path.parent.resolve()
    if _PLAIN_PATH_PATTERN.fullmatch(directory.as_posix()):  # Windows restricts the creation of symlinks.
        yield directory / path.name
        return
    link_path = Path(tempfile.gettempdir()) / f"jaxdet-link-{link_id:x}"
    try:
        link_path.symlink_to(directory, target_is_directory=True)
    except FileExistsError:
        if link_path.readlink() != directory:
            raise
    try:
        yield link_path / path.name
    finally:
        link_path.unlink(missing_ok=True)


def read_checkpoint_metadata(path: Path) -> CheckpointMetadata:
    """Reads the metadata of the checkpoint at `path`. Raises `InputError` if it is damaged or of a newer format."""
    try:
        with _get_plain_path(path, _generate_link_id()) as plain_path:
            fields = ocp.metadata(plain_path).custom_metadata
    except Exception as error:  # Orbax has no common exception class for a damaged file.
        raise _make_damaged_error(path, error) from error
    if not isinstance(fields, dict):
        raise _make_damaged_error(path, "the training metadata is missing")
    if fields.get("format", _FORMAT_VERSION) != _FORMAT_VERSION:
        raise InputError(f"cannot resume: {path} was written by a newer jaxdet; upgrade jaxdet")
    try:
        return msgspec.convert(fields, CheckpointMetadata)
    except msgspec.ValidationError as error:
        raise _make_damaged_error(path, error) from error


def load_checkpoint(path: Path, template: State) -> State:
    """Loads the arrays of the checkpoint at `path`, with the tree structure and the placement of `template`."""
    template_leaves, treedef = jax.tree.flatten(template)
    try:
        with _get_plain_path(path, _generate_link_id()) as plain_path:
            leaves = ocp.load(plain_path, {"leaves": template_leaves})["leaves"]
        return jax.tree.unflatten(treedef, leaves)
    except Exception as error:
        raise _make_damaged_error(path, error) from error


def _make_damaged_error(path: Path, cause: Exception | str) -> InputError:
    detail = _strip_source_locations(cause)[:_MAX_CAUSE_LENGTH]
    return InputError(f"cannot resume: the checkpoint {path} is damaged ({detail})")


def _strip_source_locations(error: Exception | str) -> str:
    """Returns the message without the bracketed source locations and payloads that TensorStore appends."""
    return str(error).partition(" [")[0]
