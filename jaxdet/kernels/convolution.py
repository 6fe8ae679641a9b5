"""Convolution, with a CPU lowering that is selected by shape."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.typing import DTypeLike

from jaxdet.kernels.cpu import depthwise, direct, dispatch
from jaxdet.kernels.cpu.winograd import select_tile_length
from jaxdet.kernels.derivatives import with_derivative_of
from jaxdet.kernels.geometry import NO_PADDING, Geometry, Padding, Pair, ceil_divide, get_kernel_size

# Automatic differentiation of these lowerings is fast. The others take the derivatives of im2col.
_DIFFERENTIABLE_LOWERINGS = depthwise.convolve_depthwise, direct.convolve_as_matmul


def conv(
    x: jax.Array,
    kernel: jax.Array,
    *,
    stride: Pair = (1, 1),
    padding: Padding = NO_PADDING,
    dilation: Pair = (1, 1),
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """Computes `lax.conv_general_dilated` of a batch of channels-last images, faster on CPU.

    Other platforms run the default convolution. A NaN or an outlier affects only the outputs that read it.

    Args:
        x: An `[N, H, W, C]` array.
        kernel: An `[h, w, C / groups, features]` array.
        stride: The distance between outputs along rows and columns.
        padding: The `(before, after)` padding of rows and columns. Negative values crop.
        dilation: The distance between taps along rows and columns.
        precision: The precision of the default convolution.
        preferred_element_type: The dtype of the result. A dtype other than that of `x` selects the default convolution.

    Example:
        >>> conv(jnp.ones((1, 8, 8, 3)), jnp.ones((3, 3, 3, 16)), padding=((1, 1), (1, 1))).shape
        (1, 8, 8, 16)
    """
    geometry = Geometry(get_kernel_size(kernel), stride, dilation, padding)
    convolve_with_xla = functools.partial(
        geometry.convolve_with_xla, precision=precision, preferred_element_type=preferred_element_type
    )
    has_supported_dtype = x.dtype in (jnp.float32, jnp.bfloat16) and preferred_element_type in (None, x.dtype)
    is_empty = not len(x) or not kernel.size or min(geometry.get_output_size(x)) < 1
    if not has_supported_dtype or is_empty:
        return convolve_with_xla(x, kernel)

    lowering = dispatch.select_lowering(x, kernel, geometry, guarded=True)
    convolve_im2col = functools.partial(direct.convolve_im2col, geometry=geometry)
    if lowering is None:
        convolve_on_cpu = with_derivative_of(convolve_im2col, convolve_with_xla, primal=convolve_with_xla)
    elif lowering in _DIFFERENTIABLE_LOWERINGS:
        convolve_on_cpu = functools.partial(lowering, geometry=geometry)
    else:
        apply_lowering = functools.partial(lowering, geometry=geometry)
        # Under plain `vmap`, a guard's `cond` would run both of its branches.
        convolve_on_cpu = with_derivative_of(convolve_im2col, sequential_vmap(apply_lowering), primal=apply_lowering)
    return lax.platform_dependent(x, kernel, cpu=convolve_on_cpu, default=convolve_with_xla)


def estimate_axis_cost(kernel_shape: tuple[int, ...], stride: Pair, axis: int, output_length: int) -> float:
    """Estimates the relative CPU time of `conv` for `output_length` outputs along `axis` (0 for rows, 1 for columns).

    A caller that can split its work into images of any size uses this to choose the size.
    """
    if dispatch.is_winograd_kernel(kernel_shape, stride, guarded=True):
        tap_count = kernel_shape[axis]
        tile_length = select_tile_length(output_length, tap_count, dispatch.MAX_WINOGRAD_PRODUCTS)
        fallback_penalty = 8 if output_length < dispatch.MIN_WINOGRAD_OUTPUT_LENGTH else 0
        return ceil_divide(output_length, tile_length) * (tile_length + tap_count - 1) + fallback_penalty
    row_overhead = 4 if axis == 1 else 0  # XLA's convolution multiplies one row at a time, so short rows are slow
    return output_length + row_overhead
