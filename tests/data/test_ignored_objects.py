import pytest

from jaxdet import DataWarning, read_dataset
from jaxdet.data import inspect_dataset
from jaxdet.training.pipeline.examples import load_examples
from tests.support.dataset_files import JPEG, make_coco, make_voc, make_voc_object, write_files

XYWH = (10, 20, 40, 40)
CROWD = {"iscrowd": 1}
COCO = make_coco(objects=[(1, 1, XYWH), (1, 1, (1, 1, 5, 5), CROWD), (1, 2, XYWH, CROWD)], categories={1: "a", 2: "b"})
VOC = make_voc("a.jpg", make_voc_object("a"), make_voc_object("b", extra="<difficult>1</difficult>"))


@pytest.mark.parametrize(("name", "content", "flag"), [("a.json", COCO, "iscrowd"), ("a.xml", VOC, "difficult")])
def test_inspection_and_training_report_class_with_only_ignored_objects(tmp_path, name, content, flag):
    write_files(tmp_path, {name: content, "a.jpg": JPEG})
    (problem,) = inspect_dataset(tmp_path).problems
    assert problem.detail == f"'b': 1 of 1 boxes are marked {flag}, in {tmp_path / name}"
    with pytest.warns(DataWarning, match=rf"set `iscrowd`.* to 0.*\(1\): 'b': 1 of 1 boxes are marked {flag}"):
        load_examples(read_dataset(tmp_path))
