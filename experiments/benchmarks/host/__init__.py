"""Benchmarks of the code that runs on the host without JAX, and of the commands."""
