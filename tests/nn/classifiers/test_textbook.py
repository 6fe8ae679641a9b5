import chex
import numpy as np
import pytest
from flax import nnx

from jaxdet import InputError
from jaxdet.nn import TextbookNet


@pytest.fixture(scope="module")
def network():
    return TextbookNet(rngs=nnx.Rngs(0))


def test_textbook_net_matches_numpy_reference(network):
    crop = np.random.default_rng(0).random((14, 14, 3), np.float32)
    patches = np.lib.stride_tricks.sliding_window_view(crop, (5, 5), axis=(0, 1))
    features = np.einsum("yxcij,ijco->yxo", patches, network.conv.kernel[...]).clip(0)
    pooled = features.reshape(5, 2, 5, 2, 16).max(axis=(1, 3))
    hidden = (pooled.ravel() @ network.dense1.kernel[...]).clip(0)
    hidden = (hidden @ network.dense2.kernel[...]).clip(0)
    logits = hidden @ network.output.kernel[...]
    chex.assert_trees_all_close(network(crop), np.exp(logits) / np.exp(logits).sum(), rtol=1e-4)


def test_textbook_net_scales_integers_by_dtype_range(network):
    crops = np.random.default_rng(0).integers(0, 256, (2, 14, 14, 3), np.uint8)
    chex.assert_trees_all_close(network(crops), network(crops * np.uint16(257)), network(crops / 255), rtol=1e-5)


@pytest.mark.parametrize(
    ("crop", "message"),
    [
        (np.zeros((14, 14, 3), np.int32), "unsigned integers or floats"),
        (np.zeros((3, 14, 14)), "RGB crops"),
        (np.zeros((16, 16, 3)), "14x14 crops, not 16x16"),
    ],
)
def test_textbook_net_rejects_invalid_crop(network, crop, message):
    with pytest.raises(InputError, match=message):
        network(crop)
