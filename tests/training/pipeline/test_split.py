from types import SimpleNamespace

import numpy as np
import pytest

import jaxdet
from jaxdet.training.pipeline.split import select_holdout_indices, split_dataset
from tests.support.synthetic_data import make_shapes_dataset


def make_example(labels):
    return SimpleNamespace(labels=np.array(labels, int), ignored=np.zeros(len(labels), bool))


def test_select_holdout_indices_never_takes_only_image_of_class():
    common_class_examples = [make_example([9])] * 10
    unique_class_examples = [make_example([label]) for label in range(10, 40)]
    indices = select_holdout_indices(common_class_examples + unique_class_examples)
    assert len(indices) == 4
    assert max(indices) <= 9


def test_select_holdout_indices_includes_object_when_images_are_mostly_empty():
    examples = [make_example([0])] * 2 + [make_example([])] * 97
    assert sum(index < 2 for index in select_holdout_indices(examples)) == 1


def make_doubled_dataset(noise_level):
    """Returns 20 images, followed by their copies with uniform noise of up to `noise_level`."""
    dataset = make_shapes_dataset(20)
    images = np.stack([example.pixels for example in dataset])
    copies = images + np.random.default_rng(0).integers(0, noise_level + 1, images.shape, np.uint8)
    boxes = [example.boxes for example in dataset]
    labels = [example.labels for example in dataset]
    return jaxdet.Dataset.from_arrays([*images, *copies], 2 * boxes, 2 * labels, dataset.classes)


@pytest.mark.parametrize("noise_level", [0, 4])
def test_split_dataset_keeps_copies_on_one_side(noise_level):
    split = split_dataset(make_doubled_dataset(noise_level), None)
    train_originals = {int(example.name) % 20 for example in split.train_examples}
    validation_originals = {int(example.name) % 20 for example in split.validation_examples}
    assert (len(split.validation_examples), len(validation_originals), split.shared_count) == (4, 2, 0)
    assert train_originals.isdisjoint(validation_originals)


def test_split_dataset_reproduces_holdout_of_early_checkpoint_with_warning():
    with pytest.warns(jaxdet.DataWarning, match="2 of 4 validation images are copies"):
        split = split_dataset(make_doubled_dataset(0), None, group_copies=False)
    assert split.held_out.names == ("4", "23", "24", "27")


def test_split_dataset_warns_about_validation_images_in_training_set():
    dataset = make_doubled_dataset(4)
    with pytest.warns(jaxdet.DataWarning, match="2 of 5 validation images are copies of training images.*: 20, 21$"):
        split = split_dataset(dataset[:2], dataset[20:25])
    assert (split.validation_count, split.shared_count) == (5, 2)
