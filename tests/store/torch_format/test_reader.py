import collections
import io
import os
import pickle
import zipfile
from contextlib import suppress

import numpy as np
import pytest

import jaxdet
from jaxdet import InputError
from jaxdet.store.torch_format.reader import open_tensors


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def read_tensors(path):
    with open_tensors(path) as tensors:
        return {name: tensor.read() for name, tensor in tensors.items()}


def make_zip_archive(content, member_name="archive/data.pkl", compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        archive.writestr(member_name, content)
    return buffer.getvalue()


def make_nested_tuple_pickle(depth):
    """Returns a pickle of a dict whose key and value are a nested tuple with `2**depth` leaves."""
    return b"\x80\x02})q\x00" + b"h\x00\x86q\x00" * depth + b"h\x00s."


class PickledCall:
    """An object whose unpickling would call `function(*args)`."""

    def __init__(self, function, *args):
        self.function = function
        self.args = args

    def __reduce__(self):
        return self.function, self.args


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("use_zip", [True, False])
def test_open_tensors_reads_all_tensor_types_and_skips_other_objects(torch, tmp_path, use_zip, protocol):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    expected = {
        "view": base[1, 1:, ::2].permute(2, 0, 1),
        "channels last": base.contiguous(memory_format=torch.channels_last),
        "float16": base.half(),
        "bfloat16": base.bfloat16(),
        "parameter": torch.nn.Parameter(base.double()),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
    }
    others = {(1, 2): {3, 4}, "deque": collections.deque([1]), "array": np.eye(2), "bytes": b"\xff", "long": 2**70}
    others["cycle"] = others
    path = tmp_path / "checkpoint"
    checkpoint = {"a": [others, collections.OrderedDict(expected)]}
    torch.save(checkpoint, path, pickle_protocol=protocol, _use_new_zipfile_serialization=use_zip)

    actual = read_tensors(path)
    assert list(actual) == [f"a.1.{name}" for name in expected]
    for actual_tensor, expected_tensor in zip(actual.values(), expected.values(), strict=True):
        np.testing.assert_array_equal(actual_tensor.astype(float), expected_tensor.detach().double())


def test_open_tensors_reads_safetensors(torch, tmp_path):
    path = tmp_path / "checkpoint"
    pytest.importorskip("safetensors.torch").save_file({"weight": torch.eye(2).bfloat16()}, path)
    assert read_tensors(path)["weight"].tolist() == [[1, 0], [0, 1]]


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def checkpoint_path(request, torch, tmp_path):
    """A checkpoint with two tensors, in each format of `torch.save`."""
    path = tmp_path / "checkpoint"
    torch.save(torch.nn.Linear(3, 2).state_dict(), path, _use_new_zipfile_serialization=request.param)
    return path


def test_open_tensors_rejects_truncated_file(checkpoint_path):
    content = checkpoint_path.read_bytes()
    for length in range(0, len(content), 7):
        checkpoint_path.write_bytes(content[:length])
        with pytest.raises(InputError):
            read_tensors(checkpoint_path)


def test_open_tensors_raises_only_input_error_for_corrupted_byte(checkpoint_path):
    content = checkpoint_path.read_bytes()
    rng = np.random.default_rng(0)
    for index in range(0, len(content), 7):
        checkpoint_path.write_bytes(content[:index] + rng.bytes(1) + content[index + 1 :])
        with suppress(InputError):
            assert len(read_tensors(checkpoint_path)) <= 2


@pytest.mark.parametrize(
    ("make_call", "message"),
    [
        (lambda marker_path: PickledCall(os.mkdir, str(marker_path)), "would run .*mkdir"),
        (lambda marker_path: PickledCall(marker_path.touch), "no tensors"),
    ],
)
def test_load_detector_executes_no_pickled_call(tmp_path, make_call, message):
    marker_path = tmp_path / "executed"
    path = tmp_path / "model.pth"
    path.write_bytes(make_zip_archive(pickle.dumps({"model": make_call(marker_path)})))
    with pytest.raises(InputError, match=message):
        jaxdet.load_detector(path)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (lambda: b"", "the file is empty"),
        (lambda: b"<!DOCTYPE html>", "neither torch.save nor safetensors"),
        (lambda: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda: pickle.dumps({"a": 1}), "a pickle that torch.save did not write"),
        (lambda: b"\xff" * 8 + b"{}", "damaged"),
        (lambda: make_zip_archive(b"", "a.npy"), "a zip archive that torch.save did not write"),
        (lambda: make_zip_archive(bytes(2 * 10**7), compression=zipfile.ZIP_DEFLATED), "would decompress to 19 MB"),
        (lambda: make_zip_archive(b"\x80\x02cultralytics\nModel\n)\x81."), "a pickled ultralytics.Model object"),
        (lambda: make_zip_archive(make_nested_tuple_pickle(200)), "no tensors"),
        (lambda: make_zip_archive(b"\x80\x02}r\xff\xff\xff\xff."), "no tensors"),  # A memo index of 2**32 - 1.
        (lambda: make_zip_archive(b"\x80\x04\x8e" + (2**60).to_bytes(8, "little")), "damaged"),
    ],
)
def test_load_detector_rejects_other_formats_and_resource_exhaustion(tmp_path, make_content, message):
    path = tmp_path / "model.pth"
    path.write_bytes(make_content())
    with pytest.raises(InputError, match=f"{message}.*jaxdet loads"):
        jaxdet.load_detector(path)
