import jax
import numpy as np
import pytest
from flax import nnx

from jaxdet.training import Optimiser, Options
from tests.support.synthetic_data import make_tiny_detector
from tests.support.training_runs import assert_leaves_equal


@pytest.fixture(scope="module")
def detector():
    return make_tiny_detector("faster-rcnn", hidden=300)


@pytest.fixture(scope="module")
def optimizer(detector):
    return Optimiser(detector, Options())


@pytest.fixture(scope="module")
def state(optimizer):
    return optimizer.init()


def test_init_leaves_large_arrays_unpacked(state):
    _vector, *large_arrays = state.weights["heads"]
    assert [array.shape for array in large_arrays if array.shape[0] == 300] == [(300, 300)]


def test_stored_has_one_vector_per_group_for_weights_and_each_moment(optimizer, state):
    sizes = [leaf.size for leaf in jax.tree.leaves(optimizer.stored(state))]
    group_sizes = sizes[:2]
    step_count_size = 1
    assert sizes == [*group_sizes, step_count_size, *group_sizes, *group_sizes]


def test_stored_concatenates_weights_in_tree_order(detector, optimizer, state):
    head_parameters = nnx.state(detector, nnx.All(nnx.Param, lambda path, _: path[0] != "backbone"))
    expected = np.concatenate([np.ravel(weight) for weight in jax.tree.leaves(head_parameters)])
    (actual,) = optimizer.stored(state).weights["heads"]
    np.testing.assert_array_equal(actual, np.pad(expected, (0, -len(expected) % 64)))


def test_restored_inverts_stored(optimizer, state):
    assert_leaves_equal(optimizer.restored(optimizer.stored(state)), state)
