"""The detection methods, one per module."""
