"""How one value of the classifier is stored for all windows.

The stored array, called the value's *data*, has shape `[unique rows, unique columns, *position shape]`. A *position*
is one entry of its first two axes. The position shape is the value's shape for one crop, with size 1 in the
dimensions that run along the image's rows and columns.

Throughout the sweep, `axis` is an image axis (0 for rows, 1 for columns) and `dim` is a dimension of a value's shape
for one crop.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdet.kernels.fusion import call_without_fusion
from jaxdet.windows.indexing.gather import gather_patches
from jaxdet.windows.indexing.value_numbering import Numbering
from jaxdet.windows.tracing.graph import Var


class AxisLayout(NamedTuple):
    """How the rows, or the columns, of a value are stored.

    Attributes:
        numbering: The value numbers along this image axis.
        dim: The value's dimension that runs along this image axis. It is `None` if each window has a single value
            number, either because that number covers the window's entire extent or because there is no such dimension.
    """

    numbering: Numbering
    dim: int | None


def make_axis_layout(numbering: Numbering, dim: int | None) -> AxisLayout:
    """Returns an `AxisLayout` whose `dim` is `None` if a window has only one position."""
    return AxisLayout(numbering, dim if numbering.size > 1 else None)


class Layout(NamedTuple):
    """How a value is stored. Indexing with an image axis returns that axis's layout."""

    rows: AxisLayout
    cols: AxisLayout

    @property
    def shared_dims(self) -> list[int]:
        """The value's dimensions along which windows can share positions."""
        return [dim for _, dim in self if dim is not None]

    @property
    def unique_counts(self) -> tuple[int, int]:
        """The number of stored rows and columns."""
        return self.rows.numbering.unique_count, self.cols.numbering.unique_count

    @property
    def position_count(self) -> int:
        """The number of unique positions of all windows together."""
        return math.prod(self.unique_counts)

    def get_position_shape(self, var: Var) -> tuple[int, ...]:
        """Returns the shape of `var` at one position."""
        shared_dims = self.shared_dims
        return tuple(1 if dim in shared_dims else size for dim, size in enumerate(var.shape))

    def count_elements(self, var: Var) -> int:
        """Returns the number of elements in the data of `var`."""
        return self.position_count * math.prod(self.get_position_shape(var))


class GatherSpec(NamedTuple):
    """How to gather an operand's rows, or columns, from a value's data.

    Attributes:
        indices: The `[operand rows, k]` stored rows that form each row of the operand.
        dim: The dimension of the position shape that receives the `k` stored rows, or `None` if `k` is 1.
    """

    indices: np.ndarray
    dim: int | None = None


def gather_data(data: jax.Array, specs: Sequence[GatherSpec]) -> jax.Array:
    """Gathers `[operand rows, operand columns, ...]` from `data`, given one spec for each image axis."""
    row_spec, column_spec = specs
    gather_operand = functools.partial(gather_patches, rows=row_spec.indices, cols=column_spec.indices)
    if row_spec.dim is None and column_spec.dim is None:
        patches = gather_operand(data)
    else:
        patches = call_without_fusion(gather_operand, data)
    for axis, spec in enumerate(specs):
        if spec.dim is not None:
            patches = jnp.swapaxes(patches, 2 + axis, 4 + spec.dim)
    return lax.squeeze(patches, (2, 3))


def gather_windows(data: jax.Array, layout: Layout) -> jax.Array:
    """Expands `data` to `[window rows, window columns, *shape]`, with a complete copy of the value for each window."""
    return gather_data(data, [GatherSpec(numbering.value_numbers, dim) for numbering, dim in layout])


def apply_to_flat_positions(function: Callable[..., Sequence[jax.Array]], *data: jax.Array) -> list[jax.Array]:
    """Applies a function of `[positions, ...]` arrays to `[rows, columns, ...]` arrays."""
    row_count, column_count = data[0].shape[:2]
    results = function(*(array.reshape(row_count * column_count, *array.shape[2:]) for array in data))
    return [result.reshape(row_count, column_count, *result.shape[1:]) for result in results]
