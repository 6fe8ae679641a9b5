"""Scripts that build the benchmarks page, the packaged model and a dataset."""
