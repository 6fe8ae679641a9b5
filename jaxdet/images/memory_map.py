"""Copying regions of memory maps with bounded resident memory."""

import mmap
import weakref
from typing import cast

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import ArrayLike

from jaxdet.errors import InputError

_MAX_RESIDENT_BYTES = 384 << 20  # for each mapped file
_COPY_CHUNK_BYTES = 32 << 20  # the extent of the file that one copy step can make resident
_ALIGNMENT_BYTES = 64  # JAX on CPU uses an array with this alignment without another copy

# For each mapping, the bounds of the addresses that were read since its pages were last released.
_resident_bounds = weakref.WeakKeyDictionary[mmap.mmap, tuple[int, int]]()


def copy_to_memory(array: ArrayLike) -> np.ndarray:
    """Returns an aligned copy of `array` in native byte order. At most 384 MiB of a memory map stay resident."""
    source = np.asarray(array)
    destination = _allocate_aligned_like(source)
    memory_map = _find_shared_memory_map(source)
    if memory_map is None or source.ndim < 2 or not source.size:
        destination[...] = source
        return destination

    # Reading a page beyond the end of the file would terminate the process with SIGBUS.
    _, end_address = byte_bounds(source)
    if memory_map.offset + end_address - memory_map.ctypes.data > _get_mapping(memory_map).size():
        raise InputError(f"{memory_map.filename} has become shorter since it was opened")

    major_axis = int(abs(source.strides[1]) > abs(source.strides[0]))
    line_bytes = max(1, abs(source.strides[major_axis]))
    lines_per_chunk = max(1, _COPY_CHUNK_BYTES // line_bytes)
    source_lines = source.swapaxes(0, major_axis)
    destination_lines = destination.swapaxes(0, major_axis)
    for start in range(0, len(source_lines), lines_per_chunk):
        chunk = slice(start, start + lines_per_chunk)
        _track_resident_pages(memory_map, source_lines[chunk])
        destination_lines[chunk] = source_lines[chunk]
    return destination


def release_pages(array: object) -> None:
    """Removes the pages of a memory map from the resident set, without changing its content. Ignores other arrays."""
    memory_map = _find_shared_memory_map(array)
    if memory_map is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping = _get_mapping(memory_map)
        mapping.madvise(mmap.MADV_DONTNEED)
        _resident_bounds.pop(mapping, None)


def _allocate_aligned_like(array: np.ndarray) -> np.ndarray:
    buffer = np.empty(array.nbytes + _ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT_BYTES
    return buffer[offset : offset + array.nbytes].view(array.dtype.newbyteorder("=")).reshape(array.shape)


def _track_resident_pages(memory_map: np.memmap, view: np.ndarray) -> None:
    """Records that `view` is about to be read, and first releases all pages if they would exceed the limit.

    Pages are not released after every read: horizontally adjacent regions share pages, and mapping a page again
    costs five times as much as copying it.
    """
    mapping = _get_mapping(memory_map)
    view_bounds = byte_bounds(view)
    previous_bounds = _resident_bounds.get(mapping, view_bounds)
    start = min(view_bounds[0], previous_bounds[0])
    stop = max(view_bounds[1], previous_bounds[1])
    if stop - start > _MAX_RESIDENT_BYTES:
        release_pages(memory_map)
        start, stop = view_bounds
    _resident_bounds[mapping] = (start, stop)


def _find_shared_memory_map(array: object) -> np.memmap | None:
    """Returns the memory map that `array` is a view of, or None.

    Copy-on-write maps also give None: releasing their pages would discard their modifications.
    """
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return None if array.mode == "c" else array
        array = array.base
    return None


def _get_mapping(memory_map: np.memmap) -> mmap.mmap:
    return cast(mmap.mmap, memory_map.base)
