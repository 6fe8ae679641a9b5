"""Checks the tables of docs/limits.md against the package.

Where that is cheap, a test exceeds the documented limit through the public API. The other limits must equal a
module-level constant of the responsible package, whatever its name and module.
"""

import functools
import importlib
import inspect
import json
import pkgutil
import re

import numpy as np
import pytest

import jaxdet
from jaxdet.detectors import FasterRCNN
from jaxdet.drawing import plot_curves, save_picture
from tests.support.doc_fixtures import REPOSITORY_ROOT

UNIT_BYTES = {"": 1, "MiB": 2**20, "GiB": 2**30}
EXCEL_HEADER_ROW_COUNT = 1
EXCEL_FIXED_COLUMN_COUNT = 3

PACKAGES_BY_QUANTITY = {
    "Image stream inside a TIFF": "jaxdet.images",
    "Dataset directory": "jaxdet.data",
    "PyTorch checkpoint": "jaxdet.store",
    "Windows of the sliding window and OverFeat": "jaxdet.detectors",
    "Selective search": "jaxdet.proposals",
    "Image that the commands process whole": "jaxdet.cli",
    "Windows of the sweep command": "jaxdet.cli",
    "Scaling by the sweep command": "jaxdet.cli",
    "Validation images in training": "jaxdet.training",
    "Cases listed per dataset problem": "jaxdet.data",
    "Error analysis image": "jaxdet.drawing",
    "Class name in a caption": "jaxdet.drawing",
    "Compilation cache": "jaxdet.cli",
}


def read_limits(quantity):
    """Returns the numbers in the table row of `quantity`, with sizes in bytes."""
    page = (REPOSITORY_ROOT / "docs" / "limits.md").read_text("utf-8")
    (cell,) = re.findall(rf"^\| {re.escape(quantity)} \|(.*)", page, re.MULTILINE)
    matches = re.findall(r"(\d+(?:,\d{3})*(?:\.\d+)?) ?([MG]iB|)", cell)
    values = [float(number.replace(",", "")) * UNIT_BYTES[unit] for number, unit in matches]
    return [int(value) if value.is_integer() else value for value in values]


@functools.cache
def collect_constants(package_name):
    """Returns the values of the numeric module-level constants in a package and its subpackages."""
    package = importlib.import_module(package_name)
    values = set()
    for module_info in pkgutil.walk_packages(package.__path__, f"{package_name}."):
        members = vars(importlib.import_module(module_info.name))
        values |= {value for name, value in members.items() if name.isupper() and isinstance(value, int | float)}
    return values


def write_sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)


def write_blank_image(path):
    save_picture(path, np.zeros((8, 8, 3), np.uint8))


def expect_limit_error(limit_text):
    """Returns a context manager that expects an `InputError` whose message states `limit_text` as a whole number."""
    return pytest.raises(jaxdet.InputError, match=rf"(?<![\d,]){re.escape(limit_text)}(?!,?\d)")


@pytest.mark.parametrize("quantity", PACKAGES_BY_QUANTITY)
def test_limit_equals_package_constant(quantity):
    limits = set(read_limits(quantity))
    assert limits
    assert limits <= collect_constants(PACKAGES_BY_QUANTITY[quantity])


def test_excel_limits_equal_package_constants():
    image_count, class_count = read_limits("Excel counts")
    sheet_size = {image_count + EXCEL_HEADER_ROW_COUNT, class_count + EXCEL_FIXED_COLUMN_COUNT}
    assert sheet_size <= collect_constants("jaxdet.cli")


def test_pixel_limits_follow_max_pixels():
    assert read_limits("Pixels decoded at once") == [jaxdet.data.MAX_PIXELS]
    assert read_limits("TIFF tile or strip") == [jaxdet.data.MAX_PIXELS * np.zeros(4, np.uint16).nbytes]


@pytest.mark.parametrize(
    ("quantity", "file_name", "dataset_format"),
    [
        ("JSON file", "annotations.json", "coco"),
        ("XML file", "image.xml", "voc"),
        ("YAML file", "data.yaml", "yolo"),
        ("Label, list or name file", "image.txt", "yolo"),
    ],
)
def test_read_dataset_rejects_file_past_size_limit(tmp_path, quantity, file_name, dataset_format):
    max_bytes = read_limits(quantity)[0]
    write_blank_image(tmp_path / "image.png")
    write_sparse_file(tmp_path / file_name, max_bytes + 1)
    source = tmp_path if file_name.startswith("image") else tmp_path / file_name
    with expect_limit_error(f"{max_bytes >> 20:,} MiB"):
        jaxdet.read_dataset(source, format=dataset_format)


def test_read_dataset_rejects_xml_past_depth_limit(tmp_path):
    _, max_depth = read_limits("XML file")
    write_blank_image(tmp_path / "image.png")
    (tmp_path / "image.xml").write_text(f"<annotation>{'<a>' * max_depth}{'</a>' * max_depth}</annotation>")
    with expect_limit_error(f"{max_depth} levels"):
        jaxdet.read_dataset(tmp_path, format="voc")


def test_read_dataset_rejects_yaml_past_depth_limit(tmp_path):
    _, max_depth, _ = read_limits("YAML file")
    (tmp_path / "data.yaml").write_text(f"names: {'[' * max_depth}{']' * max_depth}")
    with expect_limit_error(f"{max_depth} levels"):
        jaxdet.read_dataset(tmp_path / "data.yaml")


def test_read_dataset_rejects_yaml_past_path_limit(tmp_path):
    _, _, max_path_count = read_limits("YAML file")
    (tmp_path / "data.yaml").write_text(json.dumps({"names": ["cat"], "train": ["images"] * (max_path_count + 1)}))
    with expect_limit_error(f"{max_path_count:,} paths"):
        jaxdet.read_dataset(tmp_path / "data.yaml")


def test_read_dataset_rejects_yolo_class_past_limit(tmp_path):
    (max_class_count,) = read_limits("YOLO classes")
    write_blank_image(tmp_path / "image.png")
    (tmp_path / "image.txt").write_text(f"{max_class_count} 0.5 0.5 0.5 0.5\n")
    with expect_limit_error(f"{max_class_count - 1:,}"):
        jaxdet.read_dataset(tmp_path, format="yolo")


def test_load_detector_rejects_config_past_size_limit(tmp_path):
    (max_bytes,) = read_limits("Model config")
    write_sparse_file(tmp_path / "config.json", max_bytes + 1)
    (tmp_path / "model.safetensors").touch()
    with expect_limit_error(f"{max_bytes >> 20:,} MiB"):
        jaxdet.load_detector(tmp_path)


def test_load_classifier_rejects_class_count_past_limit(tmp_path):
    (max_class_count,) = read_limits("Classifier classes")
    config = {"architecture": "resnet18", "num_classes": max_class_count + 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with expect_limit_error(f"{max_class_count:,}"):
        jaxdet.load_classifier(tmp_path)


@pytest.mark.parametrize(("index", "file_name"), [(0, "image.jpg"), (1, "image.webp")])
def test_save_picture_rejects_side_past_limit(tmp_path, index, file_name):
    max_side = read_limits("Side of a written image")[index]
    with expect_limit_error(f"{max_side:,}"):
        save_picture(tmp_path / file_name, np.zeros((1, max_side + 1, 3), np.uint8))


@pytest.mark.parametrize(
    ("quantity", "make_settings"),
    [
        ("Image size setting", lambda value: {"image_size": value}),
        ("Detections, proposals, regions or sampled anchors", lambda value: {"max_detections": value}),
        ("Detections, proposals, regions or sampled anchors", lambda value: {"proposals": value}),
        ("Detections, proposals, regions or sampled anchors", lambda value: {"regions": value}),
        ("Detections, proposals, regions or sampled anchors", lambda value: {"anchor_samples": value}),
        ("RPN candidates", lambda value: {"candidates": value}),
        ("Pooled size, or values in a list setting", lambda value: {"pooled_size": value}),
        ("Pooled size, or values in a list setting", lambda value: {"anchor_sizes": (32,) * value}),
        ("Stride setting", lambda value: {"strides": (value,)}),
    ],
)
def test_settings_accept_limit_and_reject_next_value(quantity, make_settings):
    maximum = read_limits(quantity)[0]
    FasterRCNN.Settings(**make_settings(maximum))
    with pytest.raises(jaxdet.InputError):
        FasterRCNN.Settings(**make_settings(maximum + 1))


def test_settings_reject_image_size_below_minimum():
    _, minimum = read_limits("Image size setting")
    FasterRCNN.Settings(image_size=minimum)
    with pytest.raises(jaxdet.InputError):
        FasterRCNN.Settings(image_size=minimum - 1)


def test_resized_shape_limits_long_side():
    (max_ratio,) = read_limits("Long side after resizing")
    _, width = FasterRCNN.Settings(image_size=800).resized_shape((100, 10_000))
    assert width == 800 * max_ratio


def test_coco_protocol_names_recall_after_detection_limit():
    (max_detections,) = read_limits("COCO protocol")
    boxes = np.float32([[0, 0, 4, 4]])
    dataset = jaxdet.Dataset.from_arrays([np.zeros((8, 8, 3), np.uint8)], [boxes], [[0]], ["cat"])
    detections = jaxdet.Detections(boxes, np.ones(1), np.zeros(1, int))
    summary = jaxdet.evaluation.evaluate_detections([detections], dataset).summary
    assert max(int(name[2:]) for name in summary if re.fullmatch(r"ar\d+", name)) == max_detections


def test_plot_curves_default_equals_class_limit():
    default = inspect.signature(plot_curves).parameters["max_classes"].default
    assert read_limits("Classes in a precision-recall plot") == [default]
