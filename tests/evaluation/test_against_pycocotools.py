import json
import warnings

import numpy as np
import pytest
from PIL import Image

import jaxdet
from jaxdet.evaluation import evaluate_detections, matching, ranking


def run_pycocotools(annotations_path, results_path, max_detections=100):
    coco = pytest.importorskip("pycocotools.coco")
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    ground_truth = coco.COCO(str(annotations_path))
    evaluator = cocoeval.COCOeval(ground_truth, ground_truth.loadRes(str(results_path)), "bbox")
    evaluator.params.maxDets = [1, 10, max_detections]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator


def generate_random_case(seed):
    """Returns COCO annotations and results.

    The boxes lie on a coarse grid, so that IoUs, scores and areas tie, and equal the thresholds and area limits.
    """
    rng = np.random.default_rng(seed)
    cell_size = [16, 8, 3.2, 6.4, 0.01][seed % 5]
    cell_count = round(128 / cell_size)
    score_digits = 6 if seed % 2 else 1
    image_ids = rng.choice(10**6, rng.integers(1, 7), replace=False).tolist()
    category_ids = rng.choice(90, 3, replace=False).tolist()

    def sample_bbox(nearby_annotation):
        if nearby_annotation is None:
            cells = [*rng.integers(0, cell_count // 3, 2), *rng.integers(1, cell_count + 1, 2)]
            return [float(round(value * cell_size, 2)) for value in cells]
        offsets = rng.integers(0, cell_count // 8 + 1, 4) * rng.integers(0, 2, 4) * cell_size
        return [round(float(value), 2) for value in nearby_annotation["bbox"] + offsets]

    annotations = []
    results = []
    for image_id in image_ids:
        image_annotations = []
        min_object_count = int(image_id == image_ids[0])
        for _ in range(rng.integers(min_object_count, 14)):
            neighbor = rng.choice(image_annotations) if image_annotations and rng.random() < 0.4 else None
            bbox = sample_bbox(neighbor)
            image_annotations.append(
                {
                    "id": len(annotations) + len(image_annotations) + 1,
                    "image_id": image_id,
                    "category_id": neighbor["category_id"] if neighbor else int(rng.choice(category_ids[:2])),
                    "bbox": bbox,
                    "area": float(rng.choice([bbox[2] * bbox[3], bbox[2] * bbox[3] / 2, 32**2, 96**2])),
                    "iscrowd": int(bool(image_annotations) and rng.random() < 0.15),
                }
            )
        annotations += image_annotations
        for _ in range(rng.choice([1, 10, 40, 260])):
            target = rng.choice(image_annotations) if image_annotations and rng.random() < 0.7 else None
            results.append(
                {
                    "image_id": image_id,
                    "category_id": target["category_id"] if target else int(rng.choice(category_ids)),
                    "bbox": sample_bbox(target),
                    "score": round(rng.random(), score_digits),
                }
            )
    document = {
        "images": [{"id": id_, "file_name": f"{id_}.jpg", "width": 1000, "height": 1000} for id_ in image_ids],
        "categories": [{"id": id_, "name": f"class {id_}"} for id_ in category_ids],
        "annotations": rng.permutation(annotations).tolist(),
    }
    return document, rng.permutation(results).tolist()


def write_random_case(directory, seed):
    annotations_path = directory / "annotations.json"
    results_path = directory / "results.json"
    document, results = generate_random_case(seed)
    annotations_path.write_text(json.dumps(document))
    results_path.write_text(json.dumps(results))
    return annotations_path, results_path


def assert_metrics_match(metrics, evaluator):
    summary_values = [-1 if value is None else value for value in metrics.summary.values()]
    np.testing.assert_allclose(summary_values, evaluator.stats, rtol=0, atol=1e-12)
    for index, category_id in enumerate(evaluator.params.catIds):
        precision = evaluator.eval["precision"][:, :, index, 0, -1]
        class_metrics = metrics.classes[evaluator.cocoGt.cats[category_id]["name"]]
        if precision.max() < 0:
            assert class_metrics.ap is None
        else:
            assert class_metrics.ap == pytest.approx(precision.mean(), abs=1e-12)
            assert class_metrics.recall50 == evaluator.eval["recall"][0, index, 0, -1]
            np.testing.assert_allclose(class_metrics.curve, precision[0], rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore::jaxdet.DataWarning")
@pytest.mark.parametrize("seed", range(60))
def test_coco_metrics_match_with_ties_crowds_and_area_limits(tmp_path, monkeypatch, seed):
    if seed % 3 == 0:
        monkeypatch.setattr(matching, "_PAIRS_PER_CHUNK", 5)
        monkeypatch.setattr(ranking, "_DETECTIONS_PER_BATCH", 5)
    annotations_path, results_path = write_random_case(tmp_path, seed)
    metrics = evaluate_detections(results_path, jaxdet.read_dataset(annotations_path, require_images=False))
    assert_metrics_match(metrics, run_pycocotools(annotations_path, results_path))


@pytest.mark.filterwarnings("ignore::jaxdet.DataWarning")
@pytest.mark.parametrize("max_detections", [20, 300])
def test_coco_metrics_match_with_custom_max_detections(tmp_path, max_detections):
    annotations_path, results_path = write_random_case(tmp_path, 1)
    dataset = jaxdet.read_dataset(annotations_path, require_images=False)
    metrics = evaluate_detections(results_path, dataset, max_detections=max_detections)
    evaluator = run_pycocotools(annotations_path, results_path, max_detections)
    precision = evaluator.eval["precision"][..., 0, -1]
    evaluator.stats[0] = precision[precision > -1].mean()  # pycocotools reports -1 unless the limit is 100.
    assert_metrics_match(metrics, evaluator)
    assert f"ar{max_detections}" in metrics.summary


@pytest.mark.filterwarnings("ignore::jaxdet.DataWarning")
@pytest.mark.parametrize("require_images", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_coco_metrics_match_with_dropped_and_clipped_boxes(tmp_path, seed, require_images):
    annotations_path, results_path = write_random_case(tmp_path, seed)
    document = json.loads(annotations_path.read_text())
    for index, annotation in enumerate(document["annotations"][1::3]):
        bbox = annotation["bbox"]
        bbox[2 + index % 2] *= [0, 0, -1][index % 3]  # Make the width or the height zero or negative.
        if seed % 2:
            annotation["area"] = bbox[2] * bbox[3]
    annotations_path.write_text(json.dumps(document))
    for image in document["images"]:
        Image.new("L", (25, 25)).save(tmp_path / image["file_name"])  # Some boxes lie entirely outside this size.
    dataset = jaxdet.read_dataset(annotations_path, require_images=require_images)
    assert all((example.xywh[:, 2:] > 0).all() for example in dataset)
    assert_metrics_match(evaluate_detections(results_path, dataset), run_pycocotools(annotations_path, results_path))


def test_coco_metrics_match_published_results(shared_data):
    annotations_path = shared_data / "coco_eval/ground_truth.json"
    results_path = shared_data / "coco_eval/detections.json"
    metrics = evaluate_detections(results_path, jaxdet.read_dataset(annotations_path, require_images=False))
    published = [0.503647, 0.696973, 0.571667, 0.593252, 0.557991, 0.489363, 0.386813, 0.593680, 0.595353]
    assert list(metrics.summary.values())[:9] == pytest.approx(published, abs=1e-6)
    assert_metrics_match(metrics, run_pycocotools(annotations_path, results_path))
