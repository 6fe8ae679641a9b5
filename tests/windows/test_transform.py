"""The results, transformations, memory use and lowering of `sweep` and `sweep_crops`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdet
from tests.support.reference_networks import (
    apply_conv,
    apply_conv_layer,
    apply_dense,
    apply_pool,
    assert_close,
    make_noise,
    make_weights,
    project_to_scalar,
    sweep_by_slicing,
)
from tests.support.sweep_cases import GRID, IMAGE, KERNEL, classify_crop, parametrize_sweep


def export_stablehlo(sweep_image, image, platform):
    return jax.export.export(jax.jit(sweep_image), platforms=[platform])(image).mlir_module()


@pytest.mark.parametrize(
    ("sweep", "options", "expected"),
    [(jaxdet.sweep, {}, 100), (jaxdet.sweep_crops, {}, 100), (jaxdet.sweep, {"borders": "image"}, 144)],
)
def test_sweep_pads_at_window_edges_unless_borders_is_image(sweep, options, expected):
    def count_taps(crop):
        return apply_conv(crop, jnp.ones((3, 3, 1, 1))).sum()

    assert sweep(count_taps, window=4, stride=2, **options)(jnp.ones((8, 8, 1)))[1, 1] == expected


@parametrize_sweep
@pytest.mark.parametrize("cover", [False, True])
@pytest.mark.parametrize(("window", "stride"), [(16, 1), (16, 3), ((10, 22), (5, 2)), (8, 8), (8, 13), ((41, 54), 2)])
def test_sweep_matches_slicing(sweep, window, stride, cover):
    grid = {"window": window, "stride": stride, "cover": cover}
    assert_close(sweep(classify_crop, **grid)(IMAGE), sweep_by_slicing(classify_crop, IMAGE, **grid))


@parametrize_sweep
@pytest.mark.parametrize("memory", [1, 60_000])
def test_sweep_in_many_blocks_matches_slicing(sweep, memory):
    def compute_value_and_gradients(sweep_image):
        return jax.value_and_grad(lambda *inputs: project_to_scalar(sweep_image(*inputs)), (0, 1))(IMAGE, KERNEL)

    grid = {"window": 16, "stride": 3, "cover": True}
    sweep_image = sweep(classify_crop, **grid, memory=memory)
    reference = functools.partial(sweep_by_slicing, classify_crop, **grid)
    assert jaxdet.explain(classify_crop, **grid, memory=memory)(IMAGE).blocks > 4
    assert_close(sweep_image(IMAGE), reference(IMAGE))
    assert_close(compute_value_and_gradients(sweep_image), compute_value_and_gradients(reference), 1e-4)


@parametrize_sweep
def test_sweep_passes_arguments_unchanged_and_returns_pytrees(sweep):
    def summarize_crop(crop, params, mode, *, scale):
        assert crop.dtype == np.uint8
        assert mode == "text"
        scores = classify_crop(crop / 255, params["kernel"]) * scale
        return {
            "scores": scores,
            "best": (scores.argmax(), crop.max()),
            "sum": crop.sum(),
            "constant": params["kernel"][0],
        }

    image = np.random.default_rng(0).integers(0, 256, IMAGE.shape, np.uint8)
    params = {"kernel": KERNEL}
    expected = sweep_by_slicing(lambda crop: summarize_crop(crop, params, "text", scale=2), image, **GRID)
    assert_close(sweep(summarize_crop, **GRID)(image, params, "text", scale=2), expected)


@parametrize_sweep
@pytest.mark.parametrize("shape", [(30, 30), (30, 30, 1), (30, 30, 13)])
def test_sweep_accepts_any_channel_count(sweep, shape):
    def score_crop(crop):
        return apply_dense(apply_conv_layer(jnp.atleast_3d(crop)))

    image = make_noise(*shape)
    assert_close(sweep(score_crop, **GRID)(image), sweep_by_slicing(score_crop, image, **GRID))


@parametrize_sweep
def test_sweep_composes_with_jax_transformations(sweep):
    images = make_noise(2, *IMAGE.shape)
    kernels = make_noise(2, *KERNEL.shape)

    def apply_transformations(sweep_image):
        def compute_loss(image, kernel):
            return project_to_scalar(jnp.tanh(sweep_image(image, kernel) / 4))

        def compute_batch_loss(kernel):
            return jax.vmap(compute_loss, (0, None))(images, kernel).sum()

        def project_gradient(kernel):
            return project_to_scalar(jax.grad(compute_loss, 1)(IMAGE, kernel))

        return {
            "vmap over images": jax.vmap(sweep_image, (0, None))(images, KERNEL),
            "vmap over kernels": jax.jit(jax.vmap(sweep_image, (None, 0)))(IMAGE, kernels),
            "vmap of grad": jax.jit(jax.vmap(jax.grad(compute_loss, 1), (0, None)))(images, KERNEL),
            "grad of vmap": jax.jit(jax.grad(compute_batch_loss))(KERNEL),
            "jvp": jax.jvp(sweep_image, (IMAGE, KERNEL), (images[0], kernels[0])),
            "grad of grad": jax.jit(jax.grad(project_gradient))(KERNEL),
        }

    actual = apply_transformations(sweep(classify_crop, **GRID))
    expected = apply_transformations(functools.partial(sweep_by_slicing, classify_crop, **GRID))
    assert_close(actual, expected, 2e-4)


@parametrize_sweep
def test_sweep_composes_with_shard_map(sweep):
    def score_crop(crop):
        return apply_conv_layer(jax.nn.relu(apply_conv_layer(crop, features=64)), features=96).mean((0, 1))

    images = make_noise(jax.device_count(), 64, 64, 3)
    mesh = jax.sharding.Mesh(jax.devices(), ("images",))
    spec = jax.P("images")
    sweep_sharded = jax.shard_map(jax.vmap(sweep(score_crop, **GRID)), mesh=mesh, in_specs=spec, out_specs=spec)
    assert_close(jax.jit(sweep_sharded)(images)[-1], sweep_by_slicing(score_crop, images[-1], **GRID))


@pytest.mark.parametrize("head", [apply_dense, jnp.max, lambda x: apply_pool(x, "max", 3, 2, "SAME").sum()])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_sweep_gradient_breaks_max_pool_ties_like_slicing(head, stride):
    image = np.ones((20, 22, 2), np.float32)
    image[3:9, 4:7] = 0

    def score_crop(crop):
        return head(apply_pool(apply_pool(crop), "max", 2, 1))

    def compute_gradient(sweep_image):
        return jax.grad(lambda image: project_to_scalar(sweep_image(image)))(image)

    grid = {"window": 12, "stride": stride}
    expected = compute_gradient(functools.partial(sweep_by_slicing, score_crop, **grid))
    assert_close(compute_gradient(jaxdet.sweep(score_crop, **grid)), expected)


@pytest.mark.parametrize("no_data_value", [np.nan, np.inf, -3e38, -9999])
def test_sweep_no_data_pixels_affect_only_windows_that_contain_them(no_data_value):
    def score_crop(crop):
        x = apply_conv_layer(apply_conv_layer(crop, size=5, features=16), features=64)
        return apply_conv_layer(apply_conv_layer(x, features=96), features=8).mean((0, 1))

    image = make_noise(96, 112, 3)
    corrupted_image = image.copy()
    corrupted_image[41:44, 50:52] = no_data_value
    grid = {"window": 32, "stride": 5}
    x1, y1, x2, y2 = np.moveaxis(jaxdet.window_boxes(image.shape, **grid), -1, 0)
    is_disjoint = (y2 <= 41) | (y1 >= 44) | (x2 <= 50) | (x1 >= 52)
    sweep_image = jaxdet.sweep(score_crop, **grid)
    scores = sweep_image(image)
    corrupted_scores = sweep_image(corrupted_image)
    assert_close(corrupted_scores[is_disjoint], scores[is_disjoint])
    assert not np.isclose(corrupted_scores[~is_disjoint], scores[~is_disjoint]).all(-1).any()


def test_sweep_gradient_ignores_pixels_outside_all_windows():
    image = IMAGE.copy()
    image[8:13] = np.nan
    image[:, -5:] = np.nan

    def compute_gradient(sweep_image):
        return jax.grad(lambda kernel: project_to_scalar(sweep_image(image, kernel)))(KERNEL)

    grid = {"window": 8, "stride": 13}
    expected = compute_gradient(functools.partial(sweep_by_slicing, classify_crop, **grid))
    assert_close(compute_gradient(jaxdet.sweep(classify_crop, **grid)), expected)


@parametrize_sweep
@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({}, (12, 40, 3), "12x40.*smaller than the window, 16x16"),
        ({}, (2, 40, 40, 3), "vmap"),
        ({"stride": 0}, IMAGE.shape, "stride must be a positive int"),
        ({"window": 16.0}, IMAGE.shape, "window must be"),
        ({"window": (16, 16, 3)}, IMAGE.shape, "window must be"),
        ({"memory": 0}, IMAGE.shape, "memory must be"),
    ],
)
def test_sweep_rejects_invalid_argument(sweep, options, shape, message):
    with pytest.raises(jaxdet.InputError, match=message):
        sweep(classify_crop, **GRID | options)(np.zeros(shape, np.float32))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("shape", [(28, 28, 3), (720, 1280, 3)])
def test_sweep_of_unpadded_network_lowers_without_gather(shape, platform):
    sweep_image = jaxdet.sweep(jaxdet.nn.TextbookNet(rngs=nnx.Rngs(0)), window=14, stride=2)
    text = export_stablehlo(sweep_image, jnp.zeros(shape), platform)
    assert "stablehlo.convolution" in text
    assert "stablehlo.gather" not in text


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_sweep_lowers_to_standard_convolutions_with_precision_on_accelerator(platform):
    def score_crop(crop):
        with jax.default_matmul_precision("highest"):
            return apply_conv_layer(apply_conv_layer(crop, features=128), features=128).mean()

    text = export_stablehlo(jaxdet.sweep(score_crop, window=32, stride=8), make_noise(96, 96, 3), platform)
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert ["HIGHEST" in line for line in convolutions] == [True, True]
    assert "dot_general" not in text
    assert "optimization_barrier" not in text


@pytest.mark.parametrize("transformation", ["none", "grad", "vmap"])
@parametrize_sweep
def test_sweep_bounds_temporary_memory(sweep, transformation):
    """All crops of this image together would take 135 GB."""

    def score_crop(crop, kernel):
        return apply_conv_layer(apply_pool(jax.nn.relu(apply_conv(crop, kernel))), features=32).mean((0, 1))

    sweep_image = sweep(score_crop, window=224, stride=8)
    functions = {
        "none": sweep_image,
        "grad": jax.grad(lambda *inputs: sweep_image(*inputs).sum(), (0, 1)),
        "vmap": jax.vmap(sweep_image, (0, None)),
    }
    batch_shape = (16,) if transformation == "vmap" else ()
    image = jax.ShapeDtypeStruct((*batch_shape, 4000, 4000, 3), "float32")
    compiled = jax.jit(functions[transformation]).lower(image, make_weights(3, 3, 3, 32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2e9


def test_sweep_supports_bfloat16():
    def score_crop(crop):
        x = apply_conv(crop, make_weights(3, 3, 3, 64).astype(crop.dtype))
        x = apply_conv(jax.nn.relu(x), make_weights(3, 3, 64, 96).astype(crop.dtype))
        return apply_pool(x).mean((0, 1))

    image = jnp.asarray(make_noise(64, 64, 3), jnp.bfloat16)
    grid = {"window": 24, "stride": 4}
    assert_close(jaxdet.sweep(score_crop, **grid)(image), sweep_by_slicing(score_crop, image, **grid), 2e-2)


@parametrize_sweep
def test_sweep_supports_float64(sweep):
    def score_crop(crop):
        return apply_pool(apply_conv(crop, np.float64(KERNEL))).mean((0, 1))

    image = np.float64(make_noise(70, 70, 3))
    with jax.enable_x64():
        actual = sweep(score_crop, **GRID, memory=50_000)(image)
        assert_close(actual, sweep_by_slicing(score_crop, image, **GRID), 1e-12)


@parametrize_sweep
def test_sweep_preserves_float32_when_x64_is_enabled(sweep):
    image = make_noise(70, 70, 3)
    with jax.enable_x64():
        assert_close(sweep(classify_crop, **GRID)(image), sweep_by_slicing(classify_crop, image, **GRID))
