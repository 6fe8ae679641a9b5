"""The time of each stage of the five methods, with each stage compiled and timed alone.

The detectors are those of method_comparison. Their shapes are fixed, so untrained heads do nearly the same work as
trained ones. Expected: the backbone takes most of R-CNN's time, and selective search most of Fast R-CNN's.
"""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jaxdet
from experiments.benchmarks.common.datasets import sample_dataset
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.tables import Column, Table
from experiments.benchmarks.common.timing import measure_median_seconds
from experiments.claims.voc_sample import IMAGE_SIZE, PreprocessedImage, build_detector, preprocess_example
from jaxdet.detectors import Detector
from jaxdet.structures import PyTree

# The detector method that ends each stage. Crops pass through the backbone and the head in one loop, as one stage.
STAGES = {
    "sliding-window": {"Backbone": "score_windows", "Post-processing": "predict"},
    "overfeat": {"Backbone": "image_features", "Heads": "score_windows", "Post-processing": "predict"},
    "rcnn": {"Backbone": "classify", "Post-processing": "predict"},
    "fast-rcnn": {"Backbone": "image_features", "Heads": "classify", "Post-processing": "predict"},
    "faster-rcnn": {
        "Backbone": "image_features",
        "Proposals": "select_proposals",
        "Heads": "score_regions",
        "Post-processing": "predict",
    },
}
STAGE_TITLES = ("Proposals", "Backbone", "Heads", "Post-processing", "`detect`")
TYPICAL_IMAGE_SIZE = (375, 500)


@jax.jit(static_argnums=0)
def run_stage(
    method_name: str,
    earlier_outputs: dict[str, PyTree],
    detector: Detector,
    image: jax.Array,
    proposals: jaxdet.Proposals | None,
    size: jax.Array,
) -> PyTree:
    """Returns the output of the method `method_name` within `predict`, given the outputs of earlier stages by name.

    The compiler removes all code that this output does not need, so the time is that of one stage.
    """
    detector = nnx.clone(detector)
    method = getattr(detector, method_name)
    outputs = []

    def record_output(*args: object, **kwargs: object) -> PyTree:
        outputs.append(method(*args, **kwargs))
        return outputs[-1]

    for earlier_name, earlier_output in earlier_outputs.items():
        setattr(detector, earlier_name, lambda *_, output=earlier_output, **__: output)
    setattr(detector, method_name, record_output)
    detector.predict(image, proposals, size=size)
    (output,) = outputs
    return output


def bind_stages(detector: Detector, image: PreprocessedImage) -> dict[str, Callable[[], object]]:
    """Returns a warmed-up call for each stage and for `detect`, and checks the stages' result against `detect`'s."""
    run_detect = functools.partial(detector.detect, image.resized, threshold=0)
    functions: dict[str, Callable[[], object]] = {"`detect`": run_detect}
    proposals = None
    proposal_boxes = detector.propose(image.resized)
    if proposal_boxes is not None:
        functions["Proposals"] = functools.partial(detector.propose, image.resized)
        proposals = jaxdet.Proposals.padded(proposal_boxes, detector.settings.proposals)
    inputs = jax.device_put((image.padded, proposals, image.size))
    outputs: dict[str, PyTree] = {}
    for title, method_name in STAGES[detector.method].items():
        functions[title] = functools.partial(run_stage, method_name, dict(outputs), detector, *inputs)
        outputs[method_name] = functions[title]()
    expected_scores = run_detect().scores[:10]
    np.testing.assert_allclose(outputs["predict"].scores[: len(expected_scores)], expected_scores, atol=1e-3)
    return functions


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--voc", type=Path, required=True, help="directory of PASCAL VOC 2007")
    parser.add_argument("--models", type=Path, help="directory of method_comparison's models (default: untrained)")
    parser.add_argument("--methods", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--images", type=int, default=2, help="number of images")
    arguments = parser.parse_args()
    train_split = jaxdet.read_dataset(arguments.voc, "train")
    typical = train_split.select(i for i, example in enumerate(train_split) if example.size == TYPICAL_IMAGE_SIZE)
    examples = sample_dataset(typical, 1 if arguments.quick else arguments.images)
    images = [preprocess_example(example, IMAGE_SIZE) for example in examples]

    functions: dict[tuple[str, str, int], Callable[[], object]] = {}
    for method in arguments.methods:
        if arguments.models:
            detector = jaxdet.load_detector(arguments.models / method)
        else:
            detector = build_detector(method, train_split, small_backbone=arguments.quick)
        for index, image in enumerate(images):
            functions |= {(method, title, index): call for title, call in bind_stages(detector, image).items()}
    seconds = measure_median_seconds(functions, round_count=1 if arguments.quick else 3)

    table = Table(
        section="claims",
        title="Each method removes a bottleneck",
        method=(
            f"Milliseconds per 384x288 image, with MobileNetV3 and {'trained' if arguments.models else 'untrained'} "
            "heads. Each stage is compiled and timed alone. The backbone includes the neck and any warping. "
            "`sliding-window` and `rcnn` (512 proposals) run backbone and heads together on crops of 64 pixels."
        ),
        columns=[Column("Method"), *map(Column, STAGE_TITLES)],
    )
    for method in arguments.methods:
        milliseconds = {}
        for title in STAGE_TITLES:
            if (method, title, 0) in seconds:
                milliseconds[title] = 1e3 * statistics.fmean(seconds[method, title, i] for i in range(len(images)))
        table.add_row(f"`{method}`", *map(milliseconds.get, STAGE_TITLES))
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
