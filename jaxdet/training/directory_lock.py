"""The lock that gives one training run exclusive use of its output directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from jaxdet.errors import InputError

_LOCK_FILENAME = ".jaxdet-lock"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Creates and locks `directory`. On exit, deletes the directories that it created if they are still empty.

    The operating system holds the lock, so a killed process leaves only an unlocked file.

    Raises:
        InputError: Another run holds the lock.
    """
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / _LOCK_FILENAME
    lock = filelock.FileLock(lock_path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"another training run is writing to {directory}; wait for it to finish, or choose another directory"
        ) from None
    try:
        yield
    finally:
        try:
            with suppress(OSError):
                lock_path.unlink()  # This is safe before the release: filelock rejects a lock on an unlinked file.
        finally:
            lock.release()
        with suppress(OSError):
            for path in created_directories:
                path.rmdir()
