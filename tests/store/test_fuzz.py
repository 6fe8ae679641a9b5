"""Fuzz tests of the readers of models and checkpoints."""

import io
import struct
import zipfile

import jax
import numpy as np
import pytest

import jaxdet
from jaxdet.errors import add_error_context
from jaxdet.store.torch_format.reader import open_tensors
from tests.support.fuzzing import fuzz_reader, mutate_bytes, mutate_text
from tests.support.saved_models import copy_saved_model

SAFETENSORS_DTYPES = [b'"I32"', b'"U32"', b'"F16"', b'"BF16"', b'"F8_E4M3"', b'"BOOL"']


def mutate_safetensors_header(content, rng):
    """Mutates the JSON header of a safetensors file and updates the header's length field."""
    if rng.random() < 0.1:
        return content.replace(b'"crc32"', b'"other"', 1)  # A file without a checksum must load.
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = content[8:header_end]
    if rng.random() < 0.8:
        header = mutate_text(header, rng)
    else:
        header = header.replace(b'"F32"', rng.choice(SAFETENSORS_DTYPES), 1)
    return struct.pack("<Q", len(header)) + header + content[header_end:]


def mutate_zipped_pickle(content, rng):
    """Mutates the pickle in a zip archive and keeps the archive's checksums valid."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(output, "w") as destination:
        for name in source.namelist():
            member = source.read(name)
            destination.writestr(name, mutate_bytes(member, rng) if name.endswith(".pkl") else member)
    return output.getvalue()


def assert_finite_normalization(module):
    assert np.isfinite(np.float32(module.mean)).all()
    assert np.isfinite(1 / np.float32(module.std)).all()


@pytest.mark.parametrize(
    ("filename", "mutate"), [("config.json", mutate_text), ("model.safetensors", mutate_safetensors_header)]
)
def test_load_detector_handles_mutated_file(tmp_path, filename, mutate):
    directory = copy_saved_model("faster-rcnn", tmp_path / "model")

    def load_and_check():
        detector = jaxdet.load_detector(directory)
        assert {leaf.dtype for leaf in jax.tree.leaves(detector)} == {np.dtype("float32")}
        assert_finite_normalization(detector.backbone)

    fuzz_reader(directory / filename, load_and_check, mutate, 20)


def test_load_classifier_handles_mutated_config(classifier_directory):
    def load_and_check():
        classifier = jaxdet.load_classifier(classifier_directory)
        assert 1 <= min(classifier.window) <= max(classifier.window) <= 8192
        assert_finite_normalization(classifier)

    fuzz_reader(classifier_directory / "config.json", load_and_check, mutate_text, 20)


@pytest.mark.parametrize(
    ("use_zip", "mutate"), [(True, mutate_bytes), (True, mutate_zipped_pickle), (False, mutate_bytes)]
)
def test_open_tensors_handles_mutated_checkpoint(tmp_path, use_zip, mutate):
    torch = pytest.importorskip("torch")
    path = tmp_path / "model.pth"
    checkpoint = {"model": torch.nn.BatchNorm1d(3).state_dict(), "more": [torch.nn.Parameter(torch.eye(2)), {1, 2}]}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=use_zip)

    def load_and_check():
        with add_error_context(path), open_tensors(path) as tensors:
            assert all(tensor.read().shape == tensor.shape for tensor in tensors.values())

    fuzz_reader(path, load_and_check, mutate, 300)
