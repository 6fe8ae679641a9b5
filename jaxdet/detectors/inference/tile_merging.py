"""Merging the detections of overlapping tiles, so that each object has one complete box."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxdet.numpy_boxes import compute_xywh_iou
from jaxdet.structures import Detections

_EDGE_MARGIN = 0.02  # as a fraction of the tile's side; a box that ends this close to a tile edge may be truncated
_BOX_EDGE_MARGIN = 0.1  # as a fraction of the box's side, to which a detector's localization error is proportional
_MIN_MATCH_IOU = 0.5  # of two boxes of one object, measured within the intersection of their tiles
_MIN_TRUNCATED_MATCH_IOU = 0.3  # if both are truncated, each box also spans a part of the object that the other lacks
_EPSILON = 1e-9
_OUTWARD_SIGNS = np.array([-1, -1, 1, 1])  # the direction in which each of `[x1, y1, x2, y2]` enlarges a box


class _TileDetections(NamedTuple):
    """The `N` detections of all tiles, in tile order.

    Attributes:
        boxes: The `[N, 4]` boxes, in pixels of the image.
        scores: The `[N]` scores.
        labels: The `[N]` labels.
        tile_indices: The `[N]` index of each detection's tile.
        tile_boxes: The `[N, 4]` box of each detection's tile. All tiles have the same size.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    tile_indices: np.ndarray
    tile_boxes: np.ndarray

    def compute_overhang(self, indices: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Returns how far each side of `boxes` extends past the tiles of the detections at `indices`.

        The result has shape `[len(indices), 4]`, is a fraction of the tile's side, and is negative inside the tile.
        """
        tile_size = self.tile_boxes[0, 2:] - self.tile_boxes[0, :2]
        return (boxes - self.tile_boxes[indices]) * _OUTWARD_SIGNS / np.tile(tile_size, 2)

    def is_at_tile_edge(self, indices: np.ndarray) -> np.ndarray:
        """Returns a `[len(indices), 4]` mask of the box sides that are within the edge margin of their tile."""
        return self.compute_overhang(indices, self.boxes[indices]) > -_EDGE_MARGIN

    def is_near_tile_edge(self, indices: np.ndarray) -> np.ndarray:
        """Returns `is_at_tile_edge` with a margin that grows with the box, for sides that another box extends past."""
        boxes = self.boxes[indices]
        margins = _BOX_EDGE_MARGIN * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        return self.is_at_tile_edge(indices) | (self.compute_overhang(indices, boxes + margins * _OUTWARD_SIGNS) > 0)


class _TilePair(NamedTuple):
    """Two tiles that overlap or touch: the indices of the detections of each, and the `[4]` box of each."""

    first_indices: np.ndarray
    second_indices: np.ndarray
    first_tile: np.ndarray
    second_tile: np.ndarray


def merge_tile_detections(detections_by_tile: Sequence[Detections], tiles: np.ndarray, nms_iou: float) -> Detections:
    """Merges the detections of `[T, 4]` tiles in row-major order. All boxes are in pixels of the image.

    1. Same-class boxes from two tiles match, and belong to one object, if they agree within the intersection of the
       tiles. An object has at most one box per tile, so objects that a tile separates, such as nested ones, stay
       separate.
    2. A box is truncated if it ends at an edge of its tile, and another tile contains both the box and the area beyond
       that edge. A truncated box without a match is dropped.
    3. A box is complete if it is not truncated and its tile contains all boxes of its object. The object's box and
       score are the score-weighted mean of its complete boxes. If it has none, it gets the box that encloses all of its
       boxes, and their highest score.
    4. Class-wise NMS at `nms_iou` is applied between boxes from different tiles.

    Returns:
        The image's detections, in descending order of score.
    """
    empty = Detections(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32))
    boxes, scores, labels = (np.concatenate(field) for field in zip(empty, *detections_by_tile, strict=True))
    if not len(scores):
        return empty
    detection_counts = [len(tile_detections.scores) for tile_detections in detections_by_tile]
    tile_indices = np.repeat(np.arange(len(detections_by_tile)), detection_counts)
    detections = _TileDetections(boxes, scores, labels, tile_indices, tiles[tile_indices])

    is_truncated = np.zeros(len(boxes), bool)
    matches = [np.empty((0, 3))]
    for pair in _iterate_adjacent_tiles(tile_indices, tiles):
        is_truncated[pair.first_indices] |= _find_truncated_boxes(detections, pair.first_indices, pair.second_tile)
        is_truncated[pair.second_indices] |= _find_truncated_boxes(detections, pair.second_indices, pair.first_tile)
        matches.append(_match_across_tiles(detections, pair))

    object_ids = _assign_object_ids(np.concatenate(matches), tile_indices)
    merged, merged_tile_indices = _merge_object_boxes(detections, object_ids, is_truncated)
    indices = _suppress_cross_tile_duplicates(merged, merged_tile_indices, tiles, nms_iou)
    return Detections(merged.boxes[indices], merged.scores[indices], merged.labels[indices])


def _iterate_adjacent_tiles(tile_indices: np.ndarray, tiles: np.ndarray) -> Iterator[_TilePair]:
    """Yields each pair of tiles that overlap or touch. `tile_indices` must be sorted, and `tiles` row-major."""
    offsets = np.searchsorted(tile_indices, np.arange(len(tiles) + 1))
    search_ends = np.searchsorted(tiles[:, 1], tiles[:, 3], side="right")  # the first tile entirely below each tile
    for first, first_tile in enumerate(tiles):
        later_tiles = tiles[first + 1 : search_ends[first]]
        is_adjacent = (later_tiles[:, 0] <= first_tile[2]) & (later_tiles[:, 2] >= first_tile[0])
        first_indices = np.arange(offsets[first], offsets[first + 1])
        for second in first + 1 + np.flatnonzero(is_adjacent):
            second_indices = np.arange(offsets[second], offsets[second + 1])
            yield _TilePair(first_indices, second_indices, first_tile, tiles[second])


def _find_truncated_boxes(detections: _TileDetections, indices: np.ndarray, other_tile: np.ndarray) -> np.ndarray:
    """Returns a mask of the boxes at `indices` of which `other_tile` covers more than their tile does.

    Such a box ends at an edge of its tile that `other_tile` extends past, and is clear of each edge of `other_tile`
    that lies inside its tile.
    """
    tile_overhang = detections.compute_overhang(indices, other_tile)
    box_overhang = detections.compute_overhang(indices, detections.boxes[indices])
    ends_at_covered_edge = detections.is_at_tile_edge(indices) & (tile_overhang > 0)
    is_side_covered = (box_overhang < tile_overhang - _EDGE_MARGIN) | (tile_overhang >= 0)
    return ends_at_covered_edge.any(axis=1) & is_side_covered.all(axis=1)


def _match_across_tiles(detections: _TileDetections, pair: _TilePair) -> np.ndarray:
    """Returns `[L, 3]` candidate matches between two tiles, as rows of (first index, second index, match score)."""
    lower_bounds = np.tile(np.maximum(pair.first_tile, pair.second_tile)[:2], 2)
    upper_bounds = np.tile(np.minimum(pair.first_tile, pair.second_tile)[2:], 2)
    first_clipped = detections.boxes[pair.first_indices].clip(lower_bounds, upper_bounds)
    second_clipped = detections.boxes[pair.second_indices].clip(lower_bounds, upper_bounds)
    iou_matrix = _compute_pairwise_iou(first_clipped, second_clipped)
    same_label = detections.labels[pair.first_indices, None] == detections.labels[pair.second_indices]
    rows, columns = np.nonzero((iou_matrix > min(_MIN_MATCH_IOU, _MIN_TRUNCATED_MATCH_IOU)) & same_label)
    first = pair.first_indices[rows]
    second = pair.second_indices[columns]
    ious = iou_matrix[rows, columns]

    # On each side where one box extends past the other's tile, the other box must end near that tile's edge.
    first_cut_sides = detections.compute_overhang(first, detections.boxes[second]) > _EDGE_MARGIN
    second_cut_sides = detections.compute_overhang(second, detections.boxes[first]) > _EDGE_MARGIN
    is_first_consistent = (detections.is_near_tile_edge(first) | ~first_cut_sides).all(axis=1)
    is_second_consistent = (detections.is_near_tile_edge(second) | ~second_cut_sides).all(axis=1)
    are_both_cut = first_cut_sides.any(axis=1) & second_cut_sides.any(axis=1)
    min_ious = np.where(are_both_cut, _MIN_TRUNCATED_MATCH_IOU, _MIN_MATCH_IOU)
    is_match = is_first_consistent & is_second_consistent & (ious > min_ious)

    match_scores = ious * np.sqrt(detections.scores[first] * detections.scores[second])
    return np.stack([first, second, match_scores], axis=1)[is_match]


def _assign_object_ids(matches: np.ndarray, tile_indices: np.ndarray) -> np.ndarray:
    """Clusters the detections, and returns `[N]` consecutive object ids from 0.

    Matches are applied in descending order of match score. A match is skipped if it would put two detections of one
    tile into the same object.
    """
    object_ids = np.arange(len(tile_indices))
    members_by_object: dict[int, dict[int, int]] = {}  # object id -> tile index -> detection index

    def get_members(object_id: int) -> dict[int, int]:
        # An object's id is the index of one of its detections.
        return members_by_object.setdefault(object_id, {tile_indices[object_id]: object_id})

    order = np.argsort(-matches[:, 2], kind="stable")
    for first, second in matches[order, :2].astype(int):
        first_members = get_members(object_ids[first])
        second_members = get_members(object_ids[second])
        if first_members.keys().isdisjoint(second_members):
            first_members |= members_by_object.pop(object_ids[second])
            object_ids[list(second_members.values())] = object_ids[first]
    _, consecutive_ids = np.unique(object_ids, return_inverse=True)
    return consecutive_ids


def _merge_object_boxes(
    detections: _TileDetections, object_ids: np.ndarray, is_truncated: np.ndarray
) -> tuple[Detections, np.ndarray]:
    """Returns one detection per object, in tile order, and the tile index of each object's representative box."""
    enclosing_boxes = np.full((object_ids.max() + 1, 4), -np.inf)
    np.maximum.at(enclosing_boxes, object_ids, detections.boxes * _OUTWARD_SIGNS)
    enclosing_boxes *= _OUTWARD_SIGNS
    object_overhang = detections.compute_overhang(np.arange(len(object_ids)), enclosing_boxes[object_ids])
    is_complete = ~is_truncated & (object_overhang <= 0).all(axis=1)

    # An object's representative is its highest-scoring box, with complete boxes preferred.
    order = np.lexsort((-detections.scores, ~is_complete, object_ids))
    is_first_of_object = np.diff(object_ids[order], prepend=-1) > 0
    representatives = np.sort(order[is_first_of_object])
    has_match = np.bincount(object_ids)[object_ids[representatives]] > 1
    representatives = representatives[~is_truncated[representatives] | has_match]
    output_ids = object_ids[representatives]

    weights = is_complete * (detections.scores + _EPSILON).astype(float)
    boxes_and_scores = np.column_stack([detections.boxes, detections.scores])
    weight_sums = np.bincount(object_ids, weights)[output_ids, None]
    weighted_sums = np.column_stack([np.bincount(object_ids, weights * column) for column in boxes_and_scores.T])
    # Objects without a complete box retain these initial values.
    merged = np.column_stack([enclosing_boxes[output_ids], detections.scores[representatives]])
    np.divide(weighted_sums[output_ids], weight_sums, out=merged, where=is_complete[representatives, None])
    merged = merged.astype(np.float32)
    merged_detections = Detections(merged[:, :4], merged[:, 4], detections.labels[representatives])
    return merged_detections, detections.tile_indices[representatives]


def _suppress_cross_tile_duplicates(
    detections: Detections, tile_indices: np.ndarray, tiles: np.ndarray, nms_iou: float
) -> np.ndarray:
    """Applies class-wise NMS between boxes of different tiles. Returns the remaining indices by descending score."""
    duplicate_pairs = [np.empty((0, 2), int)]
    for first, second, _, _ in _iterate_adjacent_tiles(tile_indices, tiles):
        overlaps = _compute_pairwise_iou(detections.boxes[first], detections.boxes[second]) > nms_iou
        same_label = detections.labels[first, None] == detections.labels[second]
        rows, columns = np.nonzero(overlaps & same_label)
        duplicate_pairs.append(np.stack([first[rows], second[columns]], axis=1))

    order = np.argsort(-detections.scores, kind="stable")
    ranks = np.argsort(order)
    rank_pairs = np.sort(ranks[np.concatenate(duplicate_pairs)], axis=1)
    is_suppressed = np.zeros(len(order), bool)
    for better_rank, worse_rank in sorted(rank_pairs.tolist()):
        if not is_suppressed[better_rank]:
            is_suppressed[worse_rank] = True
    return order[~is_suppressed]


def _compute_pairwise_iou(first_boxes: np.ndarray, second_boxes: np.ndarray) -> np.ndarray:
    """Computes the float64 `[N, M]` IoUs of `[N, 4]` and `[M, 4]` `[x1, y1, x2, y2]` boxes."""
    return compute_xywh_iou(_convert_to_xywh(first_boxes)[:, None], _convert_to_xywh(second_boxes))


def _convert_to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1, dtype=float)
