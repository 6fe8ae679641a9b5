import json
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxdet import DataWarning, InputError, load_classifier

pytestmark = pytest.mark.usefixtures("offline_hub_cache")

CROP = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


@jax.jit
def classify_crop(classifier, crop):
    return classifier(crop)


def get_weight_dtypes(classifier):
    return {leaf.dtype for leaf in jax.tree.leaves(classifier)}


def update_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def update_tensors(directory, changes):
    path = directory / "model.safetensors"
    save_file(load_file(path) | changes, path)


def create_cache_snapshot(cache_directory, repository_id):
    """Creates an empty snapshot of the main branch in a Hugging Face cache, and returns its directory."""
    revision = "0" * 40
    repository_directory = cache_directory / f"models--{repository_id.replace('/', '--')}"
    (repository_directory / "refs").mkdir(parents=True)
    (repository_directory / "refs" / "main").write_text(revision)
    snapshot_directory = repository_directory / "snapshots" / revision
    snapshot_directory.mkdir(parents=True)
    return snapshot_directory


@pytest.fixture
def imagenet_directory(classifier_directory):
    """A model with 1000 classes and no class names, like timm's ImageNet models."""
    head_tensors = {"fc.weight": np.zeros((1000, 512), np.float16), "fc.bias": np.zeros(1000, np.float16)}
    update_tensors(classifier_directory, head_tensors)
    update_config(classifier_directory, num_classes=1000, label_names=None)
    return classifier_directory


def test_load_classifier_reads_directory(red_classifier_directory):
    classifier = load_classifier(red_classifier_directory)
    assert classifier.classes == ("background", "red square, tomato", "crane", "crane")
    assert classifier.window == (32, 32)
    assert get_weight_dtypes(classifier) == {np.dtype("float32")}
    red_crop = np.broadcast_to(np.uint8([255, 0, 0]), CROP.shape)
    assert classify_crop(classifier, red_crop).argmax() == 1
    assert classify_crop(classifier, np.zeros_like(CROP)).argmax() == 0


def test_load_classifier_returns_same_pytree_structure_each_time(red_classifier_directory):
    first = load_classifier(red_classifier_directory)
    second = load_classifier(str(red_classifier_directory))
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_load_classifier_dtype_sets_weights_and_computation(red_classifier_directory):
    classifier = load_classifier(red_classifier_directory, dtype=jnp.bfloat16)
    assert get_weight_dtypes(classifier) == {np.dtype(jnp.bfloat16)}
    assert jax.eval_shape(classifier.features, CROP).dtype == jnp.bfloat16
    logits = classify_crop(classifier, CROP)
    chex.assert_type(logits, jnp.float32)
    chex.assert_trees_all_close(logits, classify_crop(load_classifier(red_classifier_directory), CROP), atol=0.2)


def test_load_classifier_reads_bfloat16_file(classifier_directory):
    tensors = load_file(classifier_directory / "model.safetensors")
    update_tensors(classifier_directory, {name: tensor.astype(jnp.bfloat16) for name, tensor in tensors.items()})
    np.testing.assert_array_equal(load_classifier(classifier_directory).head.fc.kernel[...], tensors["fc.weight"].T)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"label_names": None}, ("0", "1", "2", "3")),
        ({"label_names": {"0": "개", "2": "é"}}, ("개", "1", "é", "3")),
        ({"label_names": ["n1", "n2", "n3", "n4"], "label_descriptions": {"n2": "cat"}}, ("n1", "n2, cat", "n3", "n4")),
    ],
)
def test_load_classifier_reads_class_names(classifier_directory, changes, expected):
    update_config(classifier_directory, **changes)
    assert load_classifier(classifier_directory).classes == expected


def test_load_classifier_reads_model_and_imagenet_names_from_cache(imagenet_directory, offline_hub_cache):
    model_snapshot = create_cache_snapshot(offline_hub_cache, "someone/model")
    shutil.copytree(imagenet_directory, model_snapshot, dirs_exist_ok=True)
    names_snapshot = create_cache_snapshot(offline_hub_cache, "microsoft/resnet-50")
    names = {str(index): f"name {index}" for index in range(1000)}
    (names_snapshot / "config.json").write_text(json.dumps({"id2label": names}))
    assert load_classifier("someone/model").classes[656] == "name 656"


def test_load_classifier_warns_if_imagenet_names_are_unavailable(imagenet_directory):
    with pytest.warns(DataWarning, match=r"named by index.*microsoft/resnet-50\S+ as \S+imagenet\.json"):
        assert load_classifier(imagenet_directory).classes[656] == "656"


def test_load_classifier_accepts_model_args_that_do_not_change_inference(classifier_directory):
    expected = load_classifier(classifier_directory)
    model_args = {"bn_momentum": 0.01, "zero_init_last": False, "global_pool": "fast", "exportable": True}
    update_config(classifier_directory, global_pool="fast", model_args=model_args | {"act_layer": "relu"})
    chex.assert_trees_all_equal(jax.tree.leaves(load_classifier(classifier_directory)), jax.tree.leaves(expected))


def test_load_classifier_reads_local_imagenet_names(imagenet_directory):
    (imagenet_directory / "imagenet.json").write_text('{"id2label": {"656": "minivan"}}')
    assert load_classifier(imagenet_directory).classes[656] == "minivan"


def test_load_classifier_rejects_invalid_imagenet_names(imagenet_directory):
    (imagenet_directory / "imagenet.json").write_text("<html>")
    with pytest.raises(InputError, match=r"imagenet\.json is not the config"):
        load_classifier(imagenet_directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "vit_base_patch16_224"}, "is a vit_base_patch16_224; jaxdet loads timm's resnet18"),
        ({"architecture": None}, "not saved by timm"),
        ({"architecture": "resnet34"}, "weights of a resnet34: state dict has no tensor 'layer1.2.bn1.bias'"),
        ({"num_classes": 5, "label_names": None}, r"'fc\.bias' has shape \[4\]; expected \[5\]"),
        ({"num_classes": 5}, "5 classes but 4 label_names"),
        ({"num_classes": 10**12, "label_names": None}, "limit"),
        ({"num_classes": 0}, "no classes"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"model_args": {"global_pool": "fastmax"}}, "global_pool='fastmax'"),
        ({"model_args": {"bn_eps": 0.1}}, "bn_eps=0.1"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        ({"pretrained_cfg": {"input_size": [1, 32, 32]}}, "in_chans=1"),
        ({"pretrained_cfg": {"input_size": [3, 0, 32]}}, "not a timm config"),
        ({"pretrained_cfg": {"std": [0, 1, 1]}}, "not a timm config"),
        ({"pretrained_cfg": 3}, "not a timm config"),
        ({"input_size": [3, 32, 10**9]}, r"<= 8192 - at `\$.input_size"),
        ({"mean": [0, 1e39, 0]}, r"<= 100000.0 - at `\$.mean"),
        ({"std": [1, 1]}, "1 or 3 values"),
        ({"std": float("nan")}, r"config.json, line 1: .*NaN"),
        ({"num_classes": None}, r"got `null` - at `\$.num_classes"),
    ],
)
def test_load_classifier_rejects_unsupported_config(classifier_directory, changes, message):
    update_config(classifier_directory, **changes)
    with pytest.raises(InputError, match=message):
        load_classifier(classifier_directory)


def test_load_classifier_coerces_config_numbers(classifier_directory):
    update_config(classifier_directory, num_classes=4.0, input_size=["3", "32", "48"], mean="0.5", std=[2])
    classifier = load_classifier(classifier_directory)
    assert classifier.window == (32, 48)
    assert classifier.mean == (0.5, 0.5, 0.5)
    assert classifier.std == (2.0, 2.0, 2.0)


def test_load_classifier_rejects_integer_tensor(classifier_directory):
    update_tensors(classifier_directory, {"fc.bias": np.zeros(4, np.int8)})
    with pytest.raises(InputError, match=r"'fc\.bias' has dtype int8; expected a floating-point dtype"):
        load_classifier(classifier_directory)


def test_load_classifier_rejects_unused_tensor(classifier_directory):
    update_tensors(classifier_directory, {"layer1.0.se.fc1.bias": np.zeros(4)})
    with pytest.raises(InputError, match=r"no known layer, such as 'layer1\.0\.se"):
        load_classifier(classifier_directory)


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors"])
def test_load_classifier_names_truncated_file(classifier_directory, filename):
    path = classifier_directory / filename
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=filename):
        load_classifier(classifier_directory)
