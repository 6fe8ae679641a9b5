"""Pixel arrays, image files and lazily read images.

This module imports nothing, so that `sources` and `memory_map` load no image library and `decoding` does not load JAX.
"""
