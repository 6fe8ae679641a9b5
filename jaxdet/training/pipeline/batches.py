"""Shuffled, augmented batches of a fixed shape. A batch depends only on the seed and its step."""

import dataclasses
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple, Self, cast

import jax
import numpy as np

from jaxdet.detectors import Detector
from jaxdet.detectors.settings import RegionSettings, Settings
from jaxdet.errors import InputError
from jaxdet.evaluation.columns import get_class_names
from jaxdet.evaluation.interfaces import DatasetLike
from jaxdet.images.resizing import round_up_to_stride
from jaxdet.structures import Batch
from jaxdet.training import distributed
from jaxdet.training.options import Options
from jaxdet.training.pipeline.augmentation import MAX_SCALE, load_augmented_example
from jaxdet.training.pipeline.cache import ImageCache
from jaxdet.training.pipeline.examples import (
    TrainingExample,
    compute_dataset_statistics,
    load_examples,
    remap_labels,
)
from jaxdet.validation import as_count

_MAX_STEPS = 10**12  # Effectively infinite.
_UNCROPPED_IMAGE_QUANTILE = 0.7
_MIN_CROP_SIZE = 512
_CROP_TO_OBJECT_RATIO = 2.5


def make_batches(
    dataset: DatasetLike,
    detector: Detector,
    *,
    batch_size: int | None = None,
    seed: int = 0,
    start: int = 0,
    augment: bool = True,
    flip: bool = True,
    crop: tuple[int, int] | None = None,
    max_objects: int | None = None,
) -> Generator[Batch, None, None]:
    """Returns the infinite stream of batches that `train` uses: shuffled, resized, augmented, and all of one shape.

    This call decodes each image once, to report damaged ones. Threads then prefetch batches until the generator is
    closed or garbage-collected. With several processes, each gets its shard of every batch.

    Args:
        dataset: A dataset, as for `train`. Its classes are matched to the detector's by name.
        detector: The detector that determines the image size, the labels, and for R-CNN and Fast R-CNN the proposals.
            If its `white_level` is "auto", all uint16 images get the level that `settings_for` derives.
        batch_size: The number of images in a batch, over all processes. The default is two per device.
        seed: The seed of the image order and the augmentation.
        start: The index of the first batch, for resuming a run.
        augment: Whether to randomize each image's scale, position and colors.
        flip: Whether `augment` also flips half of the images horizontally.
        crop: The `(height, width)` that images are cropped or padded to. By default, most fit without cropping.
        max_objects: The number of rows that each image's objects are padded to. The default is the largest number of
            objects in an image.

    Example:
        >>> import jaxdet
        >>> from flax import nnx
        >>> data = jaxdet.Dataset.from_arrays([np.zeros((200, 300), np.uint8)], [[[0, 0, 40, 40]]], [[0]], ["cat"])
        >>> def build_detector(rngs):
        ...     backbone = jaxdet.nn.Backbone.small(rngs=rngs)
        ...     return jaxdet.detectors.FasterRCNN(backbone, ["cat"], image_size=64, rngs=rngs)
        >>> batch = next(make_batches(data, nnx.eval_shape(build_detector, nnx.Rngs(0)), batch_size=4))
        >>> batch.images.shape, batch.objects.boxes.shape
        ((4, 64, 96, 3), (4, 1, 4))
    """
    if not isinstance(detector, Detector):
        raise InputError(f"make_batches takes a dataset and then a detector, not a {type(detector).__name__}")
    start = as_count(start, "start", minimum=0)
    options = Options(batch_size=batch_size, seed=seed, augment=augment, flip=flip, crop=crop, max_objects=max_objects)
    if jax.process_count() > 1 and batch_size:
        distributed.create_batch_mesh(batch_size)  # Rejects a size that cannot be sharded across the processes.
    examples = load_examples(dataset)
    pipeline = InputPipeline.from_examples(examples, get_class_names(dataset, "dataset"), detector, options)
    return pipeline.iterate_batches(start)


class InputPipeline(NamedTuple):
    """The source of a detector's training batches.

    Attributes:
        examples: The training examples, with labels that index the detector's classes.
        detector: The detector that determines the image size and the proposals.
        options: The training options, with `batch_size` and `max_objects` resolved.
        padded_shape: The `(height, width)` of each image in a batch.
    """

    examples: list[TrainingExample]
    detector: Detector
    options: Options
    padded_shape: tuple[int, int]

    @classmethod
    def from_examples(
        cls, examples: Sequence[TrainingExample], classes: Sequence[str], detector: Detector, options: Options
    ) -> Self:
        """Creates the pipeline for `examples`, whose labels index `classes`."""
        default_shape = _derive_padded_shape(examples, detector.settings)
        largest_example = max(examples, key=lambda example: len(example.boxes))
        max_object_count = len(largest_example.boxes)
        if options.max_objects and options.max_objects < max_object_count:
            raise InputError(
                f"max_objects is {options.max_objects}, but {largest_example.name} has {max_object_count} objects"
            )
        options = dataclasses.replace(
            options,
            batch_size=options.batch_size or distributed.get_default_batch_size(),
            max_objects=options.max_objects or max_object_count,
        )
        return cls(remap_labels(examples, classes, detector.classes), detector, options, options.crop or default_shape)

    @property
    def batch_size(self) -> int:
        """The number of images in a batch, over all processes."""
        assert self.options.batch_size
        return self.options.batch_size

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in one pass over the examples."""
        return math.ceil(len(self.examples) / self.batch_size)

    def iterate_batches(self, first_step: int) -> Generator[Batch, None, None]:
        """Yields this process's shard of each batch from `first_step` on, prefetched in threads."""
        import grain

        seed = self.options.seed
        needs_proposals = type(self.detector).propose is not Detector.propose
        proposal_capacity = cast(RegionSettings, self.detector.settings).proposals if needs_proposals else None
        shuffled_indices = grain.MapDataset.range(len(self.examples)).shuffle(seed).repeat()
        local_indices = distributed.get_local_batch_indices(self.batch_size)

        def load_example(position: int) -> Batch:
            rng = np.random.default_rng([seed, position])
            index = shuffled_indices[position]
            return load_augmented_example(cache, index, self.padded_shape, self.options, proposal_capacity, rng)

        def load_batch(step: int) -> Batch:
            examples = [load_example(step * self.batch_size + index) for index in local_indices]
            return jax.tree.map(lambda *leaves: np.stack(leaves), *examples)

        thread_count = 2 * jax.local_device_count()
        read_options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=thread_count + 2)
        batches = grain.MapDataset.range(first_step, _MAX_STEPS).map(load_batch).to_iter_dataset(read_options)
        cache = ImageCache(self.examples, self.detector, max_scale=MAX_SCALE)
        with closing(cache), closing(iter(batches)) as batch_iterator:
            yield from batch_iterator


def _derive_padded_shape(examples: Sequence[TrainingExample], settings: Settings) -> tuple[int, int]:
    """Returns a `(height, width)` that fits most resized images, or a smaller crop if all objects are small."""
    statistics = compute_dataset_statistics(examples, settings.image_size, getattr(settings, "max_size", None))
    resized_shapes = [settings.resized_shape(example.shape) for example in examples]
    typical_shape = np.quantile(resized_shapes, _UNCROPPED_IMAGE_QUANTILE, axis=0, method="lower")
    sufficient_crop_size = max(_MIN_CROP_SIZE, _CROP_TO_OBJECT_RATIO * statistics.size(0.98))
    height, width = np.minimum(typical_shape, sufficient_crop_size)
    return round_up_to_stride(height), round_up_to_stride(width)
