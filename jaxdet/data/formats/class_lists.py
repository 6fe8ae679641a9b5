"""Reads a text file with one class name per line."""

import csv
import re

from jaxdet.data.parsers import PathLike, read_column
from jaxdet.data.problems import Problem

# `#` and `#1` are class names in datasets of characters and of numbered parts.
_COMMENT_PATTERN = re.compile(r"#+\s+\S|#+[^\W\d]\S*\s+\S|//|```")
_POSSIBLE_COMMENT_PATTERN = re.compile(r"#+[^\W\d]")
_HEADER_PATTERN = re.compile(
    r"(class|label|category|object)[ _-]?(name|label|list)s?:?|(classes|names|labels):", re.IGNORECASE
)
# These words are also classes, as in datasets of forms and of packaging.
_POSSIBLE_HEADER_PATTERN = re.compile("class(es)?|labels?|names?|category|categories", re.IGNORECASE)
_COLUMN_SEPARATORS = "\t;,:"

type _Lines = list[tuple[int, str]]


def read_class_list(path: PathLike) -> tuple[list[str], list[Problem]]:
    """Returns the class names in `path`, and a problem for each line that may shift the class ids after it."""
    lines = read_column(path)
    problems = []
    if lines and lines[-1][0] != len(lines):
        problems.append(Problem("Blank lines among class names, not counted as classes", str(path)))

    def report_lines(summary: str, reported_lines: _Lines) -> None:
        problems.extend(Problem(summary, f"{path}, line {number}: {line[:80]!r}") for number, line in reported_lines)

    comments = [(line_number, line) for line_number, line in lines if _COMMENT_PATTERN.match(line)]
    report_lines("Comments among class names, not counted as classes", comments)
    lines = [(line_number, line) for line_number, line in lines if not _COMMENT_PATTERN.match(line)]
    if lines and _HEADER_PATTERN.fullmatch(lines[0][1]):
        report_lines("Headers of class lists, not counted as classes", [lines.pop(0)])
    elif len(lines) > 1 and _POSSIBLE_HEADER_PATTERN.fullmatch(lines[0][1]):
        report_lines("Class names that may be a header, counted as classes", lines[:1])
    possible_comments = [(line_number, line) for line_number, line in lines if _POSSIBLE_COMMENT_PATTERN.match(line)]
    report_lines("Class names that start with #, counted as classes", possible_comments)

    names = [line for _, line in lines]
    separators = [separator for separator in _COLUMN_SEPARATORS if all(separator in name for name in names)]
    if len(names) < 2 or not separators:
        return names, problems
    table_names = _parse_class_table(names, separators[0])
    if table_names is not None:
        report_lines("Class lists with a column of ids, read as tables and counted from 0", lines[:1])
    elif separators != [":"]:  # A colon also joins the parts of a name, as in `vehicle:car`.
        report_lines("Class lists that may have several columns, read as one name per line", lines[:1])
    return table_names or names, problems


def _parse_class_table(lines: list[str], separator: str) -> list[str] | None:
    """Returns the first column of text, sorted by a column of ids that count from 0 or 1, or None if there is none.

    The first row may be a header.
    """
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
    except csv.Error:
        return None
    if not any(cell.isdecimal() for cell in rows[0]):
        rows = rows[1:]
    if len(set(map(len, rows))) != 1:
        return None
    columns = list(zip(*rows, strict=True))
    expected_ids = [set(map(str, range(start, start + len(rows)))) for start in (0, 1)]
    ids = next((column for column in columns if set(column) in expected_ids), None)
    names = next((column for column in columns if all(column) and not all(map(str.isdecimal, column))), None)
    if ids is None or names is None:
        return None
    return [name for _, name in sorted(zip(map(int, ids), names, strict=True))]
