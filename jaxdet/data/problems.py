"""Problems in a dataset, and their conversion to errors and warnings."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxdet.errors import DataWarning, InputError

_MAX_ERROR_DETAILS = 100
_MAX_WARNING_DETAILS = 5


class Problem(NamedTuple):
    """One problem in a dataset.

    Attributes:
        kind: A summary of the problem and how it was handled. Problems of the same type have equal summaries.
        detail: The file, the position in the file, and the values.
        fatal: Whether `read_dataset` raises an error for the problem. Otherwise it warns.
    """

    kind: str
    detail: str
    fatal: bool = False


def group_by_kind(problems: Iterable[Problem]) -> dict[str, list[str]]:
    """Returns the details of `problems` grouped by `Problem.kind`, in order of first occurrence."""
    details_by_summary = defaultdict(list)
    for problem in problems:
        details_by_summary[problem.kind].append(problem.detail)
    return dict(details_by_summary)


def format_problems(problems: Iterable[Problem], *, max_details: int) -> str:
    """Returns one line that gives, for each `Problem.kind`, the count and up to `max_details` details."""
    sentences = []
    for summary, details in group_by_kind(problems).items():
        omitted_count = len(details) - max_details
        suffix = f"; and {omitted_count:,} more, which `jaxdet check` lists" if omitted_count > 0 else ""
        sentences.append(f"{summary} ({len(details)}): {'; '.join(details[:max_details])}{suffix}.")
    return " ".join(sentences)


def raise_or_warn(problems: Sequence[Problem]) -> None:
    """Raises one `InputError` for all fatal problems, or else issues one `DataWarning` for the others.

    The warning is attributed to the caller's caller.
    """
    fatal_problems = [problem for problem in problems if problem.fatal]
    if fatal_problems:
        raise InputError(format_problems(fatal_problems, max_details=_MAX_ERROR_DETAILS))
    if problems:
        warnings.warn(format_problems(problems, max_details=_MAX_WARNING_DETAILS), DataWarning, stacklevel=3)
