"""Lazily reading the tensors of a `torch.save` or safetensors file, without PyTorch."""

import functools
import io
import math
import mmap
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from jaxdet.errors import InputError
from jaxdet.store.torch_format.unpickler import CallRecord, GlobalReference, PickledValue, read_pickle

MAX_EXPANSION_RATIO = 16
"""The limit on a file's uncompressed size over its size. Weights barely compress, so more indicates a zip bomb."""

_MAX_PICKLE_BYTES = 256 << 20
_MAX_TENSORS = 200_000
_MAX_NAME_LENGTH = 300
_MAX_NDIM = 32
_STORAGE_CACHE_SIZE = 4  # All tensors of a file can be views of a few storages.
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES: dict[str, DTypeLike] = {
    "Double": np.float64,
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": jnp.bfloat16,
    "ComplexDouble": np.complex128,
    "ComplexFloat": np.complex64,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
    "QInt32": np.int32,
    "QInt8": np.int8,
    "QUInt8": np.uint8,
    "Untyped": np.uint8,
}

type _StorageReader = Callable[[str], bytes]


class LazyTensor(NamedTuple):
    """A tensor's shape, and a function that reads its values. The function works only while the file is open."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


@contextmanager
def open_tensors(path: Path) -> Iterator[dict[str, LazyTensor]]:
    """Opens a file and yields the tensors in its nested dicts and lists, named by their keys joined with dots.

    Raises:
        InputError: The file has another format, or is damaged or unsafe. Callers add `path` to the message.
    """
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"the file cannot be opened ({error.strerror})") from None
        header = file.read(64)
        with translate_read_errors():
            if header.startswith(b"PK\x03\x04"):
                tensors = _open_zip_format(file, path.stat().st_size, stack)
            elif header[8:9] == b"{":
                tensors = _open_safetensors(path, stack)
            elif header.startswith(b"\x80"):
                tensors = _open_legacy_format(file, stack)
            elif header.startswith(b"version https://git-lfs"):
                raise InputError("the file is a Git LFS pointer; run `git lfs pull` to download the weights")
            elif header:
                raise InputError("the file was written by neither torch.save nor safetensors")
            else:
                raise InputError("the file is empty")
        yield {name: LazyTensor(shape, translate_read_errors()(read)) for name, (shape, read) in tensors.items()}


@contextmanager
def translate_read_errors() -> Iterator[None]:
    """Converts the exceptions that reading a damaged file raises to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (SafetensorError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"the file is damaged or truncated ({str(error)[:200]})") from error
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise InputError("the file is damaged: the tensor metadata is not in the format of torch.save") from error


def _open_safetensors(path: Path, stack: ExitStack) -> dict[str, LazyTensor]:
    file = stack.enter_context(safe_open(path, framework="numpy"))
    tensors = {}
    for name in file.keys():  # noqa: SIM118
        shape = tuple(file.get_slice(name).get_shape())
        tensors[name] = LazyTensor(shape, functools.partial(file.get_tensor, name))
    return tensors


def _open_zip_format(file: BinaryIO, file_size: int, stack: ExitStack) -> dict[str, LazyTensor]:
    """Opens the format of PyTorch 1.6 and later: a zip archive with a pickle and one member per storage."""
    archive = stack.enter_context(zipfile.ZipFile(file))
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        raise InputError("the file is a zip archive that torch.save did not write")
    if "constants.pkl" in members:
        raise InputError("the file is a TorchScript program; save the model's state_dict() instead")
    uncompressed_size = sum(member.file_size for member in members.values())
    if uncompressed_size > MAX_EXPANSION_RATIO * file_size or members["data.pkl"].file_size > _MAX_PICKLE_BYTES:
        raise InputError(
            f"the file would decompress to {uncompressed_size >> 20:,} MB; the limits are {MAX_EXPANSION_RATIO} times "
            f"the file size in total and {_MAX_PICKLE_BYTES >> 20} MB for the pickle"
        )

    @functools.lru_cache(maxsize=_STORAGE_CACHE_SIZE)
    def read_member(name: str) -> bytes:
        member = members[name]
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"PyTorch does not use the zip compression method {member.compress_type}")
        # PyTorch writes a CRC of 0 if checksums are disabled, and None makes `zipfile` skip the check.
        member.CRC = member.CRC or None  # type: ignore[assignment]
        with archive.open(member) as stream:
            return stream.read(member.file_size)

    if "byteorder" in members and read_member("byteorder") != b"little":
        raise InputError("the file was saved on a big-endian machine")
    root = read_pickle(io.BytesIO(read_member("data.pkl")))
    return _collect_tensors(root, lambda key: read_member(f"data/{key}"))


def _open_legacy_format(file: BinaryIO, stack: ExitStack) -> dict[str, LazyTensor]:
    """Opens the format before PyTorch 1.6: five pickles, then the element count and the data of each storage."""
    content = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if read_pickle(content) != _LEGACY_MAGIC_NUMBER:
        raise InputError("the file is a pickle that torch.save did not write")
    persistent_ids: list[PickledValue] = []
    _protocol_version, system_info, root, storage_keys = (read_pickle(content, persistent_ids) for _ in range(4))
    if not system_info["little_endian"]:
        raise InputError("the file was saved on a big-endian machine")

    storage_ids = [persistent_id for persistent_id in persistent_ids if persistent_id[0] == "storage"]
    storage_dtypes = dict(map(_parse_storage_id, storage_ids))
    storage_slices = {}
    offset = content.tell()
    for key in storage_keys:
        data_start = offset + 8
        element_count = int.from_bytes(content[offset:data_start], "little")
        offset = data_start + element_count * storage_dtypes[_validate_storage_key(key)].itemsize
        if offset > len(content):
            raise EOFError("a storage extends past the end of the file")
        storage_slices[key] = slice(data_start, offset)

    @functools.lru_cache(maxsize=_STORAGE_CACHE_SIZE)
    def read_storage(key: str) -> bytes:
        return content[storage_slices[key]]

    return _collect_tensors(root, read_storage)


def _collect_tensors(root: PickledValue, read_storage: _StorageReader) -> dict[str, LazyTensor]:
    """Finds the tensors under `root` breadth-first. A container with several references is visited once."""
    if isinstance(root, CallRecord) and not root.items and not root.function.startswith(("collections.", "torch._")):
        raise InputError(
            f"the file is a pickled {root.function} object, which cannot be loaded without its code; "
            "save the model's state_dict() instead"
        )
    tensors = {}
    visited_ids = set()
    queue = deque([("", "", root)])
    while queue:
        parent_name, key, value = queue.popleft()
        if len(parent_name) + len(key) > _MAX_NAME_LENGTH:
            continue
        name = f"{parent_name}.{key}" if parent_name else key
        tensor = _parse_tensor(value, read_storage) if isinstance(value, CallRecord) else None
        if tensor is not None:
            tensors[name] = tensor
            if len(tensors) > _MAX_TENSORS:
                raise InputError(f"the file contains over {_MAX_TENSORS:,} tensors")
        elif id(value) not in visited_ids:
            visited_ids.add(id(value))
            for child_key, child in _get_children(value):
                if isinstance(child, CallRecord | dict | list | tuple):
                    queue.append((name, child_key, child))
    return tensors


def _get_children(value: PickledValue) -> Iterable[tuple[str, PickledValue]]:
    """Returns the keys and values of a container. The keys of a sequence are its indices."""
    match value:
        case CallRecord("collections.OrderedDict", [list(pairs)]):  # Python 2 pickled the items as an argument.
            children = [(key, child) for key, child in pairs if type(key) is str]
            pairs.clear()  # A list that several dicts share must be visited only once.
            return children
        case CallRecord():
            return value.items.items()
        case dict():
            return value.items()
        case list() | tuple():
            return ((str(index), child) for index, child in enumerate(value))
    return ()


def _parse_tensor(call: CallRecord, read_storage: _StorageReader) -> LazyTensor | None:
    """Returns the tensor that `call` would rebuild, or None if `call` creates another object."""
    match call:
        case CallRecord(
            "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", [CallRecord() as data, *_]
        ):
            call = data
        case CallRecord("torch._tensor._rebuild_from_type_v2", [GlobalReference(function), _, tuple(args), *_]):
            call = CallRecord(function, args)
    if call.function != "torch._utils._rebuild_tensor_v2":
        return None
    storage_id, offset, shape, strides = call.args[:4]
    has_valid_ndim = len(shape) <= _MAX_NDIM and len(strides) == len(shape)
    if not has_valid_ndim or not all(map(_is_valid_index, (offset, *shape, *strides))):
        raise ValueError("a tensor has an invalid shape, strides or offset")

    def read_tensor() -> np.ndarray:
        key, dtype = _parse_storage_id(storage_id)
        storage = np.frombuffer(read_storage(key), dtype)
        last_index = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if math.prod(shape) and last_index >= len(storage):
            raise EOFError("a tensor extends past the end of its storage")
        byte_strides = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, storage, offset * dtype.itemsize, byte_strides)

    return LazyTensor(tuple(shape), read_tensor)


def _parse_storage_id(storage_id: PickledValue) -> tuple[str, np.dtype]:
    """Returns the key and the dtype of a persistent id such as `("storage", torch.FloatStorage, key, device, size)`."""
    key = _validate_storage_key(storage_id[2])
    class_name = storage_id[1].qualified_name.rpartition(".")[2]
    return key, np.dtype(_STORAGE_DTYPES[class_name.removesuffix("Storage")])


def _validate_storage_key(key: object) -> str:
    if type(key) is not str:
        raise ValueError("a storage key is not a string")
    return key


def _is_valid_index(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**48
