"""Runs the accelerator branches of `lax.platform_dependent` numerically on the CPU."""

from contextlib import contextmanager
from unittest import mock

import jax
import pytest

# Part of the key of JAX's caches, so that a trace of one platform's branches is never reused for another.
_cache_key = jax.make_user_context()

parametrize_platform = pytest.mark.parametrize("platform", ["cpu", "cuda"])


@contextmanager
def emulate_platform(platform):
    """Makes `lax.platform_dependent` run the branch for `platform`, such as "cuda" or "tpu". "cpu" changes nothing.

    Functions are traced again inside the block, in all threads, including those that are already compiled. The CPU
    branch is still traced and transformed, as it is on a real accelerator. Code that checks `jax.default_backend()`
    and lowering rules that are registered per platform are not affected.

    Raises:
        AssertionError: If nothing in the block calls `lax.platform_dependent`, so that the test would check only
            code that the CPU runs too.
    """
    if platform == "cpu":
        yield
        return
    platform_dependent = jax.lax.platform_dependent

    def swap_branches(*args, default=None, **branches):
        return platform_dependent(*args, cpu=branches.get(platform, default), default=branches.get("cpu", default))

    previous_key = _cache_key.get_global()
    _cache_key.set_global(object())
    try:
        with mock.patch.object(jax.lax, "platform_dependent", side_effect=swap_branches) as patched_function:
            yield
    finally:
        _cache_key.set_global(previous_key)
    assert patched_function.called, f"no lax.platform_dependent was traced while emulating {platform!r}"
