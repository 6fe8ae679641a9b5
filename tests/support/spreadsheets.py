"""Reading the spreadsheets that `jaxdet detect --counts` writes."""

import codecs
import csv
from pathlib import Path

import openpyxl


def read_spreadsheet(path):
    """Returns the rows of a .csv or .xlsx file as strings.

    Asserts that a .csv file has a byte order mark, and that an .xlsx file has text and numbers but no formulas.
    """
    path = Path(path)
    if path.suffix == ".csv":
        assert path.read_bytes().startswith(codecs.BOM_UTF8)
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))
    rows = list(openpyxl.load_workbook(path).active)
    assert {cell.data_type for row in rows for cell in row} == {"s", "n"}
    return [["" if cell.value is None else str(cell.value) for cell in row] for row in rows]
