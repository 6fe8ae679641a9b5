"""On-disk caches of compiled programs and of traced programs, which shorten later runs of a command."""

from __future__ import annotations

import functools
import glob
import hashlib
import os
import re
import threading
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import jax

from jaxdet.atomic_files import write_atomically
from jaxdet.cli.user_directories import get_cache_directory
from jaxdet.structures import Predictions

if TYPE_CHECKING:
    from jax.tree_util import PyTreeDef
    from jax.typing import DTypeLike

    from jaxdet.detectors import Detector
    from jaxdet.detectors.inference.predictor import PredictFunction, Predictor

type _FlatFunction = Callable[..., list[jax.Array]]

_MAX_COMPILATION_CACHE_BYTES = 2**30
_MAX_TRACE_COUNT = 200
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OBJECT_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_UNREADABLE_ENTRY_WARNING = re.compile(r"Error reading persistent compilation cache entry for '([^'/]+)'")


def cache_compilations() -> None:
    """Enables JAX's persistent cache, in the user's cache directory unless `JAX_COMPILATION_CACHE_DIR` is set."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _evict_unreadable_entries()
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with suppress(OSError):  # With a missing or read-only home directory, each run compiles.
        cache_directory = get_cache_directory() / "compiled"
        cache_directory.mkdir(parents=True, exist_ok=True)
        if os.access(cache_directory, os.W_OK):  # Otherwise JAX would warn for each program.
            jax.config.update("jax_compilation_cache_dir", str(cache_directory))
            jax.config.update("jax_compilation_cache_max_size", _MAX_COMPILATION_CACHE_BYTES)


def _evict_unreadable_entries() -> None:
    """Handles JAX's warning about an unreadable cache entry by deleting the entries of that program.

    JAX does not write entries atomically, so a kill or a full disk can truncate one, and it never replaces an entry
    that exists. After the warning it compiles the program, and then stores it if the entry is gone.
    """
    show_warning = warnings.showwarning

    def evict_or_show(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        match = _UNREADABLE_ENTRY_WARNING.match(str(message))
        if not (match and _delete_entries(match[1])):
            show_warning(message, category, filename, lineno, file, line)

    warnings.filterwarnings("always", _UNREADABLE_ENTRY_WARNING.pattern)
    warnings.showwarning = evict_or_show


def _delete_entries(program_name: str) -> bool:
    """Deletes the compilation cache's entries of `program_name`, and returns whether it has deleted any."""
    cache_directory = Path(jax.config.values["jax_compilation_cache_dir"])
    try:
        paths = list(cache_directory.glob(f"{glob.escape(program_name)}-*-cache"))
        for path in paths:
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(paths)


def create_cached_predictor(detector: Detector) -> Predictor:
    """Enables the compilation cache, and returns a predictor that also reuses the traces of earlier runs."""
    from jaxdet.detectors.inference.predictor import Predictor

    cache_compilations()
    return Predictor(detector, compile_function=_compile_predict_function)


@functools.cache
def _compile_predict_function(predict: PredictFunction) -> PredictFunction:
    predict_leaves = jit_with_trace_cache(predict, "predict")
    return lambda detector, inputs: Predictions(*predict_leaves(detector, inputs))


def jit_with_trace_cache(function: Callable[..., object], *key_parts: Hashable) -> _FlatFunction:
    """Returns `function` under `jit`, with its result flattened to a list and its traces cached on disk.

    The cache key consists of `key_parts`, the structure and shapes of the arguments, jaxdet's source, and the JAX
    environment. It does not cover other code, so `function` and the models passed to it must be part of jaxdet.
    """
    lock = threading.Lock()

    @functools.cache
    def load_or_trace(treedef: PyTreeDef, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> _FlatFunction:
        file_name = _get_trace_name(key_parts, treedef, shapes)
        serialized = _read_trace(file_name)
        if serialized is None:
            flat_function = jax.jit(lambda *leaves: jax.tree.leaves(function(*treedef.unflatten(leaves))))
            serialized = bytes(jax.export.export(flat_function)(*shapes).serialize())
            _write_trace(file_name, serialized)
        return jax.jit(jax.export.deserialize(bytearray(serialized)).call)

    def call_cached(*args: object) -> list[jax.Array]:
        leaves, treedef = jax.tree.flatten(args)
        shapes = tuple(_get_shape_struct(leaf.shape, leaf.dtype) for leaf in leaves)
        with lock:
            flat_function = load_or_trace(treedef, shapes)
        return flat_function(*leaves)

    return call_cached


def compute_source_digest(package_directory: Path) -> str:
    """Hashes the contents of the Python files in `package_directory`.

    Modification times would not suffice: reproducible container images give all versions of a file the same time.
    """
    sources = [path.read_bytes() for path in sorted(package_directory.rglob("*.py"))]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


@functools.lru_cache(maxsize=4096)
def _get_shape_struct(shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))


def _get_trace_name(
    key_parts: tuple[Hashable, ...], treedef: PyTreeDef, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> str:
    structure = _OBJECT_ADDRESS.sub("", repr(treedef))
    key = repr((key_parts, structure, shapes, _get_environment_key()))
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _get_trace_path(file_name: str) -> Path:
    return get_cache_directory() / "traced" / file_name


def _get_environment_key() -> tuple[object, ...]:
    """Returns everything besides its arguments that a trace of a jaxdet function depends on."""
    device = jax.local_devices()[0]
    memory_limit = (device.memory_stats() or {}).get("bytes_limit")
    jax_config = sorted(jax.config.values.items())
    return _get_jaxdet_digest(), jax.__version__, version("flax"), device.device_kind, memory_limit, jax_config


@functools.cache
def _get_jaxdet_digest() -> str:
    return compute_source_digest(Path(__file__).parents[1])


def _read_trace(file_name: str) -> bytes | None:
    """Returns the serialized trace in `file_name`, or None if the file is missing, unreadable or fails its checksum."""
    try:
        content = _get_trace_path(file_name).read_bytes()
    except OSError:
        return None
    checksum = content[:_CHECKSUM_BYTES]
    serialized = content[_CHECKSUM_BYTES:]
    return serialized if hashlib.sha256(serialized).digest() == checksum else None


def _write_trace(file_name: str, serialized: bytes) -> None:
    """Writes a trace with its checksum, and evicts the oldest traces beyond the limit. Ignores I/O errors."""
    with suppress(OSError):
        path = _get_trace_path(file_name)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(serialized).digest() + serialized)
        paths_by_age = sorted(path.parent.iterdir(), key=os.path.getmtime)
        for old_path in paths_by_age[:-_MAX_TRACE_COUNT]:
            old_path.unlink()
