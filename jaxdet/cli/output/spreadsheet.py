"""Encoding the per-image, per-class object counts as a CSV or Excel file."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxdet.cli.output.console import escape_control_characters
from jaxdet.errors import InputError

if TYPE_CHECKING:
    from jaxdet.structures import Detections

type _Cell = str | int | None
type _Row = Sequence[_Cell]

_RESERVED_COLUMNS = ("image", "total", "note")
_MAX_EXCEL_ROWS = 2**20
_MAX_EXCEL_COLUMNS = 2**14
_CONSTANT_XLSX_PARTS = ("xl/workbook.xml", "xl/styles.xml")  # These hold the sheet name and the cell formats.
# East Asian versions of Excel also start a formula at the full-width forms of these signs.
_FORMULA_PREFIX = re.compile(r"['\s]*[-=+@\uff0d\uff1d\uff0b\uff20]")


def check_counts_path(path: Path, image_count: int, class_count: int = 0) -> None:
    """Raises `InputError` if `path` is neither .csv nor .xlsx, or if the table exceeds Excel's limits for .xlsx."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".xlsx"):
        raise InputError(f"cannot write counts as {path}: end the name in .csv or .xlsx")
    row_count = image_count + 1
    column_count = class_count + len(_RESERVED_COLUMNS)
    if suffix == ".xlsx" and (row_count > _MAX_EXCEL_ROWS or column_count > _MAX_EXCEL_COLUMNS):
        raise InputError(
            f"{path} is limited to {_MAX_EXCEL_ROWS:,} rows and {_MAX_EXCEL_COLUMNS:,} columns; write a .csv file"
        )


def encode_counts(suffix: str, images: Iterable[tuple[Path, Detections | None, str]], classes: Sequence[str]) -> bytes:
    """Returns a .csv or .xlsx file with a row per (image path, detections, note). None gives empty counts."""
    rows: list[_Row] = [["image", *_make_class_headers(classes), "total", "note"]]
    for image_path, detections, note in images:
        counts: _Row = [None] * (len(classes) + 1)
        if detections is not None:
            label_counts = Counter(detections.labels.tolist())
            class_counts = [label_counts[label] for label in range(len(classes))]
            counts = [*class_counts, label_counts.total()]
        rows.append([escape_control_characters(image_path), *counts, escape_control_characters(note)])
    return _encode_csv(rows) if suffix.lower() == ".csv" else _encode_xlsx(rows)


def is_counts_table(content: bytes) -> bool:
    """Returns whether `content` is a result of `encode_counts` that no spreadsheet program has saved since."""
    return _is_counts_xlsx(content) if content.startswith(b"PK") else _is_counts_csv(content)


def _is_counts_csv(content: bytes) -> bool:
    if not content.startswith('"image",'.encode("utf-8-sig")):
        return False
    try:
        header, *records = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
        rows: list[_Row] = [header]
        for image_name, *cells, _, note in records:
            counts = [int(cell) for cell in cells if cell]
            count_cells: _Row = [*counts, sum(counts)] if counts else [None] * (len(cells) + 1)
            rows.append([image_name, *count_cells, note])
    except (ValueError, csv.Error):
        return False
    return header[-2:] == ["total", "note"] and _join_csv_rows(rows) == content


def _is_counts_xlsx(content: bytes) -> bool:
    import zipfile

    reference_content = _encode_xlsx([_RESERVED_COLUMNS])
    try:
        with (
            zipfile.ZipFile(io.BytesIO(content)) as archive,
            zipfile.ZipFile(io.BytesIO(reference_content)) as reference,
        ):
            return archive.namelist() == reference.namelist() and all(
                archive.getinfo(name).CRC == reference.getinfo(name).CRC for name in _CONSTANT_XLSX_PARTS
            )
    except zipfile.BadZipFile:
        return False


def _make_class_headers(classes: Sequence[str]) -> list[str]:
    """Returns the class names, with " (class)" appended to those that collide with a reserved column."""
    headers = [escape_control_characters(name) for name in classes]
    for index, header in enumerate(headers):
        if header.strip().lower() in _RESERVED_COLUMNS:
            while header in headers:
                header += " (class)"
            headers[index] = header
    return headers


def _encode_csv(rows: Sequence[_Row]) -> bytes:
    return _join_csv_rows(map(_escape_formula, row) for row in rows)


def _join_csv_rows(rows: Iterable[Iterable[_Cell]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return buffer.getvalue().encode("utf-8-sig")  # Excel reads UTF-8 only with a byte order mark.


def _escape_formula(cell: _Cell) -> _Cell:
    """Prefixes an apostrophe to text that Excel would otherwise evaluate as a formula."""
    if isinstance(cell, str) and _FORMULA_PREFIX.match(cell):
        return f"'{cell}"
    return cell


def _encode_xlsx(rows: Sequence[_Row]) -> bytes:
    import xlsxwriter

    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        worksheet = workbook.add_worksheet("counts")
        text_format = workbook.add_format({"num_format": "@"})
        for row_index, row in enumerate(rows):
            for column_index, cell in enumerate(row):
                if isinstance(cell, int):
                    worksheet.write_number(row_index, column_index, cell)
                elif cell:
                    worksheet.write_string(row_index, column_index, cell, text_format)
        worksheet.freeze_panes(1, 1)
        worksheet.autofit()
    return buffer.getvalue()
