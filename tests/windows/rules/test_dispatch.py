"""Each type of layer matches slicing in value and gradient, and shares computation where it has a sharing rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdet
from tests.support.reference_networks import (
    apply_conv,
    apply_conv_layer,
    apply_dense,
    apply_pool,
    make_noise,
    make_weights,
)
from tests.support.sweep_cases import assert_sweep_matches_slicing

IMAGE = make_noise(35, 44, 4)
KERNEL = make_weights(3, 3, 4, 4)
HEAD_GRID = {"window": (16, 20), "stride": (2, 3)}
LAYER_GRID = HEAD_GRID | {"window": (18, 22)}  # The unpadded first convolution outputs 16x20.
PAD_WIDTHS = ((1, 2), (2, 1), (0, 0))


def apply_channels_first_layers(x):
    y = lax.conv_general_dilated(x.transpose(2, 0, 1)[None], make_noise(5, 4, 3, 2) / 5, (1, 1), "SAME")
    y = lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 1, 1), "VALID")
    return y[0].transpose(1, 2, 0)


def apply_group_norm(x):
    return jax.nn.standardize(x.reshape(*x.shape[:2], 2, 2), axis=(0, 1, 3)).reshape(x.shape)


def apply_border_mask(x):
    return x * np.pad(np.ones((14, 18, 1), np.float32), ((1, 1), (1, 1), (0, 0)), constant_values=0.5)


def apply_self_attention(x):
    tokens = x.reshape(-1, 4)
    return (jax.nn.softmax(tokens @ tokens.T) @ tokens).reshape(x.shape)


@jax.custom_jvp
def round_straight_through(x):
    return jnp.round(x)


round_straight_through.defjvp(lambda primals, tangents: (jnp.round(primals[0]), 3 * tangents[0]))


@jax.custom_jvp
def apply_sin_with_mixing_jvp(x):
    return jnp.sin(x)


apply_sin_with_mixing_jvp.defjvp(lambda primals, tangents: (jnp.sin(primals[0]), tangents[0] + tangents[0].mean()))


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.01, 0.01),))

SHARED_LAYERS = {
    "valid": lambda x: apply_conv_layer(x, padding="VALID"),
    "same with stride 2": lambda x: apply_conv_layer(x, stride=2),
    "explicit padding with stride 2": lambda x: apply_conv_layer(x, stride=2, padding=((1, 1), (1, 1))),
    "negative padding": lambda x: apply_conv_layer(x, padding=((-1, 0), (2, -2))),
    "padding wider than the filter": lambda x: apply_conv_layer(x, size=1, padding=((2, 2), (2, 2))),
    "rectangular kernel": lambda x: apply_conv(x, make_weights(1, 4, 4, 4), stride=(2, 1)),
    "dilated": lambda x: apply_conv_layer(x, dilation=2),
    "dilated and strided": lambda x: apply_conv_layer(x, dilation=(2, 3), stride=2),
    "patches": lambda x: apply_conv_layer(x, size=2, stride=3, padding="VALID"),
    "grouped": lambda x: apply_conv(x, make_weights(3, 3, 2, 6)),
    "depthwise": lambda x: apply_conv(x, make_weights(3, 3, 1, 4)),
    "depthwise multiplier": lambda x: apply_conv(x, make_weights(3, 3, 1, 8)),
    "transposed": lambda x: lax.conv_transpose(x[None], make_weights(3, 3, 4, 4), (2, 2), "SAME")[0],
    "channels first": apply_channels_first_layers,
    "max pool": lambda x: apply_pool(x, "max", 3, 2, "SAME"),
    "min pool": lambda x: apply_pool(x, "min", 2, 1),
    "wide pool": lambda x: apply_pool(x, "sum", 11, 1),
    "pool of rows": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1, 1), (1, 1, 1), "SAME"),
    "pool of channels": lambda x: x / lax.reduce_window(x * x, 0.0, lax.add, (1, 1, 3), (1, 1, 1), "SAME"),
    "average excluding padding": lambda x: (
        apply_pool(x, "sum", 3, 1, "SAME") / apply_pool(jnp.ones(x.shape), "sum", 3, 1, "SAME")
    ),
    "mask": apply_border_mask,
    "residual": lambda x: x + apply_conv_layer(jax.nn.relu(x)),
    "concatenation": lambda x: jnp.concatenate([x, apply_conv_layer(x, size=1), jnp.ones_like(x)], -1),
    "layer norm": lambda x: jax.nn.standardize(x, axis=-1) * make_noise(4),
    "activations": lambda x: jax.nn.gelu(x) + jax.nn.softplus(x) + jax.nn.hard_swish(x) + jax.nn.elu(x),
    "softmax": jax.nn.softmax,
    "dense on channels": lambda x: jnp.einsum("oc,hwc->hwo", make_weights(5, 4), x),
    "channel order": lambda x: x[..., np.array([2, 1, 0])] + x[..., 3:] + jnp.sort(x)[..., ::-1][..., :3],
    "channel shuffle": lambda x: x.reshape(16, 20, 2, 2).swapaxes(2, 3).reshape(x.shape),
    "split and stack": lambda x: jnp.stack(jnp.unstack(x, axis=2)[:2], -1) * jnp.split(x, 2, -1)[1].cumsum(-1),
    "slices": lambda x: x[1:, :-2] - x[:-1, 2:],
    "pool by reshaping": lambda x: x.reshape(8, 2, 10, 2, 4).max((1, 3)),
    "space to depth": lambda x: x.reshape(8, 2, 10, 8).swapaxes(1, 2).reshape(8, 10, 16),
    "one channel set": lambda x: x.at[..., 0].set(0.5).at[..., 1].add(x[..., 2]),
    "barrier": lambda x: lax.optimization_barrier(jax.device_put(x)),
    "strided slice": lambda x: x[::2, 1::3],
    "flip": lambda x: x[::-1, ::-1],
    "transpose": lambda x: x.swapaxes(0, 1),
    "constant padding": lambda x: jnp.pad(x, PAD_WIDTHS, constant_values=0.7),
    "padding then a bias": lambda x: jnp.pad(x, PAD_WIDTHS) + make_noise(4),
    "interior padding": lambda x: lax.pad(x, 0.5, ((0, 1, 1), (-1, 0, 0), (1, 0, 0))),
    "reflection": lambda x: jnp.pad(x, PAD_WIDTHS, mode="reflect"),
    "edge padding": lambda x: jnp.pad(x, ((1, 1), (1, 1), (0, 0)), mode="edge"),
    "wide edge padding": lambda x: jnp.pad(x, ((2, 3), (2, 2), (0, 0)), mode="edge"),
    "wrap": lambda x: jnp.roll(x, 1, axis=1),
    "concatenation with constants": lambda x: jnp.concatenate(
        [jnp.broadcast_to(make_noise(2, 1, 4), (2, 20, 4)), x, jnp.zeros((1, 20, 4))]
    ),
    "jit and remat": jax.jit(jax.checkpoint(lambda x: jnp.tanh(apply_conv_layer(x)))),
    "custom jvp": round_straight_through,
    "custom jvp across positions": apply_sin_with_mixing_jvp,
    "custom vjp": clip_gradient,
    "stop gradient": lambda x: x * lax.stop_gradient(x),
}

PER_WINDOW_LAYERS = {
    "squeeze-excite": lambda x: x * jax.nn.sigmoid(x.mean((0, 1)) @ make_weights(4, 4)),
    "group norm": apply_group_norm,
    "position embedding": lambda x: x + make_noise(16, 20, 4),
    "row statistic": lambda x: x - x.mean(1, keepdims=True),
    "integral image": lambda x: x.cumsum(0).cumsum(1),
    "fft": lambda x: jnp.fft.fft2(x, axes=(0, 1)).real,
    "resize": lambda x: jax.image.resize(x, (9, 25, 4), "linear"),
    "attention": apply_self_attention,
    "sum with transpose": lambda x: x[:, :16] + x[:, :16].swapaxes(0, 1),
    "scan": lambda x: lax.scan(lambda carry, _: (jnp.tanh(apply_conv_layer(carry)), None), x, length=2)[0],
    "cond": lambda x: lax.cond(x.mean() > 0, jnp.sin, jnp.cos, x),
    "padded with its mean": lambda x: lax.pad(x, x.mean(), ((1, 1, 0), (1, 1, 0), (0, 0, 0))),
    "dynamic filter": lambda x: apply_conv(x, x[:3, :3, None, :]),
    "data-dependent slice": lambda x: lax.dynamic_slice(x, (x[0, 0].argmax(), 0, 0), (8, 20, 4)),
    "convolution of rows": lambda x: lax.conv_general_dilated(
        x.swapaxes(1, 2), make_noise(4, 4, 3), (1,), "SAME"
    ).swapaxes(1, 2),
    "one row set": lambda x: x.at[3].set(0.5),
    "upsampling": lambda x: x.repeat(2, 0).repeat(2, 1),
}

HEADS = {
    "flatten and dense": apply_dense,
    "channels-first flatten": lambda x: apply_dense(x.transpose(2, 0, 1)),
    "weights on the left": lambda x: make_weights(3, x.size) @ x.ravel(),
    "batch of one": lambda x: x[None].reshape(1, -1) @ make_weights(x.size, 3),
    "einsum": lambda x: jnp.einsum("hwc,owh->co", x, make_weights(3, *x.shape[1::-1])),
    "mean": lambda x: x.mean((0, 1)),
    "maximum": lambda x: x.max((0, 1), keepdims=True),
    "global minimum": jnp.min,
    "flattened mean": lambda x: x.reshape(-1, x.shape[-1]).mean(0),
    "one axis at a time": lambda x: x.sum(1).max(0),
    "center": lambda x: x[5, 7],
    "variance": lambda x: x.var((0, 1)),
    "identity": lambda x: x,
}


def make_classifier(layer):
    """Returns a classifier that applies `layer` between two convolutions."""

    def classify_crop(crop, kernel):
        x = layer(apply_conv(crop, kernel, padding="VALID"))
        return jnp.tanh(apply_conv_layer(x, features=16)).mean((0, 1))

    return classify_crop


@pytest.mark.parametrize("name", SHARED_LAYERS)
def test_shared_layer_matches_slicing(name):
    assert_sweep_matches_slicing(make_classifier(SHARED_LAYERS[name]), IMAGE, KERNEL, LAYER_GRID, tolerance=1e-4)


@pytest.mark.parametrize("name", SHARED_LAYERS)
def test_shared_layer_lets_next_convolution_share(name):
    image = np.zeros((100, 120, 4), np.float32)
    plan = jaxdet.explain(make_classifier(SHARED_LAYERS[name]), **LAYER_GRID)(image, KERNEL)
    last_convolution = [layer for layer in plan.layers if layer.name == "conv_general_dilated"][-1]
    assert last_convolution.shared
    assert last_convolution.flops < 0.75 * last_convolution.crop_flops


@pytest.mark.parametrize("name", PER_WINDOW_LAYERS)
def test_per_window_layer_matches_slicing(name):
    assert_sweep_matches_slicing(make_classifier(PER_WINDOW_LAYERS[name]), IMAGE, KERNEL, LAYER_GRID, tolerance=1e-4)


@pytest.mark.parametrize("name", PER_WINDOW_LAYERS)
def test_per_window_layer_lets_previous_convolution_share(name):
    plan = jaxdet.explain(make_classifier(PER_WINDOW_LAYERS[name]), **LAYER_GRID)(IMAGE, KERNEL)
    first_convolution = plan.layers[0]
    assert 5 * first_convolution.flops < first_convolution.crop_flops


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize("name", HEADS)
def test_head_matches_slicing(name, padding):
    def classify_crop(crop, kernel):
        return HEADS[name](apply_conv(crop, kernel, padding=padding))

    assert_sweep_matches_slicing(classify_crop, IMAGE, KERNEL, HEAD_GRID, tolerance=1e-4)


def test_classifier_with_inner_batch_matches_slicing():
    def classify_two_views(crop, kernel):
        views = jnp.stack([crop, crop * crop])
        return jax.vmap(lambda view: apply_dense(apply_pool(apply_conv(view, kernel))))(views)

    assert_sweep_matches_slicing(classify_two_views, IMAGE, KERNEL, HEAD_GRID, tolerance=1e-4)
