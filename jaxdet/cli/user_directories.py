"""The per-user directories of caches and state. Commands must also work if these are missing or read-only."""

from collections.abc import Callable
from pathlib import Path


def get_cache_directory() -> Path:
    """Returns jaxdet's cache directory, which may not exist. Raises `OSError` if the user has no home directory."""
    import platformdirs

    return _get_directory(platformdirs.user_cache_path)


def get_state_directory() -> Path:
    """Returns jaxdet's state directory, which may not exist. Raises `OSError` if the user has no home directory."""
    import platformdirs

    return _get_directory(platformdirs.user_state_path)


def _get_directory(get_path: Callable[[str], Path]) -> Path:
    try:
        return get_path("jaxdet")
    except RuntimeError as error:  # `HOME` is unset and the user id has no passwd entry, as in some containers.
        raise FileNotFoundError(str(error)) from error
