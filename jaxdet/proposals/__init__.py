"""Class-agnostic region proposals, computed on the host with NumPy."""

from jaxdet.proposals.search import MODES, selective_search

__all__ = ["MODES", "selective_search"]
