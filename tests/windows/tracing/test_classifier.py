"""Which classifiers the sweep can trace, and how it reports the others."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import jaxdet
from tests.support.reference_networks import assert_close, make_noise, sweep_by_slicing
from tests.support.sweep_cases import (
    GRID,
    IMAGE,
    KERNEL,
    NnxClassifier,
    apply_model,
    classify_crop,
    make_inference_model,
    parametrize_sweep,
)


class LinenClassifier(linen.Module):
    @linen.compact
    def __call__(self, crop):
        x = linen.gelu(linen.LayerNorm()(linen.Conv(8, (3, 3), padding="REFLECT")(crop[None])))
        x = linen.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False)
        return linen.Dense(2)(linen.Conv(8, (3, 3), 2)(x).mean((1, 2)))[0]


def make_nnx_classifier():
    return apply_model, make_inference_model()


def make_linen_classifier():
    params = LinenClassifier().init(jax.random.key(0), IMAGE[:16, :16])
    return lambda crop, params: LinenClassifier().apply(params, crop), params


def make_equinox_classifier():
    keys = jax.random.split(jax.random.key(0), 3)
    layers = [
        eqx.nn.Conv2d(3, 8, 3, padding=1, key=keys[0]),
        eqx.nn.MaxPool2d(2, 2),
        jax.nn.relu,
        eqx.nn.Conv2d(8, 8, 3, key=keys[1]),
        jnp.ravel,
        eqx.nn.Linear(8 * 6 * 6, 2, key=keys[2]),
    ]

    def apply_layers(crop, layers):
        x = crop.transpose(2, 0, 1)
        for layer in layers:
            x = layer(x)
        return x

    return apply_layers, layers


def make_recording_classifier(first_pixels):
    def record_and_sum(crop):
        jax.debug.callback(first_pixels.append, crop[0, 0, 0])
        return crop.sum()

    return record_and_sum


@pytest.fixture(scope="module", params=[make_nnx_classifier, make_linen_classifier, make_equinox_classifier])
def classifier_and_weights(request):
    return request.param()


def test_sweep_matches_slicing_for_library_model(classifier_and_weights):
    classifier, weights = classifier_and_weights
    assert_close(jaxdet.sweep(classifier, **GRID)(IMAGE, weights), sweep_by_slicing(classifier, IMAGE, weights, **GRID))


def test_sweep_shares_computation_for_library_model(classifier_and_weights):
    classifier, weights = classifier_and_weights
    plan = jaxdet.explain(classifier, window=16, stride=2)(make_noise(100, 100, 3), weights)
    assert plan.crop_flops > 2.5 * plan.flops


@parametrize_sweep
@pytest.mark.parametrize("transform", [nnx.jit, nnx.remat])
def test_sweep_supports_flax_transformation_inside_classifier(sweep, transform):
    model = make_inference_model()
    apply_transformed = transform(lambda model, crop: model(crop))
    actual = sweep(lambda crop, model: apply_transformed(model, crop), **GRID)(IMAGE, model)
    assert_close(actual, sweep_by_slicing(apply_model, IMAGE, model, **GRID))


@parametrize_sweep
def test_sweep_rejects_parameters_before_image(sweep):
    with pytest.raises(jaxdet.InputError, match="not a dict; the image comes before"):
        sweep(classify_crop, **GRID)({"params": KERNEL}, IMAGE)


def test_sweep_adds_crop_shape_to_classifier_error():
    with pytest.raises(TypeError) as error_info:
        jaxdet.sweep(lambda crop: crop.reshape(len(crop), 16, 16, 3), **GRID)(IMAGE)
    assert "one crop of shape (16, 16, 3)" in "".join(error_info.value.__notes__)


@parametrize_sweep
@pytest.mark.parametrize("use_jit", [False, True])
@pytest.mark.parametrize("pass_as_argument", [False, True])
def test_sweep_rejects_model_in_training_mode(sweep, use_jit, pass_as_argument):
    model = NnxClassifier()
    sweep_image = sweep(apply_model if pass_as_argument else model, **GRID)
    args = (model,) if pass_as_argument else ()
    if use_jit:
        sweep_image = jax.jit(sweep_image)
    with pytest.raises(jaxdet.InputError, match=r"training mode.*\.eval\(\)"):
        sweep_image(IMAGE, *args)
    chex.assert_trees_all_equal(model.norm.mean[...], jnp.zeros(8))


def test_sweep_rejects_callbacks():
    with pytest.raises(jaxdet.InputError, match=r"debug_callback.*sweep_crops"):
        jaxdet.sweep(make_recording_classifier([]), **GRID)(IMAGE)


def test_sweep_crops_runs_callback_once_per_window():
    first_pixels = []
    jaxdet.sweep_crops(make_recording_classifier(first_pixels), **GRID)(IMAGE).block_until_ready()
    jax.effects_barrier()
    assert sorted(map(float, first_pixels)) == sorted(IMAGE[:26:4, :39:4, 0].ravel())
