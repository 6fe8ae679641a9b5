"""Datasets give the same result when editors, spreadsheets or other operating systems have saved their files."""

import json
import re
import unicodedata

import pytest

from jaxdet import DataWarning, InputError, read_dataset
from tests.support.dataset_files import (
    BOX,
    JPEG,
    YOLO_ROW,
    get_objects_by_image,
    make_coco,
    make_voc,
    make_voc_object,
    write_files,
)


def decompose_accents(text):
    return unicodedata.normalize("NFD", text)


def make_coco_text(image_name):
    """Returns a COCO file whose keys come after the prefix that format detection reads first."""
    content = {"info": "long " * 900} | make_coco([image_name], categories={1: CLASS_NAME})
    return json.dumps(content, indent=1, ensure_ascii=False)


CLASS_NAME = "café noir"
IMAGES = {"images/train/é.jpg": JPEG, "images/val/b.jpg": JPEG}
YOLO_LABELS = {"labels/train/é.txt": f"0 {YOLO_ROW}\n", "labels/val/b.txt": f"0 {YOLO_ROW}\n"}
XML_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'
LAYOUTS = {
    "voc": {
        "Annotations/é.xml": XML_DECLARATION + make_voc("é.jpg", make_voc_object(CLASS_NAME)),
        "Annotations/b.xml": XML_DECLARATION + make_voc("b.jpg", make_voc_object(CLASS_NAME)),
        "ImageSets/Main/train.txt": "é\n",
        "ImageSets/Main/val.txt": "b\n",
        "labelmap.txt": f"background:0,0,0::\n{CLASS_NAME}:1,2,3::\n",
    },
    "coco": {"annotations/train.json": make_coco_text("é.jpg"), "annotations/val.json": make_coco_text("b.jpg")},
    "yaml": {**YOLO_LABELS, "data.yaml": f"train: images/train\nval: images/val\nnames:\n  0: {CLASS_NAME}\n"},
    "darknet": {
        **YOLO_LABELS,
        "train.txt": "images/train/é.jpg\n",
        "val.txt": "images/val/b.jpg\n",
        "obj.data": "train = train.txt\nvalid = val.txt\nnames = a.names\n",
        "a.names": CLASS_NAME,
    },
    "labelimg": {
        **YOLO_LABELS,
        "labels/train/classes.txt": f"{CLASS_NAME}\n",
        "labels/val/classes.txt": f"{CLASS_NAME}\n",
    },
}
TEXT_TRANSFORMS = {
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16be"),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r"),
    "empty rows": lambda text: text.replace("\n", " \n") + "\n \n\n",
    "decomposed": decompose_accents,
    "no-break space": lambda text: text.replace(CLASS_NAME, CLASS_NAME.replace(" ", "\xa0")),
}


def assert_expected_dataset(directory):
    dataset = read_dataset(directory)
    assert dataset.classes == (CLASS_NAME,)
    for split, expected_name in (("train", "é.jpg"), ("val", "b.jpg")):
        [(image_name, objects)] = get_objects_by_image(dataset.split(split)).items()
        assert decompose_accents(image_name).lower() == decompose_accents(expected_name)
        assert objects == [(CLASS_NAME, *BOX)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transform_name", TEXT_TRANSFORMS)
def test_read_dataset_accepts_text_encoding_variants(tmp_path, layout, transform_name):
    transform = TEXT_TRANSFORMS[transform_name]
    write_files(tmp_path, IMAGES | LAYOUTS[layout])
    for name, text in LAYOUTS[layout].items():
        write_files(tmp_path, {name: transform(text)})
        assert_expected_dataset(tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transform", [str.upper, str.lower, str.title, decompose_accents])
def test_read_dataset_ignores_case_and_unicode_form_of_paths(tmp_path, layout, transform):
    files = IMAGES | LAYOUTS[layout]
    write_files(tmp_path, {transform(name): content for name, content in files.items()})
    assert_expected_dataset(tmp_path)


@pytest.mark.parametrize(
    ("layout", "pattern", "transform"),
    [
        ("voc", r"</?\w+>", str.upper),
        ("voc", r"(?m)^\w$", '"{}";'.format),
        ("voc", r"(?<=>)\d+", "{},0".format),
        ("coco", r"(?<= )\d+", '"{}"'.format),
        ("coco", r"(?<= )\d+", "{}.0".format),
        ("yaml", r"(?m)^\w+:", str.title),
        ("darknet", r"(?m)^\w+ =", str.upper),
        ("darknet", r"(?m)^(images|café).*", "{};;".format),
        ("labelimg", r"café.*", '"{}",'.format),
        ("darknet", r"(?m)(?<== ).*|^images.*", '"{}"'.format),
    ],
)
def test_read_dataset_accepts_key_and_value_variants(tmp_path, layout, pattern, transform):
    files = {name: re.sub(pattern, lambda match: transform(match[0]), text) for name, text in LAYOUTS[layout].items()}
    assert files != LAYOUTS[layout]
    write_files(tmp_path, IMAGES | files)
    assert_expected_dataset(tmp_path)


@pytest.mark.parametrize(
    "row",
    [
        "0\t0.3\t0.5\t0.4\t0.5",
        "0,0.3,0.5,0.4,0.5,,\n,,,,,,",
        "0, 0.3, 0.5, 0.4, 0.5",
        "0 0,3 0,5 0,4 0,5",
        ";;;;\n0;0,3;0,5;0,4;0,5;",
        '"0","0.3","0.5","0.4","0.5"',
        "0.0;3E-01;.5;+0.4;0.50",
    ],
)
def test_yolo_accepts_spreadsheet_separators_and_decimal_commas(tmp_path, row):
    write_files(tmp_path, IMAGES | LAYOUTS["yaml"] | dict.fromkeys(YOLO_LABELS, row))
    assert_expected_dataset(tmp_path)


@pytest.mark.parametrize("row", ["0,,0.5,0.4,0.5,0.9", "0,0,3,0,5,0,4,0,5"])
def test_yolo_rejects_ambiguous_columns(tmp_path, row):
    write_files(tmp_path, IMAGES | LAYOUTS["yaml"] | {"labels/val/b.txt": row})
    with pytest.raises(InputError, match=r"b\.txt, line 1"):
        read_dataset(tmp_path)


def test_voc_accepts_rotation_with_decimal_comma(tmp_path):
    rotated_object = make_voc_object(box=(11, 31, 50, 50), extra="<rotation>90,000</rotation>")
    write_files(tmp_path, {"a.xml": make_voc("a.jpg", rotated_object), "a.jpg": JPEG})
    with pytest.warns(DataWarning, match="Rotated"):
        dataset = read_dataset(tmp_path)
    assert get_objects_by_image(dataset) == {"a.jpg": [("cat", 20, 20, 40, 60)]}


def test_coco_distinguishes_file_names_by_surrounding_spaces(tmp_path):
    names = [" a.jpg", "a.jpg", " b .jpg"]
    write_files(tmp_path, dict.fromkeys(names, JPEG) | {"a.json": make_coco(names)})
    assert [example.path.name for example in read_dataset(tmp_path / "a.json")] == names


def test_voc_matches_file_names_with_leading_space(tmp_path):
    write_files(tmp_path, {" b.xml": make_voc(" b.jpg", make_voc_object()), " b.jpg": JPEG, "train.txt": " b\n"})
    assert get_objects_by_image(read_dataset(tmp_path, "train")) == {" b.jpg": [("cat", *BOX)]}
