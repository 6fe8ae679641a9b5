"""`kernels.conv`, and each CPU lowering on its own, against XLA's convolution."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxdet import kernels
from jaxdet.kernels.cpu import depthwise, direct
from jaxdet.kernels.cpu.winograd import convolve_winograd
from jaxdet.kernels.geometry import NO_PADDING, Geometry
from tests.support.platforms import emulate_platform
from tests.support.reference_networks import assert_close, make_noise, make_weights, project_to_scalar

UNIT_PADDING = (1, 1), (1, 1)
UNEVEN_PADDING = (2, 0), (-1, 3)


class Case(NamedTuple):
    lowering: Callable
    input_shape: tuple
    kernel_shape: tuple
    padding: tuple = NO_PADDING
    stride: tuple = (1, 1)
    dilation: tuple = (1, 1)

    @property
    def geometry(self):
        return Geometry(self.kernel_shape[:2], self.stride, self.dilation, self.padding)

    def make_inputs(self):
        return make_noise(*self.input_shape), make_weights(*self.kernel_shape)

    def jit_lowering(self):
        return jax.jit(functools.partial(self.lowering, geometry=self.geometry))

    def apply_conv(self, x, kernel):
        return kernels.conv(x, kernel, stride=self.stride, dilation=self.dilation, padding=self.padding)

    def apply_reference(self, x, kernel):
        return self.geometry.convolve_with_xla(x, kernel)


def bind_winograd(*tile_size):
    return functools.partial(convolve_winograd, tile_size=tile_size)


CASES = {
    "winograd in strips": Case(bind_winograd(4, 5), (1, 61, 203, 64), (3, 3, 64, 96), UNIT_PADDING),
    "winograd in batches": Case(bind_winograd(4, 4), (101, 7, 7, 128), (3, 3, 128, 128), UNIT_PADDING),
    "winograd 5x5": Case(bind_winograd(3, 2), (3, 30, 29, 64), (5, 5, 64, 96), UNEVEN_PADDING),
    "winograd 1d": Case(bind_winograd(6, 1), (1, 75, 140, 16), (5, 5, 16, 200)),
    "1x1": Case(direct.convolve_as_matmul, (2, 41, 38, 8), (1, 1, 8, 16), UNEVEN_PADDING, stride=(2, 3)),
    "single output": Case(direct.convolve_as_matmul, (9, 5, 4, 8), (4, 4, 8, 16), stride=(2, 1)),
    "im2col": Case(direct.convolve_im2col_in_chunks, (77, 14, 13, 128), (3, 3, 128, 128), UNIT_PADDING, stride=(2, 2)),
    "dilated im2col": Case(
        direct.convolve_im2col_in_chunks, (2, 20, 21, 5), (3, 2, 5, 7), UNEVEN_PADDING, stride=(1, 2), dilation=(2, 3)
    ),
    "concatenated rows": Case(
        direct.convolve_concatenated_rows, (1, 301, 203, 24), (3, 3, 24, 20), UNIT_PADDING, stride=(2, 2)
    ),
    "dilated concatenated rows": Case(
        direct.convolve_concatenated_rows, (5, 40, 41, 6), (2, 4, 6, 20), UNEVEN_PADDING, stride=(1, 3), dilation=(3, 2)
    ),
    "extra column": Case(direct.convolve_with_extra_column, (3, 30, 31, 24), (3, 3, 24, 20), dilation=(1, 2)),
    "column pairs": Case(direct.convolve_column_pairs, (2, 40, 43, 3), (5, 5, 3, 16), UNEVEN_PADDING),
    "even column pairs": Case(direct.convolve_column_pairs, (1, 60, 62, 1), (3, 6, 1, 6)),
    "depthwise": Case(
        depthwise.convolve_depthwise, (2, 21, 20, 24), (5, 3, 1, 24), UNEVEN_PADDING, stride=(2, 1), dilation=(1, 2)
    ),
    "shifted sum": Case(
        direct.convolve_as_shifted_sum, (2, 70, 61, 3), (3, 3, 3, 8), UNIT_PADDING, stride=(1, 2), dilation=(2, 1)
    ),
}
TRANSFORMED_CASE_NAMES = ["winograd 5x5", "1x1", "column pairs", "depthwise", "shifted sum"]


def compute_batched_gradients(function, x, kernel):
    gradient_function = jax.grad(lambda x, kernel: project_to_scalar(function(x, kernel)), (0, 1))
    return jax.jit(jax.vmap(gradient_function, (0, None)))(np.stack([x, 1 - x]), kernel)


@pytest.mark.parametrize("name", CASES)
def test_conv_and_lowering_match_xla(name):
    case = CASES[name]
    x, kernel = case.make_inputs()
    expected = case.apply_reference(x, kernel)
    assert_close(case.jit_lowering()(x, kernel), expected, 4e-5)
    assert_close(jax.jit(case.apply_conv)(x, kernel), expected, 4e-5)


@pytest.mark.parametrize("name", CASES)
def test_lowering_propagates_outliers_only_to_outputs_that_read_them(name):
    case = CASES[name]
    lowering = case.jit_lowering()
    x, kernel = case.make_inputs()
    outlier_mask = np.zeros_like(x)
    outlier_mask[-1, 2, 2:4] = 1
    is_unaffected = case.apply_reference(outlier_mask, np.ones_like(kernel)) == 0
    for finite_x in (x, np.zeros_like(x)):
        expected = case.apply_reference(finite_x, kernel)[is_unaffected]
        for outlier in (np.nan, -np.inf, -3e38, 1e15, -9999):
            actual = lowering(np.where(outlier_mask, np.float32(outlier), finite_x), kernel)
            assert_close(actual[is_unaffected], expected, 4e-5)


@pytest.mark.parametrize("name", TRANSFORMED_CASE_NAMES)
def test_conv_gradients_under_vmap_match_xla(name):
    case = CASES[name]
    inputs = case.make_inputs()
    expected = compute_batched_gradients(case.apply_reference, *inputs)
    assert_close(compute_batched_gradients(case.apply_conv, *inputs), expected, 1e-4)


@pytest.mark.parametrize("name", TRANSFORMED_CASE_NAMES)
def test_conv_in_bfloat16_matches_xla(name):
    case = CASES[name]
    x, kernel = map(jnp.bfloat16, case.make_inputs())
    assert_close(jax.jit(case.apply_conv)(x, kernel), case.apply_reference(x, kernel), 1e-2)


def test_conv_on_accelerator_matches_cpu_values_and_gradients():
    case = CASES["depthwise"]
    inputs = case.make_inputs()
    expected = jax.jit(case.apply_conv)(*inputs), compute_batched_gradients(case.apply_conv, *inputs)
    with emulate_platform("cuda"):
        actual = jax.jit(case.apply_conv)(*inputs), compute_batched_gradients(case.apply_conv, *inputs)
    assert_close(actual, expected, 1e-4)


def test_conv_supports_second_derivatives_inside_scan():
    """On jax 0.11.2 this requires the `primal` argument of `with_derivative_of`."""
    case = Case(direct.convolve_as_shifted_sum, (1, 40, 40, 1), (2, 2, 1, 2), UNIT_PADDING)
    x, kernel = case.make_inputs()

    def compute_second_derivative(function):
        def compute_loss(kernel):
            return jnp.square(lax.map(lambda x: function(x, kernel), np.stack([x, -x]))).sum()

        return jax.jit(jax.grad(lambda kernel: jax.grad(compute_loss)(kernel).sum()))(kernel)

    assert_close(compute_second_derivative(case.apply_conv), compute_second_derivative(case.apply_reference), 1e-4)


def test_conv_uses_winograd_on_relu_activations():
    """The rounding differs from XLA's, which shows that the guard did not select the direct fallback."""
    case = CASES["winograd in batches"]
    x, kernel = case.make_inputs()
    x = np.maximum(x, 0)
    assert "f32[36," in str(jax.make_jaxpr(case.apply_conv)(x, kernel))
    assert (jax.jit(case.apply_conv)(x, kernel) != case.apply_reference(x, kernel)).mean() > 0.9


def test_winograd_guard_accepts_partial_last_strip():
    """Every row has a similar rounding error, which shows that no strip took the direct fallback."""
    case = Case(bind_winograd(4, 4), (1, 130, 48, 96), (3, 3, 96, 96), UNIT_PADDING)
    x, kernel = case.make_inputs()
    row_errors = np.abs(case.jit_lowering()(x, kernel) - case.apply_reference(x, kernel)).mean(axis=(0, 2, 3))
    assert row_errors.min() > row_errors.max() / 5
