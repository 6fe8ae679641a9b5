"""The operations on a batch sharded over two devices. The device count is fixed at start-up, hence the subprocess."""

import os
import subprocess
import sys

import chex
import jax
import numpy as np

from jaxdet import ops


def apply_operations(features, boxes, scores):
    def compute_loss(features):
        options = {"output_size": 2, "spatial_scale": 1}
        return (ops.roi_pool(features, boxes, **options) * ops.roi_align(features, boxes, **options)).sum()

    return (
        ops.nms(boxes, scores, max_outputs=5),
        ops.soft_nms(boxes, scores, max_outputs=5),
        ops.greedy_merge(boxes, scores, max_outputs=5),
        ops.top_rows(scores, max_outputs=5),
        jax.value_and_grad(compute_loss)(features),
    )


def assert_sharded_matches_single_device():
    rng = np.random.default_rng(0)
    boxes = rng.uniform(0, 6, (2, 30, 2, 2)).cumsum(axis=2).reshape(2, 30, 4)
    batch = rng.random((2, 9, 9, 16)), boxes, rng.random((2, 30))
    batched_function = jax.vmap(apply_operations)
    expected = jax.jit(batched_function)(*batch)

    mesh = jax.make_mesh((2,), ("images",), axis_types=(jax.sharding.AxisType.Auto,))
    spec = jax.P("images")
    sharded_batch = jax.device_put(batch, jax.NamedSharding(mesh, spec))
    shard_mapped_function = jax.shard_map(batched_function, mesh=mesh, in_specs=spec, out_specs=spec)
    for function in (batched_function, shard_mapped_function):
        chex.assert_trees_all_close(jax.jit(function)(*sharded_batch), expected, rtol=1e-4, atol=1e-4)


def test_operations_on_two_devices_match_one_device():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    assert_sharded_matches_single_device()
