import numpy as np
import pytest

from jaxdet import InputError, ops


def test_take_rows_fills_padding_with_zeros_in_every_leaf():
    rows = ops.take_rows({"boxes": np.float32([[1, 2], [3, np.nan]]), "flags": np.ones(2, bool)}, [0, -1])
    assert rows["boxes"].tolist() == [[1, 2], [0, 0]]
    assert rows["flags"].tolist() == [True, False]


def test_take_rows_accepts_empty_array():
    assert ops.take_rows(np.zeros((0, 2)), [-1]).tolist() == [[0, 0]]


def test_take_rows_rejects_list_of_numbers():
    with pytest.raises(InputError, match="arrays with rows"):
        ops.take_rows([1, 2], [0])


def test_top_rows_sorts_stably_and_excludes_nan_and_masked_rows():
    indices, valid = ops.top_rows([-0.0, np.nan, 0.0, -np.inf, 3, 9], max_outputs=7, valid=[1, 1, 1, 1, 1, 0])
    assert indices.tolist() == [4, 0, 2, 3, -1, -1, -1]
    assert valid.tolist() == [True] * 4 + [False] * 3


def test_top_rows_accepts_empty_scores():
    indices, _ = ops.top_rows([], max_outputs=2)
    assert indices.tolist() == [-1, -1]


def test_top_rows_rejects_batched_scores():
    with pytest.raises(InputError, match="vmap"):
        ops.top_rows(np.zeros((2, 3)), max_outputs=1)
