"""Tables of measurements, and their Markdown form."""

import math
import sys
from collections.abc import Iterable
from typing import Literal

import msgspec
import numpy as np

Section = Literal[
    "sweep",
    "detection",
    "training",
    "operations",
    "cpu-kernels",
    "large-images",
    "selective-search",
    "datasets-and-evaluation",
    "commands",
    "accuracy",
    "claims",
    "gpu",
]
"""The anchor of a section of docs/benchmarks.md."""

Cell = str | int | float | None

RATIO = "ratio"
APPROXIMATE = "approximate"
_STORED_DIGIT_COUNT = 5


class Column(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A column of a `Table`.

    Attributes:
        title: The heading, with the unit.
        format: How floats are shown: `APPROXIMATE` for two significant digits, `RATIO` for "2.4x", or a Python format
            specification such as ".3f". Strings and integers are shown unchanged, and None is an empty cell.
    """

    title: str
    format: str = APPROXIMATE


class Plot(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A line plot of a `Table`: one line for each row, labeled by its first cell, on a logarithmic x axis.

    Attributes:
        file_name: The name of the PNG file in docs/images.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        x_values: The x coordinate of each column but the first.
    """

    file_name: str
    x_label: str
    y_label: str
    x_values: list[float]


class Table(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One table of docs/benchmarks.md.

    Attributes:
        section: The section that shows the table.
        title: The heading of the table.
        method: The workload, the peers and the caveats, in a few sentences of Markdown.
        columns: The columns, from left to right.
        rows: One cell for each column.
        plot: The plot to show with the table, if any.
    """

    section: Section
    title: str
    method: str
    columns: list[Column]
    rows: list[list[Cell]] = []
    plot: Plot | None = None

    def add_row(self, *cells: Cell | np.number) -> None:
        """Appends a row, and logs it to standard error so that it is not lost if a later measurement fails."""
        if len(cells) != len(self.columns):
            raise ValueError(f"table {self.title!r} has {len(self.columns)} columns, but the row has {len(cells)}")
        row = [_convert_cell(cell) for cell in cells]
        self.rows.append(row)
        print(_format_row(row, self.columns), file=sys.stderr, flush=True)


def format_cell(value: Cell, number_format: str = APPROXIMATE) -> str:
    """Returns the text of a cell, for a `Column.format` of `number_format`."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("|", "\\|")
    if isinstance(value, int):
        return f"{value:,}"
    if number_format == APPROXIMATE:
        return _format_two_digits(value)
    if number_format == RATIO:
        return f"{value:.1f}x" if 0.1 <= value < 1 else f"{_format_two_digits(value)}x"
    return format(value, number_format)


def format_table(table: Table) -> str:
    """Returns the header and the rows of `table` in Markdown."""
    header = _join_cells(column.title for column in table.columns)
    separator = "|---" * len(table.columns) + "|"
    return "\n".join([header, separator, *(_format_row(row, table.columns) for row in table.rows)])


def _convert_cell(cell: Cell | np.number) -> Cell:
    value = cell.item() if isinstance(cell, np.generic) else cell
    return float(f"{value:.{_STORED_DIGIT_COUNT}g}") if isinstance(value, float) else value


def _format_two_digits(value: float) -> str:
    rounded = float(f"{value:.2g}")
    if rounded == 0 or not math.isfinite(rounded):
        return f"{rounded:g}"
    decimal_count = max(1 - math.floor(math.log10(abs(rounded))), 0)
    return f"{rounded:,.{decimal_count}f}"


def _format_row(row: list[Cell], columns: list[Column]) -> str:
    return _join_cells(format_cell(cell, column.format) for cell, column in zip(row, columns, strict=True))


def _join_cells(texts: Iterable[str]) -> str:
    return f"| {' | '.join(texts)} |"
