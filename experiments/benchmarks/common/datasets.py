"""Seeded samples of datasets."""

import numpy as np

import jaxdet


def sample_dataset(dataset: jaxdet.Dataset, image_count: int) -> jaxdet.Dataset:
    """Returns a fixed random sample of `dataset`, which is a prefix of every larger sample."""
    indices = np.random.default_rng(0).permutation(len(dataset))
    return dataset.select(indices[:image_count].tolist())
