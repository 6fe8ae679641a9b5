"""`jaxdet demo`: runs the packaged model on a photograph, without downloading anything."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxdet.cli import window_search
from jaxdet.cli.options.output import OverwriteOption
from jaxdet.cli.output.console import escape_control_characters, stdout
from jaxdet.cli.output.files import OutputFiles, OutputSpec, create_output_directory
from jaxdet.cli.output.formatting import format_detection
from jaxdet.cli.output.recognition import is_encoded_by_jaxdet

if TYPE_CHECKING:
    import numpy as np

    from jaxdet.nn.classifiers.base import Classifier
    from jaxdet.structures import Detections

_WINDOW_FRACTION = 0.6  # the window's side, relative to the image's short side
_THRESHOLD = 0.5
_IMAGE_OUTPUT = OutputSpec("demo", is_encoded_by_jaxdet)


def run_demo(
    image_path: Annotated[
        Path | None, typer.Argument(metavar="[IMAGE]", help="Default: one of scikit-image's sample photographs.")
    ] = None,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for the output images.")
    ] = Path("jaxdet-demo"),
    overwrite: OverwriteOption = False,
) -> None:
    """Detect objects in a photograph, sweep a classifier over it, and write an image of each result. Works offline."""
    import jaxdet
    from jaxdet.cli.compilation_cache import create_cached_predictor
    from jaxdet.drawing import draw_boxes
    from jaxdet.store.packaged_classifier import load_packaged_classifier

    image_path = image_path or Path(str(files("skimage") / "data" / "motorcycle_left.png"))
    image = jaxdet.read_image(image_path)
    create_output_directory(output_directory)
    detection_path = output_directory / "detect.jpg"
    heatmap_path = output_directory / "sweep.jpg"
    outputs = OutputFiles([image_path], overwrite=overwrite)
    outputs.check_paths(_IMAGE_OUTPUT, [detection_path, heatmap_path])

    detector = jaxdet.load_detector()
    classes = detector.classes
    classifier = load_packaged_classifier(detector)
    predictor = create_cached_predictor(detector)
    with ThreadPoolExecutor(1) as executor:  # The detector and the sweep compile concurrently.
        pending_detections = executor.submit(predictor.detect, image, _THRESHOLD)
        windows, window_scores = _sweep_classifier(classifier, image)
        detections = pending_detections.result()

    annotated_image = draw_boxes(image, detections.boxes, detections.labels, detections.scores, classes=classes)
    outputs.write_image(_IMAGE_OUTPUT, detection_path, annotated_image)
    _print_detections(f"Faster R-CNN on {image_path.name}, drawn in {detection_path}:", detections, classes)
    if not len(detections.scores):
        stdout.print(f"  none of {', '.join(classes)}")

    top_label = window_scores.max(axis=0).argmax()
    top_scores = window_scores[:, [top_label]]
    top_names = [classes[top_label]]
    voted_detections = window_search.vote_detections(windows, top_scores)
    heatmap_image = window_search.render_heatmap(image, windows, top_scores, voted_detections, top_names)
    outputs.write_image(_IMAGE_OUTPUT, heatmap_path, heatmap_image)
    heading = f"A classifier swept over {len(windows):,} windows, its highest-scoring class drawn in {heatmap_path}:"
    _print_detections(heading, voted_detections, top_names)
    stdout.print("For other images: jaxdet detect IMAGE_OR_DIR --draw DIR")


def _sweep_classifier(classifier: Classifier, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `[N, 4]` windows in pixels of `image`, and their `[N, K]` class probabilities without background."""
    import jax
    import numpy as np

    import jaxdet
    from jaxdet.cli.compilation_cache import jit_with_trace_cache
    from jaxdet.detectors.inference.preprocessing import get_resized_shape
    from jaxdet.images.resizing import resize_image
    from jaxdet.numpy_boxes import scale_boxes

    def compute_probabilities(crop: jax.Array, classifier: Classifier) -> jax.Array:
        return jax.nn.softmax(classifier(crop))[:-1]

    window = classifier.window
    stride = window_search.get_default_stride(window)
    height, width = get_resized_shape(image.shape, round(window[0] / _WINDOW_FRACTION))
    resized_image = resize_image(image, (max(height, window[0]), max(width, window[1])))
    sweep_image = jaxdet.sweep(compute_probabilities, window=window, stride=stride, cover=True)
    [score_map] = jit_with_trace_cache(sweep_image, "demo")(resized_image, classifier)
    windows = jaxdet.window_boxes(resized_image.shape, window=window, stride=stride, cover=True).reshape(-1, 4)
    return scale_boxes(windows, resized_image.shape, image.shape), np.asarray(score_map).reshape(len(windows), -1)


def _print_detections(heading: str, detections: Detections, classes: Sequence[str]) -> None:
    stdout.print(escape_control_characters(heading))
    for box, score, label in zip(detections.boxes, detections.scores, detections.labels, strict=True):
        stdout.print(f"  {format_detection(box, score, label, classes)}")
