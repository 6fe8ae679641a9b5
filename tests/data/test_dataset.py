import pickle
from dataclasses import replace

import numpy as np
import pytest

from jaxdet import Dataset, DataWarning, InputError

IMAGE = np.zeros((20, 30, 3), np.uint8)
BOX = [2.0, 3.0, 9.0, 8.0]


@pytest.fixture
def mixed_dataset():
    """An RGB image with one box, and grayscale and transparent images without boxes."""
    images = [IMAGE, np.ones((9, 9), np.float32), np.zeros((10, 10, 4), np.uint16)]
    return Dataset.from_arrays(images, [[BOX], [], np.zeros((0, 4))], [[1], [], []], ["cat", "dog"])


@pytest.fixture
def split_dataset():
    dataset = Dataset.from_arrays([IMAGE] * 4, [[]] * 4, [[]] * 4, ["cat"])
    return replace(dataset, splits={"train": (0, 1, 2), "val": (3,)})


def test_from_arrays_accepts_mixed_sizes_channels_and_dtypes(mixed_dataset):
    rgb, grayscale, transparent = mixed_dataset
    assert rgb.read_image() is IMAGE
    assert rgb.boxes.tolist() == [BOX]
    assert rgb.labels.tolist() == [1]
    assert rgb.area.tolist() == [35]
    assert grayscale.boxes.shape == (0, 4)
    assert grayscale.read_image().shape == (9, 9, 3)
    assert grayscale.path is None
    assert (transparent.read_image() == 65535).all()


def test_dataset_supports_pickling(mixed_dataset):
    restored = pickle.loads(pickle.dumps(mixed_dataset))
    assert repr(restored) == "<Dataset (arrays): 3 images, 1 boxes, 2 classes>"


def test_from_arrays_clips_boxes_with_warning():
    with pytest.warns(DataWarning, match=r"clipped \(1\): boxes\[0\]\[1\]"):
        dataset = Dataset.from_arrays([IMAGE], [[BOX, [20, 10, 40, 15]]], [[0, 0]], ["cat"])
    assert dataset[0].boxes[1].tolist() == [20, 10, 30, 15]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"images": [IMAGE, IMAGE]}, "2 images, but boxes for 1"),
        ({"images": [np.zeros((3, 20, 30), np.uint8)]}, "channels last"),
        ({"images": [IMAGE + 255.0]}, r"floats in \[0, 1\]"),
        ({"boxes": [BOX]}, r"expected \[N, 4\]"),
        ({"boxes": [[[1, 1, np.nan, 5]]]}, "not finite"),
        ({"labels": [[1]]}, "contains 1, but 1 classes"),
        ({"labels": [["cat"]]}, "labels index classes"),
        ({"classes": "cat"}, "distinct names"),
    ],
)
def test_from_arrays_rejects_invalid_arguments(overrides, message):
    arguments = {"images": [IMAGE], "boxes": [[BOX]], "labels": [[0]], "classes": ["cat"]} | overrides
    with pytest.raises(InputError, match=message):
        Dataset.from_arrays(**arguments)


def test_dataset_slice_reindexes_splits_and_keeps_classes(split_dataset):
    subset = split_dataset[2:]
    assert subset.splits == {"train": (0,), "val": (1,)}
    assert subset.classes == ("cat",)


def test_dataset_select_accepts_negative_indices(split_dataset):
    assert [example.name for example in split_dataset.select([-1, 0])] == ["3", "0"]


def test_dataset_split_accepts_synonyms(split_dataset):
    assert list(split_dataset.split("validation")) == [split_dataset[np.int64(3)]]
