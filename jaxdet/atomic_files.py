"""Atomic file replacement: after an error, a signal or a crash, a file has either its old or its new content."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

TEMPORARY_PREFIX: Final = ".jaxdet-partial-"


@contextmanager
def replace_atomically(path: Path, *, follow_symlinks: bool = True, fsync: bool = True) -> Iterator[Path]:
    """Yields the path of an empty temporary file, which replaces `path` if the block exits without an exception.

    The temporary file is hidden, is in the target's directory and has the suffix of `path`, from which encoders infer
    the format. The block must close it. An existing file keeps its permissions. A stream, such as `/dev/stdout` or a
    FIFO, cannot be replaced, so its own path is yielded.

    Args:
        path: The file to write.
        follow_symlinks: Whether to replace the target of a symbolic link, as opposed to the link itself.
        fsync: Whether to flush the content to the device before the rename, which takes milliseconds. Without it, the
            replacement is atomic if the process is killed, but possibly not if the machine loses power.

    Raises:
        OSError: The file cannot be written or is read-only. The error names `path`, not the temporary file.
    """
    if is_stream(path):
        with _attribute_errors(path, path):
            yield path
        return

    target_path = Path(os.path.realpath(path)) if follow_symlinks else path
    temporary_path = target_path.with_name(f"{TEMPORARY_PREFIX}{os.urandom(6).hex()}{path.suffix}")
    with _attribute_errors(path, temporary_path):
        old_mode = None if path.is_symlink() and not follow_symlinks else _read_writable_mode(path)
        try:
            temporary_path.touch(0o666 if old_mode is None else 0o600, exist_ok=False)
            yield temporary_path
            if fsync:
                with temporary_path.open("r+b") as file:
                    os.fsync(file.fileno())
            if old_mode is not None:
                set_mode(temporary_path, old_mode)
            temporary_path.replace(target_path)
        except BaseException:
            if os.path.lexists(temporary_path):  # On a read-only file system, `unlink` fails even for a missing file.
                temporary_path.unlink()
            raise


def write_atomically(path: Path, content: bytes, *, follow_symlinks: bool = True, fsync: bool = True) -> None:
    """Replaces the content of `path`, as `replace_atomically` does."""
    with replace_atomically(path, follow_symlinks=follow_symlinks, fsync=fsync) as temporary_path:
        temporary_path.write_bytes(content)


def set_mode(path: Path, mode: int) -> None:
    """Sets the permission bits of `path` if they differ: a FAT or SMB mount with fixed ones can reject any `chmod`."""
    if stat.S_IMODE(path.stat().st_mode) != stat.S_IMODE(mode):
        path.chmod(stat.S_IMODE(mode))


def is_stream(path: Path) -> bool:
    """Returns whether `path` is a device, a FIFO or an open file descriptor, even one redirected to a regular file."""
    if not path.exists() or path.is_dir():
        return False
    if not path.is_file() or path.parent.resolve() == Path("/dev/fd").resolve():
        return True
    return path.is_symlink() and is_stream(path.parent / path.readlink())


def _read_writable_mode(path: Path) -> int | None:
    """Returns the permission bits of `path`, or None if it does not exist. Raises `OSError` if it is not writable."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not os.access(path, os.W_OK):  # A rename would ignore the file's write protection.
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return stat.S_IMODE(mode)


@contextmanager
def _attribute_errors(path: Path, written_path: Path) -> Iterator[None]:
    """Makes an `OSError` name `path`, unless it concerns a file other than `written_path`, or a closed pipe."""
    try:
        yield
    except OSError as error:
        if isinstance(error, BrokenPipeError) or error.filename not in (None, written_path, str(written_path)):
            raise
        if error.errno is None:
            raise OSError(f"cannot write {path}: {error}") from error
        raise OSError(error.errno, error.strerror, str(path)) from error
