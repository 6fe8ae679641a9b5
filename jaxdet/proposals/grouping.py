"""Hierarchical grouping: similar adjacent regions are merged until one region remains.

The paper merges the single most similar pair at a time. Here each round merges every pair of regions that are each
other's most similar neighbor, and several hierarchies share the rounds as disconnected components of one graph.
"""

from collections.abc import Sequence

import numpy as np

from jaxdet.proposals.region_features import Regions

_PAIRS_PER_CHUNK = 256  # The histograms of this many pairs fit in the CPU cache.


def build_hierarchies(strategies: Sequence[tuple[Regions, str]]) -> tuple[np.ndarray, np.ndarray]:
    """Builds one hierarchy of regions per strategy.

    Args:
        strategies: Pairs of an initial segmentation of one image and its similarity measures, which are letters of
            "CTSF": color, texture, size and fill.

    Returns:
        The `[M, 4]` boxes of all initial and merged regions, and the `[M]` rank of each within its hierarchy: 1 for the
        entire image, 2 for the preceding merge, and so on.
    """
    forest = _RegionForest(strategies)
    region_count = len(forest.sizes)
    first, second = forest.initial_edges
    similarities = forest.compute_similarity(first, second)
    # The level of a region is the lowest similarity among the merges that formed it, so a parent ranks before its
    # children.
    levels = np.full(region_count, np.inf, np.float32)
    history = [(forest.boxes.copy(), forest.hierarchy_indices, levels.copy())]
    while len(first):
        merge_edges = _find_mutually_best_edges(first, second, similarities, region_count)
        targets = first[merge_edges]
        sources = second[merge_edges]
        forest.merge_regions(targets, sources)
        levels[targets] = np.minimum(similarities[merge_edges], np.minimum(levels[targets], levels[sources]))
        history.append((forest.boxes[targets], forest.hierarchy_indices[targets], levels[targets]))

        # Redirect the edges of the merged regions, and recompute their similarities.
        new_indices = np.arange(region_count)
        new_indices[sources] = targets
        first = new_indices[first]
        second = new_indices[second]
        is_merged = np.zeros(region_count, bool)
        is_merged[targets] = True
        is_stale = is_merged[first] | is_merged[second]
        new_first, new_second = _deduplicate_edges(first[is_stale], second[is_stale], region_count)
        similarities = np.concatenate([similarities[~is_stale], forest.compute_similarity(new_first, new_second)])
        first = np.concatenate([first[~is_stale], new_first])
        second = np.concatenate([second[~is_stale], new_second])

    # Reverse the history, so that the stable sort ranks the later merge first among equal levels.
    boxes, hierarchy_indices, levels = (np.concatenate(column)[::-1] for column in zip(*history, strict=True))
    order = np.lexsort((levels, hierarchy_indices))
    hierarchy_indices = hierarchy_indices[order]
    hierarchy_offsets = np.searchsorted(hierarchy_indices, hierarchy_indices)
    return boxes[order], np.arange(1, len(order) + 1) - hierarchy_offsets


class _RegionForest:
    """The current regions of all hierarchies. A merged region overwrites the row of one of its two children."""

    def __init__(self, strategies: Sequence[tuple[Regions, str]]) -> None:
        segmentations = [regions for regions, _ in strategies]
        region_counts = [len(regions.sizes) for regions in segmentations]
        offsets = np.cumsum([0, *region_counts[:-1]])
        self.hierarchy_indices = np.repeat(np.arange(len(strategies)), region_counts)
        self.initial_edges = np.hstack(
            [regions.edges + offset for regions, offset in zip(segmentations, offsets, strict=True)]
        )
        self.boxes = np.concatenate([regions.boxes for regions in segmentations])
        self.sizes = np.concatenate([regions.sizes for regions in segmentations])

        # Unused histograms are zeroed, so one histogram intersection computes the color plus the texture similarity.
        histograms = [
            np.hstack([regions.color * ("C" in measures), regions.texture * ("T" in measures)])
            for regions, measures in strategies
        ]
        self.histograms = np.concatenate(histograms)

        def get_measure_mask(letter: str) -> np.ndarray:
            return np.array([letter in measures for _, measures in strategies])[self.hierarchy_indices]

        image_area = segmentations[0].sizes.sum()
        self.uses_histograms = get_measure_mask("C") | get_measure_mask("T")
        self.size_weights = (get_measure_mask("S") / image_area).astype(np.float32)
        self.fill_weights = (get_measure_mask("F") / image_area).astype(np.float32)

    def compute_similarity(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns the sum of the similarity measures for pairs of regions, up to a constant per hierarchy."""
        merged_sizes = self.sizes[first] + self.sizes[second]
        x1, y1, x2, y2 = self._get_enclosing_boxes(first, second).T
        unfilled_areas = (x2 - x1) * (y2 - y1) - merged_sizes
        similarities = -merged_sizes * self.size_weights[first] - unfilled_areas * self.fill_weights[first]
        histogram_pairs = np.flatnonzero(self.uses_histograms[first])
        for start in range(0, len(histogram_pairs), _PAIRS_PER_CHUNK):
            chunk = histogram_pairs[start : start + _PAIRS_PER_CHUNK]
            intersections = self.histograms[first[chunk]]
            np.minimum(intersections, self.histograms[second[chunk]], out=intersections)
            similarities[chunk] += np.einsum("nb->n", intersections)
        return similarities

    def merge_regions(self, targets: np.ndarray, sources: np.ndarray) -> None:
        """Merges each region in `sources` into the corresponding region in `targets`."""
        self.boxes[targets] = self._get_enclosing_boxes(targets, sources)
        self.sizes[targets] += self.sizes[sources]
        uses_histograms = self.uses_histograms[targets]
        targets = targets[uses_histograms]
        sources = sources[uses_histograms]
        weights = (self.sizes[sources] / self.sizes[targets])[:, None]
        self.histograms[targets] = self.histograms[targets] * (1 - weights) + self.histograms[sources] * weights

    def _get_enclosing_boxes(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        first_boxes = self.boxes.take(first, axis=0)
        second_boxes = self.boxes.take(second, axis=0)
        is_top_left = [True, True, False, False]
        return np.where(is_top_left, np.minimum(first_boxes, second_boxes), np.maximum(first_boxes, second_boxes))


def _find_mutually_best_edges(
    first: np.ndarray, second: np.ndarray, similarities: np.ndarray, region_count: int
) -> np.ndarray:
    """Returns the indices of the edges with the highest similarity at both endpoints. Ties go to the lower index."""
    max_similarities = np.full(region_count, -np.inf, np.float32)
    np.maximum.at(max_similarities, first, similarities)
    np.maximum.at(max_similarities, second, similarities)
    edges = np.flatnonzero((max_similarities[first] == similarities) & (max_similarities[second] == similarities))
    lowest_edges = np.full(region_count, len(first))
    np.minimum.at(lowest_edges, first[edges], edges)
    np.minimum.at(lowest_edges, second[edges], edges)
    return edges[(lowest_edges[first[edges]] == edges) & (lowest_edges[second[edges]] == edges)]


def _deduplicate_edges(first: np.ndarray, second: np.ndarray, region_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lower and the higher endpoint of each distinct undirected edge, without self-loops."""
    keys = np.minimum(first, second) * region_count + np.maximum(first, second)
    keys = np.sort(keys[first != second])
    return np.divmod(keys[np.diff(keys, prepend=-1) > 0], region_count)
