"""The exceptions and warnings that jaxdet raises."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, name or setting is invalid. The message names it and the cause."""


class DataWarning(UserWarning):
    """Data was dropped, clipped or capped. The message gives the count and names the files."""


class TrainingError(RuntimeError):
    """Training diverged. The message names the step and the loss term."""


@contextmanager
def add_error_context(prefix: object) -> Iterator[None]:
    """Prepends `prefix`, usually a path, to the message of any `InputError` raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from None


def warn_about_data(message: str) -> None:
    """Issues a `DataWarning` that is attributed to the caller."""
    warnings.warn(message, DataWarning, stacklevel=2)
