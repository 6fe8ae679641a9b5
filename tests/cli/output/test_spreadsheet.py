import os
from pathlib import Path

import pytest

from jaxdet import InputError
from jaxdet.cli.output.spreadsheet import check_counts_path, encode_counts, is_counts_table
from tests.support.spreadsheets import read_spreadsheet

FORMULA_NAMES = ["=SUM(A1)", "+ve", "-ve", "@x", "  =1", "\uff1d1", "'=SUM(A1)"]
PLAIN_NAMES = ["1-2", "007", "é, 혈액", 'a"b', "<r>x</r>", "http://a.b"]
ESCAPED_BY_CONTROL_NAME = {"\t=1": r"\t=1", "\r=1": r"\r=1", os.fsdecode(b"\xe9"): r"\udce9"}


@pytest.mark.parametrize(("file_name", "formula_prefix"), [("a.csv", "'"), ("a.xlsx", "")])
def test_encode_counts_stores_names_as_text(tmp_path, file_name, formula_prefix):
    names = [*FORMULA_NAMES, *PLAIN_NAMES, *ESCAPED_BY_CONTROL_NAME]
    expected = [*(formula_prefix + name for name in FORMULA_NAMES), *PLAIN_NAMES, *ESCAPED_BY_CONTROL_NAME.values()]
    content = encode_counts(Path(file_name).suffix, [(name, None, name) for name in names], names)
    (tmp_path / file_name).write_bytes(content)
    header, *rows = read_spreadsheet(tmp_path / file_name)
    assert is_counts_table(content)
    assert header == ["image", *expected, "total", "note"]
    assert [row[0] for row in rows] == expected
    assert [row[-1] for row in rows] == expected


@pytest.mark.parametrize("file_name", ["a.csv", "a.xlsx"])
def test_encode_counts_renames_classes_that_collide_with_reserved_columns(tmp_path, file_name):
    content = encode_counts(Path(file_name).suffix, [("a.jpg", None, "")], ["image", "Total", "image (class)"])
    assert is_counts_table(content)
    (tmp_path / file_name).write_bytes(content)
    header = read_spreadsheet(tmp_path / file_name)[0]
    assert header == ["image", "image (class) (class)", "Total (class)", "image (class)", "total", "note"]


@pytest.mark.parametrize(("image_count", "class_count"), [(2**20, 1), (1, 2**14 - 2)])
def test_check_counts_path_rejects_table_too_large_for_excel(image_count, class_count):
    check_counts_path(Path("a.csv"), image_count, class_count)
    with pytest.raises(InputError, match=r"write a \.csv"):
        check_counts_path(Path("a.xlsx"), image_count, class_count)
