"""Packing many small parameter arrays into one vector, which makes the training step faster to compile.

Each parameter group becomes a list of float32 arrays: first one vector that concatenates all leaves with fewer than
`threshold` elements, then the remaining leaves, which would be slow to copy. Format 1 checkpoints store this layout
with an infinite threshold, that is, one vector per group.
"""

from collections.abc import Mapping
from types import ModuleType

import jax
import numpy as np
from flax import nnx

from jaxdet.structures import Array

type ParameterGroups = Mapping[str, nnx.State]
type PackedGroups = dict[str, list[Array]]

DEFAULT_THRESHOLD = 1 << 16
_VECTOR_ALIGNMENT = 64  # XLA:CPU updates a vector of odd length seven times slower.


def pack_groups(groups: ParameterGroups, xp: ModuleType, threshold: float = DEFAULT_THRESHOLD) -> PackedGroups:
    """Returns a packed copy of `groups`, computed with the array module `xp` (`numpy` or `jax.numpy`)."""
    packed_groups = {}
    for name, group in groups.items():
        leaves = [xp.array(leaf, np.float32) for leaf in jax.tree.leaves(group)]
        small_leaves = [leaf.ravel() for leaf in leaves if leaf.size < threshold]
        large_leaves = [leaf for leaf in leaves if leaf.size >= threshold]
        element_count = sum(leaf.size for leaf in small_leaves)
        padding = xp.zeros(-element_count % _VECTOR_ALIGNMENT, np.float32)
        packed_groups[name] = [xp.concatenate([*small_leaves, padding]), *large_leaves]
    return packed_groups


def unpack_groups(
    packed_groups: PackedGroups, templates: ParameterGroups, threshold: float = DEFAULT_THRESHOLD
) -> ParameterGroups:
    """Inverts `pack_groups`, giving each group the tree structure and the shapes of its entry in `templates`."""
    groups = {}
    for name, (vector, *large_leaves) in packed_groups.items():
        template_leaves, treedef = jax.tree.flatten(templates[name])
        leaves = []
        offset = 0
        for template in template_leaves:
            if template.size >= threshold:
                leaf = large_leaves.pop(0)
            else:
                leaf = vector[offset : offset + template.size]
                offset += template.size
            leaves.append(leaf.reshape(template.shape))
        groups[name] = jax.tree.unflatten(treedef, leaves)
    return groups


def repack_tree[T](tree: T, templates: ParameterGroups, *, old_threshold: float, new_threshold: float) -> T:
    """Returns `tree` as NumPy arrays, with every dict in it taken as packed groups and packed with `new_threshold`."""

    def repack_node(node: PackedGroups | np.ndarray) -> PackedGroups | np.ndarray:
        if not isinstance(node, dict):
            return node
        return pack_groups(unpack_groups(node, templates, old_threshold), np, new_threshold)

    host_tree = jax.tree.map(np.asarray, tree)
    return jax.tree.map(repack_node, host_tree, is_leaf=lambda node: isinstance(node, dict))
