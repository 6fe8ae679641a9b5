import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxdet import InputError, convolutionalize
from jaxdet.nn import TextbookNet

WINDOW = (10, 14)
STRIDE = (2, 2)


@jax.jit
def apply_network(network, image):
    return network(image)


def make_noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def classify_crops(classifier, image, window=WINDOW, stride=STRIDE):
    """Computes the reference result by applying `classifier` to each crop."""
    all_crops = np.lib.stride_tricks.sliding_window_view(image, window, axis=(0, 1))
    crops = np.moveaxis(all_crops[:: stride[0], :: stride[1]], 2, -1)
    return jax.jit(jax.vmap(jax.vmap(classifier)))(crops)


def get_kernel_shapes(network):
    layers = nnx.iter_modules(network)
    return {path[-1]: layer.kernel.shape for path, layer in layers if isinstance(layer, nnx.Conv | nnx.Linear)}


def get_flat_weights(network):
    return [leaf.ravel() for leaf in jax.tree.leaves(network)]


class CustomClassifier(nnx.Module):
    """A classifier whose last feature map on a 10x14 crop is 4x6x5, or 5x7x5 with SAME padding."""

    def __init__(self, flatten, *, feature_count=120, padding="VALID"):
        rngs = nnx.Rngs(0)
        bias_init = nnx.initializers.normal(1)
        self.conv = nnx.Conv(3, 5, (3, 3), padding=padding, bias_init=bias_init, rngs=rngs)
        self.norm = nnx.BatchNorm(5, use_running_average=True, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        self.hidden = nnx.Linear(feature_count, 7, bias_init=bias_init, rngs=rngs)
        self.output = nnx.Linear(7, 2, use_bias=False, rngs=rngs)
        self.flatten = flatten

    def __call__(self, x):
        x = nnx.gelu(self.norm(self.conv(x)))
        x = nnx.avg_pool(x, (2, 2), strides=(2, 2))
        x = self.dropout(self.flatten(x)).reshape(self.hidden.in_features)
        x = nnx.relu(self.hidden(x))
        return nnx.softmax(self.output(x))


@pytest.fixture(scope="module")
def textbook_net():
    return TextbookNet(rngs=nnx.Rngs(0))


@pytest.fixture(scope="module")
def padded_classifier():
    return CustomClassifier(jnp.ravel, feature_count=175, padding="SAME")


def test_convolutionalize_reshapes_dense_kernels(textbook_net):
    network = convolutionalize(textbook_net)
    assert get_kernel_shapes(network) == {
        "conv": (5, 5, 3, 16),
        "dense1": (5, 5, 16, 400),
        "dense2": (1, 1, 400, 400),
        "output": (1, 1, 400, 4),
    }
    chex.assert_trees_all_equal(get_flat_weights(network), get_flat_weights(textbook_net))


@pytest.mark.parametrize(("image_size", "output_size"), [(14, 1), (16, 2), (28, 8)])
def test_convolutionalize_textbook_net_matches_crops(textbook_net, image_size, output_size):
    image = make_noise(image_size, image_size, 3)
    scores = convolutionalize(textbook_net)(image)
    chex.assert_shape(scores, (output_size, output_size, 4))
    chex.assert_trees_all_close(scores, classify_crops(textbook_net, image, window=(14, 14)), atol=1e-6)


@pytest.mark.parametrize(
    ("flatten", "feature_count", "kernel_shape"),
    [
        (jnp.ravel, 120, (4, 6, 5, 7)),
        (lambda x: x.transpose(2, 0, 1).ravel(), 120, (4, 6, 5, 7)),
        (lambda x: x.ravel(order="F"), 120, (4, 6, 5, 7)),
        (jax.jit(lambda x: x.reshape(24, 5).T[None]), 120, (4, 6, 5, 7)),
        (lambda x: x.mean((0, 1)), 5, (1, 1, 5, 7)),
        (lambda x: x.max(0), 30, (1, 6, 5, 7)),
    ],
)
def test_convolutionalize_supports_any_flattening_order(flatten, feature_count, kernel_shape):
    classifier = CustomClassifier(flatten, feature_count=feature_count)
    image = make_noise(15, 20, 3)
    network = convolutionalize(classifier, window=WINDOW)
    assert get_kernel_shapes(network)["hidden"] == kernel_shape
    chex.assert_trees_all_close(apply_network(network, image), classify_crops(classifier, image), atol=1e-5)
    if feature_count == 120:  # Without pooling, the converted layer applies directly to the feature map.
        features = make_noise(4, 6, 5)
        expected = classifier.hidden(flatten(features).ravel())
        chex.assert_trees_all_close(network.layers.hidden(features)[0, 0], expected, atol=1e-5)


def test_convolutionalize_tracks_axes_through_custom_derivatives_and_casts():
    classifier = CustomClassifier(lambda x: nnx.relu(x.transpose(2, 0, 1)))
    classifier.hidden.dtype = jnp.bfloat16
    assert get_kernel_shapes(convolutionalize(classifier, window=WINDOW))["hidden"] == (4, 6, 5, 7)


def test_convolutionalize_supports_one_channel_and_image_batches():
    rngs = nnx.Rngs(0)
    classifier = nnx.Sequential(
        nnx.Conv(1, 4, (3, 3), 3, padding="VALID", rngs=rngs), jnp.ravel, nnx.Linear(16, 2, rngs=rngs)
    )
    images = make_noise(2, 12, 9, 1)
    expected = np.stack([classify_crops(classifier, image, window=(6, 6), stride=(3, 3)) for image in images])
    chex.assert_trees_all_close(apply_network(convolutionalize(classifier, window=6), images), expected, atol=1e-5)


def test_convolutionalize_supports_classifier_that_requires_batch_axis():
    class BatchedClassifier(CustomClassifier):
        def __call__(self, x):
            x = nnx.max_pool(self.conv(x), (2, 2), strides=(2, 2))
            x = x.transpose(0, 3, 1, 2).reshape(x.shape[0], -1)
            return self.output(self.hidden(x))

    classifier = BatchedClassifier(flatten=None)
    image = make_noise(12, 18, 3)
    expected = classify_crops(lambda crop: classifier(crop[None])[0], image)
    chex.assert_trees_all_close(apply_network(convolutionalize(classifier, window=WINDOW), image), expected, atol=1e-5)


def test_convolutionalize_prefers_batch_axis_if_classifier_accepts_both():
    rngs = nnx.Rngs(0)
    classifier = nnx.Sequential(
        nnx.Conv(3, 4, (3, 3), 2, rngs=rngs), nnx.Conv(4, 2, (1, 1), rngs=rngs), lambda x: x.mean((1, 2))
    )
    image = make_noise(16, 20, 3)
    expected = classify_crops(lambda crop: classifier(crop[None])[0], image, window=(8, 8))
    chex.assert_trees_all_close(convolutionalize(classifier, window=8)(image), expected, atol=1e-5)


def test_convolutionalize_pads_each_crop_by_default(padded_classifier):
    image = make_noise(14, 18, 3)
    actual = apply_network(convolutionalize(padded_classifier, window=WINDOW), image)
    chex.assert_trees_all_close(actual, classify_crops(padded_classifier, image), atol=1e-5)


def test_convolutionalize_with_image_borders_matches_layers_on_full_image(padded_classifier):
    image = make_noise(14, 18, 3)
    network = convolutionalize(padded_classifier, window=WINDOW, borders="image")
    layers = network.layers
    features = nnx.gelu(layers.norm(layers.conv(image)))
    features = nnx.avg_pool(features, (2, 2), strides=(2, 2))
    expected = nnx.softmax(layers.output(nnx.relu(layers.hidden(features))))
    chex.assert_trees_all_close(apply_network(network, image), expected, atol=1e-5)


def test_convolutional_net_is_differentiable():
    network = convolutionalize(CustomClassifier(lambda x: x.transpose(2, 0, 1)), window=WINDOW)
    image = make_noise(12, 16, 3)
    gradients = nnx.jit(nnx.grad(lambda network: network(image)[..., 0].sum()))(network)
    assert np.abs(gradients["layers"]["hidden"]["kernel"][...]).max() > 0


def test_convolutional_net_shares_no_variable_with_classifier():
    classifier = CustomClassifier(lambda x: x.transpose(2, 0, 1))
    image = make_noise(12, 16, 3)
    original_scores = classify_crops(classifier, image)
    network = convolutionalize(classifier, window=WINDOW)
    network.layers.conv.bias[...] += 1
    network.layers.output.kernel[...] *= 0
    np.testing.assert_allclose(apply_network(network, image), 0.5)
    chex.assert_trees_all_equal(classify_crops(classifier, image), original_scores)


@pytest.mark.parametrize(
    ("build", "window", "message"),
    [
        (lambda: jnp.sum, 8, "must be a Flax NNX module"),
        (lambda: nnx.view(CustomClassifier(jnp.ravel), use_running_average=False), WINDOW, r"\.eval\(\)"),
        (lambda: nnx.view(CustomClassifier(jnp.ravel), deterministic=False), WINDOW, r"\.eval\(\)"),
        (lambda: CustomClassifier(jnp.ravel), None, "window="),
        (lambda: CustomClassifier(jnp.ravel), 32, r"fails on one \[32, 32, 3\] crop"),
        (lambda: CustomClassifier(lambda x: x.ravel() @ jnp.eye(120)), WINDOW, "not an nnx.Linear"),
        (
            lambda: CustomClassifier(lambda x: x.ravel()[:100], feature_count=100),
            WINDOW,
            "dense layer hidden is not one flattened map",
        ),
    ],
)
def test_convolutionalize_rejects_unsupported_classifier(build, window, message):
    with pytest.raises(InputError, match=message):
        convolutionalize(build(), window=window)


def test_convolutionalize_rejects_dense_layer_with_extra_parameters():
    dense = nnx.Linear(12, 2, rngs=nnx.Rngs(0))
    dense.gain = nnx.Param(jnp.ones(2))
    with pytest.raises(InputError, match="more variables than a kernel and a bias"):
        convolutionalize(nnx.Sequential(jnp.ravel, dense), window=2)
