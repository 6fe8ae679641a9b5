import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdet
from jaxdet.windows.planning import cost_model, schedule
from jaxdet.windows.planning.microbatching import MicrobatchLoop
from tests.support.random_networks import check_random_network
from tests.support.reference_networks import (
    apply_conv,
    apply_pool,
    assert_close,
    make_noise,
    make_weights,
    sweep_by_slicing,
)

IMAGE = make_noise(14, 17, 3)
GRID = {"window": 8, "stride": 3}


@pytest.fixture
def microbatch_loops(monkeypatch):
    """Makes microbatching profitable for the smallest networks, and returns the list of loops that have run."""
    monkeypatch.setattr(cost_model, "CACHE_BYTES", 2000)
    monkeypatch.setattr(cost_model, "COST_PER_STEP", 0)
    monkeypatch.setattr(cost_model, "COST_PER_ALLOCATED_BYTE", 10_000)
    monkeypatch.setattr(schedule, "estimate_schedule_cost", lambda block, peak_bytes, block_count: block_count)
    loops = []
    original_run = MicrobatchLoop.run

    def record_and_run(loop, *values):
        loops.append(loop)
        return original_run(loop, *values)

    monkeypatch.setattr(MicrobatchLoop, "run", record_and_run)
    return loops


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stride", [3, 12])
def test_microbatches_match_slicing_after_sharing_ends(microbatch_loops, stride, dtype):
    first_kernel = make_weights(3, 3, 3, 4).astype(dtype)
    second_kernel = make_weights(3, 3, 4, 4).astype(dtype)
    matrix = make_weights(4, 5).astype(dtype)

    def classify_crop(crop):
        shared = jnp.tanh(apply_conv(crop, first_kernel))
        x = shared * jax.nn.sigmoid(shared.mean((0, 1)))
        x = jnp.tanh(apply_conv(x, second_kernel)) + shared
        x = apply_pool(jnp.tanh(apply_conv(x, second_kernel)))
        return {"map": x, "scores": jax.nn.softmax(x.mean((0, 1)) @ matrix), "has_positive": x.max() > 0}

    image = make_noise(37, 50, 3).astype(dtype)
    grid = {"window": 12, "stride": stride, "cover": True}
    actual = jaxdet.sweep(classify_crop, **grid)(image)
    expected = sweep_by_slicing(classify_crop, image, **grid)
    assert any(loop.program.steps[0].gathered_size for loop in microbatch_loops)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    tolerance = 1e-5 if dtype == "float32" else 3e-2
    assert_close(jax.tree.map(np.float32, actual), jax.tree.map(np.float32, expected), tolerance)


def test_microbatches_match_slicing_on_random_networks(microbatch_loops):
    for seed in (100, 105, 110, 115):
        check_random_network(seed)
    assert microbatch_loops


def test_microbatches_accept_and_return_prng_keys(microbatch_loops):
    def derive_key(crop, key):
        ranks = jnp.argsort(apply_conv(crop, make_weights(3, 3, 3, 4)).ravel())
        return jax.random.fold_in(key, ranks[0])

    key = jax.random.key(0)
    assert (jaxdet.sweep(derive_key, **GRID)(IMAGE, key) == sweep_by_slicing(derive_key, IMAGE, key, **GRID)).all()
    assert microbatch_loops


def test_microbatch_output_varies_only_over_mesh_axes_of_its_inputs(microbatch_loops):
    def sort_pixels(crop, scale):
        sorted_pixels = jnp.sort(crop.ravel())
        return sorted_pixels, jnp.sort(sorted_pixels * scale[0])

    scales = make_noise(jax.device_count())
    mesh = jax.sharding.Mesh(jax.devices(), ("models",))
    specs = (jax.P(), jax.P("models"))
    sweep_sharded = jax.shard_map(jaxdet.sweep(sort_pixels, **GRID), mesh=mesh, in_specs=specs, out_specs=specs)
    replicated, sharded = jax.jit(sweep_sharded)(IMAGE, scales)
    first_shard = sharded[:3]
    assert_close((replicated, first_shard), sweep_by_slicing(sort_pixels, IMAGE, scales, **GRID))
    assert any(len(loop.outputs) == 2 for loop in microbatch_loops)
