import dataclasses
import json

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save

import jaxdet
from jaxdet import InputError
from jaxdet.detectors import METHODS
from jaxdet.detectors.held_out import HeldOut
from tests.support.custom_modules import CustomBackbone
from tests.support.interruption import assert_old_or_new, iterate_interruptions, read_files
from tests.support.saved_models import SAVED_MODELS_DIRECTORY, copy_saved_model
from tests.support.synthetic_data import make_shapes_dataset, make_tiny_detector


def get_weights(detector):
    """Returns the arrays of `detector`, with PRNG keys as integers."""
    return [
        jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        for leaf in jax.tree.leaves(detector)
    ]


def get_compute_dtype(detector):
    feature_maps = jax.eval_shape(detector.features, np.zeros((1, 64, 64, 3), np.float32))
    return str(feature_maps[0].dtype)


def make_custom_detector(seed=0, **settings):
    return make_tiny_detector("faster-rcnn", CustomBackbone(rngs=nnx.Rngs(seed)), seed=seed, **settings)


def replace_bytes(old, new, count=-1):
    """Returns a function that replaces `old` by `new` in a file's content."""
    return lambda content: content.replace(old, new, count)


@pytest.fixture
def model_directory(tmp_path):
    return copy_saved_model("faster-rcnn", tmp_path / "model")


@pytest.fixture(scope="module")
def custom_detector():
    return make_custom_detector()


@pytest.fixture(scope="module")
def custom_model_directory(custom_detector, tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom")
    jaxdet.save_detector(custom_detector, directory)
    return directory


@pytest.mark.parametrize("method", METHODS)
def test_load_format_1_reproduces_detections(method):
    directory = SAVED_MODELS_DIRECTORY / "format-1" / method
    expected = json.loads((directory / "expected.json").read_text())
    detector = jaxdet.load_detector(directory)
    detections = detector.detect(make_shapes_dataset()[0].pixels)
    assert detector.method == method
    assert detector.classes == ("red", "blue")
    assert detections.labels.tolist() == expected["labels"]
    chex.assert_trees_all_close(detections.boxes, np.float32(expected["boxes"]), atol=0.05)
    chex.assert_trees_all_close(detections.scores, np.float32(expected["scores"]), atol=1e-3)


def test_round_trip_preserves_classes_ids_and_frozen_layers(tmp_path):
    abstract_trunk = nnx.eval_shape(lambda: jaxdet.nn.MobileNetV3("small", width=0.5, rngs=nnx.Rngs(0))).trunk
    trunk = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.5, leaf.dtype), abstract_trunk)
    backbone = jaxdet.nn.Backbone(trunk, architecture="mobilenetv3_small_050", frozen_stride=4, mean=(0.5, 0.5, 0.5))
    detector = make_tiny_detector("overfeat", backbone, classes=["café", "개"])
    detector.category_ids = (13, 90)
    directory = tmp_path / "missing parent" / "model"
    jaxdet.save_detector(detector, directory)

    loaded = jaxdet.load_detector(directory)
    assert loaded.classes == ("café", "개")
    assert loaded.category_ids == (13, 90)
    assert loaded.backbone.mean == (0.5, 0.5, 0.5)
    chex.assert_trees_all_equal(nnx.state(loaded, nnx.Param), nnx.state(detector, nnx.Param))
    chex.assert_trees_all_equal(get_weights(loaded), get_weights(detector))


def test_load_detector_restores_custom_backbone_without_modifying_like(custom_detector, custom_model_directory):
    like = make_custom_detector(seed=1)
    original_weights = get_weights(like)
    loaded = jaxdet.load_detector(custom_model_directory, like=like)
    chex.assert_trees_all_equal(get_weights(loaded), get_weights(custom_detector))
    chex.assert_trees_all_equal(get_weights(like), original_weights)


@pytest.mark.parametrize(
    ("make_like", "message"),
    [
        (lambda: None, "like=detector"),
        (lambda: make_tiny_detector("faster-rcnn"), "does not match `like`"),
        (lambda: nnx.Sequential(), "`like` must be a faster-rcnn detector"),
    ],
)
def test_load_detector_rejects_missing_or_mismatched_like(custom_model_directory, make_like, message):
    with pytest.raises(InputError, match=message):
        jaxdet.load_detector(custom_model_directory, like=make_like())


@pytest.mark.parametrize(
    ("saved_precision", "like_precision", "overrides", "expected"),
    [
        ("float32", "float32", {"precision": "bfloat16"}, "bfloat16"),
        ("bfloat16", "bfloat16", {"precision": "float32"}, "float32"),
        ("bfloat16", "float32", {}, "bfloat16"),
    ],
)
def test_load_detector_applies_precision_to_copy_of_like(
    tmp_path, saved_precision, like_precision, overrides, expected
):
    jaxdet.save_detector(make_custom_detector(precision=saved_precision), tmp_path)
    like = make_custom_detector(precision=like_precision)
    loaded = jaxdet.load_detector(tmp_path, like=like, **overrides)
    assert get_compute_dtype(loaded) == expected
    assert loaded.settings.precision == expected
    assert get_compute_dtype(like) == like_precision


@pytest.mark.parametrize(
    ("like_settings", "overrides", "message"),
    [
        ({}, {"hidden": 8}, "cannot override hidden"),
        ({"hidden": 8}, {}, "does not match `like`, whose hidden is 8 instead of 32"),
    ],
)
def test_load_detector_rejects_settings_that_mismatch_like(model_directory, like_settings, overrides, message):
    like = make_tiny_detector("faster-rcnn", **like_settings)
    with pytest.raises(InputError, match=message):
        jaxdet.load_detector(model_directory, like=like, **overrides)


def test_load_detector_requires_like_for_subclass_with_same_weights(model_directory):
    class ScaledBoxHead(jaxdet.nn.BoxHead):
        def __call__(self, features):
            return super().__call__(2 * features)

    detector = jaxdet.load_detector(model_directory)
    detector.head = ScaledBoxHead(25 * 16, 32, 2, rngs=nnx.Rngs(0))
    jaxdet.save_detector(detector, model_directory, overwrite=True)
    with pytest.raises(InputError, match="like=detector"):
        jaxdet.load_detector(model_directory)


def test_save_detector_requires_overwrite_for_existing_model(model_directory):
    detector = jaxdet.load_detector(model_directory)
    with pytest.raises(InputError, match="already contains a model"):
        jaxdet.save_detector(detector, model_directory)


@pytest.mark.parametrize("has_config_id", [False, True])
def test_interrupted_save_detector_leaves_old_model_new_model_or_refusal(model_directory, tmp_path, has_config_id):
    (model_directory / "expected.json").unlink()
    old_detector = jaxdet.load_detector(model_directory)
    if has_config_id:
        jaxdet.save_detector(old_detector, model_directory, overwrite=True)
    new_detector = jax.tree.map(lambda leaf: np.asarray(leaf) + 1, old_detector)
    new_detector.classes = ("blue", "red")
    jaxdet.save_detector(new_detector, tmp_path / "new")
    old_files = read_files(model_directory)
    new_files = read_files(tmp_path / "new")

    def save_new_detector():
        jaxdet.save_detector(new_detector, model_directory, overwrite=True)

    for interruption in iterate_interruptions(save_new_detector, model_directory):
        assert_old_or_new(model_directory, old_files, new_files, interruption)
        if read_files(model_directory) not in (old_files, new_files):
            with pytest.raises(InputError, match=r"saved with another config\.json"):
                jaxdet.load_detector(model_directory)
    assert jaxdet.load_detector(model_directory).classes == ("blue", "red")


def test_load_detector_applies_edit_of_saved_config(model_directory):
    jaxdet.save_detector(jaxdet.load_detector(model_directory), model_directory, overwrite=True)
    path = model_directory / "config.json"
    path.write_text(path.read_text().replace('"red"', '"green"'))
    assert jaxdet.load_detector(model_directory).classes == ("green", "blue")


@pytest.mark.parametrize("background_logits", [1, 3])
def test_save_detector_omits_default_background_logits_for_earlier_releases(tmp_path, background_logits):
    jaxdet.save_detector(make_tiny_detector("faster-rcnn", background_logits=background_logits), tmp_path)
    assert ("background_logits" in (tmp_path / "config.json").read_text()) == (background_logits != 1)
    assert jaxdet.load_detector(tmp_path).settings.background_logits == background_logits


def test_held_out_images_survive_load_and_save(model_directory, tmp_path):
    detector = jaxdet.load_detector(model_directory)
    detector.held_out = HeldOut("train", ("a", "b"), (10, 20))
    jaxdet.save_detector(detector, tmp_path / "first")
    jaxdet.save_detector(jaxdet.load_detector(tmp_path / "first"), tmp_path / "second", dtype="float16")
    assert jaxdet.load_detector(tmp_path / "second").held_out == detector.held_out


@pytest.mark.parametrize("filenames", [["config.json"], ["model.safetensors"], ["config.json", "model.safetensors"]])
def test_save_detector_never_replaces_foreign_file(custom_detector, tmp_path, filenames):
    contents = {"config.json": b'{"architecture": "resnet18"}', "model.safetensors": save({"a": np.ones(1)})}
    for filename in filenames:
        (tmp_path / filename).write_bytes(contents[filename])
    with pytest.raises(InputError, match=f"{filenames[0]} is not a file of a jaxdet detector"):
        jaxdet.save_detector(custom_detector, tmp_path, overwrite=True)
    assert read_files(tmp_path) == {filename: contents[filename] for filename in filenames}


def test_save_detector_never_replaces_hub_snapshot_or_packaged_model(custom_detector, tmp_path, monkeypatch):
    directory = copy_saved_model("overfeat", tmp_path / "models--someone--model" / "snapshots" / "abc")
    with pytest.raises(InputError, match="Hugging Face cache"):
        jaxdet.save_detector(custom_detector, directory, overwrite=True)
    monkeypatch.setattr("jaxdet.store.detectors.PACKAGED_MODEL_DIRECTORY", directory)
    with pytest.raises(InputError, match="is the packaged model"):
        jaxdet.save_detector(custom_detector, directory, overwrite=True)


def test_save_detector_does_not_modify_model_that_symlinks_point_to(custom_detector, model_directory, tmp_path):
    expected = read_files(model_directory)
    (tmp_path / "links").mkdir()
    for path in model_directory.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    jaxdet.save_detector(custom_detector, tmp_path / "links", overwrite=True)
    assert read_files(model_directory) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_detector_reads_config_in_windows_encoding(model_directory, encoding):
    path = model_directory / "config.json"
    path.write_text(path.read_text().replace("red", "rouge é"), encoding=encoding, newline="\r\n")
    assert jaxdet.load_detector(model_directory).classes == ("rouge é", "blue")


@pytest.mark.parametrize(
    ("filename", "modify", "message"),
    [
        ("config.json", replace_bytes(b'"format_version": 1', b'"format_version": 2'), "format 2.*upgrade"),
        ("config.json", lambda content: content[:50], "config.json: the JSON is incomplete"),
        # The recursion limit depends on the size of the C stack, so the depth must exceed any stack.
        ("config.json", lambda _: b'{"a":' + b"[" * 10_000_000, "config.json: nested past"),
        ("config.json", lambda _: b'{"architecture": "resnet18"}', "not a jaxdet detector"),
        ("config.json", replace_bytes(b'"faster-rcnn"', b'"yolo"'), "no method 'yolo'"),
        ("config.json", replace_bytes(b'"hidden": 32', b'"hidden": -1'), "hidden cannot be -1"),
        ("config.json", replace_bytes(b'"red",', b""), "does not match its config.json: head.deltas"),
        ("config.json", replace_bytes(b"0.229", b"1e-50"), r"config.json: .*preprocessing.std\[0\]"),
        ("config.json", replace_bytes(b'"red"', b'"blue"'), "config.json: .*distinct names"),
        ("config.json", replace_bytes(b'"hidden": 32', b'"hidden": 16384'), r"\[32, 8\] floats in the file"),
        ("model.safetensors", lambda content: content[:-100], "model.safetensors: the file is damaged"),
        ("model.safetensors", lambda _: b"", "model.safetensors: the file is empty"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com", "git lfs pull"),
        ("model.safetensors", replace_bytes(b'"F32"', b'"U32"', 1), r"is \[8\] uint32 in the file"),
        ("model.safetensors", lambda content: content[:-100] + bytes(100), "checksum"),
    ],
)
def test_load_detector_rejects_damaged_file(model_directory, filename, modify, message):
    path = model_directory / filename
    path.write_bytes(modify(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        jaxdet.load_detector(model_directory)


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("faster-rcnn", "max_detections", 2**24),
        ("rcnn", "proposals", 2**24),
        ("sliding-window", "steps", 2**24),
        ("sliding-window", "window_sizes", [0.02]),
        ("overfeat", "window_sizes", [0.02]),
    ],
)
def test_load_detector_rejects_extreme_setting_that_affects_no_weight(tmp_path, method, name, value):
    directory = copy_saved_model(method, tmp_path / "model")
    path = directory / "config.json"
    config = json.loads(path.read_text())
    config["architecture"]["settings"][name] = value
    path.write_text(json.dumps(config))
    with pytest.raises(InputError, match=rf"config\.json: .*{name}"):
        jaxdet.load_detector(directory)


def test_load_detector_does_not_treat_missing_checkpoint_as_hub_name(offline_hub_cache):
    with pytest.raises(InputError, match=r"there is no file runs/model\.pth"):
        jaxdet.load_detector("runs/model.pth")


def test_save_detector_as_float16_halves_file_and_loads_as_float32(model_directory, tmp_path):
    detector = jaxdet.load_detector(model_directory)
    detector.rpn.logits.kernel[...] *= 1e9  # Exceeds the range of float16.
    output_directory = tmp_path / "float16"
    jaxdet.save_detector(detector, output_directory, dtype="float16")
    original_size = (model_directory / "model.safetensors").stat().st_size
    assert (output_directory / "model.safetensors").stat().st_size < 0.55 * original_size

    loaded = jaxdet.load_detector(output_directory)
    chex.assert_trees_all_equal_dtypes(get_weights(loaded), get_weights(detector))
    chex.assert_trees_all_close(get_weights(loaded), get_weights(detector), rtol=1e-3, atol=1e-7)
    np.testing.assert_array_equal(loaded.head.fc1.bias[...], detector.head.fc1.bias[...])


def test_save_detector_rejects_unsupported_dtype(custom_detector, tmp_path):
    with pytest.raises(InputError, match='dtype must be "float16"'):
        jaxdet.save_detector(custom_detector, tmp_path, dtype="int8")


def test_load_detector_overrides_classes_and_settings(model_directory):
    original = jaxdet.load_detector(model_directory)
    overridden = jaxdet.load_detector(model_directory, classes=["a", "b"], image_size=96)
    assert overridden.classes == ("a", "b")
    assert overridden.settings == dataclasses.replace(original.settings, image_size=96)
    chex.assert_trees_all_equal(get_weights(overridden), get_weights(original))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hidden": 8}, "^cannot override hidden: the saved weights would not match"),
        ({"nms_iou": 2}, "^nms_iou cannot be 2"),
        ({"max_size": 500}, "max_size=500 requires torchvision=True"),
        ({"classes": ["a"]}, "1 names, but the model has 2"),
    ],
)
def test_load_detector_rejects_invalid_override(model_directory, overrides, message):
    with pytest.raises(InputError, match=message):
        jaxdet.load_detector(model_directory, **overrides)
