"""Comparisons with torchvision, on checkpoints that it saves with random weights that give many detections."""

import argparse
import hashlib
import json
from pathlib import Path
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest
from flax import nnx

import jaxdet
from jaxdet import InputError
from jaxdet.cli.app import main
from jaxdet.cli.options.settings import split_settings
from jaxdet.detectors import FasterRCNN
from jaxdet.images.resizing import resize_without_antialiasing
from jaxdet.store.importers.coco_classes import COCO_CLASSES
from jaxdet.store.importers.torchvision_keys import infer_architecture
from jaxdet.store.torch_format.reader import LazyTensor
from tests.support.compilation import record_compilations

torch = pytest.importorskip("torch")
detection = pytest.importorskip("torchvision.models.detection")

from experiments.benchmarks.common.torchvision_models import (  # noqa: E402
    RESNET50_FPN_BUILDERS,
    convert_to_tensor,
    run_torchvision_detector,
)
from tests.support.torchvision_checkpoints import (  # noqa: E402
    ANCHOR_SIZES,
    CALIBRATION_IMAGE,
    SIZE_OPTIONS,
    build_small_faster_rcnn,
)

OFFICIAL_V1 = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1
OFFICIAL_V2 = detection.FasterRCNN_ResNet50_FPN_V2_Weights.COCO_V1


@pytest.fixture(scope="module")
def torch_model():
    return build_small_faster_rcnn()


@pytest.fixture(scope="module")
def checkpoint_path(torch_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("torchvision") / "model.pth"
    torch.save(torch_model.state_dict(), path)
    return path


@pytest.fixture(scope="module")
def detector(checkpoint_path):
    return jaxdet.load_detector(checkpoint_path, anchor_sizes=ANCHOR_SIZES, **SIZE_OPTIONS)


@pytest.fixture(scope="module")
def saved_directory(detector, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    jaxdet.save_detector(detector, directory)
    return directory


def assert_same_detections(detector, torch_model, image):
    """Asserts that each of torchvision's detections has a close match of the same class."""
    actual = detector.detect(image, threshold=0)
    expected = run_torchvision_detector(torch_model, image)
    assert len(actual.scores) == len(expected.scores) > 20
    distances = np.abs(expected.boxes[:, None] - actual.boxes).max(axis=2)
    distances[expected.labels[:, None] != actual.labels] = np.inf
    assert distances.min(axis=1).max() < 0.05
    matched_scores = actual.scores[distances.argmin(axis=1)]
    assert np.abs(expected.scores - matched_scores).max() < 5e-4


def test_detect_matches_torchvision_with_one_compilation_per_bucket(torch_model, detector):
    images = [
        CALIBRATION_IMAGE[:333],
        CALIBRATION_IMAGE[:255],
        CALIBRATION_IMAGE[50:110, :105] / np.float32(255),
        CALIBRATION_IMAGE[:220].astype(np.uint16) * 257,
    ]
    # torchvision pads these images to two different multiples of 32.
    resized_shapes = np.array([detector.resized(image)[0].shape[:2] for image in images])
    assert len(np.unique(np.ceil(resized_shapes / 32), axis=0)) == 2

    assert_same_detections(detector, torch_model, images[0])
    with record_compilations() as program_names:
        for image in images[1:]:
            assert_same_detections(detector, torch_model, image)
    assert program_names == []


def test_detect_matches_torchvision_v2_with_custom_settings(tmp_path):
    anchor_sizes = ((20, 30), (40, 60), (80, 120), (160, 240))
    options = {
        "image_mean": (0.2, 0.5, 0.7),
        "image_std": (0.3, 0.2, 0.4),
        "box_score_thresh": 0.3,
        "box_detections_per_img": 300,
    }
    torch_model = build_small_faster_rcnn(v2=True, returned_layers=(2, 3, 4), anchor_sizes=anchor_sizes, **options)
    for layer in torch_model.modules():
        if hasattr(layer, "running_var"):  # Both `BatchNorm2d` and `FrozenBatchNorm2d`.
            layer.eps = 0.01
    path = tmp_path / "v2.pt"
    torch.save(torch_model.state_dict(), path)
    with pytest.raises(InputError, match="4 levels with 6 anchors per cell"):
        jaxdet.load_detector(path)

    detector = jaxdet.load_detector(path, anchor_sizes=anchor_sizes, epsilon=0.01, **SIZE_OPTIONS, **options)
    # torchvision's padding of this image is smaller than its bucket by 32 pixels.
    assert_same_detections(detector, torch_model, CALIBRATION_IMAGE[:, :160])


def test_imported_detector_survives_save_and_load(detector, saved_directory):
    loaded = jaxdet.load_detector(saved_directory)
    assert loaded.settings == detector.settings
    assert loaded.classes == detector.classes
    assert loaded.category_ids == (1, 2, 3, 4, 5)
    assert loaded.backbone.mean == detector.backbone.mean
    assert dict(loaded.assumed) == {}
    chex.assert_trees_all_equal(nnx.state(loaded), nnx.state(detector))


def test_load_detector_does_not_import_saved_weights_as_checkpoint(saved_directory):
    with pytest.raises(InputError, match="pass the directory"):
        jaxdet.load_detector(saved_directory / "model.safetensors")


def test_imported_detector_supports_vmap(detector):
    images = np.zeros((2, 50, 70, 3), np.uint8)
    assert jax.eval_shape(jax.vmap(detector.predict), images).boxes.shape == (2, 100, 4)


def test_imported_detector_has_gradients_after_first_stage(detector):
    image = np.zeros((50, 70, 3), np.uint8)
    objects = jaxdet.Objects.padded([[5, 5, 40, 40]], [1], 2)
    graph_def, parameters, other_state = nnx.split(detector, nnx.Param, ...)

    def compute_total_loss(parameters):
        losses = nnx.merge(graph_def, parameters, other_state).loss(jax.random.key(0), image, objects)
        return sum(losses.values())

    gradients = jax.eval_shape(jax.grad(compute_total_loss), parameters)
    assert set(gradients["backbone"]["trunk"]) == {"layer2", "layer3", "layer4"}


def convert_to_legacy_key(key):
    """Returns the name that `key` had before torchvision 0.13."""
    key = key.replace("rpn.head.conv.0.0.", "rpn.head.conv.")
    for level in range(4):
        key = key.replace(f"_blocks.{level}.0.", f"_blocks.{level}.")
    return key


@pytest.fixture(scope="module")
def training_checkpoint_path(torch_model, tmp_path_factory):
    """A legacy-format checkpoint with legacy keys, key prefixes, averaged weights and unrelated objects."""
    state_dict = {convert_to_legacy_key(key): tensor for key, tensor in torch_model.state_dict().items()}
    checkpoint = {
        "model_ema": {f"module.{key}": 2 * tensor for key, tensor in state_dict.items()},
        "state_dict": {f"net._orig_mod.{key}": tensor for key, tensor in state_dict.items()} | {"step": torch.ones(1)},
        "optimizer": torch.optim.Adam(torch_model.parameters()).state_dict(),
        "args": argparse.Namespace(out=Path("runs"), device=torch.device("cpu")),
        "best": np.float64(0.5),
    }
    path = tmp_path_factory.mktemp("training") / "last.ckpt"
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    return path


def test_load_detector_selects_unaveraged_weights_by_default(detector, training_checkpoint_path):
    loaded = jaxdet.load_detector(training_checkpoint_path)
    assert loaded.assumed["weights"] == "state_dict.net"
    chex.assert_trees_all_equal(nnx.state(loaded), nnx.state(detector))


def test_load_detector_selects_weights_by_key(detector, training_checkpoint_path):
    averaged = jaxdet.load_detector(training_checkpoint_path, weights="model_ema")
    np.testing.assert_array_equal(averaged.rpn.conv.bias[...], 2 * detector.rpn.conv.bias[...])


def test_detect_command_prints_assumed_values(checkpoint_path, tmp_path, capsys, monkeypatch):
    # Constant predictions avoid compiling the network.
    predictions = jaxdet.Predictions(
        boxes=np.tile(np.float32([0, 0, 10, 10]), (5, 1)),
        scores=np.float32([0.95, 0.9, 0.85, 0.8, 0.75]),
        labels=np.int32([4, 0, 2, 1, 3]),
        valid=np.ones(5, bool),
    )
    monkeypatch.setattr(FasterRCNN, "predict", lambda *_, **__: predictions)
    monkeypatch.setattr("jaxdet.cli.compilation_cache.cache_compilations", lambda: None)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    jaxdet.drawing.save_picture("image.png", CALIBRATION_IMAGE)
    Path("names.txt").write_text("__background__\r\ncafé\r\nb\r\nc\r\nd\r\ne\r\n", encoding="utf-8-sig")
    arguments = ["detect", "image.png", f"--model={checkpoint_path}", "--classes=names.txt", "--json=output.json"]
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--set", "min_size=160", "--set", "mean=0.5,0.5,0.5"])

    stderr = capsys.readouterr().err
    assert "max_size=1333 std=0.229,0.224,0.225 epsilon=1e-05 anchor_sizes=32,64,128,256,512" in stderr
    assert "image_size" not in stderr
    names = [record["label"] for record in json.loads(Path("output.json").read_text())]
    assert names == ["e", "café", "c", "b", "d"]


def test_split_settings_separates_import_keywords(checkpoint_path):
    assert split_settings(str(checkpoint_path), ["seed=1", "min-size=160"]) == (["min-size=160"], ["seed=1"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["a", "b"]}, "2 names, but the model has 5"),
        ({"hidden": 8}, "hidden cannot be set"),
        ({"image_sise": 8}, "did you mean image_size"),
        ({"std": (1, 0, 1)}, "std cannot be"),
        ({"weights": "ema"}, "weights must be one of"),
    ],
)
def test_load_detector_names_invalid_argument_without_listing_formats(checkpoint_path, options, message):
    with pytest.raises(InputError, match=message) as error:
        jaxdet.load_detector(checkpoint_path, **options)
    assert "jaxdet loads" not in str(error.value)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("roi_heads.mask_head.0.0.weight", torch.ones(1), "a Mask R-CNN"),
        ("roi_heads.box_predictor.cls_score.weight", None, "no Faster R-CNN"),
        ("backbone.body.layer2.1.conv1.weight", None, "not a known ResNet"),
        ("backbone.body.conv1.weight", torch.ones(64, 4, 7, 7), "4 channels"),
        ("roi_heads.box_head.fc6.weight", torch.ones(1).expand(10**6, 10**6), "far more than a file of"),
        ("backbone.body.bn1.running_var", -torch.ones(64), "bn1' has weights that are not finite"),
        ("backbone.body.bn1.bias", torch.ones(63), r"bn1.bias' has shape \[63\]"),
        ("rpn.head.attention.weight", torch.ones(1), "no known layer, such as 'rpn.head.attention"),
    ],
)
def test_load_detector_rejects_unsupported_model_and_lists_formats(torch_model, tmp_path, key, tensor, message):
    state_dict = torch_model.state_dict()
    if tensor is None:
        del state_dict[key]
    else:
        state_dict[key] = tensor
    torch.save(state_dict, tmp_path / "other.pth")
    with pytest.raises(InputError, match=f"other.pth: .*{message}.*jaxdet loads .*Faster R-CNN with a ResNet-FPN"):
        jaxdet.load_detector(tmp_path / "other.pth")


@pytest.mark.parametrize("name", ["resnet34", "resnet152", "resnext50_32x4d", "wide_resnet101_2", "v1", "v2"])
def test_infer_architecture_identifies_backbone_and_heads(name):
    with torch.device("meta"):
        if name in RESNET50_FPN_BUILDERS:
            model = RESNET50_FPN_BUILDERS[name](weights=None, weights_backbone=None)
        else:
            backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name=name, weights=None)
            model = detection.FasterRCNN(backbone, num_classes=91)
    state_dict = {key: LazyTensor(tuple(tensor.shape), read=None) for key, tensor in model.state_dict().items()}

    architecture = infer_architecture(state_dict)
    assert architecture.backbone == ("resnet50" if name in RESNET50_FPN_BUILDERS else name)
    assert architecture.class_count == 90
    assert architecture.anchors_per_cell == 3
    layer_counts = [architecture.settings[field] for field in ("proposal_convs", "head_convs", "dense_layers")]
    assert layer_counts == ([2, 4, 1] if name == "v2" else [1, 0, 2])


def test_coco_classes_match_torchvision():
    assert OFFICIAL_V1.meta["categories"] == ["__background__", *COCO_CLASSES]


@pytest.fixture(scope="module")
def coco_checkpoint_content(torch_model, tmp_path_factory):
    """A checkpoint with a ResNet-50 backbone and 90 classes. All its tensors are views of one small storage."""
    with torch.device("meta"):
        backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    shapes = {key: tensor.shape for key, tensor in torch_model.state_dict().items() if "backbone.body" not in key}
    shapes |= {f"backbone.body.{key}": tensor.shape for key, tensor in backbone.body.state_dict().items()}
    for level in range(4):
        shapes[f"backbone.fpn.inner_blocks.{level}.0.weight"] = (16, 256 << level, 1, 1)
    for layer, output_count in {"cls_score": 91, "bbox_pred": 4 * 91}.items():
        shapes[f"roi_heads.box_predictor.{layer}.weight"] = (output_count, 32)
        shapes[f"roi_heads.box_predictor.{layer}.bias"] = (output_count,)
    storage = torch.ones(400_000)  # Large enough for the limit on the number of elements per byte.
    path = tmp_path_factory.mktemp("coco") / "model.pth"
    torch.save({key: storage[0].expand(shape) for key, shape in shapes.items()}, path)
    return path.read_bytes()


@pytest.mark.parametrize(("weights", "epsilon"), [(OFFICIAL_V1, 0), (OFFICIAL_V2, 1e-5)], ids=["v1", "v2"])
def test_load_detector_recognizes_official_file_by_name(coco_checkpoint_content, tmp_path, weights, epsilon):
    path = tmp_path / weights.url.rpartition("/")[2]
    path.write_bytes(coco_checkpoint_content)
    detector = jaxdet.load_detector(path)
    assert detector.assumed["epsilon"] == epsilon
    assert detector.classes[10:13] == ("fire hydrant", "N/A 12", "stop sign")


def test_load_detector_recognizes_renamed_official_file_by_digest(coco_checkpoint_content, tmp_path, monkeypatch):
    def get_official_digest(file, algorithm):
        assert algorithm == "sha256"
        assert file.read() == coco_checkpoint_content
        digest_prefix = Path(OFFICIAL_V1.url).stem.rpartition("-")[2]
        return SimpleNamespace(hexdigest=lambda: digest_prefix.ljust(64, "0"))

    monkeypatch.setattr(hashlib, "file_digest", get_official_digest)
    path = tmp_path / "renamed.pth"
    path.write_bytes(coco_checkpoint_content)
    assert jaxdet.load_detector(path).assumed["epsilon"] == 0


def test_load_detector_accepts_torchvision_categories_for_unofficial_file(coco_checkpoint_content, tmp_path):
    path = tmp_path / "fine-tuned.pth"
    path.write_bytes(coco_checkpoint_content)
    detector = jaxdet.load_detector(path, classes=OFFICIAL_V1.meta["categories"])
    assert detector.assumed["epsilon"] == 1e-5
    assert detector.classes[10:13] == ("fire hydrant", "N/A 12", "stop sign")


def test_resized_shape_matches_torchvision_and_bucket_count_is_bounded():
    settings = FasterRCNN.Settings(torchvision=True, image_size=800, max_size=1333)
    transform = detection.transform.GeneralizedRCNNTransform(800, 1333, 0, 1).eval()
    bucket_shapes = set()
    for shape in np.random.default_rng(0).integers(30, 1500, (100, 2)).tolist():
        expected_image, _ = transform.resize(torch.zeros(1, 1, 1).expand(1, *shape))
        resized_shape = settings.resized_shape(shape)
        assert resized_shape == expected_image.shape[1:]
        bucket_shape = settings.canvas_shape(shape)
        assert np.less_equal(resized_shape, bucket_shape).all()
        bucket_shapes.add(bucket_shape)
    assert len(bucket_shapes) <= 11


@pytest.mark.parametrize("shape", [(37, 900), (401, 13)])
def test_resize_without_antialiasing_matches_torch(shape):
    expected = torch.nn.functional.interpolate(convert_to_tensor(CALIBRATION_IMAGE)[None], shape, mode="bilinear")
    actual = resize_without_antialiasing(CALIBRATION_IMAGE, shape)
    np.testing.assert_allclose(actual, expected[0].permute(1, 2, 0), atol=1e-4)
