import itertools
from contextlib import closing

import chex
import numpy as np
import pytest
from flax import nnx

import jaxdet
from jaxdet.training import make_batches
from tests.support.synthetic_data import make_shapes_dataset, make_tiny_detector


def make_abstract_detector(method, **settings):
    return nnx.eval_shape(lambda: make_tiny_detector(method, **settings))


def take_batches(dataset, batch_count, *, crop=(64, 64), propose=None, **options):
    detector = make_abstract_detector("fast-rcnn" if propose else "overfeat")
    detector.propose = propose
    with closing(make_batches(dataset, detector, crop=crop, **options)) as batches:
        return list(itertools.islice(batches, batch_count))


def find_colored_box(image, label):
    """Returns the bounding box of the red (label 0) or blue (label 1) pixels."""
    rows, columns = np.nonzero(image[..., 2 * label] - image[..., 1] > 0.25)
    return np.float32([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


@pytest.mark.parametrize("zoom", [1, 4])
def test_make_batches_transforms_boxes_and_cached_proposals_with_pixels(zoom):
    (example,) = make_shapes_dataset(1)
    pixels = example.pixels.repeat(zoom, 0).repeat(zoom, 1)
    dataset = jaxdet.Dataset.from_arrays([pixels], [example.boxes * zoom], [example.labels], ["red", "blue"])
    proposed_shapes = []

    def propose(image):
        proposed_shapes.append(image.shape)
        return example.boxes

    labels_and_sides = set()
    for batch in take_batches(dataset, 20, batch_size=1, propose=propose):
        valid = batch.objects.valid[0]
        for box, label in zip(batch.objects.boxes[0, valid], batch.objects.labels[0, valid], strict=True):
            chex.assert_trees_all_close(box, find_colored_box(batch.images[0], label), atol=1.1)
            chex.assert_trees_all_close(batch.proposals.boxes[0, label], box, atol=1e-3)
            is_at_left = box[0] < 16
            labels_and_sides.add((label, is_at_left))
    assert len(labels_and_sides) == 4
    assert proposed_shapes == [(64, 96, 3)]


def test_make_batches_depends_only_on_seed_and_step():
    dataset = make_shapes_dataset(5)
    batches = take_batches(dataset, 6)
    chex.assert_trees_all_equal(take_batches(dataset, 2, start=4), batches[4:])
    (other_seed_batch,) = take_batches(dataset, 1, seed=1)
    assert (other_seed_batch.images != batches[0].images).any()


def test_make_batches_yields_each_image_once_per_epoch():
    dataset = make_shapes_dataset(5)
    batches = take_batches(dataset, 2, crop=None, batch_size=5, augment=False)
    first_epoch, second_epoch = (batch.objects.boxes.tolist() for batch in batches)
    assert sorted(first_epoch) == sorted(second_epoch) == sorted(example.boxes.tolist() for example in dataset)
    assert first_epoch != second_epoch


def test_make_batches_matches_classes_by_name():
    detector = make_abstract_detector("overfeat", classes=["green", "blue", "red"])
    batch = next(make_batches(make_shapes_dataset(1), detector, augment=False))
    assert batch.objects.labels.tolist() == [[2, 1]] * 2


def test_make_batches_rejects_class_missing_from_detector():
    detector = make_abstract_detector("overfeat", classes=["green", "blue", "red"])
    with pytest.raises(jaxdet.InputError, match="objects of 'pink', but the detector only has the classes 'green'"):
        make_batches(make_shapes_dataset(classes=["red", "pink"]), detector)


def test_make_batches_deletes_cache_when_garbage_collected(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    batches = make_batches(make_shapes_dataset(1), make_abstract_detector("overfeat"), augment=False)
    next(batches)
    assert list(tmp_path.iterdir())
    del batches
    assert not list(tmp_path.iterdir())
