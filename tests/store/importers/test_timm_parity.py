"""Comparisons with timm, on models that timm saves with random weights and on cached published weights."""

import chex
import jax
import numpy as np
import pytest
import skimage
from huggingface_hub import try_to_load_from_cache

from jaxdet import load_classifier

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")


def assert_same_logits(classifier, timm_model, crop_shape):
    height, width = crop_shape
    crop = skimage.data.astronaut()[:height, 150 : 150 + width]
    normalized = (crop / 255 - timm_model.pretrained_cfg["mean"]) / timm_model.pretrained_cfg["std"]
    batch = torch.tensor(normalized).float().permute(2, 0, 1)[None]
    with torch.inference_mode():
        expected = timm_model.eval()(batch)[0].numpy()
    actual = jax.jit(lambda classifier, crop: classifier(crop))(classifier, crop)
    chex.assert_trees_all_close(actual, expected, atol=1e-4 * np.abs(expected).max(), rtol=0)


def randomize_vectors(timm_model):
    """Gives the biases and the BatchNorm variables random values, so that a mix-up between them changes the logits."""
    for name, tensor in timm_model.state_dict().items():
        if tensor.ndim != 1:
            continue
        if name.endswith(("weight", "var")):
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, 0.1)


@pytest.mark.parametrize(
    ("architecture", "crop_shape"),
    [
        ("resnet34", (65, 97)),
        ("resnet50", (64, 64)),
        ("vgg11", (96, 256)),
        ("mobilenetv3_large_075", (65, 97)),
        ("mobilenetv3_small_050", (64, 64)),
        ("tf_mobilenetv3_small_100", (64, 97)),
    ],
)
def test_load_classifier_matches_timm_on_fine_tuned_model(tmp_path, architecture, crop_shape):
    torch.manual_seed(0)
    overlay = {"mean": (0.2, 0.5, 0.6), "std": (0.3, 0.2, 0.5), "input_size": (3, *crop_shape)}
    timm_model = timm.create_model(architecture, num_classes=3, pretrained_cfg_overlay=overlay)
    randomize_vectors(timm_model)
    model_config = {"label_names": ["a", "b", "c"]}
    timm.models.save_for_hf(timm_model, tmp_path, model_config=model_config, safe_serialization=True)
    classifier = load_classifier(tmp_path)
    (tmp_path / "model.safetensors").unlink()  # Up to 500 MB, which pytest would keep.
    assert classifier.classes == ("a", "b", "c")
    assert classifier.window == crop_shape
    assert_same_logits(classifier, timm_model, crop_shape)


@pytest.mark.parametrize("name", ["timm/resnet18.tv_in1k", "timm/vgg16.tv_in1k", "timm/mobilenetv3_large_100.ra_in1k"])
def test_load_classifier_matches_timm_on_published_weights(name):
    weights_path = try_to_load_from_cache(name, "model.safetensors")
    if not (weights_path and try_to_load_from_cache("microsoft/resnet-50", "config.json")):
        pytest.skip(f"{name} is not in the Hugging Face cache")
    classifier = load_classifier(name)
    assert classifier.classes[656] == "minivan"
    assert classifier.window == (224, 224)
    timm_model = timm.create_model(name.removeprefix("timm/"), checkpoint_path=weights_path)
    assert_same_logits(classifier, timm_model, (224, 224))
