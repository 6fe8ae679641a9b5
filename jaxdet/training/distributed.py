"""The device mesh of data-parallel training, and collectives across processes, which are free in a single process."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdet.errors import InputError

BATCH_AXIS = "batch"
_DEFAULT_IMAGES_PER_DEVICE = 2


def get_default_batch_size() -> int:
    """Returns the global batch size that gives each device of every process two images."""
    return _DEFAULT_IMAGES_PER_DEVICE * jax.device_count()


def create_batch_mesh(batch_size: int) -> Mesh:
    """Returns a mesh of the largest number of devices that divides `batch_size`, ordered by process."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    device_count = max(count for count in range(1, len(devices) + 1) if batch_size % count == 0)
    if jax.process_count() > 1 and device_count < len(devices):
        raise InputError(f"batch_size must be a multiple of the {len(devices)} devices of all hosts, not {batch_size}")
    return Mesh(np.array(devices[:device_count]), (BATCH_AXIS,))


def initialize_collectives() -> None:
    """Opens the connections between processes.

    Call this before slow work lets the processes drift apart: on CPU, JAX's timeout for connecting is 30 s.
    """
    if jax.process_count() == 1:
        return
    wait_for_all_processes()
    sharding = NamedSharding(create_batch_mesh(jax.device_count()), PartitionSpec(BATCH_AXIS))
    ones = jax.make_array_from_process_local_data(sharding, np.ones(jax.local_device_count()))
    ones.sum().block_until_ready()


def get_local_batch_indices(batch_size: int) -> range:
    """Returns the positions in a global batch of the images that this process loads."""
    local_batch_size = batch_size // jax.process_count()
    start = local_batch_size * jax.process_index()
    return range(start, start + local_batch_size)


def is_primary_process() -> bool:
    """Returns whether this is the process that writes the model and the metrics."""
    return jax.process_index() == 0


def all_reduce_max(*values: float) -> list[float]:
    """Returns the maximum of each value over all processes. Blocks until every process has called it."""
    if jax.process_count() == 1:
        return list(values)
    words = np.array(values, np.float64).view(np.uint32)  # JAX would round float64 to float32.
    gathered_words = np.array(multihost_utils.process_allgather(words))
    return gathered_words.view(np.float64).max(axis=0).tolist()


def wait_for_all_processes() -> None:
    """Blocks until every process has called this function."""
    all_reduce_max(0)


@contextmanager
def share_failure(message: str) -> Iterator[None]:
    """Waits for all processes after the block. If it has failed in another process, raises `InputError(message)`."""
    try:
        yield
    except Exception:
        all_reduce_max(True)
        raise
    (has_failed,) = all_reduce_max(False)
    if has_failed:
        raise InputError(message)


def is_equal_across_processes(content: bytes) -> bool:
    """Returns whether every process passes the same `content`, by comparing checksums."""
    checksum = zlib.crc32(content)
    max_checksum, negated_min_checksum = all_reduce_max(checksum, -checksum)
    return max_checksum == -negated_min_checksum
