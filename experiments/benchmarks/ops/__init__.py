"""Benchmarks of `jaxdet.ops` and `jaxdet.kernels`."""
