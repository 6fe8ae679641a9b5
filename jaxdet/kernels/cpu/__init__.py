"""Convolution algorithms and memory management for XLA:CPU."""
