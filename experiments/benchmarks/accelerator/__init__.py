"""Benchmarks on a GPU. They need no download."""
