"""The events that `train` passes to its `progress` callback."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxdet.detectors import Detector
from jaxdet.training.options import Options
from jaxdet.training.validation import Score


@dataclass(frozen=True)
class Plan:
    """The configuration of a run, sent once before the first step.

    Attributes:
        detector: The initial detector. Its `settings` hold the image size, the anchors and the capacities.
        options: The training options, with `batch_size` and `max_objects` resolved.
        canvas: The padded `(height, width)` of each image in a batch.
        images: The number of training images.
        validation: A description of the images that the validation score is computed on.
        step: The step that the run starts from.
        devices: The number of devices that each batch is sharded across.
        validation_images: The size of the validation set. A `Score` covers a sample of it, of size `Score.images`.
        shared_images: The number of validation images that are training images too.
        changed_settings: For a fine-tune, the old and the new value of each setting that differs from the source
            model's.
        suggested_settings: For a fine-tune, the values that would suit the data better than those that were kept to
            preserve the source model's detections.
    """

    detector: Detector
    options: Options
    canvas: tuple[int, int]
    images: int
    validation: str
    step: int
    devices: int
    validation_images: int = 0
    shared_images: int = 0
    changed_settings: Mapping[str, tuple[object, object]] = field(default_factory=dict)
    suggested_settings: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Status:
    """The progress of a run, sent after each step.

    Attributes:
        step: The number of completed steps.
        epoch: The number of completed passes over the training images.
        fraction: The completed fraction of the run.
        seconds_left: An estimate of the remaining wall time.
        losses: The loss terms of this step, by name.
        score: The validation score, if validation ran after this step.
    """

    step: int
    epoch: float
    fraction: float
    seconds_left: float
    losses: dict[str, float]
    score: Score | None = None
