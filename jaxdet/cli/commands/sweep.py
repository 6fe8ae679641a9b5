"""`jaxdet sweep`: locates a classifier's classes in an image with sliding windows."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from jaxdet.cli import window_search
from jaxdet.cli.options.model import get_model_paths
from jaxdet.cli.options.output import OverwriteOption
from jaxdet.cli.output.console import escape_control_characters, stderr, stdout
from jaxdet.cli.output.files import OutputFiles, OutputSpec
from jaxdet.cli.output.formatting import build_json_records, format_detection
from jaxdet.cli.output.json_encoding import encode_json
from jaxdet.cli.output.recognition import is_detection_list, is_drawing_on

_JSON_OUTPUT = OutputSpec("sweep --json", is_detection_list)


def sweep_classifier(
    image_path: Annotated[
        Path, typer.Argument(metavar="IMAGE", help="An image file. A TIFF, .npy file or Zarr array may have any size.")
    ],
    labels: Annotated[
        list[str], typer.Option("--label", metavar="NAME", help="A class name or index. May be repeated.")
    ],
    classifier_name: Annotated[
        str,
        typer.Option("--classifier", metavar="NAME", help="A timm model on the Hugging Face Hub, or its directory."),
    ] = "timm/resnet18.tv_in1k",
    window_sizes: Annotated[
        list[int] | None,
        typer.Option(
            "--window",
            metavar="N",
            min=1,
            help="The window height in pixels of the image. May be repeated. "
            "Default: up to three heights derived from the image size.",
        ),
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="The step between windows, in pixels of the classifier's input. Default: 32 for an input of 224.",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="T",
            min=0,
            max=1,
            help="The minimum score of a box. By default, each label keeps its best box, "
            "and the boxes that reach both 0.05 and a fifth of its score.",
        ),
    ] = None,
    max_boxes: Annotated[
        int, typer.Option(metavar="N", min=1, max=10_000, help="The maximum number of boxes per label.")
    ] = window_search.DEFAULT_MAX_BOXES,
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Write an image with the heatmap and the boxes.")
    ] = None,
    json_path: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the boxes as JSON.")] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Locate a classifier's classes in an image.

    Scores every window at several sizes, merges overlapping windows by box voting, and lists the boxes, best first.
    A large image is read and swept in tiles.
    """
    import jaxdet
    from jaxdet.cli.compilation_cache import cache_compilations
    from jaxdet.drawing.image_files import get_image_format

    if output_path:
        get_image_format(output_path)  # Rejects an unsupported suffix before the sweep.
    image = jaxdet.open_image(image_path)
    image_output = OutputSpec("sweep --out", partial(is_drawing_on, image))
    outputs = OutputFiles([image_path, *get_model_paths(classifier_name)], overwrite=overwrite)
    outputs.check_paths(image_output, [output_path])
    outputs.check_paths(_JSON_OUTPUT, [json_path])
    cache_compilations()
    classifier = jaxdet.load_classifier(classifier_name)
    if window_sizes:
        window_sizes = sorted(set(window_sizes), reverse=True)
    else:
        window_sizes = window_search.get_default_window_sizes(image.shape[:2], classifier.window)
    stride = stride or window_search.get_default_stride(classifier.window)
    window_search.check_sweep_limits(image.shape[:2], classifier.window, stride, window_sizes)
    label_names, membership = window_search.resolve_labels(classifier, labels)

    windows, scores = window_search.score_windows(image, classifier, membership, stride, window_sizes)
    detections = window_search.vote_detections(windows, scores, threshold, max_boxes)
    for box, score, label in zip(detections.boxes, detections.scores, detections.labels, strict=True):
        stdout.print(format_detection(box, score, label, label_names))
    min_score = window_search.MIN_DEFAULT_SCORE if threshold is None else threshold
    for label, name in enumerate(label_names):
        label_scores = detections.scores[detections.labels == label]
        if not (label_scores >= min_score).any():
            message = f"No box for {name!r} scores at least {min_score}. For small objects, try a smaller --window."
            stderr.print(escape_control_characters(message))
    if json_path:
        records = build_json_records(image_path, detections, label_names)
        outputs.write_file(_JSON_OUTPUT, json_path, encode_json(records))
    if output_path:
        heatmap_image = window_search.render_heatmap(image, windows, scores, detections, label_names)
        outputs.write_image(image_output, output_path, heatmap_image)
