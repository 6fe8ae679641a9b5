import platform
import subprocess
import sys

import numpy as np
import pytest

# The allocator settings cannot be undone, so the script runs in a subprocess.
SCRIPT = """
import resource

import jax

from jaxdet import kernels

assert kernels.keep_freed_memory()
function = jax.jit(lambda x: (x @ x.T) @ x)  # 81 MB of temporaries, or 20,000 pages
x = jax.numpy.ones((4500, 4))
for _ in range(30):
    function(x).block_until_ready()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")
def test_keep_freed_memory_avoids_page_faults_in_repeated_calls():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True, text=True)
    page_faults_per_call = np.diff(np.int64(result.stdout.split()))
    assert np.median(page_faults_per_call) < 2000
