import numpy as np
import skimage

from jaxdet.proposals.color_spaces import as_rgb_planes, smooth_planes
from jaxdet.proposals.region_features import compute_region_features, quantize_pixels
from jaxdet.proposals.segmentation import build_basin_graph, segment_graph


def test_compute_region_features_matches_per_region_reference():
    rgb = as_rgb_planes(skimage.data.astronaut()[:301:2, 100:400:2], 100_000)
    smoothed = smooth_planes(rgb)
    graph = segment_graph(build_basin_graph(smoothed), 100, min_size=100)
    regions = compute_region_features(graph, *quantize_pixels(rgb, smoothed))
    for label, properties in enumerate(skimage.measure.regionprops(graph.labels + 1)):
        top, left, bottom, right = properties.bbox
        assert regions.boxes[label].tolist() == [left, top, right, bottom]
        assert regions.sizes[label] == properties.area
        samples = rgb[:, ::2, ::2][:, graph.labels[::2, ::2] == label]
        counts = np.concatenate([np.histogram(channel, 25, (0, 256))[0] for channel in samples])
        np.testing.assert_allclose(regions.color[label], counts / counts.sum(), atol=1e-6)
    np.testing.assert_allclose(regions.texture.sum(axis=1), 1, atol=1e-5)
