import numpy as np
import pytest

from jaxdet.proposals.grouping import build_hierarchies
from jaxdet.proposals.region_features import Regions


def make_histograms(first_bins):
    return np.float32([first_bins, np.subtract(1, first_bins)]).T


def make_region_row(widths, color, texture, heights=1):
    """Returns horizontally adjacent regions. `color` and `texture` are the first bins of two-bin histograms."""
    right_edges = np.cumsum(widths)
    indices = np.arange(len(widths))
    return Regions(
        boxes=np.float32(np.broadcast_arrays(right_edges - widths, 0, right_edges, heights)).T,
        sizes=np.float32(np.multiply(widths, heights)),
        color=make_histograms(color),
        texture=make_histograms(texture),
        edges=np.stack([indices[:-1], indices[1:]]),
    )


def get_merged_x_ranges(regions, measures):
    """Returns the `[x1, x2]` of each merged region, from the last merge to the first."""
    boxes, ranks = build_hierarchies([(regions, measures)])
    assert ranks.tolist() == list(range(1, 2 * len(regions.sizes)))
    return boxes[: len(regions.sizes) - 1, ::2].tolist()


@pytest.mark.parametrize(("measures", "expected"), [("C", [0, 5]), ("T", [3, 7]), ("S", [5, 8]), ("F", [7, 12])])
def test_build_hierarchies_merges_pair_with_highest_similarity_first(measures, expected):
    regions = make_region_row(
        widths=[3, 2, 2, 1, 4], color=[0, 0, 1, 0.5, 1], texture=[0, 1, 1, 0, 0.5], heights=[4, 3, 1, 2, 2]
    )
    assert get_merged_x_ranges(regions, measures)[-1] == expected


@pytest.mark.parametrize(("widths", "second_merge"), [([1, 1, 9, 1], [1, 12]), ([1, 9, 1, 1], [0, 11])])
def test_build_hierarchies_weights_merged_histograms_by_size(widths, second_merge):
    # The middle two regions merge first, with a first bin of 0.49 or 0.41, which determines the second merge.
    regions = make_region_row(widths, color=[0.2, 0.4, 0.5, 0.7], texture=[0] * 4)
    assert get_merged_x_ranges(regions, "C") == [[0, 12], second_merge, [1, 11]]


def test_build_hierarchies_gives_same_result_jointly_and_separately():
    rng = np.random.default_rng(0)
    regions = make_region_row(rng.integers(1, 9, 30), rng.random(30), rng.random(30))
    strategies = [(regions, measures) for measures in ("CTSF", "S", "TSF")]
    separate_results = [build_hierarchies([strategy]) for strategy in strategies]
    expected_boxes, expected_ranks = map(np.concatenate, zip(*separate_results, strict=True))
    boxes, ranks = build_hierarchies(strategies)
    np.testing.assert_array_equal(boxes, expected_boxes)
    np.testing.assert_array_equal(ranks, expected_ranks)
