from types import SimpleNamespace

import numpy as np

from jaxdet import Dataset
from jaxdet.data.duplicates import find_duplicate_images
from tests.support.dataset_files import write_files


def test_find_duplicate_images_compares_entire_files(tmp_path):
    content = bytes(20_000)
    files = {"a": content, "b": b"\1" + content[1:], "c": content, "d": content[1:]}
    write_files(tmp_path, files)
    examples = [SimpleNamespace(path=tmp_path / name) for name in [*files, "missing", "missing"]]
    assert find_duplicate_images(examples) == [[0, 2]]


def test_find_duplicate_images_compares_shapes_and_all_values_of_arrays():
    black = np.zeros((4, 6, 3), np.uint8)
    spotted = black.copy()
    spotted[3, 5] = 1
    images = [spotted, black, black.transpose(1, 0, 2), black.copy(), spotted.copy()]
    dataset = Dataset.from_arrays(images, [[]] * 5, [[]] * 5, ["cat"])
    assert find_duplicate_images(dataset) == [[0, 4], [1, 3]]


def test_find_duplicate_images_compares_pixels_of_crops_from_one_file(tmp_path):
    write_files(tmp_path, {"slide": "content"})
    examples = [SimpleNamespace(path=tmp_path / "slide", image=np.full((2, 2, 3), value)) for value in (1, 2, 1)]
    assert find_duplicate_images(examples) == [[0, 2]]
