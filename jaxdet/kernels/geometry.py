"""The geometry of a sliding filter: output sizes, padding and the slices that its taps read."""

from dataclasses import dataclass, replace
from typing import Self

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

type Pair = tuple[int, int]
type Padding = tuple[Pair, Pair]

NO_PADDING = ((0, 0), (0, 0))
DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")


@dataclass(frozen=True)
class Geometry:
    """How a filter slides over `[N, H, W, C]` arrays. In its methods, `axis` is 0 for rows and 1 for columns.

    Attributes:
        size: The number of taps along rows and columns.
        stride: The distance between outputs along rows and columns.
        dilation: The distance between taps along rows and columns.
        padding: The `(before, after)` padding of rows and columns. Negative values crop.
    """

    size: Pair
    stride: Pair
    dilation: Pair
    padding: Padding

    def get_input_length(self, axis: int, output_length: int) -> int:
        """Returns the length of padded input that `output_length` consecutive outputs read along `axis`."""
        return (output_length - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1

    def get_output_size(self, x: jax.Array) -> Pair:
        """Returns the height and width of the output for the input `x`. They are below 1 if `x` is too small."""

        def get_output_length(axis: int) -> int:
            padded_length = x.shape[1 + axis] + sum(self.padding[axis])
            return (padded_length - self.get_input_length(axis, 1)) // self.stride[axis] + 1

        return get_output_length(0), get_output_length(1)

    def fit_padding(self, x: jax.Array, output_size: Pair) -> Self:
        """Returns a copy with the minimum bottom and right padding for which `x` gives `output_size`."""
        (top, _), (left, _) = self.padding
        bottom = self.get_input_length(0, output_size[0]) - x.shape[1] - top
        right = self.get_input_length(1, output_size[1]) - x.shape[2] - left
        return replace(self, padding=((top, bottom), (left, right)))

    def trim_taps(self, x: jax.Array) -> tuple[Self, Padding]:
        """Removes the outer taps that read only the padding of `x`.

        Returns:
            The new geometry, and the `(before, after)` numbers of removed taps along rows and columns.
        """

        def trim_axis(axis: int) -> tuple[int, Pair, Pair]:
            before, after = self.padding[axis]
            dilation = self.dilation[axis]
            max_tap = self.size[axis] - 1
            last_output_offset = (self.get_output_size(x)[axis] - 1) * self.stride[axis]
            first_tap = min(max(ceil_divide(before - last_output_offset, dilation), 0), max_tap)
            last_tap = min(max((before + x.shape[1 + axis] - 1) // dilation, first_tap), max_tap)
            padding = before - first_tap * dilation, after - (max_tap - last_tap) * dilation
            return last_tap - first_tap + 1, padding, (first_tap, max_tap - last_tap)

        height, row_padding, removed_rows = trim_axis(0)
        width, column_padding, removed_columns = trim_axis(1)
        trimmed = replace(self, size=(height, width), padding=(row_padding, column_padding))
        return trimmed, (removed_rows, removed_columns)

    def convolve_with_xla(
        self,
        x: jax.Array,
        kernel: jax.Array,
        *,
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
    ) -> jax.Array:
        """Applies `lax.conv_general_dilated` with an `[h, w, C / groups, features]` kernel."""
        padding = self.padding
        has_negative_padding = min(*padding[0], *padding[1]) < 0
        if has_negative_padding and min(self.get_output_size(x)) > 0:
            # With negative padding, the CPU convolution of jaxlib 0.11.2 can read outside the cropped image.
            x = pad_images(x, padding)
            padding = NO_PADDING
        return lax.conv_general_dilated(
            x,
            kernel,
            self.stride,
            padding,
            rhs_dilation=self.dilation,
            dimension_numbers=DIMENSION_NUMBERS,
            feature_group_count=x.shape[3] // kernel.shape[2],
            precision=precision,
            preferred_element_type=preferred_element_type,
        )

    def slice_axis_taps(self, padded: jax.Array, axis: int, output_length: int) -> list[jax.Array]:
        """Returns, for each tap along `axis`, the slice of the padded input that it reads."""
        return slice_shifted(padded, 1 + axis, self.size[axis], self.dilation[axis], output_length, self.stride[axis])

    def slice_taps(self, padded: jax.Array, output_size: Pair) -> list[jax.Array]:
        """Returns, for each tap in row-major order, the `[N, *output_size, C]` slice of the padded input it reads."""
        row_slices = self.slice_axis_taps(padded, 0, output_size[0])
        return [tap for row_slice in row_slices for tap in self.slice_axis_taps(row_slice, 1, output_size[1])]


def ceil_divide(numerator: int, denominator: int) -> int:
    """Divides two integers, rounding up."""
    return -(-numerator // denominator)


def get_image_size(x: jax.Array) -> Pair:
    """Returns the height and width of `[N, H, W, C]`."""
    return x.shape[1], x.shape[2]


def get_kernel_size(kernel: jax.Array) -> Pair:
    """Returns the height and width of `[h, w, C / groups, features]`."""
    return kernel.shape[0], kernel.shape[1]


def slice_shifted(x: jax.Array, axis: int, count: int, shift: int, length: int, stride: int) -> list[jax.Array]:
    """Returns `count` slices along `axis` that start `shift` apart, each of `length` elements at `stride`."""
    extent = (length - 1) * stride + 1
    return [lax.slice_in_dim(x, index * shift, index * shift + extent, stride, axis) for index in range(count)]


def pad_images(x: jax.Array, padding: Padding, value: ArrayLike = 0) -> jax.Array:
    """Pads the rows and columns of `[N, H, W, C]` with `value`. Negative padding crops."""
    padding_config = [(before, after, 0) for before, after in ((0, 0), *padding, (0, 0))]
    return lax.pad(x, lax.convert_element_type(value, x.dtype), padding_config)
