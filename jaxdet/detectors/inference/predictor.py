"""Running a detector's `predict` on host images, one at a time or in batches that are sharded across devices."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdet.detectors.inference.preprocessing import PreprocessedImage, preprocess_image
from jaxdet.detectors.inference.protocols import DetectionModel, InferenceSettings
from jaxdet.devices import bind_jax_context, get_default_devices
from jaxdet.errors import InputError
from jaxdet.images.conversion import ImageLike, copy_image, is_single_image
from jaxdet.kernels.cpu.workspace import call_with_workspace
from jaxdet.numpy_boxes import scale_boxes
from jaxdet.prefetch import map_with_prefetch
from jaxdet.structures import Detections, Predictions
from jaxdet.validation import check_argument, is_number_between

type PredictFunction = Callable[[DetectionModel, PreprocessedImage], Predictions]

_BATCH_AXIS = "images"
_WORKER_COUNT = 2  # one thread preprocesses while the other waits for the device
_BATCHES_PER_GROUP = 4  # images are bucketed by shape within a group, so a larger group has fewer partial batches


class Predictor:
    """Preprocesses images, runs a detector's compiled `predict` on them, and postprocesses the results.

    A predictor holds a reference to the detector and reads its weights on every call of `detect` or `detect_many`.
    It can replace the detector in `jaxdet.evaluate` and `jaxdet.detect_tiled`.

    Args:
        detector: The detector to run.
        batch_size: The number of images per call in `detect_many`, a multiple of the number of devices. Defaults to
            one per device.
        devices: The devices that batches are sharded across. Single images run on the first, unless the weights are
            committed to another device. Defaults to all local devices, or to the one that `jax.default_device` selects.
        compile_function: Replaces `jax.jit` for single images, and is called once. Its result must be traceable.
            Batches of several images always use `jax.jit`.
    """

    def __init__(
        self,
        detector: DetectionModel,
        *,
        batch_size: int | None = None,
        devices: Sequence[jax.Device] | None = None,
        compile_function: Callable[[PredictFunction], PredictFunction] | None = None,
    ) -> None:
        self.detector = detector
        self.devices = get_default_devices() if devices is None else list(devices)
        if not self.devices:
            raise InputError("devices must contain at least one device")
        self.batch_size = _validate_batch_size(batch_size, len(self.devices))
        self._uses_default_devices = devices is None
        self._predict = _predict_image_jitted if compile_function is None else compile_function(_predict_image)

    @property
    def classes(self) -> tuple[str, ...]:
        """The detector's class names."""
        return self.detector.classes

    @property
    def settings(self) -> InferenceSettings:
        """The detector's settings."""
        return self.detector.settings

    def detect(self, image: ImageLike, threshold: float = 0.5) -> Detections:
        """Returns the detections in `image` with a score of at least `threshold`. See `Detector.detect`."""
        validate_threshold(threshold)
        inputs = preprocess_image(self.detector, image)
        # The default device is part of `jit`'s cache key, so setting it needlessly would cause a recompilation.
        with contextlib.nullcontext() if self._uses_default_devices else jax.default_device(self.devices[0]):
            predictions = self._run_prediction(inputs)
        return _postprocess_predictions(predictions, inputs, threshold)

    def detect_many(self, images: Iterable[ImageLike], threshold: float = 0.5) -> Iterator[Detections]:
        """Yields the detections of each image, in order. See `Detector.detect_many`."""
        if self.batch_size == 1:
            return detect_concurrently(self.detect, images, threshold)
        validate_threshold(threshold)
        mesh = Mesh(np.array(self.devices), (_BATCH_AXIS,))
        replicated_detector = jax.device_put(self.detector, NamedSharding(mesh, P()))
        detect_group = functools.partial(self._detect_group, mesh, replicated_detector, threshold)
        groups = itertools.batched(_iterate_image_copies(images), _BATCHES_PER_GROUP * self.batch_size)
        group_results = map_with_prefetch(bind_jax_context(detect_group), groups, worker_count=_WORKER_COUNT)
        return itertools.chain.from_iterable(group_results)

    def _run_prediction(self, inputs: PreprocessedImage) -> Predictions:
        """Runs `predict` on one image. On CPU, large activations go into buffers that are reused between calls."""
        buffer_sizes = self.settings.workspace(inputs.pixels.shape)
        if buffer_sizes and self.devices[0].platform == "cpu":
            return call_with_workspace(buffer_sizes, self._predict, self.detector, inputs)
        return self._predict(self.detector, inputs)

    def _detect_group(
        self, mesh: Mesh, replicated_detector: DetectionModel, threshold: float, images: Sequence[ImageLike]
    ) -> list[Detections]:
        """Returns the detections of `images` in order, batching the images that share a bucket shape."""
        inputs = [preprocess_image(self.detector, image) for image in images]
        indices_by_bucket = collections.defaultdict[tuple[int, ...], list[int]](list)
        for index, image_inputs in enumerate(inputs):
            indices_by_bucket[image_inputs.pixels.shape].append(index)

        detections_by_index = {}
        for bucket_indices in indices_by_bucket.values():
            for batch_indices in itertools.batched(bucket_indices, self.batch_size):
                batch = _stack_inputs([inputs[index] for index in batch_indices], self.batch_size)
                batch_predictions = jax.device_get(_predict_batch(mesh, replicated_detector, batch))
                for row, index in enumerate(batch_indices):
                    predictions = Predictions(*(field[row] for field in batch_predictions))
                    detections_by_index[index] = _postprocess_predictions(predictions, inputs[index], threshold)
        return [detections_by_index[index] for index in range(len(images))]


def detect_concurrently(
    detect: Callable[[ImageLike, float], Detections], images: Iterable[ImageLike], threshold: float
) -> Iterator[Detections]:
    """Yields `detect(image, threshold)` for each image, in order, computing two images at a time."""
    validate_threshold(threshold)
    detect_image = bind_jax_context(lambda image: detect(image, threshold))
    return map_with_prefetch(detect_image, _iterate_image_copies(images), worker_count=_WORKER_COUNT)


def validate_threshold(threshold: float) -> None:
    """Raises `InputError` unless `threshold` is in [0, 1]."""
    check_argument(is_number_between(threshold, 0, 1), "threshold", threshold, "between 0 and 1")


def _iterate_image_copies(images: Iterable[ImageLike]) -> Iterator[ImageLike]:
    """Copies each image before it requests the next one, since a video reader may refill one buffer."""
    if is_single_image(images):
        description = f"an image of shape {tuple(images.shape)}" if hasattr(images, "shape") else repr(images)
        raise InputError(f"detect_many takes an iterable of images, not {description}; for one image, use detect")
    # The elements of these containers all exist at the same time, so none overwrites another.
    return iter(images) if type(images) in (list, tuple, np.ndarray) else map(copy_image, images)


def _validate_batch_size(batch_size: int | None, device_count: int) -> int:
    if batch_size is None:
        return device_count
    if not isinstance(batch_size, int | np.integer) or batch_size < 1 or batch_size % device_count:
        raise InputError(f"batch_size must be a multiple of the number of devices, {device_count}, not {batch_size!r}")
    return int(batch_size)


def _predict_image(detector: DetectionModel, inputs: PreprocessedImage) -> Predictions:
    return detector.predict(inputs.pixels, inputs.proposals, size=inputs.resized_size)


# Shared by all predictors, so that each detector structure and bucket shape is compiled once per process.
_predict_image_jitted: PredictFunction = jax.jit(_predict_image)


@jax.jit(static_argnums=0)
def _predict_batch(mesh: Mesh, detector: DetectionModel, batch: PreprocessedImage) -> Predictions:
    predict_shard = jax.vmap(_predict_image_jitted, in_axes=(None, 0))
    predict_sharded = jax.shard_map(
        predict_shard, mesh=mesh, in_specs=(P(), P(_BATCH_AXIS)), out_specs=P(_BATCH_AXIS), check_vma=False
    )
    return predict_sharded(detector, batch)


def _stack_inputs(inputs: Sequence[PreprocessedImage], batch_size: int) -> PreprocessedImage:
    """Stacks `inputs` along a new leading axis, repeating them to fill `batch_size` rows."""
    rows = itertools.islice(itertools.cycle(inputs), batch_size)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def _postprocess_predictions(predictions: Predictions, inputs: PreprocessedImage, threshold: float) -> Detections:
    """Drops padding and scores below `threshold`, and scales the boxes to the original image."""
    boxes, scores, labels, valid = jax.device_get(predictions)
    selected = valid & (scores >= threshold)
    boxes = scale_boxes(boxes[selected], tuple(inputs.resized_size.astype(int)), tuple(inputs.original_size))
    max_coordinates = np.tile(inputs.original_size[::-1], 2).astype(np.float32)
    return Detections(np.minimum(boxes, max_coordinates), scores[selected], labels[selected])
