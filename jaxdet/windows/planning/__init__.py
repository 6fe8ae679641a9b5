"""Partitioning a sweep into tiles, blocks and microbatches.

A *tile* is a region of the image that is read at once and sent to one device. A *block* is a set of windows within a
tile that share computation and fit in the memory limit. On CPU, the steps of a block that share nothing run in
*microbatches* that fit in the cache.
"""
