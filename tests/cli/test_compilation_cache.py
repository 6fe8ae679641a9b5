import os
import subprocess
import sys

import numpy as np
import pytest
from flax import nnx

from jaxdet.cli import compilation_cache
from jaxdet.cli.compilation_cache import compute_source_digest, jit_with_trace_cache


@pytest.fixture
def trace_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    return tmp_path / "traced"


def run_doubling_function(length):
    """Calls a newly wrapped function, as a later process would, and returns whether it had to be traced."""
    traces = []

    def double_values(tree):
        traces.append(tree)
        return 2 * tree["x"]

    [doubled] = jit_with_trace_cache(double_values, "double")({"x": np.arange(length, dtype=np.float32)})
    assert doubled.tolist() == [0, 2, 4][:length]
    return len(traces) == 1


def run_batch_norm(*, epsilon, scale=1):
    layer = nnx.BatchNorm(1, use_running_average=True, epsilon=epsilon, rngs=nnx.Rngs(0))
    layer.scale[...] *= scale
    [output] = jit_with_trace_cache(lambda layer, x: layer(x), "norm")(layer, np.ones((1, 1), np.float32))
    return output.item()


def test_trace_cache_traces_each_shape_once(trace_directory):
    assert [run_doubling_function(length) for length in (2, 2, 3, 3)] == [True, False, True, False]


def test_trace_cache_retraces_corrupted_file(trace_directory):
    run_doubling_function(3)
    [path] = trace_directory.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert run_doubling_function(3)


def test_trace_cache_depends_on_static_attributes_and_not_on_weights(trace_directory):
    for epsilon, scale in [(3, 1), (8, 1), (8, 2)]:
        assert run_batch_norm(epsilon=epsilon, scale=scale) == pytest.approx(scale / (1 + epsilon) ** 0.5)
    assert len(list(trace_directory.iterdir())) == 2


def test_trace_cache_evicts_files_beyond_limit(trace_directory, monkeypatch):
    monkeypatch.setattr(compilation_cache, "_MAX_TRACE_COUNT", 2)
    for epsilon in (3, 8, 15):
        assert run_batch_norm(epsilon=epsilon) == pytest.approx(1 / (1 + epsilon) ** 0.5)
    assert len(list(trace_directory.iterdir())) == 2


def test_compilation_cache_replaces_truncated_entry_without_warning(tmp_path):
    script = """
import jax, pathlib, sys
from jaxdet.cli.compilation_cache import cache_compilations

cache_compilations()
for kept_fraction in (0.5, 0):
    jax.jit(jax.lax.sin)(1.0)
    [path] = pathlib.Path(sys.argv[1]).rglob("*sin*-cache")
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * kept_fraction)])
    jax.clear_caches()
    jax.jit(jax.lax.sin)(1.0)
    assert path.stat().st_size > 0.9 * len(content)
"""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", script, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "compilation cache" not in result.stderr


def test_source_digest_distinguishes_files_of_equal_time_and_length(tmp_path):
    path = tmp_path / "a.py"
    digests = set()
    for text in ("x = 1", "x = 2"):
        path.write_text(text)
        os.utime(path, (0, 0))
        digests.add(compute_source_digest(tmp_path))
    assert len(digests) == 2
