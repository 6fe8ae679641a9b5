"""The Toom-Cook matrices of Winograd's minimal filtering along one axis."""

import functools
from typing import NamedTuple

import numpy as np


class Transforms(NamedTuple):
    """Matrices such that `output @ ((input @ x) * (filter @ w))` correlates `n` values `x` with a filter `w`.

    Here `n = tile_length + tap_count - 1` is the number of products.

    Attributes:
        input: The `[n, n]` input transform.
        filter: The `[n, tap_count]` filter transform.
        output: The `[tile_length, n]` output transform.
    """

    input: np.ndarray
    filter: np.ndarray
    output: np.ndarray

    @property
    def product_count(self) -> int:
        """The number of products per tile, `n`."""
        return len(self.input)


@functools.cache
def compute_transforms(tile_length: int, tap_count: int) -> Transforms:
    """Computes the transforms that give `tile_length` outputs of a filter with `tap_count` taps."""
    # Points that are evenly spaced on the projective line have less rounding error than the usual 0, ±1, ±2, ∞.
    point_count = tile_length + tap_count - 1
    angles = np.pi * np.arange(point_count)[:, None] / point_count

    def build_vandermonde(term_count: int) -> np.ndarray:
        powers = np.arange(term_count)
        return np.cos(angles) ** powers[::-1] * np.sin(angles) ** powers

    input_transform = np.linalg.inv(build_vandermonde(point_count)).T
    matrices = input_transform, build_vandermonde(tap_count), build_vandermonde(tile_length).T
    return Transforms(*(np.where(abs(matrix) < 1e-12, 0, matrix) for matrix in matrices))
