"""Felzenszwalb and Huttenlocher's graph-based segmentation, vectorized in rounds of array operations.

The paper visits the edges one at a time, by ascending weight. Here every pixel first joins its most similar neighbor,
which forms basins of a few pixels. The edges between basins are then added in batches, by ascending weight, and in
each round every component tries to merge along its lightest edge. In the paper, a component stops growing when its
next edge exceeds the previous one by more than `k / size`. A batch contains many edges of a large component, so the
component's sorted edges are searched for such a gap.
"""

from typing import NamedTuple

import numpy as np

_EDGE_BATCH_COUNT = 24
# An edge is packed into one int64, with two node indices and a fixed-point weight.
_NODE_BITS = 20  # for up to a million pixels
_WEIGHT_BITS = 20  # for color distances of up to 1,024
_WEIGHT_SCALE = 1024  # fixed-point steps per gray level
_NODE_MASK = 2**_NODE_BITS - 1
_WEIGHT_MASK = 2**_WEIGHT_BITS - 1


class RegionGraph(NamedTuple):
    """A region adjacency graph: `N` connected sets of pixels, and `E` edges by ascending weight.

    Attributes:
        labels: `[H, W]` the node of each pixel.
        sizes: `[N]` the pixel count of each node.
        first: `[E]` the lower endpoint of each edge.
        second: `[E]` the higher endpoint of each edge.
        weights: `[E]` the minimum color distance between two adjacent pixels of the endpoints.
    """

    labels: np.ndarray
    sizes: np.ndarray
    first: np.ndarray
    second: np.ndarray
    weights: np.ndarray


def build_basin_graph(planes: np.ndarray) -> RegionGraph:
    """Joins each pixel of `[C, H, W]` planes to the most similar of its four neighbors, and returns the components."""
    _, height, width = planes.shape
    pixel_count = height * width
    pixels = planes.reshape(-1, pixel_count)
    # Entry `width + i` is the weight of the edge from pixel `i` to its right or lower neighbor. Edges that leave the
    # image have infinite weight.
    right_weights, down_weights = np.full((2, width + pixel_count), np.inf, np.float32)
    for weights, offset in ((right_weights, 1), (down_weights, width)):
        differences = pixels[:, offset:] - pixels[:, :-offset]
        weights[width : width + pixel_count - offset] = np.sqrt(np.einsum("cn,cn->n", differences, differences))
    right_weights[width - 1 :: width] = np.inf

    # Ties go to the first edge in raster order, so that the pointers form no cycle longer than two.
    backward_neighbors = ((down_weights[:pixel_count], -width), (right_weights[width - 1 : -1], -1))
    forward_neighbors = ((right_weights[width:], 1), (down_weights[width:], width))
    min_weights = np.full(pixel_count, np.inf, np.float32)
    best_offsets = np.zeros(pixel_count, np.int32)
    for weights, offset in backward_neighbors + forward_neighbors:
        best_offsets += (weights < min_weights) * (offset - best_offsets)  # a branchless conditional assignment
        np.minimum(min_weights, weights, out=min_weights)
    labels = _label_components(np.arange(pixel_count) + best_offsets)

    edges = []
    for weights, offset in forward_neighbors:
        boundary = np.flatnonzero((labels[offset:] != labels[:-offset]) & (weights[:-offset] < np.inf))
        edges.append((labels[boundary], labels[boundary + offset], weights[boundary]))
    first, second, edge_weights = map(np.concatenate, zip(*edges, strict=True))
    return _build_graph(labels.reshape(height, width), first, second, edge_weights)


def segment_graph(graph: RegionGraph, k: float, min_size: int) -> RegionGraph:
    """Merges the nodes of `graph` into regions, and returns the graph of those regions.

    Args:
        graph: The graph of the basins.
        k: The scale parameter. A component stops growing when its lightest edge exceeds the heaviest edge that it has
            merged along by more than `k / size`.
        min_size: The minimum pixel count. Smaller components are finally merged with their most similar neighbors.
    """
    labels = _grow_components(graph, k)
    sizes = np.bincount(labels, graph.sizes)
    first = labels[graph.first]
    second = labels[graph.second]
    weights = graph.weights
    while True:
        external_edges = np.flatnonzero(first != second)
        first = first[external_edges]
        second = second[external_edges]
        weights = weights[external_edges]
        small_nodes = np.flatnonzero(sizes < min_size)
        if not len(small_nodes) or not len(external_edges):
            return _build_graph(labels[graph.labels], first, second, weights)
        lightest_edges = _find_first_edges(first, second, len(sizes))[small_nodes]
        parents = np.arange(len(sizes))
        parents[small_nodes] = first[lightest_edges] + second[lightest_edges] - small_nodes  # the other endpoint
        new_labels = _label_components(parents)
        labels = new_labels[labels]
        sizes = np.bincount(new_labels, sizes)
        first = new_labels[first]
        second = new_labels[second]


def _grow_components(graph: RegionGraph, k: float) -> np.ndarray:
    """Applies the paper's merge criterion, and returns the `[N]` component label of each node."""
    components = _Components(graph.sizes)
    all_endpoints = np.stack([graph.first, graph.second])
    edge_count = len(graph.weights)
    batch_size = edge_count // _EDGE_BATCH_COUNT + 1
    # The active edges have been added, join two components, and are within the weight limits of both.
    endpoints = all_endpoints[:, :0]
    weights = graph.weights[:0]
    added_count = 0
    while True:
        batch = slice(added_count, added_count + batch_size)
        added_count += batch_size
        endpoints = components.find_roots(np.hstack([endpoints, all_endpoints[:, batch]]))
        weights = np.concatenate([weights, graph.weights[batch]])
        is_within_limits = weights <= components.weight_limits[endpoints].min(axis=0)
        active_edges = np.flatnonzero((endpoints[0] != endpoints[1]) & is_within_limits)
        if added_count >= edge_count and not len(active_edges):
            return _label_components(components.parents)
        endpoints = endpoints.take(active_edges, axis=1)
        weights = weights[active_edges]

        # Build adjacency lists: one entry per edge and endpoint, sorted by component and then by weight.
        keys = np.sort((endpoints << 32) | np.arange(len(active_edges)), axis=None)
        entry_roots = keys >> 32
        entry_edges = keys & (2**32 - 1)
        list_starts = np.flatnonzero(np.diff(entry_roots, prepend=-1) > 0)
        components.update_weight_limits(entry_roots, weights[entry_edges], list_starts, k)

        roots = entry_roots[list_starts]
        lightest_edges = entry_edges[list_starts]
        neighbors = endpoints[0][lightest_edges] + endpoints[1][lightest_edges] - roots
        components.merge_with_neighbors(roots, neighbors, weights[lightest_edges])


class _Components:
    """A union-find forest over `N` nodes. All attributes are `[N]`; all but `parents` are valid only at roots.

    Attributes:
        parents: The parent of each node.
        sizes: The pixel count of each component.
        internal_differences: The weight of the heaviest edge that each component has merged along.
        weight_limits: The edge weight above which each component stops growing; infinite until that is known.
    """

    def __init__(self, sizes: np.ndarray) -> None:
        self.parents = np.arange(len(sizes))
        self.sizes = sizes.copy()
        self.internal_differences = np.zeros(len(sizes), np.float32)
        self.weight_limits = np.full(len(sizes), np.inf, np.float32)
        self._local_indices = np.arange(len(sizes))  # a scratch array for `merge_with_neighbors`

    def find_roots(self, nodes: np.ndarray) -> np.ndarray:
        """Returns the root of each of `nodes`, and compresses their paths."""
        roots = self.parents[nodes]
        ancestors = self.parents[roots]
        while (ancestors != roots).any():
            roots = self.parents[ancestors]
            self.parents[nodes] = roots
            ancestors = self.parents[roots]
        return roots

    def update_weight_limits(self, roots: np.ndarray, weights: np.ndarray, list_starts: np.ndarray, k: float) -> None:
        """Limits each component at the first gap of more than `k / size` between the weights of its edges.

        Args:
            roots: The component of each entry of the concatenated adjacency lists.
            weights: The edge weight of each entry, ascending within each list.
            list_starts: The index of the first entry of each list.
            k: The scale parameter.
        """
        previous_weights = np.roll(weights, 1)
        previous_weights[list_starts] = 0
        thresholds = np.maximum(previous_weights, self.internal_differences[roots]) + k / self.sizes[roots]
        gaps = np.flatnonzero(weights > thresholds)
        np.minimum.at(self.weight_limits, roots[gaps], thresholds[gaps].astype(np.float32))

    def merge_with_neighbors(self, roots: np.ndarray, neighbors: np.ndarray, weights: np.ndarray) -> None:
        """Merges each of `roots` with its neighbor, unless the edge's weight exceeds the limit of either.

        Every neighbor must itself be in `roots`.
        """
        can_merge = weights <= np.minimum(self.weight_limits[roots], self.weight_limits[neighbors])
        self._local_indices[roots] = np.arange(len(roots))
        local_parents = self._local_indices[np.where(can_merge, neighbors, roots)]
        new_roots = roots[_resolve_roots(local_parents)]
        self.parents[roots] = new_roots

        previous_sizes = self.sizes[roots]
        self.sizes[roots] = 0
        np.add.at(self.sizes, new_roots, previous_sizes)
        differences = np.maximum(self.internal_differences[roots], weights * can_merge)
        np.maximum.at(self.internal_differences, new_roots, differences)

        # A merged component inherits a limit only from a member that contributes more than half of its pixels.
        previous_limits = self.weight_limits[roots]
        self.weight_limits[roots] = np.inf
        dominant = np.flatnonzero(2 * previous_sizes > self.sizes[new_roots])
        self.weight_limits[new_roots[dominant]] = previous_limits[dominant]


def _find_first_edges(first: np.ndarray, second: np.ndarray, node_count: int) -> np.ndarray:
    """Returns the lowest index of an edge at each node. For sorted edges, that edge is the lightest."""
    edge_indices = np.arange(len(first))
    first_edges = np.full(node_count, len(first))
    np.minimum.at(first_edges, first, edge_indices)
    np.minimum.at(first_edges, second, edge_indices)
    return first_edges


def _resolve_roots(parents: np.ndarray) -> np.ndarray:
    """Returns the root of each node, by pointer jumping. The root of a cycle of two is its lower node."""
    nodes = np.arange(len(parents))
    roots = np.where(parents[parents] == nodes, np.minimum(nodes, parents), parents)
    ancestors = roots[roots]
    while (ancestors != roots).any():
        roots = ancestors[ancestors]
        ancestors = roots[roots]
    return roots


def _label_components(parents: np.ndarray) -> np.ndarray:
    """Returns consecutive labels, from 0, for the trees that `parents` defines."""
    roots = _resolve_roots(parents)
    distinct_roots = np.flatnonzero(roots == np.arange(len(roots)))
    root_labels = np.empty_like(roots)
    root_labels[distinct_roots] = np.arange(len(distinct_roots))
    return root_labels[roots]


def _build_graph(labels: np.ndarray, first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> RegionGraph:
    """Returns the graph with the lightest edge of each pair of nodes, by ascending weight.

    Edges are packed into integers because `sort` is much faster than `argsort`.
    """
    node_pairs = (np.minimum(first, second) << _NODE_BITS) | np.maximum(first, second)
    keys = np.sort((node_pairs << _WEIGHT_BITS) | (weights * _WEIGHT_SCALE).astype(np.int64))
    keys = keys[np.flatnonzero(np.diff(keys >> _WEIGHT_BITS, prepend=-1) > 0)]
    # Move the weight to the most significant bits, and sort again.
    keys = np.sort(((keys & _WEIGHT_MASK) << (2 * _NODE_BITS)) | (keys >> _WEIGHT_BITS))
    return RegionGraph(
        labels=labels,
        sizes=np.bincount(labels.ravel()).astype(float),
        first=(keys >> _NODE_BITS) & _NODE_MASK,
        second=keys & _NODE_MASK,
        weights=(keys >> (2 * _NODE_BITS)).astype(np.float32) / _WEIGHT_SCALE,
    )
