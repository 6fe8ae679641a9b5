"""A restricted reader of PyTorch's checkpoint files that does not import PyTorch."""
