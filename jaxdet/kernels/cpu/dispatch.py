"""Selection of a CPU lowering for each convolution, convolution gradient and max pool.

`select_lowering` is the table of convolution algorithms. `kernels.conv` uses it with `guarded=True`. `kernels.tuned`
uses it through `lower_convolution`, with `guarded=False`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdet.kernels.cpu import depthwise, direct, polyphase, winograd
from jaxdet.kernels.fusion import add_data_dependency
from jaxdet.kernels.geometry import Geometry, Padding, Pair, ceil_divide, get_image_size, get_kernel_size
from jaxdet.kernels.pooling import pool

type Lowering = Callable[..., jax.Array]
"""A function of `(x, kernel, geometry)` that computes a convolution."""

MIN_WINOGRAD_OUTPUT_LENGTH = 4
# Winograd products along one side of a tile. The rounding error of both limits is about 1e-5.
MAX_WINOGRAD_PRODUCTS = 7
_MAX_1D_WINOGRAD_PRODUCTS = 10

_MAX_TAPS = 49
_MIN_POSITIONS = 1536  # with fewer outputs, rearranging the weights costs more than it saves
_MAX_IM2COL_BYTES = 16 << 20

_CHANNELS_LAST_SPEC = (0, 3, 1, 2)
_TRANSPOSED_KERNEL_SPEC = (2, 3, 0, 1)
_WEIGHT_GRADIENT_DIMENSION_NUMBERS = (3, 0, 1, 2), (3, 0, 1, 2), (2, 3, 0, 1)


class _WinogradThresholds(NamedTuple):
    """The conditions under which two-dimensional Winograd is selected for a kernel with at least 64 channels.

    Attributes:
        min_wider_channels: The minimum for the larger of the input and output channel counts.
        min_positions: The minimum number of output positions over all images.
        min_positions_per_channel: The minimum ratio of output positions to input channels.
        min_multiplications: The minimum product of output positions, input channels and output channels.
        max_products: The maximum number of products along one side of a tile.
        allows_dilation: Whether dilated convolutions qualify.
    """

    min_wider_channels: int
    min_positions: int
    min_positions_per_channel: float
    min_multiplications: int
    max_products: int
    allows_dilation: bool


# A guard compiles a direct convolution beside each Winograd one. On smaller layers, that adds about a third to the
# compilation time of a sweep, which is far more than one call saves.
_LARGE_LAYER_THRESHOLDS = _WinogradThresholds(
    min_wider_channels=96,
    min_positions=_MIN_POSITIONS,
    min_positions_per_channel=3.5,
    min_multiplications=0,
    max_products=MAX_WINOGRAD_PRODUCTS,
    allows_dilation=False,
)
_SMALL_LAYER_THRESHOLDS = _WinogradThresholds(
    min_wider_channels=64,
    min_positions=256,
    min_positions_per_channel=0,
    min_multiplications=10**7,
    max_products=6,
    allows_dilation=True,
)
_WINOGRAD_THRESHOLDS = {  # by kernel size and `guarded`
    ((3, 3), False): _SMALL_LAYER_THRESHOLDS,
    ((3, 3), True): _LARGE_LAYER_THRESHOLDS,
    ((5, 5), False): _LARGE_LAYER_THRESHOLDS,
    ((5, 5), True): _LARGE_LAYER_THRESHOLDS,
}


def select_lowering(x: jax.Array, kernel: jax.Array, geometry: Geometry, *, guarded: bool) -> Lowering | None:
    """Returns the fastest CPU lowering for these shapes, or `None` if that is XLA's convolution.

    Args:
        x: A non-empty `[N, H, W, C]` input.
        kernel: An `[h, w, C / groups, features]` kernel.
        geometry: The geometry of the convolution.
        guarded: Whether Winograd lowerings check the dynamic range of their input, so that a NaN or an outlier affects
            only the outputs that read it.
    """
    kernel_height, kernel_width, channel_count, feature_count = kernel.shape
    tap_count = kernel_height * kernel_width
    height, width = geometry.get_output_size(x)
    position_count = _count_positions(x, geometry)

    if channel_count != x.shape[3]:
        is_depthwise = channel_count == 1 and feature_count == x.shape[3]
        return depthwise.convolve_depthwise if is_depthwise and tap_count <= _MAX_TAPS else None
    if tap_count == 1:
        return direct.convolve_as_matmul
    tile_size = _select_winograd_tile(x, feature_count, geometry, guarded=guarded)
    if tile_size is not None:
        return functools.partial(_convolve_winograd, tile_size=tile_size, guarded=guarded)
    if not guarded:  # only the layers and gradients of `tuned` networks prefer im2col at these sizes
        if channel_count >= 16 and 4 * position_count * tap_count * channel_count <= _MAX_IM2COL_BYTES:
            return direct.convolve_im2col
        if channel_count >= 128 and geometry.stride != (1, 1):
            return direct.convolve_im2col_in_chunks
    if height == width == 1 and geometry.dilation == (1, 1):
        return direct.convolve_as_matmul
    if position_count < _MIN_POSITIONS:
        return None
    if channel_count <= 4 and tap_count <= 9 and channel_count * feature_count <= 64:
        return direct.convolve_as_shifted_sum
    if geometry.dilation == geometry.stride == (1, 1) and min(height, width) >= MIN_WINOGRAD_OUTPUT_LENGTH:
        if 4 <= kernel_height <= 7 and kernel_width * channel_count >= 64 and feature_count >= 192:
            tile_height = winograd.select_tile_length(height, kernel_height, _MAX_1D_WINOGRAD_PRODUCTS)
            return functools.partial(winograd.convolve_winograd, tile_size=(tile_height, 1), guarded=guarded)
        if kernel_width >= 5 and channel_count <= 4 and feature_count <= 16 and width >= 24:
            return direct.convolve_column_pairs
    if min(channel_count, feature_count) >= 128 and width <= 8:  # XLA's convolution multiplies one row at a time
        return direct.convolve_im2col_in_chunks
    return None


def is_winograd_kernel(kernel_shape: tuple[int, ...], stride: Pair, *, guarded: bool) -> bool:
    """Returns whether two-dimensional Winograd is selected for this kernel, given a large enough input."""
    kernel_height, kernel_width, *channel_counts = kernel_shape
    thresholds = _WINOGRAD_THRESHOLDS.get(((kernel_height, kernel_width), guarded))
    if thresholds is None or stride != (1, 1):
        return False
    return min(channel_counts) >= 64 and max(channel_counts) >= thresholds.min_wider_channels


def _select_winograd_tile(x: jax.Array, feature_count: int, geometry: Geometry, *, guarded: bool) -> Pair | None:
    """Returns the tile size for two-dimensional Winograd, or `None` if another lowering is faster."""
    channel_count = x.shape[3]
    if not is_winograd_kernel((*geometry.size, channel_count, feature_count), geometry.stride, guarded=guarded):
        return None
    height, width = geometry.get_output_size(x)
    phase_height = ceil_divide(height, geometry.dilation[0])
    phase_width = ceil_divide(width, geometry.dilation[1])
    if min(phase_height, phase_width) < MIN_WINOGRAD_OUTPUT_LENGTH:
        return None
    thresholds = _WINOGRAD_THRESHOLDS[geometry.size, guarded]
    position_count = _count_positions(x, geometry)
    if (
        (geometry.dilation != (1, 1) and not thresholds.allows_dilation)
        or position_count < thresholds.min_positions
        or position_count < thresholds.min_positions_per_channel * channel_count
        or position_count * channel_count * feature_count < thresholds.min_multiplications
    ):
        return None
    # With few positions, the filter transform of a tile larger than 2x2 costs more than the tile saves.
    max_products = thresholds.max_products if position_count >= 768 else 4
    tile_height = winograd.select_tile_length(phase_height, geometry.size[0], max_products)
    tile_width = winograd.select_tile_length(phase_width, geometry.size[1], max_products)
    return tile_height, tile_width


def _convolve_winograd(
    x: jax.Array, kernel: jax.Array, geometry: Geometry, *, tile_size: Pair, guarded: bool
) -> jax.Array:
    """Applies two-dimensional Winograd. Unguarded 3x3 layers may be dilated, and select a variant by their size."""
    if guarded or geometry.size != (3, 3):
        return winograd.convolve_winograd(x, kernel, geometry, tile_size, guarded=guarded)
    output_size = geometry.get_output_size(x)
    phases, phase_geometry = polyphase.remove_dilation(x, geometry)
    kernel = add_data_dependency(kernel, phases)
    channel_count, feature_count = kernel.shape[2:]
    if min(channel_count, feature_count) >= 256 and _count_positions(phases, phase_geometry) >= 4000:
        # The large maps of a feature pyramid take larger tiles, which have five times the rounding error.
        if math.prod(phase_geometry.get_output_size(phases)) >= 12_000:
            tile_size = 6, 6
        output = winograd.convolve_winograd_row_by_row(phases, kernel, phase_geometry, tile_size)
    else:
        output = winograd.convolve_winograd(
            phases, kernel, phase_geometry, tile_size, large_chunks=feature_count < 256, guarded=False
        )
    return polyphase.merge_phases(output, geometry.dilation, output_size)


def _count_positions(x: jax.Array, geometry: Geometry) -> int:
    """Returns the number of output positions over all images."""
    return len(x) * math.prod(geometry.get_output_size(x))


def lower_convolution(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    window_strides: Pair,
    padding: Padding,
    lhs_dilation: Pair,
    rhs_dilation: Pair,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: DTypeLike | None,
    **_: object,
) -> jax.Array | None:
    """Computes `conv_general_dilated_p` with these parameters, or returns `None` where XLA's lowering should run.

    The parameters show whether the operation is a channels-last layer, its input gradient or its weight gradient.
    """
    if lhs.ndim != 4 or preferred_element_type not in (None, lhs.dtype):
        return None
    (top, bottom), (left, right) = padding
    padding = (int(top), int(bottom)), (int(left), int(right))

    if dimension_numbers == _WEIGHT_GRADIENT_DIMENSION_NUMBERS and feature_group_count == 1 and lhs_dilation == (1, 1):
        # `rhs` is the cotangent and acts as the filter. The layer's stride and dilation have exchanged roles.
        kernel_size = Geometry(get_image_size(rhs), window_strides, rhs_dilation, padding).get_output_size(lhs)
        if min(kernel_size) < 1 or math.prod(kernel_size) > _MAX_TAPS:
            return None
        layer_geometry = Geometry(kernel_size, stride=rhs_dilation, dilation=window_strides, padding=padding)
        return _compute_weight_gradient(lhs, rhs, layer_geometry, batch_group_count)

    lhs_spec, rhs_spec, out_spec = dimension_numbers
    if not lhs_spec == out_spec == _CHANNELS_LAST_SPEC or batch_group_count != 1:
        return None
    if rhs_spec == _TRANSPOSED_KERNEL_SPEC and rhs.shape[:2] == (1, 1):
        kernel = rhs.reshape(rhs.shape[2:]).T[None, None]  # XLA folds a transpose into a product only for a matrix
    else:
        kernel = rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
    geometry = Geometry(get_kernel_size(kernel), window_strides, rhs_dilation, padding)
    is_grouped = feature_group_count > 1
    is_depthwise = kernel.shape[2:] == (1, feature_group_count)
    if (is_grouped and not is_depthwise) or math.prod(geometry.size) > _MAX_TAPS:
        return None
    if lhs_dilation == (1, 1):
        return _convolve_unguarded(lhs, kernel, geometry) if min(geometry.get_output_size(lhs)) > 0 else None
    if window_strides == rhs_dilation == (1, 1):
        convolve_phase = depthwise.convolve_depthwise_fusible if is_grouped else _convolve_unguarded
        return polyphase.convolve_transposed(convolve_phase, lhs, kernel, geometry, lhs_dilation)
    return None


def _convolve_unguarded(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Computes a layer or one phase of an input gradient, skipping the taps that read only padding.

    Winograd runs with `guarded=False`: cotangents are sparse, so the dynamic-range check would always select the direct
    fallback.
    """
    geometry, ((first_row, _), (first_column, _)) = geometry.trim_taps(x)
    kernel = kernel[first_row:, first_column:][: geometry.size[0], : geometry.size[1]]
    lowering = select_lowering(x, kernel, geometry, guarded=False)
    return geometry.convolve_with_xla(x, kernel) if lowering is None else lowering(x, kernel, geometry)


def _compute_weight_gradient(
    x: jax.Array, cotangent: jax.Array, geometry: Geometry, group_count: int
) -> jax.Array | None:
    """Computes the `[h, w, C / groups, features]` kernel gradient from a layer's input and its output's cotangent.

    Returns `None` for a grouped layer that is not depthwise.
    """
    feature_count = cotangent.shape[3]
    if group_count != 1 and not group_count == x.shape[3] == feature_count:
        return None
    geometry, removed_taps = geometry.fit_padding(x, get_image_size(cotangent)).trim_taps(x)
    tile_size = _select_winograd_tile(x, feature_count, geometry, guarded=False)
    if group_count != 1:
        gradient = depthwise.compute_weight_gradient(x, cotangent, geometry)
    elif tile_size is not None and geometry.size == (3, 3):
        phases, phase_geometry = polyphase.remove_dilation(x, geometry)
        cotangent_phases = polyphase.split_phases(cotangent, geometry.dilation)
        gradient = winograd.compute_weight_gradient(phases, cotangent_phases, phase_geometry, tile_size)
    else:
        gradient = direct.compute_weight_gradient(x, cotangent, geometry)
    return jnp.pad(gradient, (*removed_taps, (0, 0), (0, 0)))


def lower_max_pool(
    x: jax.Array,
    *,
    window_dimensions: tuple[int, ...],
    window_strides: tuple[int, ...],
    padding: tuple[Pair, ...],
    base_dilation: tuple[int, ...],
    window_dilation: tuple[int, ...],
) -> jax.Array | None:
    """Computes `reduce_window_max_p` if it pools only `H` and `W` of `[..., H, W, C]`, and otherwise returns `None`."""
    if x.ndim < 3 or set(base_dilation) != {1}:
        return None
    axis_parameters = list(zip(window_dimensions, window_strides, padding, window_dilation, strict=True))
    unpooled_parameters = 1, 1, (0, 0), 1
    if any(parameters != unpooled_parameters for parameters in (*axis_parameters[:-3], axis_parameters[-1])):
        return None
    output = pool(
        x.reshape(-1, *x.shape[-3:]),
        "max",
        (window_dimensions[-3], window_dimensions[-2]),
        stride=(window_strides[-3], window_strides[-2]),
        padding=(padding[-3], padding[-2]),
        dilation=(window_dilation[-3], window_dilation[-2]),
    )
    return output.reshape(*x.shape[:-3], *output.shape[1:])
