import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
import skimage

from jaxdet import InputError, evaluation, read_dataset, selective_search
from jaxdet.evaluation.columns import as_xywh
from jaxdet.numpy_boxes import compute_xywh_iou
from jaxdet.proposals import MODES

PHOTO = skimage.data.astronaut()[:384:3, ::3]
NOISE = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
IMAGES = {
    "photograph": PHOTO,
    "wide strip": NOISE[:20],
    "tall strip": NOISE[:, :20],
    "one row": NOISE[:1],
    "one column": NOISE[:, :1],
    "two by two": NOISE[:2, :2],
    "grayscale": PHOTO[..., 1],
    "binary": PHOTO[..., 1] > 128,
    "checkerboard": np.kron(np.indices((6, 6)).sum(axis=0) % 2, np.ones((12, 12))),
}


@pytest.fixture(scope="module")
def photo_boxes():
    return selective_search(PHOTO)


def assert_valid_boxes(boxes, height, width):
    assert type(boxes) is np.ndarray
    assert boxes.dtype == np.float32
    assert boxes.shape[1:] == (4,)
    assert len(np.unique(boxes, axis=0)) == len(boxes)
    assert (boxes[:, :2] < boxes[:, 2:]).all()
    assert boxes[:, :2].min(axis=0).tolist() == [0, 0]
    assert boxes[:, 2:].max(axis=0).tolist() == [width, height]


def compute_best_iou(boxes, target_box):
    return compute_xywh_iou(as_xywh(boxes, "boxes"), as_xywh([target_box], "target_box")[0]).max()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("image_name", IMAGES)
def test_selective_search_returns_valid_boxes_deterministically(image_name, mode):
    image = IMAGES[image_name]
    boxes = selective_search(image, mode)
    assert_valid_boxes(boxes, *image.shape[:2])
    np.testing.assert_array_equal(selective_search(image, mode), boxes)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("height", "width", "value"), [(1, 1, 9), (40, 50, 0), (40, 50, 131), (20, 200, 255)])
def test_selective_search_returns_one_box_for_constant_image(height, width, value, mode):
    assert selective_search(np.full((height, width, 3), value, np.uint8), mode).tolist() == [[0, 0, width, height]]


@pytest.mark.parametrize("mode", MODES)
def test_selective_search_proposes_object_and_its_parts(mode):
    image = NOISE[:120, :160] // 32 + np.uint8([40, 120, 40])
    image[20:50, 30:70] = (220, 40, 40)
    image[50:90, 30:70] = (150, 30, 30)
    boxes = selective_search(image, mode)
    for target_box in ([30, 20, 70, 50], [30, 50, 70, 90], [30, 20, 70, 90]):
        assert compute_best_iou(boxes, target_box) > 0.8


def test_selective_search_seed_changes_only_order(photo_boxes):
    boxes = selective_search(PHOTO, seed=1)
    assert boxes.tolist() != photo_boxes.tolist()
    assert sorted(boxes.tolist()) == sorted(photo_boxes.tolist())


def test_selective_search_max_boxes_keeps_leading_boxes(photo_boxes):
    np.testing.assert_array_equal(selective_search(PHOTO, max_boxes=10), photo_boxes[:10])


def test_selective_search_ranks_large_boxes_first(photo_boxes):
    areas = np.prod(photo_boxes[:, 2:] - photo_boxes[:, :2], axis=1)
    assert np.median(areas[:30]) > 5 * np.median(areas[-30:])


def test_selective_search_quality_mode_includes_other_modes():
    single, fast, quality = (set(map(tuple, selective_search(PHOTO, mode).tolist())) for mode in MODES)
    assert single | fast < quality
    assert len(single) < len(fast)


def test_selective_search_limits_boxes_to_2000_by_default():
    image = np.kron(NOISE[:50, :50], np.ones((10, 10, 1), np.uint8))
    assert len(selective_search(image)) == 2000


def test_selective_search_is_invariant_to_integer_dtype_and_layout(photo_boxes):
    for image in (PHOTO.astype(np.uint16) * 257, np.asfortranarray(PHOTO), jnp.asarray(PHOTO)):
        np.testing.assert_array_equal(selective_search(image), photo_boxes)


def test_selective_search_gives_similar_boxes_for_floats(photo_boxes):
    for image in (PHOTO / 255, jnp.asarray(PHOTO / 255, jnp.bfloat16)):
        boxes = selective_search(image)  # Rounding breaks some ties differently.
        assert np.mean([compute_best_iou(boxes, target_box) for target_box in photo_boxes]) > 0.75


def test_selective_search_treats_one_channel_as_gray():
    gray = PHOTO[..., :1]
    np.testing.assert_array_equal(selective_search(gray), selective_search(gray.repeat(3, axis=2)))


def test_selective_search_downscales_large_image_in_bounded_memory():
    image = np.full((3001, 4003, 3), 90, np.uint8)
    image[1000:1800, 2500:3700] = (200, 40, 40)
    tracemalloc.start()
    boxes = selective_search(image)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100e6
    assert_valid_boxes(boxes, 3001, 4003)
    assert compute_best_iou(boxes, [2500, 1000, 3700, 1800]) > 0.95


@pytest.mark.parametrize("shape", [(1, 600_000), (300_000, 2)])
def test_selective_search_handles_side_longer_than_pixel_limit(shape):
    image = np.zeros(shape, np.uint8)
    image.ravel()[: image.size // 2] = 255
    assert_valid_boxes(selective_search(image, "single"), *shape)


def test_selective_search_is_thread_safe():
    images = [PHOTO[offset:, offset:] for offset in range(6)]
    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(selective_search, images))
    for image, boxes in zip(images, results, strict=True):
        np.testing.assert_array_equal(boxes, selective_search(image))


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (PHOTO, {"mode": "best"}, "single, fast, quality"),
        (PHOTO, {"max_boxes": 0}, "max_boxes"),
        (PHOTO, {"seed": -1}, "seed"),
        (PHOTO[None], {}, "shape"),
        (PHOTO.transpose(2, 0, 1), {}, "shape"),
        (PHOTO[:0], {}, "shape"),
        ("photo.png", {}, "read_image"),
        (PHOTO.astype(int), {}, "int64"),
        (PHOTO.astype(complex), {}, "complex"),
        (PHOTO.astype(float), {}, "from 0 to 255"),
        (np.full((4, 4), np.nan), {}, "nan"),
    ],
)
def test_selective_search_rejects_invalid_arguments(image, options, message):
    with pytest.raises(InputError, match=message):
        selective_search(image, **options)


@pytest.mark.filterwarnings("ignore::jaxdet.DataWarning")
def test_selective_search_recalls_objects_in_real_images(shared_data):
    dataset = read_dataset(shared_data / "bccd", split="val")[:5]
    proposals = [selective_search(example.read_image()) for example in dataset]
    metrics = evaluation.evaluate_proposals(proposals, dataset)
    assert metrics.recall > 0.88
    assert metrics.mabo > 0.68
