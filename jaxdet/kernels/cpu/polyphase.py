"""Polyphase decomposition: dilated and transposed convolutions as one dense convolution per phase."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdet.kernels.fusion import call_without_fusion
from jaxdet.kernels.geometry import NO_PADDING, Geometry, Pair, ceil_divide, get_kernel_size, pad_images


def split_phases(x: jax.Array, periods: Pair) -> jax.Array:
    """Splits `[N, H, W, C]` into one image per row and column offset modulo `periods`, with the phases outermost."""
    row_period, column_period = periods
    x = pad_images(x, ((0, -x.shape[1] % row_period), (0, -x.shape[2] % column_period)))
    x = x.reshape(len(x), -1, row_period, x.shape[2] // column_period, column_period, x.shape[3])
    x = x.transpose(2, 4, 0, 1, 3, 5)
    return x.reshape(-1, *x.shape[3:])


def merge_phases(x: jax.Array, periods: Pair, image_size: Pair) -> jax.Array:
    """Inverts `split_phases` for images of `image_size`."""
    x = x.reshape(*periods, -1, *x.shape[1:]).transpose(2, 3, 0, 4, 1, 5)
    x = x.reshape(len(x), x.shape[1] * periods[0], -1, x.shape[5])
    return x[:, : image_size[0], : image_size[1]]


def remove_dilation(x: jax.Array, geometry: Geometry) -> tuple[jax.Array, Geometry]:
    """Returns the input and geometry of an undilated convolution that is equivalent to a dilated one at stride 1.

    Its output is the original output after `split_phases` by the dilation.
    """
    if geometry.dilation == (1, 1):
        return x, geometry
    phases = split_phases(pad_images(x, geometry.padding), geometry.dilation)
    return phases, Geometry(geometry.size, (1, 1), (1, 1), NO_PADDING)


def convolve_transposed(
    convolve: Callable[[jax.Array, jax.Array, Geometry], jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    geometry: Geometry,
    input_dilation: Pair,
) -> jax.Array | None:
    """Convolves `x` as if its positions were `input_dilation` apart, with zeros between them.

    This is the input gradient of a strided layer. `convolve` computes each phase of the output.

    Returns:
        The output, or `None` if it would be empty.
    """

    def get_output_length(axis: int) -> int:
        dilated_length = (x.shape[1 + axis] - 1) * input_dilation[axis] + 1
        return dilated_length + sum(geometry.padding[axis]) - geometry.size[axis] + 1

    output_size = get_output_length(0), get_output_length(1)
    if min(output_size) < 1:
        return None
    phase_size = ceil_divide(output_size[0], input_dilation[0]), ceil_divide(output_size[1], input_dilation[1])

    def get_shared_padding(axis: int) -> Pair:
        """Returns the padding of `x` along `axis` that is sufficient for every phase."""
        period = input_dilation[axis]
        before, _ = geometry.padding[axis]
        required_length = ceil_divide(phase_size[axis] * period + geometry.size[axis] - 1 - before, period)
        return max(before // period, 0), max(required_length - x.shape[1 + axis], 0)

    shared_padding = get_shared_padding(0), get_shared_padding(1)

    def convolve_phase(padded: jax.Array, row_phase: int, column_phase: int) -> jax.Array:
        top, first_row_tap = divmod(geometry.padding[0][0] - row_phase, input_dilation[0])
        left, first_column_tap = divmod(geometry.padding[1][0] - column_phase, input_dilation[1])
        phase_kernel = kernel[first_row_tap :: input_dilation[0], first_column_tap :: input_dilation[1]]
        if not phase_kernel.size:
            return jnp.zeros_like(padded, shape=(len(padded), *phase_size, kernel.shape[3]))
        phase_padding = (top - shared_padding[0][0], 0), (left - shared_padding[1][0], 0)
        phase_geometry = Geometry(get_kernel_size(phase_kernel), (1, 1), (1, 1), phase_padding)
        return convolve(padded, phase_kernel, phase_geometry.fit_padding(padded, phase_size))

    def convolve_all_phases(padded: jax.Array) -> jax.Array:
        phases = itertools.product(range(input_dilation[0]), range(input_dilation[1]))
        return jnp.concatenate([convolve_phase(padded, *phase) for phase in phases])

    phase_outputs = call_without_fusion(convolve_all_phases, pad_images(x, shared_padding))
    return merge_phases(phase_outputs, input_dilation, output_size)
