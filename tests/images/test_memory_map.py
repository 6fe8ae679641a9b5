import os
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxdet import InputError
from jaxdet.images import memory_map
from jaxdet.images.memory_map import copy_to_memory, release_pages
from jaxdet.images.sources import ImageSource

REGION = np.s_[0:4000, 0:1024]

requires_procfs = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/smaps")


def get_resident_kibibytes(array):
    mapping_fields = Path("/proc/self/smaps").read_text().split(str(array.filename))[1]
    return int(mapping_fields.split("Rss:")[1].split()[0])


@pytest.fixture
def mapped_image(tmp_path, monkeypatch):
    """A fully resident 16 MiB memory map of sevens, with the residency limit lowered to 1 MiB."""
    monkeypatch.setattr(memory_map, "_MAX_RESIDENT_BYTES", 1 << 20)
    monkeypatch.setattr(memory_map, "_COPY_CHUNK_BYTES", 1 << 18)
    image = np.memmap(tmp_path / "image", np.uint8, "w+", shape=(4096, 4096))
    image[:] = 7
    return image


@requires_procfs
def test_copy_to_memory_bounds_resident_pages_and_preserves_writes(mapped_image):
    assert get_resident_kibibytes(mapped_image) == 16384
    assert (copy_to_memory(mapped_image[1:, 1:][REGION]) == 7).all()
    assert get_resident_kibibytes(mapped_image) <= 4096  # The kernel may map 2 MiB around each end.
    assert (mapped_image == 7).all()


@requires_procfs
def test_release_pages_empties_resident_set(mapped_image):
    release_pages(mapped_image[1:])
    assert get_resident_kibibytes(mapped_image) == 0
    assert (mapped_image == 7).all()


def test_copy_to_memory_preserves_copy_on_write_changes(mapped_image):
    private_image = np.memmap(mapped_image.filename, np.uint8, "c", shape=mapped_image.shape)
    private_image[:] = 9
    assert (copy_to_memory(private_image[REGION]) == 9).all()
    assert (private_image == 9).all()
    assert (mapped_image == 7).all()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot truncate a mapped file")
def test_image_source_rejects_truncated_memory_map(mapped_image):
    os.truncate(mapped_image.filename, 4096 * 100)
    with pytest.raises(InputError, match=r"rows 0:4000, columns 0:1024 .* shorter"):
        ImageSource(mapped_image).read(REGION)


@pytest.mark.parametrize("order", ["C", "F"])
def test_copy_to_memory_returns_aligned_native_copy(tmp_path, monkeypatch, order):
    monkeypatch.setattr(memory_map, "_COPY_CHUNK_BYTES", 1000)
    expected = np.random.default_rng(0).random((20, 30, 3))
    np.save(tmp_path / "a.npy", expected.astype(">f8", order=order))
    actual = copy_to_memory(np.load(tmp_path / "a.npy", mmap_mode="r")[3:, 5:])
    np.testing.assert_array_equal(actual, expected[3:, 5:], strict=True)
    assert actual.flags.c_contiguous
    assert actual.ctypes.data % 64 == 0
