"""`borders="image"` matches its definition: the trunk runs once on the entire image, then the head on each window."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdet
from tests.support.reference_networks import (
    apply_conv,
    apply_conv_layer,
    apply_dense,
    apply_pool,
    assert_close,
    compute_gradients_and_result,
    make_noise,
    make_weights,
    sweep_by_slicing,
)

IMAGE = make_noise(76, 90, 3)
KERNEL = make_weights(3, 3, 3, 4)
PAD_WIDTHS = ((1, 1), (1, 1), (0, 0))


def apply_residual_trunk(x):
    x = jax.nn.relu(apply_conv_layer(x, size=5, stride=2, padding=((2, 2), (2, 2))))
    x = apply_pool(x, "max", 3, 2, PAD_WIDTHS)
    return jax.nn.relu(x + apply_conv_layer(jnp.tanh(apply_conv_layer(x, dilation=2))))


def apply_reflection_trunk(x):
    return apply_pool(apply_conv_layer(jnp.pad(x, PAD_WIDTHS, mode="reflect"), padding="VALID"))


def apply_explicit_padding_trunk(x):
    return apply_conv_layer(jnp.pad(x, PAD_WIDTHS, constant_values=1), padding="VALID")[::2, ::2]


def apply_average_pool(x):
    """Averages 3x3 neighborhoods, excluding padding from the divisor."""
    counts = apply_pool(jnp.ones((*x.shape[:2], 1)), "sum", 3, 1, "SAME")
    return apply_pool(x, "sum", 3, 1, "SAME") / counts


def apply_average_pool_trunk(x):
    return apply_average_pool(apply_conv_layer(apply_average_pool(apply_pool(x))))


def apply_single_position_trunk(x):
    return apply_conv_layer(apply_pool(x, "sum", 16, 16))


def compute_statistics(x):
    return x.var((0, 1)), x.max((0, 1)), x[0, -1]


def sweep_by_definition(image, kernel, *, trunk, head, network_stride, stride, cover=False):
    """Returns the expected result for windows of 16 pixels."""

    def compute_features(pixels):
        return trunk(apply_conv(pixels, kernel))

    feature_window = jax.eval_shape(compute_features, image[:16, :16]).shape[:2]
    feature_stride = stride // network_stride
    results = sweep_by_slicing(head, compute_features(image), window=feature_window, stride=feature_stride, cover=cover)
    row_count, column_count, _ = jaxdet.window_boxes(image.shape, window=16, stride=stride, cover=cover).shape
    return jax.tree.map(lambda leaf: leaf[:row_count, :column_count], results)


@pytest.mark.parametrize(("memory", "head"), [(None, compute_statistics), (1, apply_dense)])
@pytest.mark.parametrize(
    ("trunk", "network_stride"),
    [
        (apply_residual_trunk, 4),
        (apply_reflection_trunk, 2),
        (apply_explicit_padding_trunk, 2),
        (apply_average_pool_trunk, 2),
        (apply_single_position_trunk, 16),
    ],
)
def test_image_borders_match_definition(trunk, network_stride, memory, head):
    def classify_crop(crop, kernel):
        return head(trunk(apply_conv(crop, kernel)))

    stride = max(network_stride, 4)
    sweep_image = jaxdet.sweep(classify_crop, window=16, stride=stride, borders="image", memory=memory)
    reference = functools.partial(
        sweep_by_definition, trunk=trunk, head=head, network_stride=network_stride, stride=stride
    )
    actual = compute_gradients_and_result(sweep_image, IMAGE, KERNEL)
    assert_close(actual, compute_gradients_and_result(reference, IMAGE, KERNEL), 1e-4)


@pytest.mark.parametrize("memory", [None, 1])
def test_image_borders_with_cover_match_definition(memory):
    def classify_crop(crop):
        return apply_dense(apply_residual_trunk(apply_conv(crop, KERNEL)))

    image = make_noise(156, 132, 3)
    options = {"window": 16, "stride": 8, "cover": True, "borders": "image", "memory": memory}
    expected = sweep_by_definition(
        image, KERNEL, trunk=apply_residual_trunk, head=apply_dense, network_stride=4, stride=8, cover=True
    )
    assert memory is None or jaxdet.explain(classify_crop, **options)(image).blocks > 4
    assert_close(jaxdet.sweep(classify_crop, **options)(image), expected)


def test_image_borders_match_slicing_for_unpadded_network():
    def classify_crop(crop):
        return apply_dense(apply_pool(apply_conv_layer(crop, padding="VALID")))

    grid = {"window": 15, "stride": 6}
    actual = jaxdet.sweep(classify_crop, **grid, borders="image")(IMAGE)
    assert_close(actual, sweep_by_slicing(classify_crop, IMAGE, **grid))


def test_image_borders_align_branches_that_round_odd_size_differently():
    def apply_trunk(x):
        return apply_conv_layer(apply_conv_layer(x, stride=2) + apply_conv_layer(x, size=1, stride=2))

    sweep_image = jaxdet.sweep(lambda crop: apply_dense(apply_trunk(crop)), window=16, stride=4, borders="image")
    expected = sweep_by_slicing(apply_dense, apply_trunk(IMAGE[:40]), window=8, stride=2)
    assert_close(sweep_image(IMAGE[:41])[:-2], expected[:-2])


def test_image_borders_assign_global_pool_to_head():
    def classify_crop(crop):
        return apply_pool(apply_conv_layer(crop), "sum", 16, 16)

    grid = {"window": 16, "stride": 3}
    expected = sweep_by_slicing(lambda x: x.sum((0, 1), keepdims=True), apply_conv_layer(IMAGE), **grid)
    assert_close(jaxdet.sweep(classify_crop, **grid, borders="image")(IMAGE), expected)


def test_image_borders_need_fewer_flops_than_crop_borders():
    crop_plan = jaxdet.explain(apply_residual_trunk, window=32, stride=8, borders="crop")(IMAGE)
    image_plan = jaxdet.explain(apply_residual_trunk, window=32, stride=8, borders="image")(IMAGE)
    assert crop_plan.flops > 2 * image_plan.flops


WINDOW_DEPENDENT_LAYERS = {
    "mean subtraction": lambda x: x - x.mean((0, 1)),
    "position embedding": lambda x: x + make_noise(16, 16, 4),
    "flip": lambda x: x[::-1],
    "broadcast of global pool": lambda x: x * apply_pool(x, "sum", 16, 16),
    "wrap padding": lambda x: jnp.pad(x, PAD_WIDTHS, mode="wrap"),
    "reflection of small map": lambda x: jnp.pad(apply_pool(x, "sum", 8, 8), PAD_WIDTHS, mode="reflect"),
    "average of small map": lambda x: apply_average_pool(apply_pool(x, "sum", 8, 8)),
    "cumulative sum": lambda x: x.cumsum(0),
    "loop": lambda x: jax.lax.fori_loop(0, 2, lambda _, x: apply_conv_layer(x), x),
}


@pytest.mark.parametrize("name", WINDOW_DEPENDENT_LAYERS)
def test_image_borders_reject_window_dependent_layer(name):
    def classify_crop(crop):
        return apply_conv_layer(WINDOW_DEPENDENT_LAYERS[name](apply_conv_layer(crop))).mean()

    with pytest.raises(jaxdet.InputError, match=r'is undefined.*\.py:\d+.*borders="crop"'):
        jaxdet.sweep(classify_crop, window=16, stride=8, borders="image")(IMAGE)


@pytest.mark.parametrize("options", [{"stride": 6}, {"stride": 8, "cover": True}])
def test_image_borders_reject_windows_misaligned_with_network_stride(options):
    with pytest.raises(jaxdet.InputError, match="multiples of the network's stride, 4"):
        jaxdet.sweep(apply_residual_trunk, window=16, borders="image", **options)(IMAGE)


def test_sweep_rejects_unknown_borders():
    with pytest.raises(jaxdet.InputError, match="borders must be"):
        jaxdet.sweep(np.sum, window=16, stride=4, borders="unknown")
