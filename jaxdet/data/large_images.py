"""Re-exports the lazy image readers for `jaxdet.data`. They import JAX, which `read_image` does not."""

from jaxdet.images.lazy import LazyImage, resized_view
from jaxdet.images.opening import open_image

__all__ = ["LazyImage", "open_image", "resized_view"]
