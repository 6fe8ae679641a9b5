import numpy as np
import pytest

from experiments.benchmarks.common.tables import APPROXIMATE, RATIO, Column, Table, format_cell


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (2358.62, APPROXIMATE, "2,400"),
        (9.97, APPROXIMATE, "10"),
        (0.0123, APPROXIMATE, "0.012"),
        (0.0, APPROXIMATE, "0"),
        (4952, APPROXIMATE, "4,952"),
        (178.5, RATIO, "180x"),
        (2.44, RATIO, "2.4x"),
        (0.74, RATIO, "0.7x"),
        (0.042, RATIO, "0.042x"),
        (72.34, ".1f", "72.3"),
        (None, RATIO, ""),
        ("a|b", APPROXIMATE, "a\\|b"),
    ],
)
def test_format_cell_rounds_by_column_format(value, number_format, expected):
    assert format_cell(value, number_format) == expected


def test_add_row_converts_numpy_scalars():
    table = Table(section="sweep", title="Title", method="Method.", columns=[Column("a"), Column("b")])
    table.add_row(np.int64(3), np.float32(0.1))
    assert table.rows == [[3, 0.1]]
    assert [type(cell) for cell in table.rows[0]] == [int, float]


def test_add_row_rejects_wrong_cell_count():
    table = Table(section="sweep", title="Title", method="Method.", columns=[Column("a"), Column("b")])
    with pytest.raises(ValueError, match="2 columns, but the row has 1"):
        table.add_row(1)
