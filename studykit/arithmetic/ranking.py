"""The results that TopK, ArgMax and ArgMin may return when scores are close or the order is unspecified."""

from dataclasses import dataclass

from ..formats import Array


@dataclass(frozen=True)
class Ranking:
    """Rows of scores, each known to lie in an interval. The best score is the largest."""

    lower_bounds: Array  # rows × candidates
    upper_bounds: Array
    rank_lower_bounds: Array  # rows × ranks: the lowest possible score at each rank
    rank_upper_bounds: Array
    sign: int  # −1 if the scores were negated, to rank the smallest first
    is_sorted: bool  # whether the results must be in rank order


@dataclass(frozen=True)
class RankedTensor:
    """Maps each element of a tensor to a rank in a `Ranking`."""

    ranking: Ranking
    rank_indices: Array  # for each element, its row × the number of ranks + its rank
    holds_indices: bool  # whether it holds the indices of the chosen scores, or else those scores
