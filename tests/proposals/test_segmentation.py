import numpy as np
import pytest
import skimage

from jaxdet.proposals.color_spaces import as_rgb_planes, smooth_planes
from jaxdet.proposals.segmentation import build_basin_graph, segment_graph

PLANES = smooth_planes(as_rgb_planes(skimage.data.astronaut()[:301:2, 100:400:2], 100_000))


def segment_planes(planes, k, min_size):
    return segment_graph(build_basin_graph(planes), k, min_size)


def list_pixel_edges(planes):
    """Returns `(weight, pixel, pixel)` for each edge of the 4-connected pixel grid, by ascending weight."""
    indices = np.arange(planes[0].size).reshape(planes[0].shape)
    first = np.concatenate([indices[:, 1:].ravel(), indices[1:].ravel()])
    second = np.concatenate([indices[:, :-1].ravel(), indices[:-1].ravel()])
    pixels = planes.reshape(len(planes), -1).T
    weights = np.linalg.norm(pixels[first] - pixels[second], axis=1)
    return sorted(zip(weights.tolist(), first.tolist(), second.tolist(), strict=True))


def segment_sequentially(planes, k, min_size):
    """Returns the `[H, W]` labels of the paper's algorithm, which visits one edge at a time."""
    edges = list_pixel_edges(planes)
    pixel_count = planes[0].size
    parents = list(range(pixel_count))
    sizes = [1] * pixel_count
    thresholds = [k] * pixel_count

    def find_root(node):
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for is_min_size_pass in (False, True):
        for weight, first_pixel, second_pixel in edges:
            first = find_root(first_pixel)
            second = find_root(second_pixel)
            if is_min_size_pass:
                should_merge = min(sizes[first], sizes[second]) < min_size
            else:
                should_merge = weight <= min(thresholds[first], thresholds[second])
            if first != second and should_merge:
                parents[second] = first
                sizes[first] += sizes[second]
                thresholds[first] = weight + k / sizes[first]
    _, labels = np.unique([find_root(pixel) for pixel in range(pixel_count)], return_inverse=True)
    return labels.reshape(planes[0].shape)


@pytest.mark.parametrize("k", [50, 300])
def test_segment_graph_returns_connected_regions_of_min_size(k):
    graph = segment_planes(PLANES, k, min_size=k)
    assert skimage.measure.label(graph.labels + 1, connectivity=1).max() == len(graph.sizes) > 5
    assert graph.sizes.min() >= k


@pytest.mark.parametrize("k", [50, 100, 300])
def test_segment_graph_approximates_sequential_algorithm(k):
    graph = segment_planes(PLANES, k, min_size=k)
    expected = segment_sequentially(PLANES, k, min_size=k)
    assert len(graph.sizes) == pytest.approx(expected.max() + 1, rel=0.3)
    split_bits, merge_bits = skimage.metrics.variation_of_information(expected, graph.labels)
    assert split_bits < 1.2
    assert merge_bits < 0.7


def test_segment_graph_lists_lightest_edge_per_region_pair_in_order():
    graph = segment_planes(PLANES, 50, min_size=50)
    labels = graph.labels.ravel().tolist()
    expected = {}
    for weight, first_pixel, second_pixel in list_pixel_edges(PLANES):
        first, second = sorted([labels[first_pixel], labels[second_pixel]])
        if first != second:
            expected.setdefault((first, second), weight)
    pairs = list(zip(graph.first, graph.second, strict=True))
    assert sorted(pairs) == sorted(expected)
    np.testing.assert_allclose(graph.weights, [expected[pair] for pair in pairs], atol=0.002)
    assert (np.diff(graph.weights) >= 0).all()


@pytest.mark.parametrize(("k", "region_count"), [(900, 2), (1100, 1)])
def test_segment_graph_splits_at_step_above_k_over_size(k, region_count):
    planes = np.kron([[[0, 10]]], np.ones((10, 10))).astype(np.float32)
    assert len(segment_planes(planes, k, min_size=1).sizes) == region_count


@pytest.mark.parametrize(("noise_amplitude", "region_count"), [(0, 2), (30, 1)])
def test_segment_graph_ignores_step_below_noise_level(noise_amplitude, region_count):
    planes = np.kron([[[0, 5]]], np.ones((3, 40, 40))).astype(np.float32)
    planes += np.random.default_rng(0).uniform(0, noise_amplitude, planes.shape).astype(np.float32)
    assert len(segment_planes(planes, 3000, min_size=20).sizes) == region_count
