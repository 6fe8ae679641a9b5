import numpy as np
import pytest

from jaxdet import DataWarning, InputError, read_dataset
from jaxdet.data import list_splits
from tests.support.dataset_files import (
    BOX,
    JPEG,
    encode_image,
    get_objects_by_image,
    make_voc,
    make_voc_bndbox,
    make_voc_object,
    write_files,
)


def read_single_example(directory, *objects, size=(100, 80)):
    write_files(directory, {"a.xml": make_voc("a.jpg", *objects, size=size), "a.jpg": JPEG})
    return read_dataset(directory)[0]


def make_rotated_object(angle):
    attribute = f"<attribute><name>rotation</name><value>{angle}</value></attribute>"
    return make_voc_object(box=(31, 31, 70, 50), extra=f"<attributes>{attribute}</attributes>")


@pytest.fixture
def devkit(tmp_path):
    """A directory that contains `VOCdevkit/VOC2007`, with masks, per-class lists and layout lists."""
    files = {
        "SegmentationClass/a.png": encode_image(format="PNG"),
        "ImageSets/Main/train.txt": "a\n",
        "ImageSets/Main/val.txt": "b\r\n\r\n",
        "ImageSets/Main/trainval.txt": "a\nb",
        "ImageSets/Main/cat_val.txt": "b  1\n",
        "ImageSets/Main/cat_train.txt": "a -1\n",
        "ImageSets/Layout/val.txt": "a 1",
    }
    for stem, class_name in {"a": "dog", "b": "cat", "c": "cow"}.items():
        files[f"Annotations/{stem}.xml"] = make_voc(f"{stem}.jpg", make_voc_object(class_name))
        files[f"JPEGImages/{stem}.jpg"] = JPEG
    write_files(tmp_path / "VOCdevkit" / "VOC2007", files)
    return tmp_path


@pytest.fixture
def roboflow_export(tmp_path):
    """A dataset with one directory per split, and an `a.jpg` in each."""
    files = {
        "train/a.xml": make_voc("a.jpg", make_voc_object("dog")),
        "train/a.jpg": JPEG,
        "valid/a.xml": make_voc("a.jpg", make_voc_object("cat")),
        "valid/a.jpg": JPEG,
        "README.roboflow.txt": "Exported",
    }
    return write_files(tmp_path, files)


@pytest.fixture
def partially_annotated(tmp_path):
    """A dataset in which `b.jpg` has no XML file."""
    files = {"Annotations/a.xml": make_voc("a.jpg", make_voc_object()), "images/a.jpg": JPEG, "images/b.jpg": JPEG}
    return write_files(tmp_path, files)


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ((11, 45.7, 50, 60), [10, 44.7, 50, 60]),
        ((1, 1, 100, 80), [0, 0, 100, 80]),
        ((0, 0, 30, 30), [0, 0, 30, 30]),
        ((" 11\n", "2.1e1", "+50", "60.0"), BOX),
    ],
)
def test_voc_converts_one_based_coordinates_without_rounding(tmp_path, box, expected):
    example = read_single_example(tmp_path, make_voc_object(box=box))
    np.testing.assert_array_equal(example.boxes, np.float32([expected]))
    assert example.boxes.dtype == np.float32
    assert example.labels.dtype == np.int32
    assert example.difficult.tolist() == [False]


def test_voc_ignores_object_parts(tmp_path):
    children = f"<part><name>head</name>{make_voc_bndbox((20, 20, 30, 30))}</part><difficult>1</difficult>"
    example = read_single_example(tmp_path, make_voc_object("person", extra=children))
    assert example.boxes.tolist() == [BOX]
    assert example.difficult.tolist() == [True]


@pytest.mark.parametrize("size", [(0, 0), (200, 160)])
def test_voc_replaces_wrong_declared_size(tmp_path, size):
    with pytest.warns(DataWarning, match=rf"\(1\): .*a\.xml: declares {size[0]}x{size[1]}, but a\.jpg is 100x80"):
        example = read_single_example(tmp_path, make_voc_object(), size=size)
    assert example.size == (80, 100)
    assert example.boxes.tolist() == [BOX]


def test_voc_reads_and_reports_jpeg_with_png_suffix(tmp_path):
    write_files(tmp_path, {"a.xml": make_voc("a.png", make_voc_object(), size=None), "a.png": JPEG})
    with pytest.warns(DataWarning, match=r"a\.png: JPEG"):
        dataset = read_dataset(tmp_path)
    assert dataset[0].read_image().shape == (80, 100, 3)


def test_voc_encloses_cvat_rotated_boxes(tmp_path):
    with pytest.warns(DataWarning, match=r"Rotated.*\(2\)"):
        example = read_single_example(tmp_path, *map(make_rotated_object, (0.0, 90, 45)))
    half_side = 30 / np.sqrt(2)
    expected = [[30, 30, 70, 50], [40, 20, 60, 60], [50 - half_side, 40 - half_side, 50 + half_side, 40 + half_side]]
    np.testing.assert_allclose(example.boxes, expected, atol=1e-4)


@pytest.mark.parametrize("relative_path", ["", "VOCdevkit/VOC2007", "VOCdevkit/VOC2007/Annotations"])
def test_voc_reads_devkit_layout(devkit, relative_path):
    path = devkit / relative_path
    assert list_splits(path) == ("train", "val", "trainval")
    assert len(read_dataset(path)) == 3
    validation = read_dataset(path, "validation")
    assert get_objects_by_image(validation) == {"b.jpg": [("cat", *BOX)]}
    assert validation.classes == ("cat", "cow", "dog")


def test_voc_unknown_split_error_lists_splits(devkit):
    with pytest.raises(InputError, match="no split 'test'; its splits are train, val, trainval"):
        read_dataset(devkit, "test")


def test_voc_reads_cvat_layout_with_subdirectories_and_label_map(tmp_path):
    files = {
        "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndog:1,2,3::\na:b:4,5,6::\ncat:7,8,9::\n",
        "ImageSets/Main/default.txt": "day 1/x\nday 2/x\n",
        "Annotations/day 1/x.xml": make_voc("day 1/x.jpg", make_voc_object("cat")),
        "Annotations/day 2/x.xml": make_voc("day 2/x.jpg"),
        "JPEGImages/day 1/x.jpg": JPEG,
        "JPEGImages/day 2/x.jpg": JPEG,
    }
    write_files(tmp_path, files)
    dataset = read_dataset(tmp_path, "default")
    assert dataset.classes == ("dog", "a:b", "cat")
    assert [example.path.parent.name for example in dataset] == ["day 1", "day 2"]
    assert [example.labels.tolist() for example in dataset] == [[2], []]


def test_voc_resolves_repeated_image_name_by_split(roboflow_export):
    (example,) = read_dataset(roboflow_export, "val")
    assert example.path == roboflow_export / "valid/a.jpg"
    assert example.labels.tolist() == [0]


def test_voc_does_not_substitute_image_from_another_split(roboflow_export):
    (roboflow_export / "valid/a.jpg").rename(roboflow_export / "valid/other.jpg")
    with pytest.raises(InputError, match="Missing images"):
        read_dataset(roboflow_export, "val")


def test_voc_matches_renamed_files_by_stem(tmp_path):
    files = {
        "1.xml": make_voc("2.jpg", make_voc_object("cat")),
        "2.xml": make_voc("IMG_7.jpg", make_voc_object("dog")),
        "1.jpg": JPEG,
        "2.jpg": JPEG,
    }
    write_files(tmp_path, files)
    with pytest.warns(DataWarning, match=r"<filename>.*\(2\)"):
        dataset = read_dataset(tmp_path)
    assert get_objects_by_image(dataset) == {"1.jpg": [("cat", *BOX)], "2.jpg": [("dog", *BOX)]}


def test_voc_skips_unlisted_image_without_xml(partially_annotated):
    with pytest.warns(DataWarning, match=r"skipped \(1\): .*b\.jpg"):
        dataset = read_dataset(partially_annotated)
    assert len(dataset) == 1


def test_voc_reads_listed_image_without_xml_as_background(partially_annotated):
    write_files(partially_annotated, {"ImageSets/Main/train.txt": "a\nb\n"})
    with pytest.warns(DataWarning, match=r"background \(1\): .*train\.txt: b"):
        dataset = read_dataset(partially_annotated)
    assert get_objects_by_image(dataset) == {"a.jpg": [("cat", *BOX)], "b.jpg": []}


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (
            make_voc("a.jpg", make_voc_object(), make_voc_object(box=(1, "4,500", 9, 9))),
            r"a\.xml, object 2: <ymin> is '4,500', not a",
        ),
        (make_voc("a.jpg", make_voc_object(box=(1, "nan", 9, 9))), "not a number"),
        (make_voc("a.jpg", make_voc_object(box=(1, "", 9, 9))), "<ymin> is missing"),
        (make_voc("a.jpg", make_voc_object("")), "object 1: has no <name>"),
        (make_voc("a.jpg", make_voc_object())[:-20], r"a\.xml: unreadable XML: .*line 4"),
        ("", r"a\.xml: unreadable XML"),
        ("<annotations><image name='a.jpg'/></annotations>", "CVAT's native XML"),
    ],
)
def test_voc_errors_name_file_and_position(tmp_path, xml, message):
    write_files(tmp_path, {"a.xml": xml, "a.jpg": JPEG})
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-16", "iso-8859-1"])
def test_voc_uses_declared_encoding(tmp_path, encoding):
    declaration = f'<?xml version="1.0" encoding="{encoding}"?>\n'
    xml = declaration + make_voc("a.jpg", make_voc_object("café &amp; thé"))
    write_files(tmp_path, {"a.xml": xml.encode(encoding), "a.jpg": JPEG})
    assert read_dataset(tmp_path).classes == ("café & thé",)


def test_voc_encloses_rolabelimg_box(tmp_path):
    robndbox = "<robndbox><cx>50</cx><cy>40</cy><w>40</w><h>10</h><angle>1.5708</angle></robndbox>"
    with pytest.warns(DataWarning, match=r"Rotated.*\(1\)"):
        example = read_single_example(tmp_path, f"<object><name>cat</name>{robndbox}</object>")
    np.testing.assert_allclose(example.boxes, [[45, 20, 55, 60]], atol=1e-3)


@pytest.mark.parametrize(("second_name", "expected_labels"), [("", [0, 0]), ("<name>dog</name>", [0, 1])])
def test_voc_keeps_and_reports_several_boxes_of_one_object(tmp_path, second_name, expected_labels):
    with pytest.warns(DataWarning, match=r"several boxes.*a\.xml, object 1"):
        example = read_single_example(tmp_path, make_voc_object(extra=make_voc_bndbox((1, 1, 9, 9)) + second_name))
    assert example.boxes.tolist() == [[0, 0, 9, 9], BOX]
    assert example.labels.tolist() == expected_labels


def test_voc_reads_objects_at_any_depth(tmp_path):
    example = read_single_example(tmp_path, make_voc_object(), f"<objects>{make_voc_object('dog')}</objects>")
    assert example.labels.tolist() == [0, 1]
