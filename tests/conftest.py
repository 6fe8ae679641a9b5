import gc
import os
from pathlib import Path

import jax
import pytest

# Most tests spend their time in LLVM, on programs that then run for milliseconds, so they disable its optimizer.
# XLA's own passes and library kernels are unaffected. These tests assert exact rounding or run real networks.
OPTIMIZED_TEST_PREFIXES = (
    "tests/ops/",
    "tests/kernels/",
    "tests/cli/test_packaged.py",
    "tests/cli/commands/test_sweep.py",
    "tests/store/importers/test_timm_parity.py",
    "tests/store/importers/test_torchvision.py",
)
DISABLE_OPTIMIZATIONS_FLAG = "jax_disable_most_optimizations"

gc.set_threshold(50_000)  # as in `jaxdet.cli.app.launch`: tracing creates millions of long-lived objects


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile every test with LLVM's optimizer enabled")


def pytest_runtest_protocol(item):
    is_optimized = item.config.getoption("optimized") or item.nodeid.startswith(OPTIMIZED_TEST_PREFIXES)
    disable_optimizations = not is_optimized
    os.environ[DISABLE_OPTIMIZATIONS_FLAG.upper()] = str(disable_optimizations)  # inherited by subprocesses
    if disable_optimizations != jax.config.read(DISABLE_OPTIMIZATIONS_FLAG):
        jax.config.update(DISABLE_OPTIMIZATIONS_FLAG, disable_optimizations)
        jax.clear_caches()


@pytest.fixture(scope="session", autouse=True)
def isolate_state_directory(tmp_path_factory):
    """Keeps commands, also in subprocesses, from recording their outputs in the user's state directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real datasets that the project may not redistribute, next to the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the real datasets in ../shared/data")
    return directory
