"""Benchmarks, tests of published claims, and tools. Run each from the checkout with `python -m`."""
