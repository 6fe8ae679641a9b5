"""The input pipeline: splitting, caching, augmentation and batching."""
