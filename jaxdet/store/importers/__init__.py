"""Converters from the checkpoints of other libraries."""
