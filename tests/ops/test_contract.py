"""Properties that every operation has: `jit`, `vmap`, masks, empty input, export and runnable examples."""

import doctest
import functools
import subprocess
import sys
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdet import ops

BOX_COUNT = 30
FIXED_BOXES = np.float32([[2, 3, 20, 22], [10, 1, 30, 18]])


class Inputs(NamedTuple):
    """The arguments of an operation. `scalar` is traced and serves as a threshold or a scale."""

    features: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    valid: np.ndarray
    scalar: float


def match_and_sample(x):
    matches = ops.match_boxes(x.boxes, FIXED_BOXES, positive_iou=x.scalar, keep_best=True, valid=x.valid)
    samples = ops.sample_balanced(jax.random.key(0), matches.positive, matches.negative, count=8, positive_fraction=0.5)
    return matches, samples


def take_top_rows(x):
    indices, _ = ops.top_rows(x.scores, max_outputs=40, valid=x.valid)
    return ops.take_rows((x.boxes, x.scores), indices)


def align_on_pyramid(x):
    pyramid = [x.features, x.features[::2, ::2]]
    return ops.pyramid_roi_align(
        pyramid, x.boxes, strides=(4, 8), output_size=2, canonical_size=100 * x.scalar, sampling_ratio=1, valid=x.valid
    )


OPERATIONS = {
    "box_iou": lambda x: ops.box_iou(x.boxes, FIXED_BOXES, valid_a=x.valid),
    "generalized_box_iou": lambda x: ops.generalized_box_iou(FIXED_BOXES, x.boxes, valid_b=x.valid),
    "encode_boxes": lambda x: ops.encode_boxes(FIXED_BOXES[0], x.boxes, valid=x.valid),
    "decode_boxes": lambda x: ops.decode_boxes(x.boxes / 50, x.boxes, max_log_scale=x.scalar, valid=x.valid),
    "match_and_sample": match_and_sample,
    "match_objects": lambda x: ops.match_boxes(
        FIXED_BOXES, x.boxes, positive_iou=x.scalar, keep_best=True, valid_objects=x.valid
    ),
    "top_rows": take_top_rows,
    "nms": lambda x: ops.nms(
        x.boxes, x.scores, iou_threshold=x.scalar, max_outputs=20, labels=x.scores > 0.5, valid=x.valid
    ),
    "soft_nms": lambda x: ops.soft_nms(x.boxes, x.scores, sigma=x.scalar, max_outputs=40, valid=x.valid),
    "greedy_merge": lambda x: ops.greedy_merge(
        x.boxes, x.scores, iou_threshold=x.scalar, max_outputs=20, valid=x.valid
    ),
    "roi_align": lambda x: ops.roi_align(
        x.features, x.boxes, output_size=(2, 3), spatial_scale=x.scalar, valid=x.valid
    ),
    "adaptive_roi_align": lambda x: ops.roi_align(
        x.features, x.boxes, output_size=(2, 3), spatial_scale=0.25, sampling_ratio=0, valid=x.valid
    ),
    "pyramid_roi_align": align_on_pyramid,
    "roi_pool": lambda x: ops.roi_pool(x.features, x.boxes, output_size=(2, 3), spatial_scale=x.scalar, valid=x.valid),
    "crop_and_resize": lambda x: ops.crop_and_resize(
        x.features, x.boxes / 4, output_size=3, context=x.scalar, valid=x.valid
    ),
}
parametrize_operation = pytest.mark.parametrize("name", OPERATIONS)


@functools.cache
def get_gradient_function(name):
    """Returns a jitted function of the fields of `Inputs`.

    It returns the gradients of `features`, `boxes` and `scores`, and the outputs of the operation.
    """

    def compute_loss(*arguments):
        outputs = OPERATIONS[name](Inputs(*arguments))
        loss = sum(jnp.sin(leaf.astype(jnp.float32)).sum() for leaf in jax.tree.leaves(outputs))
        return loss, outputs

    return jax.jit(jax.grad(compute_loss, argnums=(0, 1, 2), has_aux=True))


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@pytest.fixture
def make_inputs(rng, make_random_boxes):
    def make_random_inputs(box_count=BOX_COUNT, scalar=0.3):
        return Inputs(
            boxes=make_random_boxes(box_count, (20, 20), (4, 25)),
            features=rng.normal(size=(9, 11, 2)).astype(np.float32),
            scores=rng.random(box_count, np.float32),
            valid=rng.random(box_count) < 0.7,
            scalar=scalar,
        )

    return make_random_inputs


@parametrize_operation
def test_operation_ignores_values_in_masked_rows(name, make_inputs):
    function = get_gradient_function(name)
    inputs = make_inputs()
    expected = function(*inputs)
    chex.assert_tree_all_finite(expected)
    for padding_value in (np.nan, np.inf, -3e38, 0, 7):
        inputs.boxes[~inputs.valid] = padding_value
        inputs.scores[~inputs.valid] = padding_value
        chex.assert_trees_all_equal(function(*inputs), expected)


@parametrize_operation
def test_operation_is_finite_when_all_rows_are_masked(name, make_inputs):
    inputs = make_inputs()._replace(valid=np.zeros(BOX_COUNT, bool))
    chex.assert_tree_all_finite(get_gradient_function(name)(*inputs))


@parametrize_operation
def test_operation_under_vmap_matches_separate_calls(name, make_inputs):
    function = get_gradient_function(name)
    examples = [make_inputs(), make_inputs(scalar=0.6)]
    actual = jax.vmap(function)(*stack_trees(examples))
    expected = stack_trees([function(*inputs) for inputs in examples])
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
def test_roi_operation_under_vmap_sums_gradients_of_shared_features(name, make_inputs):
    inputs = make_inputs()
    box_batch = np.stack([inputs.boxes, inputs.boxes + 1])

    def compute_loss(features):
        outputs = jax.vmap(lambda boxes: OPERATIONS[name](inputs._replace(features=features, boxes=boxes)))(box_batch)
        return jnp.sin(outputs).sum()

    expected = 0
    for boxes in box_batch:
        gradients, _ = get_gradient_function(name)(*inputs._replace(boxes=boxes))
        expected += gradients[0]
    chex.assert_trees_all_close(jax.jit(jax.grad(compute_loss))(inputs.features), expected, atol=1e-4)


@parametrize_operation
def test_operation_accepts_zero_boxes(name, make_inputs):
    function = get_gradient_function(name)
    gradients, outputs = function(*make_inputs(0))
    _, nonempty_outputs = function(*make_inputs())
    assert not gradients[0].any()
    for leaf, nonempty_leaf in zip(jax.tree.leaves(outputs), jax.tree.leaves(nonempty_outputs), strict=True):
        assert leaf.dtype == nonempty_leaf.dtype
        assert leaf.shape == tuple(0 if length == BOX_COUNT else length for length in nonempty_leaf.shape)


@parametrize_operation
def test_operation_exports_for_accelerators_without_callbacks(name, make_inputs):
    exported = jax.export.export(get_gradient_function(name), platforms=["cuda", "tpu"])(*make_inputs())
    assert "callback" not in exported.mlir_module()


@parametrize_operation
def test_operation_keeps_shapes_and_dtypes_in_x64_mode(name, make_inputs):
    function = get_gradient_function(name)
    inputs = make_inputs(scalar=np.float32(0.3))
    expected = jax.eval_shape(function, *inputs)
    with jax.enable_x64():
        chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(function, *inputs), expected)


def test_nms_does_not_recompile_for_new_threshold(make_inputs, caplog):
    inputs = make_inputs(17)
    with jax.log_compiles():
        ops.nms(inputs.boxes, inputs.scores, iou_threshold=0.5, max_outputs=5)
        assert "Compiling" in caplog.text
        caplog.clear()
        ops.nms(inputs.boxes, inputs.scores, iou_threshold=0.25, max_outputs=5)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("name", [name for name in ops.__all__ if name.islower()])
def test_operation_has_passing_doctest(name):
    function = getattr(ops, name)
    namespace = {name: function, "jax": jax, "jnp": jnp}
    examples = doctest.DocTestParser().get_doctest(function.__doc__, namespace, name, "", 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted
    assert not result.failed


def test_ops_import_loads_neither_flax_nor_image_libraries():
    script = "import sys, jaxdet.ops; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    loaded_modules = set(result.stdout.split())
    assert not {"flax", "PIL", "skimage", "tifffile", "imagecodecs", "matplotlib"} & loaded_modules
