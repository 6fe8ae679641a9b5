from jaxdet import read_dataset
from jaxdet.data import find_unreadable, inspect_dataset
from tests.support.dataset_files import JPEG, make_coco, make_voc, make_voc_object, write_files


def test_find_unreadable_reports_truncated_image(tmp_path):
    files = {"x.json": make_coco(["a.jpg", "truncated.jpg"]), "a.jpg": JPEG, "truncated.jpg": JPEG[:-100]}
    write_files(tmp_path, files)
    (problem,) = find_unreadable(read_dataset(tmp_path))
    assert problem.fatal
    assert "truncated.jpg" in problem.detail


def test_inspect_dataset_reports_valid_but_suspicious_annotations(tmp_path):
    files = {
        "Annotations/a.xml": make_voc("a.jpg", make_voc_object(), make_voc_object(), make_voc_object("Cat")),
        "JPEGImages/a.jpg": JPEG,
        "ImageSets/Main/train.txt": "a",
        "ImageSets/Main/test.txt": "a",
    }
    write_files(tmp_path, files)
    assert [problem.kind for problem in inspect_dataset(tmp_path).problems] == [
        "Repeated boxes, all kept",
        "Class names that differ only in case or spacing, not merged",
        "Images in both train and test",
    ]


def test_inspect_dataset_reports_duplicate_images_within_and_between_splits(tmp_path):
    files = {
        "train.json": make_coco(["a.jpg", "b.jpg", "c.jpg", "d.jpg"]),
        "val.json": make_coco(["e.jpg"]),
        **dict.fromkeys(["a.jpg", "b.jpg"], JPEG),
        **dict.fromkeys(["c.jpg", "e.jpg"], JPEG + b"1"),
        "d.jpg": JPEG + b"2",
    }
    write_files(tmp_path, files)
    assert inspect_dataset(tmp_path).problems == (
        ("Duplicate images, all kept", f"{tmp_path / 'a.jpg'}, {tmp_path / 'b.jpg'}", False),
        (
            "Duplicate images in train and val, which inflate scores",
            f"{tmp_path / 'c.jpg'}, {tmp_path / 'e.jpg'}",
            False,
        ),
    )


def test_inspect_dataset_replaces_lone_surrogate_in_class_name(tmp_path):
    write_files(tmp_path, {"data.yaml": r'names: ["\ud800", "\ud83d\udc08"]', "a.txt": "", "a.jpg": JPEG})
    assert inspect_dataset(tmp_path).classes == ("\ufffd", "\U0001f408")
