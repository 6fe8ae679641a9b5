"""No value of any argument, option or setting causes another exception than `InputError`."""

import inspect
from functools import reduce

import jax
import numpy as np
import pytest
from flax import nnx

import jaxdet
from jaxdet import InputError
from jaxdet.detectors import METHODS, Detector
from jaxdet.evaluation import evaluate_detections
from jaxdet.nn import Backbone
from jaxdet.structures import Predictions
from jaxdet.training import Options
from tests.support.evaluation_inputs import BOX_A, make_dataset, make_detections
from tests.support.synthetic_data import make_shapes_dataset

DATASET = make_shapes_dataset(2)


def make_invalid_values():
    """Returns values that no argument accepts, followed by seeded random containers of them."""
    recursive_list = []
    recursive_list += [recursive_list, recursive_list]
    recursive_dict = {}
    recursive_dict["self"] = recursive_dict
    values = [
        np,
        object(),
        float("nan"),
        float("-inf"),
        1j,
        -(10**400),
        "\0",
        b"1",
        {"a": 1},
        {object()},
        iter([1]),
        range(10**30),
        np.float32("nan"),
        np.datetime64("2020"),
        np.ones((3, 3)),
        np.array([object()]),
        np.broadcast_to(1, (10**6, 10**6)),
        jax.random.key(0),
        recursive_list,
        recursive_dict,
        reduce(lambda inner, _: [inner], range(5000), 1),
        reduce(lambda inner, _: [inner, inner], range(60), 1),
    ]
    rng = np.random.default_rng(0)
    pairs = rng.integers(len(values), size=(8, 2))
    return values + [(list, tuple)[index % 2](values[item] for item in pair) for index, pair in enumerate(pairs)]


INVALID_VALUES = make_invalid_values()
CALLABLES = [lambda x: x, np.ndarray, nnx.Dropout(0.5)]


@pytest.fixture
def forbid_reading_images(monkeypatch):
    monkeypatch.setattr("jaxdet.training.api.split_dataset", lambda *_, **__: pytest.fail("the value was accepted"))


@pytest.mark.usefixtures("forbid_reading_images")
def test_train_rejects_invalid_value_of_every_option_and_setting():
    methods_by_name = {name: method for method in METHODS for name in METHODS[method].Settings.get_field_names()}
    methods_by_name |= dict.fromkeys(Options.get_field_names())
    for name, method in methods_by_name.items():
        for value in INVALID_VALUES + CALLABLES:
            with pytest.raises(InputError, match=f"^{name} cannot be"):
                jaxdet.train(DATASET, method, **{name: value})


@pytest.mark.usefixtures("forbid_reading_images")
@pytest.mark.parametrize("name", [name for name in inspect.signature(jaxdet.train).parameters if name != "overrides"])
def test_train_rejects_invalid_value_of_every_parameter(name):
    for value in INVALID_VALUES + ([] if name in ("progress", "backbone") else CALLABLES):
        if not (name == "backbone" and isinstance(value, str)):
            with pytest.raises(InputError, match=f"^{name} must be"):
                jaxdet.train(**{"dataset": DATASET, name: value})


@pytest.mark.parametrize("name", ["detector", "dataset", "protocol", "threshold", "max_detections", "progress"])
def test_evaluate_rejects_invalid_value_of_every_parameter(name):
    detector = nnx.eval_shape(lambda: ConstantDetector(Backbone.small(rngs=nnx.Rngs(0)), ["red"], rngs=nnx.Rngs(0)))
    for value in INVALID_VALUES:
        with pytest.raises(InputError, match=f"^{name} must be"):
            jaxdet.evaluate(**{"detector": detector, "dataset": DATASET, name: value})


def test_evaluate_detections_rejects_invalid_first_category():
    with pytest.raises(InputError, match="first_category must be"):
        evaluate_detections([make_detections(BOX_A)], make_dataset(BOX_A), first_category="1")


def test_train_names_read_dataset_for_path():
    with pytest.raises(InputError, match=r"jaxdet\.read_dataset\('data\.yaml'\)"):
        jaxdet.train("data.yaml")


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [
        ("learningrate", "learning_rate"),
        ("sed", "seed"),
        ("batch", "batch_size"),
        ("epoch", "epochs"),
        ("anchors", "anchor_sizes"),
    ],
)
def test_train_suggests_nearest_of_all_names(name, expected_name):
    with pytest.raises(InputError, match=f"no setting {name}; did you mean {expected_name}.*minutes.*seed.*nms_iou"):
        jaxdet.train(DATASET, **{name: 1})


class ConstantDetector(Detector):
    """A subclass without `method`, which learns one box."""

    def build(self, rngs):
        self.box = nnx.Param(jax.numpy.array([0.0, 0, 9, 9]))

    def predict(self, image, proposals=None, *, size=None):
        return Predictions(self.box[...][None], np.ones(1), np.zeros(1, int), np.ones(1, bool))

    def loss(self, key, image, objects, proposals=None, *, size=None):
        return {"box": abs(self.box[...] - objects.boxes[0]).mean()}


def test_train_accepts_detector_subclass_without_method(tmp_path):
    rngs = nnx.Rngs(0)
    detector = ConstantDetector(Backbone.small(rngs=rngs), DATASET.classes, image_size=64, channels=4, rngs=rngs)
    trained = jaxdet.train(DATASET, detector, epochs=1, out=tmp_path)
    assert (trained.box[...] != detector.box[...]).any()
    assert (jaxdet.load_detector(tmp_path, like=detector).box[...] == trained.box[...]).all()
