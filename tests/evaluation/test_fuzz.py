"""Mutated results files either evaluate or raise an `InputError` that names the file."""

import json

import pytest

import jaxdet
from jaxdet.evaluation import evaluate_detections
from tests.support.dataset_files import make_coco, write_files
from tests.support.fuzzing import fuzz_reader, mutate_text

ANNOTATIONS = make_coco(["a.jpg", "12.jpg"], [(1, 1, (10, 20, 40, 40)), (2, 2, (1, 2, 30, 40))], {1: "cat", 2: "dog"})
ROWS = [annotation | {"score": 0.5} for annotation in ANNOTATIONS["annotations"]]
RESULTS_BY_LAYOUT = {
    "coco-results": [ROWS[0], ROWS[1] | {"category_name": "dog"}],
    "coco-dataset": ANNOTATIONS | {"annotations": ROWS},
    "detect-command": [{"image": "photos/a.jpg", "label": "cat", "score": 0.5, "box": [10, 20, 50, 60]}] * 2,
}


@pytest.mark.parametrize("layout", RESULTS_BY_LAYOUT)
def test_evaluate_detections_handles_mutated_results_file(tmp_path, layout):
    results_text = json.dumps(RESULTS_BY_LAYOUT[layout], indent=1)
    write_files(tmp_path, {"annotations.json": ANNOTATIONS, "results.json": results_text})
    dataset = jaxdet.read_dataset(tmp_path / "annotations.json", require_images=False)

    def evaluate_results():
        assert 0 <= evaluate_detections(tmp_path / "results.json", dataset).ap <= 1

    fuzz_reader(tmp_path / "results.json", evaluate_results, mutate_text, 100)
