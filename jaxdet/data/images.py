"""Re-exports the image reader for `jaxdet.data`, whose lazy stub can name only its own submodules."""

from jaxdet.images.decoding import IMAGE_SUFFIXES, MAX_PIXELS, read_image

__all__ = ["IMAGE_SUFFIXES", "MAX_PIXELS", "read_image"]
