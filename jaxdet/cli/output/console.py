"""Terminal output: results go to `stdout`, progress and problems to `stderr`."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

# Control characters, surrogates (undecodable bytes of file names), and line and paragraph separators.
_CONTROL_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}
_BIDIRECTIONAL_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def escape_control_characters(text: object) -> str:
    r"""Returns `str(text)` on one line, with each character that a terminal would interpret escaped, as in `\x1b`."""
    return "".join(ascii(character)[1:-1] if _is_control(character) else character for character in str(text))


def _is_control(character: str) -> bool:
    return (
        unicodedata.category(character) in _CONTROL_CATEGORIES
        or unicodedata.bidirectional(character) in _BIDIRECTIONAL_CONTROLS
    )


def format_count(count: int, noun: str) -> str:
    """Returns `count` followed by `noun` in the singular or plural.

    >>> format_count(1, "box"), format_count(2000, "box")
    ('1 box', '2,000 boxes')
    """
    if count == 1:
        return f"1 {noun}"
    plural_suffix = "es" if noun.endswith(("x", "s")) else "s"
    return f"{count:,} {noun}{plural_suffix}"


def format_table(*rows: Sequence[object]) -> str:
    """Aligns the first column left and the others right. Lines are never truncated or wrapped to the terminal."""
    cells = [[escape_control_characters(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded_cells = []
        for column_index, cell in enumerate(row):
            padding = " " * (widths[column_index] - cell_len(cell))
            padded_cells.append(cell + padding if column_index == 0 else padding + cell)
        lines.append("  ".join(padded_cells))
    return "\n".join(lines)


def create_progress_bar(*columns: ProgressColumn) -> Progress:
    """Returns a transient progress bar on `stderr`, which is disabled if that is a file or a pipe."""
    from rich.progress import Progress

    return Progress(
        *columns, console=stderr, transient=True, disable=not stderr.is_terminal, redirect_stdout=stdout.is_terminal
    )


def print_error(error: Exception) -> None:
    """Prints `error` and its notes as one line on `stderr`."""
    message = ". ".join([str(error), *getattr(error, "__notes__", ())])
    stderr.print(f"error: {escape_control_characters(message)}")
