"""Finding the line of the user's classifier that calls a primitive."""

import itertools
import os
import sysconfig
from collections.abc import Callable
from pathlib import Path

import jax
from jax.extend import core

_SITE_PACKAGES_PREFIX = sysconfig.get_path("purelib")
_JAX_PREFIX = f"{Path(jax.__file__).parent}{os.sep}"
_WINDOWS_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
_JAXDET_PREFIX = f"{Path(__file__).parents[2]}{os.sep}"


def mark_trace_entry[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Returns a new wrapper of `function`, at whose stack frame `get_source_location` stops searching."""

    def call_function(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    return call_function


def get_source_location(equation: core.JaxprEqn) -> str:
    """Returns `file:line` of the innermost call in user code or jaxdet's models that produced `equation`.

    Falls back to the innermost call in an installed library other than JAX, and then to an empty string.
    """
    traceback = equation.source_info.traceback
    if traceback is None:
        return ""
    traced_frames = itertools.takewhile(lambda frame: frame.file_name != __file__, traceback.frames)
    frames = [frame for frame in traced_frames if not frame.file_name.startswith((_JAX_PREFIX, _WINDOWS_PREFIX))]
    if not frames:
        return ""
    frame = next((frame for frame in frames if not _is_library_file(frame.file_name)), frames[0])
    return f"{frame.file_name}:{frame.line_num}"


def is_defined_in_jax(jaxpr: core.Jaxpr) -> bool:
    """Returns whether `jaxpr` was traced from a function of JAX itself, such as `jax.nn.relu`."""
    return f" at {_JAX_PREFIX}" in jaxpr.debug_info.func_src_info


def _is_library_file(path: str) -> bool:
    return path.startswith(_SITE_PACKAGES_PREFIX) and not path.startswith(_JAXDET_PREFIX)
