import functools
import inspect

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxdet
from tests.support.reference_networks import apply_conv, apply_conv_layer
from tests.support.sweep_cases import apply_model, make_inference_model

FRAME = jax.ShapeDtypeStruct((720, 1280, 3), "float32")


def explain_model(make_model, **options):
    abstract_model = nnx.eval_shape(lambda: make_model(rngs=nnx.Rngs(0)))
    return jaxdet.explain(apply_model, **options)(FRAME, abstract_model)


def find_source_location(function, marker):
    """Returns `file:line` of the first line of `function` that contains `marker`."""
    lines, first_line_number = inspect.getsourcelines(function)
    offset = next(index for index, line in enumerate(lines) if marker in line)
    return f"{inspect.getsourcefile(function)}:{first_line_number + offset}"


def sort_positions(crop):
    x = apply_conv_layer(jnp.sort(crop, axis=-1))
    x = jnp.sort(x.reshape(-1, 4), axis=0)  # Sharing ends here.
    return jnp.sort(x, axis=-1).sum()


@pytest.fixture(scope="module")
def resnet_plan():
    return explain_model(functools.partial(jaxdet.nn.ResNet, 18), window=224, stride=32)


@pytest.fixture(scope="module")
def sorting_plan():
    return jaxdet.explain(sort_positions, window=32, stride=4)(FRAME)


def test_explain_counts_flops_of_unique_positions():
    """Seven windows of 6 columns on 12 columns have 10 interior columns in total, and 2 edge columns each."""
    kernel = jax.ShapeDtypeStruct((3, 3, 2, 5), "float32")
    plan = jaxdet.explain(apply_conv, window=(1, 6), stride=1)(jnp.zeros((1, 12, 2)), kernel)
    flops_per_position = 2 * 3 * 3 * 2 * 5
    assert plan.windows == (1, 7)
    assert plan.crop_flops == 7 * 6 * flops_per_position
    assert plan.flops == (10 + 7 * 2) * flops_per_position
    assert plan.sharing_ends is None


def test_explain_counts_flops_of_textbook_network():
    plan = explain_model(jaxdet.nn.TextbookNet, window=14, stride=2)
    assert (plan.flops, plan.crop_flops) == pytest.approx((147e9, 198e9), rel=0.03)
    assert plan.network_stride == (2, 2)


def test_explain_resnet_18_halves_flops(resnet_plan):
    assert resnet_plan.crop_flops == pytest.approx(1973e9, rel=0.01)
    assert resnet_plan.crop_flops / resnet_plan.flops > 1.9
    assert resnet_plan.network_stride == (32, 32)


def test_explain_resnet_18_needs_fewer_flops_with_image_borders(resnet_plan):
    plan = explain_model(functools.partial(jaxdet.nn.ResNet, 18), window=224, stride=32, borders="image")
    assert resnet_plan.flops / plan.flops > 12


def test_explain_vgg_16_saves_over_three_quarters_of_flops():
    plan = explain_model(functools.partial(jaxdet.nn.VGG, 16), window=224, stride=32)
    assert plan.crop_flops / plan.flops > 4.4


def test_explain_memory_limit_gives_more_blocks_and_less_sharing():
    default_plan = jaxdet.explain(apply_conv_layer, window=64, stride=8)(FRAME)
    limited_plan = jaxdet.explain(apply_conv_layer, window=64, stride=8, memory=300_000)(FRAME)
    assert limited_plan.memory <= 300_000
    assert limited_plan.blocks > default_plan.blocks
    assert limited_plan.flops > 1.2 * default_plan.flops


def test_explain_cites_line_where_sharing_ends(sorting_plan):
    assert find_source_location(sort_positions, "Sharing ends here") in sorting_plan.sharing_ends
    assert [layer.shared for layer in sorting_plan.layers[:3]] == [True, True, False]


def test_explain_cites_user_code_rather_than_flax():
    model = make_inference_model()
    plan = jaxdet.explain(apply_model, window=16, stride=4)(FRAME, model)
    assert plan.layers[0].source == find_source_location(type(model).__call__, "self.conv(crop)")


def test_explain_cites_library_line_if_classifier_has_no_user_code():
    plan = jaxdet.explain(nnx.Conv(3, 4, (3, 3), rngs=nnx.Rngs(0)), window=16, stride=4)(FRAME)
    assert plan.layers[0].source.startswith(f"{inspect.getsourcefile(nnx.Conv)}:")


def test_plan_prints_as_table(sorting_plan):
    assert str(sorting_plan).split()[:3] == ["layer", "output", "shared"]
    assert sorting_plan.sharing_ends in str(sorting_plan)
