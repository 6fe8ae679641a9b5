import chex
import jax
import numpy as np
import pytest

import jaxdet
from jaxdet.detectors import FasterRCNN, sample_regions

OBJECT_BOX = [10, 10, 30, 30]
CROWD_BOX = [50, 0, 90, 60]
BACKGROUND_PROPOSAL = [0, 40, 20, 60]


@pytest.fixture(scope="module")
def regions():
    objects = jaxdet.Objects.padded([OBJECT_BOX, CROWD_BOX], [1, 0], 3, ignored=[False, True])
    proposals = jaxdet.Proposals.padded([[12, 10, 32, 30], [50, 0, 90, 58], BACKGROUND_PROPOSAL], 5)
    settings = FasterRCNN.Settings(regions=8, positive_fraction=1)
    sample_jitted = jax.jit(sample_regions, static_argnums=4)
    return jax.device_get(sample_jitted(jax.random.key(0), proposals, objects, np.float32([64, 96]), settings))


def test_sample_regions_targets_matched_object(regions):
    decoded_boxes = jaxdet.ops.decode_boxes(regions.deltas, regions.boxes, weights=(10, 10, 5, 5))[regions.positive]
    chex.assert_trees_all_close(decoded_boxes, np.tile(np.float32(OBJECT_BOX), (len(decoded_boxes), 1)), atol=1e-4)
    assert set(regions.labels[regions.positive]) == {1}


def test_sample_regions_includes_background(regions):
    assert BACKGROUND_PROPOSAL in regions.boxes[regions.valid & ~regions.positive].tolist()


def test_sample_regions_excludes_crowds(regions):
    assert regions.boxes[regions.valid, 0].max() < CROWD_BOX[0]
