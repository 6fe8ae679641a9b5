"""Tracing a classifier into a graph of primitives. No other part of the sweep reads JAX's jaxprs."""
