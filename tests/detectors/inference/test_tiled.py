import types

import chex
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import jaxdet
from tests.support.saved_models import SAVED_MODELS_DIRECTORY
from tests.support.synthetic_data import make_shapes_dataset


class ObjectIdDetector:
    """Detects each set of pixels that share an object id in the red channel. Smaller boxes score higher.

    The green channel holds the label. Pixels with a nonzero blue channel are padding.
    """

    settings = types.SimpleNamespace(image_size=100, max_detections=30, nms_iou=0.5)

    def __init__(self):
        self.input_shapes = []

    def detect_many(self, images, threshold):
        return (self.detect(image, threshold) for image in images)

    def detect(self, image, threshold):
        self.input_shapes.append(image.shape)
        if image.dtype != np.uint8:
            image = np.rint(image * 255).astype(np.uint8)
        object_ids = np.where(image[..., 2] == 0, image[..., 0], 0)
        boxes = []
        labels = []
        for object_id, slices in enumerate(ndimage.find_objects(object_ids), start=1):
            if slices is not None:
                rows, columns = slices
                boxes.append([columns.start, rows.start, columns.stop, rows.stop])
                labels.append(image[object_ids == object_id][0, 1])
        boxes = np.float32(boxes).reshape(-1, 4)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        return jaxdet.Detections(boxes, 1 - areas / 30_000, np.int32(labels))


def render_object_ids(boxes, shape=(250, 330)):
    """Returns an image for `ObjectIdDetector` with one object of label 0 per box."""
    image = np.zeros((*shape, 3), np.uint8)
    for object_id, (x1, y1, x2, y2) in enumerate(boxes, start=1):
        image[y1:y2, x1:x2, 0] = object_id
    return image


def assert_detected_boxes(detections, expected_boxes):
    assert sorted(detections.boxes.round(2).tolist()) == sorted(np.asarray(expected_boxes).tolist())
    assert (np.diff(detections.scores) <= 0).all()


@pytest.mark.parametrize(
    "boxes",
    [
        pytest.param([[90, 10, 110, 30]], id="across an edge"),
        pytest.param([[99, 99, 119, 119]], id="one pixel deep in three tiles"),
        pytest.param([[80, 80, 95, 95]], id="complete in four tiles"),
        pytest.param([[40, 50, 140, 130]], id="larger than the overlap"),
        pytest.param([[5, 5, 325, 245]], id="larger than a tile"),
        pytest.param([[10, 10, 60, 60], [20, 20, 40, 40]], id="nested within a tile"),
        pytest.param([[40, 20, 140, 70], [70, 35, 110, 55]], id="nested across an edge"),
        pytest.param([[60, 10, 100, 40], [100, 10, 140, 40]], id="touching at an edge"),
        pytest.param([[0, 0, 9, 9], [321, 241, 330, 250]], id="at the image's corners"),
        pytest.param([], id="no objects"),
    ],
)
def test_detect_tiled_returns_one_complete_box_per_object(boxes):
    detections = jaxdet.detect_tiled(ObjectIdDetector(), render_object_ids(boxes))
    assert_detected_boxes(detections, boxes)
    chex.assert_shape(detections.boxes, (len(boxes), 4))
    assert [field.dtype for field in detections] == [np.float32, np.float32, np.int32]


@pytest.mark.parametrize(("tile", "overlap"), [(100, None), (64, 8), ((70, 120), 45)])
def test_detect_tiled_recovers_random_boxes(tile, overlap):
    rng = np.random.default_rng(0)
    cell_size = 82  # Each box lies in a separate cell of a 3x4 grid.
    cell_origins = cell_size * np.stack(np.meshgrid(np.arange(4), np.arange(3)), axis=-1).reshape(-1, 2)
    for _ in range(8):
        sizes = rng.integers(3, cell_size, cell_origins.shape)
        origins = cell_origins + rng.integers(0, cell_size + 1 - sizes)
        boxes = np.hstack([origins, origins + sizes])
        detections = jaxdet.detect_tiled(ObjectIdDetector(), render_object_ids(boxes), tile=tile, overlap=overlap)
        assert_detected_boxes(detections, boxes)


def test_detect_tiled_merges_parts_of_slanted_object():
    rows, columns = np.mgrid[:100, :175]
    is_object = (abs(rows - 50 - (columns - 87) / 4) < 12) & (abs(columns - 87) < 60)
    image = np.zeros((100, 175, 3), np.uint8)
    image[is_object, 0] = 1
    expected = ObjectIdDetector().detect(image, threshold=0)
    assert_detected_boxes(jaxdet.detect_tiled(ObjectIdDetector(), image), expected.boxes)


def test_detect_tiled_completes_box_with_part_below_threshold():
    boxes = [[65, 0, 170, 60]]
    image = render_object_ids(boxes, shape=(100, 175))
    assert_detected_boxes(jaxdet.detect_tiled(ObjectIdDetector(), image, threshold=0.9), boxes)


@pytest.mark.parametrize(("shape", "expected_input_shape"), [((40, 330), (100, 100, 3)), ((40, 90), (40, 90, 3))])
def test_detect_tiled_pads_narrow_image_unless_it_fits_one_tile(shape, expected_input_shape):
    detector = ObjectIdDetector()
    boxes = [[70, 20, 90, 40]]
    assert_detected_boxes(jaxdet.detect_tiled(detector, render_object_ids(boxes, shape)), boxes)
    assert set(detector.input_shapes) == {expected_input_shape}


def test_detect_tiled_with_empty_mask_returns_no_boxes():
    image = render_object_ids([[10, 10, 30, 30]])
    assert len(jaxdet.detect_tiled(ObjectIdDetector(), image, mask=np.zeros((10, 10), bool)).scores) == 0


def test_detect_tiled_processes_and_counts_only_masked_tiles():
    image = render_object_ids([[10, 10, 30, 30], [90, 10, 110, 30], [300, 200, 320, 220]])
    mask = np.zeros((10, 10), bool)
    mask[0, 0] = True
    progress_calls = []
    detections = jaxdet.detect_tiled(
        ObjectIdDetector(), image, mask=mask, progress=lambda *counts: progress_calls.append(counts)
    )
    assert_detected_boxes(detections, [[10, 10, 30, 30], [90, 10, 100, 30]])
    assert progress_calls == [(0, 1), (1, 1)]


def test_detect_tiled_accepts_pillow_image():
    boxes = [[90, 10, 110, 30]]
    assert_detected_boxes(jaxdet.detect_tiled(ObjectIdDetector(), Image.fromarray(render_object_ids(boxes))), boxes)


def test_detect_tiled_applies_one_white_level_to_all_tiles():
    first_values = []

    class RecordingDetector(ObjectIdDetector):
        def detect(self, image, threshold):
            first_values.append(image[0, 0, 0])
            return super().detect(image, threshold)

    image = np.full((100, 330), 200, np.uint16)
    image[-1, -1] = 4000
    jaxdet.detect_tiled(RecordingDetector(), image)
    np.testing.assert_allclose(first_values, [200 / 4095] * 5, rtol=1e-3)


GRID_BOXES = [[x, y, x + 4, y + 4] for x in range(5, 320, 40) for y in range(5, 240, 40)]


def test_detect_tiled_does_not_limit_image_to_max_detections():
    assert len(GRID_BOXES) > ObjectIdDetector.settings.max_detections
    assert_detected_boxes(jaxdet.detect_tiled(ObjectIdDetector(), render_object_ids(GRID_BOXES)), GRID_BOXES)


def test_detect_tiled_warns_when_tile_reaches_max_detections():
    message = r"1 of 2 tiles .* max_detections of 30 .*\[0, 0, 250, 250\]"
    with pytest.warns(jaxdet.DataWarning, match=message) as warning_records:
        jaxdet.detect_tiled(ObjectIdDetector(), render_object_ids(GRID_BOXES[:30]), tile=250)
    assert warning_records[0].filename == __file__


def test_detect_tiled_runs_trained_detector_on_memory_map(tmp_path):
    dataset = make_shapes_dataset()
    detector = jaxdet.load_detector(SAVED_MODELS_DIRECTORY / "format-1" / "overfeat")
    np.save(tmp_path / "image.npy", np.hstack([example.pixels for example in dataset]))
    image = np.load(tmp_path / "image.npy", mmap_mode="r")
    expected_boxes = np.concatenate(
        [example.boxes + 96 * index * np.array([1, 0, 1, 0]) for index, example in enumerate(dataset)]
    )

    detections = jaxdet.detect_tiled(detector, image, tile=(64, 96), overlap=33)

    assert len(detections.boxes) == len(expected_boxes)
    assert (jaxdet.ops.box_iou(expected_boxes, detections.boxes).max(axis=1) > 0.5).all()


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        ("slide.tif", {}, "open_image"),
        (np.zeros((3, 200, 200), np.uint8), {}, "channels last"),
        (np.zeros((200, 200, 3), np.int16), {}, "rows 0:100, columns 0:100 .* int16"),
        (render_object_ids([]), {"overlap": 100}, "below the tile size 100"),
        (render_object_ids([]), {"overlap": 0.25}, "integer number of pixels"),
        (render_object_ids([]), {"tile": 0}, "tile must be"),
        (render_object_ids([]), {"threshold": 2}, "threshold"),
    ],
)
def test_detect_tiled_rejects_invalid_arguments(image, options, message):
    with pytest.raises(jaxdet.InputError, match=message):
        jaxdet.detect_tiled(ObjectIdDetector(), image, **options)
