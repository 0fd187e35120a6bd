"""Reconstruct a summation tree from the sizes of the smallest partial sums that contain pairs of its terms."""

from collections import defaultdict

import numpy as np

from ..arithmetic.summation_orders import SummationOrder
from ..formats import Array

TreeMerges = tuple[tuple[int, int], ...]


def reconstruct_order(pairs: Array, subtree_sizes: Array, term_count: int) -> SummationOrder | None:
    """Return the summation tree of `term_count` terms that fits `subtree_sizes`, as a summation order.

    `subtree_sizes[i]` is the number of terms in the smallest partial sum that contains both term indices of `pairs[i]`.
    Return None if the sizes fit no tree, or if the pairs do not connect all terms.
    """
    if not np.all((subtree_sizes >= 2) & (subtree_sizes <= term_count) & (subtree_sizes == np.rint(subtree_sizes))):
        return None
    roots = np.arange(term_count)  # the first term of the partial sum that contains each term so far
    tree_merges: list[tuple[int, int]] = []
    for size in np.unique(subtree_sizes):
        current_pairs = pairs[subtree_sizes == size]
        if np.any(roots[current_pairs[:, 0]] == roots[current_pairs[:, 1]]):
            return None
        previous_roots = roots.copy()
        for left_term, right_term in current_pairs:
            low, high = sorted((roots[left_term], roots[right_term]))
            roots[roots == high] = low
        if np.any(np.bincount(roots)[roots[current_pairs[:, 0]]] != size):
            return None
        tree_merges += [(int(roots[root]), int(root)) for root in np.unique(previous_roots) if roots[root] != root]
    if roots.any():
        return None
    return SummationOrder(_name_order(tuple(tree_merges), term_count), tree_merges=tuple(tree_merges))


def _name_order(tree_merges: TreeMerges, term_count: int) -> str:
    """Return a name such as "blocks128 of lanes8" for `tree_merges`, from the partial sums that contain term 0.

    The name is "sequential" for a left-to-right sum, and "tree" if there are neither blocks nor lanes.
    """
    members = defaultdict(list, {term: [term] for term in range(term_count)})
    lane_count = next(second for first, second in tree_merges if first == 0)
    block_size = term_count
    for first, second in tree_merges:
        is_contiguous = max(members[0]) == len(members[0]) - 1
        if first == 0 and is_contiguous and len(members[0]) > 1 and len(members[second]) > 1:
            block_size = min(block_size, len(members[0]))
        members[first] += members.pop(second)
    name_parts = []
    if block_size < term_count:
        name_parts.append(f"blocks{block_size}")
    if lane_count > 1:
        name_parts.append(f"lanes{lane_count}")
    if tree_merges == tuple((0, term) for term in range(1, term_count)):
        return "sequential"
    return " of ".join(name_parts) or "tree"
