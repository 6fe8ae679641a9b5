"""Benchmarks of `sweep` and `sweep_tiled`."""
