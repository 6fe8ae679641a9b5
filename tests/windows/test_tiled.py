"""The results, reads and errors of `sweep_tiled`."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdet
from tests.support.compilation import record_compilations
from tests.support.reference_networks import (
    apply_conv,
    apply_conv_layer,
    assert_close,
    make_noise,
    make_weights,
    sweep_by_slicing,
)

IMAGE = make_noise(61, 83, 3)
GRID = {"window": 16, "stride": 4}
KERNEL = make_weights(3, 3, 3, 4)
RESULT_SHAPE = (12, 17, 4)


def classify_crop(crop, kernel=KERNEL):
    return apply_conv_layer(jax.nn.relu(apply_conv(crop, kernel))).mean((0, 1))


def summarize_crop(crop):
    return {"total": crop.sum((0, 1)), "bright_count": (crop > 1).sum()}


class RecordingArray:
    """An array with only a shape and slicing, which records the regions that are read."""

    def __init__(self, pixels=IMAGE, on_read=lambda rows, cols: None):
        self.pixels = pixels
        self.shape = pixels.shape
        self.on_read = on_read
        self.reads = []

    def __getitem__(self, region):
        self.reads.append(region)
        self.on_read(*region)
        return self.pixels[region]


@pytest.fixture(scope="module")
def expected_scores():
    return sweep_by_slicing(classify_crop, IMAGE, **GRID)


@pytest.fixture(params=["memmap", "big-endian planar", "zarr", "hdf5", "jax"])
def image_and_output(request, tmp_path):
    """Yields `IMAGE` and an output array in each storage format."""
    image_path = tmp_path / "image.npy"
    output_memmap = np.lib.format.open_memmap(tmp_path / "output.npy", "w+", np.float32, RESULT_SHAPE)
    match request.param:
        case "memmap":
            np.save(image_path, IMAGE)
            yield np.load(image_path, mmap_mode="r"), output_memmap
        case "big-endian planar":
            np.save(image_path, IMAGE.T.astype(">f8", order="C"))
            yield np.load(image_path, mmap_mode="r").T, output_memmap
        case "zarr":
            zarr = pytest.importorskip("zarr")
            image = zarr.create_array(tmp_path / "image.zarr", data=IMAGE, chunks=(32, 32, 3))
            yield image, zarr.create_array(tmp_path / "output.zarr", shape=RESULT_SHAPE, dtype="f4")
        case "hdf5":
            with pytest.importorskip("h5py").File(tmp_path / "arrays.h5", "w") as file:
                yield file.create_dataset("image", data=IMAGE), file.create_dataset("output", RESULT_SHAPE, "f4")
        case "jax":
            yield jnp.asarray(IMAGE), output_memmap


@pytest.mark.parametrize(
    ("grid", "tile"),
    [
        (GRID, 37),
        (GRID | {"cover": True}, (30, 45)),
        ({"window": (10, 22), "stride": (3, 25), "cover": True}, 22),
        (GRID, None),
    ],
)
def test_sweep_tiled_matches_slicing_with_one_compilation(grid, tile):
    image = RecordingArray()
    with record_compilations() as compilations:
        scores = jaxdet.sweep_tiled(classify_crop, **grid, tile=tile)(image)
    assert len(compilations) == 1
    assert type(scores) is np.ndarray
    assert len(image.reads) > 4 or tile is None
    assert_close(scores, sweep_by_slicing(classify_crop, IMAGE, **grid))


def test_sweep_tiled_with_image_borders_does_not_pad_at_tile_edges():
    image = RecordingArray()
    options = GRID | {"borders": "image"}
    scores = jaxdet.sweep_tiled(classify_crop, **options, tile=24)(image)
    assert_close(scores, jaxdet.sweep(classify_crop, **options)(IMAGE))
    assert len(image.reads) > 4


def test_sweep_tiled_uses_new_weights_without_recompiling():
    sweep_image = jaxdet.sweep_tiled(classify_crop, **GRID, tile=37)
    sweep_image(IMAGE, KERNEL)
    with record_compilations() as compilations:
        scores = sweep_image(IMAGE, kernel=-KERNEL)
    assert not compilations
    assert_close(scores, sweep_by_slicing(classify_crop, IMAGE, -KERNEL, **GRID))


def test_sweep_tiled_reads_and_writes_storage_format(image_and_output, expected_scores):
    image, output = image_and_output
    assert jaxdet.sweep_tiled(classify_crop, **GRID, tile=37, out=output)(image) is output
    assert_close(np.array(output[:]), expected_scores)


def test_sweep_tiled_reports_progress_after_each_tile():
    calls = []
    jaxdet.sweep_tiled(classify_crop, **GRID, tile=37, progress=lambda *counts: calls.append(counts))(IMAGE)
    completed_counts, total_counts = zip(*calls, strict=True)
    window_count = RESULT_SHAPE[0] * RESULT_SHAPE[1]
    assert len(calls) == 7
    assert completed_counts[0] == 0
    assert completed_counts[-1] == window_count
    assert set(total_counts) == {window_count}


def test_sweep_tiled_prefetches_four_of_six_tiles_before_first_result():
    fourth_read_started = threading.Event()
    read_counts = []

    def signal_fourth_read(rows, cols):
        if len(image.reads) == 4:
            fourth_read_started.set()

    def record_read_count(completed_count, total_count):
        if completed_count:
            assert fourth_read_started.wait(timeout=30)
            read_counts.append(len(image.reads))

    image = RecordingArray(on_read=signal_fourth_read)
    image.dtype = IMAGE.dtype  # Without a dtype, one more read determines it.
    jaxdet.sweep_tiled(classify_crop, **GRID, tile=37, progress=record_read_count)(image)
    assert read_counts[0] == 4


@pytest.mark.parametrize("mask_shape", [(61, 83), (7, 5), (200, 100)])
def test_sweep_tiled_mask_fills_windows_and_skips_tiles(mask_shape):
    mask_position = np.array([mask_shape[0] // 7, mask_shape[1] // 5])
    mask = np.zeros(mask_shape, np.uint8)
    mask[tuple(mask_position)] = 255
    top_left = (mask_position * IMAGE.shape[:2] / mask_shape)[::-1]
    bottom_right = ((mask_position + 1) * IMAGE.shape[:2] / mask_shape)[::-1]
    boxes = jaxdet.window_boxes(IMAGE.shape, **GRID)
    overlaps_mask = ((boxes[..., :2] < bottom_right) & (boxes[..., 2:] > top_left)).all(axis=-1)

    image = RecordingArray()
    calls = []
    options = {"tile": 24, "mask": mask, "progress": lambda *counts: calls.append(counts)}
    scores = jaxdet.sweep_tiled(summarize_crop, **GRID, **options)(image)

    expected = sweep_by_slicing(summarize_crop, IMAGE, **GRID)
    assert_close(*jax.tree.map(lambda leaf: leaf[overlaps_mask], (scores, expected)))
    assert np.isnan(scores["total"][~overlaps_mask]).all()
    assert not scores["bright_count"][~overlaps_mask].any()
    assert len(image.reads) <= 8  # of 24 tiles
    completed_count, total_count = calls[-1]
    assert completed_count == total_count < overlaps_mask.size / 2


def test_sweep_tiled_with_empty_mask_reads_and_compiles_nothing():
    image = RecordingArray()
    image.dtype = IMAGE.dtype
    with record_compilations() as compilations:
        scores = jaxdet.sweep_tiled(jnp.min, **GRID, mask=np.zeros((2, 2)))(image)
    assert np.isnan(scores).all()
    assert not image.reads
    assert not compilations


def test_sweep_tiled_read_error_names_region_and_keeps_earlier_results(expected_scores):
    def fail_on_interior_tile(rows, cols):
        if rows.start and cols.start:
            raise OSError("bad sector")

    output = np.full(RESULT_SHAPE, 99, np.float32)
    sweep_image = jaxdet.sweep_tiled(classify_crop, **GRID, tile=37, out=output)
    with pytest.raises(jaxdet.InputError, match=r"rows 24:60, columns 24:60 of the image: OSError: bad sector"):
        sweep_image(RecordingArray(on_read=fail_on_interior_tile))
    is_written = (output != 99).any(axis=-1)
    assert is_written.sum() == 6 * 17 + 6 * 6  # every tile before the failed one
    assert_close(output[is_written], expected_scores[is_written])
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("jaxdet")]


def test_sweep_tiled_rejects_read_of_wrong_shape():
    image = RecordingArray(IMAGE[:50])
    image.shape = IMAGE.shape
    with pytest.raises(jaxdet.InputError, match=r"rows 24:60, columns 0:36 .* shape \(26, 36, 3\)"):
        jaxdet.sweep_tiled(classify_crop, **GRID, tile=37)(image)


@pytest.mark.parametrize(
    ("options", "image", "message"),
    [
        ({}, "slide.tif", "open_image"),
        ({}, [[1]], "sliceable"),
        ({}, IMAGE[None], "height, width, channels"),
        ({}, IMAGE[:9], "smaller than the window"),
        ({"tile": 15}, IMAGE, "at least as large as the window"),
        ({"mask": IMAGE}, IMAGE, r"mask must be \[height, width\]"),
        ({"devices": 2}, IMAGE, "list of distinct devices"),
        ({"out": np.empty((12, 17))}, IMAGE, r"shape \(12, 17, 4\), not \(12, 17\)"),
        ({"out": np.empty(RESULT_SHAPE, np.uint8)}, IMAGE, "cannot hold"),
        ({"out": np.broadcast_to(0.0, RESULT_SHAPE)}, IMAGE, "cannot be written"),
    ],
)
def test_sweep_tiled_rejects_invalid_argument(options, image, message):
    with pytest.raises(jaxdet.InputError, match=message):
        jaxdet.sweep_tiled(classify_crop, **GRID, **options)(image)


def test_sweep_tiled_rejects_jit():
    with pytest.raises(jaxdet.InputError, match="use sweep"):
        jax.jit(jaxdet.sweep_tiled(classify_crop, **GRID))(IMAGE)


def test_sweep_tiled_rejects_grad():
    sweep_image = jaxdet.sweep_tiled(classify_crop, **GRID)
    with pytest.raises(jaxdet.InputError, match="use sweep"):
        jax.grad(lambda kernel: sweep_image(IMAGE, kernel).sum())(KERNEL)
