import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_backend

from jaxdet.kernels.cpu.workspace import call_with_workspace

X = np.random.default_rng(0).random((4096, 64), np.float32)
MATRIX = np.eye(64, dtype=np.float32) / 2
WORKSPACE_SIZES = (X.nbytes, X.nbytes)


def multiply_twice(x, matrix):
    """Computes a small result from two temporaries of the size of `x`."""
    return {"total": ((x @ matrix)[::-1] @ matrix).ravel()[::4099].cumsum()}


def get_live_buffer_addresses(size):
    return [array.unsafe_buffer_pointer() for array in jax.live_arrays() if array.nbytes == size]


def test_call_with_workspace_result_does_not_depend_on_previous_calls():
    for scale in (1, np.nan, 2):
        actual = call_with_workspace(WORKSPACE_SIZES, multiply_twice, X * scale, MATRIX)
        np.testing.assert_allclose(actual["total"], multiply_twice(X * scale, MATRIX)["total"], rtol=1e-5)


def test_call_with_workspace_stores_temporaries_in_its_buffers():
    call_with_workspace(WORKSPACE_SIZES, multiply_twice, X, MATRIX)
    all_statistics = [executable.get_compiled_memory_stats() for executable in get_backend().live_executables()]
    (statistics,) = [entry for entry in all_statistics if entry.alias_size_in_bytes == sum(WORKSPACE_SIZES)]
    baseline = jax.jit(multiply_twice).lower(X, MATRIX).compile().memory_analysis()
    assert statistics.temp_size_in_bytes <= baseline.temp_size_in_bytes - X.nbytes


def test_call_with_workspace_reuses_buffers():
    size = 4 * 1009  # a size that no other array has
    call_with_workspace((size,), jnp.sin, 1.0)
    (address,) = get_live_buffer_addresses(size)
    call_with_workspace((size,), jnp.sin, 1.0)
    assert get_live_buffer_addresses(size) == [address]


def test_call_with_workspace_retains_two_latest_workspaces():
    sizes = [4 * 1013, 4 * 1019, 4 * 1021]  # sizes that no other array has
    for index in (0, 1, 0, 2):
        call_with_workspace((sizes[index],), jnp.sin, 1.0)
    assert [len(get_live_buffer_addresses(size)) for size in sizes] == [1, 0, 1]
