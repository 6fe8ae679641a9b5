"""Benchmarks of detection with the packaged model, with imported models and in tiles."""
