"""Sweeping on several devices. The device count is fixed at start-up, so this file also runs as a subprocess."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp

import jaxdet
from jaxdet.windows.tracing import compilation
from tests.support.reference_networks import apply_conv_layer, assert_close, make_noise, sweep_by_slicing

IMAGE = make_noise(61, 83, 3)
GRID = {"window": 16, "stride": 4}


@contextlib.contextmanager
def record_device_counts():
    """Yields a list that receives the number of devices of each sweep program that runs, or 0 if it is traced."""
    device_counts = []
    run_compiled = compilation.run_compiled

    def run_and_record(*args):
        outputs = run_compiled(*args)
        device_counts.append(0 if isinstance(outputs[0], jax.core.Tracer) else len(outputs[0].devices()))
        return outputs

    with mock.patch.object(compilation, "run_compiled", run_and_record):
        yield device_counts


def check_default_placement_uses_all_devices():
    def classify_crop(crop):
        features = apply_conv_layer(jax.nn.relu(apply_conv_layer(crop, features=64)), features=96)
        return {"scores": features.mean((0, 1)), "argmax": crop.argmax()}

    grid = GRID | {"cover": True}
    with record_device_counts() as device_counts, jax.default_device(jax.devices()[1]):
        expected = jaxdet.sweep(classify_crop, **grid)(IMAGE)
    assert device_counts == [1]

    with record_device_counts() as device_counts:
        tiled_result = jaxdet.sweep_tiled(classify_crop, **grid, tile=(30, 45))(IMAGE)
        result = jaxdet.sweep(classify_crop, **grid)(IMAGE)
    assert set(device_counts) == {4}
    assert_close(tiled_result, expected)
    assert_close(result, expected)
    assert not result["argmax"].committed


def check_constrained_placement_uses_fewer_devices():
    sum_windows = jaxdet.sweep(jnp.sum, **GRID)
    expected = sweep_by_slicing(jnp.sum, IMAGE, **GRID)
    devices = jax.devices()

    with record_device_counts() as device_counts:
        assert_close(jax.jit(lambda: sum_windows(IMAGE))(), expected)
    assert device_counts == [0]

    with record_device_counts() as device_counts:
        assert sum_windows(jax.device_put(IMAGE, devices[2])).devices() == {devices[2]}
    assert device_counts == [1]

    with record_device_counts() as device_counts:
        assert_close(jaxdet.sweep_tiled(jnp.sum, **GRID, tile=37, devices=devices[2:])(IMAGE), expected)
    assert device_counts == [2, 2, 2]

    with record_device_counts() as device_counts:
        assert_close(sum_windows(IMAGE[:16, :16]), expected[:1, :1])
    assert device_counts == [1]


def test_sweep_on_four_devices_matches_one_device():
    repository_root = Path(__file__).parents[3]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": str(repository_root)}
    process = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


if __name__ == "__main__":
    check_default_placement_uses_all_devices()
    check_constrained_placement_uses_fewer_devices()
