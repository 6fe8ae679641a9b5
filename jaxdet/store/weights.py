"""Storing a module's variables in a safetensors file with a checksum. A key is the variable's path in the module."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from flax import nnx
from safetensors import SafetensorError, safe_open

from jaxdet.errors import InputError, add_error_context
from jaxdet.store.torch_format.reader import open_tensors, translate_read_errors

_HEADER_SIZE_BYTES = 8


def encode_weights(module: nnx.Module, config_id: str, *, as_float16: bool, with_checkpoint: bool) -> bytes:
    """Returns the content of the safetensors file that belongs to the config with `config_id`.

    With `as_float16`, kernels within the range of float16 are stored as float16, and `read_weights` returns them as
    float32. `with_checkpoint` records that a training run saves the file together with a checkpoint.
    """
    tensors = {}
    for name, variable in _get_variables(module).items():
        tensor = np.asarray(_unwrap_key(variable.get_value()), order="C")
        tensors[name] = _downcast_kernel(tensor) if as_float16 else tensor
    metadata = {"crc32": _compute_checksum(tensors), "config_id": config_id}
    if as_float16:
        metadata["load_as"] = "float32"
    if with_checkpoint:
        metadata["saved_by"] = "train"
    return _sort_metadata(safetensors.numpy.save(tensors, metadata))


def _sort_metadata(content: bytes) -> bytes:
    """Sorts the metadata, which safetensors writes in random order, so that equal models give equal files."""
    header_size = int.from_bytes(content[:_HEADER_SIZE_BYTES], "little")
    header_end = _HEADER_SIZE_BYTES + header_size
    header = json.loads(content[_HEADER_SIZE_BYTES:header_end])
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    header_bytes = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(header_size)
    return b"".join([content[:_HEADER_SIZE_BYTES], header_bytes, memoryview(content)[header_end:]])


def is_detector_weights(path: Path) -> bool:
    """Returns whether `path` is a safetensors file with the metadata that `encode_weights` writes."""
    return "crc32" in _read_metadata(path)


def is_saved_without_checkpoint(path: Path) -> bool:
    """Returns whether `path` is known not to be from a training run. Files without a `config_id` do not record it."""
    metadata = _read_metadata(path)
    return "config_id" in metadata and metadata.get("saved_by") != "train"


def _read_metadata(path: Path) -> dict[str, str]:
    """Returns the metadata of a safetensors file, or an empty dict if the file is missing or invalid."""
    try:
        with safe_open(path, framework="numpy") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):
        return {}


def read_weights(path: Path) -> tuple[dict[str, np.ndarray], str | None]:
    """Returns the tensors of a safetensors file and its `config_id`, if any. Verifies the checksum, if any."""
    with (
        add_error_context(path),
        open_tensors(path) as lazy_tensors,
        translate_read_errors(),
        safe_open(path, framework="numpy") as file,
    ):
        tensors = {name: tensor.read() for name, tensor in lazy_tensors.items()}
        metadata = file.metadata() or {}
        if metadata.get("crc32") not in (None, _compute_checksum(tensors)):
            raise InputError("the file is damaged: the weights do not match the stored checksum")
    if metadata.get("load_as") == "float32":
        tensors = {name: _upcast_float16(tensor) for name, tensor in tensors.items()}
    return tensors, metadata.get("config_id")


def set_weights(module: nnx.Module, tensors: Mapping[str, np.ndarray]) -> None:
    """Assigns `tensors` to the variables of `module`, in place.

    Names, shapes and dtypes must match, except that any floating-point dtype matches any other.
    """
    variables = _get_variables(module)
    for name in sorted(variables.keys() | tensors.keys()):
        actual = _format_type(tensors[name]) if name in tensors else "absent"
        expected = _format_type(variables[name].get_value()) if name in variables else "absent"
        if actual != expected:
            raise InputError(f"{name} is {actual} in the file, but {expected} in the model")

    arrays = jax.device_put([tensors[name] for name in variables])
    for variable, array in zip(variables.values(), arrays, strict=True):
        old_value = variable.get_value()
        if _is_prng_key(old_value):
            array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(old_value))
        variable.set_value(array)


def _get_variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    flat_state = nnx.to_flat_state(nnx.state(module, nnx.Variable))
    return {".".join(map(str, path)): variable for path, variable in flat_state}


def _format_type(array: jax.Array | np.ndarray) -> str:
    """Returns the shape and the dtype that `array` has in a file, such as "[3, 8] floats" or "[2] uint32"."""
    if _is_prng_key(array):
        array = jax.eval_shape(jax.random.key_data, array)
    is_floating = jax.dtypes.issubdtype(array.dtype, np.floating)
    dtype = "floats" if is_floating else jax.dtypes.canonicalize_dtype(array.dtype)
    return f"{list(array.shape)} {dtype}"


def _downcast_kernel(tensor: np.ndarray) -> np.ndarray:
    is_kernel = tensor.dtype == np.float32 and tensor.ndim > 1
    if is_kernel and np.abs(tensor).max(initial=0) <= np.finfo(np.float16).max:
        return tensor.astype(np.float16)
    return tensor


def _upcast_float16(tensor: np.ndarray) -> np.ndarray:
    return tensor.astype(np.float32) if tensor.dtype == np.float16 else tensor


def _compute_checksum(tensors: Mapping[str, np.ndarray]) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].ravel().view(np.uint8).data, crc)
    return f"{crc:08x}"


def _is_prng_key(array: jax.Array | np.ndarray) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _unwrap_key(array: jax.Array) -> jax.Array:
    """Returns the integer data of a PRNG key, such as a Dropout layer has, and any other array unchanged."""
    return jax.random.key_data(array) if _is_prng_key(array) else array
