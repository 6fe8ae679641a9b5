"""Readers for images and annotated datasets, in the formats that cameras and labeling tools write."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
