"""`tuned` preserves values and derivatives under every transformation."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from jaxdet.kernels import tuned
from tests.support.reference_networks import assert_close, make_noise, make_weights, project_to_scalar

UNEVEN_PADDING = (2, 0), (-1, 3)
# Each case holds the input shape, kernel shape, stride, dilation and padding. These use no convolution of XLA.
OPTIMIZED_CASES = {
    "1x1": ((2, 9, 8, 8), (1, 1, 8, 16), (1, 1), (1, 1), "SAME"),
    "strided 1x1": ((2, 9, 8, 8), (1, 1, 8, 16), (2, 3), (1, 1), UNEVEN_PADDING),
    "strided": ((3, 12, 11, 16), (3, 3, 16, 24), (2, 2), (1, 1), "SAME"),
    "im2col in chunks": ((3, 45, 40, 48), (5, 3, 48, 16), (1, 1), (1, 1), UNEVEN_PADDING),
    "winograd in strips": ((1, 70, 150, 64), (3, 3, 64, 72), (1, 1), (1, 1), "SAME"),
    "winograd row by row, in place": ((1, 65, 62, 256), (3, 3, 256, 256), (1, 1), (1, 1), "SAME"),
    "dilated winograd": ((7, 37, 34, 64), (3, 3, 64, 64), (1, 1), (2, 2), UNEVEN_PADDING),
    "winograd on small map": ((2, 11, 13, 192), (3, 3, 192, 192), (1, 1), (1, 1), "SAME"),
    "winograd 5x5": ((1, 40, 40, 64), (5, 5, 64, 96), (1, 1), (1, 1), "SAME"),
    "depthwise": ((2, 9, 8, 8), (3, 3, 1, 8), (1, 1), (1, 1), "SAME"),
    "wide strided depthwise": ((2, 9, 55, 8), (5, 3, 1, 8), (2, 2), (1, 1), UNEVEN_PADDING),
    "dilated depthwise": ((2, 9, 8, 8), (2, 3, 1, 8), (1, 1), (3, 2), UNEVEN_PADDING),
    "taps that read only padding": ((3, 2, 1, 8), (5, 5, 1, 8), (1, 1), (1, 1), "SAME"),
}
# These may use XLA's convolution for the layer or for a gradient.
FALLBACK_CASES = {
    "strided with many channels": ((1, 123, 122, 128), (3, 3, 128, 8), (2, 2), (1, 1), "SAME"),
    "grouped": ((2, 9, 8, 8), (3, 3, 2, 8), (1, 1), (1, 1), "SAME"),
    "depth multiplier": ((2, 9, 8, 4), (3, 3, 1, 8), (2, 1), (1, 1), "SAME"),
    "strided and dilated": ((2, 9, 8, 4), (3, 2, 4, 8), (2, 2), (2, 3), "SAME"),
    "empty batch": ((0, 9, 8, 4), (3, 3, 4, 8), (1, 1), (1, 1), "SAME"),
}
CASES = OPTIMIZED_CASES | FALLBACK_CASES

X = make_noise(2, 4, 5, 4)
KERNEL = make_weights(2, 2, 1, 4)


def apply_conv(x, kernel, stride=(1, 1), dilation=(1, 1), padding="SAME"):
    return lax.conv_general_dilated(
        x,
        kernel,
        stride,
        padding,
        rhs_dilation=dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[3] // kernel.shape[2],
    )


def apply_network(x, kernel):
    """Applies a depthwise layer inside `jit`, a max pool and a 1x1 layer."""
    x = jax.jit(apply_conv)(x, kernel)
    x = nnx.max_pool(x, (2, 2), (2, 1), "SAME")
    return apply_conv(jnp.tanh(x), make_weights(1, 1, 4, 3))


def make_gradient_function(function):
    """Returns a jitted function of `(x, kernel)` that returns both gradients and the output of `function`."""

    def compute_loss(x, kernel):
        output = function(x, kernel)
        return project_to_scalar(output), output

    return jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))


@pytest.mark.parametrize("name", CASES)
def test_tuned_convolution_matches_xla_values_and_gradients(name):
    input_shape, kernel_shape, stride, dilation, padding = CASES[name]
    inputs = make_noise(*input_shape), make_weights(*kernel_shape)
    function = functools.partial(apply_conv, stride=stride, dilation=dilation, padding=padding)
    lowered = make_gradient_function(tuned(function)).lower(*inputs)
    assert name in FALLBACK_CASES or "stablehlo.convolution" not in lowered.as_text()
    assert_close(lowered.compile()(*inputs), make_gradient_function(function)(*inputs), 4e-5)


def test_tuned_convolution_with_large_winograd_tiles_has_bounded_error():
    x = make_noise(1, 101, 121, 256)
    kernel = make_weights(3, 3, 256, 256)
    expected_last_rows = apply_conv(x[:, -21:], kernel)[:, 1:]
    assert_close(jax.jit(tuned(apply_conv))(x, kernel)[:, -20:], expected_last_rows, 1e-4)


def test_tuned_convolution_crops_with_negative_padding():
    """On jaxlib 0.11.2, XLA's convolution reads outside this image."""
    x = make_noise(3, 6, 29, 8)
    kernel = make_weights(1, 2, 8, 2)
    cropped = np.pad(x[:, 2:, 1:], ((0, 0), (0, 2), (0, 1), (0, 0)))
    actual = tuned(lambda: apply_conv(x, kernel, (2, 3), padding=((-2, 2), (-1, 1))))()
    assert_close(actual, apply_conv(cropped, kernel, (2, 3), padding="VALID"))


def apply_vmap_over_inputs(function, x, kernel):
    return jax.vmap(function, (1, None))(jnp.stack([x, -x], 1), kernel)


def apply_vmap_over_kernels(function, x, kernel):
    return jax.vmap(function, (None, 0))(x, jnp.stack([kernel, -kernel]))


def apply_vmap_of_grad(function, x, kernel):
    (_, kernel_gradients), _ = jax.vmap(make_gradient_function(function), (0, None))(x[:, None], kernel)
    return kernel_gradients


def apply_jvp(function, x, kernel):
    _, tangent = jax.jvp(function, (x, kernel), (x * x, kernel * kernel))
    return tangent


def apply_checkpoint(function, x, kernel):
    return jax.checkpoint(function)(x, kernel)


def apply_scan(function, x, kernel):
    return lax.map(lambda image: function(image[None], kernel), x)


def apply_shard_map(function, x, kernel):
    mesh = jax.make_mesh((1,), ("images",), (jax.sharding.AxisType.Auto,))
    spec = jax.P("images")
    return jax.shard_map(function, mesh=mesh, in_specs=(spec, jax.P()), out_specs=spec)(x, kernel)


@pytest.mark.parametrize(
    "transformation",
    [
        apply_vmap_over_inputs,
        apply_vmap_over_kernels,
        apply_vmap_of_grad,
        apply_jvp,
        apply_checkpoint,
        apply_scan,
        apply_shard_map,
    ],
)
def test_tuned_composes_with_transformation(transformation):
    expected = make_gradient_function(functools.partial(transformation, apply_network))(X, KERNEL)
    actual = make_gradient_function(functools.partial(transformation, tuned(apply_network)))(X, KERNEL)
    assert_close(actual, expected, 1e-5)


def test_tuned_runs_eagerly_on_pytrees_and_keyword_arguments():
    function = tuned(lambda inputs, *, scale: {"output": scale * apply_network(*inputs)})
    assert_close(function((X, KERNEL), scale=2.0)["output"], 2 * apply_network(X, KERNEL), 1e-5)


def test_tuned_leaves_bfloat16_unchanged_with_jit_disabled():
    inputs = jnp.bfloat16(X), jnp.bfloat16(KERNEL)
    with jax.disable_jit():
        np.testing.assert_array_equal(tuned(apply_conv)(*inputs), apply_conv(*inputs), strict=True)


def test_tuned_reflects_updates_to_module():
    layer = nnx.Conv(4, 2, (1, 1), rngs=nnx.Rngs(0))
    function = tuned(layer)
    previous_output = function(X)
    layer.bias[...] += 1
    assert_close(function(X), previous_output + 1, 1e-5)


def apply_control_flow(x, kernel):
    """Applies a convolution whose custom JVP multiplies by 7, inside a branch inside a loop."""
    custom_conv = jax.custom_jvp(lambda x, kernel: apply_conv(x, kernel))
    custom_conv.defjvp(lambda primals, tangents: (apply_conv(*primals), 7 * tangents[0]))
    return lax.fori_loop(0, 2, lambda index, x: lax.cond(index > 0, custom_conv, lambda x, _: x, x, kernel), x)


def test_tuned_rewrites_convolutions_inside_loops_and_branches():
    assert "stablehlo.convolution" not in jax.jit(tuned(apply_control_flow)).lower(X, KERNEL).as_text()


def test_tuned_preserves_custom_derivatives():
    gradient = jax.jit(jax.grad(lambda x: tuned(apply_control_flow)(x, KERNEL).sum()))(X)
    assert_close(gradient, np.full_like(X, 7))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_tuned_lowers_to_default_operations_on_accelerators(platform):
    def list_operations(function):
        exported = jax.export.export(make_gradient_function(function), platforms=[platform])(X, KERNEL)
        return sorted(re.findall(r"stablehlo\.(convolution|reduce_window|dot_general|while)", exported.mlir_module()))

    assert list_operations(tuned(apply_network)) == list_operations(apply_network)


@pytest.mark.parametrize("batch_size", ["n", "2"])
def test_tuned_exports_for_several_platforms_with_symbolic_or_static_batch(batch_size):
    input_spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch_size}, 4, 5, 4"), X.dtype)
    function = jax.jit(tuned(functools.partial(apply_network, kernel=KERNEL)))
    exported = jax.export.export(function, platforms=["cpu", "cuda"])(input_spec)
    assert_close(exported.call(X), apply_network(X, KERNEL), 1e-5)
