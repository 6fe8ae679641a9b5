import os

import msgspec
import pytest

from jaxdet import DataWarning, read_dataset
from jaxdet.cli.evaluation_split import read_evaluation_split
from jaxdet.data.dataset import get_file_size
from jaxdet.detectors.held_out import HeldOut
from jaxdet.training.pipeline.split import split_dataset
from tests.support.synthetic_data import make_shapes_dataset, write_yolo_dataset


@pytest.fixture
def read_split(tmp_path):
    """A function that reads a split of a dataset whose val split has 2 new images and a copy of a training image."""
    dataset = make_shapes_dataset(5)
    write_yolo_dataset(tmp_path / "train", dataset[:3])
    write_yolo_dataset(tmp_path / "val", dataset[2:])
    return lambda split, model="model": read_evaluation_split(tmp_path, split, None, None, model, require_images=True)[
        0
    ]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("val", r"1 of 3 images in the val split are also in the train.*2\.png"),
        ("train", "every image"),
        ("all", "every image"),
    ],
)
def test_read_evaluation_split_warns_about_training_images(read_split, split, message):
    with pytest.warns(DataWarning, match=message):
        read_split(split)


def test_read_evaluation_split_finds_images_of_early_model_by_file_size(read_split, monkeypatch):
    example = read_split("train", model=None)[1]
    held_out = HeldOut("train", (example.name,), (get_file_size(example),))
    monkeypatch.setattr("jaxdet.store.detectors.read_held_out", lambda _: held_out)
    assert [selected.path for selected in read_split(None)] == [example.path]


def test_read_evaluation_split_finds_held_out_names_that_are_not_utf8(tmp_path, monkeypatch):
    write_yolo_dataset(tmp_path, make_shapes_dataset(24))
    try:
        for path in list(tmp_path.glob("*/[0-9]*")):
            path.rename(path.with_name(os.fsdecode(b"caf\xe9") + path.name))
    except (OSError, UnicodeError):
        pytest.skip("the file system requires Unicode names")
    held_out = split_dataset(read_dataset(tmp_path), None).held_out
    saved_held_out = msgspec.json.decode(msgspec.json.encode(held_out), type=HeldOut)
    monkeypatch.setattr("jaxdet.store.detectors.read_held_out", lambda _: saved_held_out)
    dataset, _ = read_evaluation_split(tmp_path, None, None, None, "model", require_images=True)
    assert tuple(example.name for example in dataset) == held_out.names
