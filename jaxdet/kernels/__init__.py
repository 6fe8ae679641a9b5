"""Convolution and pooling, with lowerings that are optimized for CPU and the default ones on other platforms."""

from jaxdet.kernels.convolution import conv
from jaxdet.kernels.cpu.allocator import keep_freed_memory
from jaxdet.kernels.pooling import pool
from jaxdet.kernels.transform import tuned

__all__ = ["conv", "keep_freed_memory", "pool", "tuned"]
