"""Benchmarks of the training step, and of the accuracy that training reaches in a fixed time."""
