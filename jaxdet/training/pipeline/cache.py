"""An on-disk cache of the per-image inputs that are slow to compute."""

import math
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from jaxdet.detectors import Detector
from jaxdet.images.conversion import as_pixels
from jaxdet.images.resizing import resize_image
from jaxdet.training.pipeline.examples import TrainingExample, derive_white_level

_LOCK_COUNT = 64


class ImageCache:
    """Provides each example's pixels and proposals. Large images are decoded once, and proposals are computed once.

    Entries are stored in a temporary directory until `close`, so that memory does not grow with the number of images.

    Args:
        examples: The examples that indices refer to.
        detector: The detector whose image size, white level and `propose` method are used.
        max_scale: The largest factor by which augmentation enlarges an image beyond the detector's image size.
    """

    def __init__(self, examples: Sequence[TrainingExample], detector: Detector, *, max_scale: float) -> None:
        self.examples = examples
        self._detector = detector
        self._max_scale = max_scale
        white_level = detector.settings.white_level
        self._white_level = derive_white_level(examples) if white_level == "auto" else white_level
        self._directory = tempfile.TemporaryDirectory(prefix="jaxdet-", ignore_cleanup_errors=True)
        self._locks = [threading.RLock() for _ in range(_LOCK_COUNT)]  # Two threads may request the same image.

    def close(self) -> None:
        """Waits for the threads that are writing, and deletes the directory."""
        with ExitStack() as stack:
            for lock in self._locks:
                stack.enter_context(lock)
            self._directory.cleanup()

    def get_resized_shape(self, index: int) -> tuple[int, int]:
        """Returns an image's `(height, width)` at the detector's image size."""
        return self._detector.settings.resized_shape(self.examples[index].shape)

    def load_pixels(self, index: int) -> np.ndarray:
        """Returns an image, or a downscaled copy if it is at least twice as large as augmentation needs."""
        example = self.examples[index]
        height, width = self.get_resized_shape(index)
        max_shape = math.ceil(self._max_scale * height), math.ceil(self._max_scale * width)
        if example.shape[0] < 2 * max_shape[0]:
            return self._read_pixels(example)
        return self._load_or_compute(index, "pixels", lambda: resize_image(self._read_pixels(example), max_shape))

    def load_proposals(self, index: int, pixels: np.ndarray) -> np.ndarray:
        """Returns `[N, 4]` proposals at the detector's image size. `pixels` is the result of `load_pixels`."""

        def compute_proposals() -> np.ndarray:
            return np.asarray(self._detector.propose(resize_image(pixels, self.get_resized_shape(index))))

        return self._load_or_compute(index, "proposals", compute_proposals)

    def _read_pixels(self, example: TrainingExample) -> np.ndarray:
        return as_pixels(example.read_image(), f"image {example.name}", white_level=self._white_level)

    def _load_or_compute(self, index: int, entry_name: str, compute_array: Callable[[], np.ndarray]) -> np.ndarray:
        directory = Path(self._directory.name)
        path = directory / f"{index}-{entry_name}.npy"
        with self._locks[index % _LOCK_COUNT]:
            if not directory.is_dir():  # A prefetch thread can outlive `close`.
                raise OSError(f"the temporary directory {directory} has been removed")
            if not path.exists():
                array = compute_array()
                try:
                    np.save(path, array)
                except OSError as error:
                    path.unlink(missing_ok=True)
                    message = f"cannot write to {directory}: {error}. Free disk space, or set TMPDIR to another disk"
                    raise OSError(message) from error
            return np.load(path)
