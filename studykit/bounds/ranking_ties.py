"""Resolve the ranks of a ranking that more than one candidate may take."""

from dataclasses import replace

import numpy as np

from ..arithmetic.ranking import RankedTensor
from ..formats import Array, widen_array
from .expectation import Expectation


def resolve_ties(actual: Array, expected: Expectation) -> Expectation:
    """Return `expected` with each tied rank resolved: to the `actual` choice if admissible, else to the oracle's.

    Resolved ranks get a bound of 0; rows with a NaN score stay unspecified. Return `expected` unchanged if it has no
    ranking, or if `actual` is empty or holds only some of the scores.
    """
    ranked = expected.ranked
    if ranked is None or not actual.size:
        return expected
    values, rank_indices = widen_array(actual).ravel(), ranked.rank_indices.ravel()
    rows = rank_indices // ranked.ranking.rank_lower_bounds.shape[1]
    is_tied = (expected.bound.ravel() == np.inf) & ~np.isnan(ranked.ranking.lower_bounds.max(-1))[rows]
    if ranked.holds_indices:
        is_admissible = _find_admissible_indices(values.astype(np.int64), ranked)
    elif np.array_equal(np.sort(rank_indices), np.arange(ranked.ranking.rank_lower_bounds.size)):
        is_admissible = _find_admissible_scores(values, ranked)
    else:  # a part of an unordered result may hold any of its scores
        return expected
    is_tied = is_tied.reshape(actual.shape)
    is_admissible = is_admissible.reshape(actual.shape)
    return replace(
        expected,
        exact=np.where(is_tied & is_admissible, widen_array(actual), expected.exact),
        bound=np.where(is_tied, 0, expected.bound),
        variance=np.where(is_tied, 0, expected.variance),
        ranked=None,
    )


def _find_admissible_indices(indices: Array, ranked: RankedTensor) -> Array:
    """Return a mask of the `indices` that are valid results for the ranks of `ranked`.

    An index must be in range and unique in its row, and its score interval must overlap the rank's interval. In an
    unsorted ranking, it need only reach the lower bound of the last rank.
    """
    ranking, rank_indices = ranked.ranking, ranked.rank_indices.ravel()
    candidate_count = ranking.lower_bounds.shape[1]
    rows, ranks = np.divmod(rank_indices, ranking.rank_lower_bounds.shape[1])
    is_in_range = (indices >= 0) & (indices < candidate_count)
    safe_indices = np.where(is_in_range, indices, 0)
    if ranking.is_sorted:
        overlaps_rank = ranking.upper_bounds[rows, safe_indices] >= ranking.rank_lower_bounds[rows, ranks]
        overlaps_rank &= ranking.lower_bounds[rows, safe_indices] <= ranking.rank_upper_bounds[rows, ranks]
    else:
        overlaps_rank = ranking.upper_bounds[rows, safe_indices] >= ranking.rank_lower_bounds[rows, -1]
    flat_choices = rows * candidate_count + safe_indices
    pairs = np.unique(np.stack([flat_choices, rank_indices]), axis=1)
    unique_choices, choice_counts = np.unique(pairs[0], return_counts=True)
    return is_in_range & overlaps_rank & (choice_counts[np.searchsorted(unique_choices, flat_choices)] == 1)


def _find_admissible_scores(scores: Array, ranked: RankedTensor) -> Array:
    """Return a mask of the unordered `scores` that lie in their rank's interval once each row is sorted."""
    ranking = ranked.ranking
    signed_scores = ranking.sign * scores.astype(np.float64)
    order = np.lexsort((-signed_scores, ranked.rank_indices.ravel() // ranking.rank_lower_bounds.shape[1]))
    is_admissible = np.empty(scores.size, bool)
    sorted_scores = signed_scores[order]
    lower_bounds, upper_bounds = ranking.rank_lower_bounds.ravel(), ranking.rank_upper_bounds.ravel()
    is_admissible[order] = (sorted_scores >= lower_bounds) & (sorted_scores <= upper_bounds)
    return is_admissible
